"""Running a plan one step at a time, to find the step that goes wrong."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from oprt.arrays.tensor import Tensor
from oprt.errors import DeviceError, NotANumberError
from oprt.graph.ir import Value
from oprt.graph.registry import builtins
from oprt.graph.tracing import recording_into
from oprt.planner.plan import Numbers, Plan
from oprt.planner.steps import Step
from oprt.settings import plain_options
from oprt.specs import ArraySpec


def run_checked(plan: Plan, addresses: list[int], numbers: Numbers, stream: Any) -> None:
    for at, step in enumerate(plan.steps):
        graph, (inputs, outputs) = step.region.graph, plan.operands_of(at, addresses)
        name = f"step {at + 1} ({', '.join(step.ops)} on {step.backend})"
        was_given_one = _has_nan(step, graph.inputs, inputs, stream)  # First: it may run in place.
        plan.run(addresses, numbers, stream, range(at, at + 1))
        try:
            if stream:
                stream.synchronize()
        except DeviceError as error:
            error.within(name)
            raise
        if not was_given_one and _has_nan(step, graph.outputs, outputs, stream):
            raise NotANumberError(f"{name} made a NaN from inputs that had none.")


def _has_nan(step: Step, values: Sequence[Value], addresses: Sequence[int], stream: Any) -> bool:
    device = stream.gpu.name if stream else "cpu"
    with plain_options(), recording_into(None):
        for value, address in zip(values, addresses, strict=True):
            strides, alignment = step.region.layouts[value]
            spec = ArraySpec(value.shape, value.dtype, strides, device, alignment)
            if (
                value.dtype.is_floating
                and builtins["IsNaN"](Tensor(address, spec, None, stream)).max()
            ):
                return True
    return False
