"""Writes and reductions at indices that may repeat, against NumPy."""

import numpy as np
import pytest

import oprt
from oprt import ops
from oprt.errors import ArgumentTypeError, ArgumentValueError
from oprt.ops.scatter import add_at, maximum_at, minimum_at, multiply_at, put
from oprt.ops.views import iota
from tests.support import assert_rounded_once, plan_on_gpu, random, spec, wide

UFUNCS = {add_at: np.add, multiply_at: np.multiply, maximum_at: np.maximum, minimum_at: np.minimum}


def drawn(size, *shape, kind="uniform", dtype="int64"):
    """Indices, some of them negative and some out of range."""
    rng = np.random.default_rng([size, *shape])
    indices = (rng.zipf(1.2, shape) - 1) % size if kind == "zipf" else rng.integers(0, size, shape)
    if kind == "half alike":
        indices[rng.random(shape) < 0.5] = size - 1
    return (indices + size * rng.choice([0, -1, 1, -2], shape, p=[0.7, 0.2, 0.05, 0.05])).astype(
        dtype
    )


def whole_numbers(*shape, dtype="float32"):
    """Their sums are exact in any order."""
    return np.random.default_rng(shape).integers(-8, 9, shape).astype(dtype)


def by_numpy(x, indices, values, axis=0, ufunc=None):
    """`ops.scatter`, or `ufunc.at`, in 64 bits and with a spare slice for what is out of range."""
    size = x.shape[axis]
    indices = np.where((indices >= -size) & (indices < size), indices % size, size)
    spare = [(0, at == axis) for at in range(x.ndim)]
    y = np.pad(x.astype("int64") if x.dtype.kind == "i" else wide(x), np.array(spare, int))
    at = [slice(None)] * x.ndim
    if indices.ndim == x.ndim:
        at = list(np.indices(x.shape, sparse=True))
    at[axis] = indices
    if ufunc:
        ufunc.at(y, tuple(at), np.asarray(values).astype(y.dtype))
    else:
        y[tuple(at)] = values
    return np.delete(y, size, axis)


def assert_equal(result, expected, dtype):
    result = np.asarray(result)
    assert result.dtype == np.dtype(dtype)
    np.testing.assert_array_equal(wide(result), wide(expected.astype(dtype)), strict=True)


def gradient_of_gather(shape, indices, dy, axis=0):
    def pulled_back(x, indices, dy):
        take = ops.take_along_axis if indices.ndim == x.ndim else ops.gather
        return oprt.vjp(lambda x: take(x, indices, axis), x)[1](dy)[0]

    return oprt.jit(pulled_back)(np.zeros(shape, dy.dtype), indices, dy)


# fmt: off
GATHERS = [  # The table's shape, the axis, the indices' shape and the dtype.
    ((2, 200), 0, (3000,), "bfloat16"),     # Tables in which no rows meet, in several splits.
    ((16, 3), 0, (20_000,), "float32"),     # A table for each lane.
    ((300, 6), 0, (5000,), "float64"),      # Rows that meet in one table.
    ((8192,), 0, (3000,), "float32"),       # The largest table.
    ((500, 40), 0, (700,), "float16"),      # Tiles of the columns.
    ((37, 64), 1, (37, 5), "float32"),      # Many short lists.
    ((6, 700), 1, (900,), "bfloat16"),      # One list for many batches.
    ((3000, 24), 0, (6000,), "bfloat16"),   # Sorted runs, under a tree of two levels.
    ((600, 17), 0, (20_000,), "float32"),   # Runs that are searched for, and three levels.
    ((20_000, 2), 0, (7,), "float64"),      # Too few rows for a tree.
    ((12, 9000), 1, (500,), "float16"),     # Batches that share a thread.
    ((3, 9000), 1, (3, 400), "float32"),    # A sort for each batch.
    ((2, 900, 20), 1, (10, 30), "float32"),
    ((9, 50), 1, (9, 1), "bfloat16"),       # A select.
]
# fmt: on


@pytest.mark.parametrize("kind", ["uniform", "zipf", "half alike"])
@pytest.mark.parametrize(("shape", "axis", "listed", "dtype"), GATHERS)
def test_gathers_gradient(device, shape, axis, listed, dtype, kind):
    indices = drawn(shape[axis], *listed, kind=kind)
    taken = listed if len(listed) == len(shape) else shape[:axis] + listed + shape[axis + 1 :]
    dy = whole_numbers(*taken, dtype=dtype)
    expected = by_numpy(np.zeros(shape), indices, dy, axis, np.add)
    assert_equal(gradient_of_gather(shape, indices, dy, axis), expected, dtype)


@pytest.mark.parametrize("rows", [3, 3000])
def test_16_bit_sums_are_made_in_float32(device, rows):
    indices = np.array([2] * 1024 + [0])
    dx = gradient_of_gather((rows, 8), indices, np.ones((1025, 8), "bfloat16"))
    assert wide(dx)[:3].tolist() == [[1] * 8, [0] * 8, [1024] * 8]


@pytest.mark.parametrize("rows", [16, 3000])
def test_long_sums_are_accurate_and_give_the_same_bits(device, rows):
    indices, dy = drawn(rows, 60_000, kind="zipf"), 1 + random(60_000, 3) / 8
    first, second = (np.asarray(gradient_of_gather((rows, 3), indices, dy)) for _ in range(2))
    assert_rounded_once(first, by_numpy(np.zeros((rows, 3)), indices, dy, 0, np.add), "float32")
    assert first.tobytes() == second.tobytes()


@pytest.mark.parametrize(
    ("shape", "axis", "listed"),
    [
        ((5, 3), 0, ()),
        ((5, 3), 0, (40,)),
        ((4, 6, 3), 1, (2, 9)),
        ((4, 6), -1, (4, 9)),
        ((4, 6, 3), 0, (8, 1, 3)),
        ((300,), 0, (2000,)),
        ((3, 500), 1, (3, 600)),
        ((70_000, 16), 0, (900,)),
    ],
)
def test_scatter_and_scatter_add(device, shape, axis, listed):
    x, at = whole_numbers(*shape), axis % len(shape)
    indices = drawn(shape[at], *listed, kind="half alike" if listed else "uniform", dtype="int32")
    middle = listed[at : at + 1] if len(listed) == len(shape) else listed
    values = whole_numbers(*shape[:at], *middle, *shape[at + 1 :])
    assert_equal(ops.scatter(x, indices, values, axis), by_numpy(x, indices, values, at), x.dtype)
    expected = by_numpy(x, indices, values, at, np.add)
    assert_equal(ops.scatter_add(x, indices, values, axis), expected, x.dtype)


@pytest.mark.parametrize("size", [10, 5000])
def test_values_are_broadcast_and_cast(device, size):
    x, indices = np.full((size, 2), 2**60), drawn(size, 300, kind="zipf")
    for values in (1, np.array([3, -4], "int32")):
        expected = by_numpy(x, indices, values, 0, np.add)
        np.testing.assert_array_equal(ops.scatter_add(x, indices, values), expected, strict=True)
    np.testing.assert_array_equal(
        ops.scatter(x, indices, 7.9), by_numpy(x, indices, 7), strict=True
    )


@pytest.mark.parametrize("size", [10, 5000])
def test_views_give_what_copies_do(device, size):
    x, indices, values = whole_numbers(8, size), drawn(size, 600), whole_numbers(9, 301)
    add = oprt.jit(lambda x, i, v: ops.scatter_add(x.T, i[::-2], v.T[1:, 1:]))
    expected = by_numpy(x.T, indices[::-2], values.T[1:, 1:], 0, np.add)
    assert_equal(add(x, indices, values), expected, "float32")


def test_booleans(device):
    x, indices = np.array([True, False, False, False]), np.array([1, 1, 0, 2])
    values = np.array([True, False, False, False])
    assert np.asarray(ops.scatter_add(x, indices, values)).tolist() == [True, True, False, False]
    assert np.asarray(ops.scatter(x, indices, ~values)).tolist() == [True, True, True, False]


def test_what_is_not_indexed_keeps_its_bits(device):
    x, indices = np.array([-0.0, np.inf, 1, 1], "float32"), np.array([2, 2, 2**32, -(2**63)])
    y = np.asarray(ops.scatter_add(x, indices, np.array([1, 2, np.nan, np.nan], "float32")))
    assert y.tobytes() == np.array([-0.0, np.inf, 4, 1], "float32").tobytes()


@pytest.mark.parametrize("op", [ops.scatter, ops.scatter_add])
def test_empty_operands(device, op):
    assert_equal(op(x := random(3, 2), np.zeros(0, int), 1.0), x, "float32")
    assert op(random(0, 2), np.array([0, 1]), 1.0).shape == (0, 2)


@pytest.mark.parametrize("size", [40, 4000])
@pytest.mark.parametrize("op", [multiply_at, maximum_at, minimum_at])
def test_other_reductions(device, op, size):
    x, indices = whole_numbers(size, 3), drawn(size, 200, kind="zipf")
    values = np.random.default_rng(0).choice([-2, -1, 0.5, 1], (200, 3)).astype("float32")
    values[::50, 0] = np.nan
    y = oprt.jit(lambda x, v, i: op(x, v, i[:, None], axes=(None, 1)))(x, values, indices)
    with np.errstate(invalid="ignore"):
        assert_equal(y, by_numpy(x, indices, values, 0, UFUNCS[op]), "float32")


@pytest.mark.parametrize("op", [put, add_at])
def test_several_indices(device, op):
    x, values = whole_numbers(4, 3, 5), whole_numbers(6, 7, 3)
    rows, columns = drawn(4, 6, 1, 1), drawn(5, 1, 7, 1, dtype="int32")
    rows[0], columns[0, 0] = 4, -6
    expected = x.copy()
    for a, b in np.ndindex(6, 7):
        if -4 <= (row := rows[a, 0, 0]) < 4 and -5 <= (column := columns[0, b, 0]) < 5:
            expected[row, :, column] = values[a, b] + (op is add_at) * expected[row, :, column]
    y = oprt.jit(lambda *inputs: op(*inputs, axes=(None, 2, None)))(x, values, rows, columns)
    assert_equal(y, expected, "float32")


@pytest.mark.parametrize(("count", "step"), [(6, 1), (7, 1), (3, -2), (4, 2), (3, 0)])
def test_evenly_spaced_indices_can_meet_from_both_ends(device, count, step):
    def both(x, start, values):
        indices = start + iota(count) * step
        return ops.scatter(x, indices, values), ops.scatter_add(x, indices, values)

    x, values = whole_numbers(6), np.arange(1, count + 1, dtype="float32")
    written, added = oprt.jit(both)(x, np.array(-2), values)
    indices = np.arange(count) * step - 2
    assert_equal(written, by_numpy(x, indices, values), "float32")
    assert_equal(added, by_numpy(x, indices, values, 0, np.add), "float32")


@pytest.mark.parametrize("values_shape", [(12, 2), ()])
@pytest.mark.parametrize("op", [put, *UFUNCS])
def test_gradients_are_central_differences(device, op, values_shape):
    """A tie of two counts half for each, as it does in a central difference."""
    x, dy, indices = random(5, 2, dtype="float64"), random(5, 2, seed=1), drawn(5, 12)
    values = np.array(random(*values_shape, dtype="float64"))
    indices[:5] = 1, 1, 7, 3, -2
    if op is multiply_at and values_shape:
        values[0, 0] = values[3, 1] = values[4, 1] = 0

    def slopes(array):
        for at in np.ndindex(array.shape):
            centre, ends = array[at].copy(), []
            for array[at] in (centre + 1e-6, centre - 1e-6):
                ends.append((by_numpy(x, indices, values, 0, UFUNCS.get(op)) * dy).sum())
            array[at] = centre
            yield (ends[0] - ends[1]) / 2e-6

    def loss(x, values, indices):
        return (op(x, values, indices[:, None], axes=(None, 1)) * dy).sum()

    gradients = oprt.jit(oprt.grad(loss, argnums=(0, 1)))(x, values, indices)
    for gradient, array in zip(gradients, (x, values), strict=True):
        np.testing.assert_allclose(np.ravel(gradient), list(slopes(array)), atol=1e-7)


@pytest.mark.parametrize("in_axes", [(0, 0, 0), (None, 0, None), (None, None, 0), (0, None, None)])
@pytest.mark.parametrize(("op", "ufunc"), [(ops.scatter, None), (ops.scatter_add, np.add)])
def test_vmap(device, op, ufunc, in_axes):
    batches = whole_numbers(3, 5, 2), drawn(5, 3, 9), whole_numbers(3, 9, 2)
    inputs = [each if axis == 0 else each[0] for each, axis in zip(batches, in_axes, strict=True)]
    repeated = map(np.broadcast_to, inputs, map(np.shape, batches))
    expected = [by_numpy(*example, 0, ufunc) for example in zip(*repeated, strict=True)]
    assert_equal(oprt.vmap(op, in_axes)(*inputs), np.stack(expected), "float32")


def test_vmap_of_the_gradient_for_the_last_write(device):
    def gradient(values, indices):
        return oprt.grad(lambda v: ops.scatter(np.zeros(3, "float32"), indices, v).sum())(values)

    indices = np.array([[0, 0, 1], [2, 5, -1]])
    dv = oprt.jit(oprt.vmap(gradient, (None, 0)))(np.ones(3, "float32"), indices)
    assert np.asarray(dv).tolist() == [[0, 1, 1], [0, 0, 1]]


@pytest.mark.parametrize(
    ("indices", "values", "error", "message"),
    [
        (np.zeros(2), 1.0, ArgumentTypeError, "indices must be integers, got float64"),
        (np.zeros(2, int), np.ones((3, 4)), ArgumentValueError, r"\(3, 4\) to \(2, 4\)"),
        (np.zeros((2, 3), int), 1, ArgumentValueError, "on every axis but 0.* flatten the indices"),
        (np.zeros((2, 4), int), np.ones((2, 4, 4)), ArgumentValueError, "flatten the indices"),
        (1, 2**40, ArgumentValueError, "does not fit in int32"),
    ],
)
def test_bad_operands(indices, values, error, message):
    with pytest.raises(error, match=message):
        ops.scatter_add(np.zeros((5, 4), "int32"), indices, values)


def kernels_of(function, *specs):
    return [[node.op.name for node in step.nodes] for step in plan_on_gpu(function, *specs).steps]


def test_few_keys_need_no_sort_and_no_pass_over_the_indices():
    def sums(labels, x):
        return ops.scatter_add(ops.zeros_like(x[:64]), labels, x)

    assert kernels_of(sums, spec(2**22, dtype="int64"), spec(2**22, 16)) == [["ReduceByKey"]]


def test_the_gradient_for_one_index_in_each_row_is_pointwise():
    gradient = oprt.grad(lambda x, labels: ops.take_along_axis(ops.exp(x), labels, 1).sum())
    (kernel,) = kernels_of(gradient, spec(4096, 50257), spec(4096, 1, dtype="int64"))
    assert "Exp" in kernel


def test_a_write_at_consecutive_positions_is_one_kernel(device):
    def append(cache, position, rows):
        cache[...] = ops.scatter(cache, position + ops.arange(len(rows)), rows)

    plan = oprt.explain(oprt.jit(append, mutates="cache"), random(64, 8), np.array(3), random(4, 8))
    assert (len(plan.steps), plan.scratch_bytes) == (1, 0)


@pytest.mark.parametrize("count", [16, 1000])
@pytest.mark.parametrize("op", [ops.scatter, ops.scatter_add])
def test_a_few_updates_make_no_pass_over_a_large_target(op, count):
    def updated(x, indices, values):
        return op(x * 2, indices, values)

    plan = plan_on_gpu(updated, spec(2**20, 64), spec(count, dtype="int64"), spec(count, 64))
    nodes = [node for step in plan.steps for node in step.nodes]
    assert [node.op.name for node in nodes if node.outputs[0].size > 2**20] == ["Mul", "Write"]
    assert plan.arena_bytes < 2**20
