"""Each backend draws its own mask. With the identity as v, the result shows which."""

import dataclasses

import numpy as np
import pytest

import oprt
from oprt import ops
from tests.support import HOPPER, assert_close_by_norm, plan_on_gpu, random, spec, wide

RATE = 0.1
KEY = np.array([-3, 5], "int32")
# Batch, heads, groups, queries, keys; the mask's dtype; whether it is causal; deterministic.
CASES = {
    "plain": ((2, 4, 4, 128, 128), None, False, False),
    "causal": ((2, 3, 3, 300, 300), None, True, False),
    "deterministic and grouped": ((2, 4, 2, 130, 136), None, True, True),
    "padding": ((3, 2, 2, 197, 197), "bool", False, False),
    "brief": ((2, 2, 2, 24, 40), None, False, True),
    "a learned mask": ((2, 2, 2, 72, 104), "bfloat16", True, False),
    "only the forward pass suits cuDNN": ((2, 2, 1, 48, 64), "bool", False, False),
    "the same with no mask": ((2, 2, 1, 48, 64), None, False, True),
    "deterministic, with padding": ((2, 2, 2, 128, 256), "bool", False, True),
    "one query": ((2, 2, 2, 1, 40), None, False, False),
}


def dropped(q, k, v, key, mask=None, causal=False):
    return ops.attention(q, k, v, mask, key=key, dropout=RATE, causal=causal)


def shown_weights(q, k, key, mask=None, causal=False):
    """From as many columns of the identity at a time as v has in the other calls."""
    keys, width = k.shape[2:]
    parts = [
        dropped(q, k, np.zeros_like(k) + np.eye(keys, width, -at, k.dtype), key, mask, causal)
        for at in range(0, keys, width)
    ]
    return wide(np.concatenate(parts, -1)[..., :keys])


def reference(q, k, v, bias, gains, dy):
    """The result, and the gradients of q, k, v and the bias."""
    repeats, scale = q.shape[1] // k.shape[1], q.shape[-1] ** -0.5
    k, v = k.repeat(repeats, 1), v.repeat(repeats, 1)
    weights = np.exp(q @ k.swapaxes(2, 3) * scale + bias)
    weights /= weights.sum(-1, keepdims=True)
    along = dy @ v.swapaxes(2, 3) * gains
    scores = weights * (along - (weights * along).sum(-1, keepdims=True))
    shared = scores.swapaxes(2, 3) @ q * scale, (weights * gains).swapaxes(2, 3) @ dy
    dk, dv = (x.reshape(len(x), -1, repeats, *x.shape[2:]).sum(2) for x in shared)
    return weights * gains @ v, scores @ k * scale, dk, dv, scores.sum(0)


@pytest.mark.parametrize("width", [64, 40, 128, 256])
@pytest.mark.parametrize("name", CASES)
def test_the_gradient_is_that_of_the_forward_mask(device, name, width):
    if width != 64 and device == "cpu":
        pytest.skip("the width matters only to cuDNN's choice of engine")
    (batch, heads, groups, queries, keys), masking, causal, deterministic = CASES[name]
    q, dy = (random(batch, heads, queries, width, dtype="bfloat16", seed=seed) for seed in (0, 1))
    k, v = (random(batch, groups, keys, width, dtype="bfloat16", seed=seed) for seed in (2, 3))
    mask, bias = None, np.where(np.tri(queries, keys) + (not causal), 0, -np.inf)
    if masking == "bool":
        mask = random(batch, 1, 1, keys) > -0.5
        bias = np.where(mask, bias, -np.inf)
    elif masking:
        mask = random(heads, queries, keys, dtype=masking)
        bias = bias + wide(mask)
    learned = [mask] if masking == "bfloat16" else []

    def forward(q, k, v, own=mask):
        return dropped(q, k, v, KEY, own, causal)

    with oprt.options(deterministic=deterministic):
        y, pullback = oprt.vjp(forward, q, k, v, *learned)  # Each pass has a plan of its own.
        results = y, *pullback(dy)
    if device == "cuda" and queries > 1:
        assert "cudnn" in [step.backend for step in oprt.explain(forward, q, k, v).steps]
    gains = (shown_weights(q, k, KEY, mask, causal) != 0) / (1 - RATE)
    expected = reference(wide(q), wide(k), wide(v), bias, gains, wide(dy))
    for result, right in zip(results, expected, strict=False):
        assert_close_by_norm(result, right, "bfloat16")


def test_the_rate_and_a_new_mask_for_each_head_and_key(device):
    q = np.zeros((2, 2, 256, 64), "bfloat16")
    keys = [KEY, *(KEY + np.eye(2)), *np.asarray(oprt.random.split(KEY, 2))]
    weights = np.stack([shown_weights(q, q, key.astype("int32")) for key in keys])
    np.testing.assert_allclose(weights[weights != 0], 1 / 256 / (1 - RATE), 0.01)
    masks = (weights == 0).reshape(20, -1)
    assert abs(masks.mean() - RATE) < 0.002
    np.testing.assert_allclose(np.corrcoef(masks), np.eye(20), atol=0.025)
    np.testing.assert_array_equal(shown_weights(q, q, KEY), weights[0])


def test_one_forward_pass_and_a_batch_of_cotangents(device):
    q, k, v = (random(1, 2, 40, 64, dtype="float16", seed=seed) for seed in range(3))
    dys = random(3, *q.shape, dtype="float16", seed=3)

    @oprt.jit
    def gradients(q, k, v, key, dys):
        return oprt.vmap(oprt.vjp(lambda v: dropped(q, k, v, key), v)[1])(dys)[0]

    expected = shown_weights(q, k, KEY).swapaxes(2, 3) @ wide(dys)
    assert_close_by_norm(gradients(q, k, v, KEY, dys), expected, "float16")


@pytest.mark.gpu
def test_a_captured_graph_reads_its_key_anew(torch):
    q = torch.randn(2, 2, 128, 64, dtype=torch.bfloat16, device="cuda")
    key, graph = torch.tensor([1, 2], dtype=torch.int32, device="cuda"), torch.cuda.CUDAGraph()
    first = dropped(q, q, q, key)
    with torch.cuda.graph(graph):
        replayed = dropped(q, q, q, key)
    key += 1
    graph.replay()
    assert torch.equal(replayed, dropped(q, q, q, key))
    assert not torch.equal(replayed, first)


def on_cudnn(shape, keys, info=HOPPER, rate=RATE):
    def both(q, k, key, mask):
        y, pullback = oprt.vjp(lambda *x: ops.attention(*x, mask, key=key, dropout=rate), q, k, k)
        return y, *pullback(q)

    q, k = spec(*shape, 64, dtype="bfloat16"), spec(*shape[:2], keys, 64, dtype="bfloat16")
    steps = plan_on_gpu(
        both, q, k, spec(2, dtype="int32"), spec(keys, dtype="bool"), info=info
    ).steps
    assert not any("chunks" in step.kernel.source for step in steps if step.backend == "cudnn")
    return [step.nodes[0].op.name for step in steps if step.backend == "cudnn"]


def test_both_passes_take_their_mask_from_one_backend():
    assert on_cudnn((16, 12, 2048), 2048) == ["SDPA", "SDPABackward"]
    assert on_cudnn((2, 2, 64), 64) == ["SDPA", "SDPA"]
    assert on_cudnn((2, 2, 1), 128) == []
    assert on_cudnn((2, 2, 128), 128, rate=1.0) == []
    assert on_cudnn((2, 2, 128), 128, dataclasses.replace(HOPPER, capability=(10, 0))) == []
    with pytest.raises(oprt.OprtError, match="must drop the same weights"):
        on_cudnn((4096, 16, 512), 128)
