"""Means and variances in one pass, by each way of dealing the terms out to threads."""

import numpy as np
import pytest

import oprt
from oprt import ops
from oprt.ops.statistics import mean_and_squared_deviations
from tests.support import plan_on_gpu, spec

# The shape, the axes, and what the kernel's source and its number of launches must be.
WALKS = {
    "columns": ((300, 24), (0,), "Columns", 1),
    "split columns": ((9001, 18), (0,), "Columns", 2),
    "columns of each image": ((3, 700, 40), (1,), "Columns", 1),
    "held columns": ((20, 50), (0,), "Rows", 1),
    "short rows": ((40, 7, 7), (1, 2), "Rows", 1),
    "rows in pieces": ((9, 5, 300), (0, 2), "Rows", 1),
    "split rows": ((2, 100_000), (1,), "Rows", 2),
    "ragged rows": ((3, 33_333), (1,), "RaggedRows", 2),
    "short runs": ((2, 3000, 4, 5), (1, 3), "Columns", 2),
}


def drawn(shape, dtype):
    """Far from zero, with an outlier where a thread starts."""
    x = (np.random.default_rng(0).normal(size=shape) + 40_000).astype(dtype)
    x.flat[0] += 3000
    return x


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", WALKS)
def test_moments_are_accurate(name, dtype, device):
    shape, axes, walker, launches = WALKS[name]

    def moments(x):
        return mean_and_squared_deviations(x, axes)

    (step,) = plan_on_gpu(moments, spec(*shape)).steps
    assert f"Walker = {walker}<" in step.kernel.source
    assert len(step.kernel.launches) == launches
    x, eps = drawn(shape, dtype), np.finfo(dtype).eps
    mean, squares = map(np.asarray, oprt.jit(moments)(x))
    offsets = x.astype("float64") - 40_000
    np.testing.assert_allclose(mean, 40_000 + offsets.mean(axes, keepdims=True), rtol=eps)
    expected = offsets.var(axes, keepdims=True) * (x.size // mean.size)
    np.testing.assert_allclose(squares, expected, rtol=64 * eps)


@pytest.mark.parametrize("name", WALKS)
def test_a_constant_has_no_spread_and_nan_stays_in_its_total(name, device):
    shape, axes, *_ = WALKS[name]
    x = np.full(shape, 40_000.3, "float32")
    x.flat[-1] = np.nan
    mean, squares = map(np.asarray, oprt.jit(lambda x: mean_and_squared_deviations(x, axes))(x))
    np.testing.assert_array_equal(mean, x.max(axes, keepdims=True))
    np.testing.assert_allclose(squares, 0 * mean, atol=1e-5)


@pytest.mark.parametrize("sides", [(7, 7), (40, 50), (127, 129), (256, 256)])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 2e-3), ("float64", 1e-12)])
def test_a_row_is_held_while_its_moments_are_joined(sides, dtype, tolerance, device):
    def norm(x):
        return ops.group_norm(x, groups=3)

    assert len(plan_on_gpu(norm, spec(2, 3, *sides, dtype=dtype)).steps) == 1
    x = np.random.default_rng(0).normal(5, size=(2, 3, *sides)).astype(dtype)
    deviations = x - x.mean((2, 3), "float64", keepdims=True)
    expected = deviations / np.sqrt((deviations**2).mean((2, 3), keepdims=True) + 1e-5)
    np.testing.assert_allclose(np.asarray(oprt.jit(norm)(x)), expected, tolerance, tolerance)


def test_other_reductions_share_the_pass_of_the_moments(device):
    def totals(x):
        return x.var(0), x.max(0), (x * x).astype("float64").sum(0), x.sum(1)

    assert len(plan_on_gpu(totals, spec(5000, 16)).steps) == 2
    x = np.random.default_rng(0).normal(size=(5000, 16)).astype("float32")
    for result, expected in zip(oprt.jit(totals)(x), totals(x.astype("float64")), strict=True):
        np.testing.assert_allclose(np.asarray(result), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.gpu
def test_more_terms_than_32_bits_count():
    def moments(x):
        return mean_and_squared_deviations(ops.expand(x, shape=(2**22 + 1, *x.shape)), (0, 1))

    x = drawn((1000, 8), "float32")
    mean, squares = (y.numpy().ravel() for y in oprt.jit(moments)(oprt.asarray(x, device="cuda")))
    np.testing.assert_allclose(mean, x.mean(0, "float64"), rtol=2e-7)
    np.testing.assert_allclose(squares, x.var(0, "float64") * 1000 * (2**22 + 1), rtol=1e-3)
