"""New arrays, and questions about an array's type.

NumPy hands over `zeros`, `array` and their kin only when they are given `like=` a traced value.
"""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from oprt import ops
from oprt.dtypes import DType, as_dtype
from oprt.errors import ArgumentValueError
from oprt.graph.ir import Value
from oprt.layout import checked_axes, padded
from oprt.numpy_dispatch.table import (
    Array,
    as_array,
    cast,
    convert_all,
    converts,
    fresh,
    require_one_of,
    require_vectors,
)
from oprt.ops.views import size_at_launch

convert_all(
    shape=lambda a: a.shape,
    ndim=lambda a: a.ndim,
    size=lambda a, axis=None: a.size if axis is None else a.shape[checked_axes(axis, a.ndim)[0]],
    iscomplexobj=lambda x: False,
    isrealobj=lambda x: True,
    copy=lambda a: fresh(a),
    zeros_like=lambda a, dtype=None, *, shape=None: ops.zeros_like(a, dtype, shape),
    empty_like=lambda a, dtype=None, *, shape=None: ops.empty_like(a, dtype, shape),
    ones_like=lambda a, dtype=None, *, shape=None: ops.ones_like(a, dtype, shape),
    full_like=lambda a, fill_value, dtype=None, *, shape=None: ops.full_like(
        a, fill_value, dtype, shape
    ),
    tril=lambda m, k=0: ops.tril(m, k),
    triu=lambda m, k=0: ops.triu(m, k),
)


@converts("result_type")
def _result_type(*operands: Any) -> np.dtype[Any]:
    def stand_in(x: Any) -> Any:
        return (x.dtype.numpy.type(0).item() if x.weak else x.dtype) if isinstance(x, Value) else x

    return np.result_type(*map(stand_in, operands))


@converts("array")
def _array(object: Array, dtype: Any = None, *, copy: bool | None = True, ndmin: int = 0) -> Array:
    x = _astype(object, object.dtype if dtype is None else dtype, copy=bool(copy))
    return x.reshape(padded(x.shape, ndmin)) if x.ndim < ndmin else x


@converts("asarray", "asanyarray")
def _asarray(a: Array, dtype: Any = None, *, copy: bool | None = None) -> Array:
    return _array(a, dtype, copy=copy)


@converts("ascontiguousarray")
def _ascontiguousarray(a: Array, dtype: Any = None) -> Array:
    return _asarray(a, dtype)._contiguous(a.shape or (1,))


@converts("astype")
def _astype(x: Array, dtype: Any, *, copy: bool = True) -> Array:
    return x if not (copy or x.weak) and as_dtype(dtype) is x.dtype else x.astype(dtype)


@converts("full")
def _full(shape: Any, fill_value: Any, dtype: Any = None) -> Array:
    value = as_array(fill_value)
    return ops.full(shape, value, dtype or getattr(fill_value, "dtype", value.dtype))


@converts("zeros", "empty")
def _zeros(shape: Any, dtype: Any = None) -> Array:
    return _full(shape, 0.0, dtype)


@converts("ones")
def _ones(shape: Any, dtype: Any = None) -> Array:
    return _full(shape, 1.0, dtype)


@converts("arange")
def _arange(start: Any = 0, stop: Any = None, step: Any = 1, dtype: Any = None) -> Array:
    start, stop = (0, start) if stop is None else (start, stop)
    return ops.arange(start, stop, step, dtype=dtype or np.result_type(start, stop, step))


@converts("eye", "identity")
def _eye(N: int, M: int | None = None, k: int = 0, dtype: Any = None) -> Array:  # noqa: N803
    is_on = ops.arange(N)[:, None] + k == ops.arange(N if M is None else M)
    return is_on.astype(dtype or DType.float64)


@converts("linspace")
def _linspace(
    start: Array,
    stop: Array,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
) -> Any:
    span = stop - start
    kind = span.dtype if span.dtype.is_floating and not span.weak else DType.float64
    steps = operator.index(num) - bool(endpoint)
    step = (stop.astype(kind) - start.astype(kind)) / size_at_launch(max(steps, 1))
    counted = ops.arange(num).reshape(num, *[1] * span.ndim)
    points = counted.astype(kind) * step + start
    points = np.where(counted == size_at_launch(steps), stop, points) if steps > 0 else points
    if dtype is not None and not as_dtype(dtype).is_floating:
        points = np.floor(points)
    points = cast(np.moveaxis(points, 0, axis), dtype)
    return (points, step if steps > 0 else np.nan) if retstep else points


@converts("logspace")
def _logspace(
    start: Array,
    stop: Array,
    num: int = 50,
    endpoint: bool = True,
    base: Any = 10.0,
    dtype: Any = None,
) -> Array:
    require_one_of("the rank of base", np.ndim(base), 0)
    return cast(base ** _linspace(start, stop, num, endpoint), dtype)


@converts("meshgrid")
def _meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> Any:
    require_one_of("indexing", indexing, "xy", "ij")
    axes = list(range(len(xi)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    grids = [
        as_array(x).reshape([np.size(x) if each == axis else 1 for each in range(len(xi))])
        for x, axis in zip(xi, axes, strict=True)
    ]
    grids = grids if sparse else list(np.broadcast_arrays(*grids))
    return tuple(map(fresh, grids) if copy else grids)


@converts("vander")
def _vander(x: Array, N: int | None = None, increasing: bool = False) -> Array:  # noqa: N803
    require_vectors(x=x)
    powers = ops.arange(len(x) if N is None else N)
    return x[:, None] ** (powers if increasing else powers[::-1])


@converts("diag")
def _diag(v: Array, k: int = 0) -> Array:
    if v.ndim == 2:
        return np.diagonal(v, k)
    if v.ndim != 1:
        raise ArgumentValueError(f"needs a vector or a matrix, got shape {v.shape}.")
    by_column = np.pad(v, (max(k, 0), max(-k, 0)))
    return np.where(_eye(len(by_column), k=k, dtype=bool), by_column, False)
