"""Integer arithmetic that our ops would do in float32. As in ONNX, results round towards zero.

Sums and products wrap, so one whose result fits is exact, whatever its terms do on the way.
"""

from typing import Any

from oprt import ops
from oprt.dtypes import DType
from oprt.graph.ir import Value
from oprt.onnx.constants import splat
from oprt.ops import ufuncs
from oprt.ops.reductions import count_of_terms
from oprt.ops.widening import real

Axes = tuple[int, ...]


def _signs_differ(x: Value, y: Value) -> Any:
    return ops.sign(x) * ops.sign(y) < 0


def divide(x: Value, y: Value) -> Any:
    return (x - ufuncs.fmod(x, y)) // y


def power(x: Value, y: Value) -> Any:
    """For a floating y. A whole power in float64 could come out just short, and so lose 1."""
    is_whole = y == ops.floor(y)
    exact = x ** y.astype(DType.int64)
    return ops.where(is_whole, exact.astype(x.dtype), (real(x) ** y).astype(x.dtype))


def mean(x: Value, axes: Axes, keepdims: bool) -> Any:
    """The sum may not fit, but its difference from `count` times an estimate of the mean does."""
    count = max(count_of_terms(x, axes), 1)
    estimate = (real(x).sum(axes, keepdims) / count).astype(DType.int64)
    excess = x.sum(axes, keepdims) - estimate * count
    correction = divide(excess, splat((), count, DType.int64))
    whole, rest = estimate + correction, excess - correction * count
    return ops.where(_signs_differ(whole, rest), whole + ops.sign(rest), whole)


def norm(x: Value, axes: Axes, keepdims: bool) -> Any:
    """float64's root, which a step of Newton's method makes exact up to 2**53."""
    estimate = ops.sqrt((real(x) ** 2).sum(axes, keepdims))
    squares, root = (x.astype(DType.int64) ** 2).sum(axes, keepdims), estimate.astype(DType.int64)
    step = real(squares - root * root) / ops.maximum(2 * estimate, 1)
    better = root + ops.round(step).astype(DType.int64)
    better = ops.where(squares - better * better < 0, better - 1, better)
    return ops.where(estimate < 2**54, better, root)


def log_sum_exp(x: Value, axes: Axes, keepdims: bool) -> Any:
    """The peak stays an integer, as float64 may not hold it."""
    peak = x.max(axes, True)
    gap = peak - x  # Negative where it has wrapped.
    rest = ops.log(ops.where(gap < 0, 0, ops.exp(-real(gap))).sum(axes, True))
    rest = ops.where(real(peak) + rest < 0, ops.ceil(rest), rest).astype(x.dtype)
    result = peak + ops.maximum(rest, 0)
    return result if keepdims else ops.squeeze(result, axes)
