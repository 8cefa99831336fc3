"""Order statistics, searching and counting."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from oprt import ops
from oprt.dtypes import DType, index_dtype
from oprt.errors import ArgumentTypeError, ArgumentValueError
from oprt.graph.ir import common_dtype
from oprt.layout import as_integers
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
    require_vectors,
)
from oprt.ops.reductions import count_of_terms, reduced_axes
from oprt.ops.scatter import add_at
from oprt.ops.views import size_at_launch
from oprt.ops.widening import floating_dtype, wide

MOST_COMPARED = 32  # With more on both sides, a sort and a search beat comparing each pair.


def _partitioning(sort: Callable[..., Array]) -> Callable[..., Array]:
    """A sort is one partition. The planner only selects, if a few elements at one end are read."""

    def converter(a: Array, kth: Any, axis: int | None = -1, kind: str = "introselect") -> Array:
        length = a.size if axis is None else a.shape[one_axis(axis, a.ndim)]
        if not all(-length <= k < length for k in as_integers(kth, "kth")):
            raise ArgumentValueError(f"kth={kth} is out of range for size {length}.")
        return sort(a, axis)

    return converter


convert_all(
    sort=lambda a, axis=-1, kind=None, *, stable=None: ops.sort(a, axis, kind),
    argsort=lambda a, axis=-1, kind=None, *, stable=None: ops.argsort(a, axis, kind),
    partition=_partitioning(ops.sort),
    argpartition=_partitioning(ops.argsort),
)


@converts("lexsort")
def _lexsort(keys: Any, axis: int = -1) -> Array:
    first, *others = map(as_array, keys)
    order = ops.argsort(first, axis)
    for key in others:
        within = ops.argsort(ops.take_along_axis(key, order, axis), axis)
        order = ops.take_along_axis(order, within, axis)
    return order


# From the two neighbours of a position, and how far past the lower one it lies.
_ESTIMATES: dict[str, Callable[..., Array]] = {
    "linear": lambda a, b, t: np.where(t < 0.5, a + (b - a) * t, b - (b - a) * (1 - t)),
    "midpoint": lambda a, b, t: a / 2 + b / 2,
    "lower": lambda a, b, t: a,
    "higher": lambda a, b, t: b,
}


def _quantile(
    a: Array, q: Any, axis: Any, method: str, keepdims: bool, *, whole: int, skips_nan: bool
) -> Array:
    require_one_of("method", method, *_ESTIMATES)
    if not is_traced(q) and not np.all((np.asarray(q) >= 0) & (np.asarray(q) <= whole)):
        raise ArgumentValueError(f"q must be from 0 to {whole}, got {q}.")
    q, axes = as_array(q).astype(DType.float64) / whole, reduced_axes(a, axis)
    kept = [at for at in range(a.ndim) if at not in axes]
    rest, length = [a.shape[at] for at in kept], count_of_terms(a, axes)
    if not length:
        raise ArgumentValueError(f"axis {axis} of shape {a.shape} has no elements.")
    rows = ops.sort(a.transpose(*kept, *axes).reshape(math.prod(rest), length))
    last = (~np.isnan(rows)).sum(1, keepdims=True) - 1 if skips_nan else size_at_launch(length - 1)
    position = q.reshape(1, q.size) * np.maximum(last, 0)
    below, above = (
        ops.take_along_axis(rows, rounded(position).astype(DType.int64), 1)
        for rounded in (np.floor, np.ceil)
    )
    if method in ("linear", "midpoint"):
        below, above = wide(below), wide(above)
    result = _ESTIMATES[method](below, above, (position % 1).astype(floating_dtype(below)))
    if result.dtype.is_floating:  # NaN sorts last. A slice would be selected by a second sort.
        has_nan = np.isnan(ops.gather(rows, size_at_launch(length - 1), 1))[:, None]
        is_valid = (position >= 0) & (q.ravel() <= 1) & (skips_nan | ~has_nan)
        result = np.where(is_valid, result, math.nan).astype(floating_dtype(a))
    if keepdims:
        rest = [1 if at in axes else size for at, size in enumerate(a.shape)]
    return fresh(result.T.reshape(*q.shape, *rest))


def _convert_quantiles(prefix: str) -> None:
    estimate = functools.partial(_quantile, skips_nan=bool(prefix))

    def out_of(whole: int) -> Callable[..., Array]:
        def converter(
            a: Array, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False
        ) -> Array:
            return estimate(a, q, axis, method, keepdims, whole=whole)

        return converter

    @converts(f"{prefix}median")
    def _(a: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
        return estimate(a, 0.5, axis, "midpoint", keepdims, whole=1)

    convert_all(**{f"{prefix}quantile": out_of(1), f"{prefix}percentile": out_of(100)})


_convert_quantiles("")
_convert_quantiles("nan")


@converts("searchsorted")
def _searchsorted(a: Array, v: Array, side: str = "left", sorter: Array = None) -> Array:
    """A binary search with no branches, whose steps fuse into one kernel."""
    require_one_of("side", side, "left", "right")
    require_vectors(a=a)
    a = a if sorter is None else ops.gather(a, sorter)
    if a.dtype.is_floating != v.dtype.is_floating and not v.weak:
        a, v = a.astype(DType.float64), v.astype(DType.float64)  # float32 would round integers.

    def precedes(position: Array) -> Array:
        x = ops.gather(a, position)
        return (x < v) | (np.isnan(v) & ~np.isnan(x)) if side == "left" else (x <= v) | np.isnan(v)

    found, length = np.zeros_like(v, index_dtype(len(a))), len(a)
    while length > 1:
        middle = found + size_at_launch(length // 2)
        found, length = np.where(precedes(middle), middle, found), length - length // 2
    return (found + precedes(found) if length else found).astype(DType.int64)


@converts("isin")
def _isin(
    element: Array, test_elements: Array, assume_unique: bool = False, invert: bool = False
) -> Array:
    known = test_elements.ravel()
    if element.dtype.is_floating != known.dtype.is_floating:  # float32 would round integers.
        element, known = element.astype(DType.float64), known.astype(DType.float64)
    if min(element.size, len(known)) <= MOST_COMPARED:
        return (element[..., None] == known).any(-1) ^ bool(invert)
    known = ops.sort(known)
    return (ops.gather(known, _searchsorted(known[:-1], element)) == element) ^ bool(invert)


@converts("digitize")
def _digitize(x: Array, bins: Array, right: bool = False) -> Array:
    require_vectors(bins=bins)
    descends = (bins[-1:] < bins[:1]).any()
    found = _searchsorted(np.where(descends, bins[::-1], bins), x, "left" if right else "right")
    return np.where(descends, size_at_launch(len(bins)) - found, found)


@converts("interp")
def _interp(x: Array, xp: Array, fp: Array, left: Array = None, right: Array = None) -> Array:
    """In float64, as NumPy's is."""
    require_vectors(xp=xp, fp=fp)
    if len(xp) != len(fp) or not len(xp):
        raise ArgumentValueError(f"xp {xp.shape} and fp {fp.shape} need one length, of 1 or more.")
    x, xp, fp = (each.astype(DType.float64) for each in (x, xp, fp))
    low = _searchsorted(xp[1:], x, "right")
    high = np.minimum(low + 1, size_at_launch(len(xp) - 1))
    (x0, x1), (f0, f1) = ((ops.gather(v, low), ops.gather(v, high)) for v in (xp, fp))
    slope = np.where(f0 == f1, 0, f1 - f0) / np.where(low == high, 1, x1 - x0)
    inside = np.where((x == x0) & ~np.isfinite(slope), f0, f0 + slope * (x - x0))
    ends = [fp[0] if left is None else left, fp[-1] if right is None else right]
    return np.select([x < xp[0], x > xp[-1]], ends, inside)


@converts("bincount")
def _bincount(x: Array, weights: Array = None, minlength: int = 0) -> Array:
    """`minlength` is the length, and the values count as any traced indices do."""
    require_vectors(x=x)
    if operator.index(minlength) < 1:
        raise ArgumentTypeError(sized_by_data("bincount"))
    if x.dtype.is_floating:
        raise ArgumentTypeError(f"x must be integers, got {x.dtype}. Cast it.")
    if weights is not None and weights.shape != x.shape:
        raise ArgumentValueError(f"weights {weights.shape} need the shape of x {x.shape}.")
    counts = np.zeros_like(x, DType.int64 if weights is None else DType.float64, shape=minlength)
    bins = x.astype(DType.int32) if x.dtype is DType.bool_ else x
    return add_at(counts, as_array(1) if weights is None else weights, bins, axes=(None,))


def _binned(a: Array, bins: Any, limits: Any) -> tuple[Array, Array]:
    """Each element's bin, which is out of range where it has none, and the edges."""
    if isinstance(bins, str):
        raise ArgumentTypeError(sized_by_data("histogram"))
    if np.ndim(bins):
        edges = as_array(bins)
    else:
        dtype = a.dtype if a.dtype.is_floating else DType.float64
        ends = (np.min(a), np.max(a)) if limits is None else map(as_array, limits)
        low, high = (x if x.dtype.is_floating else x.astype(DType.float64) for x in ends)
        margin = (low == high) / 2
        edges = np.linspace(low - margin, high + margin, operator.index(bins) + 1, dtype=dtype)
    found = _searchsorted(edges[:-1], x := a.ravel(), "right") - 1
    is_inside = (found >= 0) & (x <= edges[-1])  # The last bin includes its right edge.
    return np.where(is_inside, found, size_at_launch(len(edges))), edges


@converts("histogram")
def _histogram(
    a: Array, bins: Any = 10, range: Any = None, density: bool = False, weights: Array = None
) -> tuple[Array, Array]:
    found, edges = _binned(a, bins, range)
    counts = _bincount(found, None if weights is None else weights.ravel(), len(edges) - 1)
    if density:
        return counts / np.diff(edges).astype(DType.float64) / counts.sum(), edges
    return counts if weights is None else counts.astype(common_dtype(weights)), edges
