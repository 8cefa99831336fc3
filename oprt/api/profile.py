"""Timing each step of the calls in a block of code."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from oprt.planner.plan import Numbers, Plan
from oprt.planner.steps import Step
from oprt.settings import changed, this_thread


@dataclass(frozen=True)
class ProfiledStep:
    """One step, over all its calls. `bytes` is the size of what it reads and writes in one."""

    backend: str
    ops: tuple[str, ...]
    calls: int
    seconds: float  # For one call, on average.
    bytes: int

    @property
    def bandwidth(self) -> float:
        """In bytes a second."""
        return self.bytes / self.seconds


class Profile:
    def __init__(self) -> None:
        self._timings: dict[Step, list[Callable[[], float]]] = {}

    def run(self, plan: Plan, addresses: list[int], numbers: Numbers, stream: Any) -> None:
        for at, step in enumerate(plan.steps):
            launch = functools.partial(plan.run, addresses, numbers, stream, range(at, at + 1))
            self._timings.setdefault(step, []).append(_timed(stream, launch))

    @property
    def steps(self) -> list[ProfiledStep]:
        """In the order in which they first ran. Reading this waits for the GPU."""
        return [
            ProfiledStep(
                step.backend, step.ops, len(each), sum(s() for s in each) / len(each), step.bytes
            )
            for step, each in self._timings.items()
        ]

    def __repr__(self) -> str:
        lines = [f"{'calls':>6} {'µs':>10} {'GB/s':>8}  step"]
        for step in self.steps:
            figures = f"{step.calls:6} {step.seconds * 1e6:10.1f} {step.bandwidth / 1e9:8.1f}"
            lines.append(f"{figures}  {step.backend}: {', '.join(step.ops)}")
        return "\n".join(lines)


def _timed(stream: Any, launch: Callable[[], None]) -> Callable[[], float]:
    if stream:
        from oprt.cuda.timing import timed

        return timed(stream, launch)
    start = time.perf_counter()
    launch()
    return functools.partial(float, time.perf_counter() - start)


@contextlib.contextmanager
def profile() -> Iterator[Profile]:
    """Time every launch on this thread. Print the result, or read its `.steps`.

    Launches are timed one by one, so the block runs slower than usual, and replays no graph.
    """
    outer = this_thread.profile
    try:
        this_thread.profile = Profile()
        with changed(is_profiled=True):
            yield this_thread.profile
    finally:
        this_thread.profile = outer
