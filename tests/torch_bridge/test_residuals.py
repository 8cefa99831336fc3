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
