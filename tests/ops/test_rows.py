"""Norms and softmax at each way of dealing a row out to threads, and indexing."""

import numpy as np
import pytest
import scipy.special

import oprt
from oprt import ops
from tests.ops.samples import norm
from tests.support import assert_close_by_norm, assert_rounded_once, random, wide

SHAPES = [
    (70_001, 4),
    (9000, 384),
    (333, 49),
    (130, 250),
    (5, 1001),
    (700, 4096),
    (70, 32768),
    (3, 50_264),
    (2, 200_001),
    (2, 300_000),
    (1, 64),
]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("shape", SHAPES)
def test_softmax_both_ways(shape, dtype, device):
    x, dy = random(*shape, dtype=dtype), random(*shape, dtype=dtype, seed=1)
    y = scipy.special.softmax(wide(x), -1)
    result, pullback = oprt.vjp(ops.softmax, x)
    assert_rounded_once(result, y, dtype)
    assert_rounded_once(result[-1], y[-1], dtype)
    assert_rounded_once(pullback(dy)[0], y * (dy - (y * dy).sum(-1, keepdims=True)), dtype, 8)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("shape", SHAPES)
def test_layer_norm_both_ways(shape, dtype, device):
    x, dy = random(*shape, dtype=dtype), random(*shape, dtype=dtype, seed=1)
    w, b = random(shape[1], dtype=dtype), random(shape[1], dtype=dtype, seed=1)
    unit, g = norm(wide(x), -1), wide(dy) * w
    dx = g - g.mean(-1, keepdims=True) - unit * (g * unit).mean(-1, keepdims=True)
    dx /= np.sqrt(wide(x).var(-1, keepdims=True) + 1e-5)
    result, pullback = oprt.vjp(ops.layer_norm, x, w, b)
    expected = (unit * w + b, dx, (dy * unit).sum(0), wide(dy).sum(0))
    for found, wanted in zip((result, *pullback(dy)), expected, strict=True):
        assert_rounded_once(found, wanted, dtype, 8)


def test_layer_norm_far_from_zero(device):
    result = ops.layer_norm(np.float32([40000, 40001, 40002, 40003]))
    np.testing.assert_allclose(result, [-1.34163542, -0.4472118067, 0.4472118067, 1.34163542], 1e-6)


def test_softmax_of_masked_and_huge_values(device):
    x = np.float32([[-np.inf, 0, 0], [3e38, 0, -3e38], [np.nan, 0, 0]])
    np.testing.assert_array_equal(ops.softmax(x), [[0, 0.5, 0.5], [1, 0, 0], [np.nan] * 3])
    losses = ops.softmax_cross_entropy(x[[0, 0, 0, 0]], np.array([1, 0, 3, -1]))
    np.testing.assert_allclose(losses, [np.log(2), np.inf, np.nan, np.nan], 1e-6)


@pytest.mark.parametrize("dtype", ["float16", "float64", "int32", "int64", "bool"])
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_extrema_and_their_positions(axis, dtype, device):
    x = (3 * random(300, 700)).round().astype(dtype)
    for op, reference in (
        (ops.reduce_max, np.max),
        (ops.reduce_min, np.min),
        (ops.argmax, np.argmax),
    ):
        np.testing.assert_array_equal(op(x, axis), np.asarray(reference(x, axis)), strict=True)


def test_nan_is_the_largest(device):
    x = np.float32([[1, np.nan, np.inf, np.nan]])
    assert ops.argmax(x, 1, keepdims=True).tolist() == [[1]]
    assert np.isnan([ops.reduce_max(x), ops.reduce_min(x), ops.reduce_mean(x[:0])]).all()


@pytest.mark.parametrize(
    ("dtype", "missing"), [("float16", np.nan), ("float64", np.nan), ("int32", 0), ("bool", 0)]
)
@pytest.mark.parametrize("width", [1, 3, 64])
def test_an_index_out_of_range_reads_nothing(width, dtype, missing, device):
    table = oprt.asarray(np.ones((6, width), dtype))[1:5]
    result = ops.gather(table, [3, 4, -4, -5, 2**40, -(2**62)]).numpy()
    np.testing.assert_array_equal(
        result[:, -1], np.array([1, missing, 1, missing, missing, missing], dtype)
    )


@pytest.mark.parametrize("width", [1, 70, 1500])
def test_an_embeddings_gradient(width, device):
    table, dy = random(50, width), random(999, width)
    at = np.random.default_rng(0).integers(-50, 60, 999)
    expected = np.zeros(table.shape)
    np.add.at(expected, at[at < 50], wide(dy)[at < 50])
    _, pullback = oprt.vjp(lambda table: ops.gather(table, at), table)
    assert_close_by_norm(pullback(dy)[0], expected, "float32")


def test_joining_mixed_and_empty_parts(device):
    a, b = np.ones((2, 0), "int32"), random(2, 3)
    np.testing.assert_array_equal(
        oprt.run_op("Concat", a, b, b > 0, axis=1), np.hstack([b, b > 0]), strict=True
    )
    assert oprt.jit(lambda x, y: ops.stack([x.sum(), y, 3]))(np.ones(4), 2.0).tolist() == [4, 2, 3]
    with pytest.raises(ValueError, match=r"cannot join \(2, 3\) and \(3, 2\) along axis 0"):
        ops.concat([b, b.T])


def test_several_kinds_of_column_total_beside_rows(device):
    def totals(x):
        return x.sum(1), x.sum(0), x.max(0), (x > 0).sum(0)

    x = random(512, 1024, dtype="float64")
    for found, wanted in zip(oprt.jit(totals)(x), totals(x), strict=True):
        np.testing.assert_allclose(found, wanted, 1e-10, 1e-12)
