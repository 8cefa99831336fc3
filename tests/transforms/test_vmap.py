import numpy as np
import pytest

import oprt
from oprt import ops, vmap
from tests.support import random


def test_axes(device):
    x, y = random(3, 4, 5), random(5, 3)
    result = vmap(lambda a, b, c: (a * b, c), [-1, 0, None], (1, 0))(x.transpose(1, 0, 2), y, y)
    np.testing.assert_array_equal(result[0], (x.transpose(2, 1, 0) * y[:, None]).transpose(1, 0, 2))
    np.testing.assert_array_equal(result[1], [y] * 5)


def test_nested_arguments_and_nested_maps(device):
    x, y = random(3), random(4)
    outer = vmap(vmap(lambda p: p["x"] * p["y"], ({"x": None, "y": 0},)), ({"x": 0, "y": None},))
    np.testing.assert_array_equal(outer({"x": x, "y": y}), np.outer(x, y))
    assert vmap(lambda a, b: b, (0, None), None)(x, y).shape == (4,)


@pytest.mark.parametrize("size", [0, 1])
def test_short_batches(size, device):
    assert vmap(lambda x: ops.softmax(x @ x.T))(random(size, 3, 2)).shape == (size, 3, 3)


def test_indices_are_batched_too(device):
    x, at = random(2, 5, 3), np.array([[4, 0], [1, 1]])
    np.testing.assert_array_equal(vmap(ops.gather)(x, at), [x[0][at[0]], x[1][at[1]]])
    np.testing.assert_array_equal(vmap(ops.gather, (None, 0))(x[0], at), x[0][at])
    np.testing.assert_array_equal(vmap(ops.argmax)(x), x.reshape(2, -1).argmax(1))


def test_a_formula_sees_one_examples_shape(device):
    per_element = oprt.define_op("PerElement")(lambda x: x / x.size)
    assert vmap(per_element)(np.ones((3, 2))).tolist() == [[0.5, 0.5]] * 3


@pytest.mark.parametrize(
    ("in_axes", "out_axes", "message"),
    [
        (0, 0, r"one size, got \[2, 3\]"),
        (None, 0, "one size, got none"),
        ((0, 0, 0), 0, "does not match 2 items"),
        ((2, None), 0, "in_axes: axis 2 is out of range"),
        ((0, None), None, "depends on the mapped axis"),
        ("0", 0, "holds integers and None"),
    ],
)
def test_bad_axes(in_axes, out_axes, message):
    with pytest.raises(oprt.OprtError, match=message):
        vmap(lambda a, b: a, in_axes, out_axes)(random(2, 3), random(3))


def test_a_pointwise_ops_own_gradient_sees_one_example(device):
    @oprt.define_op("UnitGradient")
    def unit_gradient(x):
        return 2 * x

    unit_gradient.define_gradient(lambda x, dy: dy / abs(dy).sum(0))
    dy = oprt.asarray([[1.0, 3.0], [5.0, 5.0]], device=device)
    dx = oprt.grad(lambda x: (oprt.vmap(unit_gradient)(x) * dy).sum())(dy)
    assert dx.numpy().tolist() == [[0.25, 0.75], [0.5, 0.5]]


def test_an_op_with_its_own_gradient_keeps_its_plugins_kernel():
    doubled, shapes = oprt.define_op("Doubled")(lambda x: 2 * x), []
    doubled.define_gradient(lambda x, dy: 3 * dy)

    @oprt.register_kernel("Doubled", backend="doubler", device="cpu")
    def kernel(x, y):
        shapes.append(x.shape)
        y[...] = 2 * x

    x = oprt.asarray(np.ones((2, 3, 4)), device="cpu")
    named = oprt.vmap(oprt.vmap(lambda row: doubled(row, backend="doubler")))
    assert (named(x).numpy() == 2).all()
    with oprt.prefer("doubler"):
        assert (oprt.jit(oprt.vmap(doubled))(x).numpy() == 2).all()
    assert shapes == [x.shape] * 2
    assert (oprt.grad(lambda x: named(x).sum())(x).numpy() == 3).all()
