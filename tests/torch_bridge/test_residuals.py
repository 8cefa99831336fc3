"""The backward pass is handed the results of matmuls and attention, and does not run them again."""

from functools import partial

import pytest

import oprt
from oprt import ops
from tests.torch_bridge.test_autograd import leaves

torch = pytest.importorskip("torch")
F = torch.nn.functional

from tools.benchmarks.checking import both_ways, ops_run_by  # noqa: E402


@pytest.fixture(params=["eager", "compiled"])
def route(request):
    torch.compiler.reset()
    is_eager = request.param == "eager"
    return partial(torch.compile, fullgraph=True, backend="aot_eager", disable=is_eager)


def layers(library, x, *parameters):
    for weight, bias in zip(parameters[::2], parameters[1::2], strict=True):
        x = library.gelu(library.linear(x, weight, bias))
    return x


def test_twelve_layers_run_36_matmuls(device, route):
    dy, *inputs = leaves(device, (3, 4), (3, 4), *[(4, 4), (4,)] * 12)
    jitted = oprt.jit(partial(layers, ops))
    step = partial(both_ways, route(lambda *xs: jitted(*xs)), dy, *inputs)
    assert ops_run_by(step)["MatMul"] == 36
    torch.testing.assert_close(step(), both_ways(partial(layers, F), dy, *inputs))


def test_attentions_forward_pass_runs_once(device, route):
    inputs = leaves(device, *[(1, 2, 16, 64)] * 4, dtype=torch.bfloat16)
    counts = ops_run_by(partial(both_ways, route(lambda *xs: ops.attention(*xs)), *inputs))
    # As a formula, it is two matmuls. Going back there are four, after the scores are found again.
    assert (counts["SDPA"], counts["MatMul"]) == ((1, 0) if device == "cuda" else (0, 7))


def test_a_trace_that_changes_with_a_dynamic_size_keeps_its_gradient():
    def function(library, x, w):
        return layers(library, x, *[w, None] * (2 if len(x) == 7 else 1))

    torch.compiler.reset()
    jitted = oprt.jit(partial(function, ops))
    compiled = torch.compile(lambda x, w: jitted(x, w), backend="aot_eager", dynamic=True)
    for rows in (5, 7):
        inputs = leaves("cpu", (rows, 4), (rows, 4), (4, 4))
        expected = both_ways(partial(function, F), *inputs)
        torch.testing.assert_close(both_ways(compiled, *inputs), expected)


def test_a_result_may_be_overwritten_and_the_graph_kept(device):
    x, w = leaves(device, (3, 4), (4, 4))

    def gradients(function):
        product, squashed = function(x, w)
        loss = (product.mul_(3) + squashed).sum()
        return [torch.autograd.grad(loss, [x, w], retain_graph=True) for _ in range(2)]

    jitted = oprt.jit(lambda x, w: (y := x @ w, ops.tanh(y)))
    for _ in range(2):
        torch.testing.assert_close(
            gradients(jitted), gradients(lambda x, w: (x @ w, (x @ w).tanh()))
        )


def test_saved_tensor_hooks_may_change_a_residuals_layout(device):
    dy, *inputs = leaves(device, (3, 4), (3, 4), (4, 4), (4,))
    jitted, expected = oprt.jit(partial(layers, ops)), both_ways(partial(layers, F), dy, *inputs)
    for pack in [torch.detach, lambda x: x.detach().t().contiguous().t()] * 2:
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved):
            torch.testing.assert_close(both_ways(jitted, dy, *inputs), expected)


@pytest.mark.parametrize(
    "wrapped", [lambda f: oprt.checkpoint(oprt.jit(f)), lambda f: oprt.jit(oprt.checkpoint(f))]
)
def test_a_checkpoint_saves_no_residual(wrapped, route):
    dy, *inputs = leaves("cpu", (3, 4), (3, 4), *[(4, 4), (4,)] * 2)
    function = wrapped(partial(layers, ops))
    step = partial(both_ways, route(lambda *xs: function(*xs)), dy, *inputs)
    assert ops_run_by(step)["MatMul"] == 8
    torch.testing.assert_close(step(), both_ways(partial(layers, F), dy, *inputs))


def test_a_checkpoint_takes_a_module_and_follows_autocast():
    layer, (x,) = oprt.torch.FusedLinear(4, 4, activation="Mish"), leaves("cpu", (3, 4))
    with torch.autocast("cpu", torch.bfloat16):
        y, expected = oprt.checkpoint(layer)(x.float()), layer(x.float())
    assert y.dtype == torch.bfloat16
    gradients = [torch.autograd.grad(each.sum(), layer.weight) for each in (y, expected)]
    torch.testing.assert_close(*gradients)


def test_what_only_an_unused_result_reads_gets_no_gradient():
    x, w = leaves("cpu", (3,), (3,))
    oprt.jit(oprt.checkpoint(lambda x, w: (x * 2, w.sum())))(x, w)[0].sum().backward()
    assert (x.grad.tolist(), w.grad) == ([2] * 3, None)


def test_a_declared_op_joins_a_compiled_graph(route):
    double = oprt.declare_op("Double", reference=lambda x: 2 * x)(lambda x: x)
    double.define_gradient(lambda x, dy: 2 * dy)
    (x,) = leaves("cpu", (3,))
    route(lambda x: double(x) + 1)(x).sum().backward()
    assert x.grad.tolist() == [2] * 3


def test_a_declared_op_runs_once_and_its_rule_only_going_back():
    calls = []
    double = oprt.declare_op("Double", reference=lambda x: calls.append(x) or 2 * x)(lambda x: x)
    double.define_gradient(lambda x, dy: 2 * dy)
    function, (x,) = oprt.jit(lambda x: ops.sin(double(x))), leaves("cpu", (3,))
    function(x).sum().backward()
    assert len(calls) == 1
    torch.testing.assert_close(x.grad, 2 * (2 * x).cos())

    @double.define_gradient
    def _(x, dy):
        raise NotImplementedError("inference only")

    y = function(x)
    with pytest.raises(NotImplementedError, match="inference only"):
        y.sum().backward()
