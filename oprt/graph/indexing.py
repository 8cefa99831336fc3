"""Positions, and reading and writing at them.

Traced code records `Iota`, `Gather`, `Scatter` and `Update`. The planner turns the last three, and
concatenations of a few parts, into `Load` and `Write`, which a kernel does beside its arithmetic.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable, Sequence
from typing import Any

from oprt.affine import Affine, identity, offset_of
from oprt.dtypes import DType
from oprt.graph.ir import Node, Value
from oprt.graph.op import Inferred, Primitive
from oprt.graph.primitives import View
from oprt.layout import Shape, Strides, broadcast_shapes, padded


class Outside(enum.Enum):
    """What a read gives out of range."""

    nan = enum.auto()  # Or 0 for integers. Only here does a negative index count from the end.
    zero = enum.auto()
    lowest = enum.auto()

    @staticmethod
    def of(node: Node) -> Outside:
        outside: Outside = node.attributes.get("outside", Outside.nan)
        return outside

    def number(self, dtype: DType) -> float:
        if self is Outside.lowest and dtype is not DType.bool_:
            return -math.inf if dtype.is_floating else -(2 ** (8 * dtype.itemsize - 1))
        return math.nan if self is Outside.nan and dtype.is_floating else 0


class Iota(Primitive):
    """The `Affine` in its `function` attribute, at each position of its `shape`."""


class Gather(Primitive):
    """Its first input, at the positions that the others hold. See `take` and `fetch`."""

    selects = True


class Scatter(Primitive):
    """Its first input, with the second written at the distinct positions that the others hold."""

    selects = True


class Update(Primitive):
    """Its first input, with the second written to the window in its `ranges` attribute."""

    selects = True


class Access(Primitive):
    """Reaches one element of its first input for each position of its `shape` attribute.

    `axes` gives the element's position along each axis: an `Affine`, or None for that in the next
    of its last inputs, which may count from the end, as `Outside` says.
    """

    selects = True

    @staticmethod
    def indices(node: Node) -> tuple[Value, ...]:
        return node.inputs[len(node.inputs) - node.attributes["axes"].count(None) :]


def _load(array: Value, *indices: Value, axes: Any, shape: Any, outside: Any) -> Inferred:
    return Inferred(shape, array.dtype)


def _write(array: Value, values: Value, *indices: Value, axes: Any, shape: Any) -> Inferred:
    """Out of range, it does nothing. Its result already holds `array`, and may be that memory."""
    return Inferred(array.shape, array.dtype)


def _strided(x: Value, *, axes: Any, shape: Any) -> Inferred:
    """x at positions that are all in range. Whatever reads through it needs x in memory."""
    return Inferred(shape, x.dtype)


LOAD, WRITE, STRIDED = Access("Load", _load), Access("Write", _write), View("Strided", _strided)


@STRIDED.define_strides
def _(x: Value, strides: Strides, *, axes: Iterable[Affine], shape: Any) -> tuple[Strides, int]:
    start, steps = offset_of(axes, strides, len(shape))
    return steps, start


def indexed_shape(array: Value, indices: Sequence[Value], axes: Sequence[int | None]) -> Shape:
    """That of the elements that a `Gather` or a `Scatter` reaches."""
    sizes = {axis: size for axis, size in zip(axes, array.shape, strict=True) if axis is not None}
    rank = max([*(index.ndim for index in indices), *(axis + 1 for axis in sizes)], default=0)
    own = tuple(sizes.get(axis, 1) for axis in range(rank))
    return broadcast_shapes(own, *(index.shape for index in indices))


def axes_followed(load: Node) -> list[Affine] | None:
    """Roughly where it reads each axis. An image's index must run along the axis that it is for."""
    axes, shape, indices = load.attributes["axes"], load.outputs[0].shape, Access.indices(load)
    indexed = [axis - len(axes) for axis, function in enumerate(axes) if function is None]
    for axis, index in zip(indexed, indices, strict=True):
        is_along_it = math.prod(index.shape[-len(axes) :]) == padded(index.shape, -axis)[axis]
        if not (3 <= len(axes) <= len(shape) and is_along_it):
            return None
    own = identity(shape)
    return [function or own[axis] for axis, function in enumerate(axes, -len(axes))]


def is_fetch(node: Node) -> bool:
    return isinstance(node.op, Gather) and Outside.of(node) is not Outside.nan


def is_elementwise(node: Node) -> bool:
    """Whether a kernel can work out each of its elements alone, wherever that is needed."""
    return node.pointwise or node.op is LOAD or isinstance(node.op, Iota)


def from_positions(nodes: Iterable[Node]) -> set[Value]:
    """The values, such as masks, that depend on positions and on no array of their own size."""
    found: set[Value] = set()
    for node in nodes:
        if isinstance(node.op, Iota):
            found.update(node.outputs)
        elif found and node.pointwise and not found.isdisjoint(node.arrays):
            shape = node.outputs[0].shape
            if all(x in found or x.shape != shape for x in node.arrays):
                found.update(node.outputs)
    return found


def positions_read(view: Node) -> tuple[Affine, ...] | None:
    """The position along each axis of a view's input, unless it takes a division to tell."""
    assert isinstance(view.op, View)
    (x,), (y,), axes = view.inputs, view.outputs, []
    for axis in range(x.ndim):
        found = view.op.strides_rule(x, Affine.along(axis, x.shape).steps, **view.attributes)
        if found is None:
            return None
        axes.append(Affine(found[1], found[0]).broadcast(y.shape, y.ndim))
    return tuple(axes)
