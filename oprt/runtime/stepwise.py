"""Running a large plan with each buffer held only from its first use to its last.

With one arena, a backward pass would hold all its residuals and all its gradients at once.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

from oprt.arrays.library import Allocator
from oprt.graph.ir import Value
from oprt.layout import FULL_ALIGNMENT
from oprt.planner.buffers import bytes_of
from oprt.planner.lifetimes import Lifetimes
from oprt.planner.plan import Numbers, Plan

SMALLEST_PLAN = 64 << 20  # In bytes of results and arena.


class Donated(list[Any]):
    """Operands that the caller has no other hold on. A call may set each to None once it is read.

    It may also write over those whose positions are `overwritable`.
    """

    def __init__(self, operands: Iterable[Any], overwritable: Container[int] = ()) -> None:
        super().__init__(operands)
        self.overwritable = overwritable


def suits(plan: Plan) -> bool:
    size = plan.arena_bytes + sum(map(bytes_of, plan.results))
    return len(plan.steps) > 1 and size > SMALLEST_PLAN


class Stepwise:
    """`positions` has that of each of the plan's last inputs among a call's operands."""

    def __init__(
        self,
        plan: Plan,
        positions: Sequence[int],
        result_allocators: Sequence[Allocator],
        allocator_of_size: Callable[[int], Allocator],
    ) -> None:
        self._plan, lifetimes = plan, Lifetimes(plan.steps, plan.inputs, plan.results)
        self._stages, self._donors, arena = lifetimes.stages, lifetimes.donors, lifetimes.arena
        self._positions = dict(zip(reversed(plan.inputs), reversed(positions), strict=False))
        self._allocators = {root: allocator_of_size(bytes_of(root)) for root in self._donors}
        self._allocators.update(zip(plan.results, result_allocators, strict=True))
        self._allocate_arena = allocator_of_size(arena.size)
        # The slots to fill, with their offsets, from each buffer's address. None is the arena.
        self._slots: dict[Value | None, list[tuple[int, int]]] = collections.defaultdict(list)
        for (root, offset), slot in plan.slots.items():
            home = None if root in arena.offsets else root
            self._slots[home].append((slot, arena.offsets.get(root, 0) + offset))

    def run(self, inputs: list[int], operands: Sequence[Any], numbers: Numbers, stream: Any) -> Any:
        """Gives the results. Memory may be freed at once, as it is reused only in stream order."""
        plan, addresses = self._plan, [0] * (len(self._plan.slots) + 1)
        held: dict[Value | None, tuple[Any, int]] = {}

        def hold(buffer: Value | None, array: Any, address: int) -> None:
            held[buffer] = array, address
            for slot, offset in self._slots[buffer]:
                addresses[slot] = address + offset

        for root, address in zip(plan.inputs, inputs, strict=True):
            hold(root, None, address)
        hold(None, *self._allocate_arena())
        for new, steps, dead in self._stages:
            for root in new:
                hold(root, *(self._inherited(root, held, operands) or self._allocators[root]()))
            plan.run(addresses, numbers, stream, steps)
            for root in dead:
                held.pop(root, None)
                if type(operands) is Donated and root in self._positions:
                    operands[self._positions[root]] = None
        return [held[root][0] for root in plan.results]

    def _inherited(self, root: Value, held: dict[Any, Any], operands: Sequence[Any]) -> Any:
        """The array and address of a buffer that dies in the step that writes `root`, if any."""
        for old in filter(held.__contains__, self._donors.get(root, ())):
            if old in self._allocators:
                return held.pop(old)
            at, address = self._positions.get(old, -1), held[old][1]
            is_ours = type(operands) is Donated and at in operands.overwritable
            if is_ours and not address % FULL_ALIGNMENT:
                return operands[at], held.pop(old)[1]
        return None
