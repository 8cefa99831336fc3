"""Pointwise work that does not depend on an anchor, but is best done in its epilogue.

The gradient of `act(h) @ w` multiplies `dy @ w.T` by a slope, which is worked out from h. So is
`act(h)`, for the gradient of w. One kernel can read h once, and write both.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence

from oprt.graph.ir import Node, Value
from oprt.graph.op import MAX_PRIMITIVES
from oprt.planner.dataflow import Dataflow

MAX_SEARCHED = 64  # Nodes around one epilogue.


def side_branches(region: Sequence[Node], flow: Dataflow, taken: Container[Node]) -> list[Node]:
    """Nodes that can run in the place of the region's last, and make it read no more."""
    shape = region[0].outputs[0].shape
    epilogue = [node for node in region if node.pointwise]
    results = {value for node in region for value in node.outputs}

    def read_by(nodes: Sequence[Node]) -> list[Value]:
        inputs = (x for x in flow.inputs(nodes) if x.shape == shape and x not in results)
        return [x for x in inputs if x not in flow.from_positions]

    if not (read := read_by(epilogue)):
        return []
    near = _around(read, region, flow, taken)
    side = _movable(_computable(near, region, flow), region, flow)
    whole = [*region, *side]
    written = flow.outputs(side, inside=set(whole))
    is_lean = all(value in read or flow.is_stored_anyway(value) for value in written)
    fits = sum(node.primitives for node in whole) <= MAX_PRIMITIVES
    return side if is_lean and fits and _width(read_by(epilogue + side)) <= _width(read) else []


def _around(
    read: Sequence[Value], region: Sequence[Node], flow: Dataflow, taken: Container[Node]
) -> list[Node]:
    """The pointwise nodes of its shape that give or read these values, and their own neighbours."""
    shape, found, pending = read[0].shape, set[Node](), list(read)
    while pending and len(found) < MAX_SEARCHED:
        value = pending.pop()
        for node in filter(None, [flow.producer.get(value), *flow.readers[value][:MAX_SEARCHED]]):
            if node in found or node in taken or node in region or not node.pointwise:
                continue
            is_alike = node.outputs[0].shape == shape and not node.origin.backend
            if is_alike and node.outputs[0] not in flow.from_positions:
                found.add(node)
                pending += [x for x in (*node.arrays, *node.outputs) if x.shape == shape]
    return flow.in_order(found)


def _computable(near: Sequence[Node], region: Sequence[Node], flow: Dataflow) -> list[Node]:
    """Those that need only what is in memory by then. A norm's work stays in the norm's kernel."""
    end, shape = flow.position[region[-1]], region[0].outputs[0].shape
    at_hand = set(flow.inputs(region))
    barred = {value for node in region for value in node.outputs}
    computed, kept = set[Value](), list[Node]()
    for node in near:
        needed = [x for x in node.arrays if x not in computed]
        is_in_time = flow.position[node] < end or at_hand.issuperset(needed)
        is_plain = all(x.shape == shape or x.size in (1, *x.shape[-1:]) for x in needed)
        roots = set(map(flow.root, needed))
        if is_in_time and is_plain and barred.isdisjoint(roots) and computed.isdisjoint(roots):
            kept.append(node)
            computed.update(node.outputs)
            at_hand.update(needed)
        else:
            barred.update(node.outputs)
    return kept


def _movable(nodes: Sequence[Node], region: Sequence[Node], flow: Dataflow) -> list[Node]:
    """Those whose results it uses or would be stored anyway, and that nothing needs sooner."""
    end, inside = flow.position[region[-1]], set(region)
    for node in reversed(nodes):
        readers = [reader for value in node.outputs for reader in flow.readers[value]]
        is_wanted = not inside.isdisjoint(readers) or flow.is_stored_anyway(node.outputs[0])
        can_wait = all(
            reader.pointwise and not flow.views_any(reader.arrays, node.outputs)
            if reader in inside
            else flow.position[reader] > end
            for reader in readers
        )
        if is_wanted and can_wait:
            inside.add(node)
    return [node for node in nodes if node in inside]


def _width(values: Iterable[Value]) -> int:
    return sum(value.dtype.itemsize for value in values)
