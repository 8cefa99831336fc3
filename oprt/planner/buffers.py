"""Packs intermediates and workspaces into one arena, reusing what is no longer read."""

from __future__ import annotations

import bisect
from collections.abc import Container, Sequence

from oprt.graph.ir import Value
from oprt.layout import WORKSPACE_ALIGNMENT, rounded_up
from oprt.planner.steps import Step

LARGE = 4 << 20  # Writing and reading this much takes a GPU longer than allocating takes the host.


def bytes_of(value: Value) -> int:
    return value.size * value.dtype.itemsize


class Arena:
    """`offsets` has the byte offset of each of the steps' buffers that is not `external`."""

    def __init__(self, steps: Sequence[Step], external: Container[Value]) -> None:
        self.size = 0
        self.offsets: dict[Value, int] = {}
        self._busy: list[tuple[int, int]] = []  # Sorted spans.

        own = [[root for root in step.buffers if root not in external] for step in steps]
        last_use = {root: at for at, roots in enumerate(own) for root in roots}
        for at, roots in enumerate(own):
            for root in roots:
                if root not in self.offsets:
                    self.offsets[root] = self._take(bytes_of(root))
            for root in roots:
                if last_use[root] == at and root.size:
                    self._release(self.offsets[root])

    def _take(self, size: int) -> int:
        """The first gap that fits."""
        size, start = rounded_up(size, WORKSPACE_ALIGNMENT), 0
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
