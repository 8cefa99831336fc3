"""Several layers of one input, such as those that give q, k and v, as one wider layer.

Done before differentiation, it also makes one matmul of their weights' gradients, and one of their
shares of the input's.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import NamedTuple

from oprt.graph.ir import Graph, Node, Scalar, Value
from oprt.graph.primitives import View
from oprt.graph.registry import builtins
from oprt.graph.tracing import Values, current_trace, repeat, rewritten

MAX_LAYERS = 8
# Weights that are learned are joined at each call. That pays where a weight's gradient is a long
# sum, with too few tiles to fill a GPU.
MANY_ROWS, SMALL_WEIGHT = 4096, 2**21
FEATURE_AXES = {"Linear": 0, "MatMul": 1}  # Of each op's weight.


class _Layer(NamedTuple):
    nodes: tuple[Node, ...]  # The matmul, and any addition of a bias.
    parameters: Values  # The weight, and any bias.
    preparation: list[Node]  # The casts and views that give those.

    @property
    def result(self) -> Value:
        return self.nodes[-1].outputs[0]


def with_layers_merged(
    graph: Graph, constants: Collection[Value], differentiated: Collection[Value]
) -> Graph:
    by_input: dict[Value, list[Node]] = defaultdict(list)
    for node in graph.nodes if constants or differentiated else ():
        if node.builtin in FEATURE_AXES and node.inputs[1].ndim == 2 and not node.origin.backend:
            by_input[node.inputs[0]].append(node)
    if not (shared := [node for nodes in by_input.values() if len(nodes) > 1 for node in nodes]):
        return graph
    finder = _Finder(graph, constants, differentiated)
    alike: dict[Hashable, list[_Layer]] = defaultdict(list)
    for layer in filter(None, map(finder.mergeable, shared)):
        first = layer.nodes[0]
        dtypes = [x.dtype for x in (*layer.parameters, *first.outputs, layer.result)]
        is_fixed = finder.source(layer.parameters[0]) in constants
        alike[first.op, first.inputs[0], len(layer.nodes), is_fixed, *dtypes].append(layer)
    groups = {each[0].nodes[0]: each for each in alike.values() if 1 < len(each) <= MAX_LAYERS}
    windows: dict[Node, Value] = {}

    def rewrite(node: Node, inputs: Values) -> Values:
        if layers := groups.get(node):
            with current_trace().within(node.origin):
                windows.update(_merged(inputs[0], layers))
        return (windows[node],) if node in windows else current_trace().keep(node, inputs)

    return rewritten(graph, rewrite) if groups else graph


class _Finder:
    def __init__(
        self, graph: Graph, constants: Collection[Value], differentiated: Collection[Value]
    ) -> None:
        self._constants, self._differentiated = constants, differentiated
        self._outputs = set(graph.outputs)
        self._producers = graph.producers
        self._readers: dict[Value, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for value in node.arrays:
                self._readers[value].append(node)

    def mergeable(self, node: Node) -> _Layer | None:
        """Not one with an activation, as a gated layer has, which would lose its epilogue."""
        nodes, parameters = [node], list(node.inputs[1:])
        (y,), weight = node.outputs, node.inputs[1]
        if len(parameters) == 1 and len(readers := self._readers[y]) == 1:
            biases = [x for x in readers[0].inputs if x is not y and x.shape == y.shape[-1:]]
            if readers[0].builtin == "Add" and biases and y not in self._outputs:
                nodes, parameters = [node, *readers], [weight, *biases]
        layer = _Layer(tuple(nodes), tuple(parameters), [])
        if not y.size or any(x.weak or isinstance(x, Scalar) for x in parameters):
            return None
        sources = list(map(self.source, parameters))
        if any(x in self._producers for x in sources) or not self._is_only_viewed(layer.result):
            return None
        is_learned = sources[0] in self._differentiated and weight.size <= SMALL_WEIGHT
        is_free = all(x in self._constants for x in sources)
        if not (is_free or (is_learned and y.size // y.shape[-1] >= MANY_ROWS)):
            return None
        return layer._replace(preparation=[n for x in parameters for n in self._steps_to(x)[::-1]])

    def source(self, parameter: Value) -> Value:
        steps = self._steps_to(parameter)
        return steps[-1].inputs[0] if steps else parameter

    def _steps_to(self, value: Value) -> list[Node]:
        """The casts and views that give it, last first."""
        node = self._producers.get(value)
        if node is None or not (isinstance(node.op, View) or node.builtin == "Cast"):
            return []
        return [node, *self._steps_to(node.inputs[0])]

    def _is_only_viewed(self, value: Value) -> bool:
        """And not returned, for which its window would have to be copied."""
        readers, views = self._readers[value], [value]
        for view in views:
            views += [node.outputs[0] for node in self._readers[view] if isinstance(node.op, View)]
        is_split = all(
            isinstance(node.op, View) and node.outputs[0].shape[-1:] != value.shape[-1:]
            for node in readers
        )
        return is_split and self._outputs.isdisjoint(views)


def _merged(x: Value, layers: Sequence[_Layer]) -> Iterator[tuple[Node, Value]]:
    """The last node of each layer, with the window that stands for its result."""
    for node in (node for layer in layers for node in layer.preparation):
        current_trace().keep(node, node.inputs)
    matmul, *additions = layers[0].nodes
    columns = zip(*(layer.parameters for layer in layers), strict=True)
    axes = FEATURE_AXES[matmul.op.name], 0
    weight, *bias = (
        builtins["Concat"].emit(*parts, axis=axis)
        for parts, axis in zip(columns, axes, strict=False)
    )
    if additions:
        whole = repeat(matmul, (x, weight))[0] + bias[0]
    else:
        (whole,) = repeat(matmul, (x, weight, *bias))
    ends = itertools.accumulate(layer.result.shape[-1] for layer in layers)
    for layer, end in zip(layers, ends, strict=True):
        *rows, width = layer.result.shape
        yield layer.nodes[-1], whole._windowed((*map(range, rows), range(end - width, end)))
