"""The memory orders that backends and the caller ask for, carried back to where values are made."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

from oprt.graph.indexing import LOAD, axes_followed
from oprt.graph.ir import Node, Value
from oprt.graph.primitives import Concatenation, Reshaping, View, permutation_of
from oprt.layout import Layout, dense_strides, memory_order, reshaped_strides

Order = Sequence[int]  # The axes, outermost first.
Orders = Mapping[Value, Order]


class Wishes:
    """`asked` has each node's backend's. A `firm` one is for a value, or for a view of all of it.

    The kernel that computes such a value writes it in that order, and so saves a copy.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        orders_wanted: Callable[[Node], Orders],
        imposed: Mapping[Value, Layout],
    ) -> None:
        self._nodes = nodes
        self._views = {node.outputs[0]: node for node in nodes if isinstance(node.op, View)}
        computing = (node for node in nodes if not isinstance(node.op, View))
        self.asked = {node: orders for node in computing if (orders := orders_wanted(node))}
        self.firm: dict[Value, Order] = {}
        for orders in self.asked.values():
            for value, order in orders.items():
                self._insist(value, order)
        for value, (strides, _) in imposed.items():
            self._insist(value, memory_order(value.shape, strides))

    def _insist(self, value: Value, order: Order | None) -> None:
        while order and self.firm.setdefault(value, order) is order and value in self._views:
            view = self._views[value]
            value, order = view.inputs[0], order_beneath(view, order)

    def beneath(self, view: Node) -> Order | None:
        """For a copy of its input, where that cannot be viewed as it lies."""
        order = self.firm.get(result := view.outputs[0]) or self.loose.get(result)
        return order and order_beneath(view, order)

    def for_image(self, load: Node) -> Order | None:
        """For a smaller image that it spreads out, which is better transposed before than after."""
        x, y = load.inputs[0], load.outputs[0]
        is_spread = x.ndim == y.ndim and x.size < y.size and None in load.attributes["axes"]
        if not (self.firm and is_spread and axes_followed(load)):
            return None
        return self.loose.get(y) or self._point_by_point.get(y)

    @functools.cached_property
    def _point_by_point(self) -> Orders:
        found = dict(self.firm)
        for node in reversed(self._nodes):
            if node.pointwise and (order := found.get(y := node.outputs[0])):
                found.update({x: order for x in node.arrays if x.shape == y.shape})
        return found

    @functools.cached_property
    def loose(self) -> Orders:
        """For all that leads to a backend's operand. It decides where a node's inputs do not."""
        found: dict[Value, Order] = {}
        for node in reversed(self._nodes if self.asked else ()):
            result, orders = node.outputs[0], self.asked.get(node, {})
            if order := not orders and found.get(result):
                if isinstance(node.op, View) and (x := node.inputs[0]).size == result.size:
                    orders = {x: beneath} if (beneath := order_beneath(node, order)) else {}
                elif node.pointwise:
                    orders = {x: order for x in node.arrays if x.shape == result.shape}
                elif node.op is LOAD or isinstance(node.op, Concatenation | View):
                    orders = {x: order for x in node.arrays if x.ndim == result.ndim}
            found.update(orders)
        return found


def order_beneath(view: Node, order: Order) -> Order | None:
    """That in which a reshape's or a transpose's input must lie, for its result to have `order`."""
    (x,), (y,) = view.inputs, view.outputs
    if x.size != y.size or not x.ndim:
        return None
    if isinstance(view.op, Reshaping):
        strides = reshaped_strides(y.shape, dense_strides(y.shape, order), x.shape)
        return strides and memory_order(x.shape, strides)
    axes = permutation_of(view)
    return axes and [axes[at] for at in order]
