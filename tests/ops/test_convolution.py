"""Convolutions against torch's, in float64."""

import functools
import random

import numpy as np
import pytest

import oprt
from oprt import ops

torch = pytest.importorskip("torch")


def drawn(seed):
    """The op, torch's function, and operands for both."""
    rng, normal = random.Random(seed), np.random.default_rng(seed).standard_normal
    rank, groups, is_transposed = rng.choice([1, 2, 2, 3]), rng.choice([1, 1, 2, 3]), seed % 2

    def several(low, high):
        return tuple(rng.randint(low, high) for _ in range(rank))

    how = {"stride": several(1, 3), "padding": several(0, 2), "dilation": several(1, 2)}
    (channels, filters), kernel = (rng.randint(1, 3) for _ in range(2)), several(1, 3)
    w = (groups * channels, filters) if is_transposed else (groups * filters, channels)
    if is_transposed:
        limits = map(max, how["stride"], how["dilation"])
        how["output_padding"] = tuple(map(rng.randrange, limits))
    shapes = (2, groups * channels, *several(5, 7)), w + kernel, groups * filters
    name = "conv_transpose" if is_transposed else "conv"
    functions = getattr(ops, name), getattr(torch.nn.functional, f"{name}{rank}d")
    return *(functools.partial(f, groups=groups, **how) for f in functions), [*map(normal, shapes)]


def assert_all_close(results, expected):
    for result, exact in zip(results, expected, strict=True):
        np.testing.assert_allclose(oprt.asarray(result).numpy(), exact.detach(), 1e-10, 1e-10)


@pytest.mark.parametrize("seed", range(24))
def test_values_and_gradients_to_the_second_order(seed, device):
    ours, theirs, arrays = drawn(seed)

    def derivatives(conv, grad, sin, *operands):
        def first(*operands):
            return grad(lambda *xs: sin(conv(*xs)).sum(), (0, 1, 2))(*operands)

        second = grad(lambda *xs: sum((g * g).sum() for g in first(*xs)), (0, 1, 2))
        return conv(*operands), *first(*operands), *second(*operands)

    results = oprt.jit(functools.partial(derivatives, ours, oprt.grad, ops.sin))(
        *(oprt.asarray(each, device=device) for each in arrays)
    )
    expected = derivatives(theirs, torch.func.grad, torch.sin, *map(torch.tensor, arrays))
    assert_all_close(results, expected)


@pytest.mark.parametrize("axes", [(0, None, None), (None, 0, None), (0, 0, 0)])
@pytest.mark.parametrize("seed", range(4))
def test_a_batch_of_results_and_gradients(seed, axes, device):
    ours, theirs, arrays = drawn(seed)
    arrays = [
        x if at is None else np.stack([x, -x, x * x]) for x, at in zip(arrays, axes, strict=True)
    ]

    def both_ways(conv, grad, *operands):
        return conv(*operands), *grad(lambda *xs: (conv(*xs) ** 2).sum(), (0, 1))(*operands)

    results = oprt.vmap(functools.partial(both_ways, ours, oprt.grad), axes)(
        *(oprt.asarray(each, device=device) for each in arrays)
    )
    batched = torch.vmap(functools.partial(both_ways, theirs, torch.func.grad), axes)
    assert_all_close(results, batched(*map(torch.tensor, arrays)))


@pytest.mark.parametrize(
    ("padding", "expected"),
    [
        ([(0, 1)], [321, 543, 65]),
        ([(1, 0)], [210, 432, 654]),
        ("valid", [321, 543]),
    ],
)
def test_uneven_padding(padding, expected, device):
    x, w = [[[1.0, 2, 3, 4, 5, 6]]], [[[1, 10, 100]]]
    y = ops.conv(x, w, stride=2, padding=padding, device=device)
    assert oprt.asarray(y).numpy().tolist() == [[expected]]


def test_same_padding_puts_the_odd_element_last(device):
    y = ops.conv([[[1.0, 2, 3]]], [[[1.0, 10]]], padding="same", device=device)
    assert oprt.asarray(y).numpy().tolist() == [[[21, 32, 3]]]


@pytest.mark.parametrize("op", [ops.conv, ops.conv_transpose])
def test_an_empty_batch_has_gradients_of_zero(op, device):
    x, w = (
        oprt.asarray(np.ones(s, np.float32), device=device) for s in [(0, 4, 5, 5), (4, 4, 3, 3)]
    )
    assert op(x, w, padding=1).shape == (0, 4, 5, 5)
    dx, dw = oprt.grad(lambda x, w: op(x, w).sum(), (0, 1))(x, w)
    assert (dx.shape, dw.shape, dw.numpy().any()) == (x.shape, w.shape, False)


@pytest.mark.parametrize(
    ("op", "shapes", "how", "message"),
    [
        (ops.conv, [(3, 8, 8), (4, 3, 3, 3)], {}, r"got \(3, 8, 8\) and \(4, 3, 3, 3\).*x\[None\]"),
        (
            ops.conv,
            [(1, 8, 8, 3), (4, 3, 3, 3)],
            {},
            r"has 8 channels, but w .* takes 3.*transpose",
        ),
        (ops.conv, [(1, 3, 4), (4, 3, 3)], {"dilation": 2}, r"spans \(5,\).*x \(1, 3, 4\)"),
        (
            ops.conv,
            [(1, 3, 4), (4, 1, 3)],
            {"groups": 3},
            r"divide the first axis of w \(4, 1, 3\)",
        ),
        (ops.conv, [(1, 3, 4), (4, 3, 3), (3,)], {}, r"bias must have shape \(4,\), got \(3,\)"),
        (
            ops.conv,
            [(1, 3, 4), (4, 3, 3)],
            {"stride": 0},
            "stride is one integer or 1, of at least 1",
        ),
        (ops.conv, [(1, 3, 4), (4, 3, 3)], {"padding": -1}, "of at least 0, got -1"),
        (ops.conv, [(1, 3, 4), (4, 3, 3)], {"padding": (1, 0)}, r"use \[\(1, 0\)\]"),
        (ops.conv, [(1, 3, 4), (4, 3, 3)], {"padding": "same", "stride": 2}, "a stride of 1"),
        (ops.conv_transpose, [(1, 3, 4), (4, 3, 3)], {}, r"3 channels.*takes 4.*are \(C, K"),
        (ops.conv_transpose, [(1, 3, 4), (3, 3, 3)], {"output_padding": 1}, "less than the stride"),
        (ops.conv_transpose, [(1, 3, 4), (3, 3, 3)], {"padding": 3}, "leave no result"),
    ],
)
def test_bad_arguments(op, shapes, how, message):
    with pytest.raises(ValueError, match=message):
        op(*map(np.ones, shapes), **how)
