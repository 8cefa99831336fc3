"""A plugin's ordinary mistakes get an error that names them."""

import numpy as np
import pytest

import oprt
from oprt import ops, register_kernel
from oprt.backends import Backend, Kernel

X = np.ones((2, 3), "float32")


class Copy(Kernel):
    """Of the region's first input, whatever the region asks for."""

    def __init__(self, region, scalars=()):
        self.region, self.scalars = region, scalars

    def launch(self, inputs, outputs, scalars, workspace, stream):
        arrays, graph = self.region.arrays(inputs, outputs, stream), self.region.graph
        arrays[graph.outputs[0]][...] = arrays[graph.inputs[0]]


def register(prepare):
    class Mine(Backend):
        name, device_type = "mine", "cpu"

        def takes_epilogue(self, node):
            return True

        def prepare(self, region, device):
            return prepare(region)

    oprt.register_backend(Mine())


@pytest.mark.parametrize(
    ("prepare", "message"),
    [
        (lambda region: None, "must return a Kernel from prepare.*got None"),
        (lambda region: Copy(region, [1.0]), "has 1.0 in a kernel's scalars"),
        (lambda region: Copy(region, region.graph.inputs), r"has float32\[2, 3\] in"),
    ],
)
def test_what_prepare_returns_is_checked(prepare, message):
    register(prepare)
    with pytest.raises(TypeError, match=f"'mine' {message}"):
        ops.relu(X, backend="mine", device="cpu")


def test_an_ignored_epilogue_is_caught_through_a_formula():
    register(Copy)
    same = oprt.declare_op("Same", reference=lambda x: x)(lambda x: x)
    fused = oprt.define_op("SameRelu")(lambda x: ops.relu(same(x)))
    assert oprt.testing.check(same, backend="mine", only="plain")
    assert oprt.testing.check(fused, backend="mine", only="plain").failures


@pytest.mark.parametrize(
    ("accepts", "error", "message"),
    [
        (lambda x, *_: x.max() < 3, TypeError, r"contents of float32\[2, 3\] at .*test_mistakes"),
        (lambda *_: "too narrow", oprt.Unsupported, "too narrow. Without backend=, the other"),
    ],
)
def test_a_named_composite_that_is_not_accepted(accepts, error, message):
    add = register_kernel("LayerNormalization", backend="mine", device="cpu", accepts=accepts)
    add(lambda *arrays, **attributes: None)
    with pytest.raises(error, match=message):
        ops.layer_norm(X, backend="mine", device="cpu")


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_a_composite_in_another_dtype_is_refused_for_that(dtype):
    register_kernel("Softmax", backend="mine", device="cpu", dtypes="float32")(lambda x, y, axis: 0)
    with pytest.raises(oprt.Unsupported, match="'mine': it takes inputs that are all float32"):
        ops.softmax(X.astype(dtype), backend="mine", device="cpu")


def test_a_kernel_with_too_few_outputs():
    pair = oprt.declare_op("Pair")(lambda x: (x, x))
    register_kernel(pair, backend="mine", device="cpu")(lambda x, y: None)
    with pytest.raises(TypeError, match=r"a kernel for Pair takes \(x, out0, out1\)"):
        pair(X, device="cpu")
