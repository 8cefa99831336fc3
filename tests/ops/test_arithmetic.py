import operator

import numpy as np
import pytest

import oprt
from oprt import ops, run_op
from tests.support import FLOATS, assert_rounded_once, random, wide

BINARY = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "Minimum": np.minimum,
    "Maximum": np.maximum,
}
COMPARISONS = {
    "Equal": operator.eq,
    "NotEqual": operator.ne,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("op", BINARY)
def test_arithmetic_broadcasts(op, dtype, device):
    x, y = (abs(random(3, 1, 16)) + 0.5).astype(dtype), random(5, 1, dtype=dtype)
    assert_rounded_once(run_op(op, x, y), BINARY[op](wide(x), wide(y)), dtype)


@pytest.mark.parametrize("op", BINARY)
def test_arithmetic_gradients_match_finite_differences(op, device):
    oprt.define_op("Wrapped")(lambda x, y: run_op(op, x, y))
    x, y, dy = (
        abs(random(3, 4, dtype="float64")),
        random(4, dtype="float64"),
        random(3, 4, dtype="float64", seed=1),
    )
    f, h = BINARY[op], 1e-6
    dx, dother = run_op("WrappedGradient", x, y, dy)
    np.testing.assert_allclose(dx, dy * (f(x + h, y) - f(x - h, y)) / (2 * h), 1e-6, 1e-8)
    np.testing.assert_allclose(
        dother, (dy * (f(x, y + h) - f(x, y - h))).sum(0) / (2 * h), 1e-6, 1e-8
    )


@pytest.mark.parametrize("op", ["Add", "Sub", "Mul", "Minimum", "Maximum"])
def test_integer_arithmetic_is_exact(op, device):
    x, y = np.array([2**60 + 1, -7, 0]), np.array([3, -2, 5], np.int32)
    np.testing.assert_array_equal(run_op(op, x, y), BINARY[op](x, y), strict=True)


def test_integer_powers(device):
    x, y = np.array([3, -2, 2, 1, -1, 0]), np.array([39, 3, -1, -5, -3, 0])
    assert ops.pow(x, y).tolist() == [3**39, -8, 0, 1, -1, 1]


@pytest.mark.parametrize("op", COMPARISONS)
def test_comparisons(op, device):
    x = np.array([-1, 0, 2, np.nan, np.inf], np.float32)
    np.testing.assert_array_equal(
        run_op(op, x[:, None], x), COMPARISONS[op](x[:, None], x), strict=True
    )


def test_logic_and_selection(device):
    a, b = np.array([0, 0, 1, 1], bool), np.array([0, 1, 0, 1], bool)
    for op, expected in {
        "And": a & b,
        "Or": a | b,
        "Xor": a ^ b,
        "Add": a | b,
        "Mul": a & b,
    }.items():
        np.testing.assert_array_equal(run_op(op, a, b), expected, strict=True)
    assert ops.logical_not(a).tolist() == [True, True, False, False]
    assert ops.where(a, np.float16(2), np.nan)[2] == 2
    assert ops.isnan([1, np.nan]).tolist() == [False, True]
    assert ops.sign(np.array([-3, 0, 5])).tolist() == [-1, 0, 1]
    assert ops.round([0.5, 1.5, -2.5]).tolist() == [0, 2, -2]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("op", ["Minimum", "Maximum"])
def test_extrema_pass_nan_on(op, dtype, device):
    assert np.isnan(
        wide(run_op(op, np.array([np.nan, 1], dtype), np.array([1, np.nan], dtype)))
    ).all()


@pytest.mark.parametrize("divisor", [3, 2**0.5, 16777215])
def test_a_quotient_by_a_constant_is_correctly_rounded(divisor, device):
    spread = random(4000) * np.float32(10) ** np.linspace(-25, 37, 4000, dtype="float32")
    x = np.float32([0, -0.0, np.inf, -np.inf, np.finfo("float32").max, *spread])
    y = np.asarray(oprt.jit(lambda x: x / divisor)(x))
    assert y.tobytes() == (x / np.float32(divisor)).tobytes()


def test_bfloat16_division_holds_over_the_whole_range(device):
    x = np.array([2e38, 1e-39, 1], "bfloat16")
    assert wide(ops.div(x, x)).tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("x", "y", "expected"),
    [
        ("float16", 2.5, "float16"),
        ("float16", "bfloat16", "float32"),
        ("float16", "int64", "float16"),
        ("float32", "float64", "float64"),
        ("int32", 2, "int32"),
        ("int32", 2.5, "float32"),
        ("int32", "int64", "int64"),
        ("bool", 2, "int64"),
        ("bool", "bfloat16", "bfloat16"),
        ("uint8", "int16", "int32"),
        ("uint32", "int32", "int64"),
        ("float16", np.float64(2), "float16"),
    ],
)
def test_promotion(x, y, expected, device):
    result = ops.add(np.ones(3, x), np.ones(3, y) if isinstance(y, str) else y)
    assert result.dtype == expected
    assert wide(result)[0] == 1 + (1 if isinstance(y, str) else y)


def test_a_python_float_keeps_its_precision_beside_float64(device):
    assert ops.mul(np.ones(1), 0.1)[0] == 0.1


def test_the_sign_of_zero_is_not_cached(device):
    x = np.ones(1, np.float32)
    assert [ops.div(x, zero)[0] for zero in (0.0, -0.0, 0.0)] == [np.inf, -np.inf, np.inf]


def test_an_integer_that_does_not_fit_is_refused(device):
    with pytest.raises(ValueError, match="1099511627776 does not fit in int32"):
        ops.add(np.ones(1, np.int32), 2**40)


@pytest.mark.parametrize("target", [*FLOATS, "int32", "int64", "bool"])
@pytest.mark.parametrize("source", [*FLOATS, "int32", "int64", "bool"])
def test_casts_agree_with_numpy(source, target, device):
    x = np.concatenate([[0, 1], 100 * random(35)]).astype(source)
    expected = (
        wide(x) if source != "bfloat16" and target != "bfloat16" else x.astype("float32")
    ).astype(target)
    np.testing.assert_array_equal(ops.cast(x, target), expected, strict=True)


@pytest.mark.parametrize("source", ["float32", "float64"])
@pytest.mark.parametrize("target", ["int32", "int64"])
def test_casts_to_integers_saturate(source, target, device):
    limits = np.iinfo(target)
    x = np.array([np.inf, -1e30, np.nan, -2.9], source)
    assert ops.cast(x, target).tolist() == [limits.max, limits.min, 0, -2]


def test_a_cast_inside_a_formula_rounds(device):
    rounded = oprt.define_op("Rounded")(lambda x: x.astype("float16").astype("float32") * 1)
    x = random(40)
    np.testing.assert_array_equal(rounded(x), x.astype("float16").astype("float32"))


@pytest.mark.parametrize("dtype", FLOATS)
def test_numbers_chosen_by_a_mask_stay_weak(dtype, device):
    leaky = oprt.define_op("Leaky")(lambda x: ops.where(x > 0, 1.0, 0.1) * x + 0.3 * (x > 0))
    np.testing.assert_array_equal(
        leaky(np.array([-1, 0], dtype)), np.array([-0.1, 0], dtype), strict=True
    )
    assert leaky(np.ones(1, dtype))[0] == np.array(1.3, dtype)


def test_python_numbers_as_numpy_reads_them(device):
    assert ops.equal(np.float16([0.1]), 0.1).all()
    assert ops.mul(np.float32([1]), 10**20)[0] == np.float32(1e20)
    assert ops.floor(np.array([2**24 + 1]))[0] == 2**24 + 1


def test_integers_wrap(device):
    grows = oprt.define_op("Grows")(lambda x: x + 1 > x)
    assert grows(np.array([2**31 - 1, 0], np.int32)).tolist() == [False, True]


def test_an_empty_result_needs_none_of_its_operands(device):
    assert ops.add(np.ones((0, 3), "float32"), np.ones(3, "uint8")).shape == (0, 3)
    assert ops.linear(np.ones((0, 3), "float32"), np.ones((2, 3), "float16")).shape == (0, 2)
    assert ops.matmul(np.ones((2, 0)), np.ones((0, 0))).shape == (2, 0)


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, k: x * (k / 7),
        lambda x, k: x / np.sqrt(k)[:, None],
        lambda x, k: x + np.exp(-0.1 * k) * np.where(k > 3, 0.1, k / 3),
    ],
)
def test_floats_from_integers_have_float64s_digits_beside_float64(formula, device):
    x, k = random(5, dtype="float64"), np.arange(2, 7)
    np.testing.assert_allclose(oprt.jit(formula)(x, k), formula(x, k), 1e-14)
