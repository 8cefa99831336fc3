"""Reverse-mode differentiation of a graph."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from oprt.dtypes import DType
from oprt.errors import ArgumentTypeError, ArgumentValueError, prefix_errors
from oprt.graph import tracing
from oprt.graph.ir import Binding, Graph, Node, Origin, Scalar, Value, common_dtype
from oprt.graph.op import Body, Composite, Op, as_outputs
from oprt.graph.primitives import expanded, filled
from oprt.graph.registry import on_change
from oprt.graph.schema import REQUIRED, Input, Schema
from oprt.graph.tracer import unwrap, wrap_all
from oprt.graph.tracing import Environment, Values, as_value, current_trace
from oprt.layout import Shape, broadcast_shapes, broadcasts_to, padded
from oprt.pickling import portable
from oprt.transforms.cotangents import Totals

T = TypeVar("T")
Cotangents = Sequence[Value | None]  # None stands for zeros.


@dataclass(frozen=True)
class Pullback:
    """The gradient rule of an op that a transform makes. It takes the IR's values.

    Unlike a user's, it is told which cotangents are absent, and which inputs need a gradient.
    """

    function: Callable[[Node, Values, Cotangents, list[bool]], Cotangents]


class _NotElementwiseError(Exception):
    """A hand-written rule has summed a gradient that was wanted for each element."""


def backward(
    graph: Graph,
    forward: Environment,
    cotangents: Cotangents,
    wanted: Sequence[Value],
    elementwise: Shape | None = None,
) -> list[Value | None]:
    """Record the gradients of the `wanted` values, given a replay of the graph.

    For a pointwise graph, `elementwise` leaves each at that shape, with no sum over a broadcast.
    """
    active = set(filter(_is_differentiable, wanted))
    for node in graph.nodes:
        if not active.isdisjoint(node.inputs):
            active.update(filter(_is_differentiable, node.outputs))

    totals = Totals()

    def accumulate(values: Values, contributions: Cotangents) -> None:
        for value, contribution in zip(values, contributions, strict=True):
            if contribution is None or value not in active:
                continue
            if elementwise is None:
                contribution = _fitted(contribution, value)
            elif contribution.shape != elementwise:
                raise _NotElementwiseError
            totals.add(value, contribution.astype(value.dtype))

    accumulate(graph.outputs, cotangents)
    for node in reversed(graph.nodes):
        needed = [value in active for value in node.inputs]
        if any(needed) and any(value in totals for value in node.outputs):
            inputs = forward.of(node.outputs if node.op.slope_is_same_at_result else node.inputs)
            incoming = list(map(totals.get, node.outputs))
            with current_trace().within(Origin(f"{node.origin.name}Gradient")):
                accumulate(node.inputs, _pulled_back(node, inputs, incoming, needed, elementwise))
    return [totals.get(value) for value in wanted]


def _is_differentiable(value: Value) -> bool:
    return value.dtype.is_floating and not isinstance(value, Scalar)


def through(
    node: Node,
    inputs: Values,
    cotangents: Cotangents,
    needed: list[bool],
    elementwise: Shape | None = None,
) -> Cotangents:
    """One node's contributions to its inputs' gradients."""
    if isinstance(rule := node.op.gradient_rule, Pullback):
        return rule.function(node, inputs, cotangents, needed)
    by_hand = _by_rule(node, inputs, cotangents) if node.op.gradient_rule else {}
    # A hand-written rule covers the tensors. An attribute that is learned uses the formula.
    rest = [index for index, need in enumerate(needed) if need and index not in by_hand]
    derived: dict[int, Value | None] = {}
    if rest:
        if node.body is None:
            raise ArgumentTypeError(f"{node.op.name} has no gradient. Use define_gradient.")
        wanted = [node.body.inputs[index] for index in rest]
        forward = tracing.replay(node.body, inputs)
        derived = dict(
            zip(rest, backward(node.body, forward, cotangents, wanted, elementwise), strict=True)
        )
    return [by_hand.get(index, derived.get(index)) for index in range(len(inputs))]


@functools.lru_cache(maxsize=1024)
def _backward_op(op: Op) -> Composite:
    return Composite(f"{op.name}Backward", op.function, builtin=op.builtin, schema=op.schema)


on_change.append(_backward_op.cache_clear)  # It would keep an op that has been replaced.


def _pulled_back(
    node: Node, inputs: Values, cotangents: Cotangents, needed: list[bool], shape: Shape | None
) -> Cotangents:
    dy = tuple(each for each in cotangents if each is not None)
    is_own = isinstance(node.op.gradient_rule, Pullback)
    if node.body and node.pointwise and shape is None and not is_own:
        # As one node that starts again from the inputs, so that no intermediate is kept for it.
        with contextlib.suppress(_NotElementwiseError):
            body, places = _traced_pullback(node, inputs, cotangents, needed, node.outputs[0].shape)
            if places and all(dx.shape == node.outputs[0].shape for dx in body.graph.outputs):
                marks = (*needed, *(each is not None for each in cotangents))
                names, attributes = node.names + ("",) * len(dy), {**node.attributes, "for": marks}
                binding = Binding(inputs + dy, names, attributes)
                return _placed(_backward_op(node.op).record_body(body, binding), places, inputs)
    if node.body is None or not node.is_all_builtin:
        return through(node, inputs, cotangents, needed, shape)
    body, places = _traced_pullback(node, inputs, cotangents, needed, shape)
    current_trace().add_checks(body.checks)
    return _placed(tracing.inline(body.graph, inputs + dy + body.free), places, inputs)


def _traced_pullback(
    node: Node, inputs: Values, cotangents: Cotangents, needed: list[bool], shape: Shape | None
) -> tuple[Body, list[int]]:
    """From the inputs and the cotangents that there are, to the gradients of the listed inputs."""
    types = [None if value is None else value._type for value in (*inputs, *cotangents)]
    known, key = current_trace().closure.traced, (node.op, node.body, shape, *needed, *types)
    places: list[int] = []

    def formula(*values: Value) -> list[Value]:
        own = spread(values[len(inputs) :], [dy is not None for dy in cotangents])
        gradients = through(node, values[: len(inputs)], own, needed, shape)
        present = {at: dx for at, dx in enumerate(gradients) if needed[at] and dx is not None}
        places.extend(present)
        return list(present.values())

    if key not in known or not node.is_all_builtin:  # A user's rule may read a variable.
        operands = (*inputs, *(dy for dy in cotangents if dy is not None))
        known[key] = Body.of(formula, operands), places
    traced: tuple[Body, list[int]] = known[key]
    return traced


def spread(values: Iterable[T], is_present: Iterable[bool]) -> list[T | None]:
    """The inverse of `itertools.compress`."""
    remaining = iter(values)
    return [next(remaining) if flag else None for flag in is_present]


def _placed(gradients: Values, places: list[int], inputs: Values) -> Cotangents:
    return list(map(dict(zip(places, gradients, strict=True)).get, range(len(inputs))))


def _by_rule(node: Node, inputs: Values, cotangents: Cotangents) -> dict[int, Value | None]:
    op = node.op
    assert callable(op.gradient_rule)
    binding = Binding(wrap_all(inputs), node.names, node.attributes)
    positional, keywords = op.schema.arguments(binding)
    dense = wrap_all(map(or_zeros, cotangents, node.outputs))
    with prefix_errors(f"the gradient rule of {op.name}"):
        result = op.gradient_rule(*positional, *dense, **keywords)
        gradients = result if isinstance(result, tuple | list) else [result]
        if len(gradients) != len(positional):
            raise ArgumentTypeError(
                f"returned {len(gradients)} gradients for {len(positional)} inputs."
            )
        return {
            index: None if gradient is None else _broadcast_against(as_value(gradient), value)
            for index, (value, gradient) in enumerate(
                pair for pair in zip(positional, gradients, strict=True) if pair[0] is not None
            )
        }


def _broadcast_against(gradient: Value, value: Value) -> Value:
    if gradient.shape == value.shape:
        return gradient
    return expanded(gradient, broadcast_shapes(gradient.shape, value.shape))


def _fitted(gradient: Value, value: Value) -> Value:
    """Undo broadcasting and promotion: sum over the axes that `value` lacks, and cast."""
    own = padded(value.shape, gradient.ndim)
    if axes := tuple(axis for axis, size in enumerate(gradient.shape) if size != own[axis]):
        wide = (
            gradient.astype(value.dtype)
            if value.dtype.itemsize > gradient.dtype.itemsize
            else gradient
        )
        gradient = wide.sum(axes, keepdims=True)
    fitted: Value = gradient.astype(value.dtype).reshape(value.shape)
    return fitted


def or_zeros(gradient: Value | None, value: Value) -> Value:
    return filled(value.shape, value.dtype, 0) if gradient is None else gradient


def as_cotangents(given: Sequence[Value], outputs: Values) -> list[Value]:
    """Check a caller's cotangents, which may be broadcast, against the outputs."""
    if len(given) != len(outputs):
        raise ArgumentTypeError(
            f"needs {len(outputs)} dy, one for each floating output, got {len(given)}."
        )
    cotangents = []
    for dy, output in zip(given, outputs, strict=True):
        if not broadcasts_to(dy.shape, output.shape):
            raise ArgumentValueError(
                f"dy has shape {dy.shape}, but the output has shape {output.shape}."
            )
        cotangents.append(_broadcast_against(dy.astype(output.dtype), output))
    return cotangents


def pull_back(function: Callable[..., Any], inputs: Values, *dy: Value) -> Values:
    """For formulas: the gradient of `function` for each floating input."""
    inputs, dy = tuple(map(unwrap, inputs)), tuple(map(unwrap, dy))
    if not any(value.dtype.is_floating for value in inputs):
        inputs = tuple(value.astype(DType.float32) for value in inputs)
    dtype = common_dtype(*inputs)
    inputs = tuple(value.astype(dtype) if value.weak else value for value in inputs)
    graph = tracing.trace(
        lambda *own: [y for y in as_outputs(function(*wrap_all(own))) if y.dtype.is_floating],
        tuple(Value(value.shape, value.dtype) for value in inputs),
    )
    wanted = [value for value in graph.inputs if value.dtype.is_floating]
    cotangents = as_cotangents(dy, graph.outputs)
    gradients = backward(graph, tracing.replay(graph, inputs), cotangents, wanted)
    return wrap_all(map(or_zeros, gradients, wanted))


def record_with_gradient(
    name: str,
    formula: Callable[..., Values],
    pullback: Pullback,
    inputs: Values,
    *,
    may_stay_whole: bool = True,
) -> Values:
    """One node of a new op, whose formula takes the IR's values.

    Unless it `may_stay_whole`, backends are offered the formula's nodes even if it is pointwise.
    """
    names = tuple(f"x{at}" for at in range(len(inputs)))
    op = Composite(name, formula, builtin=False, schema=Schema(tuple(map(Input, names)), {}))
    op.gradient_rule = pullback
    body = Body.of(formula, inputs)
    body = body._replace(is_pointwise=body.is_pointwise and may_stay_whole)
    return op.record_body(body, Binding(inputs, names, {}))


@portable
class DerivedGradient(Composite):
    """The op `(*inputs, dy)` that gives the gradient for each of another op's floating inputs."""

    def __init__(self, op: Op, name: str) -> None:
        self.forward = op
        inputs = [
            Input(n, None if default is None else REQUIRED) for n, default in op.schema.inputs
        ]
        dy = "dy"
        while dy in (*(each.name for each in inputs), *op.schema.attributes):
            dy += "_"
        schema = replace(op.schema, inputs=(*inputs, Input(dy)), variadic=True, by_position=False)
        doc = f"The gradient of {op.name}, derived from its formula."
        super().__init__(name, self._gradients, builtin=op.builtin, schema=schema, doc=doc)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"function": None}  # cloudpickle would name the method's module.

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"function": self._gradients})

    @property
    def formula(self) -> None:
        return None

    def _gradients(self, /, *arguments: Any, **attributes: Any) -> Values:
        count = len(self.forward.schema.inputs)
        given = {at: value for at, value in enumerate(arguments[:count]) if value is not None}

        def forward(*values: Value) -> Any:
            by_place = dict(zip(given, values, strict=True))
            return self.forward(*map(by_place.get, range(count)), **attributes)

        return pull_back(forward, tuple(given.values()), *arguments[count:])
