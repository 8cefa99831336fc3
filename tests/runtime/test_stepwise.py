"""A large plan on torch tensors holds each buffer only while it needs it."""

import weakref

import pytest

import oprt
from oprt import ops
from oprt.graph.registry import announce_change
from oprt.planner import lifetimes
from oprt.runtime import dispatch, stepwise
from oprt.runtime.program import OpProgram

torch = pytest.importorskip("torch")

from oprt.arrays.torch import TorchLibrary  # noqa: E402
from tests.torch_backend.support import compiled  # noqa: E402

ROWS, WIDTH = 256, 64
FULL = ROWS * WIDTH * 4


class Meter:
    """The bytes of the tensors that it watches, now and at most."""

    def __init__(self):
        self.now = self.peak = 0

    def watch(self, tensor):
        self._add(tensor.nbytes)
        weakref.finalize(tensor.untyped_storage(), self._add, -tensor.nbytes)
        return tensor

    def _add(self, size):
        self.now += size
        self.peak = max(self.peak, self.now)


@pytest.fixture
def meter(monkeypatch):
    """Of all that oprt allocates, with arrays of `FULL` bytes counting as large."""
    meter, allocator = Meter(), TorchLibrary.allocator

    def watched(*arguments):
        allocate = allocator(*arguments)
        return lambda: (array := meter.watch(allocate()[0]), array.data_ptr())

    monkeypatch.setattr(TorchLibrary, "allocator", watched)
    monkeypatch.setattr(stepwise, "SMALLEST_PLAN", 0)
    monkeypatch.setattr(lifetimes, "LARGE", FULL)
    monkeypatch.setenv("OPRT_REPLAY", "0")
    yield meter
    announce_change()


def draw(device, *shapes):
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(shape, generator=generator) / 8).to(device) for shape in shapes]


def run_donating(function, operands):
    op = oprt.define_op("Donee")(function)
    return dispatch.run(OpProgram(op, (), {}, None), operands)


def test_a_result_is_allocated_after_the_intermediates_are_freed(meter):
    x, w, wide = draw("cpu", (ROWS, WIDTH), (WIDTH, WIDTH), (WIDTH, 8 * WIDTH))

    def function(x, w, wide):
        return x @ wide @ wide.T @ w @ wide

    torch.testing.assert_close(oprt.jit(function)(x, w, wide), function(x, w, wide))
    assert meter.peak == 9 * FULL


def test_a_pointwise_step_writes_over_a_dead_intermediate(meter):
    x, v, w = draw("cpu", (ROWS, WIDTH), (WIDTH, WIDTH), (WIDTH, WIDTH))

    def function(x, v, w):
        y = x @ v
        return ((y - y.mean(0) @ w) @ w[:, :1]).T

    torch.testing.assert_close(oprt.jit(function)(x, v, w), function(x, v, w))
    assert meter.peak < 1.1 * FULL


def test_donated_operands_make_room_for_the_results(meter, device):
    def products(a, b, c, d, w):
        return a @ w, b @ w, c @ w, d @ w

    operands = stepwise.Donated(
        map(meter.watch, draw(device, *[(ROWS, WIDTH)] * 4, (WIDTH, WIDTH)))
    )
    expected = products(*operands)
    torch.testing.assert_close(tuple(run_donating(products, operands)), expected)
    assert operands == [None] * 5
    assert device == "cuda" or meter.peak < 5.5 * FULL  # A library may want a workspace.


@pytest.mark.parametrize("overwritable", [(), (0,)])
def test_only_an_overwritable_operand_is_written_over(meter, device, overwritable):
    x, w = draw(device, (ROWS, WIDTH), (WIDTH, 2))
    before = x.clone()
    (y,) = run_donating(lambda x, w: ops.tanh(x) @ w, stepwise.Donated([x, w], overwritable))
    torch.testing.assert_close(y, before.tanh() @ w)
    torch.testing.assert_close(x, before.tanh() if overwritable else before)
    assert device == "cuda" or (meter.peak < FULL) == bool(overwritable)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_views_constants_floats_and_targets_keep_their_bits(meter, monkeypatch, device, dtype):
    x, w, offset = (v.to(dtype) for v in draw(device, (2 * ROWS, WIDTH), (WIDTH, WIDTH), WIDTH))

    def function(scale, x, w, total):
        y = ops.softmax(x @ w + offset)
        total += y[1]
        z = ops.tanh(y - y.mean(0) @ w) * scale
        return z[1:].T @ y[:-1], z[:0], (z @ w).T

    def results():
        total = torch.ones_like(offset)
        return oprt.jit(function, mutates="total")(0.5, x, w, total), total

    found = results()
    monkeypatch.setattr(stepwise, "SMALLEST_PLAN", 2**60)
    torch.testing.assert_close(found, results(), rtol=0, atol=0)


@pytest.mark.parametrize("route", [oprt.jit, compiled])
def test_a_backward_pass_frees_its_residuals_unless_the_graph_is_kept(meter, route):
    def layers(x, *weights):
        for w in weights:
            x = (x @ w) ** 2 * 8 + x
        return x.sum()

    inputs = [(x / 4).requires_grad_() for x in draw("cpu", *[(2 * WIDTH, 2 * WIDTH)] * 9)]
    expected, loss = torch.autograd.grad(layers(*inputs), inputs), route(layers)(*inputs)
    residuals = meter.now
    torch.testing.assert_close(torch.autograd.grad(loss, inputs, retain_graph=True), expected)
    assert meter.peak >= residuals + 9 * FULL
    meter.peak = 0
    torch.testing.assert_close(torch.autograd.grad(loss, inputs), expected)
    assert meter.peak <= residuals + 3 * FULL
