"""Writing and adding at indices that may repeat. `indexing.take` says what `axes` means."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

from oprt.dtypes import DType
from oprt.errors import ArgumentValueError
from oprt.graph.ir import Scalar, Value
from oprt.graph.op import Composite, Inferred, Primitive
from oprt.graph.primitives import Broadcast
from oprt.graph.registry import builtins
from oprt.graph.tracing import current_trace
from oprt.layout import Shape, broadcast_shapes, broadcasts_to
from oprt.ops.define import internal
from oprt.ops.pointwise import where
from oprt.ops.views import expand
from oprt.transforms.batching import all_batched

Axes = tuple[int | None, ...]


@internal(Primitive, "SumByKey")
def _sum_by_key(values: Value, keys: Value, *, size: int, dtype: Any) -> Inferred:
    """result[b, k, c] is the sum of the values[b, i, c] with keys[b, i] == k.

    One row of keys may serve every b. No key is negative, and the key `size` is dropped.
    """
    return Inferred((len(values), size, values.shape[2]), dtype)


@_sum_by_key.define_gradient
def _(values: Value, keys: Value, dy: Value, *, size: int, dtype: DType) -> Any:
    keys = keys[..., None]
    return where(keys < size, builtins["Index"](dy, keys, axes=(0, None, 2)), 0), None


@_sum_by_key.define_batching
def _(batched: Any, values: Value, keys: Value, **attributes: Any) -> Any:
    values, all_keys = all_batched((values, keys), batched)
    outer, inner, count, width = values.shape
    if batched[1] or len(keys) > 1:
        keys = expand(all_keys, (outer, inner, count)).reshape(outer * inner, count)
    sums = _sum_by_key(values.reshape(outer * inner, count, width), keys, **attributes)
    return sums.reshape(outer, inner, *sums.shape[1:])


class _Table:
    """The target as [batch, size, width] and the updates as [batch, count, width].

    The indexed axes make `size`, and an update's key is its row-major position among them. The
    later axes along which no index varies make `width`.
    """

    def __init__(self, shape: Shape, indices: Sequence[Value], axes: Axes) -> None:
        self.shape, self._indices = shape, indices
        varying = broadcast_shapes(*(index.shape for index in indices))
        along = {r: axis for axis, r in enumerate(axes) if r is not None and shape[axis] != 1}
        own = tuple(shape[along[r]] if r in along else 1 for r in range(len(varying)))
        self.updates_shape = broadcast_shapes(varying, own)
        self._indexed = [axis for axis, r in enumerate(axes) if r is None]
        inner = [r for r, axis in along.items() if axis > self._indexed[0] and varying[r] == 1]
        outer = [r for r in along if r not in inner]
        listed = [r for r in range(len(varying)) if r not in along]
        self._order = [*outer, *listed, *inner]
        self._target_order = [*map(along.__getitem__, outer), *self._indexed]
        self._target_order += [axis for axis in range(len(shape)) if axis not in self._target_order]
        self.batch, self.count, self.width = (
            math.prod(self.updates_shape[r] for r in group) for group in (outer, listed, inner)
        )
        self.size = math.prod(shape[axis] for axis in self._indexed)
        keyed = listed + outer * any(varying[r] > 1 for r in outer)
        self._keys_shape = tuple(n if r in keyed else 1 for r, n in enumerate(self.updates_shape))

    def _from_start(self) -> list[tuple[Value, int]]:
        """Each index with no negative position in range, and the length of its axis."""
        pairs = [
            (i, self.shape[axis]) for i, axis in zip(self._indices, self._indexed, strict=True)
        ]
        if self.size >= 2**31:
            pairs = [(index.astype(DType.int64), length) for index, length in pairs]
        return [(where(index < 0, index + length, index), length) for index, length in pairs]

    def is_in_range(self) -> Any:
        tests = [(index >= 0) & (index < length) for index, length in self._from_start()]
        return functools.reduce(operator.and_, tests)

    def keys(self) -> Any:
        """In the shape that the indices broadcast to. Those out of range give `size`."""
        (key, _), *others = self._from_start()
        for index, length in others:
            key = key * length + index
        dtype = DType.int32 if self.size < 2**31 else DType.int64
        return where(self.is_in_range(), key, self.size).astype(dtype)

    def key_rows(self) -> Any:
        keys = expand(self.keys(), self._keys_shape).transpose(self._order)
        return keys.reshape(-1, self.count)

    def update_rows(self, values: Value) -> Any:
        values = expand(values, self.updates_shape).transpose(self._order)
        return values.reshape(self.batch, self.count, self.width)

    def as_target(self, rows: Value) -> Any:
        return _restored(rows, self.shape, self._target_order)

    def require_fit(self, values: Value) -> None:
        if not broadcasts_to(values.shape, self.updates_shape):
            raise ArgumentValueError(
                f"cannot broadcast values of shape {values.shape} to {self.updates_shape}, the "
                "shape of the indexed elements."
            )


def _restored(x: Value, shape: Shape, order: list[int]) -> Any:
    """The array of this shape that gives x when it is transposed to `order` and reshaped."""
    return x.reshape([shape[axis] for axis in order]).transpose(
        sorted(order, key=order.__getitem__)
    )


@internal(Composite, "SumAt")
def _sum_at(values: Value, *indices: Value, axes: Any, shape: Any, dtype: Any) -> Any:
    """`add_at` on zeros of this shape and dtype."""
    table = _Table(shape, indices, axes)
    rows = table.update_rows(values)
    return table.as_target(_sum_by_key(rows, table.key_rows(), size=table.size, dtype=dtype))


def _is_literal_zero(x: Value) -> bool:
    producer = current_trace().producers.get(x)
    source = producer.inputs[0] if producer and isinstance(producer.op, Broadcast) else x
    return isinstance(source, Scalar) and source.literal and source.evaluate(()) == 0


@internal(Primitive, "AddAt")
def add_at(x: Value, values: Value, *indices: Value, axes: Any) -> Any:
    """x after `numpy.add.at`. A negative index counts from the end; out of range is dropped.

    It is never a node. It is no composite either, whose formula could not see that x is zeros.
    """
    table = _Table(x.shape, indices, axes := tuple(axes))
    table.require_fit(values)
    if not (x.size and math.prod(table.updates_shape)):
        return x
    values = values.astype(x.dtype)
    if _is_literal_zero(x):
        return _sum_at(values, *indices, axes=axes, shape=x.shape, dtype=x.dtype)
    sums = _sum_at(values, *indices, axes=axes, shape=x.shape, dtype=x.dtype.computed_in)
    return (x + sums).astype(x.dtype)
