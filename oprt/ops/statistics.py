"""NumPy's other reductions."""

from typing import Any

import numpy as np

from oprt.dtypes import DType
from oprt.graph.ir import Value
from oprt.graph.op import Composite, Inferred
from oprt.graph.primitives import Moment, Reduction
from oprt.ops.define import builtin, internal
from oprt.ops.padding import pad
from oprt.ops.pointwise import exp, log, maximum, minimum, mul, sqrt, stop_gradient
from oprt.ops.rearranging import along, flip
from oprt.ops.reductions import (
    complete,
    count_of_terms,
    reduce_max,
    reduce_mean,
    reduce_min,
    reduce_sum,
    reduced,
    reduced_axes,
    reduced_shape,
)
from oprt.ops.scans import scan
from oprt.ops.views import expand, size_at_launch
from oprt.ops.widening import computed, floating_dtype, real, wide

LONGEST_HELD_ROW = 2**15  # A kernel keeps such a row in registers, for a second pass over it.
FEW_TERMS = 8  # So few can be summed as pointwise work.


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
    moved = computed(x).transpose(order)
    rows = moved.reshape(dy.size, -1)
    others = of_earlier(rows) * flip(of_earlier(flip(rows, 1)), 1)
    return dy * others.reshape(moved.shape).transpose(np.argsort(order))


complete(reduce_prod, mul, lambda dtype: 1, _times_the_others)


@builtin(Composite, "Prod", by_position=True)
def prod(x: Value, *, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Any:
    """The product over the given axes, or all. Integers and bool give int64."""
    product = reduce_prod(x if dtype is None else x.astype(dtype), axis=axis, keepdims=keepdims)
    return product if dtype is None else product.astype(dtype)


def _moment(name: str, gradient: Any, *, is_mean: bool) -> Moment:
    @internal(Moment, name)
    def op(x: Value, *, axis: Any, keepdims: bool) -> Inferred:
        return reduced(x, axis, keepdims, x.dtype)

    op.is_mean = is_mean
    complete(op, None, lambda dtype: 0, gradient)
    return op


_centre = _moment(
    "ReduceCentre",
    lambda x, axes, dy: expand(dy / size_at_launch(count_of_terms(x, axes)), x.shape),
    is_mean=True,
)


def _twice_the_deviations(x: Value, axes: tuple[int, ...], dy: Value) -> Any:
    offsets = x - _centre(x, axis=axes, keepdims=True)
    return (offsets - reduce_mean(offsets, axes, True)) * (2 * dy)  # The centre is rounded.


_squared_deviations = _moment("ReduceSquaredDeviations", _twice_the_deviations, is_mean=False)


def mean_and_squared_deviations(x: Value, axes: tuple[int, ...]) -> tuple[Any, Any]:
    """The latter's sum. Neither cancels, and x is read from memory once."""
    x = real(x)
    is_held = axes == (x.ndim - 1,) and x.shape[-1] <= LONGEST_HELD_ROW
    return (in_two_passes if is_held else in_one_pass)(x, axes)


def in_one_pass(x: Value, axes: tuple[int, ...]) -> tuple[Any, Any]:
    """The same, however x lies in memory. It must have 32 or 64 bits."""
    if count_of_terms(x, axes) <= FEW_TERMS:
        return in_two_passes(x, axes)
    return _centre(x, axis=axes, keepdims=True), _squared_deviations(x, axis=axes, keepdims=True)


def in_two_passes(x: Value, axes: tuple[int, ...]) -> tuple[Any, Any]:
    """The same, from sums. The second pass also corrects the rounding of the first."""
    origin = stop_gradient(reduce_mean(x, axes, True))
    offsets = x - origin
    mean = reduce_mean(offsets, axes, True)
    squares = reduce_sum(offsets**2, axes, True) - mean**2 * size_at_launch(count_of_terms(x, axes))
    return origin + mean, maximum(squares, 0)


def _spread(x: Value, axis: Any, dtype: Any, ddof: float, keepdims: bool, *, root: bool) -> Any:
    x, axes = x if dtype is None else x.astype(dtype), reduced_axes(x, axis)
    _, squares = mean_and_squared_deviations(x, axes)
    variance = squares / maximum(size_at_launch(count_of_terms(x, axes)) - ddof, 0)
    result = (sqrt(variance) if root else variance).astype(floating_dtype(x))
    return result.reshape(reduced_shape(x, axes, keepdims))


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
    dtype, terms = floating_dtype(x), wide(x)
    peak = stop_gradient(reduce_max(terms, axis, True))
    limit = float(np.finfo(terms.dtype.numpy).max)  # An infinite shift would give NaN.
    shift = minimum(maximum(peak, -limit), limit)
    result = (log(reduce_sum(exp(terms - shift), axis, True)) + shift).astype(dtype)
    return result.reshape(reduced_shape(x, axis, keepdims))
