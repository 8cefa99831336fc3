"""A scatter as rows and their keys, and what planning can tell about its indices."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

from oprt.dtypes import DType, index_dtype
from oprt.graph.indexing import Iota, indexed_shape
from oprt.graph.ir import Node, Scalar, Value
from oprt.graph.positions import as_array, number_in
from oprt.graph.primitives import View
from oprt.graph.tracer import unwrap, wrap
from oprt.graph.tracing import current_trace
from oprt.layout import Shape, broadcast_shapes, broadcast_strides, padded
from oprt.ops.indexing import Axes, window
from oprt.ops.pointwise import where
from oprt.ops.views import expand, positions, size_at_launch

Steps = tuple[Any, ...]  # Integers, or NaN.


def steps_of(value: Value, rank: int, depth: int = 8) -> Steps:
    """By how much it grows along each axis, when broadcast to this rank. NaN where that varies."""
    steps: Steps = (math.nan,) * value.ndim
    node = current_trace().producers.get(unwrap(value)) if depth and value.size > 1 else None
    if node and isinstance(node.op, Iota):
        steps = node.attributes["function"].steps
    elif node and isinstance(node.op, View):
        (x,) = node.inputs
        view = node.op.strides_rule(x, steps_of(x, x.ndim, depth - 1), **node.attributes)
        steps = view[0] if view else steps
    elif node and node.pointwise:
        operands = zip(*(steps_of(x, value.ndim, depth - 1) for x in node.inputs), strict=True)
        steps = tuple(_step_of(node, *each) if any(each) else 0 for each in operands)
    return broadcast_strides(value.shape, steps, rank)


def _step_of(node: Node, *steps: Any) -> Any:
    if node.outputs[0].dtype not in (DType.int32, DType.int64):
        return math.nan
    fixed = [x for x in node.inputs if isinstance(x, Scalar) and not x.varies]
    match node.builtin:
        case "Add" | "Cast" | "Identity":
            return sum(steps)
        case "Sub":
            return steps[0] - steps[1]
        case "Mul" if fixed:
            return sum(steps) * int(fixed[0].evaluate(()))
    return math.nan


class Keyed:
    """The target as [batch, size, width], and the updates as [batch, count, width].

    The indexed axes make `size`, and an update's key is its row-major position among them. The
    later axes along which no index varies make `width`.
    """

    def __init__(self, x: Value, indices: Sequence[Value], axes: Axes) -> None:
        self.shape, self.axes, self.updates_shape = x.shape, axes, indexed_shape(x, indices, axes)
        self._rank = len(self.updates_shape)
        along = {r: axis for axis, r in enumerate(axes) if r is not None and x.shape[axis] != 1}
        self.indices = [self._unexpanded(index, along) for index in indices]
        varying = padded(broadcast_shapes(*(index.shape for index in self.indices)), self._rank)
        self._indexed = [axis for axis, r in enumerate(axes) if r is None]
        self._lengths = [x.shape[axis] for axis in self._indexed]
        inner = [r for r, axis in along.items() if axis > self._indexed[0] and varying[r] == 1]
        outer = [r for r in along if r not in inner]
        self._along, self._listed = along, [r for r in range(self._rank) if r not in along]
        self._order = [*outer, *self._listed, *inner]
        self._target_order = [*map(along.__getitem__, outer), *self._indexed]
        self._target_order += [axis for axis in range(x.ndim) if axis not in self._target_order]
        self.batch, self.count, self.width = (
            math.prod(self.updates_shape[r] for r in group)
            for group in (outer, self._listed, inner)
        )
        self.size = math.prod(self._lengths)
        keyed = self._listed + outer * any(varying[r] > 1 for r in outer)
        self._keys_shape = tuple(n if r in keyed else 1 for r, n in enumerate(self.updates_shape))

    def _unexpanded(self, index: Value, along: dict[int, int]) -> Any:
        """torch's users repeat an index along the other axes, which hides that rows move whole."""
        steps = enumerate(steps_of(index, self._rank) if index.ndim else ())
        sizes = [1 if r in along and step == 0 else index.shape[r] for r, step in steps]
        return window(index, ranges=tuple(map(range, sizes))) if sizes else wrap(index)

    def _listed_steps(self, value: Value) -> Steps:
        steps = steps_of(value, self._rank)
        return tuple(steps[r] for r in self._listed)

    def has_distinct_keys(self) -> bool:
        """Whether each axis of the list has an index that moves evenly along it, and no other."""
        open_axes = {at for at, r in enumerate(self._listed) if self.updates_shape[r] > 1}
        for index, length in zip(self.indices, self._lengths, strict=True):
            moves = [(at, step) for at, step in enumerate(self._listed_steps(index)) if step]
            for at, step in moves if len(moves) == 1 else ():
                # Indices that are `length` apart can name one element, the first from the end.
                if abs(step) * (self.updates_shape[self._listed[at]] - 1) < length:
                    open_axes.discard(at)
        return not open_axes

    def are_alike(self, values: Value) -> bool:
        """Whether it cannot matter which of the updates of one element is written."""
        return not any(self._listed_steps(values))

    def _from_start(self) -> list[Any]:
        """The indices, in as few bits as will do, and -1 for any that is out of range."""
        dtype, found = index_dtype(self.size), []
        for index, length in zip(self.indices, map(size_at_launch, self._lengths), strict=True):
            index = index.astype(index_dtype(self.size, index.dtype))
            index = where(index < 0, index + length, index)
            found.append(where((index >= 0) & (index < length), index, -1).astype(dtype))
        return found

    def keys(self) -> Any:
        """In the shape that the indices broadcast to. Those out of range give `size`."""
        key, *others = self._from_start()
        for index, length in zip(others, self._lengths[1:], strict=True):
            key = where((key < 0) | (index < 0), -1, key * size_at_launch(length) + index)
        return where(key < 0, size_at_launch(self.size), key)

    def is_reached(self, x: Value) -> Any:
        """Where `count` is 1, whether each element of the target is updated."""
        pairs = zip(self._indexed, map(self.along_target, self._from_start()), strict=True)
        return functools.reduce(operator.and_, (positions(x, axis) == at for axis, at in pairs))

    def indices_where(self, condition: Value) -> list[Any]:
        """The others are out of range."""
        first, *others = self.indices
        first = first.astype(index_dtype(self._lengths[0], first.dtype))
        return [where(condition, first, size_at_launch(self._lengths[0])), *others]

    def key_rows(self, keys: Value) -> Any:
        """[batch, count], or one row that serves every batch."""
        return _spread(keys, self._keys_shape).transpose(self._order).reshape(-1, self.count)

    def update_rows(self, values: Value) -> Any:
        rows = _spread(values, self.updates_shape).transpose(self._order)
        return rows.reshape(self.batch, self.count, self.width)

    def as_keys(self, rows: Value) -> Any:
        return _restored(rows, self._keys_shape, self._order)

    def as_updates(self, rows: Value) -> Any:
        return _restored(rows, self.updates_shape, self._order)

    def as_target(self, rows: Value) -> Any:
        return _restored(rows, self.shape, self._target_order)

    def along_target(self, value: Value) -> Any:
        """Where `count` is 1, an index or the updates, with the target's axes."""
        if not value.ndim:
            return value
        value = value.reshape(padded(value.shape, self._rank))
        sizes = [value.shape[r] if r in self._along else 1 for r in self.axes]
        return value.transpose([*self._along, *self._listed]).reshape(sizes)


def _spread(value: Value, shape: Shape) -> Any:
    """A number is stored once, and not for each element."""
    number = number_in(unwrap(value))
    return expand(as_array(number) if isinstance(number, Scalar) else value, shape)


def _restored(x: Value, shape: Shape, order: list[int]) -> Any:
    """The array of this shape that gives x when it is transposed to `order` and reshaped."""
    inverse = sorted(order, key=order.__getitem__)
    return x.reshape([shape[axis] for axis in order]).transpose(inverse)
