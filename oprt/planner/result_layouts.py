"""How the caller's results lie, whatever order the planner picks inside."""

from __future__ import annotations

from collections.abc import Container, Sequence

from oprt.graph.indexing import Gather
from oprt.graph.ir import Graph, Node, Value
from oprt.graph.primitives import Concatenation, Reduction, Reshaping, View, permutation_of
from oprt.layout import Layout, dense_strides, memory_order


def with_implied_layouts(
    graph: Graph, inputs: Sequence[Layout], outs: Sequence[Layout | None] | None
) -> Sequence[Layout | None]:
    """`outs`, with row-major filled in. Outputs past its end are residuals, and lie any way."""
    outs = outs or [None] * len(graph.outputs)
    free = [y for y, out in zip(graph.outputs, outs, strict=False) if not out and _has_order(y)]
    if free and graph.convolves:
        in_rows = _convolved_from_rows(graph, inputs)
    else:
        sources = _order_sources(graph, free)
        in_rows = {y for y, source in zip(free, sources, strict=True) if source is None}
    return [
        out or (Layout(dense_strides(y.shape)) if y in in_rows else None)
        for y, out in zip(graph.outputs, outs, strict=False)
    ]


def _has_order(value: Value) -> bool:
    return sum(size > 1 for size in value.shape) > 1


def _convolved_from_rows(graph: Graph, inputs: Sequence[Layout]) -> Container[Value]:
    """As in torch, what convolutions make of row-major arrays is row-major, however they ran."""
    given = zip(graph.inputs, inputs, strict=True)
    orders = {x: memory_order(x.shape, layout.strides) for x, layout in given if x.ndim > 2}
    permuted, convolved = {x for x, order in orders.items() if order != sorted(order)}, set[Value]()
    for node in graph.nodes:
        if not permuted.isdisjoint(node.arrays):
            permuted.update(node.outputs)
        elif node.convolves or not convolved.isdisjoint(node.arrays):
            convolved.update(node.outputs)
        elif _gives_channels_last(node):
            permuted.update(node.outputs)
    return convolved


def _gives_channels_last(node: Node) -> bool:
    """From row-major images (N, ..., C)."""
    axes = permutation_of(node) or ()
    return len(axes) > 2 and tuple(axes) == (0, len(axes) - 1, *range(1, len(axes) - 1))


def _order_sources(graph: Graph, values: Sequence[Value]) -> list[Value | None]:
    """For each, the earliest value whose order it keeps. None stands for a row-major one."""

    def source_of(y: Value) -> Value | None:
        is_computed = False
        while (node := graph.producers.get(y)) and not (node.op.keeps_order or node.op.layout_rule):
            if isinstance(node.op, Reduction | Concatenation | Gather):
                return None
            if isinstance(node.op, View) and node.inputs[0].size != y.size and not is_computed:
                return None  # A slice is returned as a copy.
            is_computed |= node.pointwise
            if node.pointwise or isinstance(node.op, Reshaping):
                earlier = [x for x in node.arrays if x.size == y.size]
            elif node.body:
                (inner,) = _order_sources(node.body, [node.body.outputs[node.outputs.index(y)]])
                if inner is None:
                    return None
                pairs = zip(node.inputs, node.body.inputs, strict=True)
                earlier = [x for x, parameter in pairs if parameter is inner]
            else:
                break
            if not earlier:
                break
            y = earlier[0]
        return y

    return list(map(source_of, values))
