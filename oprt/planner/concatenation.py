"""A concatenation or a padding, as copies into windows of its result."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping

from oprt.graph.ir import Graph, Node, Scalar, Value
from oprt.graph.op import MAX_OPERANDS
from oprt.graph.primitives import copy_node, read_as
from oprt.layout import Shape, sliced
from oprt.planner.places import Place


def writing_windows(
    graph: Graph, places: Mapping[Value, Place]
) -> tuple[Graph, dict[Value, Place]]:
    """A region that ends in a concatenation of alike parts, with an output for each window."""
    *nodes, last = graph.nodes
    (result,), others = last.outputs, dict(places)
    whole, windows = others.pop(result), {}
    for part, window in zip(last.inputs, last.attributes["windows"], strict=True):
        nodes.append(copy_node(part, copy := Value(part.shape, part.dtype), last.origin))
        windows[copy] = Place(whole.root, *sliced(whole.strides, window))
    outputs = (*(value for value in graph.outputs if value is not result), *windows)
    return Graph(graph.inputs, tuple(nodes), outputs), others | windows


def copies_for(
    node: Node, places: Mapping[Value, Place]
) -> Iterator[tuple[Graph, dict[Value, Place]]]:
    """Regions of copies, and where their operands lie. Parts of one shape share a kernel."""
    (result,) = node.outputs
    whole = places[result]
    if sum(part.size for part in node.inputs) < result.size:
        zero = read_as(Scalar.of(0), result.dtype.computed_in)
        yield Graph((), (copy_node(zero, result, node.origin),), (result,)), {result: whole}

    by_shape: dict[Shape, list[tuple[Value, Place]]] = defaultdict(list)
    for part, window in zip(node.inputs, node.attributes["windows"], strict=True):
        if part.size:
            by_shape[part.shape].append((part, Place(whole.root, *sliced(whole.strides, window))))
    for alike in by_shape.values():
        for start in range(0, len(alike), MAX_OPERANDS // 2):
            chunk = alike[start : start + MAX_OPERANDS // 2]
            sources = {part: places[part] for part, _ in chunk if not isinstance(part, Scalar)}
            targets = {Value(part.shape, part.dtype): window for part, window in chunk}
            copies = (
                copy_node(part, copy, node.origin)
                for (part, _), copy in zip(chunk, targets, strict=True)
            )
            yield Graph(tuple(sources), tuple(copies), tuple(targets)), sources | targets
