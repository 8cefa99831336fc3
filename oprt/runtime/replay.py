"""Replaying a plan's launches as CUDA graphs.

A graph holds addresses and numbers, and a library's nodes cannot be edited. So graphs are kept for
a few sets of addresses, which is all that an allocator cycles through. A launch that takes a float
argument, or an address that keeps changing, stays outside them. Nothing is ever copied, and results
are allocated for each call as usual.
"""

from __future__ import annotations

import itertools
import operator
import os
import threading
from collections import deque
from typing import TYPE_CHECKING, Any

from oprt.arrays.tensor import allocate
from oprt.caching import BoundedCache
from oprt.dtypes import DType
from oprt.errors import ArgumentValueError
from oprt.planner.plan import Numbers, Plan
from oprt.settings import Options
from oprt.specs import ArraySpec

if TYPE_CHECKING:
    from oprt.cuda.streams import Stream

FEWEST_LAUNCHES = 3  # Launching a graph costs about as much as two kernels.
LARGEST_ARENA = 64 << 20  # Kernels on more data than this take longer than launching them does.
GRAPHS_OF_A_RUN = 8
REPLAYS_A_CAPTURE = 50  # So that capturing can never take more time than replaying has saved.
CAPTURE_FAILURES = 3  # After these, the cause is in the steps and not in another thread.
PATIENCE = 12  # Calls in a row with no graph, before the addresses to blame are left out.

# Each holds an arena, so only the newest few are kept.
replays: BoundedCache[Any, Replay] = BoundedCache(32)


def suits(plan: Plan, options: Options) -> bool:
    setting = os.environ.get("OPRT_REPLAY") or "1"
    if setting not in ("0", "1"):
        raise ArgumentValueError(f"OPRT_REPLAY must be 0 or 1, got {setting!r}.")
    is_allowed = setting == "1" if options.replay is None else options.replay
    return is_allowed and len(plan.steps) >= FEWEST_LAUNCHES and plan.arena_bytes <= LARGEST_ARENA


def try_to_run(
    key: Any, plan: Plan, stream: Stream, addresses: list[int], numbers: Numbers
) -> bool:
    """Run the plan, unless another thread has its arena."""
    replay = replays.get(key) or replays.add(key, Replay(plan, stream))
    if not replay.lock.acquire(blocking=False):
        return False
    try:
        replay.run([*addresses, replay.arena._address], numbers)
    finally:
        replay.lock.release()
    return True


class _Run:
    """Consecutive steps, and their graphs by the addresses in `slots`, if they can have any."""

    def __init__(self, steps: range, slots: list[int]) -> None:
        self.steps, self.slots = steps, slots
        self.key = operator.itemgetter(*slots, *slots[:1]) if slots else None  # Always a tuple.
        self.graphs: BoundedCache[Any, Any] = BoundedCache(GRAPHS_OF_A_RUN)
        self.misses: deque[Any] = deque(maxlen=PATIENCE)
        self.missed_in_a_row = self.failures = 0
        self.credit: float = GRAPHS_OF_A_RUN  # The captures that it may make.

    def restless_slots(self) -> set[int]:
        columns = zip(*self.misses, strict=True)
        variety = {slot: len(set(seen)) for slot, seen in zip(self.slots, columns, strict=False)}
        bar = max(min(max(variety.values()), GRAPHS_OF_A_RUN // 2), 2)
        return {slot for slot, count in variety.items() if count >= bar}


class Replay:
    """For one plan on one stream. Its `arena` is fixed, so one thread at a time may use it."""

    def __init__(self, plan: Plan, stream: Stream) -> None:
        self._plan, self._stream = plan, stream
        self.arena = allocate(
            ArraySpec((plan.arena_bytes,), DType.uint8, (1,), stream.gpu.name), stream
        )
        self.lock = threading.Lock()
        self._restless: set[int] = set()
        self._divide()

    def _divide(self) -> None:
        plan = self._plan

        def is_steady(at: int) -> bool:
            takes_floats = any(scalar.varies for scalar in plan.steps[at].kernel.scalars)
            return not takes_floats and self._restless.isdisjoint(plan.slots_used[at])

        self.runs = []
        for steady, group in itertools.groupby(range(len(plan.steps)), is_steady):
            steps = list(group)
            slots = sorted(set().union(*(plan.slots_used[at] for at in steps)))
            is_graph = steady and len(steps) >= FEWEST_LAUNCHES
            self.runs.append(_Run(range(steps[0], steps[-1] + 1), slots if is_graph else []))

    def run(self, addresses: list[int], numbers: Numbers) -> None:
        stream, has_lost_patience = self._stream, False
        for run in self.runs:
            if run.key and (graph := self._graph(run, run.key(addresses), addresses, numbers)):
                graph.launch(stream)
            else:
                self._plan.run(addresses, numbers, stream, run.steps)
                if run.missed_in_a_row >= PATIENCE:
                    self._restless |= run.restless_slots()
                    has_lost_patience = True
        if has_lost_patience:
            self._divide()

    def _graph(self, run: _Run, key: Any, addresses: list[int], numbers: Numbers) -> Any:
        """The graph for these addresses. One is captured when they come a second time."""
        if (graph := run.graphs.get(key)) is not None:
            run.missed_in_a_row = 0
            run.credit = min(run.credit + 1 / REPLAYS_A_CAPTURE, GRAPHS_OF_A_RUN)
            return graph
        run.missed_in_a_row += 1
        is_back = key in run.misses
        run.misses.append(key)
        if not is_back or run.credit < 1:
            return None
        run.credit -= 1
        from oprt.cuda.graphs import capture

        try:
            graph = capture(
                self._stream.gpu, lambda on: self._plan.run(addresses, numbers, on, run.steps)
            )
        except Exception:  # Plain launches will either work, or raise it again.
            run.missed_in_a_row, run.failures = 0, run.failures + 1
            run.key = run.key if run.failures < CAPTURE_FAILURES else None
            return None
        return run.graphs.add(key, graph)
