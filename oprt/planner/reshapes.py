"""Gives the work on both sides of a reshape one index space, so that it can share a kernel.

A group norm reduces (N, G, L) and scales (N, C, H, W). Both are views of (N, G, C / G, H, W).
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections import defaultdict

from oprt.graph.indexing import Gather, Update
from oprt.graph.ir import Graph, Node, Value
from oprt.graph.primitives import Concatenation, Reduction, Reshaping, View
from oprt.graph.tracing import Rewrite, Values, current_trace, rewritten
from oprt.layout import MAX_RANK, Shape, padded
from oprt.planner.inlining import epilogue_values
from oprt.planner.simplify import remapped, reshaped

Cuts = frozenset[int]  # The size of each of a shape's suffixes.


def refine_reshapes(graph: Graph, simplify: Rewrite) -> Graph:
    if not (cuts := _finer_cuts(graph)):
        return graph

    def rewrite(node: Node, inputs: Values) -> Values:
        if node in cuts:
            with current_trace().within(node.origin):
                return _refined(node, inputs, _factors(_space(node), cuts[node]))
        if (node.pointwise or isinstance(node.op, View)) and inputs != node.inputs:
            return tuple(simplify(node, inputs))
        return current_trace().keep(node, inputs)

    return rewritten(graph, rewrite)


def _space(node: Node) -> Shape:
    return (node.outputs if node.pointwise else node.inputs)[0].shape


@functools.lru_cache(maxsize=1024)
def _cuts(shape: Shape) -> Cuts:
    return frozenset(itertools.accumulate(reversed(shape), operator.mul, initial=1))


@functools.lru_cache(maxsize=1024)
def _factors(shape: Shape, cuts: Cuts) -> list[list[int]]:
    """The axes that each axis is split into."""
    suffixes = [math.prod(shape[axis:]) for axis in range(len(shape) + 1)]
    return [
        [a // b for a, b in itertools.pairwise(sorted(c for c in cuts if low <= c <= high)[::-1])]
        for high, low in itertools.pairwise(suffixes)
    ]


def _refined(node: Node, inputs: Values, factors: list[list[int]]) -> Values:
    def split(x: Value) -> Value:
        pairs = zip(padded(x.shape, len(factors)), factors, strict=True)
        return reshaped(x, tuple(n if size > 1 else 1 for size, parts in pairs for n in parts))

    if node.pointwise:
        results = remapped(node, tuple(split(x) if x.shape else x for x in inputs))
    else:
        owners = [axis for axis, parts in enumerate(factors) for _ in parts]
        axes = tuple(at for at, axis in enumerate(owners) if axis in node.attributes["axis"])
        results = (node.op.emit(split(inputs[0]), axis=axes, keepdims=True),)
    return tuple(reshaped(new, old.shape) for new, old in zip(results, node.outputs, strict=True))


def _finer_cuts(graph: Graph) -> dict[Node, Cuts]:
    """For the nodes that a reshape keeps apart, where one shape can serve them all."""
    producers = {value: node for node in graph.nodes for value in node.outputs}
    sources = {
        node.outputs[0]: node.inputs[0]
        for node in graph.nodes
        if isinstance(node.op, Reshaping) and node.inputs[0] in producers
        if _cuts(node.inputs[0].shape) != _cuts(node.outputs[0].shape) and node.outputs[0].size
    }
    if not sources:
        return {}
    epilogues = epilogue_values(graph)
    leaders: dict[Node, Node] = {}
    shapes: dict[Node, set[Shape]] = {}

    def leader_of(node: Node) -> Node:
        while leaders[node] is not node:
            leaders[node] = node = leaders[leaders[node]]
        return node

    for node in graph.nodes:
        is_a_loop = node.pointwise or isinstance(node.op, Reduction)
        if not is_a_loop or node.origin.backend or node.outputs[0] in epilogues:
            continue
        leaders[node], shapes[node] = node, {_space(node)}
        for x in (x for x in node.arrays if x.shape == _space(node)):
            producer = producers.get(source := sources.get(x, x))
            if producer in leaders and producer.pointwise:
                leaders[leader_of(producer)] = leader_of(node)
            elif producer and isinstance(producer.op, View | Gather | Update | Concatenation):
                shapes[node].add(source.shape)

    groups: dict[Node, list[Node]] = defaultdict(list)
    for node in leaders:
        groups[leader_of(node)].append(node)
    found: dict[Node, Cuts] = {}
    for nodes in groups.values():
        wanted = {_cuts(shape) for node in nodes for shape in shapes[node]}
        if len(wanted) > 1 and _can_share(nodes, cuts := frozenset().union(*wanted)):
            found.update(dict.fromkeys(nodes, cuts))
    return found


def _can_share(nodes: list[Node], cuts: Cuts) -> bool:
    # A reshape would make a weak array strong.
    is_weak = any(x.weak for node in nodes for x in (*node.arrays, *node.outputs))
    are_nested = not any(larger % smaller for smaller, larger in itertools.pairwise(sorted(cuts)))
    return are_nested and len(cuts) <= MAX_RANK and not is_weak
