"""Forms the regions of pointwise ops and reductions, in time linear in the graph.

Every group has a position, and reads only from groups at earlier ones. A node only ever moves
down to its first consumer, or up to just after its last producer, so no cycle can form.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from oprt.graph.ir import Node, Value
from oprt.graph.primitives import Reduction
from oprt.layout import Shape
from oprt.planner.placement import Placement

# Past these, a kernel takes long to compile and runs out of registers.
MAX_PRIMITIVES = 256
MAX_OPERANDS = 24
MAX_ROW_SWEPT_TWICE = 2**17  # A longer row is better split over many blocks, in two kernels.


class Dataflow:
    """Which nodes read and write each block of memory."""

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self.position = {node: at for at, node in enumerate(placement.nodes)}
        self.producer = {value: node for node in placement.nodes for value in node.outputs}
        self.delivered = set(map(self.root, placement.outputs))
        self.readers: dict[Value, list[Node]] = defaultdict(list)
        for node in placement.nodes:
            for root in dict.fromkeys(map(self.root, node.arrays)):
                self.readers[root].append(node)

    def root(self, value: Value) -> Value:
        return self.placement.places[value].root

    def inputs(self, nodes: Sequence[Node]) -> tuple[Value, ...]:
        inside = {value for node in nodes for value in node.outputs}
        return tuple(dict.fromkeys(v for node in nodes for v in node.arrays if v not in inside))

    def outputs(self, nodes: Sequence[Node]) -> tuple[Value, ...]:
        inside = set(nodes)
        return tuple(
            value
            for node in nodes
            for value in node.outputs
            if value in self.delivered or not inside.issuperset(self.readers[value])
        )

    def views_result_of(self, readers: Iterable[Node], writers: Iterable[Node]) -> bool:
        """Whether one reads the other's result through a view, for which it must be in memory."""
        written = {value for node in writers for value in node.outputs}
        return any(
            v not in written and self.root(v) in written for node in readers for v in node.arrays
        )


@dataclass(eq=False)
class Group:
    nodes: list[Node]
    position: int
    shape: Shape | None = None  # The index space; None if nothing may join.
    axes: tuple[int, ...] = ()

    @classmethod
    def of(cls, node: Node, position: int) -> Group:
        if isinstance(node.op, Reduction):
            return cls([node], position, node.inputs[0].shape, node.attributes["axis"])
        return cls([node], position, node.outputs[0].shape if node.pointwise else None)

    @property
    def total_shape(self) -> Shape:
        return tuple(1 if axis in self.axes else n for axis, n in enumerate(self.shape or ()))

    @property
    def can_sweep_again(self) -> bool:
        """Whether its reductions fold rows, which a block can revisit once it has their totals."""
        trailing = (self.shape or ())[self.axes[0] :]
        length = math.prod(trailing)
        return length <= MAX_ROW_SWEPT_TWICE and math.prod(self.total_shape[self.axes[0] :]) == 1


def _primitives(node: Node) -> int:
    return sum(map(_primitives, node.body.nodes)) if node.body else 1


class Fuser:
    def __init__(self, flow: Dataflow, settled: Iterable[Group]) -> None:
        self._flow = flow
        self._group_of = {node: group for group in settled for node in group.nodes}
        self._cost = {node: _primitives(node) for node in flow.position}

    def groups(self) -> list[Group]:
        """All groups, in an order in which they can run."""
        for node in reversed(self._flow.placement.nodes):
            if node not in self._group_of:
                self._sink(node)
        groups = sorted(set(self._group_of.values()), key=lambda group: group.position)
        last_reader: dict[Value, Group] = {}
        return [group for group in groups if not self._hoist(group, last_reader)]

    def _sink(self, node: Node) -> None:
        """Put a pointwise node in its first consumer's group, or else start a new one."""
        flow = self._flow
        consumers = {self._group_of[r] for value in node.outputs for r in flow.readers[value]}
        if node.pointwise and consumers:
            target = min(consumers, key=lambda group: group.position)
            # A smaller result is recomputed for each element, so it cannot be written out.
            private = len(consumers) == 1 and flow.delivered.isdisjoint(node.outputs)
            fits = private or node.outputs[0].shape in (target.shape, target.total_shape)
            if target.shape is not None and fits and self._can_share([node], target.nodes):
                target.nodes.insert(0, node)
                self._group_of[node] = target
                return
        self._group_of[node] = Group.of(node, flow.position[node])

    def _hoist(self, group: Group, last_reader: dict[Value, Group]) -> bool:
        """Merge a group into its last producer, or into a later group with the same input."""
        flow = self._flow
        inputs = flow.inputs(group.nodes)
        writers = [flow.producer.get(flow.root(value)) for value in inputs]
        producers = [self._group_of[node] for node in writers if node]
        earliest = max((producer.position for producer in producers), default=-1)
        siblings = [last_reader[v] for v in inputs if v in last_reader and v.shape == group.shape]
        home = group
        for target in (*producers, *siblings):
            if target.position >= earliest and self._can_merge(target, group, target in producers):
                target.nodes += group.nodes
                target.axes = target.axes or group.axes
                self._group_of.update(dict.fromkeys(group.nodes, target))
                home = target
                break
        last_reader.update(dict.fromkeys(inputs, home))
        return home is not group

    def _can_merge(self, target: Group, group: Group, depends: bool) -> bool:
        if target.shape is None or group.shape is None:
            return False
        if group.shape == target.shape:
            same_axes = not (target.axes and group.axes) or target.axes == group.axes
            fits = same_axes and not (depends and target.axes and not target.can_sweep_again)
        else:
            fits = not group.axes and group.shape == target.total_shape
        return fits and self._can_share(target.nodes, group.nodes)

    def _can_share(self, first: list[Node], second: list[Node]) -> bool:
        nodes, flow = first + second, self._flow
        return (
            first[0].origin.backend == second[0].origin.backend
            and sum(self._cost[node] for node in nodes) <= MAX_PRIMITIVES
            and len(flow.inputs(nodes)) + len(flow.outputs(nodes)) <= MAX_OPERANDS
            and not flow.views_result_of(second, first)
        )
