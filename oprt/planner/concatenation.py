"""A concatenation or a padding, as copies into windows of its result."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from oprt.graph.ir import Graph, Node, Scalar, Value
from oprt.graph.op import MAX_OPERANDS
from oprt.graph.primitives import Concatenation, copy_node, read_as
from oprt.layout import Shape, is_dense, memory_order, reshaped_strides, sliced
from oprt.planner.dataflow import Dataflow
from oprt.planner.layouts import Place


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


def results_in_windows(node: Node, flow: Dataflow) -> tuple[Node, dict[Value, Place]] | None:
    """The concatenation that only joins the node's results, and their places inside its own.

    Attention's gradients are joined so, where one matmul gave q, k and v.
    """
    results, places = flow.outputs([node], [node]), flow.placement.places
    readers = {reader for value in results for reader in flow.readers[value]}
    if len(readers) != 1 or not flow.delivered.isdisjoint(results):
        return None
    (join,) = readers
    if not isinstance(join.op, Concatenation) or len(join.inputs) != len(join.arrays):
        return None
    whole, inside = join.outputs[0], {}
    for part, window in zip(join.inputs, join.attributes["windows"], strict=True):
        root, strides, _ = places[part]
        is_all = part.size == root.size > 0 and is_dense(part.shape, strides)
        if root not in results or root in inside or root.dtype is not whole.dtype or not is_all:
            return None
        # In memory order, the part is a reshape of the result.
        steps, offset = sliced(places[whole].strides, window)
        seen, own = (
            memory_order(part.shape, strides),
            memory_order(root.shape, places[root].strides),
        )
        viewed = reshaped_strides(
            _taken(part.shape, seen), _taken(steps, seen), _taken(root.shape, own)
        )
        if viewed is None:
            return None
        inside[root] = Place(whole, _taken(viewed, map(own.index, range(root.ndim))), offset)
    return (join, inside) if sum(root.size for root in inside) == whole.size else None


def _taken(numbers: Shape, axes: Iterable[int]) -> Shape:
    return tuple(numbers[axis] for axis in axes)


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
