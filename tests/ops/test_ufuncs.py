"""Division, bits, and the primitives behind NumPy's other ufuncs."""

import operator

import numpy as np
import pytest

import oprt
from oprt import ops
from oprt.ops import ufuncs
from tests.support import FLOATS, eps, random, wide

DIVISIONS = {ops.mod: np.mod, ops.floor_divide: np.floor_divide, ufuncs.fmod: np.fmod}
BITS = {
    operator.and_: np.bitwise_and,
    operator.or_: np.bitwise_or,
    operator.xor: np.bitwise_xor,
    ops.left_shift: np.left_shift,
    ops.right_shift: np.right_shift,
}
UNARY = {
    ufuncs.asin: np.arcsin,
    ufuncs.acos: np.arccos,
    ufuncs.asinh: np.arcsinh,
    ufuncs.acosh: np.arccosh,
    ufuncs.atanh: np.arctanh,
    ufuncs.exp2: np.exp2,
    ufuncs.log2: np.log2,
    ufuncs.log10: np.log10,
    ufuncs.cbrt: np.cbrt,
    ufuncs.trunc: np.trunc,
}
BINARY = {ufuncs.atan2: np.arctan2, ufuncs.hypot: np.hypot, ufuncs.copysign: np.copysign}
SPECIAL = [0.0, -0.0, 0.1, -0.75, 1, -1, 4, -4, 9, -9, 6e4, np.inf, -np.inf, np.nan]


def awkward_integers(dtype):
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.array([0, 1, -1, 4, -4, 9, -9, 31, 32, 63, 64, most // 3, most, least], dtype)


def compared(table, *inputs):
    """Each op's result beside NumPy's, which works out 16-bit floats in float32."""
    results = oprt.jit(lambda *xs: [op(*xs) for op in table])(*inputs)
    dtype = inputs[0].dtype
    inputs = [x.astype("float32") if dtype.itemsize == 2 else x for x in inputs]
    with np.errstate(all="ignore"):
        expected = [ufunc(*inputs).astype(dtype) for ufunc in table.values()]
    return zip(results, expected, strict=True)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_integers_give_numpys_values(dtype, device):
    x = awkward_integers(dtype)
    for result, expected in compared(DIVISIONS | BITS, x[:, None], x):
        np.testing.assert_array_equal(result, expected, strict=True)
    np.testing.assert_array_equal(~oprt.asarray(x), ~x, strict=True)


@pytest.mark.parametrize("dtype", FLOATS)
def test_floats_divide_as_in_numpy(dtype, device):
    x = np.array(SPECIAL, dtype)
    for result, expected in compared(DIVISIONS, x[:, None], x):
        assert result.dtype == dtype
        result, expected = wide(result), wide(expected)
        np.testing.assert_array_equal(result, expected)
        np.testing.assert_array_equal(*(np.signbit(y[expected == 0]) for y in (result, expected)))


def test_a_python_divisor_is_read_as_numpy_reads_it(device):
    x = np.float16([1, 100])
    np.testing.assert_array_equal(ops.floor_divide(x, 0.1), x // 0.1, strict=True)
    assert ops.mod(np.int32([-9, 9]), 0).tolist() == [0, 0]


@pytest.mark.parametrize("dtype", FLOATS)
def test_other_ufuncs(dtype, device):
    x = np.array(SPECIAL, dtype)
    for result, expected in (*compared(UNARY, x), *compared(BINARY, x[:, None], x)):
        assert result.dtype == dtype
        np.testing.assert_allclose(wide(result), wide(expected), 4 * eps(dtype))


@pytest.mark.parametrize("op", UNARY | BINARY | DIVISIONS, ids=lambda op: op.name)
def test_gradients(op):
    ufunc = (UNARY | BINARY | DIVISIONS)[op]
    inputs = [random(20, dtype="float64", seed=seed) for seed in range(ufunc.nin)]
    if op in UNARY:
        inputs = [0.9 * np.tanh(inputs[0]) + 2 * (op.name in ("Acosh", "Log2", "Log10"))]
    gradients = oprt.grad(lambda xs: op(*xs).sum())(inputs)
    for gradient, step in zip(gradients, 1e-7 * np.eye(ufunc.nin)[..., None], strict=True):
        slope = (ufunc(*(inputs + step)) - ufunc(*(inputs - step))) / 2e-7
        np.testing.assert_allclose(gradient, slope, 1e-5, 1e-6)


def test_bool_stays_bool_and_other_dtypes_are_refused():
    a, b = np.array([0, 0, 1, 1], bool), np.array([0, 1, 0, 1], bool)
    np.testing.assert_array_equal(ops.bitwise_xor(a, b), a ^ b, strict=True)
    np.testing.assert_array_equal(ops.bitwise_or(a, 2), a | 2, strict=True)
    with pytest.raises(TypeError, match="takes integers or bool, got float32"):
        ops.bitwise_and(random(2), 1)
    with pytest.raises(TypeError, match="takes bool, got int64"):
        ops.logical_and(np.arange(2), np.arange(2))
