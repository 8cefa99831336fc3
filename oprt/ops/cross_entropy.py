"""The cross-entropy of a softmax."""

from typing import Any

from oprt.dtypes import DType
from oprt.errors import ArgumentTypeError, ArgumentValueError
from oprt.graph.ir import Scalar, Value
from oprt.graph.op import Composite, marked
from oprt.graph.tracing import require
from oprt.ops.define import builtin, internal
from oprt.ops.indexing import take
from oprt.ops.norms import peak, shifted, wide_log_softmax
from oprt.ops.pointwise import exp, log, where
from oprt.ops.reductions import reduce_mean, reduce_sum
from oprt.ops.views import positions, size_at_launch
from oprt.ops.widening import floating_dtype, wide


@marked("is_loss")
@builtin(Composite, "SoftmaxCrossEntropy")
def softmax_cross_entropy(
    logits: Value, labels: Value, *, ignore_index: int | None = None, label_smoothing: float = 0.0
) -> Any:
    """The loss of each row of logits, whose last axis is the class.

    `labels` holds a class for each row, or probabilities of the logits' shape. A row whose class is
    `ignore_index` has a loss of 0, and any other class out of range gives NaN. `label_smoothing` is
    the share of the probability that is spread evenly over all classes.
    """
    is_a_share = (label_smoothing >= 0) & (label_smoothing <= 1)
    require(is_a_share, "label_smoothing must be from 0 to 1, got {}.", label_smoothing)
    if label_smoothing.shape:  # type: ignore[attr-defined]
        raise ArgumentValueError(f"label_smoothing must be one number, got {label_smoothing!r}.")
    smoothing = unless_zero(label_smoothing)
    if labels.dtype.is_floating and labels.shape == logits.shape:
        if ignore_index is not None:
            raise ArgumentTypeError("ignore_index needs classes as labels, got probabilities.")
        labels = smoothed(labels, smoothing)
        loss = reduce_sum(where(labels == 0, 0, -wide_log_softmax(logits, -1)) * labels, -1)
    elif labels.shape != logits.shape[:-1]:
        raise ArgumentValueError(
            f"logits {logits.shape} need integer labels {logits.shape[:-1]}, or floating ones of "
            f"their own shape, got {labels.dtype} {labels.shape}."
        )
    else:
        label = as_classes(labels).reshape(*labels.shape, 1)
        loss = class_losses(logits, label, ignore_index, smoothing).reshape(labels.shape)
    return loss.astype(floating_dtype(logits))


def unless_zero(number: Any) -> Any:
    """None for a number that is 0 at every call."""
    is_zero = isinstance(number, Scalar) and not number.varies and not number.evaluate(())
    return None if is_zero else number


def smoothed(probabilities: Value, smoothing: Any) -> Any:
    if smoothing is None:
        return probabilities
    return wide(probabilities) * (1 - smoothing) + smoothing / _classes(probabilities)


def as_classes(labels: Value) -> Any:
    if labels.dtype.is_floating:
        raise ArgumentTypeError(f"class labels must be integers, got {labels.dtype}.")
    return labels


def is_counted(labels: Value, ignore_index: int) -> Any:
    return labels.astype(DType.int64) != ignore_index  # A narrower type may not hold the index.


def class_losses(
    logits: Value, label: Value, ignore_index: int | None, smoothing: Any, *, gathers: bool = True
) -> Any:
    """In at least float32. They and `label` have a last axis of 1.

    Unless it `gathers`, the sweep over a row also picks the label's logit. That takes more
    instructions, but no later kernel reads the logits.
    """
    losses = _surprise(logits, label, smoothing=smoothing, gathers=gathers)
    return losses if ignore_index is None else where(is_counted(label, ignore_index), losses, 0)


def _classes(logits: Value) -> Any:
    return size_at_launch(logits.shape[-1])


def _is_a_class(label: Value, logits: Value) -> Any:
    return (label >= 0) & (label < logits.shape[-1])


def _is_chosen(label: Value, logits: Value) -> Any:
    classes = positions(logits, -1)
    return classes == label.astype(classes.dtype)


@internal(Composite, "Surprise")
def _surprise(logits: Value, label: Value, *, gathers: bool, smoothing: float | None = None) -> Any:
    """-log_softmax at one class of each row."""
    total = reduce_sum(wide(exp(shifted(logits, -1))), -1, True)
    if gathers:
        chosen = take(logits, label, axes=(*range(logits.ndim - 1), None))
    else:
        chosen = reduce_sum(where(_is_chosen(label, logits), wide(logits), 0), -1, True)
    gap = wide(peak(logits, -1)) - wide(chosen)
    if smoothing is not None:
        spread = wide(peak(logits, -1)) - reduce_mean(wide(logits), -1, True)
        gap = where(_is_a_class(label, logits), gap, 0)  # Or the smoothing's gradient is NaN.
        gap = gap * (1 - smoothing) + where(smoothing > 0, spread, 0) * smoothing
    return where(_is_a_class(label, logits), gap + log(total), float("nan"))


@_surprise.define_gradient
def _(logits: Value, label: Value, dy: Value, *, gathers: bool, smoothing: Any) -> Any:
    grown, dy = wide(exp(shifted(logits, -1))), where(_is_a_class(label, logits), dy, 0)
    slope = grown * (dy * (1 / reduce_sum(grown, -1, True)))
    if smoothing is not None:
        slope, dy = slope - dy * (smoothing / _classes(logits)), dy * (1 - smoothing)
    return where(_is_chosen(label, logits), slope - dy, slope), None
