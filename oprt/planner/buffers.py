"""Packs intermediates and workspaces into one arena, reusing what is no longer read."""

from __future__ import annotations

import bisect
from collections.abc import Container, Sequence

from oprt.graph.ir import Value
from oprt.planner.steps import Step

GRANULE = 256  # The alignment that libraries ask of a workspace.


class Arena:
    """`offsets` has the byte offset of each intermediate, and `workspaces` that of each step's."""

    def __init__(self, steps: Sequence[Step], external: Container[Value]) -> None:
        self.size = 0
        self.offsets: dict[Value, int] = {}
        self.workspaces: list[int] = []
        self._busy: list[tuple[int, int]] = []  # Sorted spans.

        last_use = {place.root: step for step in steps for place in step.inputs + step.outputs}
        for step in steps:
            for root in (place.root for place in step.outputs):
                if root not in external and root not in self.offsets:
                    self.offsets[root] = self._take(root.size * root.dtype.itemsize)
            self.workspaces.append(self._take(step.kernel.workspace_bytes))
            if step.kernel.workspace_bytes:
                self._release(self.workspaces[-1])
            for root in dict.fromkeys(place.root for place in step.inputs + step.outputs):
                if root in self.offsets and last_use[root] is step:
                    self._release(self.offsets[root])

    def _take(self, size: int) -> int:
        """The first gap that fits."""
        size, start = -(-size // GRANULE) * GRANULE, 0
        for begin, end in self._busy:
            if begin - start >= size:
                break
            start = end
        if size:
            bisect.insort(self._busy, (start, start + size))
            self.size = max(self.size, start + size)
        return start

    def _release(self, start: int) -> None:
        del self._busy[bisect.bisect_left(self._busy, (start,))]
