"""`jit(fn, mutates=...)` writes the caller's arrays."""

import copy
import pickle

import numpy as np
import pytest

import oprt
from oprt import nn, ops
from tests.arrays.test_libraries import A_WHILE, OnlyCudaInterface, OnlyDLPack
from tests.support import random


def shift(x, y):
    x[1:] = x[:-1]
    x += y
    return x.sum()


def append(cache, row, p):
    cache[1][:, p : p + 2] = row


shift_in_place = oprt.jit(shift, mutates=("x",))
LAYOUTS = {
    "dense": lambda a: a,
    "transposed": lambda a: a.T,
    "strided": lambda a: a[::-2, 1:5],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("convert", [np.copy, oprt.asarray, lambda a: a.astype(">f4")])
def test_any_layout_is_written_and_nothing_beside_it(layout, convert, device):
    expected = np.arange(36, dtype=np.float32).reshape(6, 6)
    whole, view = convert(expected.copy()), LAYOUTS[layout]
    for y in (1.0, 2.0, 3.0):
        assert float(shift_in_place(view(whole), y)) == shift(view(expected), y)
    np.testing.assert_array_equal(np.asarray(whole), expected)


def test_results_are_new_memory_and_read_in_order(device):
    def swap(a, b, step):
        old = a.copy()
        a[...], b[...] = b, old
        step += 1
        return old, a, b[1:]

    a, b, step = map(oprt.asarray, ([1.0, 2.0], [3.0, 4.0], np.array(0)))
    results = oprt.jit(swap, mutates=("a", "b", "step"))(a, step=step, b=b)
    assert [each.numpy().tolist() for each in (a, b, step)] == [[3, 4], [1, 2], 1]
    a[...] = b[...] = 0
    assert [each.numpy().tolist() for each in results] == [[1, 2], [3, 4], [2]]


def test_a_training_step(device):
    def step(p, x):
        loss, g = oprt.value_and_grad(lambda p: ((x @ p["w"] + p["b"]) ** 2).sum())(p)
        for name in p:
            p[name] -= 0.01 * g[name]
        return loss

    x, w, b = (random(*shape, dtype="float64") for shape in [(8, 4), (4, 4), (4,)])
    p = {"w": oprt.asarray(w.copy()), "b": oprt.asarray(b.copy())}
    step, x_there = oprt.jit(step, mutates=("p",)), oprt.asarray(x)
    for _ in range(6):  # On a GPU, the later ones are replayed.
        y = x @ w + b
        assert float(step(p, x_there)) == pytest.approx((y**2).sum())
        w, b = w - 0.02 * x.T @ y, b - 0.02 * y.sum(0)
    np.testing.assert_allclose(p["w"].numpy(), w)
    assert str(oprt.explain(step, p, x_there)).endswith("writes p['w'], p['b'] in place")
    np.testing.assert_allclose(p["b"].numpy(), b)


def test_a_layers_method(device):
    class Counter(nn.Layer):
        def __init__(self):
            self.total = np.zeros(2)

        def add(self, x):
            self.total += x

        add = oprt.jit(add, mutates="self")

    counter = Counter()
    counter.add(np.ones(2))
    counter.add(np.ones(2))
    assert counter.total.tolist() == [2, 2]


def test_a_cache_is_not_copied_and_a_position_needs_no_new_plan(device):
    traces, expected = [], np.zeros((2, 3, 8, 4), np.float32)
    cache, row = oprt.asarray(expected.copy()), random(3, 2, 4)
    function = oprt.jit(lambda c, row, p: traces.append(append(c, row, p)), mutates="c")
    for p in (0, 5, 2):
        function(cache, row, np.array(p))
        append(expected, row, p)
    function(cache, row, np.array(2**40))
    np.testing.assert_array_equal(cache.numpy(), expected)
    plan = oprt.explain(function, cache, row, np.array(0))
    assert (len(traces), len(plan.steps), plan.scratch_bytes) == (1, 1, 0)


def test_inside_a_trace_it_writes_the_outer_functions_array(device):
    def outer(x, inner):
        v = x * 1
        return inner(v[1:], v[0]), inner(x[::-1], x), v

    ours, theirs = np.arange(4.0) + 1, np.arange(4.0) + 1
    results = oprt.jit(outer, mutates="x")(ours, shift_in_place)
    np.testing.assert_equal((ours, *results), (theirs, *outer(theirs, shift)))
    with pytest.raises(ValueError, match="is an argument"):
        oprt.jit(outer)(ours, shift_in_place)
    with pytest.raises(ValueError, match="closes over it"):
        oprt.jit(lambda y: shift_in_place(ours, y))(theirs)


@pytest.mark.parametrize("convert", [np.copy, oprt.asarray, lambda a: a.astype(">f8")])
def test_an_overlapping_target_is_refused(convert, device):
    whole = convert(np.arange(8.0))
    shift_in_place(whole[::2], whole[1::2])  # Interleaved, but apart.
    shift_in_place(whole[:4], whole[4:])
    before = np.array(whole)
    for x, y in [(whole, whole), (whole[:4], whole[2:6])]:
        with pytest.raises(ValueError, match="shift: cannot write to x, which shares memory"):
            shift_in_place(x, y)
    closing = oprt.jit(lambda x: shift(x, whole[6:]), mutates="x")
    closing(convert(np.zeros(2)))
    with pytest.raises(ValueError, match="an array that the function closes over"):
        closing(whole[5:7])
    np.testing.assert_array_equal(np.asarray(whole), before)


def test_a_bad_target_is_refused_and_no_other_is_written(device):
    def add_one(*arrays):
        for x in arrays:
            x += 1

    good, frozen = np.zeros(2), np.zeros(2)
    frozen.flags.writeable = False
    for bad, message in [
        (frozen, r"arrays\[1\], which is read-only"),
        (np.lib.stride_tricks.as_strided(np.zeros(1), (2,), (0,)), "elements share memory"),
        (good, r"shares memory with arrays\["),
        ([1.0, 2.0], "must be an array, got list"),
        (np.zeros(2, np.uint8), "uint8 arrays can be read but not made"),
        (np.zeros(2, bool), "does not fit in bool"),
    ]:
        with pytest.raises(oprt.OprtError, match=message):
            oprt.jit(add_one, mutates="arrays")(good, bad)
    assert not good.any()


def test_a_write_that_a_transform_would_lose_is_refused():
    def loss(w, total):
        total += 1
        return (w * total).sum()

    with pytest.raises(ValueError, match="comes from outside this grad"):
        oprt.jit(oprt.grad(loss), mutates="total")(np.ones(2), np.ones(2))
    with pytest.raises(ValueError, match="never from inside grad"):
        oprt.jit(oprt.grad(shift), mutates="x")(np.ones(2), np.ones(2))


def test_only_what_is_written_must_be_writable():
    p = {"w": np.zeros(2), "frozen": np.broadcast_to(1.0, 2)}
    oprt.jit(lambda p: shift(p["w"], p["frozen"]), mutates="p")(p)
    assert p["w"].tolist() == [1, 1]


@pytest.mark.parametrize("change", ["p['w'] = p['w'] + 1", "p['rate'] *= 2", "p['new'] = 1"])
def test_a_replaced_entry_is_refused(change):
    with pytest.raises(ValueError, match="replaces an entry of p"):
        oprt.jit(lambda p: exec(change), mutates="p")({"w": np.zeros(2), "rate": 0.5})


def test_mutates_names_parameters():
    with pytest.raises(ValueError, match=r"no parameter 'cach'\. Did you mean 'cache'"):
        oprt.jit(append, mutates="cach")
    with pytest.raises(TypeError, match="names of parameters, got 0"):
        oprt.jit(append, mutates=(0,))


def test_copies_still_write():
    again = oprt.jit(oprt.jit(shift), mutates="x")
    for function in (pickle.loads(pickle.dumps(again)), copy.deepcopy(again), oprt.jit(again)):
        function(x := np.zeros(2), 1.0)
        assert x.tolist() == [1, 1]


def test_a_jax_array_is_refused(jax):
    with pytest.raises(ValueError, match="read-only"):
        shift_in_place(jax.numpy.zeros(2), 1.0)


@pytest.mark.gpu
@pytest.mark.parametrize("wrap", [lambda x: x, OnlyDLPack, OnlyCudaInterface])
def test_cupy_and_the_protocols(wrap, cupy):
    x = cupy.arange(6, dtype="float32")
    shift_in_place(wrap(x[::2]), 1.0)
    assert x.tolist() == [1, 1, 1, 3, 3, 5]


@pytest.mark.gpu
def test_a_write_on_another_stream_is_ordered_with_the_arrays_own(torch):
    x, side = torch.zeros(1 << 20, device="cuda"), torch.cuda.Stream()
    for sleep in (0, A_WHILE):
        torch.cuda._sleep(sleep)
        x.fill_(sleep and 5)
        with torch.cuda.stream(side):
            torch.cuda._sleep(2 * sleep)
        with oprt.options(stream=side):
            shift_in_place(x, 1.0)
    assert x[-1].item() == 6


@pytest.mark.gpu
def test_writes_replay_as_a_graph(monkeypatch):
    from oprt.cuda import graphs

    def step(x, w):
        for _ in range(3):
            x[...] = ops.relu(x @ w) + 1

    captures, capture = [], graphs.capture
    monkeypatch.setattr(graphs, "capture", lambda *args: captures.append(1) or capture(*args))
    function = oprt.jit(step, mutates="x")
    x, w = oprt.zeros((8, 8)), oprt.asarray(np.eye(8, dtype=np.float32))
    for _ in range(10):
        function(x, w)
    assert (len(captures), x.numpy().min(), x.numpy().max()) == (1, 30, 30)


def test_mutates_in_a_decorator(device):
    @oprt.jit(mutates="x")
    def shift(x):
        x[1:] = x[:-1]

    x = np.float32([1, 2, 3, 4])
    shift(x)
    assert x.tolist() == [1, 1, 2, 3]
