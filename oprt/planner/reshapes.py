"""Gives the work on both sides of a reshape one index space, so that it can share a kernel.

A group norm reduces (N, G, L) and scales (N, C, H, W). Both are views of (N, G, C / G, H, W). A
layer that multiplies (B * T, C) between loops over (B, T, C) multiplies (B, T, C) instead.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator

from oprt.graph.indexing import Gather, Update, is_fetch
from oprt.graph.ir import Graph, Node, Value
from oprt.graph.primitives import Concatenation, Reduction, Reshaping, View
from oprt.graph.tracing import Rewrite, Values, current_trace, repeat, rewritten
from oprt.layout import MAX_RANK, Shape, padded
from oprt.planner.byproducts import epilogue_values
from oprt.planner.inlining import is_loop
from oprt.planner.simplify import remapped, reshaped

Cuts = frozenset[int]  # The size of each of a shape's suffixes.
Factors = list[list[int]]  # The axes that each axis is split into.


def refine_reshapes(graph: Graph, simplify: Rewrite) -> Graph:
    for grouping in (_groups_of_rows, _groups_of_loops):
        if factors := grouping(graph).factors():
            graph = _factored(graph, factors, simplify)
    return graph


def _factored(graph: Graph, factors: dict[Node, Factors], simplify: Rewrite) -> Graph:
    def rewrite(node: Node, inputs: Values) -> Values:
        if node in factors:
            with current_trace().within(node.origin):
                return _refined(node, inputs, factors[node])
        if (
            node.pointwise or isinstance(node.op, View) or is_fetch(node)
        ) and inputs != node.inputs:
            return tuple(simplify(node, inputs))
        return current_trace().keep(node, inputs)

    return rewritten(graph, rewrite)


def _space(node: Node) -> Shape:
    return (node.inputs if isinstance(node.op, Reduction) else node.outputs)[0].shape


@functools.lru_cache(maxsize=1024)
def _cuts(shape: Shape) -> Cuts:
    return frozenset(itertools.accumulate(reversed(shape), operator.mul, initial=1))


@functools.lru_cache(maxsize=1024)
def _factors(shape: Shape, cuts: Cuts, is_column: bool) -> Factors:
    suffixes = [math.prod(shape[axis:]) for axis in range(len(shape) + 1)]
    *outer, last = [
        [a // b for a, b in itertools.pairwise(sorted(c for c in cuts if low <= c <= high)[::-1])]
        for high, low in itertools.pairwise(suffixes)
    ]
    return [*outer, last + [1] * is_column]


def _refined(node: Node, inputs: Values, factors: Factors) -> Values:
    def split(x: Value) -> Value:
        pairs = zip(padded(x.shape, len(factors)), factors, strict=True)
        return reshaped(x, tuple(n if size > 1 else 1 for size, parts in pairs for n in parts))

    if node.pointwise:
        results = remapped(node, tuple(split(x) if x.shape else x for x in inputs))
    elif _is_layer(node):
        rows = [size for parts in factors[:-1] for size in parts]
        results = repeat(node, (inputs[0].reshape(*rows, inputs[0].shape[-1]), inputs[1]))
    else:
        owners = [axis for axis, parts in enumerate(factors) for size in parts if size > 1]
        axes = tuple(at for at, axis in enumerate(owners) if axis in node.attributes["axis"])
        results = (node.op.emit(split(inputs[0]), axis=axes, keepdims=True),)
    return tuple(reshaped(new, old.shape) for new, old in zip(results, node.outputs, strict=True))


class _Groups:
    """Nodes that should share an index space, as disjoint sets of the values that link them."""

    def __init__(self, tells_unit_axes: bool = False) -> None:
        self._tells_unit_axes = tells_unit_axes  # Whether they alone keep two nodes apart.
        self._leaders: dict[Value, Value] = {}
        self.shapes: dict[Node, set[Shape]] = {}

    def _leader(self, value: Value) -> Value:
        leaders = self._leaders
        while (above := leaders.get(value, value)) is not value:
            leaders[value] = value = leaders.get(above, above)
        return value

    def add(self, node: Node, linked: Iterable[Value]) -> None:
        self.shapes[node], own = {_space(node)}, node.outputs[0]
        for value in linked:
            self._leaders[self._leader(value)] = self._leader(own)

    def factors(self) -> dict[Node, Factors]:
        """For the nodes that a reshape keeps apart, where one shape can serve them all."""
        groups: dict[Value, list[Node]] = defaultdict(list)
        for node in self.shapes:
            groups[self._leader(node.outputs[0])].append(node)
        found: dict[Node, Factors] = {}
        for nodes in groups.values():
            shapes = set().union(*map(self.shapes.__getitem__, nodes))
            wanted = set(map(_cuts, shapes))
            differ = len(shapes if self._tells_unit_axes else wanted) > 1
            if differ and _can_share(nodes, cuts := frozenset().union(*wanted)):
                # Work on rows' totals keeps their last axis, and so can stay in their kernel.
                is_column = any(s[-1] == 1 and _cuts(s) == cuts for s in map(_space, nodes))
                found.update({node: _factors(_space(node), cuts, is_column) for node in nodes})
        return found


def _reshapes(graph: Graph) -> Iterator[tuple[Value, Value]]:
    """The input and the result of each."""
    nodes = (node for node in graph.nodes if isinstance(node.op, Reshaping))
    return ((node.inputs[0], node.outputs[0]) for node in nodes if node.outputs[0].size)


def _groups_of_rows(graph: Graph) -> _Groups:
    """Across reshapes that keep the last axis, which a matmul can follow with its epilogue."""
    sources = {
        y: x for x, y in _reshapes(graph) if x.shape[-1:] == y.shape[-1:] and x.size > x.shape[-1]
    }
    groups, sizes = _Groups(tells_unit_axes=True), {(y.size, y.shape[-1:]) for y in sources}
    totals = set[Value]()  # Work on them has an index space of its own.
    for node in graph.nodes if sources else ():
        if node.origin.backend or not (is_loop(node) or _is_layer(node)):
            continue
        if (math.prod(shape := _space(node)), shape[-1:]) in sizes:
            if isinstance(node.op, Reduction):
                linked = [sources.get(node.inputs[0], node.inputs[0])]
                totals.update(node.outputs)
            else:
                full = [x for x in node.arrays if x.shape == shape and node.pointwise]
                linked = [*node.outputs, *({sources.get(x, x) for x in full} - totals)]
            groups.add(node, linked)
    return groups


def _groups_of_loops(graph: Graph) -> _Groups:
    """Across any reshape, for the work that is no matmul's epilogue."""
    producers = graph.producers
    sources = {
        y: x for x, y in _reshapes(graph) if x in producers and _cuts(x.shape) != _cuts(y.shape)
    }
    loops = list(filter(is_loop, graph.nodes)) if sources else []
    if sources.keys().isdisjoint([x for node in loops for x in node.arrays]):
        return _Groups()
    groups, epilogues = _Groups(), epilogue_values(graph)
    for node in loops:
        if node.origin.backend or node.outputs[0] in epilogues:
            continue
        shape = _space(node)
        full = [sources.get(x, x) for x in node.arrays if x.shape == shape]
        made = [(x, producers[x]) for x in full if x in producers]
        groups.add(node, [by.outputs[0] for _, by in made if by in groups.shapes and by.pointwise])
        indexed = (x for x, by in made if isinstance(by.op, View | Gather | Update | Concatenation))
        groups.shapes[node].update(x.shape for x in indexed)
    return groups


def _is_layer(node: Node) -> bool:
    """Whether it is a matmul that treats each row of its left factor alike."""
    return bool(node.op.contracted_axes) and node.inputs[1].ndim == 2


def _can_share(nodes: list[Node], cuts: Cuts) -> bool:
    # A reshape would make a weak array strong.
    is_weak = any(x.weak for node in nodes for x in (*node.arrays, *node.outputs))
    are_nested = not any(larger % smaller for smaller, larger in itertools.pairwise(sorted(cuts)))
    return are_nested and len(cuts) <= MAX_RANK and not is_weak
