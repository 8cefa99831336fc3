"""The planner serves an op that it has never heard of, by its traits and its backend's wishes."""

import ast
import re

import numpy as np
import pytest

import oprt
from oprt import ops
from oprt.backends import Backend, Kernel
from oprt.backends.registry import BUILT_IN
from oprt.graph.op import Inferred, Primitive
from oprt.graph.registry import builtins
from tests.support import ROOT, plan_on_gpu, spec

CHANNELS_LAST = (0, 2, 3, 1)
NCHW, NHWC = spec(2, 8, 5, 5), spec(2, 8, 5, 5, strides=(200, 1, 40, 8))
WEIGHT, BIAS = spec(8, 8), spec(8, 1, 1)


class Unlaunched(Kernel):
    def launch(self, *arguments):
        raise AssertionError("these tests only plan")


class ConvBackend(Backend):
    name, device_type = "trial", "cuda"

    def __init__(self, orders=lambda node: {}):
        self.layouts, self.prepared = orders, 0

    def prepare(self, region, device):
        if region.graph.nodes[0].op.name != "Conv":
            raise oprt.Unsupported("it runs only Conv")
        self.prepared += 1
        return Unlaunched()


def trial_conv(backend, **traits):
    oprt.register_backend(backend)
    conv = Primitive("Conv", lambda x, w: Inferred(x.shape, x.dtype), builtin=False)
    vars(conv).update(traits)
    return conv


def steps(function, *specs):
    return [(step.backend, *step.ops) for step in plan_on_gpu(function, *specs).steps]


def test_the_planner_names_no_op_and_no_library():
    for path in (ROOT / "oprt" / "planner").glob("*.py"):
        tree = ast.parse(source := path.read_text(encoding="utf-8"))
        strings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}
        assert not strings & {*builtins, *BUILT_IN}, path.name
        assert not re.search("cublas|cudnn|nvrtc", source, re.IGNORECASE), path.name


@pytest.mark.parametrize(
    ("traits", "expected"),
    [
        ({}, [("trial", "Conv"), ("nvrtc", "Add", "Mish")]),
        ({"takes_epilogue": True}, [("trial", "Conv", "Add", "Mish")]),
    ],
)
def test_an_op_takes_an_epilogue_by_its_trait(traits, expected):
    conv = trial_conv(ConvBackend(), **traits)
    assert steps(lambda x, w, b: ops.mish(conv(x, w) + b), NCHW, WEIGHT, BIAS) == expected


@pytest.mark.parametrize("x", [NCHW, NHWC])
def test_a_layout_rule_lets_a_result_lie_as_its_input_does(x):
    conv = trial_conv(ConvBackend(), layout_rule=lambda x, w: [x])
    ((_, strides),) = plan_on_gpu(lambda x, w: ops.relu(conv(x, w)), x, WEIGHT).outputs
    assert strides == x.strides


def channels_last(node):
    return dict.fromkeys([node.inputs[0], node.outputs[0]], CHANNELS_LAST)


def test_a_wanted_layout_is_made_once_at_the_edge():
    conv = trial_conv(ConvBackend(channels_last), takes_epilogue=True)

    def model(x, w):
        return ops.relu(conv(ops.relu(conv(x, w)), w)), conv(x, w.T)

    layers = [("trial", "Conv", "Relu"), ("trial", "Conv", "Relu"), ("trial", "Conv")]
    assert steps(model, NHWC, WEIGHT) == layers
    assert steps(model, NCHW, WEIGHT) == [("nvrtc", "Conv"), *layers]
    assert steps(lambda x, w: conv(x * 2, w), NCHW, WEIGHT) == [
        ("nvrtc", "Mul"),  # It writes the order that is wanted.
        ("trial", "Conv"),
    ]


@pytest.mark.parametrize("order", [(0, 1), (0, 1, 1, 2)])
def test_a_wanted_layout_must_order_all_the_axes(order):
    conv = trial_conv(ConvBackend(lambda node: {node.inputs[0]: order}))
    with pytest.raises(ValueError, match="Conv: the layouts of 'trial' must"):
        plan_on_gpu(conv, NCHW, WEIGHT)


def test_alike_layers_share_one_kernel():
    conv = trial_conv(backend := ConvBackend())

    def model(x, y, w):
        for _ in range(10):
            x, y = conv(ops.elu(x), w), conv(ops.elu(y, alpha=0.5), w)
        return x, y

    plan = plan_on_gpu(model, NCHW, spec(3, 8, 5, 5), WEIGHT)
    assert (len(plan.steps), len({step.kernel for step in plan.steps})) == (40, 4)
    assert backend.prepared == 2


def test_regions_that_differ_in_little_share_no_kernel(device):
    def nearly_alike(x, y, a, b):
        return [
            ops.concat([each, each[:1]])
            for each in (x - y, y - x, x * a, x * b, x * 0.0, x * -0.0, x.T * 2, y * 2, y * 3)
        ]

    x, y = np.float32([[1, 2], [3, 4]]), np.float32([[5, 7], [9, 12]])
    expected = (x - y, y - x, x * 2.5, x * 3.5, x * 0.0, x * -0.0, x.T * 2, y * 2, y * 3)
    for result, each in zip(oprt.jit(nearly_alike)(x, y, 2.5, 3.5), expected, strict=True):
        assert result.tobytes() == np.concatenate([each, each[:1]]).tobytes()
