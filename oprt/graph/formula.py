"""A function as an op's attribute, such as attention's `score`.

It is traced into a graph, which is the attribute. The arrays and floats that it closes over become
operands of the op, under the attribute's name. So a new lambda or a new float makes no new program.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, NamedTuple, Self, TypeGuard

import numpy as np

from oprt.dtypes import DType, as_dtype
from oprt.errors import ArgumentTypeError, ArgumentValueError
from oprt.graph import tracing
from oprt.graph.closure import Captured, Closure
from oprt.graph.ir import Binding, Graph, Node, Scalar, Value
from oprt.graph.substitution import Substitution
from oprt.graph.tracer import as_arguments, unwrap, wrap
from oprt.graph.tracing import Environment, Values, as_value, current_trace

Function = Callable[..., Any]


class Formula:
    """A graph from single numbers, and then from captured values, to a single number.

    An op takes one by annotating an attribute with this class or a subclass. Its function is then
    given a `BoundFormula`.
    """

    parameters: ClassVar[dict[str, DType]] = {"x": DType.float32}

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formula) and self.graph.structure == other.graph.structure

    def __hash__(self) -> int:
        return hash(self.graph.structure)

    def __repr__(self) -> str:
        return f"<formula of {', '.join(node.op.name for node in self.graph.nodes)}>"

    def __call__(self, *inputs: Value) -> Any:
        return wrap(tracing.inline(self.graph, tuple(map(unwrap, inputs)))[0])

    @property
    def captured(self) -> Values:
        return self.graph.inputs[len(self.parameters) :]

    @classmethod
    def inside_a_trace(cls, name: str, function: Function) -> tuple[Self, Values]:
        """With the values that it closes over."""
        graph, arrays = cls._traced(name, function)
        cls._require_pointwise(name, graph)
        recording, (closed, captured) = current_trace(), _closed(graph)
        recording.add_checks(graph.checks)
        value_for = recording.closure.value_for
        return cls(closed), tuple(value_for(arrays[x]) if x in arrays else x for x in captured)

    @classmethod
    def outside_a_trace(cls, name: str, function: Function) -> tuple[Self, tuple[Any, ...]]:
        """With the arrays and numbers that it closes over."""
        floats: list[float] = []
        recording = tracing.Trace(_ByReference(parameters=floats))
        with tracing.recording_into(recording), np.errstate(all="ignore"):
            formula, captured = cls.inside_a_trace(name, function)
            for check in recording.checks.values():
                check.enforce(floats)
            given = {each.value: each.array for each in recording.closure.arrays.values()}
            numbers = filter(_is_passed, captured)
            given |= {x: np.asarray(x.evaluate(floats)).item() for x in numbers}
        if strays := set(captured) - given.keys():
            raise ArgumentTypeError(
                f"the traced value {strays.pop()!r} comes from a function that has returned."
            )
        return formula, tuple(map(given.__getitem__, captured))

    @classmethod
    def _traced(cls, name: str, function: Function) -> tuple[Graph, dict[Value, Any]]:
        """With the arrays that some of its free values stand in for."""

        def record(function: Function) -> Graph:
            inputs = tuple(Value((), dtype) for dtype in cls.parameters.values())
            return tracing.trace(lambda *own: [_one(name, function(*as_arguments(own)))], inputs)

        try:
            return record(function), {}
        except Exception:  # Perhaps at `table[i]`, which NumPy and torch cannot hand over.
            if not _takes(function, len(cls.parameters)):
                wanted = ", ".join(cls.parameters)
                raise ArgumentTypeError(f"{name} must be a function of ({wanted}).") from None
            substitution = Substitution()
            graph = record(lambda *own: substitution(function)(*own))
            if not graph.free_values():  # It went another way, as by isinstance(table, np.ndarray).
                raise
            return graph, substitution.arrays

    @classmethod
    def _require_pointwise(cls, name: str, graph: Graph) -> None:
        """In its first parameter, for which it will be given a whole array."""
        after = {graph.inputs[0]}
        for node in graph.nodes:
            if not after.isdisjoint(node.inputs):
                if not node.pointwise or node.outputs[0].shape:
                    x = next(iter(cls.parameters))
                    raise ArgumentValueError(
                        f"{name} must be pointwise in {x}, but it gives {x} to {node.origin.name}, "
                        f"for a {node.outputs[0]!r}. Use only single numbers, and ops.where."
                    )
                after.update(node.outputs)


class BoundFormula(NamedTuple):
    """A formula with what it closes over. It can be called as the user's function can."""

    formula: Formula
    captured: tuple[Any, ...]

    def __call__(self, *arguments: Value) -> Any:
        return self.formula(*arguments, *self.captured)


class _ByReference(Closure):
    """It does not touch the arrays, which become operands. So torch's autograd can follow them."""

    def value_for(self, array: Any, key: Hashable = None) -> Value:
        if key is not None or not hasattr(array, "dtype"):
            return super().value_for(array, key)
        value = Value(tuple(array.shape), as_dtype(array.dtype))
        return self.arrays.setdefault(id(array), Captured(value, array, False)).value


def _takes(function: Function, count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except (TypeError, ValueError) as error:
        return isinstance(error, ValueError)  # It has no signature.
    return True


def _one(name: str, result: Any) -> Value:
    is_number = isinstance(result, int | float) or getattr(result, "shape", None) == ()
    if not is_number:
        raise ArgumentTypeError(
            f"{name} takes single numbers and must return one, got {result!r:.60}. "
            "Index each array that it reads down to one element."
        )
    return as_value(result)


def _is_passed(value: Value) -> TypeGuard[Scalar]:
    return isinstance(value, Scalar) and not value.literal


def _closed(graph: Graph) -> tuple[Graph, Values]:
    """With a further input for each free array, and for each number that is passed at launch."""
    used = [*(x for node in graph.nodes for x in node.inputs), *graph.outputs]
    captured = (*graph.free_values(), *dict.fromkeys(filter(_is_passed, used)))
    own = Environment((x, _stand_in(x)) for x in captured)

    def rewrite(node: Node, inputs: Values) -> Sequence[Value]:
        if node.body is None or not any(map(_is_passed, node.inputs)):
            return tracing.repeat(node, inputs)
        # Its body has numbers that were worked out from those, so it must be traced again.
        named = len(node.names) - node.names.count("")
        return node.op._record(Binding(inputs[:named], node.names[:named], node.attributes))

    whole = Graph(graph.inputs + captured, graph.nodes, graph.outputs)
    inputs = graph.inputs + own.of(captured)
    closed = tracing.trace(lambda *new: tracing.inline(whole, new, rewrite), inputs, formula=True)
    return closed, captured


def _stand_in(x: Value) -> Value:
    is_weak = x.weak and x.dtype.is_floating
    return Value(x.shape, DType.float32 if is_weak else x.dtype, is_weak)
