"""Recording op calls as a graph."""

from __future__ import annotations

import contextlib
import operator
import warnings
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from oprt.errors import ArgumentValueError, OprtError
from oprt.graph.closure import Closure
from oprt.graph.ir import (
    SCALAR_DTYPES,
    Attributes,
    Binding,
    Check,
    Graph,
    Node,
    Origin,
    Scalar,
    Value,
)
from oprt.graph.tracer import Tracer, unwrap, wrap_all
from oprt.settings import this_thread

if TYPE_CHECKING:
    from oprt.graph.op import Op

MAX_NODES = 50_000  # Planning takes up to a millisecond for each.

Values = tuple[Value, ...]
Rewrite = Callable[[Node, Values], Sequence[Value]]


class Trace:
    """The nodes recorded so far. Work that was already recorded is reused, not repeated."""

    def __init__(self, closure: Closure, in_formula: bool = False) -> None:
        self.closure, self.in_formula = closure, in_formula
        self.nodes: dict[Hashable, Node] = {}
        self.producers: dict[Value, Node] = {}
        self.checks: dict[Hashable, Check] = {}
        self.origin: Origin | None = None
        self.writes = 0  # So that a view can tell quickly that it is up to date.
        # Each result that `+=` or its kin could not write, with the user's line and the reason.
        self.rebound: list[tuple[Value, str, str]] = []

    def record(
        self,
        op: Op,
        binding: Binding,
        results: Iterable[Value],
        body: Graph | None = None,
        pointwise: bool = False,
    ) -> Values:
        """Add a node whose outputs have the types of `results`."""
        return self._add(op, *binding, results, body, pointwise, self.origin or Origin(op.name))

    def copy(self, node: Node, inputs: Values) -> Values:
        """Record a node of another graph, on inputs of the same types as its own."""
        op, names, attributes = node.op, node.names, node.attributes
        body, pointwise, origin = node.body, node.pointwise, self._origin_for(node.origin)
        return self._add(op, inputs, names, attributes, node.outputs, body, pointwise, origin)

    def _add(
        self,
        op: Op,
        inputs: Values,
        names: tuple[str, ...],
        attributes: Mapping[str, Any],
        results: Iterable[Value],
        body: Graph | None,
        pointwise: bool,
        origin: Origin,
    ) -> Values:
        if type(attributes) is not Attributes:
            attributes = Attributes(attributes)
        key = (op, names, attributes.key, origin.backend, *[value.key for value in inputs])
        if (node := self.nodes.get(key)) is None:
            if len(self.nodes) >= MAX_NODES:
                raise ArgumentValueError(
                    f"the traced function is past the limit of {MAX_NODES:,} ops. Call a jitted "
                    "step from a Python loop, and do not trace the loop."
                )
            outputs = tuple(
                [Value(v.shape, v.dtype, v.weak and type(v) is not Scalar) for v in results]
            )
            node = Node(op, inputs, names, attributes, outputs, body, pointwise, origin)
            self.nodes[key] = node
            for output in outputs:
                self.producers[output] = node
        return node.outputs

    def keep(self, node: Node, inputs: Values) -> Values:
        """Add a node of the graph that is being patched, with the results that it had there.

        That is quicker than recording it again, and leaves its readers as they are.
        """
        if any(map(operator.is_not, inputs, node.inputs)):
            node = replace(node, inputs=inputs)
        self.nodes[node] = node
        for output in node.outputs:
            self.producers[output] = node
        return node.outputs

    def within(self, origin: Origin) -> contextlib.AbstractContextManager[None]:
        """Attribute new nodes to `origin`, unless they are already part of an outer call."""
        return _Attribution(self, self._origin_for(origin))

    def instead_within(self, origin: Origin) -> contextlib.AbstractContextManager[None]:
        return _Attribution(self, origin)

    def _origin_for(self, origin: Origin) -> Origin:
        outer = self.origin
        return origin if outer is None or (origin.backend and not outer.backend) else outer

    def resumed(self) -> contextlib.AbstractContextManager[None]:
        return recording_into(self)

    def warn_of_lost_writes(self, outputs: Values, since: int = 0) -> None:
        """Of a function with these outputs, which began with `since` entries in `rebound`."""
        if rebound := self.rebound[since:]:
            del self.rebound[since:]
            needed = Graph((), tuple(self.nodes.values()), outputs).needed_for(outputs)
            used = set(outputs).union(*(node.inputs for node in needed))
            for value, place, reason in rebound:
                if value not in used:
                    file, _, line = place.rpartition(":")
                    text = (
                        f"this in-place operator gives a new array, which is never used: {reason}"
                    )
                    warnings.warn_explicit(text, UserWarning, file, int(line))

    def add_checks(self, checks: Iterable[Check]) -> None:
        self.checks.update({(check.condition.key, check.message): check for check in checks})

    def capture(self, array: Any, key: Hashable = None) -> Value:
        """A value for a real array. An op that makes one gives a `key` for its contents."""
        value = self.closure.value_for(array, key)
        widened: Value = value.astype(value.dtype.widened)
        return widened

    def number(self, number: bool | int | float, attribute: str | None = None) -> Scalar:
        """Inside a formula, a literal. A user's float stays out of the kernel where it may vary."""
        parameters = self.closure.parameters
        if self.in_formula or self.origin or type(number) is not float:
            return Scalar.of(number)
        if parameters is None:
            return Scalar.of(number, key=attribute)
        parameters.append(number)
        return Scalar.parameter(len(parameters) - 1, float)


class _Attribution:
    """Several times quicker than a generator's context manager, and there is one for each node."""

    __slots__ = ("_origin", "_outer", "_recording")

    def __init__(self, recording: Trace, origin: Origin) -> None:
        self._recording, self._origin, self._outer = recording, origin, recording.origin

    def __enter__(self) -> None:
        self._recording.origin = self._origin

    def __exit__(self, *_: object) -> None:
        self._recording.origin = self._outer


def current_trace() -> Trace:
    recording: Trace = this_thread.trace
    return recording


@contextlib.contextmanager
def recording_into(recording: Trace | None) -> Iterator[None]:
    outer = this_thread.trace
    try:
        this_thread.trace = recording
        yield
    except ValueError as error:
        # At `array[i] = tracer`, NumPy puts "setting an array element with a sequence" over ours.
        if isinstance(cause := error.__cause__, OprtError) and "sequence" in str(error):
            raise cause.with_traceback(error.__traceback__) from None
        raise
    finally:
        this_thread.trace = outer


def as_value(operand: Any, attribute: str | None = None) -> Value:
    if isinstance(operand, Value):
        return operand.value if isinstance(operand, Tracer) else operand
    number = operand.item() if isinstance(operand, np.generic) else operand
    if type(number) in SCALAR_DTYPES:
        return current_trace().number(number, attribute)
    return current_trace().capture(operand)


def stand_ins(values: Iterable[Value]) -> Values:
    """Fresh inputs of the same types. Scalars need none: every graph can use them."""
    return tuple(
        [unwrap(v) if isinstance(v, Scalar) else Value(v.shape, v.dtype, v.weak) for v in values]
    )


def trace(
    function: Callable[..., Iterable[Value]],
    inputs: Values,
    closure: Closure | None = None,
    *,
    formula: bool = False,
) -> Graph:
    """Record what `function(*inputs)` does. Arrays that it closes over stay free values."""
    outer = this_thread.trace
    recording = Trace(closure or (outer.closure if outer else Closure()), formula)
    recording.in_formula |= closure is None and bool(outer and outer.in_formula)
    with recording_into(recording):
        outputs = tuple(map(unwrap, function(*inputs)))
    recording.warn_of_lost_writes(outputs)
    nodes, checks = tuple(recording.nodes.values()), tuple(recording.checks.values())
    return Graph(inputs, nodes, outputs, checks).pruned()


def trace_formula(formula: Callable[..., Iterable[Value]], inputs: Iterable[Value]) -> Graph:
    """Record code that is written for tracers, on stand-ins for these inputs."""
    return trace(lambda *own: formula(*wrap_all(own)), stand_ins(inputs), formula=True)


def require(condition: Any, message: str, *shown: Any) -> None:
    """Refuse each call whose float attributes break `condition`. Arrays are not checked."""
    if isinstance(condition, Scalar):
        scalars: list[Any] = [unwrap(s) for s in (condition, *shown) if isinstance(s, Scalar)]
        check = Check(scalars[0], message, tuple(scalars[1:]))
        if condition.literal:
            check.enforce(())
        else:
            current_trace().add_checks([check])


def repeat(node: Node, inputs: Values) -> Values:
    """Record `node` again, on other inputs."""
    if all(map(_interchangeable, node.inputs, inputs)):
        return current_trace().copy(node, inputs)
    with current_trace().within(node.origin):
        return node.op.reapply(node, Binding(inputs, node.names, node.attributes))


def _interchangeable(old: Value, new: Value) -> bool:
    if type(old) is Scalar or type(new) is Scalar:
        return old.key == new.key
    return old.shape == new.shape and old.dtype is new.dtype


class Environment(dict[Value, Value]):
    """What each value of a graph has become. Scalars and free values stay themselves."""

    def __missing__(self, value: Value) -> Value:
        return value

    def of(self, values: Collection[Value]) -> Values:
        return tuple(map(self.get, values, values))


def replay(graph: Graph, inputs: Sequence[Value], rewrite: Rewrite = repeat) -> Environment:
    """Record `graph` in the current trace, with `rewrite` applied to each node."""
    if graph.checks:
        current_trace().add_checks(graph.checks)
    environment = Environment(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes:
        results = rewrite(node, environment.of(node.inputs))
        for at, output in enumerate(node.outputs):
            environment[output] = results[at]
    return environment


def inline(graph: Graph, inputs: Sequence[Value], rewrite: Rewrite = repeat) -> Values:
    return replay(graph, inputs, rewrite).of(graph.outputs)


def rewritten(graph: Graph, rewrite: Rewrite) -> Graph:
    """A graph with the same inputs, and `rewrite` applied to each node."""
    return trace(lambda *inputs: inline(graph, inputs, rewrite), graph.inputs)


def decomposing(stays_whole: Callable[[Node], bool], then: Rewrite = repeat) -> Rewrite:
    """Replaces composites by their bodies, at any depth. `then` gets each node that is left."""

    def rewrite(node: Node, inputs: Values) -> Sequence[Value]:
        if (body := node.body) is None:
            return then(node, inputs)
        with (recording := current_trace()).within(node.origin):
            # Inside a formula, a node has yet to inherit the backend that its caller named.
            if recording.origin and recording.origin.backend != node.origin.backend:
                node = replace(node, origin=recording.origin)
            if stays_whole(node):
                return then(node, inputs)
            rule = node.op.decomposition_rule
            return inline(rule(node) if rule else body, inputs, rewrite)

    return rewrite
