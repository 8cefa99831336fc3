"""Scaled dot-product attention. cuDNN takes its core whole, and any other backend its formula."""

import math
from typing import Any

from oprt.dtypes import DType
from oprt.errors import ArgumentTypeError, ArgumentValueError
from oprt.graph.ir import Value
from oprt.graph.op import Composite, marked
from oprt.graph.primitives import filled
from oprt.layout import broadcast_shapes, broadcasts_to, padded
from oprt.ops.define import builtin, internal
from oprt.ops.matmul import matmul, swapped
from oprt.ops.pointwise import exp, floating_dtype, log, maximum, minimum, stop_gradient, where
from oprt.ops.random import dropout, seeded_key
from oprt.ops.reductions import reduce_max, reduce_sum
from oprt.ops.views import expand, iota, positions
from oprt.transforms.autodiff import pull_back

HEADS_INSIDE = (0, 2, 1, 3)  # Between [batch, heads, length, width] and its like, either way.
# From these sizes on, a mask blurs a score that float32 adds to it, and then absorbs it.
COARSE, ABSORBING = 2.0**14, 2.0**27


@marked("is_matmul")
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
    """SDPA: softmax(q @ k.T * scale + mask) @ v, on arrays of [..., heads, length, width].

    `scale` defaults to 1 / sqrt(width). A bool mask is True where a query may attend, and `causal`
    lets query i attend to keys 0 to i. A query with no key gives zeros. Where k and v have fewer
    heads than q, each serves a group of neighbouring ones.
    """
    return _attend(q, k, v, mask, scale, causal)


@marked("is_matmul")
@internal(Composite, "AttentionWithDropout")
def attention_with_dropout(
    q: Value,
    k: Value,
    v: Value,
    key: Value,
    mask: Value | None = None,
    *,
    rate: float,
    scale: float | None = None,
    causal: bool = False,
) -> Any:
    """`attention`, with dropout on its weights. Which a key drops depends on the backend."""
    low, high = key.astype(DType.int64)
    seed, offset = high << 32 | low & 0xFFFFFFFF, iota(1).astype(DType.int64)
    state = (x.reshape(1, 1, 1, 1) for x in (seed, offset))
    return _attend(q, k, v, mask, scale, causal, *state, rate=rate)


def _attend(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    scale: Any,
    causal: bool,
    *state: Value,
    rate: Any = None,
) -> Any:
    _require_fit(q, k, v)
    dtype, rank = floating_dtype(q, k, v), max(q.ndim, k.ndim)
    batch = broadcast_shapes(q.shape[:-3], k.shape[:-3])
    heads, length, width = padded(q.shape[-3:], 3)
    # cuDNN needs help with a mask that can be so large that it absorbs the scores.
    absorbing = mask is not None and dtype.is_half and _has_float32_range(mask, dtype)
    if mask is not None:
        scores = (*batch, heads, length, k.shape[-2])[-rank:]
        if not broadcasts_to(mask.shape, scores):
            raise ArgumentValueError(
                f"mask {mask.shape} does not broadcast to the scores {scores}."
            )
        mask = _as_bias(mask, dtype, absorbing)
        mask = _in_four_axes(mask, batch if math.prod(mask.shape[:-3]) != 1 else mask.shape[:-3])
        if absorbing and not _would_grow(mask, length, causal):
            mask = _recentred(mask, causal)
    q, k, v = (_in_four_axes(x.astype(dtype), batch) for x in (q, k, v))
    scale = 1 / math.sqrt(max(width, 1)) if scale is None else scale
    result, _ = _sdpa(
        q, k, v, mask, *state, scale=scale, causal=causal, absorbing=absorbing, rate=rate
    )
    return result.reshape((*batch, heads, length, v.shape[-1])[-rank:])


def _require_fit(q: Value, k: Value, v: Value) -> None:
    shapes = f"q {q.shape}, k {k.shape} and v {v.shape}"
    if min(q.ndim, k.ndim) < 2 or q.shape[-1] != k.shape[-1] or k.shape[:-1] != v.shape[:-1]:
        raise ArgumentValueError(
            f"needs q [..., L, E], k [..., S, E] and v [..., S, F], got {shapes}."
        )
    heads, groups = (padded(x.shape[-3:], 3)[0] for x in (q, k))
    if heads != groups and (not groups or heads % groups):
        raise ArgumentValueError(f"q's heads must be a multiple of k's, got {shapes}.")


def _has_float32_range(mask: Value, dtype: DType) -> bool:
    return mask.dtype.is_floating and {mask.dtype, dtype} != {DType.float16}


def _as_bias(mask: Value, dtype: DType, absorbing: bool) -> Any:
    if mask.dtype is DType.bool_:
        return _mask_to_bias(mask, dtype=dtype)
    if not mask.dtype.is_floating:  # Ones and zeros would be added, which nobody means.
        raise ArgumentTypeError(f"mask must be bool or floating, got {mask.dtype}. Use mask != 0.")
    bias = mask if mask.dtype is dtype else mask.astype(dtype.computed_in)
    return _mask_to_bias(bias, dtype=bias.dtype) if absorbing else bias


@marked("only_converts")
@internal(Composite, "MaskToBias")
def _mask_to_bias(mask: Value, *, dtype: Any) -> Any:
    if mask.dtype is DType.bool_:
        return where(mask, 0.0, -math.inf).astype(dtype)
    # cuDNN multiplies by log2(e), which would turn the dtype's lowest number into -inf.
    return where(abs(mask) == math.inf, mask, minimum(maximum(mask, -(2.0**126)), 2.0**126))


_mask_to_bias.define_gradient(lambda mask, dy, *, dtype: dy)


def _in_four_axes(x: Value, batch: tuple[int, ...]) -> Any:
    inner = padded(x.shape[-3:], 3)
    return expand(x, (*batch, *inner)).reshape(math.prod(batch), *inner)


def _visible(scores: Value, causal: bool) -> Any:
    if not causal:
        return scores
    return where(positions(scores, -1) <= positions(scores, -2), scores, -math.inf)


def _would_grow(bias: Value, queries: int, causal: bool) -> bool:
    """To a row for each query, if it were recentred. Only the gradient is worth that."""
    return causal and bias.shape[2] < queries


def _recentred(bias: Value, causal: bool) -> Any:
    """Softmax ignores a row's offset, and a large one would blur the scores and `logsumexp`."""
    peak = stop_gradient(reduce_max(_visible(bias, causal), -1, True))
    return bias - where((abs(peak) >= COARSE) & (abs(peak) < ABSORBING), peak, 0)


def _formula(
    q: Value, k: Value, v: Value, bias: Value | None, gains: Any, scale: Any, causal: bool
) -> Any:
    """`gains` are dropout's factors for the weights, or None."""
    (batch, heads, length, width), (_, groups, keys, _) = q.shape, k.shape
    grouped = (batch, groups, heads // max(groups, 1) * length)
    wide = q.dtype.computed_in
    scores = matmul(q.reshape(*grouped, width), swapped(k), dtype=wide)
    scores = (scores.reshape(batch, heads, length, keys) * scale).astype(wide)
    scores = _visible(scores if bias is None else scores + bias, causal)
    # Unlike Softmax, a row that is all -inf must give zeros.
    peak = stop_gradient(reduce_max(scores, -1, True))
    is_empty = peak == -math.inf
    grown = exp(scores - where(is_empty, 0, peak))
    total = where(is_empty, 1, reduce_sum(grown, -1, True))
    weights = grown * (1 / total)
    weights = (weights if gains is None else weights * gains).astype(q.dtype)
    result = (weights.reshape(*grouped, keys) @ v).reshape(batch, heads, length, v.shape[-1])
    return result, peak + log(total)


@marked("is_matmul")
@internal(Composite, "SDPA")
def _sdpa(
    q: Value,
    k: Value,
    v: Value,
    bias: Value | None = None,
    seed: Value | None = None,
    offset: Value | None = None,
    *,
    scale: float,
    causal: bool,
    absorbing: bool,
    rate: float | None = None,
) -> Any:
    """The result, and each row's logsumexp. Only cuDNN reads the generator's `offset`."""
    gains = None if seed is None else _drawn(q, k, seed, rate)
    return _formula(q, k, v, bias, gains, scale, causal)


def _drawn(q: Value, k: Value, seed: Value, rate: Any) -> Any:
    ones = filled((*q.shape[:3], k.shape[2]), q.dtype.computed_in, 1)
    return dropout(ones, seeded_key(seed.reshape(())), rate=rate)


@marked("is_matmul")
@internal(Composite, "SDPAKept")
def _sdpa_kept(
    q: Value,
    k: Value,
    v: Value,
    seed: Value,
    offset: Value,
    bias: Value | None = None,
    *,
    scale: float,
    causal: bool,
    rate: float,
) -> Any:
    """SDPA's outputs again, and an array that is 0 where it dropped a weight that was visible.

    cuDNN drops other weights than the formula does. It takes this op just when it takes SDPA, so a
    gradient's formula that reads this array is right after either forward pass.
    """
    gains = _drawn(q, k, seed, rate)
    return *_formula(q, k, v, bias, gains, scale, causal), gains


_sdpa_kept.define_gradient(lambda *_, **__: [None] * 6)  # With a rule, autodiff leaves it whole.


def _forward_gains(*inputs: Any, rate: Any, **how: Any) -> Any:
    if rate is None:
        return None
    *_, kept = _sdpa_kept(*inputs, rate=rate, **how)
    return (kept != 0).astype(kept.dtype) * (1 / where(rate < 1, 1 - rate, 1))


@marked("is_matmul")
@internal(Composite, "SDPABackward")
def _sdpa_backward(
    q: Value,
    k: Value,
    v: Value,
    result: Value,
    logsumexp: Value,
    dy: Value,
    bias: Value | None = None,
    scaled_dy: Value | None = None,
    seed: Value | None = None,
    offset: Value | None = None,
    *,
    scale: float,
    causal: bool,
    rate: float | None = None,
) -> Any:
    """Only cuDNN reads the forward op's outputs and `scaled_dy`, so no gradient reaches them."""
    (batch, heads, *_), groups = q.shape, k.shape[1]
    if heads > groups > 0 and seed is None:  # As equal heads, which cuDNN can take one at a time.
        copies = (batch, groups, heads // groups)
        each = [expand(x[:, :, None], (*copies, *x.shape[2:])) for x in (k, v)]
        each = [x.reshape(batch, heads, *x.shape[3:]) for x in each]
        dq, *shared = _sdpa_backward(
            q, *each, result, logsumexp, dy, bias, scaled_dy, scale=scale, causal=causal
        )
        inside = [x.transpose(HEADS_INSIDE) for x in shared]  # So that the sums lie as they do.
        sums = [x.reshape(*x.shape[:2], *copies[1:], x.shape[3]).sum(3) for x in inside]
        return dq, *(x.transpose(HEADS_INSIDE) for x in sums)
    gains = _forward_gains(q, k, v, seed, offset, bias, rate=rate, scale=scale, causal=causal)
    return pull_back(lambda *qkv: _formula(*qkv, bias, gains, scale, causal)[0], (q, k, v), dy)


# The heads lie inside the length, so that the layers around need no copy.
_sdpa.layout_rule = lambda *_: [HEADS_INSIDE, None]
_sdpa_kept.layout_rule = lambda *_: [HEADS_INSIDE, None, None]
_sdpa_backward.layout_rule = lambda *_: [HEADS_INSIDE] * 3


def _surplus(bias: Value, queries: int, causal: bool) -> Any:
    """What each row of weights adds up to, as cuDNN recovers them from `logsumexp`.

    That is 1, unless the row's peak absorbs the logarithm of its total, as a mask of -1e9 does.
    Each key at the peak then gets a weight of 1.
    """
    bias = _visible(expand(bias, (queries, 1)) if causal else bias, causal)
    peak = reduce_max(bias, -1, True)
    absorbs = (abs(peak) >= ABSORBING) & (abs(peak) < math.inf)
    at_peak = reduce_sum((bias == peak).astype(DType.float32), -1, True)
    return where(absorbs, at_peak, 1)


@_sdpa.define_gradient
def _(
    q: Value,
    k: Value,
    v: Value,
    bias: Value | None,
    seed: Value | None,
    offset: Value | None,
    dy: Value,
    _: Value,
    *,
    absorbing: bool,
    rate: Any,
    **how: Any,
) -> Any:
    if bias is not None and absorbing and _would_grow(bias, q.shape[2], how["causal"]):
        bias = _recentred(expand(bias, (q.shape[2], 1)), True)
    outputs = _sdpa(q, k, v, bias, seed, offset, absorbing=absorbing, rate=rate, **how)
    rows = scaled_dy = None
    if bias is not None:
        rows = expand(bias, (q.shape[2], 1))  # As cuDNN needs them.
        if absorbing:
            scaled_dy = (dy / _surplus(bias, q.shape[2], how["causal"])).astype(dy.dtype)
        gains = _forward_gains(q, k, v, seed, offset, bias, rate=rate, **how)
        (bias,) = pull_back(lambda own: _formula(q, k, v, own, gains, **how)[0], (bias,), dy)
    rest = *outputs, dy, rows, scaled_dy, seed, offset
    return *_sdpa_backward(q, k, v, *rest, rate=rate, **how), bias, None, None
