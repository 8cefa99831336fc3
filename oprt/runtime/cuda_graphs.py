"""Replaying a plan's launches as CUDA graphs.

A graph holds addresses and numbers, and a library's nodes cannot be edited. So graphs are kept for
a few sets of addresses, which is all that an allocator cycles through. A launch that takes a float
argument, or an address that keeps changing, stays outside them. Nothing is ever copied, and results
are allocated for each call as usual.
"""

from __future__ import annotations

import itertools
import os
import threading
from collections import deque
from typing import TYPE_CHECKING, Any

from oprt.arrays.tensor import allocate
from oprt.caching import BoundedCache
from oprt.dtypes import DType
from oprt.errors import ArgumentValueError
from oprt.picking import picker
from oprt.planner.plan import Numbers, Plan
from oprt.runtime import caches
from oprt.settings import Options
from oprt.specs import ArraySpec

if TYPE_CHECKING:
    from oprt.cuda.streams import Stream

FEWEST_LAUNCHES = 3  # Launching a graph costs about as much as two kernels.
LARGEST_ARENA = 64 << 20  # Kernels on more data than this take longer than launching them does.
GRAPHS_OF_A_SEGMENT = 8
REPLAYS_A_CAPTURE = 50  # So that capturing can never take more time than replaying has saved.
CAPTURE_FAILURES = 3  # After these, the cause is in the steps and not in another thread.
PATIENCE = 12  # Calls in a row with no graph, before the addresses to blame are left out.


def suits(plan: Plan, options: Options) -> bool:
    setting = os.environ.get("OPRT_REPLAY") or "1"
    if setting not in ("0", "1"):
        raise ArgumentValueError(f"OPRT_REPLAY must be 0 or 1, got {setting!r}.")
    is_allowed = setting == "1" if options.replay is None else options.replay
    return is_allowed and len(plan.steps) >= FEWEST_LAUNCHES and plan.arena_bytes <= LARGEST_ARENA


class _Arena:
    """Graphs hold its address. A stream runs one at a time, but threads must queue in turn."""

    def __init__(self, size: int, stream: Stream) -> None:
        size = 1 << max(size - 1, 0).bit_length()  # Growing puts all its graphs out of use.
        self.memory = allocate(ArraySpec((size,), DType.uint8, (1,), stream.gpu.name), stream)
        self.size, self.lock = size, threading.Lock()


class _Segment:
    """Consecutive steps, and their graphs by the addresses in `slots`, if they can have any."""

    def __init__(self, steps: range, slots: list[int]) -> None:
        self.steps, self.slots = steps, slots
        self.key = picker(slots) if slots else None
        self.graphs: BoundedCache[Any, Any] = BoundedCache(GRAPHS_OF_A_SEGMENT)
        self.misses: deque[Any] = deque(maxlen=PATIENCE)
        self.missed_in_a_row = self.failures = 0
        self.credit: float = GRAPHS_OF_A_SEGMENT  # The captures that it may make.

    def changing_slots(self) -> set[int]:
        columns = zip(*self.misses, strict=True)
        variety = {slot: len(set(seen)) for slot, seen in zip(self.slots, columns, strict=False)}
        bar = max(min(max(variety.values()), GRAPHS_OF_A_SEGMENT // 2), 2)
        return {slot for slot, count in variety.items() if count >= bar}


class Replay:
    """For one plan on one stream."""

    def __init__(self, plan: Plan, stream: Stream) -> None:
        self._plan, self._stream = plan, stream
        self._changing: set[int] = set()
        self._divide()

    def _divide(self) -> None:
        plan = self._plan

        def is_steady(at: int) -> bool:
            takes_floats = any(scalar.varies for scalar in plan.steps[at].kernel.scalars)
            return not takes_floats and self._changing.isdisjoint(plan.slots_used[at])

        self._segments = []
        for steady, group in itertools.groupby(range(len(plan.steps)), is_steady):
            steps = list(group)
            slots = sorted(set().union(*(plan.slots_used[at] for at in steps)))
            is_graph = steady and len(steps) >= FEWEST_LAUNCHES
            self._segments.append(
                _Segment(range(steps[0], steps[-1] + 1), slots if is_graph else [])
            )

    def try_to_run(self, addresses: list[int], numbers: Numbers) -> bool:
        """Run the plan, unless another thread has the stream's arena."""
        arena = caches.arenas.get(self._stream)
        if arena is None or arena.size < self._plan.arena_bytes:
            arena = caches.arenas[self._stream] = _Arena(self._plan.arena_bytes, self._stream)
        if not arena.lock.acquire(blocking=False):
            return False
        try:
            self._run([*addresses, arena.memory._address], numbers)
        finally:
            arena.lock.release()
        return True

    def _run(self, addresses: list[int], numbers: Numbers) -> None:
        stream, arena, has_lost_patience = self._stream, addresses[-1], False
        for segment in self._segments:
            # Any step may have its workspace in the arena, which moves when it grows.
            key = segment.key and (*segment.key(addresses), arena)
            if key and (graph := self._graph(segment, key, addresses, numbers)):
                graph.launch(stream)
            else:
                self._plan.run(addresses, numbers, stream, segment.steps)
                if segment.missed_in_a_row >= PATIENCE:
                    self._changing |= segment.changing_slots()
                    has_lost_patience = True
        if has_lost_patience:
            self._divide()

    def _graph(self, segment: _Segment, key: Any, addresses: list[int], numbers: Numbers) -> Any:
        """The graph for these addresses. One is captured when they come a second time."""
        if (graph := segment.graphs.get(key)) is not None:
            segment.missed_in_a_row = 0
            segment.credit = min(segment.credit + 1 / REPLAYS_A_CAPTURE, GRAPHS_OF_A_SEGMENT)
            return graph
        segment.missed_in_a_row += 1
        is_back = key in segment.misses
        segment.misses.append(key)
        if not is_back or segment.credit < 1:
            return None
        segment.credit -= 1
        from oprt.cuda.graphs import capture

        try:
            graph = capture(
                self._stream.gpu, lambda on: self._plan.run(addresses, numbers, on, segment.steps)
            )
        except Exception:  # Plain launches will either work, or raise it again.
            segment.missed_in_a_row, segment.failures = 0, segment.failures + 1
            segment.key = segment.key if segment.failures < CAPTURE_FAILURES else None
            return None
        return segment.graphs.add(key, graph)
