"""Layers as stock transformer code writes them: what an H100 would launch, and the values."""

import functools
import math
from functools import partial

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
from oprt.transforms import merging
from oprt.transforms.residuals import Split
from tests.support import HOPPER, assert_close_by_norm, halves, plan_on_gpu, random, spec, wide

TOKENS, WIDTH = (8, 1024), 512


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
    assert not any(passes_over(plan, 1) for plan in plans)


@ACTIVATIONS
def test_nor_has_it_where_both_passes_are_one_graph(activation):
    def both(x, v, w, dy):
        y, pullback = oprt.vjp(lambda x, v, w: conv1d(activation(conv1d(x, v), ops), w), x, v, w)
        return y, *pullback(dy)

    plan = plan_on_gpu(both, *halves((*TOKENS, 1024), (1024, 4096), (4096, 1024), (*TOKENS, 1024)))
    assert (len(plan.steps), len(plan.steps[0].outputs)) == (6, 2)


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
        return ops.softmax_cross_entropy(rows, labels.reshape(-1))

    size = math.prod(TOKENS) * 32_000
    plans = both_passes(
        head, *halves((*TOKENS, WIDTH), (32_000, WIDTH)), spec(*TOKENS, dtype="int64")
    )
    assert [[step.bytes // size for step in passes_over(plan, size)] for plan in plans] == [
        [2],
        [4],
    ]


def attend(q, k, v, heads, xp):
    """Written out where `xp` is NumPy. Each has its heads side by side."""
    q, k, v = (x.reshape(*x.shape[:2], heads, -1).transpose(0, 2, 1, 3) for x in (q, k, v))
    if xp is ops:
        result = ops.attention(q, k, v)
    else:
        grown = np.exp(q @ k.swapaxes(2, 3) / math.sqrt(q.shape[-1]))
        result = grown / grown.sum(-1, keepdims=True) @ v
    return result.transpose(0, 2, 1, 3).reshape(len(q), q.shape[2], -1)


def split_attention(x, w, xp=ops):
    qkv, width = conv1d(x, w), len(w)
    return attend(*(qkv[..., at * width : (at + 1) * width] for at in range(3)), width // 64, xp)


def test_attention_writes_its_gradients_where_they_are_joined():
    specs = halves((*TOKENS, WIDTH), (WIDTH, 3 * WIDTH), (WIDTH, WIDTH))
    plans = both_passes(lambda x, v, w: split_attention(x, v) @ w, *specs)
    assert [len(plan.steps) for plan in plans] == [3, 5]
    assert not any(passes_over(plan, 1) for plan in plans)


def assert_is_the_slope(gradient, function, x):
    """Along the gradient itself, and along a direction that it knows nothing of."""
    for direction in (wide(gradient), wide(gradient) * (1 + random(*x.shape, seed=7))):
        step = 1e-5 / np.abs(direction).max() * direction
        rise = (function(wide(x) + step) - function(wide(x) - step)) / 2
        np.testing.assert_allclose(np.vdot(wide(gradient), step), rise, 1e-2)


def test_the_gradients_of_attention_over_one_matmul(device):
    x, dy = (random(2, 128, 128, dtype="float16", seed=seed) for seed in range(2))
    w = random(128, 384, dtype="float16") / 12
    dx, dw = oprt.jit(lambda x, w, dy: oprt.vjp(split_attention, x, w)[1](dy))(x, w, dy)
    assert_is_the_slope(dx, lambda x: np.vdot(split_attention(x, wide(w), np), dy), x)
    assert_is_the_slope(dw, lambda w: np.vdot(split_attention(wide(x), w, np), dy), w)


@pytest.mark.parametrize("widths", [(16, 16), (8, 24), (5, 27)])
@pytest.mark.parametrize("axis", [0, 1])
def test_parts_that_are_computed_in_their_windows(device, widths, axis):
    def joined(x, u, v, w, xp):
        parts = [x @ u, xp.tanh(x @ v)[::-1] if axis else xp.tanh(x @ v)]
        whole = np.concatenate([part if axis else part.T for part in parts], axis)
        return whole, whole @ w

    arrays = [random(*shape) for shape in [(32, 8), (8, widths[0]), (8, widths[1]), (32, 32)]]
    results = oprt.jit(lambda *xs: joined(*xs, ops))(*arrays)
    for result, expected in zip(results, joined(*map(wide, arrays), np), strict=True):
        assert_close_by_norm(result, expected, "float32")


def separate_attention(x, *parameters, layer=ops.linear, xp=ops):
    pairs = zip(parameters[:3], parameters[3:], strict=True)
    return attend(*(layer(x, w, b) for w, b in pairs), x.shape[-1] // 64, xp)


def matmuls_in(plan):
    return sum(node.op.name == "MatMul" for step in plan.steps for node in step.nodes)


def added_after(x, w, b):
    return x @ w.T + b


@pytest.mark.parametrize("layer", [ops.linear, added_after])
@pytest.mark.parametrize(
    ("tokens", "width", "expected"),
    [(TOKENS, WIDTH, [2, 4]), ((1, 128), WIDTH, [4, 8]), (TOKENS, 4096, [4, 8])],
)
def test_learned_layers_of_one_input_merge_where_that_pays(layer, tokens, width, expected):
    specs = halves((*tokens, width), *[(width, width)] * 4, *[(width,)] * 3)
    plans = both_passes(lambda x, w, *rest: separate_attention(x, *rest, layer=layer) @ w, *specs)
    assert list(map(matmuls_in, plans)) == expected
    others = [step for plan in plans for step in passes_over(plan, math.prod(specs[0].shape))]
    assert all(step.nodes[0].builtin == "ReduceSum" for step in others)  # For the biases.


@pytest.mark.parametrize("layer", [ops.linear, added_after])
def test_constant_layers_of_one_input_always_merge(device, layer):
    x = random(1, 16, 128, dtype="float16")
    shapes = [(128, 128)] * 3 + [(128,)] * 3
    parameters = [random(*shape, dtype="float16", seed=at) / 12 for at, shape in enumerate(shapes)]
    function = oprt.jit(lambda x: separate_attention(x, *parameters, layer=layer))
    expected = separate_attention(wide(x), *map(wide, parameters), layer=added_after, xp=np)
    assert_close_by_norm(function(x), expected, x.dtype)
    steps = oprt.explain(function, x).steps
    assert sum(not {"Linear", "MatMul"}.isdisjoint(step.ops) for step in steps) == 1


@pytest.mark.parametrize("layer", [ops.linear, added_after])
def test_the_gradients_of_merged_layers(device, layer, monkeypatch):
    monkeypatch.setattr(merging, "MANY_ROWS", 0)
    shapes = [(2, 128, 128)] * 2 + [(128, 128)] * 3 + [(128,)] * 3
    dy, *arrays = [random(*shape, dtype="float16", seed=at) for at, shape in enumerate(shapes)]
    arrays[1:] = [each / 12 for each in arrays[1:]]
    function = functools.partial(separate_attention, layer=layer)
    gradients = oprt.jit(lambda dy, *xs: oprt.vjp(function, *xs)[1](dy))(dy, *arrays)

    def loss(at, changed):
        exact = [changed if own == at else wide(each) for own, each in enumerate(arrays)]
        return np.vdot(separate_attention(*exact, layer=added_after, xp=np), dy)

    for at in (0, 1, 2, 3, 4, 6):  # The keys' bias has no effect.
        assert_is_the_slope(gradients[at], functools.partial(loss, at), arrays[at])


def test_stopped_gradients_cost_nothing():
    def layer(x, w):
        return ops.stop_gradient(ops.stop_gradient(x @ w) + x)

    (step,) = plan_on_gpu(layer, *halves((*TOKENS, WIDTH), (WIDTH, WIDTH))).steps
    assert step.backend == "cublaslt"


@pytest.mark.parametrize(("heads", "launches"), [(1, 1), (32, 2)])
def test_rope_works_its_table_out_once_where_many_heads_share_it(heads, launches):
    def rope(x, angles):
        turned = ops.concat([-x[..., 32:], x[..., :32]], -1)
        return x * ops.cos(angles).astype(x.dtype)[None] + turned * ops.sin(angles).astype(x.dtype)

    plan = plan_on_gpu(rope, *halves((heads, 2048, 64)), spec(2048, 64))
    assert len(plan.steps) == launches
    assert {"Cos", "Sin"} <= {node.op.name for node in plan.steps[0].nodes}


def on_patches(patches, packed, w):
    """As timm's ViT: a convolution's channels become the last axis, and q, k and v are unbound."""
    x = patches.swapaxes(1, 2) * 2
    for _ in range(2):
        parts = (ops.layer_norm(x) @ packed).reshape(*x.shape[:2], 3, -1, 64)
        x = x + ops.attention(*parts.transpose(2, 0, 3, 1, 4)).swapaxes(1, 2).reshape(x.shape) @ w
    return x


def test_transposed_patches_are_copied_once_and_nothing_else_is():
    specs = halves((8, WIDTH, 197), (WIDTH, 3 * WIDTH), (WIDTH, WIDTH))
    copies = [
        [step for step in plan.steps if any(node.builtin == "Identity" for node in step.nodes)]
        for plan in both_passes(on_patches, *specs)
    ]
    assert [len(step.nodes) for step in copies[0]] == [1]
    assert len(copies[1]) <= 1


def test_transposed_patches_give_what_dense_rows_do(device):
    shapes = (4, 256, 257), (256, 768), (256, 256)
    x, *weights = (random(*shape, dtype="float16", seed=at) / 16 for at, shape in enumerate(shapes))

    @oprt.jit
    def function(*arrays):
        y, pullback = oprt.vjp(on_patches, *arrays)
        return y, *pullback(y)

    in_rows = np.ascontiguousarray(wide(x).swapaxes(1, 2)).swapaxes(1, 2)
    expected = function(in_rows, *map(wide, weights))
    for found, right in zip(function(x, *weights), expected, strict=True):
        assert_close_by_norm(found, right, "float16")


def test_a_reshape_of_indices_does_not_split_a_norms_rows():
    """The indices have the shape of its totals, and their count divides the width."""

    def last_states(words, w, vector, ids):
        x = ops.layer_norm(words[ids], vector, vector)
        return ops.layer_norm(x + ops.linear(x, w), vector, vector)[:, -1] @ w

    weights = [spec(*shape, dtype="bfloat16") for shape in [(99, 256), (256, 256), (256,)]]
    steps = plan_on_gpu(last_states, *weights, spec(16, 1, dtype="int32")).steps
    assert {y.shape[-1] for step in steps for y in step.region.graph.outputs} == {256}


def deep_loss(gated, weights, x):
    for up, gate, down in weights:
        h = ops.linear(x, up)
        x = x + ops.linear(ops.swish(ops.linear(x, gate)) * h if gated else ops.gelu(h), down)
    return (x * x).sum()


@pytest.mark.parametrize("gated", [False, True])
def test_a_deep_model_keeps_only_pre_activations(gated):
    def gradients(x, *arrays):
        weights = list(zip(arrays[::3], arrays[1::3], arrays[2::3], strict=True))
        return oprt.grad(partial(deep_loss, gated))(weights, x)

    def plan(layers):
        shapes = [(16384, 256), *[(2048, 256), (2048, 256), (256, 2048)] * layers]
        return plan_on_gpu(gradients, *(spec(*shape, dtype="bfloat16") for shape in shapes))

    shallow, deep = plan(6), plan(7)
    assert (deep.arena_bytes - shallow.arena_bytes) >> 20 == 64 * (1 + gated) + 8
    assert len(deep.steps) - len(shallow.steps) == 6 + 2 * gated


@pytest.mark.parametrize("gated", [False, True])
def test_activations_that_are_worked_out_again_give_torchs_gradients(device, torch, gated):
    torch.manual_seed(0)
    shapes, f = [(2048, 16), (2048, 16), (16, 2048)], torch.nn.functional
    weights = [[torch.randn(shape, device=device) / 32 for shape in shapes] for _ in range(6)]
    x = torch.randn(512, 16, device=device)
    ours = oprt.jit(oprt.grad(partial(deep_loss, gated)))(weights, x)
    exact, y = [[w.double().requires_grad_() for w in layer] for layer in weights], x.double()
    for up, gate, down in exact:
        y = y + (f.silu(y @ gate.T) * (y @ up.T) if gated else f.gelu(y @ up.T)) @ down.T
    (y * y).sum().backward()
    for gradients, layer in zip(ours, exact, strict=True):
        for at in (0, 2):
            assert (gradients[at] - layer[at].grad).norm() < 1e-5 * layer[at].grad.norm()
