import ml_dtypes
import numpy as np
import pytest

import oprt
from oprt import cuda, ops
from tests.ops.samples import attended
from tests.support import assert_close_by_norm, plan_on_gpu, random, spec, wide

# Batch, heads, groups, queries, keys, width; the mask's shape and dtype; whether it is causal.
CASES = {
    "plain": ((2, 4, 4, 64, 96, 32), None, False),
    "causal": ((2, 2, 2, 130, 130, 64), None, True),
    "causal, more keys": ((1, 2, 2, 40, 72, 64), None, True),
    "grouped": ((2, 6, 2, 48, 48, 128), None, True),
    "padding": ((3, 2, 2, 37, 37, 32), ((3, 1, 1, 37), "bool"), False),
    "even padding": ((3, 2, 2, 200, 200, 64), ((3, 1, 1, 200), "bool"), False),
    "odd mask": ((2, 2, 2, 35, 139, 32), ((2, 1, 35, 139), None), False),
    "additive": ((2, 3, 3, 40, 56, 16), ((3, 40, 56), None), False),
    "float32 mask": ((2, 2, 2, 33, 51, 8), ((33, 51), "float32"), True),
    "one query": ((2, 4, 1, 1, 77, 64), ((2, 1, 1, 77), "bool"), False),
    "one key": ((1, 1, 1, 1, 1, 8), None, False),
    "narrow": ((2, 2, 2, 9, 9, 12), None, False),
    "brief, grouped and causal": ((2, 6, 2, 24, 40, 64), None, True),
    "brief, one query": ((2, 4, 2, 1, 45, 64), ((2, 1, 1, 45), "bool"), False),
    "brief and wide": ((1, 2, 2, 13, 16, 256), ((13, 16), None), False),
}


def reference_gradients(q, k, v, bias, causal, dy):
    repeats, scale = q.shape[1] // k.shape[1], q.shape[-1] ** -0.5
    weights = attended(
        q, k, np.broadcast_to(np.eye(k.shape[2]), (*k.shape[:3], k.shape[2])), bias, None, causal
    )
    along = dy @ v.repeat(repeats, 1).swapaxes(2, 3)
    scores = weights * (along - (weights * along).sum(-1, keepdims=True)) * scale
    shared = scores.swapaxes(2, 3) @ q, weights.swapaxes(2, 3) @ dy
    dk, dv = (x.reshape(len(x), -1, repeats, *x.shape[2:]).sum(2) for x in shared)
    return scores @ k.repeat(repeats, 1), dk, dv


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(device, name):
    (batch, heads, groups, queries, keys, width), masking, causal = CASES[name]
    dtype = ["float16", "bfloat16"][list(CASES).index(name) % 2]
    q, dy = (random(batch, heads, queries, width, dtype=dtype, seed=seed) for seed in (0, 1))
    k, v = (random(batch, groups, keys, width, dtype=dtype, seed=seed) for seed in (2, 3))
    mask, bias = None, 0
    if masking:
        mask = random(*masking[0])
        mask = mask > -0.5 if masking[1] == "bool" else mask.astype(masking[1] or dtype)
        bias = np.where(mask, 0, -np.inf) if masking[1] == "bool" else wide(mask)

    @oprt.jit
    def both(q, k, v, mask, dy):
        y, pullback = oprt.vjp(lambda *qkv: ops.attention(*qkv, mask, causal=causal), q, k, v)
        return y, *pullback(dy)

    exact = [wide(x) for x in (q, k, v)]
    expected = (
        attended(*exact, bias, None, causal),
        *reference_gradients(*exact, bias, causal, wide(dy)),
    )
    for result, right in zip(both(q, k, v, mask, dy), expected, strict=True):
        np.testing.assert_allclose(wide(result), right, 0.03, 0.04)
        if keys > 1:
            assert_close_by_norm(result, right, dtype)
    assert_close_by_norm(ops.attention(q, k, v, mask, causal=causal), expected[0], dtype)
    is_too_wide = device == "cuda" and width > 128 and cuda.gpu("cuda:0").info.capability[0] != 9
    if device == "cuda" and queries > 1 and name != "narrow" and not is_too_wide:
        explained = oprt.explain(both, q, k, v, mask, dy)
        assert [step.backend for step in explained.steps].count("cudnn") == 2, explained


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("length", [16, 160])  # cuDNN has another engine for each.
def test_a_query_with_no_key_gives_zeros(device, dtype, length):
    q, k, v = (random(2, 2, length, 32, dtype=dtype, seed=seed) for seed in range(3))
    mask = np.ones((2, 1, length, length), bool)
    mask[0, 0, 3] = False
    y, pullback = oprt.vjp(lambda *qkv: ops.attention(*qkv, mask), q, k, v)
    dq, dk, dv = pullback(np.ones_like(y))
    assert not y[0, :, 3].any()
    assert not dq[0, :, 3].any()
    assert all(np.isfinite(x).all() and x.any() for x in (y, dq, dk, dv))


@pytest.mark.parametrize("length", [16, 160])
def test_padding_with_the_lowest_bfloat16(device, length):
    q, k, v = (random(2, 2, length, 32, dtype="bfloat16", seed=seed) for seed in range(3))
    mask = np.zeros((2, 1, 1, length), "bfloat16")
    mask[0, ..., 9:] = mask[1] = ml_dtypes.finfo("bfloat16").min
    y = ops.attention(q, k, v, mask)
    unpadded = attended(wide(q[:1]), wide(k[:1, :, :9]), wide(v[:1, :, :9]))
    assert_close_by_norm(y[:1], unpadded, "bfloat16")
    np.testing.assert_allclose(wide(y[1]) - wide(v[1]).mean(1, keepdims=True), 0, atol=4e-3)
    dv = oprt.grad(lambda v: ops.attention(q, k, v, mask).sum())(v)
    np.testing.assert_allclose(wide(dv[1]), 1, 0.01)


def test_a_row_of_very_low_scores(device):
    q, k, v = (random(1, 2, 192, 64, dtype="float16", seed=seed) for seed in range(3))
    mask = np.zeros((192, 192), "float16")
    mask[5] = -200
    dq = oprt.grad(lambda q: ops.attention(q, k, v, mask).sum())(q)
    expected = reference_gradients(wide(q), wide(k), wide(v), 0, False, np.ones(q.shape))[0]
    assert_close_by_norm(dq, expected, "float16")


def test_a_new_scale_and_only_one_gradient(device):
    q, k, v = (random(2, 2, 24, 32, dtype="float16", seed=seed) for seed in range(3))
    for scale in (0.3, -0.1):
        expected = attended(wide(q), wide(k), wide(v), scale=scale)
        assert_close_by_norm(ops.attention(q, k, v, scale=scale), expected, "float16")
    dk = oprt.grad(lambda k: ops.attention(q, k, v).sum())(k)
    expected = reference_gradients(wide(q), wide(k), wide(v), 0, False, np.ones(q.shape))[1]
    assert_close_by_norm(dk, expected, "float16")


def self_attention(packed, padding):
    batch, length, _ = packed.shape
    q, k, v = packed.reshape(batch, length, 3, 4, 32).transpose(2, 0, 3, 1, 4)
    return (
        ops.attention(q, k, v, padding[:, None, None])
        .transpose(0, 2, 1, 3)
        .reshape(batch, length, -1)
    )


def test_strided_heads_need_no_copy(device):
    steps = plan_on_gpu(
        self_attention, spec(2, 24, 384, dtype="float16"), spec(2, 24, dtype="float16")
    ).steps
    assert [step.backend for step in steps] == ["cudnn"]
    packed, padding = random(2, 24, 384, dtype="float16"), random(2, 24, dtype="float16")
    q, k, v = wide(packed).reshape(2, 24, 3, 4, 32).transpose(2, 0, 3, 1, 4)
    expected = (
        attended(q, k, v, wide(padding)[:, None, None]).transpose(0, 2, 1, 3).reshape(2, 24, -1)
    )
    assert_close_by_norm(oprt.jit(self_attention)(packed, padding), expected, "float16")


def test_the_gradient_of_a_packed_projection_needs_no_copy(device):
    def attend(packed):
        q, k, v = (x.reshape(2, 40, 4, 32).transpose(0, 2, 1, 3) for x in ops.split(packed, 3, -1))
        return ops.attention(q, k, v, causal=True)

    def gradient(packed, dy):
        return oprt.vjp(attend, packed)[1](dy)[0]

    packed, dy = random(2, 40, 384, dtype="float16"), random(2, 4, 40, 32, dtype="float16")
    steps = plan_on_gpu(gradient, *(spec(*x.shape, dtype="float16") for x in (packed, dy))).steps
    assert [step.backend for step in steps] == ["cudnn", "cudnn"]
    assert [place[1:] for place in steps[1].outputs] == [
        ((40 * 384, 32, 384, 1), offset) for offset in (0, 128, 256)
    ]
    q, k, v = wide(packed).reshape(2, 40, 3, 4, 32).transpose(2, 0, 3, 1, 4)
    expected = np.stack(reference_gradients(q, k, v, 0, True, wide(dy))).transpose(1, 3, 0, 2, 4)
    assert_close_by_norm(oprt.jit(gradient)(packed, dy), expected.reshape(packed.shape), "float16")


def test_any_rank_and_empty_arrays(device):
    q, k, v = (random(3, 2, 2, 5, 8, seed=seed) for seed in range(3))
    exact = [wide(x) for x in (q, k, v)]
    assert_close_by_norm(
        ops.attention(q, k[0], v[0]), attended(exact[0], *(x[0] for x in exact[1:])), "float32"
    )
    assert_close_by_norm(
        ops.attention(q[0, 0, 0], k[0, 0, 0], v[0, 0, 0]), attended(*exact)[0, 0, 0], "float32"
    )
    half = q.astype("float16")
    assert ops.attention(half[:0], half[:0], half[:0]).shape == (0, 2, 2, 5, 8)
    assert not ops.attention(half, half[..., :0, :], half[..., :0, :]).any()


def gradients_of_causal(q, k, v, dy):
    return oprt.vjp(lambda *qkv: ops.attention(*qkv, causal=True), q, k, v)[1](dy)


@pytest.mark.parametrize(
    ("q", "groups", "chunks"),
    [
        ((2, 4, 2048, 64), 4, ""),
        ((25, 4, 2048, 64), 2, ", in 2 chunks of 52 heads"),
        ((1, 32, 4096, 64), 4, ", in 2 chunks of 16 heads"),
        ((2, 8, 8192, 64), 1, ", in 4 chunks of 4 heads"),
        ((1, 16, 65536, 64), 16, ", in 16 chunks of 1 heads"),
    ],
)
def test_the_gradient_takes_as_many_heads_as_fit_its_workspace(q, groups, chunks):
    q, k = spec(*q, dtype="bfloat16"), spec(q[0], groups, *q[2:], dtype="bfloat16")
    steps = plan_on_gpu(gradients_of_causal, q, k, k, q).steps
    sources = [step.kernel.source for step in steps if step.backend == "cudnn"]
    assert sources == ["cuDNN graph, sdpa", f"cuDNN graph, sdpa_backward{chunks}"]


def test_the_gradient_reads_a_padding_mask_where_it_is():
    def gradients(q, mask):
        return oprt.vjp(lambda *qkv: ops.attention(*qkv, mask), q, q, q)[1](q)

    q, mask = spec(32, 2, 8192, 64, dtype="bfloat16"), spec(32, 1, 1, 8192, dtype="bool")
    assert plan_on_gpu(gradients, q, mask).arena_bytes < 128 << 20


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("length", "groups"), [(8192, 16), (8192, 2), pytest.param(65536, 16, marks=pytest.mark.big)]
)
def test_the_memory_of_a_long_gradient(length, groups, torch):
    q, dy = torch.randn(2, 1, 16, length, 64, dtype=torch.bfloat16, device="cuda")
    k, v = torch.randn(2, 1, groups, length, 64, dtype=torch.bfloat16, device="cuda")
    leaves = [each.clone().requires_grad_() for each in (q, k, v)]
    y = torch.nn.functional.scaled_dot_product_attention(*leaves, is_causal=True, enable_gqa=True)
    expected, ours = torch.autograd.grad(y, leaves, dy), oprt.jit(gradients_of_causal)
    for deterministic, scores in [(True, max(512 << 20, 2 * length**2)), (False, 0)]:
        with oprt.options(deterministic=deterministic):
            assert oprt.explain(ours, q, k, v, dy).scratch_bytes < scores + 8 * q.nbytes
            first, second = ours(q, k, v, dy), ours(q, k, v, dy)
        for result, right in zip(first, expected, strict=True):
            assert torch.dist(result.float(), right.float()) < 0.008 * right.float().norm()
        assert not deterministic or all(map(torch.equal, first, second))
    torch.cuda.empty_cache()


@pytest.mark.gpu
def test_running_out_of_memory_names_the_option():
    q, ours = oprt.zeros((1, 2, 8192, 64), "float16"), oprt.jit(gradients_of_causal)
    oprt.set_memory_limit(oprt.memory_stats()["allocated"] + (64 << 20))
    try:
        with pytest.raises(MemoryError, match=r"options\(deterministic=False\)"):
            ours(q, q, q, q)
        with oprt.options(deterministic=False):
            assert not ours(q, q, q, q)[0].numpy().any()
    finally:
        oprt.set_memory_limit(None)


def test_explain_says_why_cudnn_stands_back():
    steps = plan_on_gpu(ops.attention, *[spec(2, 4, 64, 32)] * 3).steps
    assert [step.backend for step in steps] == ["cublaslt", "nvrtc", "cublaslt"]
    assert "takes float16 and bfloat16" in steps[0].declined["cudnn"]


@pytest.mark.gpu
def test_naming_cudnn():
    q, mask = random(1, 2, 16, 32, dtype="float16"), np.tri(16, dtype=bool)
    expected = attended(*[wide(q)] * 3, causal=True)
    assert_close_by_norm(ops.attention(q, q, q, mask, backend="cudnn"), expected, "float16")
    with pytest.raises(oprt.Unsupported, match="float16 and bfloat16"):
        ops.attention(*[wide(q)] * 3, backend="cudnn")


@pytest.mark.parametrize(
    ("shapes", "mask", "message"),
    [
        ([(4, 8), (5, 7), (5, 8)], None, r"needs q \[..., L, E\]"),
        ([(3, 4, 8), (2, 5, 8), (2, 5, 8)], None, "multiple of k's"),
        ([(4, 8), (5, 8), (5, 8)], np.ones((5, 4), bool), "does not broadcast to the scores"),
        ([(4, 8), (5, 8), (5, 8)], np.ones((4, 5), int), "Use mask != 0"),
    ],
)
def test_errors(shapes, mask, message):
    with pytest.raises(oprt.OprtError, match=message):
        ops.attention(*(random(*shape) for shape in shapes), mask)
