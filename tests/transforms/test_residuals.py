"""What a forward pass hands to its backward pass, and results that are only handed on."""

import numpy as np
import pytest

import oprt
from oprt import nn, ops
from tests.support import assert_close_by_norm, plan_on_gpu, random, spec, wide

LAYERS = 3
X, WEIGHTS = random(8, 16), [random(16, 16, seed=seed) / 4 for seed in range(LAYERS)]


def block(x, w):
    return ops.tanh(ops.tanh(x @ w) @ w)


def model(block):
    def loss(weights, x):
        for w in weights:
            x = block(x, w)
        return x.sum()

    return loss


def gradients_by_hand():
    weights = [wide(w) for w in WEIGHTS for _ in range(2)]
    activations = [wide(X)]
    for w in weights:
        activations.append(np.tanh(activations[-1] @ w))
    dy, gradients = np.ones_like(activations[-1]), []
    for w, x, y in list(zip(weights, activations, activations[1:], strict=False))[::-1]:
        dy = dy * (1 - y * y)
        gradients.insert(0, x.T @ dy)
        dy = dy @ w.T
    return [gradients[at] + gradients[at + 1] for at in range(0, len(weights), 2)]


def calls_of(profile, name):
    return sum(step.calls for step in profile.steps if name in step.ops)


def test_a_pullback_repeats_no_matmul(device):
    with oprt.profile() as forward:
        _, pullback = oprt.vjp(lambda weights: model(block)(weights, X), WEIGHTS)
    with oprt.profile() as backward:
        (gradients,) = pullback(1.0)
    assert (calls_of(forward, "MatMul"), calls_of(backward, "MatMul")) == (2 * LAYERS, 0)
    for gradient, expected in zip(gradients, gradients_by_hand(), strict=True):
        assert_close_by_norm(gradient, expected, "float32", 16)


def test_a_pullback_is_traced_only_where_it_was_made():
    def row_of_jacobian(dy):
        return oprt.vjp(lambda x: x * x, np.float32([1, 2]))[1](dy)[0]

    assert oprt.vmap(row_of_jacobian)(np.eye(2, dtype="f")).tolist() == [[2, 0], [0, 4]]
    with pytest.raises(TypeError, match="Call vjp inside the traced function"):
        oprt.vmap(oprt.vjp(abs, X[0])[1])(X)


@pytest.mark.parametrize(
    "route",
    [
        oprt.grad,
        lambda loss: oprt.jit(oprt.grad(loss)),
        lambda loss: oprt.grad(oprt.checkpoint(loss)),
        lambda loss: lambda *args: oprt.vjp(loss, *args)[1](1.0)[0],
        lambda loss: (
            lambda w, x: oprt.tree_map(
                lambda each: each.sum(0), oprt.vmap(oprt.grad(loss), (None, 0))(w, x[:, None])
            )
        ),
    ],
)
def test_a_checkpoint_changes_no_gradient(route, device):
    gradients = route(model(oprt.checkpoint(block)))(WEIGHTS, X)
    for gradient, expected in zip(gradients, gradients_by_hand(), strict=True):
        assert_close_by_norm(gradient, expected, "float32", 16)


def test_a_checkpoint_trades_matmuls_for_memory():
    def deep(x, w):
        return block(block(block(x, w), w), w)

    def planned(block):
        gradient = oprt.grad(lambda w, x: model(block)([w] * 6, x))
        plan = plan_on_gpu(gradient, spec(64, 64), spec(4096, 64))
        nodes = [node for step in plan.steps for node in step.nodes]
        return sum(node.builtin == "MatMul" for node in nodes), plan.arena_bytes

    (kept, memory), (repeated, less) = planned(deep), planned(oprt.checkpoint(deep))
    assert repeated > kept
    assert less < memory / 2


def test_a_checkpoint_differentiates_what_it_closes_over_and_its_floats(device):
    def loss(w, scale):
        cube = oprt.checkpoint(lambda x, scale, *, power: {"y": (x * w * scale) ** power})
        return cube(np.float32([1, 2]), scale, power=3)["y"].sum()

    dw, dscale = oprt.grad(loss, (0, 1))(np.float32(2) * np.ones(1, np.float32), 0.5)
    assert (dw.item(), dscale.item()) == (13.5, 54)
    second = oprt.grad(oprt.grad(oprt.checkpoint(lambda x: x**4)))
    assert second(2.0) == 48


@pytest.mark.parametrize(
    "wrapped",
    [
        oprt.checkpoint,
        lambda function: oprt.define_op("Pair")(function),
        lambda function: oprt.vmap(oprt.checkpoint(function)),
    ],
)
def test_an_unused_result_adds_nothing_to_a_gradient(wrapped, device):
    pair = wrapped(lambda x: (x * 2, ops.sqrt(x)))
    assert oprt.grad(lambda x: pair(x)[0].sum())(np.zeros(2, "f")).tolist() == [2, 2]


def test_a_checkpoint_differentiates_only_what_is_asked_for():
    opaque = oprt.declare_op("Opaque", reference=np.square)(lambda x: x)
    loss = oprt.checkpoint(lambda w, x: (opaque(x) * w).sum())
    assert oprt.grad(loss)(np.ones(2, "f"), np.float32([2, 3])).tolist() == [4, 9]


def test_a_checkpoint_hands_numbers_on_as_they_are(device):
    def halved(x):
        y, factor = oprt.checkpoint(lambda x: (x + 1, 0.5))(x)
        return y * factor if factor > 0 else y

    for function in (halved, oprt.jit(halved)):
        assert function(np.float32([3])).tolist() == [2]


def test_an_unused_float_does_not_confuse_a_later_call(device):
    gradient, x = oprt.grad(lambda x, **_: (x * x).sum()), oprt.asarray(np.float32([1, 2]))
    for keywords in ({"rate": 0.1}, {"rate": 0.1}, {}):
        assert gradient(x, **keywords).numpy().tolist() == [2, 4]


def with_statistics(w, x):
    y = w * x
    return (y * y).sum(), {"y": y, "count": (y > 2).sum(), "name": "layer"}


@pytest.mark.parametrize("wrapped", [lambda function: function, oprt.jit])
def test_has_aux_hands_on_a_second_result(wrapped, device):
    w, x = np.float32([1, 2]), np.float32([1, 3])

    def by_vjp(w, x):
        loss, pullback, aux = oprt.vjp(lambda w: with_statistics(w, x), w, has_aux=True)
        return (loss, aux), pullback(1.0)[0]

    for function in (oprt.value_and_grad(with_statistics, has_aux=True), by_vjp):
        (loss, aux), gradient = wrapped(function)(w, x)
        assert (loss, gradient.tolist()) == (37, [2, 36])
        assert (aux["y"].tolist(), aux["count"], aux["name"]) == ([1, 6], 1, "layer")
    gradient, aux = wrapped(oprt.grad(with_statistics, has_aux=True))(w, x)
    assert (gradient.tolist(), aux["y"].tolist()) == ([2, 36], [1, 6])


def test_an_outer_gradient_flows_through_an_inner_ones_aux(device):
    inner = oprt.grad(lambda x: (x * x, x**3), has_aux=True)
    assert oprt.grad(lambda x: inner(x)[1])(2.0) == 12


def test_has_aux_needs_a_pair_and_a_pair_needs_has_aux():
    with pytest.raises(TypeError, match="has_aux needs <lambda> to return a pair"):
        oprt.grad(lambda x: x.sum(), has_aux=True)(X)
    with pytest.raises(TypeError, match="use has_aux=True"):
        oprt.grad(with_statistics)(X, X)


def test_tree_map_keeps_the_structure():
    tree = {"b": (1.0, None, [np.float32([2])]), "a": nn.LayerNorm(2)}
    summed = oprt.tree_map(lambda x, y: x + y, tree, tree)
    assert (list(summed), summed["b"][:2], summed["b"][2][0]) == (["b", "a"], (2.0, None), 4)
    assert (np.asarray(summed["a"].weight).tolist(), summed["a"].epsilon) == ([2, 2], 1e-5)
    with pytest.raises(TypeError, match=r"tree_map: .* needs the structure"):
        oprt.tree_map(max, tree, {"b": 1.0})
