"""Losses. Each is worked out in at least float32, and rounded once, after its reduction."""

import math
from functools import partial
from typing import Any

from oprt import ops
from oprt.graph.ir import Value
from oprt.ops.cross_entropy import is_counted, smoothed
from oprt.ops.indexing import take
from oprt.ops.losses import binary_cross_entropy, huber
from oprt.ops.views import channels_last, size_at_launch
from oprt.ops.widening import wide
from oprt.torch.aten import kinks
from oprt.torch.aten.table import converts

NONE, MEAN, SUM = range(3)  # torch's codes for `reduction`.


def _reduced(losses: Value, reduction: int) -> Any:
    if reduction == NONE:
        return losses
    return ops.reduce_mean(losses) if reduction == MEAN else ops.reduce_sum(losses)


def _weighted(x: Value, weight: Value | None) -> Any:
    return x if weight is None else x * weight


def _classes_last(x: Value) -> Any:
    return channels_last(wide(x)) if x.ndim > 2 else wide(x)


def _over_labels(
    losses: Value,
    labels: Value,
    weight: Value | None,
    reduction: int,
    ignore_index: int,
    unweighted: Value | None = None,
) -> Any:
    """Ignored losses are 0 already. A mean divides by the weights' sum: of none, it is NaN."""
    counts = is_counted(labels, ignore_index)
    weights = None if weight is None else ops.where(counts, wide(ops.gather(weight, labels)), 0)
    losses = _weighted(losses, weights)
    if unweighted is not None:
        losses = losses + ops.where(counts, unweighted, 0)
    if reduction != MEAN:
        return _reduced(losses, reduction)
    return losses.sum() / (counts if weights is None else weights).sum().astype(losses.dtype)


@converts("cross_entropy_loss")
def _cross_entropy(
    logits: Value,
    target: Value,
    weight: Value | None,
    reduction: int,
    ignore_index: int,
    smoothing: float,
) -> Any:
    has_probabilities, logits = target.shape == logits.shape, _classes_last(logits)
    if has_probabilities and target.dtype.is_floating:
        target = smoothed(_classes_last(target), smoothing or None)
        return _reduced(-_weighted(ops.log_softmax(logits) * target, weight).sum(-1), reduction)
    labels, spread = target.reshape(logits.shape[:-1]), None
    loss_of = partial(ops.softmax_cross_entropy, logits, labels, ignore_index=ignore_index)
    if weight is None or not smoothing:
        losses = loss_of(label_smoothing=smoothing)
    else:  # What is spread over the classes has their weights, and not the label's.
        losses, floor = loss_of() * (1 - smoothing), smoothing / size_at_launch(logits.shape[-1])
        spread = (ops.log_softmax(logits) * weight).sum(-1) * -floor
    return _over_labels(losses, labels, weight, reduction, ignore_index, spread)


@converts("nll_loss", "nll_loss2d", "nll_loss_nd")
def _nll_loss(
    x: Value, target: Value, weight: Value | None, reduction: int, ignore_index: int
) -> Any:
    x = _classes_last(x)
    labels = target.reshape(x.shape[:-1])
    chosen = take(x, labels, axes=(*range(labels.ndim), None))
    losses = ops.where(
        is_counted(labels, ignore_index), ops.where(labels < 0, math.nan, -chosen), 0
    )
    return _over_labels(losses, labels, weight, reduction, ignore_index)


@converts("mse_loss")
def _mse_loss(x: Value, target: Value, reduction: int) -> Any:
    return _reduced((wide(x) - wide(target)) ** 2, reduction)


@converts("l1_loss")
def _l1_loss(x: Value, target: Value, reduction: int) -> Any:
    return _reduced(kinks.absolute(wide(x) - wide(target)), reduction)


@converts("huber_loss")
def _huber_loss(x: Value, target: Value, reduction: int, delta: float) -> Any:
    return _reduced(huber(wide(x) - wide(target), delta=delta), reduction)


@converts("smooth_l1_loss")
def _smooth_l1_loss(x: Value, target: Value, reduction: int, beta: float) -> Any:
    if not beta:
        return _l1_loss(x, target, reduction)
    return _reduced(huber(wide(x) - wide(target), delta=beta) / beta, reduction)


@converts("binary_cross_entropy")
def _binary_cross_entropy(p: Value, target: Value, weight: Value | None, reduction: int) -> Any:
    return _reduced(_weighted(binary_cross_entropy(wide(p), wide(target)), weight), reduction)


@converts("binary_cross_entropy_with_logits")
def _binary_cross_entropy_with_logits(
    x: Value, target: Value, weight: Value | None, pos_weight: Value | None, reduction: int
) -> Any:
    x, target = wide(x), wide(target)
    if_positive = ops.softplus(-x)
    if pos_weight is not None:
        if_positive = if_positive * ((wide(pos_weight) - 1) * target + 1)
    return _reduced(_weighted((1 - target) * x + if_positive, weight), reduction)


@converts("kl_div")
def _kl_div(x: Value, target: Value, reduction: int, *, log_target: bool) -> Any:
    x, target = wide(x), wide(target)
    if log_target:
        return _reduced(ops.exp(target) * (target - x), reduction)
    return _reduced(ops.where(target == 0, 0, target * ops.log(target)) - target * x, reduction)
