"""Layers as stock transformer code writes them: what an H100 would launch, and the values."""

import math

import numpy as np
import pytest

import oprt
from oprt import ops
from oprt.api.trees import traced_results
from oprt.graph.closure import Closure
from oprt.graph.tracer import wrap_all
from oprt.layout import Layout, dense_strides
from oprt.planner.plan import Plan
from oprt.planner.steps import Target
from oprt.runtime.program import record_on
from oprt.transforms.residuals import Split
from tests.support import HOPPER, assert_close_by_norm, plan_on_gpu, random, spec, wide

TOKENS, WIDTH = (8, 1024), 512


def halves(*shapes):
    return [spec(*shape, dtype="bfloat16") for shape in shapes]


def both_passes(function, *specs):
    """As torch's autograd would run them, for the gradients of the first result."""
    graph, _ = record_on(specs, lambda *xs: traced_results(function(*wrap_all(xs)))[0], Closure())
    wanted = [value.dtype.is_floating for value in graph.inputs]
    split = Split(graph, wanted, lambda node: node.op.name == "SDPA")
    layouts, target = [each.layout for each in specs], Target(HOPPER, deterministic=False)
    forward = Plan(split.forward, layouts, None, target)
    layouts += [Layout(strides) for _, strides in forward.outputs]
    backward, _ = split.backward([at == 0 for at in range(len(graph.outputs))])
    dy = Layout(dense_strides(graph.outputs[0].shape))
    return forward, Plan(backward, [*(layouts[at] for at in split.saved), dy], None, target)


def passes_over(plan, size):
    """The steps that move so large an array, and are neither matmuls nor attention."""
    return [
        step
        for step in plan.steps
        if not any(node.op.is_matmul for node in step.nodes) and step.bytes >= 2 * size
    ]


def conv1d(x, w):
    return (x.reshape(-1, x.shape[-1]) @ w).reshape(*x.shape[:-1], -1)


def tanh_gelu(h, xp):
    return 0.5 * h * (1 + xp.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h**3)))


def quick_gelu(h, xp):
    return h / (1 + xp.exp(-1.702 * h))


ACTIVATIONS = pytest.mark.parametrize("activation", [tanh_gelu, quick_gelu])


@ACTIVATIONS
@pytest.mark.parametrize("layer", [conv1d, ops.matmul])
@pytest.mark.parametrize("tokens", [TOKENS, (1, 8192)])
def test_an_inline_activation_has_no_pass_of_its_own(activation, layer, tokens):
    specs = halves((*tokens, WIDTH), (WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH))
    plans = both_passes(lambda x, v, w: layer(activation(layer(x, v), ops), w), *specs)
    assert [len(plan.steps) for plan in plans] == [2, 4]
    assert [len(plan.steps[0].outputs) for plan in plans] == [2, 2]
    assert len(plans[1].steps[0].inputs) == 3


def test_a_gated_layer_has_no_pass_of_its_own():
    specs = halves((*TOKENS, WIDTH), *[(WIDTH, 4 * WIDTH)] * 2, (4 * WIDTH, WIDTH))
    plans = both_passes(lambda x, g, u, w: (ops.swish(x @ g) * (x @ u)) @ w, *specs)
    assert [len(plan.steps) for plan in plans] == [2, 6]
    assert not any(passes_over(plan, 1) for plan in plans)


@ACTIVATIONS
def test_the_gradients_of_an_inline_activation(device, activation):
    dy = random(2, 192, 128, dtype="bfloat16")
    h, w = random(2, 192, 256, dtype="bfloat16"), random(256, 128, dtype="bfloat16")

    def gradients(h, w, dy):
        return oprt.vjp(lambda h, w: conv1d(activation(h, ops), w), h, w)[1](dy)

    assert len(plan_on_gpu(gradients, *halves(h.shape, w.shape, dy.shape)).steps) == 2
    dh, dw = oprt.jit(gradients)(h, w, dy)
    h, w, dy = map(wide, (h, w, dy))
    slope = (activation(h + 1e-6, np) - activation(h - 1e-6, np)) / 2e-6
    assert_close_by_norm(dh, dy @ w.T * slope, "bfloat16")
    assert_close_by_norm(dw, np.einsum("bti,bto->io", activation(h, np), dy), "bfloat16")


def test_each_matmul_of_a_sum_adds_to_the_last():
    specs = halves(*[(*TOKENS, WIDTH)] * 4, (WIDTH, WIDTH))
    plan = plan_on_gpu(lambda skip, a, b, c, w: skip + a @ w + b @ w + c @ w, *specs)
    assert [(step.backend, len(step.nodes)) for step in plan.steps] == [("cublaslt", 2)] * 3


def test_a_norm_reads_a_reshaped_matmul_with_no_cast_between():
    specs = halves((*TOKENS, WIDTH), (WIDTH, WIDTH))
    plans = both_passes(lambda x, w: ops.layer_norm(conv1d(x, w) + x), *specs)
    assert [len(passes_over(plan, specs[0].shape[-1])) for plan in plans] == [1, 1]


def test_cross_entropy_reads_narrow_logits_once_each_way():
    def head(x, w, labels):
        logits = ops.linear(x, w)
        rows = logits.astype("float32").reshape(-1, len(w))
        return ops.softmax_cross_entropy(rows, labels.reshape(-1)).mean()

    size = math.prod(TOKENS) * 32_000
    plans = both_passes(
        head, *halves((*TOKENS, WIDTH), (32_000, WIDTH)), spec(*TOKENS, dtype="int64")
    )
    assert [[step.bytes // size for step in passes_over(plan, size)] for plan in plans] == [
        [2],
        [4],
    ]
