"""A graph whose gradient keeps none of its intermediates."""

from __future__ import annotations

from dataclasses import replace

from oprt.graph.ir import Graph, Value
from oprt.graph.registry import builtins
from oprt.graph.tracing import Values, inline, replay
from oprt.transforms.autodiff import Cotangents, backward, record_with_gradient


def record_checkpointed(graph: Graph, inputs: Values) -> Values:
    """As one op, whose gradient rule starts again from its inputs."""
    free = tuple(graph.free_values())  # They may need gradients too.
    whole = replace(graph, inputs=graph.inputs + free)
    count = len(whole.inputs)

    def gradients(*values: Value) -> Cotangents:
        # Equal work is otherwise done once, and its results kept.
        afresh = [builtins["Afresh"].emit(value) for value in values[:count]]
        return backward(whole, replay(whole, afresh), values[count:], whole.inputs)

    return record_with_gradient(
        "Checkpoint", lambda *values: inline(whole, values), gradients, inputs + free
    )
