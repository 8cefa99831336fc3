"""Decides where each value lies. Views disappear here, and copies appear where one cannot do."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from oprt.graph.ir import Graph, Node, Origin, Scalar, Value
from oprt.graph.primitives import View, copy_node
from oprt.layout import (
    Layout,
    Strides,
    alignment_of,
    dense_strides,
    is_dense,
    memory_order,
    same_strides,
)


class Place(NamedTuple):
    """A value lies in the memory of `root`, from `offset` elements in."""

    root: Value
    strides: Strides
    offset: int = 0


class Placement:
    """`nodes` are those that run. Each of `outputs` fills memory that nothing else shares."""

    def __init__(
        self, graph: Graph, inputs: Sequence[Layout], outs: Sequence[Layout] | None
    ) -> None:
        self.nodes: list[Node] = []
        self.places: dict[Value, Place] = {}
        self._alignments: dict[Value, int] = {}
        self._origins = {value: node.origin for node in graph.nodes for value in node.outputs}
        self._imposed = dict(zip(graph.outputs, outs, strict=True)) if outs else {}
        self._computed: set[Value] = set()
        for value, layout in zip(graph.inputs, inputs, strict=True):
            self._own(value, layout)
        for node in graph.nodes:
            self._place(node)
        wanted: Sequence[Layout | None] = outs or [None] * len(graph.outputs)
        self.outputs = list(map(self._deliver, graph.outputs, wanted))
        self._drop_unread()

    def _drop_unread(self) -> None:
        """An empty result needs no node, and so may leave the nodes before it with no reader."""
        live, kept = {self.places[value].root for value in self.outputs}, []
        for node in reversed(self.nodes):
            if any(value.size and value in live for value in node.outputs):
                kept.append(node)
                live.update(self.places[value].root for value in node.arrays)
        self.nodes = kept[::-1]

    def layout(self, place: Place) -> Layout:
        offset = place.offset * place.root.dtype.itemsize
        return Layout(place.strides, alignment_of(self._alignments.get(place.root, 0), offset))

    def _own(self, value: Value, layout: Layout) -> None:
        self.places[value] = Place(value, layout.strides)
        self._alignments[value] = layout.alignment

    def _place(self, node: Node) -> None:
        result = node.outputs[0]
        if isinstance(node.op, View) and isinstance(node.inputs[0], Scalar):
            self._run(copy_node(node.inputs[0], result, node.origin))
        elif isinstance(node.op, View):
            self._place_view(node, node.op, node.inputs[0])
        else:
            self._run(node, self._natural_order(node))

    def _place_view(self, node: Node, op: View, x: Value) -> None:
        place = self.places[x]
        view = op.strides_rule(x, place.strides, **node.attributes)
        if view is None:
            self._place_view(node, op, self._copy(x, node.origin))
        else:
            self.places[node.outputs[0]] = Place(place.root, view[0], place.offset + view[1])

    def _natural_order(self, node: Node) -> list[int] | None:
        """A pointwise result follows the memory order of a full-sized input, a dense one first."""
        shape = node.outputs[0].shape
        strides = [self.places[v].strides for v in node.arrays if v.shape == shape]
        if not node.pointwise or not strides:
            return None
        return memory_order(shape, max(strides, key=lambda each: is_dense(shape, each)))

    def _run(self, node: Node, order: list[int] | None = None) -> None:
        for value in node.outputs:
            self._own(value, self._imposed.get(value) or Layout(dense_strides(value.shape, order)))
        self._computed.update(node.outputs)
        self.nodes.append(node)

    def _copy(self, value: Value, origin: Origin, layout: Layout | None = None) -> Value:
        copy = Value(value.shape, value.dtype)
        if layout:
            self._imposed[copy] = layout
        self._run(copy_node(value, copy, origin))
        return copy

    def _deliver(self, value: Value, out: Layout | None) -> Value:
        if not self._can_deliver(value, out):
            value = self._copy(value, self._origins.get(value) or Origin("Identity"), out)
        root = self.places[value].root
        self._computed.remove(root)  # No second output may share it.
        if out:
            self._alignments[root] = out.alignment
        return value

    def _can_deliver(self, value: Value, out: Layout | None) -> bool:
        """Whether the memory that `value` is computed in can be the caller's result."""
        if isinstance(value, Scalar) or self.places[value].root not in self._computed:
            return False
        root, strides, _ = self.places[value]
        if root in self._imposed:
            return root is value and self._imposed[root] == out
        fills_root = value.size == root.size and is_dense(value.shape, strides)
        return fills_root and (not out or same_strides(value.shape, strides, out.strides))
