"""Scaled dot-product attention. cuDNN takes its core whole, and any other backend its formula."""

import math
from typing import Any

from oprt.dtypes import DType
from oprt.errors import ArgumentTypeError, ArgumentValueError
from oprt.graph.ir import Value
from oprt.graph.op import Composite, autocasts
from oprt.layout import broadcast_shapes, broadcasts_to, padded
from oprt.ops.define import builtin, internal
from oprt.ops.pointwise import exp, floating_dtype, log, stop_gradient, where
from oprt.ops.products import matmul, swapped
from oprt.ops.reductions import reduce_max, reduce_sum
from oprt.ops.shapes import expand, positions
from oprt.transforms.autodiff import pull_back

HEADS_INSIDE = (0, 2, 1, 3)  # Between [batch, heads, length, width] and its like, either way.


@autocasts
@builtin(Composite, "Attention")
def attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    *,
    scale: float | None = None,
    causal: bool = False,
) -> Any:
    """softmax(q @ k.T * scale + mask) @ v, on arrays of [..., heads, length, width].

    `scale` defaults to 1 / sqrt(width). A bool mask is True where a query may attend, and `causal`
    lets query i attend to keys 0 to i. A query with no key gives zeros. Where k and v have fewer
    heads than q, each serves a group of neighbouring ones.
    """
    _require_fit(q, k, v)
    dtype, rank = floating_dtype(q, k, v), max(q.ndim, k.ndim)
    batch = broadcast_shapes(q.shape[:-3], k.shape[:-3])
    heads, length, width = padded(q.shape[-3:], 3)
    if mask is not None:
        scores = (*batch, heads, length, k.shape[-2])[-rank:]
        if not broadcasts_to(mask.shape, scores):
            raise ArgumentValueError(
                f"mask {mask.shape} does not broadcast to the scores {scores}."
            )
        mask = _as_bias(mask, dtype)
        mask = _in_four_axes(mask, batch if math.prod(mask.shape[:-3]) != 1 else mask.shape[:-3])
    q, k, v = (_in_four_axes(x.astype(dtype), batch) for x in (q, k, v))
    scale = 1 / math.sqrt(max(width, 1)) if scale is None else scale
    result, _ = _attend(q, k, v, mask, scale=scale, causal=causal)
    return result.transpose(HEADS_INSIDE).reshape((*batch, heads, length, v.shape[-1])[-rank:])


def _require_fit(q: Value, k: Value, v: Value) -> None:
    shapes = f"q {q.shape}, k {k.shape} and v {v.shape}"
    if min(q.ndim, k.ndim) < 2 or q.shape[-1] != k.shape[-1] or k.shape[:-1] != v.shape[:-1]:
        raise ArgumentValueError(
            f"needs q [..., L, E], k [..., S, E] and v [..., S, F], got {shapes}."
        )
    heads, groups = (padded(x.shape[-3:], 3)[0] for x in (q, k))
    if heads != groups and (not groups or heads % groups):
        raise ArgumentValueError(f"q's heads must be a multiple of k's, got {shapes}.")


def _as_bias(mask: Value, dtype: DType) -> Any:
    if mask.dtype is DType.bool_:
        return _mask_to_bias(mask, dtype=dtype)
    if not mask.dtype.is_floating:  # Ones and zeros would be added, which nobody means.
        raise ArgumentTypeError(f"mask must be bool or floating, got {mask.dtype}. Use mask != 0.")
    return mask if mask.dtype is dtype else mask.astype(dtype.computed_in)


@internal(Composite, "MaskToBias")
def _mask_to_bias(mask: Value, *, dtype: Any) -> Any:
    return where(mask, 0.0, -math.inf).astype(dtype)


def _in_four_axes(x: Value, batch: tuple[int, ...]) -> Any:
    inner = padded(x.shape[-3:], 3)
    return expand(x, (*batch, *inner)).reshape(math.prod(batch), *inner)


def _formula(q: Value, k: Value, v: Value, bias: Value | None, scale: Any, causal: bool) -> Any:
    (batch, heads, length, width), (_, groups, keys, _) = q.shape, k.shape
    grouped = (batch, groups, heads // max(groups, 1) * length)
    wide = q.dtype.computed_in
    scores = matmul(q.reshape(*grouped, width), swapped(k), dtype=wide)
    scores = (scores.reshape(batch, heads, length, keys) * scale).astype(wide)
    if bias is not None:
        scores = scores + bias
    if causal:
        scores = where(positions(scores, -1) <= positions(scores, -2), scores, -math.inf)
    # Unlike Softmax, a row that is all -inf must give zeros.
    peak = stop_gradient(reduce_max(scores, -1, True))
    is_empty = peak == -math.inf
    grown = exp(scores - where(is_empty, 0, peak))
    total = where(is_empty, 1, reduce_sum(grown, -1, True))
    weights = (grown * (1 / total)).astype(q.dtype)
    result = (weights.reshape(*grouped, keys) @ v).reshape(batch, heads, length, v.shape[-1])
    return result.transpose(HEADS_INSIDE), peak + log(total)


@internal(Composite, "Attend")
def _attend(
    q: Value, k: Value, v: Value, bias: Value | None = None, *, scale: float, causal: bool
) -> Any:
    """The result, and the logarithm of each row's total.

    This result and the gradients have their heads inside their length, as the layers around want.
    """
    return _formula(q, k, v, bias, scale, causal)


@internal(Composite, "AttendGradient")
def _attend_gradient(
    q: Value,
    k: Value,
    v: Value,
    result: Value,
    log_totals: Value,
    dy: Value,
    bias: Value | None = None,
    *,
    scale: float,
    causal: bool,
) -> Any:
    """Only cuDNN reads the forward op's outputs, so no gradient ever reaches them from here."""
    gradients = pull_back(lambda q, k, v: _formula(q, k, v, bias, scale, causal)[0], (q, k, v), dy)
    return [each.transpose(HEADS_INSIDE) for each in gradients]


@_attend.define_gradient
def _(
    q: Value, k: Value, v: Value, bias: Value | None, dy: Value, _: Value, **attributes: Any
) -> Any:
    outputs = _attend(q, k, v, bias, **attributes)
    rows = None if bias is None else expand(bias, (q.shape[2], 1))  # As cuDNN needs them.
    gradients = _attend_gradient(q, k, v, *outputs, dy, rows, **attributes)
    if bias is not None:
        (bias,) = pull_back(lambda own: _formula(q, k, v, own, **attributes)[0], (bias,), dy)
    return *(each.transpose(HEADS_INSIDE) for each in gradients), bias
