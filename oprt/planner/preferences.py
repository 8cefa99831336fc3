"""The layouts that later nodes would like, where following an input's would cost them."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from oprt.graph.indexing import LOAD
from oprt.graph.ir import Node, Value
from oprt.graph.primitives import Reduction, Reshaping, View
from oprt.planner.wishes import order_beneath

WORTH_A_LAUNCH = 2**18  # Elements, from which a transposing copy is quicker than strided rows.


class Preferences:
    """Few graphs have a transposed array, so each is worked out only when it is asked for."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._nodes = nodes

    @functools.cached_property
    def in_rows(self) -> set[Value]:
        """The values that lead, point by point, to a layer's matmul or to its epilogue.

        Their last axis had better be innermost. Otherwise one transposed input, such as an image's
        patches, would set the layout of a whole model's residual stream.
        """
        products = {y for node in self._nodes if node.op.contracted_axes for y in node.outputs}
        for node in self._nodes:
            if node.pointwise and not products.isdisjoint(_full_inputs(node)):
                products.update(node.outputs)
        found: set[Value] = set()
        for node in reversed(self._nodes):
            if node.op.contracted_axes and node.inputs[0].ndim > 2 == node.inputs[1].ndim:
                found.add(node.inputs[0])
            elif node.pointwise and (node.outputs[0] in products or node.outputs[0] in found):
                found.update(node.outputs, _full_inputs(node))
        return found

    @functools.cached_property
    def normalised(self) -> set[Value]:
        """The large ones of those that a norm reads. Its kernel cannot transpose through tiles."""
        found: set[Value] = set()
        for node in reversed(self._nodes):
            if isinstance(node.op, Reduction):
                (x,), axes = node.inputs, node.attributes["axis"]
                is_a_norms = axes == (x.ndim - 1,) and x.size >= WORTH_A_LAUNCH
                found.update([x] if is_a_norms and self._is_of_a_layer(x) else ())
            elif node.pointwise and node.outputs[0] in found:
                found.update(_full_inputs(node))
            elif node.op is LOAD and node.outputs[0] in found:
                x, y = node.inputs[0], node.outputs[0]
                found.update([x] if x.shape[-1:] == y.shape[-1:] and x.size <= y.size else ())
        return found

    def _is_of_a_layer(self, x: Value) -> bool:
        """Whether it or its formula's inputs are `in_rows`, as a norm's squares are."""
        producer = self._producers.get(x)
        return x in self.in_rows or bool(producer and self.in_rows.intersection(producer.arrays))

    @functools.cached_property
    def _producers(self) -> dict[Value, Node]:
        return {y: node for node in self._nodes for y in node.outputs}

    @functools.cached_property
    def before_reshapes(self) -> dict[Value, Sequence[int]]:
        """For a value that is transposed and then reshaped, the order in which both are views."""
        orders: dict[Value, Sequence[int]] = {}
        for reshape in (node for node in self._nodes if isinstance(node.op, Reshaping)):
            node = self._producers.get(reshape.inputs[0])
            is_moved = node and isinstance(node.op, View) and not isinstance(node.op, Reshaping)
            if node and is_moved and (order := order_beneath(node, range(reshape.inputs[0].ndim))):
                orders[node.inputs[0]] = order
        return orders


def _full_inputs(node: Node) -> list[Value]:
    return [x for x in node.arrays if x.shape == node.outputs[0].shape]
