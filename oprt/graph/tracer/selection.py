"""The elements that a subscript selects, and the ops that read and write them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from oprt.affine import Affine
from oprt.dtypes import index_dtype
from oprt.errors import ArgumentValueError
from oprt.graph.ir import Node, Scalar, Value
from oprt.graph.registry import builtins
from oprt.layout import (
    Shape,
    Strides,
    broadcasts_to,
    dense_strides,
    padded,
    reshaped_strides,
    same_strides,
    within,
)


class Part(NamedTuple):
    """What is selected along one axis of an array: each of `positions`, plus `offset`."""

    positions: range
    along: int | None = None  # The axis of the selection that `positions` run along, if any.
    offset: Value | None = None  # Integers, which broadcast to the selection.


class Selection(NamedTuple):
    source: Shape
    shape: Shape
    parts: tuple[Part, ...]  # One for each axis of the source.
    may_repeat: bool = False

    @classmethod
    def transposing(cls, source: Shape, axes: tuple[int, ...]) -> Selection:
        parts = [Part(range(size), axes.index(axis)) for axis, size in enumerate(source)]
        return cls(source, tuple([source[axis] for axis in axes]), tuple(parts))

    def then(self, inner: Selection) -> Selection | None:
        """`inner` of this view as one selection, so that a write copies nothing in between."""
        parts, new_axes = [], set(range(len(self.shape)))
        for part, size in zip(self.parts, self.source, strict=True):
            if part.along is not None:
                new_axes.remove(part.along)
                outer, taken = part.positions, inner.parts[part.along]
                if taken.offset is None:
                    part = Part(within(outer, taken.positions), taken.along, part.offset)
                elif part.offset is None and outer == range(size):
                    part = taken
                else:  # A position past the view's end would reach its neighbours.
                    return None
            parts.append(part)
        if any(inner.parts[axis].offset is not None for axis in new_axes):
            return None
        return inner._replace(source=self.source, parts=tuple(parts))

    def read(self, x: Value) -> Value:
        parts = self.parts
        kept = [axis for axis, part in enumerate(parts) if part[1:] != (None, None)]
        if self._is_window:
            x = x._windowed(tuple([part.positions for part in parts]))
            order = sorted(kept, key=lambda axis: parts[axis].along or 0)
            if order != kept:
                x = x._transposed(_completed(order, x.ndim))
            return x if x.shape == self.shape else _reshaped(x, self.shape)
        if 0 in self.shape:
            return _emit("Expand", Scalar.of(0).astype(x.dtype), shape=self.shape)
        pairs = zip(parts, x.shape, strict=True)
        x = x._windowed(tuple([p.positions if p.offset is None else range(n) for p, n in pairs]))
        x = _reshaped(x, tuple([x.shape[axis] for axis in kept]))
        indices = [self._index(part) for part in parts if part.offset is not None]
        axes = tuple([parts[at].along if parts[at].offset is None else None for at in kept])
        return _emit("Index", x, *indices, axes=axes)

    def write(self, x: Value, values: Value) -> Value:
        """x with `values`, which are `fitted` to the selection, in its place."""
        if 0 in self.shape:
            return x
        if not self._is_window:
            return self.scatter("Put" if self.may_repeat else "Store", x, values)
        if values.ndim:
            values = _reshaped(values, padded(values.shape, len(self.shape)))
            order = [part.along for part in self.parts if part.along is not None]
            sizes = [1 if part.along is None else values.shape[part.along] for part in self.parts]
            if order != sorted(order):
                values = values._transposed(_completed(order, values.ndim))
            values = _reshaped(values, tuple(sizes))
        return _emit("Update", x, values, ranges=tuple([part.positions for part in self.parts]))

    def scatter(self, op: str, x: Value, values: Value) -> Value:
        """The op takes all of x, and so can work in place."""
        indices, axes = [], []
        for part, size in zip(self.parts, self.source, strict=True):
            is_whole = part.offset is None and part.positions == range(size)
            axes.append(part.along if is_whole else None)
            if axes[-1] is None:
                indices.append(self._index(part))
        return _emit(op, x, values, *indices, axes=tuple(axes))

    def strides(self, source: Strides) -> Strides:
        """Of a view."""
        steps = {p.along: p.positions.step * s for p, s in zip(self.parts, source, strict=True)}
        return tuple(steps.get(axis, 0) for axis in range(len(self.shape)))

    @property
    def _is_window(self) -> bool:
        return all(part.offset is None for part in self.parts)

    def _index(self, part: Part) -> Value:
        """The part's positions, as an array of the selection's rank."""
        positions, along, offset = part
        axes = range(len(self.shape))
        if offset is not None:
            offset = _reshaped(offset, padded(offset.shape, len(axes)))
            if positions == range(1):
                return offset
        shape = tuple([len(positions) if axis == along else 1 for axis in axes])
        steps = tuple([positions.step if size > 1 else 0 for size in shape])
        dtype = index_dtype(max(self.source))
        counted = _emit("Iota", function=Affine(positions.start, steps), shape=shape, dtype=dtype)
        return counted if offset is None else _emit("Add", offset, counted)


class Reshaped(NamedTuple):
    """All the elements, in another shape."""

    source: Shape
    shape: Shape
    is_contiguous: bool = False  # As the result of `ravel` is, which copies where it must.

    def read(self, x: Value) -> Value:
        return _reshaped(x, self.shape)

    def write(self, x: Value, values: Value) -> Value:
        return _reshaped(values, self.source)

    def strides(self, source: Strides) -> Strides | None:
        if self.is_contiguous and not same_strides(self.source, source, dense_strides(self.source)):
            return None
        return reshaped_strides(self.source, source, self.shape)


class Step(Protocol):
    """From an array to a view of it."""

    def read(self, x: Value) -> Value: ...

    def write(self, x: Value, values: Value) -> Value: ...

    def strides(self, source: Strides) -> Strides | None:
        """The view's, or None where NumPy would make a copy."""


def numpy_order(value: Value, producers: Mapping[Value, Node]) -> tuple[int, ...]:
    """Its axes as NumPy would lay them out, outermost first, if the arguments are row-major.

    A ufunc's result keeps the order of its operands, where they agree.
    """
    row_major = tuple(range(value.ndim))
    orders: set[tuple[int, ...]] = set()
    pending, seen = [(value, row_major)], {(value, row_major)}
    while pending and row_major not in orders:
        value, axes = pending.pop()  # With the axis that each of its own has become.
        node, sources = producers.get(value), []
        if node and node.builtin == "Transpose":
            turned = node.attributes["axes"]
            sources = [(node.inputs[0], tuple(axes[turned.index(at)] for at in row_major))]
        elif node and node.builtin == "Window":
            sources = [(node.inputs[0], axes)]
        elif node and node.pointwise:
            sources = [(x, axes) for x in node.arrays if x.shape == value.shape]
        if not sources:
            orders.add(axes)
        pending += set(sources) - seen
        seen.update(sources)
    return orders.pop() if len(orders) == 1 else row_major


def fitted(values: Value, shape: Shape) -> Value:
    """`values`, checked for assignment to this shape. NumPy ignores spare leading axes of 1."""
    spare = max(values.ndim - len(shape), 0)
    if not broadcasts_to(values.shape, (1,) * spare + shape):
        raise ArgumentValueError(
            f"cannot assign values of shape {values.shape} to elements of shape {shape}."
        )
    return _reshaped(values, values.shape[spare:]) if spare else values


def _completed(order: list[int], rank: int) -> tuple[int, ...]:
    """A permutation that ends with these axes."""
    return (*(axis for axis in range(rank) if axis not in order), *order)


def _reshaped(x: Value, shape: Shape) -> Value:
    return _emit("Reshape", x, shape=shape)


def _emit(op: str, /, *inputs: Value, **attributes: Any) -> Value:
    result: Value = builtins[op].emit(*inputs, **attributes)
    return result
