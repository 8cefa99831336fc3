"""The ops that have NumPy's names, against NumPy, with their gradients and batching."""

import types

import numpy as np
import pytest
import scipy.special

import oprt
from oprt import ops
from tests.support import FLOATS, assert_close, eps, plan_on_gpu, random, spec, wide

NUMPY = types.SimpleNamespace(**vars(np), logsumexp=scipy.special.logsumexp)
SHAPE = (3, 4, 5)
INDICES = np.int64([[[3, 0, -1, 3, 1]], [[2, 2, 2, -4, 0]], [[0, 1, 2, 3, 0]]])

# Each takes the module to use, and an array of shape SHAPE.
MOVES = {
    "flip": lambda m, x: m.flip(m.flip(x), (0, -1)),
    "roll": lambda m, x: m.roll(x, (1, -7, 2), (0, 2, 0)) + m.roll(x, 5, (1, 2)),
    "roll flat": lambda m, x: m.roll(x, 7),
    "tile": lambda m, x: m.tile(m.tile(x[:1], 2), (2, 3, 1, 2)),
    "repeat": lambda m, x: m.repeat(m.repeat(x, 3, -2), 2),
    "repeat unevenly": lambda m, x: m.repeat(x, [2, 0, 1, 3], 1),
    "triangles": lambda m, x: m.tril(x, -1) + m.triu(x, 2) + m.tril(x, 2**40),
    "triangle of a vector": lambda m, x: m.triu(x[0, 0]),
    "take_along_axis": lambda m, x: m.take_along_axis(x, INDICES, 1),
    "take_along_axis broadcast": lambda m, x: m.take_along_axis(x[:1], INDICES, 2),
    "take_along_axis flat": lambda m, x: m.take_along_axis(x, INDICES[0, 0], None),
    "pad": lambda m, x: m.pad(x, ((0, 0), (2, 0), (1, 3))),
    "pad with a number": lambda m, x: m.pad(x, 1, constant_values=7),
    "pad with pairs": lambda m, x: m.pad(x[0], (1, 2), constant_values=((1, 2), (3, 4))),
    **{
        f"pad {mode}": lambda m, x, mode=mode: m.pad(x[:1], ((1, 0), (3, 4), (11, 2)), mode)
        for mode in ("edge", "reflect", "symmetric", "wrap")
    },
    **{
        f"pad {mode} by little": lambda m, x, mode=mode: m.pad(x, ((0, 0), (3, 1), (0, 4)), mode)
        for mode in ("reflect", "symmetric", "wrap")
    },
    "fills": lambda m, x: m.full((2, 4, 5), x[0, 0]) + m.full_like(x[0], 3) * m.ones_like(x[0]),
    "zeros_like": lambda m, x: m.zeros_like(x, shape=(2, 1)) + x[0, 0],
}
SUMS = {
    "var": lambda m, x: m.var(x, -1) + m.var(x),
    "var of columns": lambda m, x: m.var(x, (0, 2), ddof=1, keepdims=True),
    "std": lambda m, x: m.std(x, 0, ddof=0.5),
    "prod": lambda m, x: m.prod(x, (0, 2)),
    "logsumexp": lambda m, x: m.logsumexp(x, 1, keepdims=True),
    "einsum": lambda m, x: m.einsum("abc,adc,b->dab", x, x[:, :2], x[0, :, 0]),
    "einsum's diagonal": lambda m, x: m.einsum("i...i", x[..., :3]),
}


def cases(table):
    return pytest.mark.parametrize("function", table.values(), ids=table)


@cases(MOVES)
def test_moves_are_exact(function, device):
    x = random(*SHAPE[::-1]).T
    result = oprt.jit(lambda x: function(ops, x))(x)
    np.testing.assert_array_equal(result, function(NUMPY, x), strict=True)


@cases(MOVES)
@pytest.mark.parametrize("dtype", ["bool", "int32"])
def test_moves_run_eagerly_and_keep_the_dtype(function, dtype):
    x = (random(*SHAPE) * 2).astype("int32").astype(dtype)
    with oprt.options(device="cpu"):
        np.testing.assert_array_equal(function(ops, x), function(NUMPY, x), strict=True)


@cases(SUMS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_sums(function, dtype, device):
    x = random(*SHAPE, dtype=dtype)
    assert_close(oprt.jit(lambda x: function(ops, x))(x), function(NUMPY, wide(x)), dtype)


@cases(MOVES | SUMS)
def test_gradients_and_batching(function):
    batch, direction = random(2, *SHAPE, dtype="float64"), random(*SHAPE, dtype="float64")
    weights = random(*function(NUMPY, direction).shape, dtype="float64", seed=1)
    with oprt.options(device="cpu"):
        both = oprt.value_and_grad(lambda x: (function(ops, x) * weights).sum())
        values, gradients = oprt.vmap(both)(batch)
    for x, value, gradient in zip(batch, values, gradients, strict=True):
        low, middle, high = (
            (function(NUMPY, x + step * direction) * weights).sum() for step in (-1e-6, 0, 1e-6)
        )
        np.testing.assert_allclose(value, middle, 1e-12)
        np.testing.assert_allclose((gradient * direction).sum(), (high - low) / 2e-6, 1e-6)


@pytest.mark.parametrize(
    "arguments", [(5,), (2, -9, -4), (3, 1), (2**60, 2**60 + 3), (0.5, 2, 0.25), (1, 1.3, 0.1)]
)
def test_arange(arguments, device):
    expected = np.arange(*arguments)
    expected = expected.astype("float32") if expected.dtype.kind == "f" else expected
    np.testing.assert_array_equal(ops.arange(*arguments), expected, strict=True)


def test_a_fill_takes_its_dtype_from_its_value(device):
    def fills(x):
        return ops.full(2, x), ops.full(2, 2**60 + 1), ops.full(2, True), ops.full(2, x, "int32")

    expected = np.float32([2.5] * 2), np.int64([2**60 + 1] * 2), np.ones(2, bool), np.int32([2, 2])
    for results in (fills(2.5), oprt.jit(fills)(2.5)):
        for result, right in zip(results, expected, strict=True):
            np.testing.assert_array_equal(result, right, strict=True)


@pytest.mark.parametrize("dtype", [*FLOATS, "int32", "int64", "bool"])
def test_extremes_give_the_first_tie_or_nan_in_logical_order(dtype, device):
    if dtype in FLOATS:
        choices = [0.0, -0.0, 1, -1, 1e-7, -1e-7, np.inf, -np.inf, np.nan, -np.nan]
    else:
        choices = [0, 1] if dtype == "bool" else [0, -1, np.iinfo(dtype).min, np.iinfo(dtype).max]
    x = np.random.default_rng(0).choice(np.array(choices, dtype), (3, 400)).T
    calls = [(name, axis) for name in ("argmax", "argmin") for axis in (None, 1)]
    results = oprt.jit(lambda x: [getattr(ops, name)(x, axis) for name, axis in calls])(x)
    for result, (name, axis) in zip(results, calls, strict=True):
        expected = getattr(np, name)(wide(x) if dtype in FLOATS else x, axis)
        np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize("length", [2**13, 2**13 + 1, 300_001])
def test_extremes_reach_the_last_position(length, device):
    x = np.full((2, length), -2, "float16")
    x[0, -1] = np.nextafter(x[0, -1], x.dtype.type(0))
    assert ops.argmax(x, 1).tolist() == [length - 1, 0]


def test_extremes_see_rounded_values_and_can_be_batched(device):
    x = np.float16([[[0, 1e-4], [-1, 0]], [[0, 0], [1, 1]]])
    for axis in (None, -1):
        result = oprt.vmap(lambda x, axis=axis: ops.argmax(x + 1, axis, True))(x)
        np.testing.assert_array_equal(result, [np.argmax(y + 1, axis, keepdims=True) for y in x])


def neighbours(padded):
    return padded[2:, 1:-1] + padded[:-2, 1:-1] + padded[1:-1, 2:] + padded[1:-1, :-2]


@pytest.mark.parametrize(
    "function",
    [
        ops.argmin,
        lambda x: ops.argmax(x.T),
        lambda x: ops.argmax(x, 1),
        lambda x: ops.argmin(((x[0, 0, :, None, None] - x[1, :, :3]) ** 2).sum(-1), 1),
        lambda x: ops.var(x, -1),
        lambda x: neighbours(ops.pad(x[0], 1)),
        lambda x: ops.tril(ops.roll(x, 1, 1) + ops.tile(x[..., :64], 64)),
    ],
)
def test_it_is_one_kernel(function):
    assert len(plan_on_gpu(function, spec(64, 21, 4096)).steps) == 1


@pytest.mark.parametrize(("axis", "outlier"), [(None, 0), (None, 3e4), (0, 0), (0, 3e4), (1, 0)])
def test_variance_does_not_cancel(axis, outlier, device):
    x = 40_000 + random(300, 200)
    x[:3] += outlier
    np.testing.assert_allclose(ops.var(x, axis), wide(x).var(axis), 2e-6)


def test_variance_of_integers_and_of_too_few(device):
    assert ops.var(np.int64([2**40, 2**40 + 2])) == np.float32(1)
    assert ops.std(np.float16([-6e4, 6e4])) == np.float16(6e4)
    assert np.isnan([ops.var(random(1), ddof=1), ops.var(random(0))]).all()


def test_the_gradient_of_a_variance_of_columns(device):
    x = 100 + random(50, 3)
    expected = (wide(x) - wide(x).mean(0)) / 25
    assert_close(oprt.grad(lambda x: ops.var(x, 0).sum())(x), expected, "float32")


def test_products(device):
    x = np.int32([[2**30, 2**30, 17], [-1, 3, 5]])
    np.testing.assert_array_equal(ops.prod(x, 1), x.prod(1), strict=True)
    np.testing.assert_array_equal(ops.prod(x[:0], 0), [1, 1, 1])
    x = np.float32([[2, 0, 3], [0, 0, 3], [np.inf, 2, 3], [2**-100, 2**-100, 1]])
    expected = [[0, 6, 0], [0, 0, 0], [6, np.inf, np.inf], [2**-100, 2**-100, 0]]
    np.testing.assert_array_equal(oprt.grad(lambda x: ops.prod(x, 1).sum())(x), expected)


def test_any_and_all(device):
    x = np.float32([[0, -0.0], [0, np.nan], [1e-40, -0.5]])
    for rows in (x, x[:, :0]):
        np.testing.assert_array_equal(ops.any(rows, 1), rows.any(1), strict=True)
        np.testing.assert_array_equal(ops.all(rows, 1), rows.all(1), strict=True)


def test_logsumexp_at_the_extremes(device):
    x = np.float32([[1e4, 1e4], [-np.inf, -np.inf], [np.inf, 1], [-np.inf, 3], [np.nan, 1]])
    expected = [1e4 + np.log(2), -np.inf, np.inf, 3, np.nan]
    np.testing.assert_allclose(ops.logsumexp(x, 1), expected, eps("float32"))


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ij,jk", [(2, 3), (3, 4)]),
        ("ba, cB", [(2, 3), (4, 5)]),
        ("bqhd,bkhd->bhqk", [(2, 3, 4, 5), (2, 6, 4, 5)]),
        ("...ij,...jk->k...i", [(2, 1, 3, 4), (5, 4, 2)]),
        ("ij,ij->j", [(1, 3), (2, 3)]),
        ("iiji,jkk->ik", [(3, 3, 2, 3), (2, 4, 4)]),
        ("ab,cd,bc,,e->da", [(2, 3), (4, 5), (3, 4), (), (2,)]),
        ("ij,jk->ki", [(2, 0), (0, 3)]),
        ("ii", [(0, 0)]),
    ],
)
@pytest.mark.parametrize("dtype", ["float64", "int32", "bool"])
def test_einsum(subscripts, shapes, dtype):
    operands = [np.asarray(random(*shape) * 2).astype("int32").astype(dtype) for shape in shapes]
    result = ops.einsum(subscripts, *operands, device="cpu")
    np.testing.assert_array_equal(result, np.einsum(subscripts, *operands), strict=True)


def test_einsum_takes_lists_of_numbers():
    arguments = random(2, 3, 4), [..., 30, 1], random(4, 5), [1, 2]
    assert_close(ops.einsum(*arguments), wide(np.einsum(*arguments)))
    assert_close(ops.einsum(*arguments, [30, ...]), wide(np.einsum(*arguments, [30, ...])))


def test_einsum_keeps_its_intermediates_small():
    square, thin = spec(4096, 4096), spec(4096, 8)
    plan = plan_on_gpu(lambda *xs: ops.einsum("ab,bc,cd", *xs), square, square, thin)
    assert plan.arena_bytes < 4 * 4096 * 4096


def test_counts_in_a_tensor_are_read_at_each_call(torch):
    x, counts, shift = np.arange(3), torch.tensor([1, 0, 2]), torch.tensor(1)
    for _ in range(2):
        assert ops.repeat(x, counts).tolist() == np.repeat(x, counts.tolist()).tolist()
        assert ops.roll(x, shift).tolist() == np.roll(x, shift.item()).tolist()
        counts += 1
        shift += 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.arange(0, 5, 0), "in steps of 0"),
        (oprt.jit(lambda x: ops.arange(x[0, 0])), "must be plain numbers"),
        (lambda x: ops.full((2,), x), r"cannot broadcast fill_value \(2, 3\)"),
        (oprt.jit(lambda x: ops.pad(x, x[0, 0])), "cannot be traced"),
        (lambda x: ops.pad(x, -1), "none negative"),
        (lambda x: ops.pad(x, (1, 2, 3)), "a pair for each of the 2 axes"),
        (lambda x: ops.pad(x, 1, "mean"), "mode must be one of"),
        (lambda x: ops.pad(x, 1, "edge", constant_values=1), "in mode constant"),
        (lambda x: ops.pad(x[:0], 1, "wrap"), "has no elements"),
        (lambda x: ops.roll(x, (1, 2, 3), (0, 1)), "one shift for each"),
        (lambda x: ops.tile(x, -1), "must not be negative"),
        (lambda x: ops.repeat(x, [1, 2], 1), "needs 1 or 3 repeats"),
        (oprt.jit(lambda x: ops.repeat(x, x[0].astype("int32"), 1)), "must be an integer"),
        (lambda x: ops.take_along_axis(x, [0], 1), "must have the rank of x"),
        (lambda x: ops.take_along_axis(x, x, 1), "must be integers"),
        (lambda x: ops.argmin(x[:0], 0), "has no elements"),
        (lambda x: ops.einsum("ij,jk", x, x), "'j' has sizes 3 and 2"),
        (lambda x: ops.einsum("ii", x[:1]), "'i' has sizes 1 and 3"),
        (lambda x: ops.einsum("ij,jk", x), "2 terms for 1 operands"),
        (lambda x: ops.einsum("i", x), "does not fit an operand with 2 axes"),
        (lambda x: ops.einsum("ij->ik", x), "only its operands' labels"),
        (lambda x: ops.einsum("i...->i", x), "needs an ellipsis"),
        (lambda x: ops.einsum("i.j", x), "at most one ellipsis"),
        (lambda x: ops.einsum(x, x), "a list of numbers"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(oprt.OprtError, match=message):
        call(random(2, 3))
