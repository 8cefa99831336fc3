"""Batch, instance and group norm, of arrays (N, C, ...) in any memory order."""

from typing import Any

from oprt.errors import ArgumentValueError
from oprt.graph.ir import Value
from oprt.graph.op import Composite
from oprt.ops.define import builtin, internal
from oprt.ops.pointwise import rsqrt, stop_gradient
from oprt.ops.reductions import count_of_terms, reduce_sum
from oprt.ops.statistics import in_one_pass, mean_and_squared_deviations
from oprt.ops.views import size_at_launch
from oprt.ops.widening import floating_dtype, wide


@builtin(Composite, "BatchNormalization")
def batch_norm(
    x: Value,
    scale: Value | None = None,
    bias: Value | None = None,
    running_mean: Value | None = None,
    running_var: Value | None = None,
    *,
    training: bool = False,
    momentum: float = 0.1,
    epsilon: float = 1e-5,
) -> Any:
    """(x - mean) / sqrt(variance + epsilon) * scale + bias, for x (N, C, ...) and vectors (C,).

    The mean and variance are the running ones, or in `training` those of the batch. Training with
    running ones gives (y, new running_mean, new running_var). Those move by `momentum` towards the
    batch's mean and unbiased variance, and carry no gradient.
    """
    scale, bias, mean, variance = per_channel(
        x, scale=scale, bias=bias, running_mean=running_mean, running_var=running_var
    )
    if (mean is None) != (variance is None) or (mean is None and not training):
        raise ArgumentValueError(
            "needs both running_mean and running_var, or neither and training=True."
        )
    if not training:
        return _normalised(x, mean, rsqrt(wide(variance) + epsilon), scale, bias)
    if x.size == x.shape[1] > 0:
        raise ArgumentValueError(
            f"training needs more than one value for each channel, got x {x.shape}."
        )
    y, *moments = norm_with_moments(x, scale, bias, epsilon, all_but_channels(x))
    if running_mean is None or running_var is None:
        return y
    return y, *tracked(x, (running_mean, running_var), moments, momentum)


@builtin(Composite, "GroupNormalization")
def group_norm(
    x: Value,
    scale: Value | None = None,
    bias: Value | None = None,
    *,
    groups: int,
    epsilon: float = 1e-5,
) -> Any:
    """As `layer_norm`, over each of the `groups` of channels of x (N, C, ...), with vectors (C,).

    Instance norm has one group for each channel.
    """
    scale, bias = per_channel(x, scale=scale, bias=bias)
    batch, channels, *sizes = x.shape
    if groups < 1 or channels % groups:
        raise ArgumentValueError(
            f"cannot split {channels} channels into {groups} groups, for x {x.shape}."
        )
    if groups == channels:
        return norm_with_moments(x, scale, bias, epsilon, tuple(range(2, x.ndim)))[0]
    split = groups, channels // groups
    scale, bias = (v if v is None else v.reshape(1, *split, *v.shape[2:]) for v in (scale, bias))
    parts, axes = x.reshape(batch, *split, *sizes), tuple(range(3, x.ndim + 1))
    return norm_with_moments(parts, scale, bias, epsilon, axes, group=(2,))[0].reshape(x.shape)


def all_but_channels(x: Value) -> tuple[int, ...]:
    return 0, *range(2, x.ndim)


def per_channel(x: Value, **vectors: Value | None) -> tuple[Any, ...]:
    """The vectors, with x's rank."""
    if x.ndim < 2:
        raise ArgumentValueError(
            f"needs x (N, C, ...), got {x.shape}. For one sample, use x[None]."
        )
    for name, vector in vectors.items():
        if vector is not None and vector.shape != x.shape[1:2]:
            is_last = vector.shape == x.shape[-1:]
            raise ArgumentValueError(
                f"x {x.shape} has {x.shape[1]} channels, but {name} has shape {vector.shape}."
                + " The channels are axis 1: transpose x." * is_last
            )
    shape = 1, x.shape[1], *[1] * (x.ndim - 2)
    return tuple(each if each is None else each.reshape(shape) for each in vectors.values())


def tracked(x: Value, running: Any, moments: Any, momentum: float) -> list[Any]:
    """The running mean and variance, moved towards x's, or the average of its samples'."""
    if not x.size:
        return [stop_gradient(old) for old in running]
    mean, variance = moments
    count, moved = size_at_launch(x.size // mean.size), []
    for old, new in zip(running, (mean, variance * (count / (count - 1))), strict=True):
        new = new if len(new) == 1 else new.mean(0, True)
        mixed = wide(old.reshape(new.shape)) * (1 - momentum) + new * momentum
        moved.append(stop_gradient(mixed.astype(floating_dtype(old))).reshape(old.shape))
    return moved


def _count(x: Value, axes: Any) -> Any:
    return size_at_launch(count_of_terms(x, axes) or 1)


@internal(Composite, "Moments")
def _moments(x: Value, *, axes: Any, group: Any, epsilon: float) -> Any:
    """The mean, the variance, and the reciprocal of the standard deviation."""
    if not x.size:  # NaN would reach the vectors' gradients, which are zero.
        mean = variance = reduce_sum(wide(x), group + axes, True)
    else:
        find = in_one_pass if axes else mean_and_squared_deviations
        mean, squares = find(wide(x), group + axes)
        variance = squares / _count(x, group + axes)
    return mean, variance, rsqrt(variance + epsilon)


def _normalised(x: Value, mean: Value, rstd: Value, scale: Value | None, bias: Value | None) -> Any:
    """(x - mean) * rstd * scale + bias."""
    result = (wide(x) - mean) * (rstd if scale is None else rstd * scale)
    return (result if bias is None else result + bias).astype(floating_dtype(x))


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
    return _normalised(x, mean, rstd, scale, bias)


# Its formula is pointwise and its gradient is not, so both are batched as formulas.
_by_own_moments.batching_rule = lambda *_, **__: None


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
