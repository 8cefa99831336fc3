"""Ops that reduce axes."""

import math
from typing import Any

import numpy as np

from oprt.dtypes import DType
from oprt.graph.ir import Scalar, Value
from oprt.graph.op import Composite, Inferred
from oprt.graph.primitives import Reduction
from oprt.layout import Shape, checked_axes
from oprt.ops.define import builtin
from oprt.ops.pointwise import add, is_tie, maximum, minimum
from oprt.ops.views import expand
from oprt.ops.widening import floating_dtype


def reduced_axes(x: Value, axis: Any) -> tuple[int, ...]:
    return tuple(sorted(range(x.ndim) if axis is None else checked_axes(axis, x.ndim)))


def count_of_terms(x: Value, axis: Any) -> int:
    return math.prod(x.shape[at] for at in reduced_axes(x, axis))


def reduced(x: Value, axis: Any, keepdims: bool, dtype: DType) -> Inferred:
    axes = reduced_axes(x, axis)
    sizes = [1 if at in axes else n for at, n in enumerate(x.shape) if keepdims or at not in axes]
    return Inferred(tuple(sizes), dtype, {"axis": axes})


def reduced_shape(x: Value, axis: Any, keepdims: bool) -> Shape:
    return reduced(x, axis, keepdims, x.dtype).shape


@builtin(Reduction, "ReduceSum", by_position=True)
def reduce_sum(x: Value, *, axis: Any = None, keepdims: bool = False) -> Inferred:
    """The sum over the given axes, or all. Integers and bool give int64."""
    return reduced(x, axis, keepdims, x.dtype if x.dtype.is_floating else DType.int64)


@builtin(Reduction, "ReduceMax", by_position=True)
def reduce_max(x: Value, *, axis: Any = None, keepdims: bool = False) -> Inferred:
    """The largest element, or NaN if any is. Ties share the gradient. Of none, it is -inf."""
    return reduced(x, axis, keepdims, x.dtype)


@builtin(Reduction, "ReduceMin", by_position=True)
def reduce_min(x: Value, *, axis: Any = None, keepdims: bool = False) -> Inferred:
    """The smallest element, or NaN if any is. Ties share the gradient. Of none, it is inf."""
    return reduced(x, axis, keepdims, x.dtype)


def _range_of(dtype: DType) -> tuple[Any, Any]:
    if dtype.is_floating:
        return -math.inf, math.inf
    if dtype is DType.bool_:
        return False, True
    return int(np.iinfo(dtype.numpy).min), int(np.iinfo(dtype.numpy).max)


def complete(op: Reduction, join: Any, start: Any, gradient: Any = None) -> None:
    """`gradient(x, axes, dy)` gets a dy with x's rank. With none, the op selects an element."""
    op.join, op.start, op.selects = join, start, gradient is None

    @op.define_batching
    def _(batched: Any, x: Value, *, axis: Any, keepdims: bool) -> Any:
        return op(x, axis=[each + 1 for each in axis], keepdims=keepdims)

    @op.define_gradient
    def _(x: Value, dy: Value, *, axis: Any, keepdims: bool) -> Any:
        dy = dy.reshape(reduced_shape(x, axis, keepdims=True))
        if gradient:
            return gradient(x, axis, dy)
        chosen = is_tie(x, op(x, axis, True))
        return chosen * (dy / reduce_sum(chosen, axis, True))


complete(reduce_sum, add, lambda dtype: 0, lambda x, axes, dy: expand(dy, x.shape))
complete(reduce_max, maximum, lambda dtype: _range_of(dtype)[0])
complete(reduce_min, minimum, lambda dtype: _range_of(dtype)[1])


@builtin(Composite, "ReduceMean", by_position=True)
def reduce_mean(x: Value, *, axis: Any = None, keepdims: bool = False) -> Any:
    """The mean over the given axes, or all. Integers and bool give float32."""
    dtype, count = floating_dtype(x), count_of_terms(x, axis)
    divisor = Scalar.of(count, key="count")  # No literal, or each size would compile its gradient.
    return (reduce_sum(x.astype(dtype.computed_in), axis, keepdims) / divisor).astype(dtype)
