"""NumPy's other reductions."""

import math
from typing import Any

import numpy as np

from oprt.dtypes import DType
from oprt.graph.ir import Scalar, Value
from oprt.graph.op import Composite, Inferred
from oprt.graph.primitives import Reduction
from oprt.ops.define import builtin, internal
from oprt.ops.pointwise import (
    exp,
    floating_dtype,
    log,
    maximum,
    minimum,
    mul,
    sqrt,
    stop_gradient,
    sub,
)
from oprt.ops.rearranging import along, flip, pad
from oprt.ops.reductions import complete, reduce_max, reduce_min, reduce_sum, reduced, reduced_axes
from oprt.ops.scans import scan

LONGEST_HELD_ROW = 2**15  # A kernel keeps such a row in registers, for a second pass over it.


@builtin(Composite, "Any", by_position=True)
def any(x: Value, *, axis: Any = None, keepdims: bool = False) -> Any:
    """Whether some element is not zero, over the given axes, or all."""
    return reduce_max(x.astype(DType.bool_), axis, keepdims)


@builtin(Composite, "All", by_position=True)
def all(x: Value, *, axis: Any = None, keepdims: bool = False) -> Any:
    """Whether no element is zero, over the given axes, or all."""
    return reduce_min(x.astype(DType.bool_), axis, keepdims)


@internal(Reduction, "ReduceProd")
def reduce_prod(x: Value, *, axis: Any, keepdims: bool) -> Inferred:
    return reduced(x, axis, keepdims, x.dtype if x.dtype.is_floating else DType.int64)


def _times_the_others(x: Value, axes: tuple[int, ...], dy: Value) -> Any:
    """From those before an element and those after. The product over it would fail at 0 and inf."""

    def of_earlier(rows: Value) -> Any:
        shifted = pad(along(rows, 1, slice(-1)), ((0, 0), (1, 0)), constant_values=1)
        return scan(shifted, axis=1, by="multiply")

    if not x.size:
        return x
    order = [*(at for at in range(x.ndim) if at not in axes), *axes]
    moved = x.astype(x.dtype.computed_in).transpose(order)
    rows = moved.reshape(dy.size, -1)
    others = of_earlier(rows) * flip(of_earlier(flip(rows, 1)), 1)
    return dy * others.reshape(moved.shape).transpose(np.argsort(order))


complete(reduce_prod, mul, lambda dtype: 1, _times_the_others)


@builtin(Composite, "Prod", by_position=True)
def prod(x: Value, *, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Any:
    """The product over the given axes, or all. Integers and bool give int64."""
    product = reduce_prod(x if dtype is None else x.astype(dtype), axis=axis, keepdims=keepdims)
    return product if dtype is None else product.astype(dtype)


def _squared_deviations(x: Value, axes: tuple[int, ...]) -> Any:
    """Their sum. The sum of squares less the squared sum would cancel, if it were taken of x."""
    length = math.prod(x.shape[at] for at in axes)
    count = Scalar.of(length, key="count")
    is_held = length <= LONGEST_HELD_ROW and length == math.prod(x.shape[min(axes, default=0) :])
    if is_held or x.dtype.itemsize == 8 or not x.size:
        x = x.astype(x.dtype.computed_in if x.dtype.is_floating else DType.float64)
        return reduce_sum((x - reduce_sum(x, axes, True) / count) ** 2, axes, True)
    # In one pass. Around one of the elements, the terms exceed their difference at most `length`
    # times, which float64 has the digits for.
    first = x[tuple(slice(1 if at in axes else None) for at in range(x.ndim))]
    offsets = x.astype(DType.float64) - stop_gradient(first).astype(DType.float64)
    return reduce_sum(offsets**2, axes, True) - reduce_sum(offsets, axes, True) ** 2 / count


def _spread(x: Value, axis: Any, dtype: Any, ddof: float, keepdims: bool, *, root: bool) -> Any:
    x, axes = x if dtype is None else x.astype(dtype), reduced_axes(x, axis)
    count = Scalar.of(math.prod(x.shape[at] for at in axes), key="count")
    variance = _squared_deviations(x, axes) / maximum(sub(count, ddof), 0)
    result = (sqrt(variance) if root else variance).astype(floating_dtype(x))
    return result.reshape(reduced(x, axes, keepdims, x.dtype).shape)


@builtin(Composite, "Var", by_position=True)
def var(
    x: Value, *, axis: Any = None, dtype: Any = None, ddof: float = 0.0, keepdims: bool = False
) -> Any:
    """The sum of squared deviations from the mean, over count - ddof. Integers give float32."""
    return _spread(x, axis, dtype, ddof, keepdims, root=False)


@builtin(Composite, "Std", by_position=True)
def std(
    x: Value, *, axis: Any = None, dtype: Any = None, ddof: float = 0.0, keepdims: bool = False
) -> Any:
    """The square root of `var`."""
    return _spread(x, axis, dtype, ddof, keepdims, root=True)


@builtin(Composite, "LogSumExp", by_position=True)
def logsumexp(x: Value, *, axis: Any = None, keepdims: bool = False) -> Any:
    """log(sum(exp(x))) over the given axes, or all, with no overflow."""
    dtype = floating_dtype(x)
    wide = x.astype(dtype.computed_in)
    peak = stop_gradient(reduce_max(wide, axis, True))
    limit = float(np.finfo(wide.dtype.numpy).max)  # An infinite shift would give NaN.
    shift = minimum(maximum(peak, -limit), limit)
    result = (log(reduce_sum(exp(wide - shift), axis, True)) + shift).astype(dtype)
    return result.reshape(reduced(x, axis, keepdims, dtype).shape)
