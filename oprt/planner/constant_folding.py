"""Working out once, ahead of all calls, what depends on constants alone."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from oprt.arrays.tensor import Tensor
from oprt.graph.ir import Graph, Node, Scalar, Value
from oprt.graph.primitives import View
from oprt.layout import Layout, dense_strides, same_strides
from oprt.planner.wishes import Orders, Wishes

ALWAYS_WORTH_KEEPING = 2**16  # Elements. A larger result is kept only if its inputs are as large.


def folded(
    graph: Graph,
    constants: Sequence[Tensor],
    run: Callable[[Graph, Sequence[Layout | None]], Sequence[Tensor]],
    orders_wanted: Callable[[Node], Orders],
) -> tuple[Graph, list[Tensor]]:
    """The graph's first inputs are `constants`, before and after. `run` runs a graph on them.

    Those that a backend wants in some order, as it does a convolution's filters, are left in it.
    """
    given, variable = graph.inputs[: len(constants)], graph.inputs[len(constants) :]
    weight = {value: value.size for value in given}  # The elements that each comes from.
    computed: set[Value] = set()
    for node in graph.nodes:
        is_fixed = not any(isinstance(value, Scalar) and value.varies for value in node.inputs)
        if is_fixed and node.arrays and all(value in weight for value in node.arrays):
            size = sum(weight[value] for value in node.arrays)
            if isinstance(node.op, View):  # It costs nothing at a call.
                weight[node.outputs[0]] = size
            elif all(value.size <= max(size, ALWAYS_WORTH_KEEPING) for value in node.outputs):
                weight.update({value: value.size for value in node.outputs})
                computed.update(node.outputs)

    nodes = graph.needed_for(graph.outputs, given=computed)
    used = dict.fromkeys([*(value for node in nodes for value in node.inputs), *graph.outputs])
    kept = {value: tensor for value, tensor in zip(given, constants, strict=True) if value in used}
    readers = [node for node in nodes if not weight.keys().isdisjoint(node.arrays)]
    wishes = Wishes(readers, orders_wanted, {}).firm
    layouts = {x: Layout(dense_strides(x.shape, wishes[x])) for x in weight if x in wishes}
    misplaced = {
        x
        for x in kept.keys() & layouts
        if not same_strides(x.shape, kept[x]._spec.strides, layouts[x].strides)
    }
    if wanted := tuple(value for value in used if value in computed or value in misplaced):
        once = Graph(given, tuple(graph.needed_for(wanted)), wanted)
        kept.update(zip(wanted, run(once, list(map(layouts.get, wanted))), strict=True))
    return replace(graph, inputs=(*kept, *variable), nodes=tuple(nodes)), list(kept.values())
