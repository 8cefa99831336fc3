"""Whole functions, as a scientist has them, with `jit` and without."""

import numpy as np
import pytest
from scipy import special

import oprt
from oprt.planner.explanation import Explanation
from tests.numpy_code.running import as_function, assert_same
from tests.support import plan_on_gpu, random, spec


def black_scholes(spot, strike, years, rate=0.02, volatility=0.3):
    d1 = (np.log(spot / strike) + (rate + volatility**2 / 2) * years) / (volatility * years**0.5)
    d2 = d1 - volatility * np.sqrt(years)
    call = spot * special.ndtr(d1) - strike * np.exp(-rate * years) * special.ndtr(d2)
    return call, np.maximum(call - spot + strike * np.exp(-rate * years), 0)


def heat(u, dt):
    new = u.copy()
    new[1:-1, 1:-1] += dt * (np.diff(u, 2, axis=0)[:, 1:-1] + np.diff(u, 2, axis=1)[1:-1])
    return new


def nearest(queries, points):
    distances = np.linalg.norm(queries[:, np.newaxis] - points, axis=-1)
    some = np.argpartition(distances, 10, axis=1)[:, :10]
    return np.argsort(distances)[:, :10], np.sort(np.take_along_axis(distances, some, 1))


def k_means(points, centres):
    labels = ((points[:, None] - centres) ** 2).sum(-1).argmin(1)
    sums = np.zeros_like(centres)
    np.add.at(sums, labels, points)
    counts = np.bincount(labels, minlength=len(centres))
    return labels, sums / np.maximum(counts, 1)[:, None]


def n_body(positions, masses):
    offsets = positions[None] - positions[:, None]
    squares = np.einsum("ijk,ijk->ij", offsets, offsets)
    np.fill_diagonal(squares, np.inf)
    return (offsets * (masses * squares**-1.5)[..., None]).sum(axis=1)


def mandelbrot(xs, ys):
    cx, cy = np.meshgrid(xs, ys)
    x, y, steps = np.zeros_like(cx), np.zeros_like(cy), np.zeros_like(cx, dtype=int)
    for _ in range(8):
        inside = np.hypot(x, y) <= 2
        x, y = np.where(inside, x * x - y * y + cx, x), np.where(inside, 2 * x * y + cy, y)
        steps[inside] += 1
    return steps


def life(board):
    shifts = [(i, j) for i in (-1, 0, 1) for j in (-1, 0, 1) if i or j]
    neighbours = sum(np.roll(board, shift, (0, 1)).astype(int) for shift in shifts)
    return (neighbours == 3) | (board & (neighbours == 2))


def softmax_regression(weights, x, labels):
    logits = x.dot(weights)
    p = np.exp(logits - np.max(logits, axis=1, keepdims=True))
    p /= p.sum(axis=1, keepdims=True)
    loss = -np.mean(np.log(p[np.arange(len(x)), labels]))
    p[np.arange(len(x)), labels] -= 1
    return loss, weights - 0.1 * x.T @ p / len(x)


def normal(*shape):
    return random(*shape, dtype="float64")


PROGRAMS = {
    black_scholes: (*np.exp(normal(3, 50) / 4), 0.05),
    heat: (normal(9, 12), 0.1),
    nearest: (normal(5, 3), normal(70, 3)),
    k_means: (normal(60, 4), normal(5, 4)),
    n_body: (normal(20, 3), abs(normal(20))),
    mandelbrot: (np.linspace(-2.1, 1, 13), np.linspace(-1, 1.1, 9)),
    life: (normal(9, 10) > 0.5,),
    softmax_regression: (normal(4, 3), normal(30, 4), np.arange(30) % 3),
}


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_a_program_runs_unchanged(program, device):
    arguments = PROGRAMS[program]
    assert_same(oprt.jit(program)(*arguments), program(*arguments), "float64", ulps=1000)


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: black_scholes(x, x + 1, x + 2),
        lambda x: np.convolve(x, np.float32([1, -2, 1]), "same"),
        lambda x: np.gradient(x),
        lambda x: np.lib.stride_tricks.sliding_window_view(x, 1000) @ x[:1000],
    ],
)
def test_a_formula_of_few_neighbours_is_one_launch(formula):
    assert len(plan_on_gpu(formula, spec(2**20)).steps) == 1


def test_order_statistics_sort_once():
    for function in (np.median, lambda x: np.isin(x, x[::2])):
        steps = Explanation.of(plan_on_gpu(function, spec(2**22)), "cuda:0")
        assert str(steps).count("SortWithPositions") == 1


@pytest.mark.parametrize(
    ("function", "curvature"), [(lambda x: np.logaddexp(0, x), 0.25), (np.sinc, -(np.pi**2) / 3)]
)
def test_a_smooth_function_keeps_its_curvature_where_its_branches_meet(function, curvature):
    assert oprt.grad(oprt.grad(function))(np.array(0.0)) == pytest.approx(curvature)


@pytest.mark.parametrize("source", ["global", "closure", "argument"])
def test_a_draw_from_numpy_is_warned_of(source):
    kept = np.random.default_rng(0)

    def noisy(x, given):
        return x + {"global": np.random, "closure": kept, "argument": given}[source].normal(size=2)

    with pytest.warns(UserWarning, match="every call gets the same numbers"):
        oprt.jit(noisy)(np.zeros(2), np.random.RandomState(0))


@pytest.mark.filterwarnings("error")
def test_a_generator_that_is_seeded_inside_needs_no_warning():
    def noisy(x):
        return x + np.random.default_rng(0).normal(size=2)

    np.testing.assert_array_equal(oprt.jit(noisy)(np.zeros(2)), noisy(np.zeros(2)))


SMOOTH = [
    "z = np.outer(v, v); d = np.diag(z.T); np.einsum('ii->i', z)[:] *= v; d + z.sum(0)",
    "z = v.copy(); np.multiply.at(z, [0, 0, 2], v[3:]); np.piecewise(z, [z > 0], [np.log, 0])",
    "np.logaddexp(v, v[0]) + np.sinc(v - v[0]) + np.clip(v, -1, 0.3)",
    "special.logit(special.expit(v)) + special.xlogy(v, v * v) + special.entr(v * v)",
    "np.linalg.norm(v, 3) + np.nanstd(np.append(v, np.nan)) + np.average(v, weights=v * v)",
    "np.fmax(v, np.nan) + np.log(v, out=np.zeros_like(v), where=v > 0)",
    "np.divide(v, np.arange(6), out=np.zeros_like(v), where=np.arange(6) > 0)",
    "np.convolve(np.tile(v, 4), np.tile(v, 3))[::7]",
    "np.median(v) + np.percentile(v, 30)",
    "np.interp(v, np.linspace(-1, 1, 6), v)",
    "np.convolve(v, v[:3], 'same') + np.gradient(v) + np.diag(np.cov(np.outer(v, v)))",
    "z = v.copy(); np.maximum.at(z, [0, 0, 2], v[3:]); np.add.at(z, [1, 1], v[:2]); z",
]


@pytest.mark.parametrize("line", SMOOTH)
def test_a_converted_function_has_a_gradient_and_takes_a_batch(line):
    function, _ = as_function(line, "float64")
    batch, weights, step = normal(3, 6), normal(6), 1e-6

    def loss(v):
        return np.sum(function(v) * weights)

    slopes = [[loss(v + h) - loss(v - h) for h in step * np.eye(6)] for v in batch]
    with oprt.options(device="cpu"):
        gradients = oprt.jit(oprt.vmap(oprt.grad(loss)))(batch)
    np.testing.assert_allclose(gradients, np.array(slopes) / (2 * step), atol=1e-6)


@pytest.mark.parametrize("limits", [(-1, 1), (-1.0, 1.0), None])
def test_values_on_a_histograms_edges_fall_in_numpys_bins(limits):
    x = np.float32(np.arange(-10, 11) / 10)
    with oprt.options(device="cpu"):
        counts, edges = oprt.jit(lambda x: np.histogram(x, 10, limits))(x)
    np.testing.assert_equal((counts, edges), np.histogram(x, 10, limits))
