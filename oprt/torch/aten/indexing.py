"""Reading and writing at indices. One out of range reads NaN, or 0, and writes nothing."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from oprt import ops
from oprt.dtypes import DType
from oprt.errors import Unsupported
from oprt.graph.indexing import indexed_shape
from oprt.graph.ir import Value
from oprt.layout import padded, resized
from oprt.ops.indexing import (
    Axes,
    Ranges,
    elements_along,
    ranges_over,
    slices_at,
    store,
    take,
    update,
    window,
)
from oprt.ops.scatter import add_at, maximum_at, minimum_at, multiply_at
from oprt.ops.views import iota
from oprt.torch.aten.pointwise import scaled
from oprt.torch.aten.promotion import promoted
from oprt.torch.aten.table import Call, converts

Places = tuple[list[Value], Axes]  # As `take` has them.


def _with_an_axis(x: Value) -> Any:
    """torch indexes a 0-d tensor as if it had one element."""
    return x.reshape(x.shape or 1)


def _subscripted(x: Value, indices: Sequence[Value | None], call: Call) -> Places:
    """The indices' axes go where the indices stand if those are side by side, or else in front."""
    dtypes = {index.dtype for index in call.arguments["indices"] if index is not None}
    if not dtypes or dtypes & {torch.bool, torch.uint8}:
        raise Unsupported("how many elements a mask chooses depends on the data")
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    first = min(given) if max(given) - min(given) < len(given) else 0
    rank = max(index.ndim for index in given.values())
    trailing = x.ndim - len(given) - first
    kept = iter([*range(first), *range(first + rank, first + rank + trailing)])
    spaced = [i.reshape(padded(i.shape, first + rank) + (1,) * trailing) for i in given.values()]
    return spaced, tuple(None if axis in given else next(kept) for axis in range(x.ndim))


def _slices(x: Value, dim: int, index: Value) -> Places:
    spaced, axes = slices_at(x, _with_an_axis(index), dim % x.ndim)
    return [spaced], axes


def _elements(x: Value, dim: int, index: Value) -> tuple[Ranges, Places]:
    """The corner of x that the index spans, and the places in that."""
    axis = dim % x.ndim
    corner = resized(index.shape, axis, x.shape[axis])
    return ranges_over(corner), ([index], elements_along(axis, x.ndim))


def _read(x: Value, places: Places) -> Any:
    return take(x, *places[0], axes=places[1])


def _replace(x: Value, values: Any, *indices: Value, axes: Axes) -> Any:
    """As in torch, any of an element's updates may win, and each of them gets its gradient."""
    if values.size > 1 and torch.are_deterministic_algorithms_enabled():
        raise Unsupported("torch is asked to be deterministic, and an index may repeat")
    if not (x.size and math.prod(indexed_shape(x, indices, axes))):
        return add_at(x, values, *indices, axes=axes)
    return store(x, values.astype(x.dtype), *indices, axes=axes)


def _write(how: Any, x: Value, places: Places, values: Any) -> Any:
    values = values if isinstance(values, Value) else ops.full((), values, x.dtype)
    return how(x, values, *places[0], axes=places[1])


@converts("embedding")
def _embedding(
    weight: Value, indices: Value, padding_idx: int, scale_grad_by_freq: bool, sparse: bool
) -> Any:
    if sparse or scale_grad_by_freq:
        raise Unsupported("its gradient is sparse, or scaled by frequency")
    rows = _read(weight, ([indices[..., None]], (None, indices.ndim)))
    if padding_idx < 0:
        return rows
    return ops.where(indices[..., None] == padding_idx, ops.stop_gradient(rows), rows)


@converts("index", "_unsafe_index")
def _index(x: Value, indices: Sequence[Value | None], *, call: Call) -> Any:
    return _read(x, _subscripted(x, indices, call))


@converts("index_select")
def _index_select(x: Value, dim: int, index: Value, *, call: Call) -> Any:
    x = _with_an_axis(x)
    return _read(x, _slices(x, dim, index)).reshape(call.shape)


@converts("take")
def _take(x: Value, index: Value) -> Any:
    return _read(x.reshape(x.size), ([index], (None,)))


@converts("gather")
def _gather(x: Value, dim: int, index: Value, *, sparse_grad: bool) -> Any:
    if sparse_grad:
        raise Unsupported("its gradient is sparse")
    if not index.size:  # Its rank may then be any.
        return x.reshape(x.size)[:0].reshape(index.shape)
    x = _with_an_axis(x)
    corner, places = _elements(x, dim, _with_an_axis(index))
    return _read(window(x, ranges=corner), places).reshape(index.shape)


@converts("one_hot")
def _one_hot(labels: Value, num_classes: int) -> Any:
    if num_classes < 0:
        raise Unsupported("the number of classes depends on the data")
    return labels[..., None] == iota(num_classes)


@converts("index_put", "_index_put_impl")
def _index_put(
    x: Value,
    indices: Sequence[Value | None],
    values: Value,
    accumulate: bool,
    unsafe: bool = False,
    *,
    call: Call,
) -> Any:
    places = _subscripted(x, indices, call)
    surplus = max(values.ndim - len(indexed_shape(x, *places)), 0)  # Axes of size 1.
    values = values.reshape(values.shape[surplus:])
    return _write(add_at if accumulate else _replace, x, places, values)


def _write_slices(how: Any, x: Value, dim: int, index: Value, values: Any) -> Any:
    target = _with_an_axis(x)
    return _write(how, target, _slices(target, dim, index), values).reshape(x.shape)


@converts("index_copy")
def _index_copy(x: Value, dim: int, index: Value, source: Any) -> Any:
    return _write_slices(_replace, x, dim, index, source)


@converts("index_fill")
def _index_fill(x: Value, dim: int, index: Value, value: Any) -> Any:
    """Through a mask, so that a repeated index counts once in the value's gradient."""
    line = [size if at == dim % x.ndim else 1 for at, size in enumerate(x.shape)]
    is_filled = _index_copy(ops.full(line, False), dim, index, True)
    return ops.where(is_filled, *promoted(x.dtype, value, x))


@converts("index_add")
def _index_add(x: Value, dim: int, index: Value, source: Value, *, alpha: float) -> Any:
    return _write_slices(add_at, x, dim, index, scaled(source, alpha))


def _write_elements(how: Any, x: Value, dim: int, index: Value, src: Any) -> Any:
    if not index.size:
        return x
    target, index = _with_an_axis(x), _with_an_axis(index)
    if isinstance(src, Value):
        src = window(_with_an_axis(src), ranges=ranges_over(index.shape))
    corner, places = _elements(target, dim, index)
    written = _write(how, window(target, ranges=corner), places, src)
    return update(target, written, ranges=corner).reshape(x.shape)


@converts("scatter")
def _scatter(x: Value, dim: int, index: Value, src: Any, *, reduce: str | None = None) -> Any:
    how = {None: _replace, "add": add_at, "multiply": multiply_at}[reduce]
    return _write_elements(how, x, dim, index, src)


@converts("scatter_add")
def _scatter_add(x: Value, dim: int, index: Value, src: Value) -> Any:
    return _write_elements(add_at, x, dim, index, src)


@converts("scatter_reduce")
def _scatter_reduce(
    x: Value, dim: int, index: Value, src: Value, reduce: str, *, include_self: bool
) -> Any:
    if reduce in ("amax", "amin") and not include_self:
        raise Unsupported("torch's gradient counts ties with the elements that are left out")
    if not include_self:
        x = _write_elements(_replace, x, dim, index, int(reduce == "prod"))
    how = {"prod": multiply_at, "amax": maximum_at, "amin": minimum_at}.get(reduce, add_at)
    if reduce != "mean":
        return _write_elements(how, x, dim, index, src)
    counts = _write_elements(add_at, ops.full(x.shape, include_self, DType.int32), dim, index, 1)
    totals, counts = _write_elements(add_at, x, dim, index, src), ops.maximum(counts, 1)
    return totals / counts if x.dtype.is_floating else totals // counts
