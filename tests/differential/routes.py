"""Which libraries and generated matmuls a program's plan reaches."""

import collections
import re

import oprt
from oprt.planner.explanation import Explanation
from tests.differential.checking import compiled
from tests.support import plan_on_gpu, spec


def _route(step):
    if step.backend != "nvrtc":  # The source names the library's call, and then any details.
        return re.split(", [io]n ", step.source)[0]
    if any(part.startswith("Convolve") for part in step._parts):
        return "generated convolution"
    matmuls = step._parts.count("MatMul")
    return ["generated kernel", "generated matmul", "generated matmul, gated"][matmuls]


def _described(each):
    strides, offset = each.layout()
    size = oprt.dtypes.DType(each.dtype).itemsize
    alignment = oprt.layout.alignment_of(offset * size)
    return spec(*each.shape, dtype=each.dtype, strides=strides, alignment=alignment)


def routes(program, device):
    """Counts launches by route. For the CPU it counts those of a plan for a described H100."""
    if program.transforms[-1:] != ("jit",):
        return collections.Counter()
    function, numbers = compiled(program, device), program.floats.values()
    inputs = [program.inputs[name] for name in program.arguments]
    if device == "cpu":
        plan = plan_on_gpu(lambda *arrays: function(*arrays, *numbers), *map(_described, inputs))
        explanation = Explanation.of(plan, "cuda:0")
    else:
        explanation = oprt.explain(function, *(each.on(device) for each in inputs), *numbers)
    return collections.Counter(map(_route, explanation.steps))
