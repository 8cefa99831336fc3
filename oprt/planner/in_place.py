"""Lets a result take over the memory of an array that no later step reads.

That is how a write changes an array without copying it, and how a result replaces an input. Where
the old contents are still needed, a copy is added.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Mapping

from oprt.backends.registry import BUILT_IN
from oprt.graph.indexing import LOAD, WRITE, is_elementwise
from oprt.graph.ir import Origin, Value
from oprt.graph.primitives import Reduction
from oprt.layout import Shape, same_strides
from oprt.planner.buffers import LARGE, bytes_of
from oprt.planner.dataflow import Dataflow
from oprt.planner.layouts import Placement
from oprt.planner.places import Place
from oprt.planner.steps import Step

Copier = Callable[[Value, Place, Place, Origin], list[Step]]


def share_memory(steps: list[Step], flow: Dataflow, copy: Copier) -> list[Step]:
    if flow.overwriter:
        steps = _with_writes_in_place(steps, flow, copy)
    if flow.replaced:
        steps = _with_inputs_replaced(steps, flow.placement, copy)
    _reuse_dead_operands(steps, flow)
    return steps


def _with_writes_in_place(steps: list[Step], flow: Dataflow, copy: Copier) -> list[Step]:
    placement, delivered = flow.placement, flow.delivered
    places, inputs = placement.places, set(placement.inputs)
    replacing = {given: root for root, given in flow.replaced.items()}
    read_later = delivered | (inputs - replacing.keys())
    homes: dict[Value, Value] = {}
    backwards: list[Step] = []
    for step in reversed(steps):
        backwards.append(step)
        if (write := step.nodes[-1]).op is WRITE:
            array, result = write.inputs[0], write.outputs[0]
            old, new = places[array], places[result]
            home = homes.get(new.root, new.root)
            is_free = old.root not in read_later and _fills_alike(placement, array.shape, old, new)
            if old.root in inputs:
                is_free = is_free and (home not in delivered or home is replacing[old.root])
            if not (is_free and _reads_safely(step, flow)):
                backwards += reversed(copy(array, old, new, write.origin))
            elif old.root in inputs:
                homes[home] = old.root
            else:
                homes[old.root] = home
        read_later.update(place.root for place in step.inputs)
    _move(backwards, {root: homes.get(home, home) for root, home in homes.items()})
    return backwards[::-1]


def _with_inputs_replaced(steps: list[Step], placement: Placement, copy: Copier) -> list[Step]:
    first_write: dict[Value, int] = {}
    last_read: dict[Value, int] = {}
    for at, step in enumerate(steps):
        last_read.update({place.root: at for place in step.inputs})
        for place in step.outputs:
            first_write.setdefault(place.root, at)
    homes: dict[Value, Value] = {}
    copies: list[Step] = []
    for value, given in placement.replacements.items():
        new, old = placement.places[value], placement.places[given]
        if new.root not in first_write:
            continue  # It is empty, or has been written in place.
        at, last = first_write[new.root], last_read.get(given, -1)
        is_free = last < at or (last == at and _maps_in_place(steps[at], given, new.root))
        if is_free and _fills_alike(placement, value.shape, new, old):
            homes[new.root] = given
        else:
            copies += copy(value, new, old, steps[at].nodes[-1].origin)
    _move(steps, homes)
    return steps + copies


def _reuse_dead_operands(steps: list[Step], flow: Dataflow) -> None:
    """A large result takes the memory of an intermediate that its kernel is the last to read."""
    able = [(at, step) for at, step in enumerate(steps) if step.kernel.in_place]
    able = [(at, step) for at, step in able if any(bytes_of(y.root) >= LARGE for y in step.outputs)]
    if not able:
        return
    uses = [
        (place.root, at) for at, step in enumerate(steps) for place in step.inputs + step.outputs
    ]
    first, last = dict(reversed(uses)), dict(uses)
    inputs, homes = set(flow.placement.inputs), dict[Value, Value]()
    for at, step in reversed(able):
        taken: set[Value] = set()
        for pair in step.kernel.in_place:
            old, new = ((step.inputs + step.outputs)[each].root for each in pair)
            is_free = last[old] == at == first[new] and old not in flow.delivered
            is_free = is_free and inputs.isdisjoint((old, new)) and taken.isdisjoint((old, new))
            if is_free and _is_allowed(step, old, new, flow):
                homes[old] = homes.get(new, new)
                taken |= {old, new}
    _move(steps, homes)


def _is_allowed(step: Step, old: Value, new: Value, flow: Dataflow) -> bool:
    """Whether the kernel lets each of its operands in one block be each of those in the other."""
    reads, writes = (
        [(at, *operand) for at, operand in enumerate(step.operands) if operand[1].root is root]
        for root in (old, new)
    )
    return old.dtype is new.dtype and all(
        (source, target) in step.kernel.in_place
        and _fills_alike(flow.placement, shape, read, written)
        for (source, shape, read), (target, _, written) in itertools.product(reads, writes)
    )


def _move(steps: Collection[Step], homes: Mapping[Value, Value]) -> None:
    for step in steps:
        for places in (step.inputs, step.outputs):
            places[:] = [x._replace(root=homes[x.root]) if x.root in homes else x for x in places]


def _fills_alike(placement: Placement, shape: Shape, first: Place, second: Place) -> bool:
    """Whether either place can stand in for the other. One of them is known to be dense."""
    return (
        first.root.size == second.root.size
        and placement.layout(first).alignment == placement.layout(second).alignment
        and _is_same(shape, first, second)
    )


def _is_same(shape: Shape, first: Place, second: Place) -> bool:
    return first.offset == second.offset and same_strides(shape, first.strides, second.strides)


def _reads_safely(step: Step, flow: Dataflow) -> bool:
    """Of the array that it writes to."""
    *others, write = step.nodes
    reads = [(node, x) for node in others for x in node.arrays]
    reads += [(write, x) for x in write.arrays[1:]]
    return all(
        flow.placement.is_safe_to_read(x, write)
        and (node.op is not LOAD or x is not node.inputs[0])
        for node, x in reads
        if flow.root(x) is flow.root(write.inputs[0])
    )


def may_overwrite(step: Step, old: Value, new: Value) -> bool:
    """Whether the step could write all of `new` in the memory of `old`, which it reads."""
    written = zip(step.region.graph.outputs, step.outputs, strict=True)
    return (
        step.backend in BUILT_IN  # The contract asks no other to allow it.
        and not step.members
        and (old.size, old.dtype) == (new.size, new.dtype)
        and any(place.root is new and y.size == new.size for y, place in written)
        and any(place.root is old for place in step.inputs)
        and _maps_in_place(step, old, new)
    )


def _maps_in_place(step: Step, old: Value, new: Value) -> bool:
    """Whether each of its points reads of `old` just what it writes of `new`."""
    graph = step.region.graph
    indexed = {node.inputs[0] for node in step.nodes if node.op is LOAD}
    reads = [each for each in zip(graph.inputs, step.inputs, strict=True) if each[1].root is old]
    writes = [each for each in zip(graph.outputs, step.outputs, strict=True) if each[1].root is new]
    is_a_map = all(map(is_elementwise, step.nodes))
    return (is_a_map or _only_meets_totals(step, {x for x, _ in reads})) and all(
        x not in indexed and x.shape == y.shape and _is_same(y.shape, read, written)
        for (x, read), (y, written) in itertools.product(reads, writes)
    )


def _only_meets_totals(step: Step, values: set[Value]) -> bool:
    """Whether they are read once for each total, when it is known, as a running mean is."""
    nodes = step.region.graph.nodes
    shapes = {node.outputs[0].shape for node in nodes if isinstance(node.op, Reduction)}
    if step.backend not in BUILT_IN or len(shapes) != 1 or {x.shape for x in values} != shapes:
        return False
    for node in nodes:
        if not values.isdisjoint(node.arrays):
            if not node.pointwise or node.outputs[0].shape not in shapes:
                return False
            values = values.union(node.outputs)
    return True
