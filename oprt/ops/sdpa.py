"""Attention's core and its gradient, on four axes. cuDNN takes each whole, or its formula runs."""

import math
from typing import Any

from oprt.dtypes import DType
from oprt.graph.ir import Value
from oprt.graph.op import Composite, marked
from oprt.graph.primitives import filled
from oprt.ops.define import internal
from oprt.ops.indexing import concat
from oprt.ops.matmul import matmul, swapped
from oprt.ops.pointwise import exp, log, stop_gradient, where
from oprt.ops.random import dropout, seeded_key
from oprt.ops.reductions import reduce_max, reduce_sum
from oprt.ops.score import Score
from oprt.ops.views import expand, positions
from oprt.transforms.autodiff import pull_back

HEADS_INSIDE = (0, 2, 1, 3)  # Between [batch, heads, length, width] and its like, either way.
# From these sizes on, a mask blurs a score that float32 adds to it, and then absorbs it.
COARSE, ABSORBING = 2.0**14, 2.0**27


def _visible(scores: Value, causal: bool) -> Any:
    if not causal:
        return scores
    return where(positions(scores, -1) <= positions(scores, -2), scores, -math.inf)


def would_grow(bias: Value, queries: int, causal: bool) -> bool:
    """To a row for each query, if it were recentred. Only the gradient is worth that."""
    return causal and bias.shape[2] < queries


def recentred(bias: Value, causal: bool) -> Any:
    """Softmax ignores a row's offset, and a large one would blur the scores and `logsumexp`."""
    peak = stop_gradient(reduce_max(_visible(bias, causal), -1, True))
    return bias - where((abs(peak) >= COARSE) & (abs(peak) < ABSORBING), peak, 0)


def _formula(
    q: Value,
    k: Value,
    v: Value,
    bias: Value | None,
    gains: Any,
    lengths: Any,
    starts: Any,
    *captured: Any,
    scale: Any,
    causal: bool,
    window: int | None,
    score: Any,
) -> Any:
    """`gains` are dropout's factors for the weights, or None."""
    (batch, heads, length, width), (_, groups, keys, _) = q.shape, k.shape
    grouped = (batch, groups, heads // max(groups, 1) * length)
    wide = q.dtype.computed_in
    if lengths is not None:  # Zero times the NaN in an unused slot would be NaN.
        k, v = (where(positions(x, 2) < lengths, x, 0) for x in (k, v))
    scores = matmul(q.reshape(*grouped, width), swapped(k), dtype=wide)
    scores = (scores.reshape(batch, heads, length, keys) * scale).astype(wide)
    b, h, i, j = (positions(scores, axis) for axis in range(4))
    seen = []
    if lengths is not None:
        seen.append(j < lengths)
        i = i + (lengths - length) if causal or window else i
    if causal or window:
        seen.append(j <= i)
    if window:
        seen.append(j > i - window)
    if starts is not None:
        first = reduce_max(where(starts[:, None, None] <= i, starts[:, None, None], 0), -1, True)
        seen.append(first == swapped(first))
        i, j = i - first, j - swapped(first)
    if score is not None:
        scores = expand(score(scores, b, h, i, j, *captured), scores.shape)
    scores = scores if bias is None else scores + bias
    for condition in seen:
        scores = where(condition, scores, -math.inf)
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
def sdpa(
    q: Value,
    k: Value,
    v: Value,
    bias: Value | None = None,
    seed: Value | None = None,
    offset: Value | None = None,
    lengths: Value | None = None,
    starts: Value | None = None,
    *captured: Value | None,
    scale: float,
    causal: bool,
    absorbing: bool,
    rate: float | None = None,
    window: int | None = None,
    score: Score | None = None,
) -> Any:
    """The result, and each row's logsumexp. Only cuDNN reads the generator's `offset`."""
    gains = None if seed is None else _drawn(q, k, seed, rate)
    how: dict[str, Any] = {"scale": scale, "causal": causal, "window": window, "score": score}
    return _formula(q, k, v, bias, gains, lengths, starts, *captured, **how)


def _drawn(q: Value, k: Value, seed: Value, rate: Any) -> Any:
    ones = filled((*q.shape[:3], k.shape[2]), q.dtype.computed_in, 1)
    return dropout(ones, seeded_key(seed.reshape(())), rate=rate)


def _forward_gains(q: Value, k: Value, v: Value, *others: Any, rate: Any, **how: Any) -> Any:
    """Dropout's factors as SDPA applies them on its route, where a weight is not zero anyway.

    With columns of the identity as v, its result is its weights. cuDNN could also dump its mask,
    but that can take another engine, which draws another one.
    """
    if rate is None or not v.size:
        return None
    keys, width = v.shape[2:]
    diagonals = positions(v, 2) - positions(v, 3)
    zeros = where(False, v, 0)  # Under vmap, it is then mapped just when the forward op is.
    parts = [
        sdpa(q, k, where(diagonals == at, 1, zeros), *others, absorbing=False, rate=rate, **how)[0]
        for at in range(0, keys, width)
    ]
    is_kept = concat(*parts, axis=3)[..., :keys] != 0
    return is_kept.astype(q.dtype.computed_in) * (1 / where(rate < 1, 1 - rate, 1))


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
    lengths: Value | None = None,
    starts: Value | None = None,
    *captured: Value | None,
    scale: float,
    causal: bool,
    rate: float | None = None,
    window: int | None = None,
    score: Score | None = None,
) -> Any:
    """Only cuDNN reads the forward op's outputs and `scaled_dy`, so no gradient reaches them."""
    (batch, heads, *_), groups = q.shape, k.shape[1]
    how: dict[str, Any] = {"scale": scale, "causal": causal, "window": window, "score": score}
    rest = lengths, starts, *captured
    if heads > groups > 0 and seed is None:  # As equal heads, which cuDNN can take one at a time.
        copies = (batch, groups, heads // groups)
        each = [expand(x[:, :, None], (*copies, *x.shape[2:])) for x in (k, v)]
        each = [x.reshape(batch, heads, *x.shape[3:]) for x in each]
        dq, *shared = _sdpa_backward(
            q, *each, result, logsumexp, dy, bias, scaled_dy, None, None, *rest, **how
        )
        inside = [x.transpose(HEADS_INSIDE) for x in shared]  # So that the sums lie as they do.
        sums = [x.reshape(*x.shape[:2], *copies[1:], x.shape[3]).sum(3) for x in inside]
        return dq, *(x.transpose(HEADS_INSIDE) for x in sums)
    gains = _forward_gains(q, k, v, bias, seed, offset, *rest, rate=rate, **how)
    return pull_back(lambda q, k, v: _formula(q, k, v, bias, gains, *rest, **how)[0], (q, k, v), dy)


# The heads lie inside the length, so that the layers around need no copy.
sdpa.layout_rule = lambda *_: [HEADS_INSIDE, None]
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


@sdpa.define_gradient
def _(
    q: Value,
    k: Value,
    v: Value,
    bias: Value | None,
    seed: Value | None,
    offset: Value | None,
    *others: Any,
    absorbing: bool,
    rate: Any,
    **how: Any,
) -> Any:
    *more, dy, _ = others
    if bias is not None and absorbing and would_grow(bias, q.shape[2], how["causal"]):
        bias = recentred(expand(bias, (q.shape[2], 1)), True)
    outputs = sdpa(q, k, v, bias, seed, offset, *more, absorbing=absorbing, rate=rate, **how)
    rows = scaled_dy = None
    if bias is not None:
        rows = expand(bias, (q.shape[2], 1))  # As cuDNN needs them.
        if absorbing:
            scaled_dy = (dy / _surplus(bias, q.shape[2], how["causal"])).astype(dy.dtype)
        gains = _forward_gains(q, k, v, bias, seed, offset, *more, rate=rate, **how)
        (bias,) = pull_back(lambda own: _formula(q, k, v, own, gains, *more, **how)[0], (bias,), dy)
    rest = *outputs, dy, rows, scaled_dy, seed, offset, *more
    return *_sdpa_backward(q, k, v, *rest, rate=rate, **how), bias, None, None, *[None] * len(more)
