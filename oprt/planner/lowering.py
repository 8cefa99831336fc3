"""Opens the composites that are not pointwise, and simplifies. Tracing drops repeated work."""

from __future__ import annotations

import operator

from oprt.graph import tracing
from oprt.graph.ir import Graph, Node, Scalar, Value
from oprt.graph.primitives import Reduction, View
from oprt.graph.registry import builtins
from oprt.graph.tracing import Values, current_trace, inline, repeat
from oprt.layout import Shape
from oprt.transforms.autodiff import filled_like


def lowered(graph: Graph) -> Graph:
    return tracing.rewritten(graph, _lower)


def _lower(node: Node, inputs: Values) -> Values:
    with current_trace().within(node.origin):
        if node.pointwise:
            return _pointwise(node, inputs)
        if node.body:
            return inline(node.body, inputs, _lower)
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
        return repeat(node, inputs)
    if node.body:  # On narrower inputs, its outputs may no longer have one shape.
        return inline(node.body, inputs, _lower)
    narrow = tuple(
        new if new is old else new.astype(old.dtype)
        for new, old in zip(narrow, inputs, strict=True)
    )
    return (_expanded(repeat(node, narrow)[0], node.outputs[0].shape),)


def _view(node: Node, x: Value) -> Value:
    shape = node.outputs[0].shape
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
