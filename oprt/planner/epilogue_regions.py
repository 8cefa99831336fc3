"""What could share a kernel with an anchor: a node, such as a matmul, that takes an epilogue."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from oprt.backends.contract import Backend
from oprt.graph.ir import Node, Value
from oprt.layout import broadcast_strides, collapse
from oprt.planner.buffers import LARGE, bytes_of
from oprt.planner.dataflow import Dataflow
from oprt.planner.steps import Target

MAX_EPILOGUE = 16
LONG_WAIT = 12  # In anchors: more than lie between the two passes of a model's last layer.

Anchors = Mapping[Node, list[Backend]]  # Each with the backends that may take its epilogue.


def find_anchors(nodes: Iterable[Node], target: Target) -> Anchors:
    def takers(node: Node) -> list[Backend]:
        if node.op.takes_epilogue:
            return target.backends
        return [backend for backend in target.consulted_on(node) if backend.takes_epilogue(node)]

    return {node: some for node in nodes if not node.pointwise and (some := takers(node))}


def epilogues_behind_anchors(
    flow: Dataflow, anchors: Container[Node], late: Container[Value]
) -> list[Node]:
    """The nodes, with each that combines an epilogue with earlier results right behind it.

    A gradient is traced between other matmuls, which would cut its epilogue short. The pointwise
    work that it needs, such as a slope, moves up with it. `late` values, which are worked out
    again so as not to be kept, move only in that way.
    """
    places: dict[Node, tuple[int, ...]] = {}
    fused: set[Node] = set()
    awaited: dict[Node, Node | None] = {}  # For other pointwise nodes, what they must follow.

    def producers(node: Node) -> Iterator[Node]:
        return filter(None, map(flow.producer.get, map(flow.root, node.arrays)))

    def move_up(node: Node, anchor: int) -> None:
        pending = [node]
        while pending:
            if places[each := pending.pop()][0] > anchor:
                places[each] = (anchor, flow.position[each])
                pending += producers(each)

    for node, position in flow.position.items():
        places[node] = (position,)
        if node in anchors:
            fused.add(node)
        elif node.pointwise:
            fixed = [by for each in producers(node) if (by := awaited.get(each, each))]
            last = max(fixed, key=places.__getitem__) if fixed else None
            is_next = last in fused and node.outputs[0] not in late
            if (
                last
                and is_next
                and (len(set(node.arrays)) > 1 or flow.position[last] == position - 1)
            ):
                move_up(node, places[last][0])
                fused.add(node)
            else:
                awaited[node] = last
    return sorted(places, key=places.__getitem__)


def with_epilogue(anchors: Sequence[Node], flow: Dataflow, taken: Container[Node]) -> list[Node]:
    """Anchors and the pointwise ops that follow, up to the first other use of any result.

    Any prefix can therefore run in the place of its last node.
    """
    first, nodes = anchors[0], list[Node]()
    waiting = [flow.position[anchor] for anchor in anchors]
    results: set[Value] = set()
    while waiting and len(nodes) <= MAX_EPILOGUE:
        node = flow.placement.nodes[heapq.heappop(waiting)]
        if nodes and node is nodes[-1]:
            continue
        fits = node.pointwise or node in anchors
        alike = node.outputs[0].shape == first.outputs[0].shape
        alike = alike and node.origin.backend in (None, first.origin.backend)
        if not (fits and alike) or node in taken or flow.views_any(node.arrays, results):
            break
        nodes.append(node)
        results.update(node.outputs)
        for value in node.outputs:
            for reader in flow.readers[value]:
                heapq.heappush(waiting, flow.position[reader])
    return nodes


def before_later_anchors(nodes: list[Node], flow: Dataflow, anchors: Container[Node]) -> list[Node]:
    """An epilogue, up to where a later anchor's could go on, as in a sum of matmuls."""
    first = nodes[0]
    for at, node in enumerate(nodes):
        for other in filter(None, map(flow.producer.get, node.arrays)):
            is_later = other in anchors and flow.position[other] > flow.position[first]
            if (
                is_later
                and other.op is first.op
                and other.outputs[0].shape == node.outputs[0].shape
            ):
                return nodes[:at]
    return nodes


def before_reduced_work(
    nodes: list[Node], flow: Dataflow, taken: Container[Node], *, is_followed: bool
) -> list[Node]:
    """An epilogue, up to where an array would be stored for it or by it, but need not be.

    That is a product that is only summed, or a norm's result for an activation's gradient, where
    the epilogue `is_followed` by a kernel that could do its work.
    """
    ends = {value: at for at, node in enumerate(nodes, 1) for value in node.outputs}
    for node in nodes[1:]:
        result = node.outputs[0]
        others = [x for x in node.arrays if x.size == result.size and x not in ends]
        is_only_summed = result not in flow.delivered and flow.sums[result] == flow.readers[result]
        computed = (
            x for x in others if (by := flow.producer.get(x)) and by.pointwise and by not in taken
        )
        is_fed = any(flow.readers[x] == [node] and x not in flow.delivered for x in computed)
        if (others and is_only_summed) or (is_fed and is_followed):
            return nodes[: max(ends.get(x, 1) for x in node.arrays)]
    return nodes


def before_a_long_wait(nodes: list[Node], flow: Dataflow, anchors: Container[Node]) -> list[Node]:
    """An epilogue, up to where its anchor would keep larger operands alive than its result is.

    The gradient of a tied embedding starts as a matmul of the logits, and ends with the model.
    """
    first = nodes[0]
    if not (wait := anchors_of_a_long_wait(first, nodes[-1], flow, anchors)):
        return nodes
    end, roots = flow.position[wait[-1]], {*map(flow.root, first.arrays)} & flow.producer.keys()
    kept = sum(bytes_of(x) for x in roots if flow.position[flow.readers[x][-1]] < end)
    is_costly = kept >= bytes_of(first.outputs[0]) + LARGE
    return [node for node in nodes if flow.position[node] < end] if is_costly else nodes


def anchors_of_a_long_wait(
    first: Node, last: Node, flow: Dataflow, anchors: Container[Node]
) -> list[Node]:
    """The first LONG_WAIT between two nodes, or none if there are fewer."""
    between = (
        flow.placement.nodes[at] for at in range(flow.position[first] + 1, flow.position[last])
    )
    found = list(itertools.islice((node for node in between if node in anchors), LONG_WAIT))
    return found if len(found) == LONG_WAIT else []


def masks_for(nodes: Sequence[Node], flow: Dataflow) -> list[Node]:
    """The nodes that work out from positions what these read, so that it need not be stored."""
    if not flow.from_positions:
        return []
    found: set[Node] = set()
    pending = [x for node in nodes if node.pointwise for x in node.arrays]
    while pending and len(found) <= MAX_EPILOGUE:
        if (x := pending.pop()) in flow.from_positions and flow.producer[x] not in found:
            found.add(flow.producer[x])
            pending += flow.producer[x].arrays
    return [] if pending else flow.in_order(found)


def gated_layer(anchor: Node, flow: Dataflow, taken: Container[Node]) -> list[Node] | None:
    """With a later matmul of the same x, if their epilogues meet, as in act(x @ v) * (x @ w)."""
    if not anchor.op.contracted_axes:
        return None
    a = anchor.inputs[0]
    for twin in flow.readers[flow.root(a)][:MAX_EPILOGUE]:
        is_twin = twin.op is anchor.op and twin.inputs[0] is a and twin is not anchor
        if is_twin and twin not in taken and flow.position[twin] > flow.position[anchor]:
            nodes = with_epilogue([anchor, twin], flow, taken)
            own = set(with_epilogue([anchor], flow, taken))
            if own.intersection(with_epilogue([twin], flow, taken), nodes):
                return nodes
    return None


def sums_beside(
    anchor: Node, flow: Dataflow, taken: Container[Node]
) -> Iterator[tuple[Node, Node]]:
    """Sums of an operand along the contracted axis, as a bias's gradient is beside a weight's.

    Each comes with its restatement on the operand itself.
    """
    axes = anchor.op.contracted_axes if anchor.outputs[0].ndim == 2 else ()
    for axis, operand in zip((axis % 2 for axis in axes), anchor.inputs, strict=False):
        for node in flow.sums[flow.root(operand)][:MAX_EPILOGUE]:
            if node in taken or node.origin.backend not in (None, anchor.origin.backend):
                continue
            alike = _walk(flow, node.inputs[0], node.attributes["axis"]) == _walk(
                flow, operand, (axis,)
            )
            first_use = min((flow.position[r] for r in flow.readers[node.outputs[0]]), default=None)
            if alike and (first_use is None or first_use > flow.position[anchor]):
                attributes = {**node.attributes, "axis": (axis,)}
                yield node, replace(node, inputs=(operand,), attributes=attributes)


def _walk(flow: Dataflow, value: Value, reduced: tuple[int, ...]) -> object:
    """The elements that a sum over `reduced` reads, however the axes are split."""
    place = flow.placement.places[value]
    strides = [broadcast_strides(value.shape, place.strides, value.ndim)]
    kept = [axis for axis in range(value.ndim) if axis not in reduced]
    return (
        place.offset,
        collapse(value.shape, strides, kept),
        collapse(value.shape, strides, reduced),
    )
