"""Turning a graph for one example into a graph for a batch. The batch is always axis 0."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

from oprt.errors import ArgumentTypeError
from oprt.graph import tracing
from oprt.graph.ir import Binding, Graph, Node, Scalar, Value
from oprt.graph.op import Primitive, as_outputs
from oprt.graph.primitives import expanded
from oprt.graph.tracer import wrap_all
from oprt.graph.tracing import Values, current_trace, repeat
from oprt.layout import padded
from oprt.transforms.autodiff import (
    Cotangents,
    Pullback,
    or_zeros,
    record_with_gradient,
    spread,
    through,
)


def batch(graph: Graph, inputs: Values, batched: Sequence[bool]) -> tuple[Values, list[bool]]:
    """Record `graph` on a batch, and say which outputs have the batch's axis."""
    has_batch = {value for value, flag in zip(graph.inputs, batched, strict=True) if flag}

    def rewrite(node: Node, inputs: Values) -> Values:
        flags = [value in has_batch for value in node.inputs]
        if not any(flags):
            return repeat(node, inputs)
        with current_trace().within(node.origin):
            outputs, out_flags = _batch_node(node, inputs, flags)
        has_batch.update(v for v, flag in zip(node.outputs, out_flags, strict=True) if flag)
        return outputs

    return tracing.inline(graph, inputs, rewrite), [value in has_batch for value in graph.outputs]


def _batch_node(node: Node, inputs: Values, batched: list[bool]) -> tuple[Values, list[bool]]:
    everything = [True] * len(node.outputs)
    # A user's gradient rule may sum along an axis, though the formula does not.
    has_users_rule = node.body and node.op.gradient_rule and not node.op.builtin
    if node.pointwise and not (has_users_rule or node.op.batching_rule):
        return _broadcast(node, inputs, batched), everything
    if rule := node.op.batching_rule:
        binding = Binding(wrap_all(inputs), node.names, node.attributes)
        positional, keywords = node.op.schema.arguments(binding)
        if (results := rule(batched, *positional, **keywords)) is not None:
            return as_outputs(results), everything
    if node.body and node.op.gradient_rule:
        return _with_batched_gradient(node, inputs, batched), everything
    if node.body:
        return batch(node.body, inputs, batched)
    if isinstance(node.op, Primitive) and node.op.takes_batch_axis:
        pairs = zip(inputs, all_batched(inputs, batched), strict=True)
        return repeat(node, tuple(x if isinstance(x, Scalar) else y for x, y in pairs)), everything
    raise ArgumentTypeError(f"{node.op.name} has no batching rule.")


def _broadcast(node: Node, inputs: Values, batched: Sequence[bool]) -> Values:
    outputs = repeat(node, aligned(inputs, batched, node.outputs[0].ndim))
    # An output that does not use the batched inputs has no batch axis yet.
    shape = (_size(inputs, batched), *node.outputs[0].shape)
    return tuple(expanded(y, shape) for y in outputs)


def _size(inputs: Sequence[Value], batched: Sequence[bool]) -> int:
    return len(inputs[list(batched).index(True)])


def aligned(inputs: Sequence[Value], batched: Sequence[bool], rank: int) -> Values:
    """The inputs, ready to broadcast: the batch's axis goes in front of `rank` others."""
    pairs = zip(inputs, batched, strict=True)
    return tuple(x.reshape(len(x), *padded(x.shape[1:], rank)) if flag else x for x, flag in pairs)


def all_batched(
    inputs: Sequence[Value], batched: Sequence[bool], size: int | None = None
) -> Values:
    size = _size(inputs, batched) if size is None else size
    pairs = zip(inputs, batched, strict=True)
    return tuple(x if flag else x._op("Expand")(x, shape=(size, *x.shape)) for x, flag in pairs)


def _on_batch(function: Callable[..., Any], inputs: Values, batched: Sequence[bool]) -> Values:
    pairs = zip(inputs, batched, strict=True)
    examples = [Value(x.shape[1:], x.dtype) if flag else x for x, flag in pairs]
    graph = tracing.trace(function, tracing.stand_ins(examples))
    return all_batched(*batch(graph, inputs, batched), _size(inputs, batched))


def _with_batched_gradient(node: Node, inputs: Values, batched: list[bool]) -> Values:
    """Decomposing the op would lose its own gradient rule, so both are batched into a new op."""
    body, count = node.body, len(inputs)
    assert body

    def formula(*values: Value) -> Values:
        if node.pointwise:  # It stays the same op, for which a plugin may have a kernel.
            return _broadcast(node, values, batched)
        return _on_batch(lambda *example: tracing.inline(body, example), values, batched)

    def pullback(_: Node, inputs: Values, cotangents: Cotangents, needed: list[bool]) -> Cotangents:
        is_given = [dy is not None for dy in cotangents]

        def gradients(*values: Value) -> Values:
            found = through(node, values[:count], spread(values[count:], is_given), needed)
            return tuple(compress(map(or_zeros, found, values), needed))

        given = [dy for dy in cotangents if dy is not None]
        return spread(
            _on_batch(gradients, (*inputs, *given), batched + [True] * len(given)), needed
        )

    return record_with_gradient(
        node.op.name, formula, Pullback(pullback), inputs, may_stay_whole=False
    )
