"""The node tests that the onnx package generates, through the standard backend class.

Run this module to pin the cases that pass now.
"""

import functools
import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

import oprt
from oprt.onnx.backend import Backend
from tests.support import eps

CHUNKS = 42
PASSING = Path(__file__).with_name("passing.txt")
IS_PINNED_ONNX = onnx.__version__.startswith("1.24.")  # Another lacks some cases, and adds others.
# These graphs spell out log(1 + tiny), but keep the expected output of the op that they expand.
# onnx's own evaluator misses it too.
ROUNDS_IN_ITS_GRAPH = re.compile(r"test_logsoftmax_small_log_probability_.*_expanded(_ver18)?$")
# Before 1.24, these align the corners of a fractional length, unlike onnxruntime.
CORRECTED = re.compile(r"test_resize_downsample_scales_(linear|cubic)_align_corners$")


@functools.cache
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Their references overflow on purpose.
        found = sorted(collect_testcases(None), key=lambda case: case.name)
    return [case for case in found if IS_PINNED_ONNX or not CORRECTED.match(case.name)]


@functools.cache
def pinned():
    return set(PASSING.read_text(encoding="utf-8").split())


def as_array(data):
    return numpy_helper.to_array(data) if isinstance(data, onnx.TensorProto) else data


def check(case, device):
    prepared = Backend.prepare(case.model, device)
    for inputs, outputs in case.data_sets:
        results = prepared.run(list(map(as_array, inputs)))
        for result, expected in zip(results, map(as_array, outputs), strict=True):
            assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
            if expected.dtype.kind in "bi":
                np.testing.assert_array_equal(result, expected)
                continue
            # The references round to 16 bits after every step, and fused kernels do not.
            rtol = max(case.rtol, {"float16": 2**-8, "bfloat16": 2**-6}.get(result.dtype.name, 0))
            atol = 2 * eps(result.dtype) if ROUNDS_IN_ITS_GRAPH.match(case.name) else case.atol
            np.testing.assert_allclose(result.astype("f8"), expected.astype("f8"), rtol, atol)


def outcomes(chunk, device):
    """The names of the cases that pass, and a report for each that is wrong."""
    passed, wrong = [], []
    for case in cases()[chunk::CHUNKS]:
        try:
            check(case, device)
            passed.append(case.name)
        except oprt.Unsupported as refusal:
            if not re.search(r"oprt does not support \w", str(refusal)):
                wrong.append(f"{case.name} was refused, but not by name: {refusal}")
        except Exception as error:
            wrong.append(f"{case.name}: {error!r}")
    return passed, wrong


# Not the `device` fixture, which would compile each case for two GPUs where there is none.
@pytest.mark.parametrize("device", ["CPU", pytest.param("CUDA", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("chunk", range(CHUNKS))
def test_each_case_is_right_or_is_refused_by_name(chunk, device):
    passed, wrong = outcomes(chunk, device)
    assert not wrong, "\n".join(wrong)
    expected = pinned() & {case.name for case in cases()[chunk::CHUNKS]}
    assert expected
    assert not expected - set(passed), "These are pinned, but were refused."
    assert not (IS_PINNED_ONNX and set(passed) - expected), "These pass now: pin them."


@pytest.mark.skipif(not IS_PINNED_ONNX, reason="the cases were pinned with another onnx")
def test_each_pinned_case_exists():
    assert not pinned() - {case.name for case in cases()}


def test_the_backend_takes_a_mapping_and_names_its_outputs():
    text = """
        <ir_version: 10, opset_import: ["": 21]>
        g (float[2] a, float[2] b) => (float[2] y) { y = Sub(a, b) }
    """
    model, (a, b) = onnx.parser.parse_model(text), np.float32([[5, 7], [1, 2]])
    assert Backend.is_compatible(model)
    assert Backend.run_model(model, {"b": b, "a": a})["y"].tolist() == [4, 5]
    assert not Backend.is_compatible(onnx.parser.parse_model(text.replace("Sub", "GridSample")))
    with pytest.raises(oprt.OprtError, match="got 1 inputs"):
        Backend.run_model(model, [a])


if __name__ == "__main__":
    names = sorted(name for chunk in range(CHUNKS) for name in outcomes(chunk, "CPU")[0])
    PASSING.write_text("".join(f"{name}\n" for name in names), encoding="utf-8")
