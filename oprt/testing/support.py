"""Whether a backend would take an op, found by planning, which needs no GPU."""

from collections.abc import Mapping
from typing import Any

from oprt.backends.registry import get_backend
from oprt.dtypes import DType
from oprt.errors import OprtError, Unsupported
from oprt.graph.op import Op
from oprt.layout import Layout, dense_strides
from oprt.planner.plan import Plan
from oprt.planner.steps import Target
from oprt.runtime.program import OpProgram
from oprt.specs import ArraySpec, DeviceInfo
from oprt.testing.subject import Subject

FLOATS = (DType.float32, DType.float16, DType.bfloat16, DType.float64)
_DEVICES = {"cpu": DeviceInfo("cpu"), "cuda": DeviceInfo("cuda", "Hopper", (9, 0), 132)}


def runs(op: Op, backend: str, attributes: Mapping[str, Any] = {}) -> bool | None:
    """In any floating dtype. None if the op needs inputs or attributes that cannot be guessed."""
    target = Target(_DEVICES[get_backend(backend).device_type])
    try:
        inputs = Subject(op, attributes).inputs(16, 32, 8)
    except OprtError:
        return None
    for floating in FLOATS:
        try:
            specs = [
                ArraySpec(shape, dtype or floating, dense_strides(shape), "cpu")
                for shape, dtype, _ in inputs
            ]
            graph = OpProgram(op, [], dict(attributes), backend).trace(specs).graph
            Plan(
                graph, [Layout(dense_strides(value.shape)) for value in graph.inputs], None, target
            )
        except Unsupported:
            continue
        except OprtError:
            return None
        return True
    return False
