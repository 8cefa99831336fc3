"""softmax(score(scale * q @ k.T) + mask) @ v, however it is spelled, as `attention`.

A query that has no key keeps its result. Under -inf that is NaN, or zeros behind the guard that
torch's ONNX export writes, and under a finite fill it is the mean of v.
"""

import math
from typing import Any

import numpy as np

from oprt.dtypes import DType
from oprt.graph.ir import Node, Value
from oprt.graph.primitives import Broadcast, View, expanded
from oprt.graph.tracer import unwrap
from oprt.graph.tracing import repeat
from oprt.layout import Shape, padded
from oprt.ops.matmul import matmul
from oprt.ops.patterns.masks import Mask, is_finite, simplified
from oprt.ops.patterns.scores import Scores, factor_in, scores_in
from oprt.ops.patterns.sdpa import attend, grouped
from oprt.ops.patterns.softmax import Path
from oprt.ops.pointwise import not_equal, where
from oprt.ops.reductions import reduce_mean
from oprt.ops.views import expand
from oprt.transforms.recognition import Facts


def as_attention(node: Node, facts: Facts) -> Any:
    (result,) = node.outputs

    def rewritten(x: Value) -> Any:
        """Through the views that an einsum puts after its matmul."""
        own = facts.producer(x)
        if own and isinstance(own.op, View) and (inner := rewritten(own.inputs[0])) is not None:
            return repeat(own, (unwrap(inner),))[0]
        return _attention(own, result, facts) if own and own.op is matmul else None

    has_softmax = not facts.builtins.isdisjoint(("Softmax", "Exp"))
    return rewritten(result) if has_softmax and result.dtype.is_half else None


def _attention(node: Node, result: Value, facts: Facts) -> Any:
    """`node` multiplies the weights by v, and `result` is the graph's value that stems from it."""
    (weights, v), (product,), path = node.inputs, node.outputs, Path(facts)
    if weights.shape[:-1] != product.shape[:-1]:
        return None
    weights, dropout = path.before_dropout(weights)
    weights, is_guarded = path.before_guard(weights)
    if (logits := path.before_softmax(weights)) is None or not (scores := scores_in(path, logits)):
        return None
    left, right = scores.product.inputs
    (q, q_scale), (k, k_scale) = factor_in(path, left, False), factor_in(path, right, True)
    keys, whole = k.shape[-2], scores.mask()
    mask = simplified(facts, Mask(whole, False), keys)
    has_gradient = any(map(facts.needs_gradient, node.inputs))
    if not (_suits_kernels(q, k, v, mask, has_gradient) and facts.serve_only(path.values, result)):
        return None

    inner = scores.product.outputs[0].shape[:-2]
    usual = q.shape[:-2] if math.prod(q.shape[:-2]) == math.prod(inner) else inner
    batch = next(iter(scores.batches), usual)
    if whole is not None:  # It may have been added where the scores had more axes.
        batch = padded(batch, max(len(batch), whole.ndim - 2))
    q, k = _over(q, left.shape[:-2], inner, batch), _over(k, right.shape[:-2], inner, batch)
    k, v = grouped(facts, k, _over(v, v.shape[:-2], product.shape[:-2], batch))
    scale = (scores.scale * q_scale * k_scale).astype(DType.float32)

    score = scores.score(padded(batch[-1:], 1)[0])

    def under(q: Value, mask: Mask) -> Any:
        how = {"scale": scale, "causal": mask.causal, "window": mask.window, "score": score}
        if dropout:
            how |= {"key": dropout.argument("key"), "dropout": dropout.argument("rate")}
        return attend(bool(mask.window or score), q, k, v, mask.array, **how)

    if whole is None or mask.array is None:
        return under(q, mask).reshape(product.shape)
    if (visible := _where_unfilled(path, scores, has_gradient)) is not None:
        visible = expanded(visible, (1, keys))
        has_key, strict = _in_some_column(visible), simplified(facts, Mask(visible, False), keys)
        # A causal mask is worth a pass over the result, as it halves the work.
        if (strict.causal or scores.terms) and not dropout:
            return _or_mean(has_key, under(q, strict), v).reshape(product.shape)
        if scores.is_filled and scores.terms:
            return None
        if scores.is_filled:  # With q = 0, all of a row's scores are equal.
            q, mask = where.emit(has_key, q, 0.0), Mask(visible | ~has_key, False)
            return under(q, simplified(facts, mask, keys)).reshape(product.shape)
    y = under(q, mask)
    return (y if is_guarded else _nan_without_keys(y, whole, facts)).reshape(product.shape)


def _suits_kernels(q: Value, k: Value, v: Value, mask: Mask, has_gradient: bool) -> bool:
    """Otherwise attention runs by its formula, which keeps the scores in float32, and is slower."""
    queries, keys, widths = q.shape[-2], k.shape[-2], (q.shape[-1], v.shape[-1])
    if not (q.dtype is k.dtype is v.dtype and q.dtype.is_half and q.size and k.size and v.size):
        return False
    if keys == 1 or any(width % 8 or width > (128 if has_gradient else 256) for width in widths):
        return False
    return not has_gradient or (queries > 1 and (mask.array is None or keys % 128 != 64))


def _over(x: Value, own: Shape, broadcast: Shape, batch: Shape) -> Any:
    """x's matrices, as a matmul took them and broadcast them, and then in the shape `batch`."""
    matrix = x.shape[-2:]
    return expanded(x.reshape(*own, *matrix), (*broadcast, *matrix)).reshape(*batch, *matrix)


def _where_unfilled(path: Path, scores: Scores, has_gradient: bool) -> Value | None:
    """Where the scores count, if they are all one finite number elsewhere.

    Adding a dtype's lowest number does that too, as it absorbs them, but lets their gradient pass.
    """
    if scores.is_filled:
        return scores.conditions[0][0]
    if has_gradient or scores.conditions or len(scores.biases) > 1:
        return None
    (bias,), dtype = scores.biases, scores.biases[0].dtype
    while (node := path.facts.producer(bias)) and bias.dtype is dtype:
        if not (isinstance(node.op, Broadcast) or node.builtin in ("Cast", "Identity")):
            break
        bias = node.inputs[0]
    if node is None or node.builtin != "Where":
        return None
    lowest = np.finfo(np.float16).min if dtype is DType.float16 else -(2.0**100)
    condition, *branches = node.inputs
    numbers = [path.number(x.astype(bias.dtype).astype(dtype)) for x in branches]
    for at, (kept, fill) in enumerate([numbers, numbers[::-1]]):
        if kept == 0 and fill is not None and -math.inf < fill <= lowest:
            return ~condition if at else condition
    return None


def _in_some_column(condition: Value) -> Any:
    return condition.max((condition.ndim - 1,), keepdims=True)


def _or_mean(has_key: Value, y: Value, v: Value) -> Any:
    """With an axis for the heads that share v, so that its mean need not be copied for each."""
    *batch, groups, keys, width = padded(v.shape, 3)
    rows = (*batch, groups, -1, y.shape[-2])
    mean = reduce_mean(v.reshape(*batch, groups, 1, keys, width), -2, True)
    return where(
        expand(has_key, (*y.shape[:-1], 1)).reshape(*rows, 1), y.reshape(*rows, width), mean
    )


def _nan_without_keys(y: Value, mask: Value, facts: Facts) -> Any:
    if mask.dtype is not DType.bool_:
        if is_finite(facts, mask):
            return y
        mask = not_equal.emit(mask, -math.inf)
    known = facts.contents(has_key := _in_some_column(mask))
    return y if known is not None and known.all() else where(has_key, y, math.nan)
