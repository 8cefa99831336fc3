"""Seeded random functions that mix views, writes, torch's own steps and autograd's switches."""

import random

import pytest
import torch

from tests.torch_backend.support import compiled

# Each takes square matrices, and gives one.
FRESH = [
    *("{a} + {b}", "{a} * {b}", "{a}.sin()", "{a}.tanh()", "{a} @ {b} / 4", "{a}.clone()"),
    *("{a}.softmax(0)", "{a} - {b}.mean(1)", "torch.ones_like({a})", "{a}.flip(0)", "{a} * 2"),
    *("{a}.new_zeros({a}.shape)", "torch.cat([{a}[:1], {b}[1:]])", "{a}.float().double()"),
    *("{a}.cummax(0).values", "torch.conv1d({a}[None], {b}[..., None])[0]"),
]
VIEWS = [
    *("{a}.t()", "{a}[:]", "{a}[None][0]", "{a}.detach()", "{a}.contiguous()", "{a}.double()"),
    *("{a}.flatten().view({a}.shape)", "{a}[0].expand_as({a})", "{a}[None].unbind()[0]"),
    *("{a}.as_strided({a}.shape, {a}.stride())", "{a}.unfold(0, 1, 1)[..., 0]"),
]
WRITES = [
    *("{a}.add_({b}.sin())", "{a}.mul_(0.5)", "{a}[1] = {b}[0] * 2", "{a}[:, 1:].tanh_()"),
    *("{a}.copy_({b} + 1)", "{a}[::2].zero_()", "{a}.diagonal().add_(1)", "{a}.relu_()"),
    *("{a}.masked_fill_({b} > 0.123, 1)", "{a}.chunk(2)[1].add_(1)", "{a}[[0, 2]] = {b}[:2] + 1"),
    *("{a}.renorm_(2, 0, 1)", "{a}[0].lgamma_().clamp_(-1, 1)", "torch._foreach_mul_([{a}], 2)"),
    *("torch.add({b}.detach() * 1, 1, out={a})", "torch.relu_({a})"),
]


def observed(function, needs_gradients, size, device="cpu"):
    """Results and inputs, which of them share memory, and the gradients."""
    generator = torch.Generator().manual_seed(size)
    leaves = [torch.randn(size, size, dtype=torch.float64, generator=generator) for _ in range(4)]
    leaves = [each.to(device) for each in leaves]
    w, x = (each.requires_grad_(needs_gradients) for each in leaves[:2])
    inputs = w, x * 1, leaves[2], leaves[3].t()
    tensors = [*inputs, *function(*inputs)]
    storages = [each.untyped_storage() for each in tensors]
    facts = [(y.requires_grad, y.stride(), storages.index(y.untyped_storage())) for y in tensors]
    loss = sum((y * (at + 1)).sin().sum() for at, y in enumerate(tensors))
    gradients = torch.autograd.grad(loss, (w, x)) if needs_gradients else ()
    return facts, [each.detach() for each in tensors], gradients


def source_of(lines, results):
    return "\n    ".join(["def f(v0, v1, v2, v3):", *lines, f"return {', '.join(results)},"])


def function_of(source):
    exec(source, scope := {"torch": torch, "__name__": __name__})
    return scope["f"]


def random_source(seed, needs_gradients):
    """It keeps only the lines that eager mode can run."""
    rng, lines, names = random.Random(seed), [], ["v0", "v1", "v2", "v3"]
    for _ in range(rng.randint(4, 16)):
        kind = rng.choice([FRESH, FRESH, VIEWS, WRITES, WRITES])
        line = rng.choice(kind).format(a=rng.choice(names[-4:] + names), b=rng.choice(names))
        new = [] if kind is WRITES else [f"v{len(names)}"]
        line = " = ".join([*new, line])
        line = f"with torch.no_grad(): {line}" if rng.random() < 0.12 else line
        try:
            observed(function_of(source_of([*lines, line], names + new)), needs_gradients, 4)
        except RuntimeError:
            continue
        lines += [line, *["torch._dynamo.graph_break()"] * (rng.random() < 0.03)]
        names += new
    return source_of(lines, [names[-1], *rng.sample(names, 2)])


@pytest.mark.parametrize("seed", range(24))
def test_as_in_eager_mode(device, seed):
    needs_gradients, is_dynamic = seed % 4 > 0, seed % 7 == 0
    function = function_of(source := random_source(seed, needs_gradients))
    print(source)
    pair = compiled(function, dynamic=is_dynamic), function
    for size in (4, 5) if is_dynamic else (4,):
        found, expected = (observed(each, needs_gradients, size, device) for each in pair)
        assert found[0] == expected[0]
        torch.testing.assert_close(found[1:], expected[1:], atol=1e-5, rtol=1e-5, equal_nan=True)
