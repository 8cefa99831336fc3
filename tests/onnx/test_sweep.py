"""Every op against onnxruntime: in each version from opset 11 on, and on empty inputs."""

import collections

import numpy as np
import pytest
from onnx import defs
from onnxruntime.capi import onnxruntime_pybind11_state as errors

import oprt
from oprt.onnx.operators import CONVERTERS
from oprt.onnx.resolving import OLDEST_OPSET
from tests.onnx.nodes import uses
from tests.onnx.support import in_onnxruntime, single_node

SHAPE = (2, 4, 3, 5)
REFUSALS = (
    errors.Fail,
    errors.InvalidArgument,
    errors.InvalidGraph,
    errors.NotImplemented,
    errors.RuntimeException,
)
# ONNX leaves the mean of nothing undefined. It is NaN here, and 0 in onnxruntime.
MEANS = ("ReduceMean", "NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")


def versions(op_type):
    """The oldest opset of each of the op's versions."""
    opsets = range(defs.onnx_opset_version(), OLDEST_OPSET - 1, -1)
    found = {defs.get_schema(op_type, v).since_version: v for v in opsets if defs.has(op_type, v)}
    return sorted(found.values())


def compare(op_type, opset, inputs, settings):
    """Whether onnxruntime runs this node. If it does, oprt must give the same results."""
    if (made := single_node(op_type, opset, *inputs, **settings)) is None:
        return False
    model, feeds = made
    try:
        expected = in_onnxruntime(model, feeds)
    except REFUSALS:
        return False
    label = f"{op_type} at opset {opset} on {[x.shape for x in inputs]}, with {settings}"
    results = oprt.onnx.load(model)(feeds)
    for name, right in expected.items():
        result = results[name]
        if op_type in MEANS and not inputs[0].size:
            result = np.nan_to_num(result)
        assert (result.shape, result.dtype) == (right.shape, right.dtype), label
        np.testing.assert_allclose(result, right, rtol=1e-5, atol=1e-5, err_msg=label)
    return True


@pytest.fixture(autouse=True)
def on_the_cpu():
    """A converter is the same for every device, and a GPU would compile a thousand kernels."""
    with oprt.options(device="cpu"):
        yield


def test_each_version_of_each_op():
    compared = collections.Counter()
    for op_type, inputs, settings in uses(*SHAPE, "float32"):
        for opset in versions(op_type):
            compared[op_type] += compare(op_type, opset, inputs, settings)
    assert CONVERTERS.keys() <= compared.keys()
    assert [name for name in CONVERTERS if defs.has(name, 21) and not compared[name]] == []


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        *(((*SHAPE[:axis], 0, *SHAPE[axis + 1 :]), "float32") for axis in range(4)),
        ((2, 4, 3, 0), "int32"),
        (SHAPE, "int64"),
    ],
    ids=str,
)
def test_each_op_on_empty_inputs_and_on_integers(shape, dtype):
    compared = [
        any(compare(op_type, opset, inputs, settings) for opset in reversed(versions(op_type)))
        for op_type, inputs, settings in uses(*shape, dtype)
        if op_type != "ReduceLogSumExp" or dtype == "float32"  # onnxruntime truncates each term.
    ]
    assert sum(compared) > len(compared) / 2
