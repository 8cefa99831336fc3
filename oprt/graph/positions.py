"""Arithmetic on positions, in the index space of one kernel."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from oprt.affine import Affine, identity
from oprt.dtypes import DType, index_dtype
from oprt.graph.indexing import LOAD, STRIDED, WRITE, Outside
from oprt.graph.ir import Binding, Scalar, Value
from oprt.graph.op import Op
from oprt.graph.primitives import Broadcast
from oprt.graph.registry import builtins
from oprt.graph.tracing import current_trace
from oprt.layout import Shape, broadcast_shapes, padded

Position = Affine | Value  # Along one axis of an array. A value holds integers.
Positions = tuple[Position, ...]
Condition = Value | bool


def _recorded(
    op: Op, inputs: Sequence[Value], like: Value, shape: Shape, /, **attributes: Any
) -> Value:
    """An array that has the dtype of `like`, and is as weak."""
    names = op.schema.input_names
    binding = Binding(tuple(inputs), names + names[-1:] * (len(inputs) - len(names)), attributes)
    result = Value(shape, like.dtype, like.weak and not isinstance(like, Scalar))
    is_pointwise = op is builtins["Identity"]
    return current_trace().record(op, binding, [result], pointwise=is_pointwise)[0]


def as_array(value: Value, shape: Shape = ()) -> Value:
    """A copy. Even that of a scalar is an array, and so promotes as one."""
    return _recorded(builtins["Identity"], [value], value, value.shape or shape)


def number_in(value: Value) -> Value:
    """The scalar that `value` repeats, or else `value` itself."""
    producer = current_trace().producers.get(value)
    is_filled = producer and isinstance(producer.op, Broadcast) and not producer.arrays
    return producer.inputs[0] if producer and is_filled else value


def all_of(conditions: Iterable[Condition]) -> Condition:
    open_ones = [each for each in conditions if each is not True]
    if any(each is False for each in open_ones):
        return False
    return functools.reduce(operator.and_, open_ones) if open_ones else True


def select(condition: Condition, chosen: Value, other: Value) -> Value:
    if isinstance(condition, bool):
        return chosen if condition else other
    result: Value = builtins["Where"].emit(condition, chosen, other)
    return result


class Space:
    """Each method records its work in the current trace."""

    def __init__(self, shape: Shape) -> None:
        self.shape, self.rank = shape, len(shape)

    def constant(self, number: int) -> Affine:
        return Affine.constant(number, self.rank)

    def value_of(self, position: Position, dtype: DType | None = None) -> Value:
        if isinstance(position, Value):
            converted: Value = position.astype(dtype or position.dtype)
            return converted
        shape, dtype = position.varying_shape(self.shape), dtype or position.dtype_over(self.shape)
        iota: Value = builtins["Iota"].emit(function=position, shape=shape, dtype=dtype)
        return iota

    def composed(self, function: Affine, positions: Positions, size: int) -> Position:
        """`function`, which gives a position on an axis of this size, at these positions."""
        terms = [(step, at) for step, at in zip(function.steps, positions, strict=True) if step]
        known = [(step, at) for step, at in terms if isinstance(at, Affine)]
        affine = Affine.combining(function.start, known, self.rank)
        computed = [(step, _wide_enough(at, size)) for step, at in terms if isinstance(at, Value)]
        if not computed:
            return affine
        addends = [at if step == 1 else at * Scalar.of_size(step) for step, at in computed]
        if any(affine.steps):
            addends.append(self.value_of(affine))
        elif affine.start:
            addends.append(Scalar.of_size(affine.start))
        total: Value = functools.reduce(operator.add, addends)
        return total

    def is_below(self, position: Position, size: int) -> Condition:
        """Whether it is a position on an axis of this size."""
        may_be_negative = may_be_past = True
        if isinstance(position, Affine):
            reach = position.reach(self.shape)
            if reach.stop <= 0 or reach.start >= size:
                return False
            may_be_negative, may_be_past = reach.start < 0, reach.stop > size
        tests = []
        if may_be_negative:
            tests.append(self.value_of(position) >= 0)
        if may_be_past:
            tests.append(_wide_enough(self.value_of(position), size) < Scalar.of_size(size))
        return all_of(tests)

    def from_start(self, index: Value, size: int) -> Value:
        """An index that may count from the end."""
        index = _wide_enough(index, size)
        return select(index < 0, index + Scalar.of_size(size), index)

    def in_window(self, position: Position, window: range) -> tuple[Position, Condition]:
        """The position among those of the window, and whether it is one of them."""
        step = window.step if len(window) > 1 else 1
        sign, size = (1 if step > 0 else -1), max(window[0], window[-1]) + 1
        distance = self.composed(Affine(-sign * window.start, (sign,)), (position,), size)
        if (step := abs(step)) == 1:
            return distance, self.is_below(distance, len(window))
        steps = builtins["FloorDivide"].emit(distance := self.value_of(distance), step)
        is_whole = builtins["Equal"].emit(steps * step, distance)
        return steps, all_of([is_whole, self.is_below(steps, len(window))])

    def read(self, array: Value, positions: Positions, outside: Outside = Outside.zero) -> Value:
        """The elements at these positions."""
        axes, indices = _split(positions)
        varying = [axis.varying_shape(self.shape) for axis in axes if axis]
        shape = broadcast_shapes((1,) * self.rank, *varying, *(index.shape for index in indices))
        pairs = zip(axes, array.shape, strict=True)
        if not all(axis and axis.stays_below(size, shape) for axis, size in pairs):
            inputs = [_in_memory(array), *indices]
            return _recorded(LOAD, inputs, array, shape, axes=axes, shape=shape, outside=outside)
        own = tuple(axis.broadcast(array.shape, self.rank) for axis in identity(array.shape))
        if array.ndim <= self.rank and (shape, axes) == (padded(array.shape, self.rank), own):
            return array
        return _recorded(STRIDED, [array], array, shape, axes=axes, shape=shape)

    def write(self, array: Value, values: Value, positions: Positions) -> Value:
        axes, indices = _split(positions)
        result: Value = WRITE.emit(_in_memory(array), values, *indices, axes=axes, shape=self.shape)
        return result


def _split(positions: Positions) -> tuple[tuple[Affine | None, ...], list[Value]]:
    axes = tuple(each if isinstance(each, Affine) else None for each in positions)
    return axes, [each for each in positions if isinstance(each, Value)]


def _in_memory(array: Value) -> Value:
    """Behind a view, so that no kernel both computes it and indexes it."""
    if isinstance(array, Scalar):
        array = as_array(array)
    view: Value = STRIDED.emit(array, axes=identity(array.shape), shape=array.shape)
    return view


def _wide_enough(index: Value, size: int) -> Value:
    wide: Value = index.astype(index_dtype(size, index.dtype))
    return wide
