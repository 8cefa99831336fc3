"""Recording op calls as a graph, and the seam through which they run when nothing records."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Protocol, cast

from oprt.errors import ArgumentTypeError
from oprt.graph.ir import SCALAR_DTYPES, Binding, Check, Graph, Node, Origin, Scalar, Value
from oprt.graph.registry import builtins
from oprt.settings import this_thread

if TYPE_CHECKING:
    from oprt.graph.op import Op

Values = tuple[Value, ...]
Rewrite = Callable[[Node, Values], Sequence[Value]]


class Evaluator(Protocol):
    """What the runtime provides to this layer, which cannot import it."""

    def run(
        self,
        op: Op,
        inputs: tuple[Any, ...],
        keywords: dict[str, Any],
        backend: str | None,
        device: Any,
        out: Any,
    ) -> Any:
        """Run one op on real arrays."""

    def snapshot(self, array: Any) -> Any:
        """A private, dense copy of an array, as a tensor."""


evaluator = cast(Evaluator, None)  # Set when oprt is imported.


class Trace:
    """The nodes recorded so far. Work that was already recorded is reused, not repeated."""

    def __init__(self) -> None:
        self.nodes: dict[Hashable, Node] = {}
        self.producers: dict[Value, Node] = {}
        self.checks: dict[Hashable, Check] = {}
        self._captured: dict[int, tuple[Any, Value]] = {}
        self._origin: Origin | None = None

    def record(
        self,
        op: Op,
        binding: Binding,
        results: Iterable[Value],
        body: Graph | None = None,
        pointwise: bool = False,
    ) -> Values:
        """Add a node whose outputs have the types of `results`."""
        inputs, names, attributes = binding
        origin = self._origin or Origin(op.name)
        key = (op, tuple(v.key for v in inputs), names, frozen(attributes), origin.backend)
        if key not in self.nodes:
            outputs = tuple(Value(value.shape, value.dtype) for value in results)
            node = Node(op, inputs, names, attributes, outputs, body, pointwise, origin)
            self.nodes[key] = node
            self.producers.update(dict.fromkeys(outputs, node))
        return self.nodes[key].outputs

    @contextlib.contextmanager
    def within(self, origin: Origin) -> Iterator[None]:
        """Attribute new nodes to `origin`, unless they are already part of an outer call."""
        outer = self._origin
        if outer is None or (origin.backend and not outer.backend):
            self._origin = origin
        try:
            yield
        finally:
            self._origin = outer

    def add_checks(self, checks: Iterable[Check]) -> None:
        self.checks.update({(check.condition.key, check.message): check for check in checks})

    def capture(self, array: Any) -> Value:
        """A value for a real array that the traced code closes over."""
        if id(array) not in self._captured:
            constant = builtins["Constant"](array=Opaque(evaluator.snapshot(array)))
            self._captured[id(array)] = array, constant.astype(constant.dtype.widened)
        return self._captured[id(array)][1]


class Opaque:
    """An attribute that is compared by identity."""

    def __init__(self, contents: Any) -> None:
        self.contents = contents

    def __repr__(self) -> str:
        return "..."


def current_trace() -> Trace:
    recording: Trace = this_thread.trace
    return recording


@contextlib.contextmanager
def recording_into(recording: Trace | None) -> Iterator[None]:
    outer = this_thread.trace
    try:
        this_thread.trace = recording
        yield
    finally:
        this_thread.trace = outer


def frozen(attribute: Any) -> Any:
    """A key for an attribute, under which 1, 1.0 and True differ."""
    if isinstance(attribute, list | tuple):
        return tuple(map(frozen, attribute))
    if isinstance(attribute, dict):
        return tuple((name, frozen(value)) for name, value in attribute.items())
    return type(attribute), attribute


def as_value(operand: Any) -> Value:
    if isinstance(operand, Value):
        return operand
    if type(operand) in SCALAR_DTYPES:
        return Scalar.of(operand)
    return current_trace().capture(operand)


def stand_ins(values: Iterable[Value]) -> Values:
    """Fresh inputs of the same types. Scalars need none: every graph can use them."""
    return tuple(v if isinstance(v, Scalar) else Value(v.shape, v.dtype) for v in values)


def trace(function: Callable[..., Iterable[Value]], inputs: Values) -> Graph:
    """Record what `function(*inputs)` does."""
    with recording_into(recording := Trace()):
        outputs = tuple(function(*inputs))
    nodes, checks = tuple(recording.nodes.values()), tuple(recording.checks.values())
    return Graph(inputs, nodes, outputs, checks).pruned()


def require_closed(graph: Graph) -> None:
    if free := graph.free_values():
        raise ArgumentTypeError(
            f"the traced value {free[0]!r} comes from another function. Pass it as an argument."
        )


def require(condition: Any, message: str, *shown: Any) -> None:
    """Refuse each call whose float attributes break `condition`. Arrays are not checked."""
    if isinstance(condition, Scalar):
        check = Check(condition, message, tuple(s for s in shown if isinstance(s, Scalar)))
        if condition.literal:
            check.enforce(())
        else:
            current_trace().add_checks([check])


def repeat(node: Node, inputs: Values) -> Values:
    """Record `node` again, on other inputs."""
    recording = current_trace()
    binding = Binding(inputs, node.names, dict(node.attributes))
    with recording.within(node.origin):
        if all(map(_interchangeable, node.inputs, inputs)):
            return recording.record(node.op, binding, node.outputs, node.body, node.pointwise)
        return node.op.reapply(node, binding)


def _interchangeable(old: Value, new: Value) -> bool:
    if isinstance(old, Scalar) or isinstance(new, Scalar):
        return old.key == new.key
    return old.shape == new.shape and old.dtype is new.dtype


class Environment(dict[Value, Value]):
    """What each value of a graph has become. Scalars and free values stay themselves."""

    def __missing__(self, value: Value) -> Value:
        return value

    def of(self, values: Iterable[Value]) -> Values:
        return tuple(self[value] for value in values)


def replay(graph: Graph, inputs: Sequence[Value], rewrite: Rewrite = repeat) -> Environment:
    """Record `graph` in the current trace, with `rewrite` applied to each node."""
    current_trace().add_checks(graph.checks)
    environment = Environment(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes:
        outputs = rewrite(node, environment.of(node.inputs))
        environment.update(zip(node.outputs, outputs, strict=True))
    return environment


def inline(graph: Graph, inputs: Sequence[Value], rewrite: Rewrite = repeat) -> Values:
    return replay(graph, inputs, rewrite).of(graph.outputs)


def rewritten(graph: Graph, rewrite: Rewrite) -> Graph:
    """A graph with the same inputs, and `rewrite` applied to each node."""
    return trace(lambda *inputs: inline(graph, inputs, rewrite), graph.inputs)


def opened(graph: Graph) -> Graph:
    """The same work, in primitives alone."""

    def open_node(node: Node, inputs: Values) -> Values:
        return inline(node.body, inputs, open_node) if node.body else repeat(node, inputs)

    return rewritten(graph, open_node)
