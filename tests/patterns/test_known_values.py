"""Work on shapes and constants alone, on the host."""

import numpy as np
import pytest

import oprt
from oprt import ops
from oprt.graph import tracing
from oprt.graph.tracer import unwrap
from oprt.transforms.recognition import Facts
from tests.support import assert_close, plan_on_gpu, random, spec

N = 6
# Each runs on NumPy's arrays and on traced ones, and keeps the shape (2, N, N).
STEPS = [
    lambda x, y: x - y,
    lambda x, y: x + 2 * y,
    lambda x, y: x * y % 5,
    lambda x, y: (x <= y) * 3,
    lambda x, y: np.where(x > y, x, 1),
    lambda x, y: np.where((x == y) | (y < 2), -1.5, 2.0).astype("float16").astype("int64"),
    lambda x, y: x.swapaxes(1, 2),
    lambda x, y: x[:, ::-1],
    lambda x, y: x[::-1, ::-1, ::-1],
    lambda x, y: np.broadcast_to(x[:, 1:2], y.shape),
    lambda x, y: np.broadcast_to(x[..., -1:], y.shape),
    lambda x, y: x.swapaxes(0, 1).reshape(y.shape),
    lambda x, y: np.concatenate([x[..., 2:], y[..., :2]], -1),
    lambda x, y: np.cumsum(x, 1),
    lambda x, y: x.max(2, keepdims=True) + y.sum(0),
    lambda x, y: np.take_along_axis(x, y % N - N // 2, 2),
    lambda x, y: np.tril(x, 1),
]


def drawn(seed, arange):
    rng, at = np.random.default_rng(seed), arange(N)
    sources = at, at[:, None], 2 * at, at[::-1, None], at * 0, arange(2)[:, None, None] + at
    values = [np.broadcast_to(x, (2, N, N)) for x in sources]
    for _ in range(5):
        step, x, y = (each[rng.integers(len(each))] for each in (STEPS, values, values))
        values.append(step(x, y))
    return values[len(sources) :]


@pytest.mark.parametrize("seed", range(60))
def test_the_host_agrees_with_numpy(seed):
    def check():
        facts = Facts(None, lambda value: None, {}, (), False)
        for ours, theirs in zip(drawn(seed, ops.arange), drawn(seed, np.arange), strict=True):
            np.testing.assert_array_equal(facts.contents(unwrap(ours)), theirs, strict=True)
        return ()

    tracing.trace_formula(check, ())


@pytest.mark.parametrize(
    ("ids", "launches"),
    [
        (lambda ones: np.cumsum(ones, -1) - 1, 1),
        (lambda ones: np.cumsum(ones, -1).sum(0) + np.cumsum(ones * 3, 0), 1),
        (lambda ones: np.cumsum(np.diff(np.cumsum(ones, 1), prepend=0) != 1, -1), 1),
        (lambda ones: np.cumsum(np.cumsum(ones, 1), 1), 3),  # Neither, so it is stored and scanned.
    ],
)
def test_totals_that_are_uniform_or_an_iota_need_no_launch(ids, launches, device):
    def shifted(x):
        return x + ids(ops.ones_like(x))

    x = np.arange(4 * 50).reshape(4, 50)
    assert len(plan_on_gpu(shifted, spec(*x.shape, dtype="int64")).steps) == launches
    np.testing.assert_array_equal(oprt.jit(shifted)(x), x + ids(np.ones_like(x)))


POSITIONS = {
    "a run": (lambda at: at(5)[None] + 2, True),
    "every other, for each of a batch": (lambda at: np.broadcast_to(2 * at(4), (3, 4)), True),
    "from the end": (lambda at: at(5) - 2, False),
    "overlapping": (lambda at: at(3) + at(4)[:, None], False),
    "repeated": (lambda at: at(6) // 2, False),
}


@pytest.mark.parametrize("name", POSITIONS)
def test_the_gradient_of_a_gather_at_a_run_of_positions_is_no_scatter(name, device):
    positions, is_a_window = POSITIONS[name]
    at = positions(np.arange)
    table, dy = random(9, 8), random(*at.shape, 8)

    def both(table, dy):
        rows, pullback = oprt.vjp(lambda own: own[positions(ops.arange)], table)
        return rows, *pullback(dy)

    steps = plan_on_gpu(both, spec(9, 8), spec(*dy.shape)).steps
    assert any("Index" in name for step in steps for name in step.ops) != is_a_window
    expected = np.zeros((9, 8))
    np.add.at(expected, at, dy)
    rows, gradient = oprt.jit(both)(table, dy)
    np.testing.assert_array_equal(rows, table[at])
    assert_close(gradient, expected)


def test_an_outer_product_with_positions_fuses(device):
    def angles(frequencies):
        return np.cos(frequencies[:, None] @ ops.arange(50).astype("float32")[None])

    assert len(plan_on_gpu(angles, spec(8)).steps) == 1
    frequencies = np.float32(2.0) ** -np.arange(8, dtype="float32")
    assert_close(oprt.jit(angles)(frequencies), np.cos(np.outer(frequencies, np.arange(50))))
