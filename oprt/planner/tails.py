"""What could join a matrix product in one kernel."""

from __future__ import annotations

import heapq
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace

from oprt.graph.ir import Node, Value
from oprt.layout import broadcast_strides, collapse
from oprt.planner.dataflow import Dataflow

MAX_TAIL = 16


def with_tails_drawn_up(flow: Dataflow) -> list[Node]:
    """The nodes, with each that combines a product's tail with earlier results right behind it.

    A gradient is traced between other products, which would cut its tail short.
    """
    places: dict[Node, tuple[int, ...]] = {}
    in_a_tail: set[Node] = set()
    for node, position in flow.position.items():
        producers = list(filter(None, (flow.producer.get(flow.root(v)) for v in node.arrays)))
        last = max(producers, key=places.__getitem__, default=None)
        places[node] = (position,)
        if last and last in in_a_tail and node.pointwise:
            if len(set(node.arrays)) > 1 or flow.position[last] == position - 1:
                places[node] = (places[last][0], position)
                in_a_tail.add(node)
        elif node.builtin == "MatMul":
            in_a_tail.add(node)
    return sorted(places, key=places.__getitem__)


def with_tail(products: Sequence[Node], flow: Dataflow, taken: Container[Node]) -> list[Node]:
    """Products and the pointwise ops that follow, up to the first other use of any result.

    Any prefix can therefore run in the place of its last node.
    """
    first, nodes = products[0], list[Node]()
    waiting = [flow.position[product] for product in products]
    results: set[Value] = set()
    while waiting and len(nodes) <= MAX_TAIL:
        node = flow.placement.nodes[heapq.heappop(waiting)]
        if nodes and node is nodes[-1]:
            continue
        fits = node.pointwise or node in products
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


def gated_layer(product: Node, flow: Dataflow, taken: Container[Node]) -> list[Node] | None:
    """With a later product of the same x, if their tails meet, as in act(x @ v) * (x @ w)."""
    a, own = product.inputs[0], set(with_tail([product], flow, taken))
    for twin in flow.readers[flow.root(a)][:MAX_TAIL]:
        is_twin = twin.builtin == "MatMul" and twin.inputs[0] is a and twin is not product
        if is_twin and twin not in taken and flow.position[twin] > flow.position[product]:
            nodes = with_tail([product, twin], flow, taken)
            if own.intersection(with_tail([twin], flow, taken), nodes):
                return nodes
    return None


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
