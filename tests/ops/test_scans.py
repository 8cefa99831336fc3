"""Running sums, products and extremes, against `itertools.accumulate`."""

import itertools
import math
import operator

import numpy as np
import pytest

import oprt
from oprt import ops
from oprt.ops.scans import accumulate, scan
from tests.support import FLOATS, assert_close, plan_on_gpu, random, spec, wide

JOINS = {
    "add": operator.add,
    "multiply": operator.mul,
    "maximum": lambda a, b: a if a > b or a != a else b,
    "minimum": lambda a, b: a if a < b or a != a else b,
}


def accumulated(x, by="add", axis=-1):
    return np.apply_along_axis(lambda r: [*itertools.accumulate(r.tolist(), JOINS[by])], axis, x)


def whole(*shape, dtype="float32"):
    """Their sums are exact in float32, in any order."""
    return np.random.default_rng(shape).integers(-3, 5, shape).astype(dtype)


def run(x, by, axis=-1):
    return np.asarray(oprt.jit(lambda x: accumulate(x, by, axis))(x))


def assert_equal(result, expected):
    np.testing.assert_array_equal(np.asarray(result), expected, strict=True)


@pytest.mark.parametrize("length", [1, 3, 8, 100, 128, 129, 512, 513, 1001, 4096, 4097, 140_001])
def test_lengths_around_a_pack_a_warp_and_a_tile(device, length):
    x = whole(9000 // length + 2, length)
    assert_equal(ops.cumsum(x, -1), accumulated(x).astype(np.float32))


@pytest.mark.parametrize("dtype", [*FLOATS, "int32", "int64", "bool"])
def test_sums_of_every_dtype_are_rounded_once(device, dtype):
    for shape, axis in ((50, 24), 1), ((2, 9000), 1), ((700, 9), 0):
        x = whole(*shape, dtype=dtype)
        expected = accumulated(x.astype(np.int64), axis=axis)
        assert_equal(ops.cumsum(x, axis), expected.astype(dtype if dtype in FLOATS else np.int64))


@pytest.mark.parametrize(
    ("shape", "axis"), [((3, 700), 0), ((4, 127, 5), 1), ((2, 1001, 33), -2), ((140_000, 2), 0)]
)
def test_any_axis(device, shape, axis):
    x = whole(*shape)
    assert_equal(ops.cumsum(x, axis), accumulated(x, axis=axis).astype(np.float32))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[..., 1:],
        lambda x: x[::-1, :, ::-1],
        lambda x: x[:, 0, ::2],
        lambda x: x.reshape(-1, 4).T,
        lambda x: x.reshape(2, 2, 4, -1)[:, ::-1, :3].transpose(2, 1, 0, 3),
    ],
)
def test_views(device, view):
    x = whole(2, 2, 4400)
    result = oprt.jit(lambda x: ops.cumsum(view(x), -1))(x)
    assert_equal(result, accumulated(view(x)).astype(np.float32))


def test_numpys_arguments(device):
    x = np.float32([[0.5, 1.5], [2.5, 3.5]])
    assert_equal(ops.cumsum(x), np.float32([0.5, 2, 4.5, 8]))
    assert_equal(ops.cumsum(x, 0, "int32"), np.int32([[0, 1], [2, 4]]))
    assert_equal(ops.cumsum(np.array(2, np.float32)), np.float32([2]))
    assert_equal(ops.cumsum(x[:0], 0), x[:0])
    with pytest.raises(ValueError, match="axis 2 is out of range"):
        ops.cumsum(x, 2)


def test_integers_are_exact_and_wrap(device):
    assert_equal(ops.cumsum(np.int32([2**31 - 1] * 3)), np.int64([1, 2, 3]) * (2**31 - 1))
    assert_equal(
        ops.cumsum(np.int64([2**63 - 2, 1, 1])), np.int64([2**63 - 2, 2**63 - 1, -(2**63)])
    )
    assert_equal(
        run(np.arange(1, 21, dtype=np.int32), "multiply")[-1], np.int64(math.factorial(20))
    )


def test_what_is_not_finite_reaches_only_later_sums(device):
    x = np.full(9000, -0.0, np.float32)
    x[5000], x[8500] = np.inf, -np.inf
    result = np.asarray(ops.cumsum(x))
    assert_equal(result, np.repeat(np.float32([0, np.inf, np.nan]), [5000, 3500, 500]))
    assert np.signbit(result[:5000]).all()


@pytest.mark.parametrize(
    ("by", "dtype"), [("maximum", "float32"), ("minimum", "bfloat16"), ("maximum", "int64")]
)
@pytest.mark.parametrize("axis", [0, 1])
def test_extremes(device, by, dtype, axis):
    x = whole(2, 9000).cumsum(1) * (1 if by == "maximum" else -1) - 100
    x[1, 7000] = np.nan if dtype in FLOATS else 0
    x = np.ascontiguousarray(np.moveaxis(x, 1, axis), dtype)
    assert_equal(wide(run(x, by, axis)), accumulated(wide(x), by, axis))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("axis", [0, 1])
def test_products_overflow_only_where_a_prefix_does(device, dtype, axis):
    exponent = np.finfo(dtype).maxexp - 8
    swings = 2.0 ** np.resize([-exponent, exponent, exponent, -exponent], 9000)
    x = np.ascontiguousarray(np.moveaxis([np.arange(9000), -swings], 1, axis), dtype)
    assert_equal(run(x, "multiply", axis), accumulated(x, "multiply", axis).astype(dtype))


def test_a_row_gives_the_same_bits_wherever_it_lies(device):
    row = random(70_001)
    sums = np.asarray(ops.cumsum(np.tile(row, (3, 1)), 1))
    assert_close(sums[0], accumulated(row))
    assert_equal(sums, np.tile(np.asarray(ops.cumsum(row)), (3, 1)))


@pytest.mark.gpu
def test_more_tiles_than_run_at_once():
    count = 20_000_001
    with oprt.options(device="cuda"):
        assert_equal(ops.cumsum(np.ones(count, bool)), np.arange(1, count + 1))
        x = random(count)
        first, *others = (np.asarray(ops.cumsum(x)) for _ in range(5))
    assert_close(first, np.cumsum(wide(x)))
    assert all(np.array_equal(first, other) for other in others)


@pytest.mark.parametrize("axis", [0, 1])
def test_the_gradient_of_a_sum_runs_backwards(device, axis):
    x, dy = whole(300, 50), whole(50, 300).T.copy()
    (dx,) = oprt.vjp(lambda x: ops.cumsum(x, axis), x)[1](dy)
    assert_equal(dx, np.flip(accumulated(np.flip(dy, axis), axis=axis), axis).astype(np.float32))


@pytest.mark.parametrize("by", ["multiply", "maximum", "minimum"])
def test_other_gradients_through_zeros_and_ties(device, by):
    x = np.float32([[2, -3, 0.5, 2, -3, 4, 1], [3, 0, 2, 3, 0, 5, -1], [1, 2, 0, 3, 1, 2, 2]])
    dy, y, expected = whole(3, 7), accumulated(x, by), np.zeros_like(x)
    for row, last in np.ndindex(x.shape):
        terms = x[row, : last + 1]
        if by == "multiply":
            slopes = [np.delete(terms, at).prod() for at in range(last + 1)]
        else:  # As in torch, the latest of equal elements.
            slopes = np.arange(last + 1) == np.flatnonzero(terms == y[row, last])[-1]
        expected[row, : last + 1] += dy[row, last] * np.float32(slopes)
    dx = oprt.jit(oprt.grad(lambda x, dy: (scan(x, axis=1, by=by) * dy).sum()))(x, dy)
    assert_equal(dx, expected)


def test_vmap(device):
    x = whole(4, 5, 6)
    result = oprt.vmap(lambda x: ops.cumsum(x, 0), in_axes=2, out_axes=2)(x)
    assert_equal(result, accumulated(x, axis=0).astype(np.float32))


def test_new_lengths_share_their_kernels():
    lengths = [*range(2, 5000, 61), 10**6, 10**9]
    plans = (plan_on_gpu(lambda x: ops.cumsum(x, 1), spec(50, length)) for length in lengths)
    assert len({step.kernel.source for plan in plans for step in plan.steps}) <= 3
