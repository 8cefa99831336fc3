"""Reductions, scans and sorts. torch lets a 0-d tensor have the dims 0 and -1."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from oprt import ops
from oprt.dtypes import DType
from oprt.graph.ir import Value
from oprt.layout import broadcast_shapes
from oprt.ops.scans import accumulate, along_one_axis
from oprt.ops.sorting import sort_with_positions
from oprt.ops.widening import computed
from oprt.torch.aten import kinks
from oprt.torch.aten.promotion import promotes
from oprt.torch.aten.table import Call, converts

Formula = Callable[..., Any]


def _axes(x: Value, dim: Any) -> Any:
    """No dims stand for all of them."""
    return dim if x.ndim and (dim or dim == 0) else None


def _reduces(name: str, op: Formula, *, casts: bool = True) -> None:
    @converts(name)
    def _(x: Value, dim: Any = None, keepdim: bool = False, *, call: Call, **_: Any) -> Any:
        return op(x.astype(call.dtype) if casts else x, axis=_axes(x, dim), keepdims=keepdim)


_reduces("sum", ops.reduce_sum)
_reduces("nansum", lambda x, **how: ops.reduce_sum(ops.where(ops.isnan(x), 0, x), **how))
_reduces("mean", ops.reduce_mean)
_reduces("prod", ops.prod)
_reduces("logsumexp", ops.logsumexp)
_reduces("amax", kinks.amax)
_reduces("amin", kinks.amin)
_reduces("argmax", ops.argmax, casts=False)
_reduces("argmin", ops.argmin, casts=False)
_reduces("count_nonzero", lambda x, **how: ops.reduce_sum(x != 0, **how), casts=False)


@converts("any")
def _any(x: Value, dim: Any = None, keepdim: bool = False) -> Any:
    return ops.any(x, dim if x.ndim else None, keepdim)  # Here no dims stand for none.


@converts("all")
def _all(x: Value, dim: Any = None, keepdim: bool = False) -> Any:
    return ops.all(x, dim if x.ndim else None, keepdim)


def _extreme(name: str, of_all: Formula, of_dim: Formula, find: Formula, of_two: Formula) -> None:
    converts(name)(lambda x: of_all(x))
    promotes(f"{name}.other")(of_two)

    @converts(f"{name}.dim")
    def _(x: Value, dim: int, keepdim: bool) -> Any:
        x, axis, keepdim = *along_one_axis(x, dim), keepdim and x.ndim > 0
        return of_dim(x, axis, keepdim), find(x, axis, keepdim)


_extreme("max", kinks.amax, kinks.max_dim, ops.argmax, kinks.maximum)
_extreme("min", kinks.amin, kinks.min_dim, ops.argmin, kinks.minimum)


@converts("aminmax")
def _aminmax(x: Value, *, dim: int | None, keepdim: bool) -> Any:
    return kinks.amin(x, _axes(x, dim), keepdim), kinks.amax(x, _axes(x, dim), keepdim)


@converts("var.correction")
def _var(x: Value, dim: Any, *, correction: float | None, keepdim: bool) -> Any:
    ddof = 1 if correction is None else correction
    return ops.var(x, axis=_axes(x, dim), ddof=ddof, keepdims=keepdim)


@converts("std.correction")
def _std(x: Value, dim: Any, **options: Any) -> Any:
    return kinks.norm_sqrt(_var(computed(x), dim, **options))


@converts("var_mean.correction")
def _var_mean(x: Value, dim: Any, **options: Any) -> Any:
    return _var(x, dim, **options), ops.reduce_mean(x, _axes(x, dim), options["keepdim"])


@converts("std_mean.correction")
def _std_mean(x: Value, dim: Any, **options: Any) -> Any:
    return _std(x, dim, **options), ops.reduce_mean(x, _axes(x, dim), options["keepdim"])


def _length(x: Value, axes: Any, keepdim: bool) -> Any:
    return kinks.norm_sqrt(ops.reduce_sum(computed(x) * computed(x), axes, keepdim))


@converts("linalg_vector_norm", "norm")
def _norm(x: Value, p: Any, dim: Any = None, keepdim: bool = False, *, call: Call, **_: Any) -> Any:
    x, axes = x.astype(call.dtype), _axes(x, dim)
    if p in (2, None):
        return _length(x, axes, keepdim)
    if p == 0:
        return ops.reduce_sum(x != 0, axes, keepdim)
    sizes = kinks.absolute(x)
    if p == 1:
        return ops.reduce_sum(sizes, axes, keepdim)
    if math.isinf(p):
        return (kinks.amax if p > 0 else kinks.amin)(sizes, axes, keepdim)
    return kinks.norm_pow(ops.reduce_sum(kinks.norm_pow(computed(sizes), p), axes, keepdim), 1 / p)


@converts("cosine_similarity")
def _cosine_similarity(x: Value, y: Value, dim: int, eps: float, *, call: Call) -> Any:
    def direction(z: Value) -> Any:
        z = ops.expand(computed(z.astype(call.dtype)), broadcast_shapes(x.shape, y.shape))
        length = _length(z, _axes(z, dim), keepdim=True)
        # torch hides the least length from autograd.
        return z / (length + ops.stop_gradient(ops.maximum(eps - length, 0)))

    products = direction(x) * direction(y)
    return ops.reduce_sum(products, _axes(products, dim))


@converts("cumsum")
def _cumsum(x: Value, dim: int, *, call: Call, **_: Any) -> Any:
    return ops.cumsum(x.astype(call.dtype), dim).reshape(x.shape)


@converts("cumprod")
def _cumprod(x: Value, dim: int, *, call: Call, **_: Any) -> Any:
    return accumulate(x.astype(call.dtype), "multiply", dim).reshape(x.shape)


@converts("sort")
def _sort(x: Value, dim: int, descending: bool, stable: bool | None = None) -> Any:
    rows, axis = along_one_axis(x, dim)
    results = sort_with_positions(rows, axis=axis, descending=descending, index_dtype=DType.int64)
    return [each.reshape(x.shape) for each in results]


@converts("topk")
def _topk(x: Value, k: int, dim: int, largest: bool, is_sorted: bool, *, call: Call) -> Any:
    results = ops.topk(x, k if x.ndim else 1, dim, largest)
    return [each.reshape(call.shape) for each in results]
