"""Rearranging, joining and splitting.

What is a view in NumPy is made with the tracer's own subscripts, `reshape` and `transpose`, and so
is a view here too.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from oprt import ops
from oprt.api.vmap import vmap
from oprt.errors import ArgumentTypeError, ArgumentValueError
from oprt.layout import as_integers, ceil_div, checked_axes, checked_shape, padded
from oprt.numpy_dispatch.refusals import sized_by_data
from oprt.numpy_dispatch.table import (
    Array,
    as_array,
    cast,
    convert_all,
    converts,
    fresh,
    is_traced,
    one_axis,
    require_one_of,
)
from oprt.ops.rearranging import along


@converts("reshape")
def _reshape(a: Array, shape: Any = None, order: str = "C", *, newshape: Any = None) -> Array:
    require_one_of("order", order, "C", "F")  # The others depend on how the memory lies.
    shape = as_integers(newshape if shape is None else shape, "shape")
    return a.reshape(shape) if order == "C" else a.T.reshape(shape[::-1]).T


@converts("ravel")
def _ravel(a: Array, order: str = "C") -> Array:
    require_one_of("order", order, "C", "F")
    return (a if order == "C" else a.T)._contiguous((a.size,))


@converts("resize")
def _resize(a: Array, new_shape: Any) -> Array:
    size = math.prod(shape := checked_shape(new_shape))
    return fresh(np.tile(a.ravel(), ceil_div(size, max(a.size, 1)))[:size].reshape(shape))


@converts("expand_dims")
def _expand_dims(a: Array, axis: Any) -> Array:
    return a.reshape(ops.unsqueeze(a, axis).shape)


@converts("swapaxes")
def _swapaxes(a: Array, axis1: int, axis2: int) -> Array:
    order, first, second = list(range(a.ndim)), one_axis(axis1, a.ndim), one_axis(axis2, a.ndim)
    order[first], order[second] = second, first
    return a.transpose(order)


@converts("moveaxis")
def _moveaxis(a: Array, source: Any, destination: Any) -> Array:
    sources, places = checked_axes(source, a.ndim), checked_axes(destination, a.ndim)
    if len(sources) != len(places):
        raise ArgumentValueError(f"cannot move axes {source} to {destination}.")
    order = [axis for axis in range(a.ndim) if axis not in sources]
    for place, axis in sorted(zip(places, sources, strict=True)):
        order.insert(place, axis)
    return a.transpose(order)


@converts("rollaxis")
def _rollaxis(a: Array, axis: int, start: int = 0) -> Array:
    (source,) = checked_axes(axis, a.ndim)
    (before,) = (start,) if start == a.ndim else checked_axes(start, a.ndim)
    return _moveaxis(a, source, before - (source < before))


@converts("flip")
def _flip(m: Array, axis: Any = None) -> Array:
    return ops.flip.function(m, axis=axis)  # Its formula is a subscript, and so gives a view.


@converts("rot90")
def _rot90(m: Array, k: int = 1, axes: Any = (0, 1)) -> Array:
    for _ in range(operator.index(k) % 4):
        m = _swapaxes(_flip(m, axes[1]), *checked_axes(axes, m.ndim))
    return m


def _at_least(rank: int, x: Any) -> Array:
    """A vector becomes a row, and a matrix gains a last axis."""
    x = as_array(x)
    rows = padded(x.shape, min(rank, 2))
    return x if x.ndim >= rank else x.reshape(rows + (1,) * (rank - len(rows)))


def _each_at_least(rank: int) -> Callable[..., Any]:
    def converter(*arys: Any) -> Any:
        results = tuple(_at_least(rank, x) for x in arys)
        return results[0] if len(results) == 1 else results

    return converter


convert_all(**{f"atleast_{rank}d": _each_at_least(rank) for rank in (1, 2, 3)})


@converts("concatenate")
def _concatenate(arrays: Any, axis: int | None = 0, *, dtype: Any = None) -> Array:
    parts = [cast(as_array(x), dtype) for x in arrays]
    return ops.concat([x.ravel() for x in parts]) if axis is None else ops.concat(parts, axis)


@converts("stack")
def _stack(arrays: Any, axis: int = 0, *, dtype: Any = None) -> Array:
    return ops.stack([cast(as_array(x), dtype) for x in arrays], axis)


@converts("hstack")
def _hstack(tup: Any, *, dtype: Any = None) -> Array:
    parts = [_at_least(1, x) for x in tup]
    return _concatenate(parts, min(parts[0].ndim - 1, 1), dtype=dtype)


@converts("vstack")
def _vstack(tup: Any, *, dtype: Any = None) -> Array:
    return _concatenate([_at_least(2, x) for x in tup], 0, dtype=dtype)


@converts("dstack")
def _dstack(tup: Any) -> Array:
    return _concatenate([_at_least(3, x) for x in tup], 2)


@converts("column_stack")
def _column_stack(tup: Any) -> Array:
    return _concatenate([x if np.ndim(x) > 1 else _at_least(2, x).T for x in tup], 1)


@converts("block")
def _block(arrays: Any) -> Array:
    def joined(part: Any) -> tuple[Array, int]:
        """The part as one array, and how deeply its lists nest."""
        if not isinstance(part, list):
            return as_array(part), 0
        blocks, depths = zip(*map(joined, part), strict=True) if part else ((), ())
        if len(set(depths)) != 1:
            raise ArgumentValueError("the lists must nest equally deep, and none may be empty.")
        depth = depths[0] + 1
        rank = max(depth, *(x.ndim for x in blocks))
        return _concatenate([x.reshape(padded(x.shape, rank)) for x in blocks], -depth), depth

    return fresh(joined(arrays)[0])


@converts("array_split")
def _array_split(ary: Array, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    cuts = as_integers(indices_or_sections, "indices_or_sections")
    if not np.ndim(indices_or_sections):
        if (count := cuts[0]) < 1:
            raise ArgumentValueError(f"cannot split into {count} parts.")
        each, longer = divmod(ary.shape[one_axis(axis, ary.ndim)], count)
        cuts = tuple(part * each + min(part, longer) for part in range(1, count))
    return [along(ary, axis, slice(*span)) for span in itertools.pairwise((0, *cuts, None))]


@converts("split")
def _split(ary: Array, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    parts = _array_split(ary, indices_or_sections, axis)
    if not np.ndim(indices_or_sections) and parts[0].shape != parts[-1].shape:
        raise ArgumentValueError(
            f"cannot split size {ary.shape[axis]} into {len(parts)} equal parts. Use array_split."
        )
    return parts


@converts("hsplit")
def _hsplit(ary: Array, indices_or_sections: Any) -> list[Array]:
    return _split(ary, indices_or_sections, min(ary.ndim - 1, 1))


@converts("vsplit")
def _vsplit(ary: Array, indices_or_sections: Any) -> list[Array]:
    return _split(ary, indices_or_sections, 0)


@converts("roll")
def _roll(a: Array, shift: Any, axis: Any = None) -> Array:
    if not is_traced(shift):
        return ops.roll(a, shift, axis)
    if np.ndim(as_array(shift)):
        raise ArgumentTypeError("a traced shift is one integer. Roll each axis in turn.")
    length = a.size if axis is None else a.shape[one_axis(axis, a.ndim)]
    return np.take(a, ops.arange(length) - shift, axis, mode="wrap").reshape(a.shape)


def _centring(sign: int) -> Callable[..., Array]:
    def converter(x: Array, axes: Any = None) -> Array:
        axes = checked_axes(range(x.ndim) if axes is None else axes, x.ndim)
        return ops.roll(x, [sign * (x.shape[at] // 2) for at in axes], axes)

    return converter


convert_all(**{"fft.fftshift": _centring(1), "fft.ifftshift": _centring(-1)})


@converts("repeat")
def _repeat(a: Array, repeats: Any, axis: int | None = None) -> Array:
    if is_traced(repeats):
        raise ArgumentTypeError(sized_by_data("repeat"))
    return ops.repeat(a, np.asarray(repeats).tolist(), axis)


@converts("pad")
def _pad(
    array: Array, pad_width: Any, mode: str = "constant", *, constant_values: Array = None
) -> Array:
    return ops.pad(array, pad_width, mode, constant_values=constant_values)


@converts("insert")
def _insert(arr: Array, obj: Any, values: Array, axis: int | None = None) -> Array:
    if not isinstance(obj, int | np.integer):
        raise ArgumentTypeError(f"takes one untraced position, got {obj!r}. Use np.concatenate.")
    arr, axis = (arr.ravel(), 0) if axis is None else (arr, one_axis(axis, arr.ndim))
    rows = _moveaxis(arr, axis, 0)
    if not -len(rows) <= obj <= len(rows):
        raise ArgumentValueError(f"index {obj} is out of range for size {len(rows)}.")
    new = values.reshape(padded(values.shape, arr.ndim)).astype(arr.dtype)
    new = _moveaxis(np.broadcast_to(new, (len(new), *rows.shape[1:])), 0, axis)
    before, after = _array_split(arr, [obj], axis)
    return ops.concat([before, new, after], axis)


@converts("apply_along_axis")
def _apply_along_axis(func1d: Any, axis: int, arr: Array, *args: Any) -> Array:
    rows, axis = _moveaxis(arr, axis, -1), one_axis(axis, arr.ndim)
    results = vmap(lambda row: as_array(func1d(row, *args)))(rows.reshape(-1, rows.shape[-1]))
    results = results.reshape(rows.shape[:-1] + results.shape[1:])
    own = range(arr.ndim - 1, results.ndim)
    return _moveaxis(results, own, range(axis, axis + len(own)))


convert_all(
    transpose=lambda a, axes=None: a.transpose(axes),
    matrix_transpose=lambda x: np.swapaxes(x, -1, -2),
    squeeze=lambda a, axis=None: a.reshape(ops.squeeze(a, axis).shape),
    fliplr=lambda m: _flip(m, 1),
    flipud=lambda m: _flip(m, 0),
    unstack=lambda x, *, axis=0: tuple(np.moveaxis(x, axis, 0)),
    tile=lambda A, reps=1: ops.tile(A, reps),  # noqa: N803
    append=lambda arr, values, axis=None: _concatenate([arr, values], axis),
)
