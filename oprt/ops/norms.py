"""Softmax and the norms. Each fuses into one kernel, as the same formula written by a user does."""

import math
from typing import Any

from oprt.errors import ArgumentTypeError, ArgumentValueError
from oprt.graph.ir import Value
from oprt.graph.op import Composite, marked
from oprt.layout import broadcasts_to, checked_axes
from oprt.ops.define import builtin, internal
from oprt.ops.indexing import take
from oprt.ops.pointwise import exp, floating_dtype, log, rsqrt, stop_gradient, where
from oprt.ops.reductions import reduce_max, reduce_mean, reduce_sum
from oprt.ops.statistics import mean_and_squared_deviations
from oprt.ops.views import positions, size_at_launch


def wide(x: Value) -> Any:
    """A statistic keeps float32's precision even where it passes between kernels."""
    return x.astype(floating_dtype(x).computed_in)


def _peak(x: Value, axis: int) -> Any:
    return stop_gradient(reduce_max(x.astype(floating_dtype(x)), axis, True))


def _shifted(x: Value, axis: int) -> Any:
    """x less its maximum, so that exp cannot overflow. Softmax does not depend on the shift."""
    return x.astype(floating_dtype(x)) - _peak(x, axis)


@builtin(Composite, "Softmax", by_position=True)
def softmax(x: Value, *, axis: int = -1) -> Any:
    """exp(x) / sum(exp(x)), along one axis."""
    grown = exp(_shifted(x, axis))
    return (wide(grown) * (1 / reduce_sum(wide(grown), axis, True))).astype(grown.dtype)


def _wide_log_softmax(x: Value, axis: int) -> Any:
    total = reduce_sum(wide(exp(_shifted(x, axis))), axis, True)
    return wide(x) - _peak(x, axis) - log(total)


@builtin(Composite, "LogSoftmax", by_position=True)
def log_softmax(x: Value, *, axis: int = -1) -> Any:
    """x - log(sum(exp(x))), along one axis."""
    return _wide_log_softmax(x, axis).astype(floating_dtype(x))


@marked("is_loss")
@builtin(Composite, "SoftmaxCrossEntropy")
def softmax_cross_entropy(logits: Value, labels: Value) -> Any:
    """The loss of each row of logits, whose last axis is the class.

    `labels` holds a class for each row, or probabilities of the logits' shape. A class out of range
    gives NaN.
    """
    if labels.dtype.is_floating and labels.shape == logits.shape:
        loss = reduce_sum(where(labels == 0, 0, -_wide_log_softmax(logits, -1)) * labels, -1)
    elif labels.shape != logits.shape[:-1]:
        raise ArgumentValueError(
            f"logits {logits.shape} need integer labels {logits.shape[:-1]}, or floating ones of "
            f"their own shape, got {labels.dtype} {labels.shape}."
        )
    elif labels.dtype.is_floating:
        raise ArgumentTypeError(f"class labels must be integers, got {labels.dtype}.")
    else:
        loss = _surprise(logits, labels.reshape(*labels.shape, 1)).reshape(labels.shape)
    return loss.astype(floating_dtype(logits))


def _is_a_class(label: Value, logits: Value) -> Any:
    return (label >= 0) & (label < logits.shape[-1])


@internal(Composite, "Surprise")
def _surprise(logits: Value, label: Value) -> Any:
    """-log_softmax at one class of each row. The row is swept only for its total."""
    total = reduce_sum(wide(exp(_shifted(logits, -1))), -1, True)
    chosen = take(logits, label, axes=(*range(logits.ndim - 1), None))
    loss = wide(_peak(logits, -1)) - wide(chosen) + log(total)
    return where(_is_a_class(label, logits), loss, float("nan"))


@_surprise.define_gradient
def _(logits: Value, label: Value, dy: Value) -> Any:
    grown, classes = wide(exp(_shifted(logits, -1))), positions(logits, -1)
    is_chosen = classes == label.astype(classes.dtype)
    share = grown * (1 / reduce_sum(grown, -1, True))
    return where(is_chosen, share - 1, share) * where(_is_a_class(label, logits), dy, 0), None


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
