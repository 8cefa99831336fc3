"""Softmax and the norms. Each fuses into one kernel, as the same formula written by a user does."""

import math
from typing import Any

from oprt.errors import ArgumentValueError
from oprt.graph.ir import Value
from oprt.graph.op import Composite
from oprt.layout import broadcasts_to, checked_axes
from oprt.ops.define import builtin, internal
from oprt.ops.pointwise import exp, floating_dtype, log, rsqrt, stop_gradient
from oprt.ops.reductions import reduce_max, reduce_mean, reduce_sum
from oprt.ops.statistics import mean_and_squared_deviations
from oprt.ops.views import size_at_launch


def wide(x: Value) -> Any:
    """A statistic keeps float32's precision even where it passes between kernels."""
    return x.astype(floating_dtype(x).computed_in)


def peak(x: Value, axis: int) -> Any:
    return stop_gradient(reduce_max(x.astype(floating_dtype(x)), axis, True))


def shifted(x: Value, axis: int) -> Any:
    """x less its maximum, so that exp cannot overflow. Softmax does not depend on the shift."""
    return x.astype(floating_dtype(x)) - peak(x, axis)


@builtin(Composite, "Softmax", by_position=True)
def softmax(x: Value, *, axis: int = -1) -> Any:
    """exp(x) / sum(exp(x)), along one axis."""
    grown = exp(shifted(x, axis))
    return (wide(grown) * (1 / reduce_sum(wide(grown), axis, True))).astype(grown.dtype)


def wide_log_softmax(x: Value, axis: int) -> Any:
    total = reduce_sum(wide(exp(shifted(x, axis))), axis, True)
    return wide(x) - peak(x, axis) - log(total)


@builtin(Composite, "LogSoftmax", by_position=True)
def log_softmax(x: Value, *, axis: int = -1) -> Any:
    """x - log(sum(exp(x))), along one axis."""
    return wide_log_softmax(x, axis).astype(floating_dtype(x))


def _deviation_and_scale(x: Value, centred: bool, axes: Any, epsilon: float) -> tuple[Any, Any]:
    # In two passes: the mean of squares less the squared mean would cancel.
    deviation = x - reduce_mean(x, axes, True) if centred else x
    return deviation, rsqrt(reduce_mean(deviation * deviation, axes, True) + epsilon)


@internal(Composite, "Standardise")
def _standardised(x: Value, *, centred: bool, axes: Any, epsilon: float) -> Any:
    deviation, scale = _deviation_and_scale(x, centred, axes, epsilon)
    return deviation * scale


@_standardised.define_gradient
def _(x: Value, dy: Value, *, centred: bool, axes: Any, epsilon: float) -> Any:
    # The derived gradient takes one more pass, as it cannot know that the deviations sum to zero.
    deviation, scale = _deviation_and_scale(x, centred, axes, epsilon)
    along = reduce_mean(dy * deviation, axes, True) * scale**3
    dx = dy * scale - reduce_mean(dy, axes, True) * scale if centred else dy * scale
    return dx - deviation * along


def _norm(
    x: Value, scale: Value | None, bias: Value | None, axis: int, epsilon: float, *, centred: bool
) -> Any:
    axes = tuple(range(checked_axes(axis, x.ndim)[0], x.ndim))
    normalised = _standardised(wide(x), centred=centred, axes=axes, epsilon=epsilon)
    for name, vector in (("scale", scale), ("bias", bias)):
        if vector is not None and not broadcasts_to(vector.shape, x.shape):
            raise ArgumentValueError(f"{name} {vector.shape} does not broadcast to x {x.shape}.")
    result = normalised if scale is None else normalised * scale
    return (result if bias is None else result + bias).astype(floating_dtype(x))


@builtin(Composite, "LayerNormalization")
def layer_norm(
    x: Value,
    scale: Value | None = None,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
) -> Any:
    """(x - mean) / sqrt(variance + epsilon) * scale + bias, over the axes from `axis` on."""
    return _norm(x, scale, bias, axis, epsilon, centred=True)


@builtin(Composite, "RMSNormalization")
def rms_norm(x: Value, scale: Value | None = None, *, axis: int = -1, epsilon: float = 1e-5) -> Any:
    """x / sqrt(mean(x ** 2) + epsilon) * scale, over the axes from `axis` on."""
    return _norm(x, scale, None, axis, epsilon, centred=False)


def _count(x: Value, axes: Any) -> Any:
    return size_at_launch(math.prod(x.shape[axis] for axis in axes))


@internal(Composite, "Moments")
def _moments(x: Value, *, axes: Any, group: Any, epsilon: float) -> Any:
    """The mean, the variance, and the reciprocal of the standard deviation."""
    if axes and group == (x.ndim - 1,):  # A channel at a time, so that reads are whole lines.
        means, squares = mean_and_squared_deviations(x, axes)
        mean = reduce_mean(means, group, True)
        variance = reduce_mean(squares / _count(x, axes) + (means - mean) ** 2, group, True)
    else:
        mean, squares = mean_and_squared_deviations(x, group + axes)
        variance = squares / _count(x, group + axes)
    return mean, variance, rsqrt(variance + epsilon)


def normalised(x: Value, mean: Value, rstd: Value, scale: Value | None, bias: Value | None) -> Any:
    """(x - mean) * rstd * scale + bias."""
    result = (wide(x) - mean) * (rstd if scale is None else rstd * scale)
    return (result if bias is None else result + bias).astype(x.dtype)


@internal(Composite, "NormaliseByMoments")
def _by_own_moments(
    x: Value,
    mean: Value,
    rstd: Value,
    scale: Value | None = None,
    bias: Value | None = None,
    *,
    axes: Any,
    group: Any,
) -> Any:
    """Its gradient for x includes the part that passes through the moments."""
    return normalised(x, mean, rstd, scale, bias)


@_by_own_moments.define_gradient
def _(
    x: Value, mean: Value, rstd: Value, scale: Any, bias: Any, dy: Value, *, axes: Any, group: Any
) -> Any:
    """One pass gives two sums for each channel, from which all three gradients follow."""
    dy, deviation, gain = wide(dy), wide(x) - mean, rstd if scale is None else rstd * scale
    if axes:
        along, total = reduce_sum(dy * deviation, axes, True) * rstd, reduce_sum(dy, axes, True)
        terms = along * gain, total * gain
    else:  # `along` is as large as x, and would be stored if the slope's kernel used it too.
        along, total = dy * (deviation * rstd), dy
        terms = dy * gain * (deviation * rstd), dy * gain
    count = _count(x, group + axes)
    slope, shift = (reduce_sum(each, group + axes, True) / count for each in terms)
    return dy * gain - shift - deviation * (slope * rstd), None, None, along, total


def norm_with_moments(
    x: Value,
    scale: Value | None,
    bias: Value | None,
    epsilon: float,
    axes: tuple[int, ...],
    group: tuple[int, ...] = (),
) -> tuple[Any, Any, Any]:
    """A batch, instance or group norm, with its mean and variance. All arrays have x's rank.

    The moments are over `axes` and `group`. The scale and bias may vary only along the latter.
    """
    mean, variance, rstd = _moments(x, axes=axes, group=group, epsilon=epsilon)
    return _by_own_moments(x, mean, rstd, scale, bias, axes=axes, group=group), mean, variance
