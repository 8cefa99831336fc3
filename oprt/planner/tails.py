"""What could join a matrix product in one kernel."""

from __future__ import annotations

import heapq
from collections.abc import Container, Iterator
from dataclasses import replace

from oprt.graph.ir import Node, Value
from oprt.layout import broadcast_strides, collapse
from oprt.planner.dataflow import Dataflow

MAX_TAIL = 16


def tail_of(product: Node, flow: Dataflow, taken: Container[Node]) -> list[Node]:
    """The pointwise ops that follow a product, up to the first other use of any of their results.

    Any prefix can therefore run in the place of its last node.
    """
    nodes, waiting, node = [product], list[int](), product
    results: set[Value] = set()
    while len(nodes) <= MAX_TAIL:
        for value in node.outputs:
            results.add(value)
            for reader in flow.readers[value]:
                heapq.heappush(waiting, flow.position[reader])
        while waiting and waiting[0] <= flow.position[node]:
            heapq.heappop(waiting)
        if not waiting:
            break
        node = flow.placement.nodes[waiting[0]]
        fits = node.pointwise and node.outputs[0].shape == product.outputs[0].shape
        same_backend = node.origin.backend == product.origin.backend
        if not (fits and same_backend) or node in taken or flow.views_any(node.arrays, results):
            break
        nodes.append(node)
    return nodes[1:]


def sums_beside(
    product: Node, flow: Dataflow, taken: Container[Node]
) -> Iterator[tuple[Node, Node]]:
    """Sums of an operand along the contracted axis, as a bias's gradient is beside a weight's.

    Each comes with its restatement on the operand itself.
    """
    for axis, operand in zip((1, 0), product.inputs, strict=True):
        for node in (
            flow.sums[flow.root(operand)][:MAX_TAIL] if product.outputs[0].ndim == 2 else ()
        ):
            if node in taken or node.origin.backend not in (None, product.origin.backend):
                continue
            alike = _walk(flow, node.inputs[0], node.attributes["axis"]) == _walk(
                flow, operand, (axis,)
            )
            first_use = min((flow.position[r] for r in flow.readers[node.outputs[0]]), default=None)
            if alike and (first_use is None or first_use > flow.position[product]):
                attributes = {**node.attributes, "axis": (axis,)}
                yield node, replace(node, inputs=(operand,), attributes=attributes)


def _walk(flow: Dataflow, value: Value, folded: tuple[int, ...]) -> object:
    """The elements that a sum over `folded` reads, however the axes are split."""
    place = flow.placement.places[value]
    strides = [broadcast_strides(value.shape, place.strides, value.ndim)]
    kept = [axis for axis in range(value.ndim) if axis not in folded]
    return (
        place.offset,
        collapse(value.shape, strides, kept),
        collapse(value.shape, strides, folded),
    )
