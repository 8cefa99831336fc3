"""Helpers that the tests share."""

import functools
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import oprt
from oprt.api.trees import traced_results
from oprt.backends import DeviceInfo
from oprt.backends.nvrtc.cpp import HEADERS
from oprt.dtypes import DType
from oprt.graph.closure import Closure
from oprt.graph.tracer import wrap_all
from oprt.layout import dense_strides
from oprt.planner.explanation import Explanation
from oprt.planner.plan import Plan
from oprt.planner.steps import Target
from oprt.runtime.program import OpProgram, record_on
from oprt.specs import ArraySpec

ROOT = Path(__file__).parent.parent
FLOATS = ["float16", "bfloat16", "float32", "float64"]
AMPERE = DeviceInfo("cuda", "A100", (8, 0), 108)
HOPPER = DeviceInfo("cuda", "H100", (9, 0), 132)


def eps(dtype):
    return float(ml_dtypes.finfo(dtype).eps)


def random(*shape, dtype="float32", seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def wide(array):
    return np.asarray(array).astype(np.float64)


def assert_close_by_norm(result, expected, dtype=None, factor=4):
    result, dtype = np.asarray(result), dtype or result.dtype
    assert (result.shape, result.dtype) == (expected.shape, np.dtype(dtype))
    error = np.linalg.norm((wide(result) - expected).ravel())
    assert error <= factor * eps(dtype) * np.linalg.norm(expected.ravel())


def assert_rounded_once(result, expected, dtype, factor=4):
    """By norm. A 16-bit result that was computed in float32 gets one eps, and not `factor`."""
    assert_close_by_norm(result, expected, dtype, 1 if np.dtype(dtype).itemsize == 2 else factor)


def assert_close(result, expected, dtype=None):
    """Each element is within a few eps of its own magnitude plus the typical one.

    That allows a 16-bit result four roundings, and a wider one the errors of its arithmetic.
    """
    result = np.asarray(result)
    dtype = np.dtype(dtype or result.dtype)
    assert (result.shape, result.dtype) == (expected.shape, dtype)
    tolerance = (2 if dtype.itemsize == 2 else 8) * eps(dtype)
    typical = np.linalg.norm(expected.ravel()) / np.sqrt(max(expected.size, 1))
    np.testing.assert_allclose(
        wide(result), expected, tolerance, tolerance * typical, equal_nan=False
    )


def spec(*shape, dtype="float32", strides=None, alignment=16):
    return ArraySpec(shape, DType(dtype), strides or dense_strides(shape), "cuda:0", alignment)


def halves(*shapes):
    return [spec(*shape, dtype="bfloat16") for shape in shapes]


def channels_last(x):
    """A copy with the same shape, and axis 1 innermost in memory."""
    return np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)


def explain_on_gpu(op, *specs, backend=None, prefer=(), **attributes):
    """What a Hopper GPU would launch. This needs no GPU."""
    op = oprt.get_op(op) if isinstance(op, str) else op
    graph = OpProgram(op, [], attributes, backend).trace(specs).graph
    plan = Plan(graph, _layouts(graph, specs), None, Target(HOPPER, prefer=prefer))
    return Explanation.of(plan, "cuda:0")


def plan_on_gpu(function, *specs, info=HOPPER, prefer=()):
    """The plan of a function of arrays, for a GPU. This needs no GPU."""
    graph, _ = record_on(specs, lambda *xs: traced_results(function(*wrap_all(xs)))[0], Closure())
    return Plan(graph, _layouts(graph, specs), None, Target(info, prefer=prefer))


def _layouts(graph, specs):
    constants = graph.inputs[: len(graph.inputs) - len(specs)]
    return [spec(*value.shape).layout for value in constants] + [each.layout for each in specs]


@functools.cache
def assert_compiles(source, capability):
    from oprt.cuda.compiler import compile_cubin

    assert compile_cubin(source, capability, HEADERS).startswith(b"\x7fELF")


def compile_for_gpus(graph, inputs, outs, compile_source=assert_compiles, in_place=None):
    layouts = _layouts(graph, inputs), [each.layout for each in outs]
    for info in (AMPERE, HOPPER):
        for step in Plan(graph, *layouts, Target(info), None, in_place).steps:
            if step.backend == "nvrtc":
                compile_source(step.kernel.source, info.capability)


@functools.cache
def _declare_torchvisions_ops():
    """PyPI's torchvision cannot load its CUDA library beside torch's CPU build. It then fails to
    import, for want of two schemas. Both libraries of models import it, and use neither op."""
    torch, versions = pytest.importorskip("torch"), importlib.metadata.version
    if "+cpu" in versions("torch") and importlib.util.find_spec("torchvision"):
        for name in () if "+cpu" in versions("torchvision") else ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")


def import_model_library(name):
    _declare_torchvisions_ops()
    return pytest.importorskip(name)


def run_python(code, **environment):
    """Run code in a new process, which must succeed and be silent on stderr. Returns its output."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env=os.environ | environment,
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()
