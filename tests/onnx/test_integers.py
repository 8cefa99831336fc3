"""Integers that float32 or float64 would round, against Python's own."""

import itertools
import math
import operator
from fractions import Fraction

import mpmath
import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

import oprt
from oprt import ops
from tests.onnx.support import in_onnxruntime, single_node

each_dtype = pytest.mark.parametrize("dtype", ["int32", "int64"])


def run(op_type, *inputs, opset=21, as_weights=False, **settings):
    model, feeds = single_node(op_type, opset, *inputs, **settings)
    if as_weights:
        model.graph.initializer.extend(map(numpy_helper.from_array, feeds.values(), feeds))
    return oprt.onnx.load(model)({} if as_weights else feeds)["y0"]


def awkward(dtype):
    """Both limits, and the neighbours of the powers of two at which floats lose integers."""
    limits = np.iinfo(dtype)
    sizes = [2**bits + off for bits in (1, 15, 24, 26, 30, 31, 53, 62) for off in (-1, 1)]
    numbers = [0, 50_000, 100_000_001, 100_000_003, *sizes]
    numbers = {*numbers, *(-n for n in numbers), limits.min, limits.max}
    return sorted(n for n in numbers if fits(n, dtype))


def fits(number, dtype):
    return number is not None and np.iinfo(dtype).min <= number <= np.iinfo(dtype).max


def fitting(reference, rows, dtype):
    """The rows whose result exists and fits, as an array, and those results."""
    kept = [(row, result) for row in rows if fits(result := reference(*row), dtype)]
    assert kept
    return np.array([row for row, _ in kept], dtype), [result for _, result in kept]


def assert_exact(result, expected, dtype):
    np.testing.assert_array_equal(result, np.array(expected, dtype), strict=True)


def quotient(a, b):
    return math.trunc(Fraction(a, b)) if b else None


def power(a, b):
    return math.trunc(Fraction(a) ** b) if (abs(a) == 1 or (a and abs(b) < 64)) else None


BINARY = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": quotient,
    "Mod": lambda a, b: a % b if b else None,
    "Mod with fmod": lambda a, b: a - quotient(a, b) * b if b else None,
    "Pow": power,
    "Max": max,
    "Min": min,
    "PRelu": lambda a, b: a * b if a < 0 else a,
}


@each_dtype
@pytest.mark.parametrize("name", BINARY)
def test_arithmetic(name, dtype, device):
    numbers = [*awkward(dtype), 19, 39]
    pairs, expected = fitting(BINARY[name], itertools.product(numbers, repeat=2), dtype)
    op_type, _, flag = name.partition(" with ")
    settings = {flag: 1} if flag else {}
    assert_exact(run(op_type, *pairs.T, **settings), expected, dtype)
    for at in (0, len(pairs) // 3, -2):  # A single number takes another route: the host's.
        result = run(op_type, *pairs[at], as_weights=True, **settings)
        assert_exact(result, expected[at], dtype)


@each_dtype
@pytest.mark.parametrize(
    ("op_type", "compare"),
    [
        ("Equal", operator.eq),
        ("Less", operator.lt),
        ("LessOrEqual", operator.le),
        ("Greater", operator.gt),
        ("GreaterOrEqual", operator.ge),
    ],
)
def test_comparisons(op_type, compare, dtype):
    pairs = list(itertools.product(awkward(dtype), repeat=2))
    assert_exact(run(op_type, *np.array(pairs, dtype).T), [compare(*p) for p in pairs], bool)


@each_dtype
@pytest.mark.parametrize(
    ("op_type", "opset", "reference"),
    [
        ("Abs", 21, abs),
        ("Neg", 21, operator.neg),
        ("Sign", 21, lambda a: (a > 0) - (a < 0)),
        ("Relu", 21, lambda a: max(a, 0)),
        ("Shrink", 21, lambda a: a),
        ("Erf", 11, lambda a: math.trunc(math.erf(a))),
    ],
)
def test_functions_of_one_integer(op_type, opset, reference, dtype):
    column, expected = fitting(reference, zip([*awkward(dtype), 4]), dtype)
    assert_exact(run(op_type, column[:, 0], opset=opset), expected, dtype)


def norm(*row):
    root = math.isqrt(sum(a * a for a in row))
    return root if root <= 2**53 + 2 else None


def log_sum_exp(*row):
    peak = max(row)
    return math.trunc(peak + Fraction(math.log(sum(math.exp(a - peak) for a in row))))


REDUCTIONS = {
    "ReduceSum": lambda *row: sum(row),
    "ReduceMean": lambda *row: quotient(sum(row), len(row)),
    "ReduceMax": max,
    "ReduceMin": min,
    "ReduceProd": lambda *row: math.prod(row),
    "ReduceL1": lambda *row: sum(map(abs, row)),
    "ReduceL2": norm,
    "ReduceSumSquare": lambda *row: sum(a * a for a in row),
    "ReduceLogSum": lambda *row: int(mpmath.log(sum(row))) if min(row) > 0 else None,
    "ReduceLogSumExp": log_sum_exp,
}


def triples(dtype):
    near_a_square = [(2 * k * k, 2 * k, 0) for k in (2**13, 2**15 - 1, 2**25)]  # Just under one.
    near_e_to_the_20 = [(485_165_190, 1, 4), (485_165_190, 1, 5)]
    rows = [*itertools.combinations_with_replacement(awkward(dtype), 3)]
    return [row for row in (*rows, *near_a_square, *near_e_to_the_20) if fits(row[0], dtype)]


@each_dtype
@pytest.mark.parametrize("op_type", REDUCTIONS)
def test_reductions(op_type, dtype, device):
    rows, expected = fitting(REDUCTIONS[op_type], triples(dtype), dtype)
    assert_exact(run(op_type, rows, axes=[1], keepdims=0), expected, dtype)


def test_a_norm_past_53_bits_is_as_near_as_float64():
    rows = np.int64([[3 << 59, -4 << 59], [2**62 + 1, 0]])
    assert_exact(run("ReduceL2", rows, axes=[1], keepdims=0), [5 << 59, 2**62], "int64")


def test_the_mean_of_a_long_row():
    row = np.random.default_rng(0).integers(2**62, 2**63, 100_001)
    assert run("ReduceMean", -row).item() == quotient(-sum(row.tolist()), len(row))


def test_our_own_mean_of_integers_is_float32():
    assert_exact(ops.reduce_mean(np.int64([1, 2])), 1.5, "float32")


@each_dtype
def test_scans_and_positions(dtype):
    big = 2 ** (np.iinfo(dtype).bits - 3)
    row = np.array([big + 1, big + 2, big, -3], dtype)
    assert_exact(run("CumSum", row, axis=0), [*itertools.accumulate(row.tolist())], dtype)
    assert (run("ArgMax", row).item(), run("ArgMin", row[:3]).item()) == (1, 2)
    assert_exact(run("CumProd", row[::3], axis=0, opset=26), [big + 1, -3 * (big + 1)], dtype)


@each_dtype
@pytest.mark.parametrize(("alpha", "beta"), [(1, 1), (3, -2), (0.5, 1), (1, 0.25)])
def test_matmuls(alpha, beta, dtype, device):
    is_whole = alpha % 1 == beta % 1 == 0
    big = 2**26 + 1 if dtype == "int32" else 2**55 + 1 if is_whole else 2**45 + 1
    a, b, c = (np.array(x, object) for x in ([[big, 1], [-big, 2]], [[3, 1], [5, -7]], [big, 1]))
    exact = np.vectorize(math.trunc)(Fraction(alpha) * (a @ b) + Fraction(beta) * c)
    inputs = [x.astype(dtype) for x in (a, b, c)]
    assert_exact(run("Gemm", *inputs, alpha=float(alpha), beta=float(beta)), exact, dtype)
    assert_exact(run("MatMul", *inputs[:2]), a @ b, dtype)


def test_a_matmul_need_fit_in_int32_only_once_it_is_scaled():
    a = np.int32([[2**16 + 1]])
    assert_exact(run("Gemm", a, a, alpha=0.25), [[(2**16 + 1) ** 2 // 4]], "int32")


def test_powers_of_mixed_dtypes(device):
    odd = 2**24 + 1
    assert_exact(run("Pow", np.float32([-1, -1]), np.int64([odd, odd + 1])), [-1, 1], "float32")
    assert_exact(run("Pow", np.float16([-1]), Y=np.int32(2049)), [-1], "float16")
    assert_exact(run("Pow", np.float32([-1]), Y=np.int64(odd)), [-1], "float32")
    assert_exact(run("Pow", np.int64([3, odd]), np.float32([39, 0.5])), [3**39, 4096], "int64")
    assert_exact(run("Pow", np.int64([2**30 + 1]), Y=np.float32(2)), [(2**30 + 1) ** 2], "int64")
    assert_exact(run("Pow", np.int32([odd, -1]), np.int64([1, 2**32 + 1])), [odd, -1], "int32")


@pytest.mark.parametrize("as_weights", [False, True])
@each_dtype
def test_integers_that_are_only_moved(dtype, as_weights):
    big = np.iinfo(dtype).max - 2
    x, number = np.array([big - 2, big + 1], dtype), np.array(big, dtype)

    def check(op_type, *inputs, expected, **settings):
        assert_exact(run(op_type, *inputs, as_weights=as_weights, **settings), expected, dtype)

    check("Clip", x, number - 1, number, expected=[big - 1, big])
    check("Where", [True, False], x, number, expected=[big - 2, big])
    check("Pad", x, number, pads=[1, 0], expected=[big, big - 2, big + 1])
    check("Concat", x, number[None], axis=0, expected=[big - 2, big + 1, big])
    check("Gather", x, [1], expected=[big + 1])
    check("OneHot", [1], x, depth=2, expected=[[big - 2, big + 1]])
    check("Trilu", x[None], k=1, expected=[[0, big + 1]])
    check("EyeLike", x[None], k=2**32, expected=[[0, 0]])
    check("ConstantOfShape", input=[1], value=numpy_helper.from_array(x[1:]), expected=[big + 1])


@pytest.mark.parametrize(
    "bounds",
    [(2**53 + 1, 2**53 + 6, 2), (0, 2**53 + 1, 2**53), (2**63 - 1, -(2**63), -(2**62) - 1)],
)
def test_ranges(bounds):
    settings = dict(zip(("start", "limit", "delta"), bounds, strict=True))
    assert_exact(run("Range", **settings), [*range(*bounds)], "int64")


@pytest.mark.parametrize("as_weights", [False, True])
@pytest.mark.parametrize(
    ("number", "to", "expected"),
    [
        (np.int32(2**31 - 1), TensorProto.INT64, 2**31 - 1),
        (np.int64(2**24 + 1), TensorProto.INT32, 2**24 + 1),
        (np.int64(2**32 + 5), TensorProto.INT32, 5),
        (np.int64(2**32), TensorProto.BOOL, True),
        (np.int64(2**53 - 1), TensorProto.DOUBLE, 2**53 - 1),
        (np.int64(2**60 + 2**36 + 1), TensorProto.FLOAT, 2**60 + 2**37),  # Rounded once.
        (np.float64(2**53 - 1), TensorProto.INT64, 2**53 - 1),
        (np.float64(-(2**31) + 0.5), TensorProto.INT32, -(2**31) + 1),
    ],
)
def test_casts(number, to, expected, as_weights):
    assert run("Cast", [number], to=to, as_weights=as_weights).item() == expected


@each_dtype
def test_a_saved_file_keeps_every_bit(dtype, tmp_path):
    big = 2 ** (np.iinfo(dtype).bits - 3) + 1
    x, weight = np.array([[big, 1], [-3, big - 1]], dtype), np.array([big, 2], dtype)
    small = np.array([[2, 1], [1, -1]], dtype)

    def results(library, x):
        return [
            *(x + big, x * 3, big - x, x + weight, -abs(x), x == big, x < big, x != big - 1),
            *(library.maximum(x, big - 1), library.minimum(x, big), library.where(x > 1, big, x)),
            *(library.sign(x), x.max(0), x.min(1), library.argmax(x[::-1].reshape(4), 0)),
            *(x.astype("int64") * 2, library.concat([x, x[::-1]]), x[np.int64([1, 0])]),
            *(x.sum(0), x @ small),
        ]

    path = tmp_path / "integers.onnx"
    oprt.onnx.save(lambda x: results(ops, x), path, x)
    expected = results(np, x)
    for saved in (oprt.onnx.load(path)(x=x), in_onnxruntime(path, {"x": x})):
        assert [y.tolist() for y in saved.values()] == [y.tolist() for y in expected]


@each_dtype
@pytest.mark.parametrize("source", ["float16", "float32", "float64"])
def test_a_saved_cast_saturates(source, dtype, tmp_path):
    x = np.array([-np.inf, -2.5, np.nan, 2047, np.inf], source)
    limits, path = np.iinfo(dtype), tmp_path / "cast.onnx"
    oprt.onnx.save(lambda x: x.astype(dtype), path, x)
    for saved in (oprt.onnx.load(path)(x=x), in_onnxruntime(path, {"x": x})):
        assert_exact(saved["output"], [limits.min, -2, 0, 2047, limits.max], dtype)
