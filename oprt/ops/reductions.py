"""Ops that reduce axes."""

import math
from typing import Any

import numpy as np

from oprt.dtypes import DType
from oprt.errors import ArgumentValueError
from oprt.graph.ir import Scalar, Value
from oprt.graph.op import Composite, Inferred
from oprt.graph.primitives import Reduction
from oprt.layout import checked_axes
from oprt.ops.define import builtin
from oprt.ops.pointwise import floating_dtype, is_tie, isnan, where
from oprt.ops.views import expand, positions


def reduced_axes(x: Value, axis: Any) -> tuple[int, ...]:
    return tuple(sorted(range(x.ndim) if axis is None else checked_axes(axis, x.ndim)))


def _reduced(x: Value, axis: Any, keepdims: bool, dtype: DType) -> Inferred:
    axes = reduced_axes(x, axis)
    sizes = [1 if at in axes else n for at, n in enumerate(x.shape) if keepdims or at not in axes]
    return Inferred(tuple(sizes), dtype, {"axis": axes})


@builtin(Reduction, "ReduceSum", by_position=True)
def reduce_sum(x: Value, *, axis: Any = None, keepdims: bool = False) -> Inferred:
    """The sum over the given axes, or all. Integers and bool give int64."""
    return _reduced(x, axis, keepdims, x.dtype if x.dtype.is_floating else DType.int64)


@builtin(Reduction, "ReduceMax", by_position=True)
def reduce_max(x: Value, *, axis: Any = None, keepdims: bool = False) -> Inferred:
    """The largest element, or NaN if any is. Ties share the gradient. Of none, it is -inf."""
    return _reduced(x, axis, keepdims, x.dtype)


@builtin(Reduction, "ReduceMin", by_position=True)
def reduce_min(x: Value, *, axis: Any = None, keepdims: bool = False) -> Inferred:
    """The smallest element, or NaN if any is. Ties share the gradient. Of none, it is inf."""
    return _reduced(x, axis, keepdims, x.dtype)


def _range_of(dtype: DType) -> tuple[Any, Any]:
    if dtype.is_floating:
        return -math.inf, math.inf
    if dtype is DType.bool_:
        return False, True
    return int(np.iinfo(dtype.numpy).min), int(np.iinfo(dtype.numpy).max)


def _complete(op: Reduction, ufunc: np.ufunc, start: Any) -> None:
    op.ufunc, op.start, op.selects = ufunc, start, ufunc is not np.add

    @op.define_batching
    def _(batched: Any, x: Value, *, axis: Any, keepdims: bool) -> Any:
        return op(x, [each + 1 for each in axis], keepdims)

    @op.define_gradient
    def _(x: Value, dy: Value, *, axis: Any, keepdims: bool) -> Any:
        dy = dy.reshape(_reduced(x, axis, keepdims=True, dtype=x.dtype).shape)
        if ufunc is np.add:
            return expand(dy, x.shape)
        chosen = is_tie(x, op(x, axis, True))
        return chosen * (dy / reduce_sum(chosen, axis, True))


_complete(reduce_sum, np.add, lambda dtype: 0)
_complete(reduce_max, np.maximum, lambda dtype: _range_of(dtype)[0])
_complete(reduce_min, np.minimum, lambda dtype: _range_of(dtype)[1])


@builtin(Composite, "ReduceMean", by_position=True)
def reduce_mean(x: Value, *, axis: Any = None, keepdims: bool = False) -> Any:
    """The mean over the given axes, or all. Integers and bool give float32."""
    dtype, count = floating_dtype(x), math.prod(x.shape[at] for at in reduced_axes(x, axis))
    divisor = Scalar.of(count, key="count")  # No literal, or each size would compile its gradient.
    return (reduce_sum(x.astype(dtype.computed_in), axis, keepdims) / divisor).astype(dtype)


@builtin(Composite, "ArgMax", by_position=True)
def argmax(x: Value, *, axis: int | None = None, keepdims: bool = False) -> Any:
    """The position of the first largest element, or first NaN. With no axis, x is flattened."""
    if axis is None:
        return argmax(x.reshape(x.size), 0).reshape((1,) * x.ndim * keepdims)
    (axis,) = checked_axes(axis, x.ndim)
    if not x.shape[axis]:
        raise ArgumentValueError(f"axis {axis} of shape {x.shape} has no elements.")
    is_best = (x == reduce_max(x, axis, True)) | isnan(x)
    first = reduce_min(where(is_best, positions(x, axis), x.shape[axis]), axis, keepdims)
    return first.astype(DType.int64)
