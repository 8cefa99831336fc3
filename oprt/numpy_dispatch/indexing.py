"""Reading at indices, and making indices."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from oprt import ops
from oprt.dtypes import DType
from oprt.errors import ArgumentTypeError, ArgumentValueError
from oprt.layout import checked_shape
from oprt.numpy_dispatch.refusals import sized_by_data
from oprt.numpy_dispatch.table import (
    Array,
    as_array,
    convert_all,
    converts,
    fresh,
    is_traced,
    one_axis,
    require_one_of,
)
from oprt.ops.rearranging import along


@converts("take")
def _take(a: Array, indices: Any, axis: int | None = None, *, mode: str = "raise") -> Array:
    require_one_of("mode", mode, "raise", "wrap", "clip")
    a, axis = (a.ravel(), 0) if axis is None else (a, one_axis(axis, a.ndim))
    at: Any = np.asarray(indices) if isinstance(indices, int | list | tuple | range) else indices
    if at.dtype == DType.bool_ or not at.size:  # They are no mask, and NumPy reads [] as floats.
        at = at.astype(DType.int64)
    if mode != "raise":
        at = at % a.shape[axis] if mode == "wrap" else np.clip(at, 0, a.shape[axis] - 1)
    return fresh(along(a, axis, at))


@converts("delete")
def _delete(arr: Array, obj: Any, axis: int | None = None) -> Array:
    if is_traced(obj):
        raise ArgumentTypeError(sized_by_data("delete"))
    length = arr.size if axis is None else arr.shape[one_axis(axis, arr.ndim)]
    return _take(arr, np.delete(np.arange(length), obj), axis)


@converts("unravel_index")
def _unravel_index(indices: Array, shape: Any) -> tuple[Array, ...]:
    sizes, indices = checked_shape(shape), indices.astype(DType.int64)
    return tuple(indices // math.prod(sizes[at + 1 :]) % size for at, size in enumerate(sizes))


@converts("ravel_multi_index")
def _ravel_multi_index(multi_index: Any, dims: Any, mode: str = "raise") -> Array:
    """Where NumPy would raise, the result is past the end, and so is no other element's index."""
    require_one_of("mode", mode, "raise", "wrap", "clip")
    indices, sizes = list(map(as_array, multi_index)), checked_shape(dims)
    if len(indices) != len(sizes) or any(at.dtype.is_floating for at in indices):
        raise ArgumentValueError(f"needs integers for each axis of {sizes}, got {indices}.")
    flat, is_inside = 0, True
    for at, size in zip(indices, sizes, strict=True):
        at = at.astype(DType.int64)
        if mode != "raise":
            at = at % size if mode == "wrap" else np.clip(at, 0, size - 1)
        flat, is_inside = flat * size + at, is_inside & (at >= 0) & (at < size)
    return np.where(is_inside, flat, math.prod(sizes))


@converts("ix_")
def _ix(*args: Any) -> Any:
    indices = list(map(as_array, args))
    if any(x.ndim != 1 or x.dtype.kind != "i" for x in indices):
        raise ArgumentValueError(f"takes vectors of integers, got {indices}.")
    return np.meshgrid(*indices, copy=False, sparse=True, indexing="ij")


convert_all(
    take_along_axis=lambda arr, indices, axis=-1: ops.take_along_axis(arr, indices, axis),
    diag_indices_from=lambda arr: np.diag_indices(len(arr), arr.ndim),
    tril_indices_from=lambda arr, k=0: np.tril_indices(len(arr), k, arr.shape[-1]),
    triu_indices_from=lambda arr, k=0: np.triu_indices(len(arr), k, arr.shape[-1]),
)
