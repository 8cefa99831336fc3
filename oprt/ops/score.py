"""A formula over attention's scores."""

import functools
from collections.abc import Callable
from typing import Any

from oprt.dtypes import DType
from oprt.graph import tracing
from oprt.graph.ir import Graph, Scalar, Value
from oprt.graph.tracer import unwrap, wrap
from oprt.transforms.autodiff import backward


class Score:
    """A pointwise graph from (s, b, h, i, j, *captured) to the new score. Each value has no axes.

    i and j are positions. With `starts` they count from the start of the document, and with
    `lengths` and a causal mask, row r has i = lengths[b] - L + r.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    @classmethod
    def of(cls, function: Callable[..., Any], *captured: Value) -> "Score":
        inputs = [Value((), DType.float32), *(Value((), DType.int32) for _ in "bhij")]
        inputs += [Value((), DType.float32 if x.weak else x.dtype, x.weak) for x in captured]
        return cls(tracing.trace_formula(lambda *own: [function(*own)], inputs))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Score) and self.graph.structure == other.graph.structure

    def __hash__(self) -> int:
        return hash(self.graph.structure)

    def __call__(self, *inputs: Value) -> Any:
        return wrap(tracing.inline(self.graph, tuple(map(unwrap, inputs)))[0])

    @functools.cached_property
    def slope(self) -> Graph:
        """The like graph for the derivative with respect to s."""
        graph, s = self.graph, self.graph.inputs[0]

        def record(*inputs: Value) -> list[Value]:
            one = Scalar.of(1.0).astype(s.dtype)
            (slope,) = backward(graph, tracing.replay(graph, inputs), [one], [s], ())
            return [Scalar.of(0.0).astype(s.dtype) if slope is None else slope]

        return tracing.trace(record, graph.inputs, formula=True)
