"""Horizontal fusion: alike kernels that do not depend on each other run as one.

An optimizer's update of a hundred arrays, of any sizes, thus takes a few launches. Only
neighbouring steps are joined, so that no buffer lives much longer for it. But small ones at a
plan's edges, such as those that prepare each layer's weights, are first moved together.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from oprt.backends.contract import Region
from oprt.backends.registry import get_backend
from oprt.errors import Unsupported
from oprt.graph.ir import Graph, Node, Value
from oprt.layout import Layout
from oprt.planner.buffers import bytes_of
from oprt.planner.dataflow import Dataflow
from oprt.planner.kernels import Kernels
from oprt.planner.layouts import Placement
from oprt.planner.places import Place
from oprt.planner.steps import Offer, Step

FEWEST_MEMBERS = 4  # Joined kernels are compiled again, which a launch or two is not worth.
MOST_HELD_BYTES = 32 << 20  # The memory that results could otherwise have taken over from inputs.


@dataclass(eq=False)
class JoinedStep(Step):
    """Its region has only operands: those of its members, in order."""

    @property
    def nodes(self) -> Sequence[Node]:
        return [node for member in self.members for node in member.nodes]

    @property
    def ops(self) -> tuple[str, ...]:
        return self.members[0].ops

    @property
    def bytes(self) -> int:
        return sum(member.bytes for member in self.members)


def bring_together(steps: list[Step], flow: Dataflow) -> list[Step]:
    """Steps that read only inputs move up, and those that write only results move down."""
    counts = collections.Counter(step.kernel.join_key for step in steps)
    common = [s for s in steps if s.kernel.join_key and counts[s.kernel.join_key] >= FEWEST_MEMBERS]
    if not common:
        return steps
    readers = collections.Counter(root for step in steps for root in _roots(step.inputs))
    writers = collections.Counter(root for step in steps for root in _roots(step.outputs))
    inputs, changing = set(flow.placement.inputs), {*flow.replaced.values(), *flow.overwriter}
    early, late = dict[Step, int](), dict[Step, int]()
    for step in common:
        reads, writes = _roots(step.inputs), _roots(step.outputs)
        # A result can take over an array's memory only if that array's other readers stay ahead.
        touched = changing & reads | {flow.replaced[y] for y in writes if y in flow.replaced}
        if any(readers[x] > (x in reads) or x in flow.overwriter for x in touched):
            continue
        if any(writers[y] > 1 for y in writes):  # Padding is written over by the parts.
            continue
        if reads <= inputs:
            early[step] = sum(map(bytes_of, writes))
        elif not (touched or any(readers[y] for y in writes)):
            late[step] = sum(map(bytes_of, reads))
    return _moved_up(_moved_up(steps, early)[::-1], late)[::-1]


def _roots(places: Iterable[Place]) -> set[Value]:
    return {place.root for place in places}


def _moved_up(steps: list[Step], movable: Mapping[Step, int]) -> list[Step]:
    """Each joins the one before it, unless they would then hold too many bytes in all."""
    batches, batch, held = list[list[Step]](), list[Step](), math.inf
    for step in steps:
        if step not in movable:
            batches.append([step])
        elif (held := held + movable[step]) <= MOST_HELD_BYTES:
            batch.append(step)
        else:
            batches.append(batch := [step])
            held = movable[step]
    return [*itertools.chain.from_iterable(batches)]


def fuse_horizontally(steps: list[Step], placement: Placement, kernels: Kernels) -> list[Step]:
    keys = [step.kernel.join_key for step in steps]
    rows = (list(row) for can_join, row in itertools.groupby(keys, bool) if can_join)
    if not any(len(row) - len(set(row)) >= FEWEST_MEMBERS - 1 for row in rows):
        return steps
    joined: dict[Step, JoinedStep] = {}
    for run in _independent_runs(steps, placement):
        families: dict[Hashable, list[Step]] = collections.defaultdict(list)
        for step in run:
            families[step.backend, step.kernel.join_key].append(step)
        for members in families.values():
            if len(members) >= FEWEST_MEMBERS:
                with contextlib.suppress(Unsupported):
                    joined |= dict.fromkeys(members, _joined(members, kernels))
    if not (joined and kernels.finish_loading([*dict.fromkeys(joined.values())])):
        return steps
    return list(dict.fromkeys(joined.get(step, step) for step in steps))


def _independent_runs(steps: list[Step], placement: Placement) -> Iterator[list[Step]]:
    """Consecutive steps that could be joined, none of which touches what another writes."""
    inputs, results = set(placement.inputs), {placement.places[y].root for y in placement.outputs}
    last_user = {root: step for step in steps for root in step.buffers}
    first_user = {root: step for step in reversed(steps) for root in step.buffers}
    run, read, written, taken, freed = list[Step](), set[Value](), set[Value](), 0, 0
    for step in steps:
        reads, writes = _roots(step.inputs), _roots(step.outputs)
        takes = sum(bytes_of(x) for x in writes if first_user[x] is step and x not in inputs)
        dying = (x for x in reads if last_user[x] is step and x not in inputs and x not in results)
        frees, can_join = sum(map(bytes_of, dying)), bool(step.kernel.join_key)
        is_independent = written.isdisjoint(reads | writes) and read.isdisjoint(writes)
        if not (can_join and is_independent) or min(taken + takes, freed + frees) > MOST_HELD_BYTES:
            yield run
            run, read, written, taken, freed = [], set(), set(), 0, 0
        if can_join:
            run.append(step)
            read |= reads
            written |= writes
            taken, freed = taken + takes, freed + frees
    yield run


def _joined(members: list[Step], kernels: Kernels) -> JoinedStep:
    first, layouts = members[0], dict[Value, Layout]()
    for side in ("inputs", "outputs"):
        for region in (member.region for member in members):
            values = getattr(region.graph, side)
            layouts |= {Value(x.shape, x.dtype): region.layouts[x] for x in values}
    inputs = [place for member in members for place in member.inputs]
    outputs = [place for member in members for place in member.outputs]
    operands = tuple(layouts)
    region = Region(Graph(operands[: len(inputs)], (), operands[len(inputs) :]), layouts)
    offer = Offer(first.backend, tuple(member.offer for member in members))
    kernel = kernels.joined(get_backend(first.backend), [each.kernel for each in members], offer)
    return JoinedStep(offer, region, kernel, inputs, outputs, first.declined, members=members)
