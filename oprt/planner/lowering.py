"""Opens the composites that are not pointwise, and simplifies. Tracing drops repeated work."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace

from oprt.graph import tracing
from oprt.graph.ir import Graph, Node, Scalar, Value
from oprt.graph.primitives import Reduction, View
from oprt.graph.registry import builtins
from oprt.graph.tracing import Values, current_trace, inline, repeat
from oprt.layout import Shape
from oprt.transforms.autodiff import filled_like


def lowered(graph: Graph, is_claimed: Callable[[Node], bool]) -> Graph:
    def rewrite(node: Node, inputs: Values) -> Values:
        if node.body is None:
            return _lower(node, inputs)
        with current_trace().within(node.origin):
            # Inside a formula, a node has yet to inherit the backend that its caller named.
            if is_claimed(replace(node, origin=current_trace().origin or node.origin)):
                return repeat(node, inputs)
            return _lower(node, inputs) if node.pointwise else inline(node.body, inputs, rewrite)

    return tracing.rewritten(graph, rewrite)


def _lower(node: Node, inputs: Values) -> Values:
    """For a primitive, or a pointwise composite."""
    with current_trace().within(node.origin):
        if node.pointwise:
            return _pointwise(node, inputs)
        if isinstance(node.op, View):
            return (_view(node, inputs[0]),)
        if isinstance(node.op, Reduction):
            return (_reduction(node, node.op, inputs[0]),)
        if node.builtin == "MatMul" and inputs[0].shape[-1] == 0:
            return _empty_product(node, *inputs)
        return repeat(node, inputs)


def _source(value: Value, op: str) -> Value:
    """The input of the `op` node that makes `value`, or else `value` itself."""
    producer = current_trace().producers.get(value)
    return producer.inputs[0] if producer and producer.builtin == op else value


def _expanded(value: Value, shape: Shape) -> Value:
    result: Value = builtins["Expand"](_source(value, "Expand"), shape=shape)
    return result


def _reshaped(value: Value, shape: Shape) -> Value:
    result: Value = _source(value, "Reshape").reshape(shape)
    return _expanded(value, shape) if isinstance(value, Scalar) else result


def _pointwise(node: Node, inputs: Values) -> Values:
    """Broadcast after the op, not before, so that the smaller operands can fuse with it."""
    narrow = tuple(_source(value, "Expand") for value in inputs)
    if all(map(operator.is_, narrow, inputs)):
        return _simplified(node, inputs) or _before_reshape(node, inputs) or repeat(node, inputs)
    if node.body:  # On narrower inputs, its outputs may no longer have one shape.
        return inline(node.body, inputs, _lower)
    narrow = tuple(
        new if new is old else new.astype(old.dtype)
        for new, old in zip(narrow, inputs, strict=True)
    )
    (result,) = _simplified(node, narrow) or repeat(node, narrow)
    return (_expanded(result, node.outputs[0].shape),)


def _simplified(node: Node, inputs: Values) -> Values | None:
    """Gradients begin with a product by one, and add up slices that they have padded."""
    if node.builtin == "Mul":
        for x, factor in (inputs, inputs[::-1]):
            is_one = isinstance(factor, Scalar) and factor.literal and factor.evaluate(()) == 1
            if is_one and (x.dtype, x.weak) == (node.outputs[0].dtype, node.outputs[0].weak):
                return (x,)
    if node.builtin == "Add":
        first, second = map(current_trace().producers.get, inputs)
        if first and second and first.builtin == second.builtin == "ConcatPad":
            ours, theirs = first.attributes["windows"], second.attributes["windows"]
            alike = (inputs[0].shape, inputs[0].dtype) == (inputs[1].shape, inputs[1].dtype)
            if alike and not any(itertools.starmap(_may_meet, itertools.product(ours, theirs))):
                return (
                    first.op(
                        *first.inputs, *second.inputs, shape=inputs[0].shape, windows=ours + theirs
                    ),
                )
    return None


def _may_meet(first: Sequence[range], second: Sequence[range]) -> bool:
    def meet(a: range, b: range) -> bool:
        return (
            bool(a and b)
            and min(a[0], a[-1]) <= max(b[0], b[-1])
            and min(b[0], b[-1]) <= max(a[0], a[-1])
        )

    return all(map(meet, first, second))


def _before_reshape(node: Node, inputs: Values) -> Values | None:
    """Work in the shape that an operand was computed in, so as to share its kernel."""
    shape = node.outputs[0].shape
    for value in inputs:
        source = _source(value, "Reshape")
        producer = current_trace().producers.get(source)
        if source is value or value.shape != shape or producer is None:
            continue
        only_unit_axes = [n for n in shape if n != 1] == [n for n in source.shape if n != 1]
        is_a_layer = producer.inputs[-1].ndim == 2 and shape[-1:] == source.shape[-1:]
        fuses = producer.pointwise or isinstance(producer.op, Reduction)
        if not (fuses or (producer.builtin == "MatMul" and (only_unit_axes or is_a_layer))):
            continue
        unchanged = [(), *[shape[-1:]] * (shape[-1:] == source.shape[-1:])]
        if all(x.shape == shape or x.shape in unchanged for x in inputs):
            moved = tuple(
                x if x.shape != shape or isinstance(x, Scalar) else _reshaped(x, source.shape)
                for x in inputs
            )
            if not any(x.weak and not isinstance(x, Scalar) for x in (*inputs, *moved)):
                results = repeat(node, moved)
                # A formula with an output that ignores those operands is no longer one loop.
                if all(result.shape == source.shape for result in results):
                    return tuple(_reshaped(result, shape) for result in results)
    return None


def _view(node: Node, x: Value) -> Value:
    shape = node.outputs[0].shape
    if node.builtin == "Alias":
        return x
    if isinstance(scalar := _source(x, "Expand"), Scalar):
        return _expanded(scalar, shape)
    if node.builtin in ("Expand", "Reshape"):
        return (_expanded if node.builtin == "Expand" else _reshaped)(x, shape)
    return repeat(node, (x,))[0]


def _reduction(node: Node, op: Reduction, x: Value) -> Value:
    """Backends see only reductions that fold something, and that keep their axes."""
    (result,) = node.outputs
    if not x.size:
        return filled_like(result, op.start(result.dtype))
    axes = tuple(axis for axis in node.attributes["axis"] if x.shape[axis] > 1)
    total = op(x, axis=axes, keepdims=True) if axes else x.astype(result.dtype)
    return _reshaped(total, result.shape)


def _empty_product(node: Node, a: Value, b: Value) -> Values:
    """A sum of no terms, as a sum of one zero, which every backend and epilogue can take."""
    column = filled_like(Value((*a.shape[:-1], 1), a.dtype), 0)
    row = filled_like(Value((*b.shape[:-2], 1, b.shape[-1]), b.dtype), 0)
    return repeat(node, (column, row))
