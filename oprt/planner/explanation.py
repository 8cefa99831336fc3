"""A plan, as it is shown to a user."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from oprt.pickling import portable
from oprt.planner.plan import Plan


@portable
@dataclass(frozen=True)
class ExplainedStep:
    """One launch. `declined` gives the reason of each backend that was asked first."""

    backend: str
    ops: tuple[str, ...]
    declined: Mapping[str, str]
    timings: Mapping[str, float]  # If it was tuned, the seconds that each candidate took.
    source: str | None = field(repr=False)
    _parts: tuple[str, ...] = field(repr=False)

    def __str__(self) -> str:
        parts = "" if self._parts == self.ops else f" ({', '.join(self._parts)})"
        refusals = [f"\n     not {backend}: {reason}" for backend, reason in self.declined.items()]
        times = ", ".join(f"{name} {seconds * 1e6:.1f}" for name, seconds in self.timings.items())
        refusals += [f"\n     tuned, in µs: {times}"] * bool(times)
        return f"{self.backend}: {', '.join(self.ops)}{parts}{''.join(refusals)}"


@portable
@dataclass(frozen=True, repr=False)
class Explanation:
    device: str
    steps: tuple[ExplainedStep, ...]
    scratch_bytes: int
    written: tuple[str, ...] = ()  # The caller's arrays that it changes.

    @classmethod
    def of(cls, plan: Plan, device: str) -> Explanation:
        steps = []
        for step in plan.steps:
            parts = tuple(node.op.name for node in (*step.members, step)[0].nodes)
            parts += (f"for {len(step.members)} sets of arrays",) * bool(step.members)
            steps.append(
                ExplainedStep(
                    step.backend,
                    step.ops,
                    dict(step.declined),
                    dict(step.timings),
                    step.kernel.source,
                    parts,
                )
            )
        return cls(device, tuple(steps), plan.arena_bytes)

    def __repr__(self) -> str:
        launches = f"{len(self.steps)} launch{'es' * (len(self.steps) != 1)} on {self.device}"
        scratch = f", {self.scratch_bytes:,} bytes of scratch memory" if self.scratch_bytes else ""
        lines = [f"{number:3}. {step}" for number, step in enumerate(self.steps, 1)]
        lines += [f"writes {', '.join(self.written)} in place"] * bool(self.written)
        return "\n".join([launches + scratch, *lines])
