"""Gathers and scatters. An index that is out of range reads NaN, or 0, and writes nothing."""

from collections.abc import Sequence
from typing import Any

from oprt import ops
from oprt.errors import ArgumentValueError, Unsupported
from oprt.graph.indexing import indexed_shape
from oprt.graph.ir import Scalar, Value
from oprt.layout import checked_axes, resized
from oprt.onnx.operators.table import converts
from oprt.ops.indexing import Axes, Ranges, elements_along, ranges_over, store, take, update, window
from oprt.ops.rearranging import along
from oprt.ops.scatter import add_at, maximum_at, minimum_at, multiply_at, put
from oprt.ops.views import positions

SCATTERS = {"none": put, "add": add_at, "mul": multiply_at, "max": maximum_at, "min": minimum_at}


@converts("Gather")
def _gather(x: Value, indices: Value, *, axis: int) -> Any:
    if isinstance(indices, Scalar) and indices.literal:
        return along(x, axis, int(indices.evaluate(())))
    return ops.gather(x, indices, axis)


def _reached_by_elements(x: Value, indices: Value, axis: int) -> tuple[Ranges, Axes]:
    """The window of x that the indices span, which on the other axes may be less than all."""
    (axis,) = checked_axes(axis, x.ndim)
    sizes = resized(indices.shape, axis, x.shape[axis])
    if indices.ndim != x.ndim or any(n > most for n, most in zip(sizes, x.shape, strict=True)):
        raise ArgumentValueError(f"indices {indices.shape} do not fit {x.shape} on axis {axis}.")
    return ranges_over(sizes), elements_along(axis, x.ndim)


@converts("GatherElements")
def _gather_elements(x: Value, indices: Value, *, axis: int) -> Any:
    ranges, axes = _reached_by_elements(x, indices, axis)
    return take(window(x, ranges=ranges), indices, axes=axes)


@converts("ScatterElements")
def _scatter_elements(
    x: Value, indices: Value, updates: Value, *, axis: int, reduction: str = "none"
) -> Any:
    ranges, axes = _reached_by_elements(x, indices, axis)
    written = _scattered(window(x, ranges=ranges), updates, [indices], axes, reduction)
    return update(x, written, ranges=ranges)


def _coordinates(x: Value, indices: Value, batch: int = 0) -> tuple[list[Value], Axes]:
    """The last axis of `indices` holds them, for the axes of x after its `batch` ones."""
    *outer, count = indices.shape
    if not 0 < count <= x.ndim - batch or tuple(outer[:batch]) != x.shape[:batch]:
        raise ArgumentValueError(
            f"indices {indices.shape} must hold at least one coordinate each, and fit {x.shape}."
        )
    inner = range(len(outer), len(outer) + x.ndim - batch - count)
    columns = [indices[..., at].reshape(outer + [1] * len(inner)) for at in range(count)]
    return columns, (*range(batch), *[None] * count, *inner)


@converts("GatherND")
def _gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Any:
    columns, axes = _coordinates(x, indices, batch_dims)
    return take(x, *columns, axes=axes)


@converts("ScatterND")
def _scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Any:
    return _scattered(x, updates, *_coordinates(x, indices), reduction)


def _scattered(x: Value, updates: Value, indices: Sequence[Value], axes: Axes, how: str) -> Any:
    if updates.shape != (shape := indexed_shape(x, indices, axes)):
        raise ArgumentValueError(f"needs updates of shape {shape}, got {updates.shape}.")
    if how not in SCATTERS:
        raise Unsupported(f"oprt does not support scatters with the reduction {how}.")
    return SCATTERS[how](x, updates, *indices, axes=axes)


@converts("TensorScatter")
def _tensor_scatter(
    cache: Value, rows: Value, starts: Value | None = None, *, axis: int, mode: str
) -> Any:
    (axis,) = checked_axes(axis, cache.ndim)
    size, count = cache.shape[axis], rows.shape[axis]
    if not axis or count > size or rows.shape != resized(cache.shape, axis, count):
        raise ArgumentValueError(f"cannot write {rows.shape} to {cache.shape} along axis {axis}.")
    if starts is None:
        return update(cache, rows, ranges=ranges_over(rows.shape))
    at = starts.reshape(len(cache), *[1] * (cache.ndim - 1)) + positions(rows, axis)
    at = at % size if mode == "circular" else ops.where(at < 0, size, at)
    return store(cache, rows, at, axes=elements_along(axis, cache.ndim))
