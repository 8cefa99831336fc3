"""Attention that is written out."""

import math

import numpy as np
import pytest

import oprt
from oprt import ops
from oprt.graph import tracing
from oprt.graph.ir import Value
from oprt.transforms.recognition import recognised
from tests.patterns.support import (
    as_torch,
    assert_agrees,
    assert_near,
    attention_nodes,
    backward_of,
    form_of,
    lower_triangle,
    specs_of,
)
from tests.support import plan_on_gpu, random, spec

B, H, L, D = 2, 3, 24, 16
Q, K, V = (random(B, H, L, D, dtype="bfloat16", seed=seed) for seed in range(3))
PADDING = (np.arange(L) >= np.array([[0], [5]]))[:, None, None]  # Causal queries may have no key.
ARRAYS, LOWEST = (Q, K, V, PADDING), -3.3895313892515355e38


def scores(q, k):
    return q @ k.swapaxes(-1, -2) / 4


def past():
    return lower_triangle(L, L)


def bias(visible, fill=LOWEST):
    return ops.where(visible, 0.0, fill).astype("bfloat16")


def guarded(weights):
    return ops.where(ops.isnan(weights), 0, weights)


def in_numpy(q, k, v, _):
    s = np.einsum("bhqd,bhkd->bhqk", q, k) / np.sqrt(D)
    grown = np.exp(s - s.max(-1)[..., None])
    return np.einsum("bhqk,bhkd->bhqd", grown / grown.sum(-1, keepdims=True), v)


def in_float32(q, k, v, p):
    s = scores(q.astype("float32"), k.astype("float32")) + bias(p)
    return ops.softmax(s).astype(v.dtype) @ v


def in_three_axes(q, k, v, p):
    q, k, v = (x.reshape(B * H, L, D) for x in (q, k, v))
    s = (scores(q, k).reshape(B, H, L, L) + bias(p)).reshape(B * H, L, L)
    return (ops.softmax(s) @ v).reshape(B, H, L, D)


def with_a_mask_of_more_axes(q, k, v, p):
    q, k, v = (x.reshape(B * H, L, D) for x in (q, k, v))
    s = (scores(q, k).reshape(B, H, L, L) + bias(p[1:])).reshape(B * H, L, L)
    return (ops.softmax(s) @ v).reshape(B, H, L, D)


def as_onnx_has_it(q, k, v, p):
    k = k.reshape(B * H, L, D).transpose(0, 2, 1).reshape(B, H, D, L)
    return guarded(ops.softmax((q * 0.5) @ (0.5 * k) + bias(past() & p, -math.inf))) @ v


def written(mask):
    return lambda q, k, v, p: ops.softmax(mask(scores(q, k), p)) @ v


def reference(causal, padded, fill=-math.inf, is_guarded=False):
    def attend(q, k, v, p):
        visible = (p | (not padded)) & (p.new_ones(L, L).tril() | (not causal))
        s = (q @ k.mT / 4).masked_fill(~visible, -1e300 if is_guarded else fill)
        return (s.softmax(-1) * (visible.any(-1, keepdim=True) | (not is_guarded))) @ v

    return attend


KEYS = (B, 1, 1, L)
# The function, the reference's arguments, and the form that cuDNN is given.
SPELLINGS = {
    "timm": (lambda q, k, v, p: ops.softmax((q * 0.25) @ k.mT) @ v, (False, False), (False, None)),
    "numpy": (in_numpy, (False, False), (False, None)),
    "nanoGPT": (written(lambda s, p: ops.where(~past(), -math.inf, s)), (1, 0), (True, None)),
    "transformers": (written(lambda s, p: bias(past()) + s), (True, False), (True, None)),
    "float32": (in_float32, (False, True), (False, KEYS)),
    "bmm": (in_three_axes, (False, True), (False, KEYS)),
    "subtracted": (written(lambda s, p: s - ~p * 1e9), (False, True), (False, KEYS)),
    "onnx": (as_onnx_has_it, (True, True, 0, True), (True, KEYS)),
    "filled": (written(lambda s, p: ops.where(past() & p, s, -1e9)), (1, 1, -1e9), (True, KEYS)),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_is_attention(name, device):
    function, (causal, padded, *rest), form = SPELLINGS[name]
    assert form_of(*attention_nodes(function, *specs_of(ARRAYS))) == (*form, H)
    steps = plan_on_gpu(backward_of(function), *specs_of([Q, *ARRAYS])).steps
    names = [node.op.name for step in steps for node in step.nodes]
    assert [names.count(each) for each in ("SDPA", "SDPABackward", "MatMul")] == [1, 1, 0]
    assert_agrees(function, reference(bool(causal), bool(padded), *rest), *ARRAYS)


def test_a_shared_mask_may_have_more_axes_than_q(device):
    assert attention_nodes(with_a_mask_of_more_axes, *specs_of(ARRAYS))
    attend = reference(causal=False, padded=True)
    assert_agrees(with_a_mask_of_more_axes, lambda q, k, v, p: attend(q, k, v, p[1:]), *ARRAYS)


NO_KEYS = PADDING & (np.arange(B) == 0)[:, None, None, None]
CORNERS = {
    "-inf gives NaN": (lambda s, p: ops.where(p, s, -math.inf), NO_KEYS, (False, True)),
    "so does adding it": (lambda s, p: s + bias(past() & p, -math.inf), PADDING, (True, True)),
    "a fill gives the mean": (lambda s, p: ops.where(p, s, -1e9), NO_KEYS, (False, True, -1e9)),
    "so does the lowest": (lambda s, p: s + bias(past() & p), PADDING, (True, True, LOWEST)),
}


@pytest.mark.parametrize("name", CORNERS)
def test_a_query_with_no_key_keeps_its_result(name, device):
    mask, padding, how = CORNERS[name]
    (node,) = attention_nodes(written(mask), *specs_of(ARRAYS))
    assert form_of(node)[:2] == (how[0], KEYS)
    assert_agrees(written(mask), reference(*how), Q, K, V, padding, gradients="fill" in name)


def test_the_lowest_bias_lets_the_gradient_of_a_query_with_no_key_pass(device):
    def exact(q, k, v, p):
        s = q @ k.mT / 4
        return (s + (~(p & p.new_ones(L, L).tril())).double() * LOWEST).softmax(-1) @ v

    assert_agrees(written(lambda s, p: s + bias(past() & p)), exact, *ARRAYS)


def with_weights(q, k, v, p):
    weights = ops.softmax(scores(q, k))
    return weights @ v, weights


def with_another_peak(q, k, v, p):
    grown = np.exp(scores(q, k) - scores(k, q).max(-1, keepdims=True))
    return grown / grown.sum(-1, keepdims=True) @ v


def with_totals_across(q, k, v, p):
    grown = np.exp((s := scores(q, k)) - s.max(-1, keepdims=True))
    return grown / grown.sum(-1)[..., None, :] @ v


NEAR_MISSES = {
    "the weights are returned": with_weights,
    "the scores have a reader": lambda q, k, v, p: ops.softmax(s := scores(q, k)) @ v + s[..., :D],
    "along the queries": lambda q, k, v, p: ops.softmax(scores(q, k), -2) @ v,
    "transposed weights": lambda q, k, v, p: ops.softmax(scores(q, k)).mT @ v,
    "another peak": with_another_peak,
    "totals across": with_totals_across,
    "a scaled mask": written(lambda s, p: (s + bias(p, -2.0)) * 3),
    "a mild fill": written(lambda s, p: ops.where(p, s, -2.0)),
    "taken from the mask": written(lambda s, p: bias(p, -2.0) - s),
    "a reciprocal": written(lambda s, p: 2 / s),
    "no gradient": written(lambda s, p: ops.stop_gradient(s)),
    "masked weights": lambda q, k, v, p: ops.where(p, ops.softmax(scores(q, k)), 0) @ v,
    "odd widths": lambda q, k, v, p: ops.softmax(scores(q, k)) @ v[..., :12],
    "float32": lambda q, k, v, p: ops.softmax(scores(q.astype("float32"), k)) @ v.astype("float32"),
    "a named backend": lambda q, k, v, p: ops.softmax(scores(q, k), backend="nvrtc") @ v,
    "dropout by a key": lambda q, k, v, p: dropped(q, k, v, oprt.random.key(0)),
}


def dropped(q, k, v, key):
    return ops.dropout(ops.softmax(scores(q, k)), key, rate=0.25) @ v


def graph_of(function, arrays):
    inputs = [Value(each.shape, each.dtype) for each in specs_of(arrays)]
    return tracing.trace_formula(lambda *xs: oprt.graph.op.as_outputs(function(*xs)), inputs)


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left_as_it_is(name):
    graph = graph_of(NEAR_MISSES[name], ARRAYS)
    assert recognised(graph) is graph


def test_dropout_joins_where_it_may_be_drawn_anew():
    graph = graph_of(dropped, (Q, K, V, np.asarray(oprt.random.key(0))))
    (node,) = recognised(graph, may_redraw=True).nodes
    assert (node.op.name, node.inputs[:4]) == ("Attention", graph.inputs)
    assert [node.argument(name).evaluate(()) for name in ("dropout", "scale")] == [0.25, 0.25]


def test_a_learned_bias_joins_only_where_it_needs_no_gradient():
    def loss(table, q, k, v):
        return (ops.softmax(scores(q, k) + table) @ v).sum()

    specs = [spec(H, L, L, dtype="bfloat16"), *specs_of([Q, K, V])]
    assert attention_nodes(oprt.grad(loss, 1), *specs, name="SDPABackward")
    assert not attention_nodes(oprt.grad(loss, (0, 1)), *specs, name="SDPABackward")


def test_a_scale_may_change_between_calls(device):
    attend = oprt.jit(lambda q, k, v, scale: ops.softmax(q @ k.mT * scale) @ v)
    q, k, v = map(as_torch, (Q, K, V))
    for scale in (0.25, 0.1, -0.2):
        assert_near(attend(Q, K, V, scale), (q @ k.mT * scale).softmax(-1) @ v)


@pytest.mark.parametrize(
    ("queries", "keys"), [((L, D), (9, D)), ((B, L, D), (9, D)), ((B, H, 2, L, D), (B, H, 1, 9, D))]
)
def test_keys_may_be_broadcast(queries, keys, device):
    arrays = [random(*s, dtype="float16", seed=n) for n, s in enumerate([queries, keys, keys])]

    def attend(q, k, v):
        return ops.softmax(scores(q, k)) @ v

    assert attention_nodes(attend, *specs_of(arrays))
    assert_agrees(attend, lambda q, k, v: (q @ k.mT / 4).softmax(-1) @ v, *arrays)


def test_torchs_autograd_keeps_no_scores(torch):
    shapes, leaves = [], [as_torch(x).bfloat16().requires_grad_() for x in (Q, K, V)]
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: shapes.append(x.shape) or x, lambda x: x
    ):
        y = oprt.jit(lambda q, k, v: ops.softmax(scores(q, k)) @ v)(*leaves)
    assert shapes
    assert (B, H, L, L) not in shapes
    exact = [as_torch(x).requires_grad_() for x in (Q, K, V)]
    expected = torch.autograd.grad(reference(False, False)(*exact, as_torch(PADDING)).sum(), exact)
    for ours, theirs in zip(torch.autograd.grad(y.sum(), leaves), expected, strict=True):
        assert_near(ours.double(), theirs)


def test_a_query_with_no_key_gets_the_mean_of_its_own_group(device):
    q, mask = np.concatenate([Q, K], 1), lambda s, p: s + bias(past() & p)

    def attend(q, k, v, p):
        return written(mask)(q, ops.repeat(k, 2, 1), ops.repeat(v, 2, 1), p)

    def exact(q, k, v, p):
        return reference(True, True, LOWEST)(q, *(x.repeat_interleave(2, 1) for x in (k, v)), p)

    assert form_of(*attention_nodes(attend, *specs_of([q, K, V, PADDING]))) == (True, KEYS, H)
    assert_agrees(attend, exact, q, K, V, PADDING, gradients=False)
