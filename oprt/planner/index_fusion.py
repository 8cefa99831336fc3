"""Moves views, gathers, concatenations and updates down to the loads that they come to.

What is left between the loads and a kernel's result is pointwise, and so fuses.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from oprt.affine import Affine, identity
from oprt.graph.indexing import Gather, Iota, Outside, Scatter, Update, indexed_shape
from oprt.graph.ir import Graph, Node, Scalar, Value
from oprt.graph.positions import Position, Positions, Space, all_of, as_array, number_in, select
from oprt.graph.precision import exact_values
from oprt.graph.primitives import Concatenation, View, expanded, filled
from oprt.graph.tracing import Environment, Values, current_trace, trace
from oprt.layout import Shape
from oprt.planner.inlining import Inlining, is_loop, is_written_in_one_loop
from oprt.planner.simplify import remapped

_INDEXING = Iota | Gather | Scatter | Update | Concatenation


class Fused(NamedTuple):
    """The copies of one value must agree: all are `repeated`, and if one is `exact`, so are all."""

    graph: Graph
    repeated: Collection[Value] = ()
    exact: Collection[Value] = ()


def fuse_indexing(graph: Graph, donated: Collection[Value]) -> Fused:
    indexes = any(isinstance(node.op, _INDEXING) for node in graph.nodes)
    computed = {value for node in graph.nodes if node.pointwise for value in node.outputs}
    viewed = (node.inputs[0] for node in graph.nodes if isinstance(node.op, View))
    if not indexes and computed.isdisjoint(viewed):
        return Fused(graph)
    inlining = Inlining(graph, donated)
    if not (indexes or inlining.inlined):
        return Fused(graph)
    rewriter = _Rewriter(graph, inlining)
    fused = trace(rewriter.outputs, graph.inputs)
    if not (copied := {old: new for old, new in rewriter.copies.items() if len(new) > 1}):
        return Fused(fused)
    readers = Counter(value for node in graph.nodes for value in {*node.arrays})
    exact = exact_values(graph)
    return Fused(
        fused,
        {value for old, new in copied.items() if readers[old] > 1 for value in new},
        {value for old, new in copied.items() if old in exact for value in new},
    )


class _Rewriter:
    def __init__(self, graph: Graph, inlining: Inlining) -> None:
        self._graph, self._inlining = graph, inlining
        self._producers = graph.producers
        self._whole = Environment()
        self._known: dict[Hashable, Values] = {}
        self.copies: dict[Value, set[Value]] = defaultdict(set)

    def outputs(self, *_: Value) -> Values:
        current_trace().add_checks(self._graph.checks)
        for node in self._graph.nodes:
            if node.outputs[0] in self._inlining.inlined:
                continue
            if isinstance(node.op, _INDEXING):
                with current_trace().within(node.origin):
                    self._whole[node.outputs[0]] = self._lowered(node)
            else:
                self._kept(node)
        return tuple(map(self._stored, self._graph.outputs))

    def _kept(self, node: Node) -> Values:
        if self._inlining.inlined.isdisjoint(node.arrays):
            return current_trace().keep(node, self._whole.of(node.inputs))
        fuses = is_loop(node) or is_written_in_one_loop(node)
        inputs = tuple(map(self._operand if fuses else self._stored, node.inputs))
        return current_trace().keep(node, inputs)

    def _lowered(self, node: Node) -> Value:
        (result,) = node.outputs
        if not result.size:
            return filled(result.shape, result.dtype, 0)
        if node in self._inlining.selected or isinstance(node.op, Gather | Iota):
            (value,) = self._evaluated(node, Space(result.shape), identity(result.shape))
            return expanded(value, result.shape)
        return self._written(node) if isinstance(node.op, Scatter | Update) else self._kept(node)[0]

    def _elements(self, value: Value) -> Value:
        """What broadcasts to it."""
        if value not in self._inlining.inlined:
            return self._whole[value]
        with current_trace().within(self._producers[value].origin):
            return self._at(value, Space(value.shape), identity(value.shape))

    def _operand(self, value: Value) -> Value:
        """All of it, for a node that can share its kernel."""
        if (elements := self._elements(value)).shape == value.shape:
            return elements
        with current_trace().within(self._producers[value].origin):
            return _spread(elements, value.shape)

    def _stored(self, value: Value) -> Value:
        """All of it, for a node that reads memory."""
        operand = self._operand(value)
        return _unless_iota(operand) if value in self._inlining.inlined else operand

    def _written(self, node: Node) -> Value:
        array, values, *indices = node.inputs
        positions: Positions
        if isinstance(node.op, Update):
            ranges = node.attributes["ranges"]
            space = Space(tuple(map(len, ranges)))
            own = zip(ranges, identity(space.shape), strict=True)
            positions = tuple(Affine.combining(r.start, [(r.step, a)], space.rank) for r, a in own)
        else:
            space = Space(indexed_shape(array, indices, node.attributes["axes"]))
            positions = self._indexed(node, indices, space, identity(space.shape))
        if not math.prod(space.shape):
            return self._stored(array)
        return space.write(self._stored(array), number_in(self._elements(values)), positions)

    def _at(self, value: Value, space: Space, positions: Positions) -> Value:
        """Its elements at these positions, to which it is broadcast. Out of range, anything."""
        own = zip(positions[len(positions) - value.ndim :], value.shape, strict=True)
        positions = tuple(at if size > 1 else space.constant(0) for at, size in own)
        if value not in self._inlining.inlined:
            whole = number_in(self._whole[value])
            return whole if isinstance(whole, Scalar) else space.read(whole, positions)
        node = self._producers[value]
        if (key := (node, space.shape, positions)) not in self._known:
            with current_trace().instead_within(node.origin):
                self._known[key] = self._evaluated(node, space, positions)
            for old, new in zip(node.outputs, self._known[key], strict=True):
                self.copies[old].add(new)
        return self._known[key][node.outputs.index(value)]

    def _evaluated(self, node: Node, space: Space, positions: Positions) -> Values:
        if node.pointwise:
            operands = (self._array_at(x, space, positions) for x in node.inputs)
            return remapped(node, tuple(operands))
        result = node.outputs[0]
        if isinstance(node.op, Iota):
            function = node.attributes["function"]
            size = 2**31 if result.dtype.itemsize == 8 else 0
            return (space.value_of(space.composed(function, positions, size), result.dtype),)
        if isinstance(node.op, Gather):
            value = self._gathered(node, space, positions)
        elif isinstance(node.op, View):
            axes = zip(self._inlining.positions_read[node], node.inputs[0].shape, strict=True)
            read = tuple(space.composed(axis, positions, size) for axis, size in axes)
            value = self._at(node.inputs[0], space, read)
        else:
            value = self._selected(node, space, positions)
        strong: Value = value.astype(result.dtype)
        return (strong,)

    def _array_at(self, value: Value, space: Space, positions: Positions) -> Value:
        """What was an array stays one, or it would promote differently."""
        if isinstance(value, Scalar):
            return value
        elements = self._at(value, space, positions)
        return as_array(elements) if isinstance(elements, Scalar) else elements

    def _indexed(
        self, node: Node, indices: Sequence[Value], space: Space, positions: Positions
    ) -> Positions:
        """Along each axis of the array that a node indexes. A computed one may be negative."""
        remaining, found = iter(indices), list[Position]()
        for axis, size in zip(node.attributes["axes"], node.inputs[0].shape, strict=True):
            if axis is not None:
                found.append(positions[axis] if size > 1 else space.constant(0))
                continue
            index = self._at(next(remaining), space, positions)
            producer = current_trace().producers.get(index)
            if producer and isinstance(producer.op, Iota):
                function = producer.attributes["function"].broadcast(index.shape, space.rank)
                may_wrap = Outside.of(node) is Outside.nan and function.reach(space.shape).start < 0
                found.append(index if may_wrap else function)
            else:
                found.append(index)
        return tuple(found)

    def _gathered(self, node: Node, space: Space, positions: Positions) -> Value:
        (array, *indices), outside = node.inputs, Outside.of(node)
        read = self._indexed(node, indices, space, positions)
        if array.size and array not in self._inlining.inlined:
            return space.read(self._whole[array], read, outside)
        missing = Scalar.of(outside.number(array.dtype)).astype(array.dtype)
        if not array.size:
            return expanded(missing, ())
        tests, wrapped = [], list(read)
        for at, (axis, size) in enumerate(zip(node.attributes["axes"], array.shape, strict=True)):
            if axis is None:
                if isinstance(index := read[at], Value) and outside is Outside.nan:
                    wrapped[at] = space.from_start(index, size)
                tests.append(space.is_below(wrapped[at], size))
        elements = self._at(array, space, tuple(wrapped)).astype(array.dtype)
        return select(all_of(tests), elements, missing)

    def _selected(self, node: Node, space: Space, positions: Positions) -> Value:
        """The part of a concatenation, or the side of an update, that each position lies in."""
        (result,), value = node.outputs, None
        if isinstance(node.op, Update):
            parts = [(node.inputs[1], node.attributes["ranges"])]
            value = self._at(node.inputs[0], space, positions).astype(result.dtype)
        else:
            parts = list(zip(node.inputs, node.attributes["windows"], strict=True))
            if sum(part.size for part in node.inputs) < result.size:
                value = Scalar.of(0).astype(result.dtype)
        for part, window in parts:
            if not all(window):
                continue
            own, tests = list(positions), []
            for axis, (taken, size) in enumerate(zip(window, result.shape, strict=True)):
                if taken != range(size):
                    own[axis], test = space.in_window(positions[axis], taken)
                    tests.append(test)
            if (is_inside := all_of(tests)) is not False:
                elements = self._at(part, space, tuple(own)).astype(result.dtype)
                value = elements if value is None else select(is_inside, elements, value)
        return Scalar.of(0) if value is None else value


def _unless_iota(value: Value) -> Value:
    """A copy of an iota, which itself is never stored."""
    producer = current_trace().producers.get(value)
    return as_array(value) if producer and isinstance(producer.op, Iota) else value


def _spread(value: Value, shape: Shape) -> Value:
    if value.size == math.prod(shape) and not isinstance(value, Scalar):
        reshaped: Value = _unless_iota(value).reshape(shape)
        return reshaped
    return expanded(_unless_iota(value), shape)
