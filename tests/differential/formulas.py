"""What the ops mean, from docs/operators.md, in forms whose slopes do not cancel in the tails."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import logsigmoid

from tests.differential.arithmetic import (
    axes_of,
    converted,
    doubted,
    exact,
    floating,
    formula,
    matmul,
    promoted,
    reduce_sum,
    selection,
    slope_of,
    with_gradient,
)
from tests.differential.noise import wide
from tests.ops.references import NUMPY

# Pointwise ops, on torch tensors.


def _with_slope(function, slope):
    return lambda x: with_gradient(function(x), lambda _, dy: dy * slope(x.detach()), x)


tanh = _with_slope(torch.tanh, lambda x: x.cosh() ** -2)
expm1 = _with_slope(torch.expm1, torch.exp)
sigmoid = _with_slope(torch.sigmoid, lambda x: x.sigmoid() * (-x).sigmoid())
softplus = _with_slope(lambda x: -logsigmoid(-x), torch.sigmoid)


def of_reference(reference):
    """An entry of tests/ops/references.py. Infinities give the limit."""

    def on_tensors(function):
        @np.errstate(all="ignore")
        def evaluate(x):
            x = x.detach().numpy()
            y = function(NUMPY, np.nan_to_num(x, posinf=1e100, neginf=-1e100))
            y = np.where(np.isinf(x) & (abs(y) > 1e40), y * np.inf, y)
            return torch.from_numpy(np.where(np.isnan(x), x, y))

        return evaluate

    function = _with_slope(on_tensors(reference.value), on_tensors(reference.slope))
    return lambda x, **attributes: function(x)


def _gated(x, gate):
    return x.masked_fill(gate == 0, 0) * gate


def sign(x):
    return torch.where(x.isnan(), x, x.sign())


def clip(x, min=-math.inf, max=math.inf):
    inside = (x > min) & (x < max)
    return torch.where(inside, x, x.detach().clamp(min, max))


def relu(x):
    return torch.where(x <= 0, 0, x)


def leaky_relu(x, alpha):
    return torch.where(x >= 0, x, alpha * x)


def elu(x, alpha):
    return torch.where(x >= 0, x, alpha * expm1(x.clamp(max=0)))


def celu(x, alpha):
    return torch.where(x >= 0, x, alpha * expm1(x.clamp(max=0) / alpha))


def hard_sigmoid(x, alpha, beta):
    return clip(alpha * x + beta, 0, 1)


def swish(x, beta):
    return _gated(x, sigmoid(beta * x))


def fast_gelu(x):
    return swish(x, 1.702)


def gelu(x, approximate):
    near = x.clamp(-50, 50)
    if approximate == "none":
        return _gated(x, torch.erfc(-near / math.sqrt(2)) / 2)
    return _gated(x, sigmoid(math.sqrt(8 / math.pi) * (near + 0.044715 * near**3)))


def psmish(x, alpha=1.0, beta=1.0, precision="default"):
    return alpha * _gated(x, tanh(softplus(beta * x)))


# The rest, on the reference's arrays.


def times_slope(slope):
    """A gradient op, which takes a point and then dy."""

    def reference(x, dy, **attributes):
        dx = formula(slope)(x, **attributes) * doubted(dy)
        return dx.holding(
            x.noise.open_if_overflowing(dx.data, x.data.double(), dy.data.double(), dx.dtype)
        )

    return reference


def _limiting_slope(function):
    def slope(x, **attributes):  # Infinities give the limit.
        slopes = slope_of(function)(x.clamp(-1e300, 1e300), **attributes)
        return torch.where(x.isnan(), x, slopes)

    return slope


def derived(function):
    return times_slope(_limiting_slope(function))


def _gelu_beside(like, approximate):
    """The tanh form may run in cuBLASLt, within the looser bound of docs/backends.md."""
    function = functools.partial(gelu, approximate=approximate)
    if approximate == "none" or like.dtype == "float64":
        return function

    def loosely(function):
        return lambda x: like.noise.displaced(function(x), 2e-5 * x.detach().abs().clamp(min=1))

    return _with_slope(loosely(function), loosely(_limiting_slope(function)))


def any_gelu(x, approximate="tanh"):
    return formula(_gelu_beside(x, approximate))(x)


def gelu_gradient(x, dy, approximate="tanh"):
    return derived(_gelu_beside(x, approximate))(x, dy)


def power(x, y):
    return (formula if promoted(x, y) == floating(x, y) else exact)(torch.pow)(x, y)


def where(condition, x, y):
    return exact(lambda on, x, y: torch.where(on != 0, x, y))(condition, x, y)


def reshape(x, shape):
    return selection(torch.reshape)(x, shape=shape)


def transpose(x, axes):
    return selection(torch.permute)(x, dims=axes)


def swapped(x):
    return selection(lambda x: x.mT)(x)


def expand(x, shape):
    return selection(lambda x: x.expand(np.broadcast_shapes(x.shape, shape)), repeats=True)(x)


def slice_(x, starts, ends, axes, steps):
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        taken = torch.tensor(range(x.shape[axis])[start:end:step], dtype=torch.long)
        x = selection(torch.index_select)(x, dim=axis, index=taken)
    return x


def split(x, sections, axis):
    edges = itertools.pairwise([0, *sections, x.shape[axis]])
    return tuple(slice_(x, [start], [end], [axis], [1]) for start, end in edges)


def gather(x, indices, axis):
    axis, size, at = axis % x.ndim, x.shape[axis], indices.data.long().flatten()
    at = torch.where((at >= -size) & (at < size), at % size, size)

    def take(table):
        missing = torch.full_like(table.narrow(axis, 0, 1), math.nan if x.is_floating else 0)
        return torch.cat([table, missing], axis).index_select(axis, at)

    return reshape(
        selection(take, repeats=True)(x), x.shape[:axis] + indices.shape + x.shape[axis + 1 :]
    )


def _extremum(function, of_none):
    def reference(x, axis=None, keepdims=False):
        axes = axes_of(x, axis)
        if all(x.shape[at] for at in axes):
            return selection(lambda x: function(x, axes, keepdims) if axes else x)(x)
        return reduce_sum(x, axis, keepdims) + of_none

    return reference


reduce_max, reduce_min = _extremum(torch.amax, -math.inf), _extremum(torch.amin, math.inf)


def argmax(x, axis, keepdims):
    data = x.data.long() if x.dtype == "bool" else x.data.detach()
    return x.holding(data.argmax(axis, keepdims), "int64")


def _widened(x):
    return converted(x, wide(floating(x)))


def reduce_mean(x, axis=None, keepdims=False):
    count = math.prod(x.shape[at] for at in axes_of(x, axis))
    return converted(reduce_sum(_widened(x), axis, keepdims) / count, floating(x))


def _shifted_and_grown(x, axis):
    x = converted(x, floating(x))
    shifted = x - reduce_max(x, axis, True).detached()
    return _widened(shifted), _widened(formula(torch.exp)(shifted))


def softmax(x, axis):
    _, grown = _shifted_and_grown(x, axis)
    return converted(grown * formula(torch.reciprocal)(reduce_sum(grown, axis, True)), floating(x))


def _wide_log_softmax(x, axis):
    shifted, grown = _shifted_and_grown(x, axis)
    return shifted - formula(torch.log)(reduce_sum(grown, axis, True))


def log_softmax(x, axis):
    return converted(_wide_log_softmax(x, axis), floating(x))


def softmax_cross_entropy(logits, labels, ignore_index=None, label_smoothing=0):
    surprise = _wide_log_softmax(logits, -1) * -1
    if labels.is_floating:
        is_used = labels.holding(labels.data != 0, "bool")
        return converted(reduce_sum(where(is_used, surprise, 0) * labels, -1), floating(logits))
    is_class = labels.data[..., None] == torch.arange(logits.shape[-1])
    loss = reduce_sum(where(labels.holding(is_class, "bool"), surprise, 0), -1)
    if label_smoothing:
        loss = loss * (1 - label_smoothing) + reduce_mean(surprise, -1) * label_smoothing
    loss = where(labels.holding(is_class.any(-1), "bool"), loss, math.nan)
    if ignore_index is not None:
        loss = where(labels.holding(labels.data == ignore_index, "bool"), 0, loss)
    return converted(loss, floating(logits))


def _norm(x, deviation, scale, bias, axes, epsilon):
    y = deviation * formula(torch.rsqrt)(reduce_mean(deviation * deviation, axes, True) + epsilon)
    y = y if scale is None else y * scale
    return converted(y if bias is None else y + bias, floating(x))


def layer_norm(x, scale, bias, axis, epsilon):
    axes, values = tuple(range(x.ndim))[axis:], _widened(x)
    return _norm(x, values - reduce_mean(values, axes, True), scale, bias, axes, epsilon)


def rms_norm(x, scale, axis, epsilon):
    return _norm(x, _widened(x), scale, None, tuple(range(x.ndim))[axis:], epsilon)


def rope(x, offset, base, interleaved):
    *_, length, width = x.shape
    at, half = torch.arange(width), max(width // 2, 1)
    pair, is_second = (at // 2, at % 2) if interleaved else (at % half, at // half)
    partner = at ^ 1 if interleaved else (at + half) % width
    angle = (torch.arange(length)[:, None] + offset) * base ** (-pair.double() / half)
    values = _widened(x)
    angles = values.holding(angle, values.dtype) * 1.0  # Rounded, as a product is.
    sines = formula(torch.sin)(angles) * values.holding(2.0 * is_second - 1, values.dtype)
    others = values.holding(values.data[..., partner], values.dtype)
    return converted(values * formula(torch.cos)(angles) + others * sines, floating(x))


def _affine(x, y, bias):
    if bias is None:
        return matmul(x, y)
    dtype = promoted(x, y, bias)
    if dtype != wide(promoted(x, y)):  # Otherwise 16-bit factors stay, and keep their sums.
        x, y = converted(x, dtype), converted(y, dtype)
    return matmul(x, y, dtype) + bias


def linear(x, w, b=None):
    return _affine(x, swapped(w), b)


def linear_cross_entropy(x, w, labels):
    losses = softmax_cross_entropy(_widened(linear(x, w)), labels)
    return reduce_sum(reshape(losses, (-1,)), 0) * (1 / labels.data.numel())


def _as_matrix(x, axis):
    return reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def fc(x, w, b, axis):
    return reshape(linear(_as_matrix(x, axis), w, b), (*x.shape[:axis], w.shape[0]))


def _affine_gradients(x, y, dout):
    rows, dout = _as_matrix(x, -1), _as_matrix(dout, -1)
    dx = reshape(matmul(dout, swapped(y)), x.shape)
    return dx, matmul(swapped(rows), dout), reduce_sum(dout, 0)


def fc_gradient(x, w, dy, axis):
    dx, dw, db = _affine_gradients(_as_matrix(x, axis), swapped(w), dy)
    return swapped(dw), db, reshape(dx, x.shape)


EPILOGUES = {
    "none": (lambda x: x, lambda _, dy: dy),
    "relu": (exact(relu), derived(relu)),
    "gelu": (any_gelu, gelu_gradient),
    "PSmish": (formula(psmish), derived(psmish)),
}


def fused_gemm_epilogue(x, y, bias, trans_y, activation):
    return EPILOGUES[activation][0](_affine(x, swapped(y) if trans_y else y, bias))


def fused_gemm_epilogue_gradient(x, y, reserve_space, dout, trans_y, activation):
    dout = EPILOGUES[activation][1](reserve_space, dout)
    dx, dy, dbias = _affine_gradients(x, swapped(y) if trans_y else y, dout)
    return dx, swapped(dy) if trans_y else dy, dbias


class _Score(NamedTuple):
    source: str
    reference: Callable

    def __repr__(self):
        return f"lambda s, b, h, i, j: {self.source}"


SCORES = [
    _Score("4 * ops.tanh(s / 4)", lambda s, *_: formula(torch.tanh)(s * 0.25) * 4),
    _Score("s + (h % 4) * (j - i) / 64", lambda s, h, i, j: s + s.holding(h % 4 * (j - i) / 64.0)),
]


def _positions_and_seen(queries, keys, causal, window=None, lengths=None, starts=None):
    i, j = torch.meshgrid(torch.arange(queries), torch.arange(keys), indexing="ij")
    is_seen = j < (used := keys if lengths is None else min(lengths, keys))
    if causal or window:
        i = i if lengths is None else i + used - queries
        is_seen = is_seen & (j <= i) & (i - j < (window or math.inf))
    for start in starts or ():
        is_seen = is_seen & ((i < start) == (j < start))
    return i.double(), j.double(), is_seen


def attention(q, k, v, mask, scale=None, score=None, **masks):
    dtype, group = q.dtype, q.shape[-3] // k.shape[-3]
    i, j, is_seen = _positions_and_seen(q.shape[-2], k.shape[-2], **masks)
    if mask is not None or not is_seen.all():  # A masked score may be skipped, or dropped later.
        q, k, v = map(doubted, (q, k, v))
    if group > 1:
        k, v = map(selection(lambda x: x.repeat_interleave(group, -3), repeats=True), (k, v))
    scale = 1 / math.sqrt(q.shape[-1]) if scale is None else scale
    scores = formula(lambda x: x * scale)(matmul(q, swapped(k), wide(dtype)))
    if score:
        scores = score.reference(scores, torch.arange(q.shape[-3])[:, None, None], i, j)
    if mask is not None:
        scores = scores + (mask if mask.is_floating else _as_bias(mask, scores))
    if not is_seen.all():
        scores = where(q.holding(is_seen, "bool"), scores, -math.inf)
    peak = reduce_max(scores, -1, True).data.detach()
    is_empty = q.holding(peak == -math.inf, "bool")
    grown = formula(torch.exp)(scores - scores.holding(peak.masked_fill(is_empty.data, 0)))
    weights = grown / where(is_empty, 1, reduce_sum(grown, -1, True)).detached()
    # Dividing by this 1 gives the gradient the errors of flash attention, which takes each row's
    # sum of dy * y from the rounded y.
    one = converted(where(is_empty, 1, reduce_sum(weights, -1, True)), dtype)
    return matmul(converted(weights, dtype), v) / one


def _as_bias(mask, scores):
    return scores.holding(torch.where(mask.data, 0, -math.inf).double())


def holds_along(h, axis):
    """An invariant's reference: true for each line along the axis."""
    return h.holding(torch.ones_like(h.data.detach().sum(axis), dtype=torch.bool), "bool")
