"""Rewrites that save work, or help fusion. Tracing has already dropped repeated work."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable

from oprt.graph.indexing import is_fetch
from oprt.graph.ir import Node, Scalar, Value
from oprt.graph.precision import BARRIER
from oprt.graph.primitives import (
    Broadcast,
    Moment,
    Reduction,
    Reshaping,
    View,
    expanded,
    filled,
    permutation_of,
)
from oprt.graph.tracing import Rewrite, Values, current_trace, inline, repeat
from oprt.layout import Shape, padded

# A reduction of so few terms is unrolled: along the last axis, and across it.
FEW_NEIGHBOURS, FEW_ROWS = 4, 8
MAX_ANCESTORS = 32  # That are searched for the kernel that a value comes from.


def simplifying(is_claimed: Callable[[Node], bool]) -> Rewrite:
    def rewrite(node: Node, inputs: Values) -> Values:
        if _is_worth_unrolling(node, inputs) and not (node.origin.backend or is_claimed(node)):
            with current_trace().within(node.origin):
                return (_unrolled(node, inputs[0]),)
        if not (node.body and is_claimed(node)):
            return _simplify(node, inputs)
        with current_trace().within(node.origin):
            return (not node.origin.backend and _by_own_rule(node, inputs)) or repeat(node, inputs)

    return rewrite


def _simplify(node: Node, inputs: Values) -> Values:
    with current_trace().within(node.origin):
        if node.pointwise:
            return _pointwise(node, inputs)
        if simpler := _by_own_rule(node, inputs):
            return simpler
        if is_fetch(node) and (moved := _fetched_before_reshape(node, *inputs)) is not None:
            return (moved,)
        if isinstance(node.op, View):
            return (_view(node, inputs[0]),)
        if isinstance(node.op, Reduction):
            return (_reduction(node, node.op, inputs[0]),)
        return repeat(node, inputs)


def _by_own_rule(node: Node, inputs: Values) -> Values | None:
    rule = node.op.simplification_rule
    return None if rule is None or (result := rule(node, *inputs)) is None else (result,)


def _source(value: Value, kind: type[View]) -> Value:
    """The input of the view of this kind that makes `value`, or else `value` itself."""
    producer = current_trace().producers.get(value)
    return producer.inputs[0] if producer and type(producer.op) is kind else value


def _expanded(value: Value, shape: Shape) -> Value:
    return expanded(_source(value, Broadcast), shape)


def reshaped(value: Value, shape: Shape) -> Value:
    source = _source(value, Reshaping)
    result: Value = source if source.shape == shape else source.reshape(shape)
    return _expanded(value, shape) if isinstance(value, Scalar) else result


def remapped(node: Node, inputs: Values) -> Values:
    """It on inputs of other shapes. A pointwise formula that is then no one loop is decomposed."""
    results = repeat(node, inputs)
    producer = current_trace().producers.get(results[0])
    if node.body and producer and producer.body and not producer.pointwise:
        return inline(node.body, inputs, remapped)
    return results


def _pointwise(node: Node, inputs: Values) -> Values:
    """Broadcast after the op, not before, so that the smaller operands can fuse with it."""
    makers = {type(by.op) for by in map(current_trace().producers.get, inputs) if by}
    if Broadcast not in makers:
        simpler = _by_own_rule(node, inputs)
        if not simpler and Reshaping in makers:
            simpler = _before_reshape(node, inputs)
        return simpler or repeat(node, inputs)
    if node.body:  # On narrower inputs, its outputs may no longer have one shape.
        return inline(node.body, inputs, _simplify)
    narrow = tuple(
        x if (source := _source(x, Broadcast)) is x else source.astype(x.dtype) for x in inputs
    )
    (result,) = _by_own_rule(node, narrow) or repeat(node, narrow)
    return (_expanded(result, node.outputs[0].shape),)


def _before_reshape(node: Node, inputs: Values) -> Values | None:
    """Work in the shape that an operand was computed in, so as to share its kernel."""
    shape = node.outputs[0].shape
    for value in inputs:
        source = _source(value, Reshaping)
        producer = current_trace().producers.get(source)
        if source is value or value.shape != shape or producer is None:
            continue
        only_unit_axes = [n for n in shape if n != 1] == [n for n in source.shape if n != 1]
        keeps_rows = shape[-1:] == source.shape[-1:]
        is_a_layer = keeps_rows and [x.ndim for x in producer.inputs[-1:]] == [2]
        fuses = producer.pointwise or isinstance(producer.op, Reduction) or is_fetch(producer)
        if not (fuses or (producer.op.takes_epilogue and (only_unit_axes or is_a_layer))):
            continue
        unchanged = [(), *[shape[-1:]] * keeps_rows]
        if all(x.shape == shape or x.shape in unchanged for x in inputs):
            moved = tuple(
                x if x.shape != shape or isinstance(x, Scalar) else reshaped(x, source.shape)
                for x in inputs
            )
            if not any(x.weak and not isinstance(x, Scalar) for x in (*inputs, *moved)):
                results = repeat(node, moved)
                # A formula with an output that ignores those operands is no longer one loop.
                if all(result.shape == source.shape for result in results):
                    return tuple(reshaped(result, shape) for result in results)
    return None


def _fetched_before_reshape(node: Node, x: Value, *indices: Value) -> Value | None:
    """In the shape that x was computed in, as by a group norm, so that a pool can inline it."""
    source, rank, (y,) = _source(x, Reshaping), len(indices), node.outputs
    producer, kept = current_trace().producers.get(source), source.shape[:-rank]
    if source is x or not (producer and producer.pointwise) or y.size * 2 > x.size:
        return None
    is_own_axes = node.attributes["axes"] == (*range(y.ndim - rank), *[None] * rank)
    if not is_own_axes or source.shape[-rank:] != x.shape[-rank:] or source.ndim < x.ndim:
        return None
    attributes = {**node.attributes, "axes": (*range(len(kept)), *[None] * rank)}
    indices = tuple(each.reshape(padded(each.shape, source.ndim)) for each in indices)
    return reshaped(node.op.emit(source, *indices, **attributes), y.shape)


def _view(node: Node, x: Value) -> Value:
    shape = node.outputs[0].shape
    if isinstance(scalar := _source(x, Broadcast), Scalar):
        return _expanded(scalar, shape)
    if isinstance(node.op, Broadcast | Reshaping) and _source(x, type(node.op)) is not x:
        return (_expanded if isinstance(node.op, Broadcast) else reshaped)(x, shape)
    return repeat(node, (x,))[0]


def _reduction(node: Node, op: Reduction, x: Value) -> Value:
    """Backends see only reductions that reduce something, and that keep their axes."""
    (result,) = node.outputs
    if not x.size:
        return filled(result.shape, result.dtype, op.start(result.dtype))
    axes = tuple(axis for axis in node.attributes["axis"] if x.shape[axis] > 1)
    if axes[:1] == (0,) and (moved := _before_transpose(op, x, axes)) is not None:
        return reshaped(moved, result.shape)
    if axes and axes == node.attributes["axis"] and node.attributes["keepdims"]:
        return repeat(node, (x,))[0]
    total = op.emit(x, axis=axes, keepdims=True) if axes else x.astype(result.dtype)
    return reshaped(total, result.shape)


def _before_transpose(op: Reduction, x: Value, axes: tuple[int, ...]) -> Value | None:
    """A vector of totals, such as a bias's gradient, in the kernel that computes their terms."""
    producers = current_trace().producers
    view, is_vector = producers.get(x), sum(n > 1 for n in x.shape) == len(axes) + 1
    if not (view and is_vector) or isinstance(op, Moment) or not (order := permutation_of(view)):
        return None
    source = producers.get(view.inputs[0])
    if not (source and source.pointwise) or list(order) == sorted(order):
        return None
    total: Value = op.emit(
        view.inputs[0], axis=tuple(sorted(order[a] for a in axes)), keepdims=True
    )
    return total


def _is_worth_unrolling(node: Node, inputs: Values) -> bool:
    """Totals that keep a last axis are likely to be used along it, which their own kernel does."""
    if not isinstance(node.op, Reduction) or not (x := node.inputs[0]).size:
        return False
    if (terms := x.size // node.outputs[0].size) == x.size or isinstance(node.op, Moment):
        return False
    if x.ndim - 1 in node.attributes["axis"]:
        return 1 < terms <= FEW_NEIGHBOURS and not node.attributes["keepdims"]
    return 1 < terms <= FEW_ROWS and not _is_made_whole(inputs[0])


def _is_made_whole(x: Value) -> bool:
    """Whether it comes from a matmul or from its rows' totals, so that windows would store it."""
    producers, ancestors = current_trace().producers, [x]
    for value in itertools.islice(ancestors, MAX_ANCESTORS):
        if (node := producers.get(value)) is None:
            continue
        if node.pointwise:
            ancestors += node.arrays
        elif isinstance(node.op, Reduction) and x.ndim - 1 in node.attributes["axis"]:
            if node.inputs[0].shape == x.shape:
                return True
        elif node.op.takes_epilogue and value.shape == x.shape:
            return True
    return False


def _unrolled(node: Node, x: Value) -> Value:
    """As pointwise work on windows, such as a sum over x, y and z, it fuses with anything."""
    assert isinstance(node.op, Reduction)
    (result,), axes = node.outputs, node.attributes["axis"]
    windows = itertools.product(
        *(
            [range(at, at + 1) for at in range(size)] if axis in axes else [range(size)]
            for axis, size in enumerate(x.shape)
        )
    )
    if x.dtype.is_half and (producer := current_trace().producers.get(x)) and producer.pointwise:
        x = x.astype(result.dtype.computed_in)  # With several readers, it would be rounded.
    terms = (x._windowed(each).astype(result.dtype.computed_in) for each in windows)
    total = functools.reduce(node.op.join.emit, terms)
    if total.dtype is not result.dtype:  # A cast would round it, which the reduction does not.
        total = BARRIER.emit(total, dtype=result.dtype)
    return reshaped(total, result.shape)
