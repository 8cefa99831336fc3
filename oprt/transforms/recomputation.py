"""A graph whose gradient keeps none of its intermediates."""

from __future__ import annotations

from typing import Any

from oprt.graph import tracing
from oprt.graph.ir import Binding, Graph, Value
from oprt.graph.op import Composite
from oprt.graph.registry import builtins
from oprt.graph.schema import Input, Schema
from oprt.graph.tracing import Values, inline
from oprt.transforms.autodiff import backward


def record_checkpointed(graph: Graph, inputs: Values) -> Values:
    """As one op, whose gradient rule starts again from its inputs."""
    free = tuple(graph.free_values())  # They may need gradients too.
    whole, inputs = (
        Graph(graph.inputs + free, graph.nodes, graph.outputs, graph.checks),
        inputs + free,
    )
    names = tuple(f"x{at}" for at in range(len(inputs)))

    def formula(*values: Value) -> Values:
        return inline(whole, values)

    def gradients(*values: Value) -> Any:
        # Equal work is otherwise done once, and its results kept.
        afresh = [builtins["Afresh"](value) for value in values[: len(names)]]
        return backward(whole, tracing.replay(whole, afresh), values[len(names) :], whole.inputs)

    schema = Schema(tuple(map(Input, names)), {})
    op = Composite("Checkpoint", formula, builtin=False, schema=schema)
    op.gradient_rule = gradients
    return op.record_body(formula, Binding(inputs, names, {}))
