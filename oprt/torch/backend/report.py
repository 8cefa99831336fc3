"""What ran in a compiled model, as it is shown to a user."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from oprt.arrays.devices import device_name
from oprt.arrays.lookup import TENSORS
from oprt.arrays.tensor import Tensor
from oprt.planner.explanation import Explanation
from oprt.planner.plan import Plan
from oprt.runtime.program import Program
from oprt.runtime.signature import Signature
from oprt.specs import ArraySpec
from oprt.torch.backend.passes import Passes
from oprt.torch.backend.segment import Segment


@dataclass(frozen=True)
class LeftToTorch:
    name: str
    reason: str

    def __str__(self) -> str:
        return f"torch runs {self.name}: {self.reason}"


@dataclass(frozen=True)
class OwnProgram:
    forward: Explanation
    backward: Explanation | None = None

    @classmethod
    def of(cls, passes: Passes) -> OwnProgram:
        device = device_name(passes.forward.specs[0].device)
        return cls(*(Explanation.of(plan, device) for plan in _plans_of(passes)))

    def __str__(self) -> str:
        backward = f"\nand backward, {self.backward}" if self.backward else ""
        return f"oprt runs {self.forward}{backward}"


def _plans_of(passes: Passes) -> Iterator[Plan]:
    """The forward pass's, and the backward pass's for a dense cotangent of every result."""
    device = device_name(passes.forward.specs[0].device)

    def plan(program: Program, specs: Sequence[ArraySpec]) -> Plan:
        arrays = [Tensor(0, spec._replace(device=device), None, None) for spec in specs]
        operands: list[Any] = [*arrays, *[float] * passes.floats]
        return Signature(program, operands, [], TENSORS, device, passes.options()).prepare(()).plan

    yield (forward := plan(passes.forward, passes.forward.specs))
    if passes.split and any((backward := passes.backward(passes.differentiable)).gives):
        results = [ArraySpec(y.shape, y.dtype, strides, device) for y, strides in forward.outputs]
        cotangents = [y for y, flag in zip(results, passes.differentiable, strict=False) if flag]
        yield plan(backward, [*passes.saved_in((*passes.forward.specs, *results)), *cotangents])


@dataclass
class Report:
    graphs: list[list[OwnProgram | LeftToTorch]] = field(default_factory=list, repr=False)

    def add(self, steps: Sequence[Segment | LeftToTorch]) -> None:
        """Those of a graph that has just run."""
        self.graphs.append(lines := list[OwnProgram | LeftToTorch]())
        for step in steps:
            if isinstance(step, LeftToTorch):
                lines.append(step)
            elif step.latest:
                lines.append(OwnProgram.of(step.latest))

    @property
    def programs(self) -> list[OwnProgram]:
        return [step for steps in self.graphs for step in steps if isinstance(step, OwnProgram)]

    @property
    def left_to_torch(self) -> list[LeftToTorch]:
        return [step for steps in self.graphs for step in steps if isinstance(step, LeftToTorch)]

    def __str__(self) -> str:
        counts = {
            "graph": len(self.graphs),
            "oprt program": len(self.programs),
            "op": len(self.left_to_torch),
        }
        summary = ", ".join(f"{n} {noun}{'s' * (n != 1)}" for noun, n in counts.items())
        lines = [f"{summary} left to torch"]
        for number, steps in enumerate(self.graphs, 1):
            lines += [f"\nGraph {number}"] * (len(self.graphs) > 1) + list(map(str, steps))
        return "\n".join(lines)


class _Listening(threading.local):
    report: Report | None = None


listening = _Listening()
