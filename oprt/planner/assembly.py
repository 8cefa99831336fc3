"""Concatenations that launch nothing, since each part is computed straight into its window.

Attention's three gradients are joined so, for the matmuls of a layer that gave q, k and v at once.
"""

from __future__ import annotations

from collections import defaultdict

from oprt.graph.ir import Graph, Node, Value
from oprt.graph.primitives import Concatenation, View
from oprt.layout import Strides, is_dense, memory_order, reshaped_strides


def assemblies(graph: Graph) -> dict[Node, list[Value]]:
    """Each such node, with the computed values that its parts are views of.

    It would otherwise copy what a matmul or the like has stored, for a reader that needs memory.
    """
    if not (joins := [node for node in graph.nodes if isinstance(node.op, Concatenation)]):
        return {}
    producers = graph.producers
    readers: dict[Value, list[Node | None]] = defaultdict(list, {y: [None] for y in graph.outputs})
    for node in graph.nodes:
        for value in node.arrays:
            readers[value].append(node)

    def private_base(value: Value) -> Value | None:
        while len(readers[value]) == 1 and (node := producers.get(value)):
            if not isinstance(node.op, View):
                return value if node.pointwise or _stores(node) else None
            if node.inputs[0].size != value.size:
                break
            value = node.inputs[0]
        return None

    def must_be_stored(value: Value) -> bool:
        return any(
            node is None
            or node.op.is_matmul
            or (isinstance(node.op, View) and must_be_stored(node.outputs[0]))
            for node in readers[value]
        )

    found = {}
    for node in joins:
        bases = [base for part in node.inputs if (base := private_base(part)) is not None]
        fills = sum(base.size for base in bases) == node.outputs[0].size
        is_whole = fills and len(bases) == len(node.inputs) and all(base.size for base in bases)
        is_copied = any(_stores(producers[base]) for base in bases)
        if is_whole and is_copied and must_be_stored(node.outputs[0]):
            found[node] = bases
    return found


def strides_beneath(
    part: Value, strides: Strides, base: Value, base_strides: Strides, wanted: Strides
) -> Strides | None:
    """Those that `base` needs, for its view `part` to have the `wanted` ones."""
    if not is_dense(part.shape, strides):
        return None
    # In memory order, one is a reshape of the other.
    order, base_order = memory_order(part.shape, strides), memory_order(base.shape, base_strides)
    steps = reshaped_strides(
        tuple(part.shape[axis] for axis in order),
        tuple(wanted[axis] for axis in order),
        tuple(base.shape[axis] for axis in base_order),
    )
    return steps and tuple(steps[base_order.index(axis)] for axis in range(base.ndim))


def _stores(node: Node) -> bool:
    """Whether its kernel is no loop that could have done the joining too."""
    return node.op.is_matmul or (len(node.outputs) > 1 and not node.pointwise)
