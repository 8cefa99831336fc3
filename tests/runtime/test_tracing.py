"""What traced code holds, and the work that alike calls share."""

import numpy as np
import pytest

import oprt
from oprt import ops
from oprt.backends import Scalar
from tests.support import plan_on_gpu, random, spec


def square(x):
    return x * x


def through_a_net(x):
    return oprt.Net().add("Abs", "x", "y").run({"x": x})["y"]


@pytest.mark.parametrize(
    "source",
    [
        abs,
        oprt.jit(lambda x: x),
        oprt.vmap(abs),
        oprt.checkpoint(abs),
        oprt.grad(lambda x: square(x).sum() / 2),
        lambda x: oprt.vjp(abs, x)[0],
        lambda x: oprt.vjp(abs, x)[1](x)[0],
        lambda x: oprt.grad(lambda x: (x.sum(), x), has_aux=True)(x)[1],
        through_a_net,
    ],
)
def test_equality_compares_elements_whatever_made_the_array(source):
    assert oprt.jit(lambda x: source(x) == 2)(np.float32([1, 2])).tolist() == [False, True]


@pytest.mark.parametrize(
    "transform", [oprt.jit, oprt.vmap, oprt.checkpoint, lambda f: lambda x: oprt.vjp(f, x)[0]]
)
def test_equality_compares_elements_inside_each_transform(transform):
    assert transform(lambda x: x * (x != 1))(np.float32([1, 2])).tolist() == [0, 2]


def test_formulas_and_rules_are_given_public_types():
    seen = []

    @oprt.define_op("Gate")
    def gate(x, *, at=1.0):
        seen.append((isinstance(x, oprt.Value), isinstance(at, Scalar)))
        return ops.where(at == 1, x, 0)

    gate.define_gradient(lambda x, dy, *, at: ops.where(x == at, 5 * dy, dy))
    assert oprt.grad(lambda x: gate(x).sum())(np.float32([1, 2])).tolist() == [5, 1]
    assert set(seen) == {(True, True)}


def test_a_graphs_values_equal_only_themselves_even_while_another_is_traced():
    x, y = plan_on_gpu(ops.add, spec(3), spec(3)).steps[0].region.graph.inputs
    answers = []
    oprt.jit(lambda z: answers.extend([x == y, x != y, x in [y, x]]) or z)(random(3))
    assert answers == [False, True, True]


def test_a_built_in_formula_is_traced_once_for_alike_layers(monkeypatch):
    traced, formula = [], ops.softmax.function
    monkeypatch.setattr(
        ops.softmax, "function", lambda x, axis: traced.append(axis) or formula(x, axis=axis)
    )
    plan_on_gpu(lambda x: ops.softmax(ops.softmax(ops.softmax(x), 0)), spec(4, 4))
    assert traced == [-1, 0]


def test_a_users_formula_and_rule_are_traced_at_each_use(device):
    factor, slopes = 2, iter([5, 7])
    scale = oprt.define_op("Scale")(lambda x: x * factor)
    scale.define_gradient(lambda x, dy: dy * next(slopes))

    def twice(x):
        nonlocal factor
        y, factor = ops.fused_linear_activation(x, x, None, activation="Scale"), 3
        return ops.fused_linear_activation(y, x, None, activation="Scale").sum()

    loss, gradient = oprt.value_and_grad(twice)(np.ones((1, 1), np.float32))
    assert (loss, gradient.item()) == (2 * 3, 5 * (2 + 2 * 7))
