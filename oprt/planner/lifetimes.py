"""When each of a plan's large buffers is first and last needed, so as to hold it no longer."""

from __future__ import annotations

import collections
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from oprt.graph.ir import Value
from oprt.planner.buffers import LARGE, Arena, bytes_of
from oprt.planner.in_place import may_overwrite
from oprt.planner.steps import Step


class Stage(NamedTuple):
    """Steps, with the buffers that they are the first and the last to use."""

    new: list[Value]
    steps: range
    dead: list[Value]


class Lifetimes:
    """Small intermediates share `arena`. All other buffers come and go with the `stages`.

    `donors` has, for a new intermediate, the dead buffers that its step could write it over.
    """

    def __init__(
        self, steps: Sequence[Step], inputs: Sequence[Value], results: Sequence[Value]
    ) -> None:
        first = dict.fromkeys(results, 0)  # No step writes an empty one.
        first |= {root: at for at, step in reversed([*enumerate(steps)]) for root in step.buffers}
        last = {root: at for at, step in enumerate(steps) for root in step.buffers}
        given, kept = set(inputs), set(results)
        large = {root for root in last if bytes_of(root) >= LARGE}
        self.arena = Arena(steps, given | kept | large)
        new, dead = collections.defaultdict(list), collections.defaultdict(list)
        for root, at in first.items():
            if root not in self.arena.offsets and root not in given:
                new[at].append(root)
            if root not in self.arena.offsets and root not in kept:
                dead[last[root]].append(root)
        self.stages = [
            Stage([x for at in span for x in new[at]], span, [x for at in span for x in dead[at]])
            for span in _spans(len(steps), large, new, dead)
        ]
        self.donors = {
            root: [old for old in dead[at] if may_overwrite(steps[at], old, root)]
            for root in large - given - kept
            for at in [first[root]]
        }


def _spans(
    count: int, large: Container[Value], new: dict[int, list[Value]], dead: dict[int, list[Value]]
) -> Iterator[range]:
    """The steps, divided wherever a large buffer comes or goes."""
    start = 0
    for at in range(1, count + 1):
        if at == count or any(root in large for root in (*dead[at - 1], *new[at])):
            yield range(start, at)
            start = at
