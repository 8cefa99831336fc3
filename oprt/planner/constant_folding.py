"""Working out once, ahead of all calls, what depends on constants alone."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from oprt.arrays.tensor import Tensor
from oprt.graph.ir import Graph, Scalar, Value
from oprt.graph.primitives import View

ALWAYS_WORTH_KEEPING = 2**16  # Elements. A larger result is kept only if its inputs are as large.


def folded(
    graph: Graph, constants: Sequence[Tensor], run: Callable[[Graph], Sequence[Tensor]]
) -> tuple[Graph, list[Tensor]]:
    """The graph's first inputs are `constants`, before and after. `run` runs a graph on them."""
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
    wanted = tuple(value for value in used if value in computed)
    kept = {value: tensor for value, tensor in zip(given, constants, strict=True) if value in used}
    if wanted:
        kept.update(
            zip(wanted, run(Graph(given, tuple(graph.needed_for(wanted)), wanted)), strict=True)
        )
    return replace(graph, inputs=(*kept, *variable), nodes=tuple(nodes)), list(kept.values())
