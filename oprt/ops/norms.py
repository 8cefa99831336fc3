"""Softmax and the norms of rows. Each fuses into one kernel, as a user's own formula does."""

from typing import Any

from oprt.errors import ArgumentValueError
from oprt.graph.ir import Value
from oprt.graph.op import Composite
from oprt.layout import broadcasts_to, checked_axes
from oprt.ops.define import builtin, internal
from oprt.ops.pointwise import exp, log, rsqrt, stop_gradient
from oprt.ops.reductions import reduce_max, reduce_mean, reduce_sum
from oprt.ops.widening import floating, floating_dtype, wide


def peak(x: Value, axis: int) -> Any:
    return stop_gradient(reduce_max(floating(x), axis, True))


def shifted(x: Value, axis: int) -> Any:
    """x less its maximum, so that exp cannot overflow. Softmax does not depend on the shift."""
    return floating(x) - peak(x, axis)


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
