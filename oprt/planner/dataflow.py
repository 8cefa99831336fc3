"""Which nodes read and write each block of memory."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Sequence

import numpy as np

from oprt.graph.indexing import WRITE, from_positions
from oprt.graph.ir import Node, Value
from oprt.graph.primitives import Moment, Reduction
from oprt.layout import Shape, Strides, memory_order
from oprt.planner.inlining import is_loop
from oprt.planner.layouts import Placement
from oprt.planner.preferences import WORTH_A_LAUNCH

MAX_SEARCHED = 32  # Nodes.


class Dataflow:
    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self.position = {node: at for at, node in enumerate(placement.nodes)}
        self.producer = {value: node for node in placement.nodes for value in node.outputs}
        self.delivered = set(map(self.root, placement.outputs))
        self.replaced = {self.root(y): given for y, given in placement.replacements.items()}
        self.readers: dict[Value, list[Node]] = defaultdict(list)
        self.sums: dict[Value, list[Node]] = defaultdict(list)  # The readers that are sums.
        self.overwriter: dict[Value, Node] = {}  # The last write that could take each one's memory.
        self.from_positions = from_positions(placement.nodes)
        for node in placement.nodes:
            if node.op is WRITE:
                self.overwriter[self.root(node.inputs[0])] = node
            elif isinstance(node.op, Reduction) and _is_sum(node.op):
                self.sums[self.root(node.inputs[0])].append(node)
            for x in node.arrays:
                if node not in (readers := self.readers[placement.places[x].root])[-1:]:
                    readers.append(node)

    def root(self, value: Value) -> Value:
        return self.placement.places[value].root

    def in_order(self, nodes: Iterable[Node]) -> list[Node]:
        return sorted(nodes, key=self.position.__getitem__)

    def inputs(self, nodes: Sequence[Node]) -> tuple[Value, ...]:
        inside = {value for node in nodes for value in node.outputs}
        return tuple({x: None for node in nodes for x in node.arrays if x not in inside})

    def outputs(self, nodes: Iterable[Node], inside: Collection[Node]) -> tuple[Value, ...]:
        """The results of `nodes` that the caller, or a node that is not `inside`, reads."""
        results, is_inside = [y for node in nodes for y in node.outputs], inside.__contains__
        return tuple(
            [y for y in results if y in self.delivered or not all(map(is_inside, self.readers[y]))]
        )

    def is_stored_anyway(self, value: Value) -> bool:
        """Whether the caller, or a node that cannot compute it, reads it."""
        return value in self.delivered or not all(map(is_loop, self.readers[value]))

    def are_crosswise(self, values: Iterable[Value]) -> bool:
        """Whether large ones differ in their innermost axis, so that no one walk suits them all."""
        large = (x for x in values if x.size >= WORTH_A_LAUNCH and x not in self.from_positions)
        return len({self.placement.innermost(x) for x in large} - {None}) > 1

    def transposes(self, node: Node) -> bool:
        """Such a node goes through tiles, which a reduction's kernel does not have."""
        return node in self._transposing

    @functools.cached_property
    def _transposing(self) -> set[Node]:
        found = set()
        for node in self.placement.nodes:
            if node.pointwise and (result := node.outputs[0]).size >= WORTH_A_LAUNCH:
                full = (x for x in node.arrays if x.shape == result.shape)
                stored = (x for x in full if not self.is_an_outer_product(x))
                if self.are_crosswise([result, *stored]):
                    found.add(node)
        return found

    def formula_of(
        self, values: Iterable[Value], shape: Shape, settled: Container[Node]
    ) -> tuple[set[Value], set[Node]]:
        """The arrays in memory that those of this shape come from, and the nodes between."""
        pending, sources, steps = list(values), set[Value](), set[Node]()
        for value in (each for each in pending if each.shape == shape):
            node = self.producer.get(value)
            is_open = node not in settled and len(steps) < MAX_SEARCHED
            if not (node and node.pointwise and is_open) or self.is_stored_anyway(value):
                sources.add(value)
            elif node not in steps:
                steps.add(node)
                pending += node.arrays
        return sources, steps

    def is_an_outer_product(self, value: Value) -> bool:
        """Or any such formula of smaller arrays, as a group's scale times a channel's is."""
        node = self.producer.get(value)
        if node is None or not node.pointwise or not node.arrays:
            return False
        return all(x.size < value.size for x in node.arrays)

    def reduces_rows(self, reduction: Node) -> bool:
        """Whether its axes are innermost in memory, so that a block can hold a total's terms.

        A small array's last axes count too, however they lie, since that saves launches.
        """
        (x,), axes = reduction.inputs, reduction.attributes["axis"]
        if x.size < WORTH_A_LAUNCH and _are_innermost(axes, x.shape, (0,) * x.ndim):
            return True
        return _are_innermost(axes, x.shape, self.placement.places[x].strides)

    def views_any(self, read: Iterable[Value], results: Collection[Value]) -> bool:
        """Whether one of `results` is read through a view, for which it must be in memory."""
        places = self.placement.places
        return any((root := places[x].root) is not x and root in results for x in read)


def _is_sum(op: Reduction) -> bool:
    return not isinstance(op, Moment) and op.ufunc is np.add


@functools.lru_cache(maxsize=1024)
def _are_innermost(axes: tuple[int, ...], shape: Shape, strides: Strides) -> bool:
    order = [axis for axis in memory_order(shape, strides) if shape[axis] > 1]
    return set(order[-len(axes) :]) == set(axes)
