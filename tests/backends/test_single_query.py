"""Attention of one query over a cache."""

import numpy as np
import pytest
import scipy.special

import oprt
from oprt import ops
from tests.support import AMPERE, HOPPER, assert_close_by_norm, plan_on_gpu, random, spec, wide


def attend(q, k, v, lengths, **settings):
    return ops.attention(q, k, v, lengths=lengths, **settings)


def reference(q, k, v, lengths, window=None, scale=None):
    """Each item sees a cache of its exact length."""
    result = np.zeros((*q.shape[:3], v.shape[3]))
    for item, end in enumerate(lengths):
        used = slice(max(end - (window or end), 0), end)
        keys, values = (wide(x[item, :, used]).repeat(q.shape[1] // x.shape[1], 0) for x in (k, v))
        scores = wide(q[item]) @ keys.swapaxes(1, 2) * (scale or q.shape[3] ** -0.5)
        result[item] = scipy.special.softmax(scores, -1) @ values if end else 0
    return result


def cache(dtype, heads, groups, keys, key_width, value_width):
    """Its unused slots hold NaN."""
    lengths = np.array([keys, 0, 1, keys // 2 + 1], "int32")
    q = random(4, heads, 1, key_width, dtype=dtype)
    k = random(4, groups, keys, key_width, dtype=dtype, seed=1)
    v = random(4, groups, keys, value_width, dtype=dtype, seed=2)
    for item, end in enumerate(lengths):
        k[item, :, end:] = v[item, :, end:] = np.nan
    return q, k, v, lengths


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        (("bfloat16", 3, 3, 600, 64, 64), {}),
        (("bfloat16", 6, 2, 300, 128, 128), {"window": 130}),
        (("float16", 2, 1, 70, 256, 8), {"scale": -0.1}),
        (("float16", 1, 1, 9, 24, 80), {"window": 1}),
        (("float32", 2, 2, 2100, 4, 4), {}),
        (("float32", 4, 2, 65, 72, 128), {}),
    ],
)
def test_it_sees_only_the_keys_in_use(case, settings, device):
    arrays = cache(*case)
    result = oprt.jit(attend)(*arrays, **settings)
    assert_close_by_norm(result, reference(*arrays, **settings), case[0])
    assert not wide(result)[1].any()


@pytest.mark.parametrize("view", ["heads inside", "unaligned", "transposed"])
def test_views_of_a_cache(view, device):
    q, k, v, lengths = arrays = cache("float16", 2, 2, 40, 16, 16)

    def viewed(x):
        if view == "unaligned":
            return oprt.asarray(np.pad(x, [(0, 0)] * 3 + [(1, 0)]))[..., 1:]
        axes = (0, 2, 1, 3) if view == "heads inside" else (0, 1, 3, 2)
        return oprt.asarray(x.transpose(axes).copy()).transpose(axes)

    result = attend(*map(viewed, (q, k, v)), lengths)
    assert_close_by_norm(result, reference(*arrays), "float16")


def test_extreme_scores(device):
    q, v = np.ones((4, 1, 1, 4), "float32"), np.tile(np.eye(4, dtype="float32"), (4, 1, 1, 1))
    k = np.zeros_like(v)
    k[:, 0, :, 0] = [
        [-np.inf] * 4,
        [-1e30, -np.inf, -1e30, -2e30],
        [0, 1e30, 0, 0],
        [0, np.nan, 0, 0],
    ]
    expected = [[0] * 4, [0.5, 0, 0.5, 0], [0, 1, 0, 0], [np.nan] * 4]
    np.testing.assert_array_equal(wide(attend(q, k, v, np.full(4, 4)))[:, 0, 0], expected)


@pytest.mark.parametrize("card", [AMPERE, HOPPER])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_it_is_one_launch_after_the_lengths_are_clipped(dtype, card):
    q, k = spec(2, 8, 1, 64, dtype=dtype), spec(2, 2, 512, 64, dtype=dtype)
    _, step = plan_on_gpu(attend, q, k, k, spec(2, dtype="int32"), info=card).steps
    assert (step.backend, step.nodes[0].op.name) == ("nvrtc", "SDPA")


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_few_long_heads_are_left_to_cudnn_where_it_takes_them(dtype):
    q, k = spec(1, 8, 1, 128, dtype=dtype), spec(1, 2, 8192, 128, dtype=dtype)
    steps = plan_on_gpu(attend, q, k, k, spec(1, dtype="int32")).steps
    is_ours = any("single_query.cuh" in (step.kernel.source or "") for step in steps)
    assert is_ours == (dtype == "float32")
