"""sort, argsort and topk, against Python's own stable sort."""

import numpy as np
import pytest

import oprt
from oprt import ops
from oprt.dtypes import DType
from oprt.graph.ir import Value
from oprt.graph.tracing import rewritten, trace_formula
from oprt.ops.sorting import MAX_LENGTH, sort_with_positions
from oprt.planner.simplify import simplifying
from tests.support import FLOATS, plan_on_gpu, random, spec

DTYPES = [*FLOATS, "int32", "int64", "bool"]


def order_of(x, axis=-1, descending=False):
    def of_row(row):
        keys = [(True, 0) if each != each else (False, each) for each in row.tolist()]
        return sorted(range(len(keys)), key=keys.__getitem__, reverse=descending)

    return np.apply_along_axis(of_row, axis, x)


def awkward(*shape, dtype="float32"):
    """Any bits, and many ties among the values that sorts get wrong."""
    rng, dtype = np.random.default_rng(shape), np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    x = rng.integers(0, 256, (*shape, dtype.itemsize), np.uint8).view(dtype)[..., 0]
    if dtype.kind == "i":
        special = [np.iinfo(dtype).min, np.iinfo(dtype).max, 0, -1]
    else:
        special = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0]
    return np.where(rng.random(shape) < 0.1, rng.choice(np.array(special, dtype), shape), x)


def assert_same_bits(result, expected):
    result = np.asarray(result)
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(*(a.view(f"u{a.itemsize}") for a in (result, expected)))


def assert_taken(results, x, order, axis=-1):
    values, positions = results
    assert_same_bits(positions, order)
    assert_same_bits(values, np.take_along_axis(x, order, axis))


def assert_sorts(x, axis=-1, view=lambda x: x):
    both = oprt.jit(lambda x: (ops.sort(view(x), axis), ops.argsort(view(x), axis)))
    assert_taken(both(x), view(x), order_of(view(x), axis), axis)


def assert_selects(x, k, axis=-1, largest=True):
    order = order_of(x, axis, descending=largest).take(range(k), axis)
    assert_taken(ops.topk(x, k, axis, largest), x, order, axis)


def test_ties_keep_their_order_and_nan_is_last(device):
    x = np.float32([0.0, np.nan, -0.0, 1, -np.nan, 0.0, -np.inf, 1])
    assert np.asarray(ops.argsort(x)).tolist() == [6, 0, 2, 5, 3, 7, 1, 4]
    assert np.signbit(np.asarray(ops.sort(x)))[:4].tolist() == [True, False, True, False]
    assert np.asarray(ops.topk(x, 4)[1]).tolist() == [1, 4, 3, 7]
    assert np.asarray(ops.topk(x, 3, largest=False)[1]).tolist() == [6, 0, 2]


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_on_every_route(device, dtype):
    assert_sorts(awkward(3, 1500, dtype=dtype))
    assert_sorts(awkward(2, 5000, dtype=dtype))
    assert_selects(awkward(2, 8192, dtype=dtype), 20, largest=DTYPES.index(dtype) % 2 == 0)


@pytest.mark.parametrize("length", [1, 2, 3, 8, 16, 17, 33, 512, 513, 2049, 4096, 4097, 8192])
def test_lengths_around_a_thread_a_warp_and_a_tile(device, length):
    assert_sorts(awkward(9000 // length + 1, length))


@pytest.mark.parametrize(
    ("shape", "axis"), [((7, 300), 0), ((3, 100, 11), 1), ((700, 5), -2), ((2, 4200, 3), 1)]
)
def test_any_axis(device, shape, axis):
    assert_sorts(awkward(*shape), axis)
    assert_selects(awkward(*shape), 3, axis)


@pytest.mark.parametrize("length", [40, 4400])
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
def test_views(device, length, view):
    assert_sorts(awkward(2, 2, length), view=view)


def test_one_result_alone_and_no_axis(device):
    for x in awkward(5, 30), awkward(3, 2000):
        order = order_of(x.ravel())
        assert_same_bits(ops.argsort(x, None), order)
        assert_same_bits(ops.sort(x, None), x.ravel()[order])


def test_empty_arrays(device):
    for shape in (0,), (0, 5), (5, 0):
        assert ops.sort(np.zeros(shape, np.float32)).shape == shape
    assert [each.shape for each in ops.topk(random(3, 4), 0)] == [(3, 0), (3, 0)]


@pytest.mark.parametrize(
    ("rows", "length", "k"),
    [(300, 64, 2), (1, 50257, 50), (2, 20000, 1), (1, 20001, 2048), (1, 9000, 2049), (2, 70, 70)],
)
def test_topk(device, rows, length, k):
    assert_selects(random(rows, length), k)


@pytest.mark.parametrize("largest", [True, False])
def test_topk_of_sorted_and_equal_rows(device, largest):
    rising = np.arange(6001, dtype=np.float32)
    rows = [rising, -rising, rising // 1000, *(np.full(6001, x) for x in (3, np.nan, -np.inf))]
    assert_selects(np.array(rows, np.float32), 10, largest=largest)


@pytest.mark.parametrize(("length", "bits"), [(1000, 9), (4096, 25), (9000, 8), (140_000, 17)])
def test_keys_of_few_bits(device, length, bits):
    keys = np.random.default_rng(0).integers(0, 2**bits, (1, length), np.int32)
    values, positions = oprt.jit(lambda x: sort_with_positions(x, axis=1, key_bits=bits))(keys)
    assert_taken((values, positions), keys, order_of(keys).astype(np.int32))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 17_000_001), (4000, 4000), (100_000, 100)])
def test_more_tiles_than_run_at_once(shape):
    """The element at position p of each row has the rank `ranks[p]`, and ties with one other."""
    rows, length = shape
    order = np.random.default_rng(0).permutation(length)
    order[: length // 2 * 2].reshape(-1, 2).sort()
    ranks = np.empty(length, np.int32)
    ranks[order] = np.arange(length)
    x = (ranks // 2 - np.arange(rows, dtype=np.int32)[:, None]).astype(np.float32)
    order = np.tile(order, (rows, 1))
    with oprt.options(device="cuda"):
        assert_taken(oprt.jit(lambda x: (ops.sort(x), ops.argsort(x)))(x), x, order)
        assert_taken(ops.topk(x, 10, largest=False), x, order[:, :10])


WINDOWS = [np.s_[:, :10], np.s_[:, 1:11], np.s_[:, -10:], np.s_[:, :-11:-1], np.s_[1:, -7::2]]


@pytest.mark.parametrize("window", WINDOWS)
def test_a_window_near_either_end_is_selected(device, window):
    x = awkward(2, 6000)
    order = order_of(x)[window]
    assert_same_bits(oprt.jit(lambda x: ops.argsort(x)[window])(x), order)
    steps = plan_on_gpu(lambda x: ops.argsort(x)[window], spec(4096, 100_000)).steps
    assert steps[0].ops == ("ArgSort",)
    assert sum(step.bytes + step.kernel.workspace_bytes for step in steps) < 1.1 * 4096 * 400_000


def test_a_loop_over_the_first_columns_shares_its_selections():
    def total(x):
        ordered = ops.sort(x)
        return sum(ordered[:, column] for column in range(32))

    steps = plan_on_gpu(total, spec(100, 10_000)).steps
    assert sum(step.nodes[0].op is sort_with_positions for step in steps) <= 6


def test_a_chain_of_windows_is_one(device):
    def trimmed(x):
        for _ in range(20):
            x = x[:0:-1, 1:]
        return x

    x = np.arange(50 * 30).reshape(50, 30)
    np.testing.assert_array_equal(oprt.jit(trimmed)(x), trimmed(x))
    graph = trace_formula(lambda x: [trimmed(x)], [Value(x.shape, DType.int64)])
    assert len(rewritten(graph, simplifying(lambda node: False)).nodes) == 1


def test_new_lengths_share_their_kernels():
    def sources(lengths):
        plans = (plan_on_gpu(ops.argsort, spec(50, length)) for length in lengths)
        return {step.kernel.source for plan in plans for step in plan.steps}

    assert len(sources(range(2, 4097, 97))) == 1
    assert len(sources(range(4097, 130_000, 9973))) == 1


def test_gradients_go_to_the_elements_taken(device):
    x, weights = np.float32([[3, 1, 3, 2], [0, 5, 4, 5]]), np.float32([1, 10, 100, 1000])
    dx = oprt.grad(lambda x: (ops.sort(x) * weights).sum())(x)
    assert np.asarray(dx).tolist() == [[100, 1, 1000, 10], [1, 100, 10, 1000]]
    dx = oprt.jit(oprt.grad(lambda x: (ops.topk(x.T, 2, axis=0)[0].T * weights[:2]).sum()))(x)
    assert np.asarray(dx).tolist() == [[1, 0, 10, 0], [0, 1, 0, 10]]


def test_vmap(device):
    x = awkward(6, 4, 5)
    batch = x.transpose(1, 0, 2)
    results = oprt.vmap(lambda x: ops.topk(x, 2, axis=0), in_axes=1)(x)
    assert_taken(results, batch, order_of(batch, 1, descending=True)[:, :2], 1)
    assert_same_bits(oprt.vmap(lambda x: ops.argsort(x, None))(x), order_of(x.reshape(6, 20)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.topk(x, 5), "k must be from 0 to 4"),
        (lambda x: ops.topk(x, -1), "k must be from 0 to 4"),
        (lambda x: ops.sort(x, 2), "axis 2 is out of range"),
        (lambda x: ops.argsort(x, (0, 1)), "one integer or None"),
        (lambda x: ops.sort(x, kind="bubble"), "kind"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(random(3, 4))


def test_the_longest_row():
    assert plan_on_gpu(ops.sort, spec(MAX_LENGTH, dtype="float16")).steps
    with pytest.raises(ValueError, match="The limit is 2,147,418,112"):
        plan_on_gpu(ops.sort, spec(MAX_LENGTH + 1))
