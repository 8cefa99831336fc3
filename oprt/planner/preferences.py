"""The memory order of each result: an input's, unless that would cost a later node."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from oprt.affine import offset_of
from oprt.graph.indexing import LOAD, axes_followed, from_positions, is_elementwise
from oprt.graph.ir import Node, Value
from oprt.graph.primitives import Concatenation, Reduction, Reshaping, View
from oprt.layout import Shape, Strides, dense_strides, is_dense, memory_order, reshaped_strides
from oprt.planner.places import Place
from oprt.planner.wishes import Order, Wishes, order_beneath

WORTH_A_LAUNCH = 2**18  # Elements, from which a transposing copy is quicker than strided rows.


class Preferences:
    """Few graphs have a transposed array, so its costs are worked out only when one does."""

    def __init__(
        self, nodes: Sequence[Node], places: Mapping[Value, Place], wishes: Wishes
    ) -> None:
        self._nodes, self._places, self._wishes = nodes, places, wishes
        self._unordered = from_positions(nodes)
        self._reshapes = {n.inputs[0]: n for n in nodes if isinstance(n.op, Reshaping)}

    def result_orders(self, node: Node) -> Sequence[Order | None]:
        if rule := node.op.layout_rule:
            return rule(*(memory_order(x.shape, self._places[x].strides) for x in node.arrays))
        if not (is_elementwise(node) or isinstance(node.op, Concatenation | Reduction)):
            return [None] * len(node.outputs)
        firm, order = self._wishes.firm, self._order_followed(node)
        return [firm.get(y) or self._unless_copied(y, order) for y in node.outputs]

    def _unless_copied(self, y: Value, order: Order | None) -> Order | None:
        """None, if a reshape of y would then need a copy."""
        if order and y in self._reshapes:
            return order if self.suits_reshape(y, dense_strides(y.shape, order)) else None
        return order or None

    def _order_followed(self, node: Node) -> Order | None:
        """That of its full-sized inputs. Where they differ, a wish decides, or else a dense one."""
        result, rank = node.outputs[0], node.outputs[0].ndim
        if node.op is LOAD:
            axes, own = axes_followed(node), self._places[node.inputs[0]].strides
            strides = [offset_of(axes, own, rank).steps] if axes else []
        else:
            full = _full_inputs(node) if node.pointwise else node.arrays
            strides = [
                self._places[x].strides for x in full if x.ndim == rank and x not in self._unordered
            ]
        order, is_unanimous = _order_of(result.shape, *strides)
        if not is_unanimous and result in self._wishes.loose:
            return self._wishes.loose[result]
        is_transposed = order and order[-1] != rank - 1
        if isinstance(node.op, Concatenation):
            order = order if is_unanimous and is_transposed else None
            return self._before_reshapes.get(result, order)
        return None if is_transposed and result in self._in_rows else order

    def suits_reshape(self, value: Value, strides: Strides) -> bool:
        """If not, the kernel that computes it had better do the copy that would follow."""
        if (reshape := self._reshapes.get(value)) is None:
            return True
        return reshaped_strides(value.shape, strides, reshape.outputs[0].shape) is not None

    @functools.cached_property
    def _in_rows(self) -> set[Value]:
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
        """Whether it or its formula's inputs are `_in_rows`, as a norm's squares are."""
        producer = self._producers.get(x)
        return x in self._in_rows or bool(producer and self._in_rows.intersection(producer.arrays))

    @functools.cached_property
    def _producers(self) -> dict[Value, Node]:
        return {y: node for node in self._nodes for y in node.outputs}

    @functools.cached_property
    def _before_reshapes(self) -> dict[Value, Order]:
        """For a value that is transposed and then reshaped, the order in which both are views."""
        orders: dict[Value, Order] = {}
        for reshape in (node for node in self._nodes if isinstance(node.op, Reshaping)):
            node = self._producers.get(reshape.inputs[0])
            is_moved = node and isinstance(node.op, View) and not isinstance(node.op, Reshaping)
            if node and is_moved and (order := order_beneath(node, range(reshape.inputs[0].ndim))):
                orders[node.inputs[0]] = order
        return orders


@functools.lru_cache(maxsize=1024)
def _order_of(shape: Shape, *operands: Strides) -> tuple[Order | None, bool]:
    """With whether all that vary along every axis have it, and some do."""
    best = max(operands, key=functools.partial(is_dense, shape), default=None)
    whole = [
        each for each in operands if all(a or n == 1 for a, n in zip(each, shape, strict=True))
    ]
    orders = {tuple(memory_order(shape, each)) for each in whole}
    best = whole[0] if len(orders) == 1 else best
    return None if best is None else memory_order(shape, best), len(orders) == 1


def _full_inputs(node: Node) -> list[Value]:
    return [x for x in node.arrays if x.shape == node.outputs[0].shape]
