"""An inline activation is worked out again for its gradient, and its intermediates are not kept.

Where both passes are one graph, the gradient reads values from the middle of the formula. The
forward matmul's epilogue would have to store them all, and the backward one to load them.

In a deep model the activation itself is not kept either. The next layer's weight gradient needs it
much later, and by then a kernel reads the pre-activation anyway, and can write it again.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

from oprt.graph.ir import Node, Value
from oprt.planner.buffers import LARGE, bytes_of
from oprt.planner.dataflow import Dataflow
from oprt.planner.epilogue_regions import LONG_WAIT

MAX_FORMULA = 32  # Nodes.


def rematerialize(flow: Dataflow, anchors: Container[Node]) -> dict[Value, Value]:
    """Changes the placement's nodes, and gives each value that is repeated, with its copy."""
    walk = _Walk(flow)
    for node in flow.placement.nodes:
        if node in anchors:
            node = walk.anchor(node)
        elif node.pointwise and not node.origin.backend:
            node = walk.pointwise(node)
        walk.nodes.append(node)
    flow.placement.nodes = walk.nodes
    if walk.copies:
        flow.placement.drop_unread()
    return walk.copies


class _Walk:
    """Its public methods give the node to run in the place of one."""

    def __init__(self, flow: Dataflow) -> None:
        self.nodes: list[Node] = []
        self.copies: dict[Value, Value] = {}
        self._flow = flow
        self._lengths: dict[Value, int] = {}  # Of the formula so far, for each pre-activation.
        self._sources: dict[Value, Value] = {}  # The pre-activation that a value depends on alone.
        self._gates: dict[Value, list[Value]] = {}  # Those of a product such as act(h) * u.
        self._consumed: set[Value] = set()  # Those whose activation has gone into the next anchor.
        self._anchors = 0  # How many it has passed.
        self._last_read: dict[Value, int] = {}  # By an anchor, in that count.

    def pointwise(self, node: Node) -> Node:
        flow, sources, result = self._flow, self._sources, node.outputs[0]
        if self._consumed and any(map(self._is_late, node.arrays)):
            inputs = (self._again(x) if self._is_late(x) else x for x in node.inputs)
            return replace(node, inputs=tuple(inputs))
        read = {sources.get(x, x) for x in node.arrays if x.size == result.size}
        if len(node.outputs) > 1 or not read:
            return node
        if len(read) > 1:
            self._gates[result] = [sources[x] for x in node.arrays if x in sources]
            return node
        (source,) = read
        is_open = self._lengths.get(source, MAX_FORMULA) < MAX_FORMULA
        if is_open and source not in self._consumed and source not in flow.overwriter:
            if flow.readers[source] == [node]:  # As a bias is.
                self._lengths[result] = 0
            else:
                sources[result] = source
                self._lengths[source] += 1
        return node

    def anchor(self, node: Node) -> Node:
        self._lengths[node.outputs[0]], self._anchors = 0, self._anchors + 1
        places, stand_ins = self._flow.placement.places, {}
        for x in node.arrays:
            root = self._flow.root(x)
            own = [self._sources[root]] if root in self._sources else self._gates.get(root, ())
            self._consumed.update(own)
            is_dropped = own and (root in self.copies or self._is_better_dropped(root, node))
            if is_dropped and places[self._again(root)].strides == places[root].strides:
                stand_ins[x] = view = Value(x.shape, x.dtype)
                places[view] = places[x]._replace(root=self.copies[root])
            self._last_read[root] = self._anchors
        inputs = tuple(stand_ins.get(x, x) for x in node.inputs)
        return replace(node, inputs=inputs) if stand_ins else node

    def _is_better_dropped(self, activation: Value, reader: Node) -> bool:
        """Whether it is large, has long been idle, and comes from values that are kept anyway."""
        flow, wait = self._flow, self._anchors - self._last_read.get(activation, self._anchors)
        if wait < LONG_WAIT or bytes_of(activation) < LARGE or activation in flow.delivered:
            return False
        needed = (flow.root(self._sources.get(x, x)) for x in flow.producer[activation].arrays)
        return all(flow.position[flow.readers[x][-1]] > flow.position[reader] for x in needed)

    def _is_late(self, value: Value) -> bool:
        return self._sources.get(value) in self._consumed and not self._flow.is_stored_anyway(value)

    def _again(self, value: Value) -> Value:
        if value not in self.copies:
            node, copy = self._flow.producer[value], self._flow.placement.twin_of(value)
            inputs = tuple(self._again(x) if x in self._sources else x for x in node.inputs)
            self.nodes.append(replace(node, inputs=inputs, outputs=(copy,)))
            self.copies[value] = copy
        return self.copies[value]
