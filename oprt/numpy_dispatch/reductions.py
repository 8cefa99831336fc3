"""Reductions and running totals, with `where=`, `initial=` and the forms that skip NaN."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from oprt import ops
from oprt.errors import ArgumentValueError
from oprt.numpy_dispatch.table import (
    CONVERTERS,
    Array,
    as_array,
    as_bool,
    cast,
    convert_all,
    converts,
)
from oprt.ops.reductions import count_of_terms
from oprt.ops.scans import accumulate
from oprt.ops.views import size_at_launch
from oprt.ops.widening import floating_dtype, wide


def _masked(a: Array, where: Any, fill: Any) -> Array:
    return a if where is True else ops.where(np.broadcast_to(as_array(where), a.shape), a, fill)


def _total(reduce: str, join: np.ufunc) -> Callable[..., Array]:
    def converter(
        a: Array,
        axis: Any = None,
        dtype: Any = None,
        *,
        keepdims: bool = False,
        initial: Array = None,
        where: Any = True,
    ) -> Array:
        terms = _masked(cast(a, dtype), where, join.identity)
        total = cast(getattr(ops, reduce)(terms, axis, keepdims=bool(keepdims)), dtype)
        return total if initial is None else join(total, initial.astype(total.dtype))

    return converter


def _extreme(reduce: Callable[..., Array], join: np.ufunc) -> Callable[..., Array]:
    def converter(
        a: Array,
        axis: Any = None,
        *,
        keepdims: bool = False,
        initial: Array = None,
        where: Any = True,
    ) -> Array:
        if initial is not None:
            initial = initial.astype(a.dtype)
            return join(reduce(_masked(a, where, initial), axis, bool(keepdims)), initial)
        if where is not True or not count_of_terms(a, axis):
            raise ArgumentValueError("there may be no elements to choose from. Pass initial.")
        return reduce(a, axis, bool(keepdims))

    return converter


_sum = converts("sum")(_total("reduce_sum", np.add))
_prod = converts("prod")(_total("prod", np.multiply))
_max = converts("max", "amax")(_extreme(ops.reduce_max, np.maximum))
_min = converts("min", "amin")(_extreme(ops.reduce_min, np.minimum))


@converts("any")
def _any(a: Array, axis: Any = None, *, keepdims: bool = False, where: Any = True) -> Array:
    return ops.any(_masked(a, where, False), axis, keepdims=bool(keepdims))


@converts("all")
def _all(a: Array, axis: Any = None, *, keepdims: bool = False, where: Any = True) -> Array:
    return ops.all(_masked(a, where, True), axis, keepdims=bool(keepdims))


def _count(a: Array, axis: Any, keepdims: bool, where: Any) -> Array:
    if where is True:
        return size_at_launch(count_of_terms(a, axis))
    return _sum(np.broadcast_to(as_array(where), a.shape), axis, keepdims=keepdims)


@converts("mean")
def _mean(
    a: Array, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True
) -> Array:
    a = cast(a, dtype)
    if where is True and (dtype is None or a.dtype.is_floating):
        return ops.reduce_mean(a, axis, bool(keepdims))
    total = _sum(wide(a), axis, keepdims=keepdims, where=where)
    return (total / _count(a, axis, keepdims, where)).astype(dtype or floating_dtype(a))


def _spread(*, root: bool) -> Callable[..., Array]:
    def converter(
        a: Array,
        axis: Any = None,
        dtype: Any = None,
        *,
        ddof: Any = 0,
        keepdims: bool = False,
        where: Any = True,
        correction: Any = None,
    ) -> Array:
        a, ddof = cast(a, dtype), ddof if correction is None else correction
        if where is True:
            return (ops.std if root else ops.var)(a, axis, ddof=ddof, keepdims=bool(keepdims))
        mean = _mean(wide(a), axis, keepdims=True, where=where)
        squares = _sum(_masked(wide(a) - mean, where, 0) ** 2, axis, keepdims=keepdims)
        variance = squares / np.maximum(_count(a, axis, keepdims, where) - ddof, 0)
        return (np.sqrt(variance) if root else variance).astype(floating_dtype(a))

    return converter


@converts("average")
def _average(
    a: Array,
    axis: Any = None,
    weights: Array = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Any:
    if weights is None and not returned:
        return _mean(a, axis, keepdims=keepdims)
    weights = np.ones_like(a) if weights is None else weights
    if weights.shape != a.shape:
        if weights.ndim != 1 or axis is None or np.ndim(axis) or len(weights) != a.shape[axis]:
            raise ArgumentValueError(
                f"weights {weights.shape} need the shape of a {a.shape}, or of one given axis."
            )
        weights = np.moveaxis(weights.reshape(-1, *[1] * (a.ndim - 1)), 0, axis)
    dtype = floating_dtype(a, weights)
    a, weights = a.astype(dtype.computed_in), weights.astype(dtype.computed_in)
    total = _sum(weights, axis, keepdims=keepdims)
    mean = (_sum(a * weights, axis, keepdims=keepdims) / total).astype(dtype)
    return (mean, np.broadcast_to(total, mean.shape).astype(dtype)) if returned else mean


@converts("cov")
def _cov(
    m: Array, y: Array = None, rowvar: bool = True, bias: bool = False, ddof: Any = None
) -> Array:
    """In float64, as NumPy's is."""
    parts = [x if rowvar or x.ndim < 2 else x.T for x in (m, y) if x is not None]
    rows = np.vstack(parts, dtype=np.float64)
    rows = rows - rows.mean(1, keepdims=True)
    freedom = rows.shape[1] - ((not bias) if ddof is None else ddof)
    return np.squeeze(rows @ rows.T / size_at_launch(max(freedom, 0)))


@converts("corrcoef")
def _corrcoef(x: Array, y: Array = None, rowvar: bool = True) -> Array:
    covariance = np.atleast_2d(_cov(x, y, rowvar))
    deviation = np.sqrt(np.diagonal(covariance))
    return np.squeeze(np.clip(covariance / deviation[:, None] / deviation, -1, 1))


def _without_nan(a: Array, fill: float) -> Array:
    return ops.where(np.isnan(a), fill, a) if a.dtype.is_floating else a


def _skipping_nan(converter: Callable[..., Array]) -> Callable[..., Array]:
    @functools.wraps(converter)
    def skipping(a: Array, *args: Any, where: Any = True, **kwargs: Any) -> Array:
        return converter(a, *args, where=~np.isnan(a) & where, **kwargs)

    return skipping


def _nan_extreme(reduce: Callable[..., Array], worst: float) -> Callable[..., Array]:
    def converter(a: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
        best = reduce(_without_nan(a, worst), axis, keepdims=keepdims)
        is_missing = _all(np.isnan(a), axis, keepdims=keepdims)
        return ops.where(is_missing, math.nan, best) if a.dtype.is_floating else best

    return converter


convert_all(
    var=_spread(root=False),
    std=_spread(root=True),
    ptp=lambda a, axis=None, *, keepdims=False: (
        _max(a, axis, keepdims=keepdims) - _min(a, axis, keepdims=keepdims)
    ),
    count_nonzero=lambda a, axis=None, *, keepdims=False: _sum(as_bool(a), axis, keepdims=keepdims),
    argmax=lambda a, axis=None, *, keepdims=False: ops.argmax(a, axis, keepdims=keepdims),
    argmin=lambda a, axis=None, *, keepdims=False: ops.argmin(a, axis, keepdims=keepdims),
    cumsum=lambda a, axis=None, dtype=None: ops.cumsum(a, axis, dtype),
    cumprod=lambda a, axis=None, dtype=None: accumulate(a, "multiply", axis, dtype),
    nancumsum=lambda a, axis=None, dtype=None: np.cumsum(_without_nan(a, 0), axis, dtype),
    nancumprod=lambda a, axis=None, dtype=None: np.cumprod(_without_nan(a, 1), axis, dtype),
    nanmax=_nan_extreme(_max, -math.inf),
    nanmin=_nan_extreme(_min, math.inf),
    nanargmax=lambda a, axis=None, *, keepdims=False: ops.argmax(
        _without_nan(a, -math.inf), axis, keepdims=keepdims
    ),
    nanargmin=lambda a, axis=None, *, keepdims=False: ops.argmin(
        _without_nan(a, math.inf), axis, keepdims=keepdims
    ),
)
for _name in ("sum", "prod", "mean", "var", "std"):
    CONVERTERS[f"nan{_name}"] = _skipping_nan(CONVERTERS[_name])


_REDUCE: dict[str, Callable[..., Array]] = {
    "add": _sum,
    "multiply": _prod,
    "maximum": _max,
    "minimum": _min,
    "fmax": CONVERTERS["nanmax"],
    "fmin": CONVERTERS["nanmin"],
    "logical_and": _all,
    "logical_or": _any,
    "logical_xor": lambda a, axis=None, *, keepdims=False: as_bool(a).sum(axis, keepdims) % 2 == 1,
    "logaddexp": lambda a, axis=None, *, keepdims=False: ops.logsumexp(a, axis, keepdims=keepdims),
}
_ACCUMULATE: dict[str, Callable[..., Array]] = {
    "add": CONVERTERS["cumsum"],
    "multiply": CONVERTERS["cumprod"],
    "maximum": lambda a, axis=None: accumulate(a, "maximum", axis),
    "minimum": lambda a, axis=None: accumulate(a, "minimum", axis),
    "logical_or": lambda a, axis=None: accumulate(as_bool(a), "maximum", axis),
    "logical_and": lambda a, axis=None: accumulate(as_bool(a), "minimum", axis),
}
CONVERTERS.update({f"{name}.reduce": each for name, each in _REDUCE.items()})
CONVERTERS.update({f"{name}.accumulate": each for name, each in _ACCUMULATE.items()})
