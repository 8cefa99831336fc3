import copy

import numpy as np
import pytest

import oprt
from oprt import ops
from tests.support import random

FEEDS = {"x": random(4, 3), "w": random(5, 3), "b": random(5)}


def layer():
    return oprt.Net().add("FC", ["x", "w", "b"], "h").add("PSmish", "h", "y", beta=0.7)


def by_hand(x, w, b):
    return ops.psmish(ops.fc(x, w, b), beta=0.7)


def test_blobs_by_name(device):
    results = layer().run(FEEDS, outputs=["y", "h"])
    assert list(results) == ["y", "h"]
    np.testing.assert_allclose(results["y"], by_hand(**FEEDS), 1e-5)
    np.testing.assert_allclose(results["h"], ops.fc(**FEEDS), 1e-5)
    assert list(layer().run(FEEDS)) == ["y"]


def test_gradient_ops(device):
    net = layer()
    names = net.add_gradient_ops({"y": "dy"})
    assert names == {name: f"{name}_grad" for name in "hxwb"}
    dy = random(4, 5)
    results = net.run(FEEDS | {"dy": dy})
    for name, expected in zip(FEEDS, oprt.vjp(by_hand, *FEEDS.values())[1](dy), strict=True):
        np.testing.assert_allclose(results[names[name]], expected, 1e-5, 1e-6)


def test_a_net_is_a_function_like_any_other(device):
    net = layer()
    through_net = oprt.grad(lambda feeds: net.run(feeds)["y"].sum())(FEEDS)
    np.testing.assert_allclose(
        through_net["w"], oprt.grad(lambda f: by_hand(**f).sum())(FEEDS)["w"], 1e-5
    )
    assert len(oprt.explain(net, FEEDS).steps) == 2
    assert net.add("Split", "y", ["top", "bottom"], sections=2).run(FEEDS)["top"].shape == (2, 5)


def test_it_prints_as_a_program():
    assert str(layer()).splitlines()[1:] == [
        "   0  h = FC(x, w, b)",
        "   1  y = PSmish(h, beta=0.7)",
    ]


@pytest.mark.gpu
def test_each_op_may_name_its_backend():
    net = layer().add("Elu", "y", "y", backend="cudnn").add("Neg", "y", "y").add("Abs", "y", "y")
    assert [step.backend for step in oprt.explain(net, FEEDS).steps] == [
        "cublaslt",
        "nvrtc",
        "cudnn",
        "nvrtc",
    ]
    for _ in range(4):
        np.testing.assert_allclose(net.run(FEEDS)["y"], abs(ops.elu(by_hand(**FEEDS))), 1e-4, 1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: layer().run({"x": FEEDS["x"]}),
            r"op 0 of the net, h = FC\(x, w, b\): there is no blob 'w'",
        ),
        (
            lambda: layer().run(FEEDS | {"w": random(5, 2)}),
            r"h = FC\(x, w, b\): FC: cannot multiply x \(4, 3\) by w \(5, 2\)",
        ),
        (lambda: layer().run(FEEDS, ["Y"]), "no blob 'Y'. Did you mean 'y'"),
        (lambda: layer().add("Elu", "y", ["a", "b"]).run(FEEDS), "1 outputs, but 2 are named"),
        (lambda: layer().add("Elu", ["y", "h"], "z"), "Elu: takes 1 input, got 2"),
        (lambda: layer().add("Elu", FEEDS["x"], "z"), "named by strings"),
        (lambda: layer().add_gradient_ops("loss"), "no op of the net makes the blob 'loss'"),
    ],
)
def test_errors_name_the_op_and_the_blob(call, message):
    with pytest.raises(oprt.OprtError, match=message):
        call()


def test_equal_blobs_have_gradients_of_their_own(device):
    net = oprt.Net().add("Relu", "x", "a").add("Relu", "x", "b").add("Sub", ["a", "b"], "y")
    net.add_gradient_ops("y")
    results = net.run({"x": [1.0]}, ["a_grad", "b_grad", "x_grad"])
    assert [each[0] for each in results.values()] == [1, -1, 0]
    product = oprt.Net().add("Mul", ["a", "b"], "y")
    product.add_gradient_ops("y")
    assert oprt.jit(lambda x: product.run({"a": x, "b": x * 3})["a_grad"])([1.0]) == 3


def test_a_copy_grows_alone():
    net = oprt.Net().add("Neg", "x", "y")
    copy.copy(net).add("Abs", "y", "z")
    assert "Abs" not in repr(net)
