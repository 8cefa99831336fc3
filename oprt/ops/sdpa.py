"""Attention's core and its gradient, on four axes. cuDNN takes each whole, or its formula runs."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from oprt.dtypes import DType
from oprt.graph.ir import Binding, Graph, Node, Scalar, Value
from oprt.graph.op import Composite
from oprt.layout import HEADS_INSIDE
from oprt.ops.define import internal
from oprt.ops.indexing import concat
from oprt.ops.pointwise import stop_gradient, where
from oprt.ops.random import dropout_at
from oprt.ops.sdpa_formula import Block, Scoring, blocks_of, is_differentiable, whole_block
from oprt.ops.views import afresh, expand, iota, positions
from oprt.ops.visibility import Visibility, if_coarse
from oprt.transforms.autodiff import spread


def _core(name: str) -> Callable[[Callable[..., Any]], Composite]:
    """Its body is the plain formula, as most are never run. The planner asks for it `in_blocks`."""

    def declare(function: Callable[..., Any]) -> Composite:
        def in_blocks(node: Node) -> Graph:
            attributes = {**node.attributes, "in_blocks": True}
            return op.body_for(Binding(node.inputs, node.names, attributes)).graph

        op = internal(Composite, name)(function)
        op.is_matmul, op.ignores_autocast, op.decomposition_rule = True, True, in_blocks
        return op

    return declare


@_core("SDPA")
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
    score: Any = None,
    in_blocks: bool = False,
) -> Any:
    """The result, and each row's logsumexp. Only cuDNN reads the generator's `offset`.

    Each `seed` serves an equal share of the batch, as it would serve a call of its own.
    """
    visibility = Visibility(q.shape[2], k.shape[2], causal, window, lengths, starts)
    scoring = Scoring(visibility, scale, score, _drawn(q, k, seed, rate))
    blocks = blocks_of(q, visibility) if in_blocks else [whole_block(visibility)]
    return scoring.forward((q, k, v, bias, *captured), blocks)


def _drawn(q: Value, k: Value, seed: Value | None, rate: Any) -> Any:
    """The formula's own dropout."""
    if seed is None:
        return None
    share = (len(q) // len(seed), *q.shape[1:3], k.shape[2])

    def for_each_item(x: Value) -> Any:
        return expand(x, (len(seed), share[0], *x.shape[2:])).reshape(len(q), *x.shape[2:])

    at = for_each_item(iota(math.prod(share)).reshape(1, *share))
    words = [x.astype(DType.int32) for x in (seed, seed >> 32)]
    words = words if len(seed) == 1 else [for_each_item(x[:, None]) for x in words]
    return lambda weights, block: dropout_at(weights, *words, block.cut(at), rate=rate)


def _as_forward(q: Value, k: Value, v: Value, *others: Any, rate: Any, **how: Any) -> Any:
    """Dropout as SDPA applies it on its route, where a weight is not zero anyway.

    With columns of the identity as v, its result is its weights.
    """
    if rate is None or not (v.size and q.dtype.is_half):  # Only the formula runs these.
        return _drawn(q, k, others[1], rate)
    keys, width = v.shape[2:]
    diagonals = positions(v, 2) - positions(v, 3)
    zeros = where(False, v, 0)  # Under vmap, it is then mapped just when the forward op is.
    parts = [
        sdpa(q, k, where(diagonals == at, 1, zeros), *others, absorbing=False, rate=rate, **how)[0]
        for at in range(0, keys, width)
    ]
    is_kept, gain = concat(*parts, axis=3)[..., :keys] != 0, 1 / where(rate < 1, 1 - rate, 1)

    def dropped(weights: Value, block: Block) -> Any:
        return where(block.cut(is_kept), weights * gain, 0)

    return dropped


def _gradients(
    inputs: Sequence[Any], dy: Any, wanted: Sequence[int], in_blocks: bool, **how: Any
) -> list[Any]:
    """Of the `wanted` among q, k, v, the bias and the captured values, given SDPA's inputs."""
    q, k, _, _, _, _, lengths, starts, *_ = inputs
    visibility = Visibility(q.shape[2], k.shape[2], how["causal"], how["window"], lengths, starts)
    blocks = blocks_of(q, visibility) if in_blocks else [whole_block(visibility)]
    if len(blocks) > 1:  # Work that two of the three ops shared would be kept for all the blocks.
        for _ in range(1 if 0 in wanted else 2):
            dy, *inputs = (None if x is None else afresh(x) for x in (dy, *inputs))
        visibility = visibility._replace(lengths=inputs[6], starts=inputs[7])
    scoring = Scoring(visibility, how["scale"], how["score"], _as_forward(*inputs, **how))
    return scoring.gradients((*inputs[:4], *inputs[8:]), dy, wanted, blocks)


@_core("SDPABackward")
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
    score: Any = None,
    in_blocks: bool = False,
) -> Any:
    """Only cuDNN reads the forward op's outputs and `scaled_dy`, so no gradient reaches them."""
    (batch, heads, *_), groups = q.shape, k.shape[1]
    how = {"scale": scale, "causal": causal, "rate": rate, "window": window, "score": score}
    rest = seed, offset, lengths, starts, *captured
    if heads > groups > 0 and seed is None:  # As equal heads, which cuDNN can take one at a time.
        copies = (batch, groups, heads // groups)
        each = [expand(x[:, :, None], (*copies, *x.shape[2:])) for x in (k, v)]
        each = [x.reshape(batch, heads, *x.shape[3:]) for x in each]
        dq, *shared = _sdpa_backward(q, *each, result, logsumexp, dy, bias, scaled_dy, *rest, **how)
        inside = [x.transpose(HEADS_INSIDE) for x in shared]  # So that the sums lie as they do.
        sums = [x.reshape(*x.shape[:2], *copies[1:], x.shape[3]).sum(3) for x in inside]
        return dq, *(x.transpose(HEADS_INSIDE) for x in sums)
    return _gradients((q, k, v, bias, *rest), dy, range(3), in_blocks, **how)


@_core("SDPAScoresBackward")
def _scores_backward(
    dy: Value,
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
    rate: float | None = None,
    window: int | None = None,
    score: Any = None,
    in_blocks: bool = False,
) -> Any:
    """For the bias and each floating array that is captured. Only the formula gives these."""
    wanted = [at for at, x in enumerate((bias, *captured), 3) if is_differentiable(x)]
    how = {"scale": scale, "causal": causal, "rate": rate, "window": window, "score": score}
    inputs = q, k, v, bias, seed, offset, lengths, starts, *captured
    return _gradients(inputs, dy, wanted, in_blocks, **how)


# The heads lie inside the length, so that the layers around need no copy.
sdpa.layout_rule = lambda *_: [HEADS_INSIDE, None]
_sdpa_backward.layout_rule = lambda *_: [HEADS_INSIDE] * 3


@sdpa.define_gradient
def _(q: Value, k: Value, v: Value, bias: Any, *others: Any, absorbing: bool, **how: Any) -> Any:
    *rest, dy, _ = others
    _, _, lengths, starts, *captured = rest
    visibility = Visibility(q.shape[2], k.shape[2], how["causal"], how["window"], lengths, starts)
    if q.dtype.is_half and how["rate"] is None and _may_mask(how["score"], captured):
        dq, dk, dv = _recentred_backward(q, k, v, bias, dy, rest, absorbing, **how)
    else:
        if absorbing and visibility.would_grow(bias):
            bias = visibility.recentred(bias)
        outputs = sdpa(q, k, v, bias, *rest, absorbing=absorbing, **how)
        rows = None if bias is None else expand(bias, (q.shape[2], 1))  # As cuDNN needs them.
        scaled_dy = (dy / visibility.surplus(bias)).astype(dy.dtype) if absorbing else None
        dq, dk, dv = _sdpa_backward(q, k, v, *outputs, dy, rows, scaled_dy, *rest, **how)
    flags = list(map(is_differentiable, (bias, *captured)))
    found = _scores_backward(dy, q, k, v, bias, *rest, **how) if any(flags) else ()
    dbias, *dcaptured = spread(found if isinstance(found, tuple) else [found], flags)
    return dq, dk, dv, dbias, None, None, None, None, *dcaptured


def _may_mask(score: Any, captured: Sequence[Value]) -> bool:
    return score is not None and any(score.possible_masks(captured))


def _recentred_backward(
    q: Value, k: Value, v: Value, bias: Any, dy: Value, rest: list[Any], absorbing: bool, **how: Any
) -> Any:
    """A row of scores near -1e9 loses its total in `logsumexp`, from which cuDNN recovers weights.

    So the forward pass runs again, with that offset taken off.
    """
    _, logsumexp = sdpa(q, k, v, bias, *rest, absorbing=absorbing, **how)
    biases = [] if bias is None else [bias.astype(logsumexp.dtype)]
    rest = [*rest, *biases, stop_gradient(if_coarse(logsumexp))]
    how["score"] = how["score"].recentred(bias is not None)
    outputs = sdpa(q, k, v, None, *rest, absorbing=False, **how)
    return _sdpa_backward(q, k, v, *outputs, dy, None, None, *rest, **how)


def _on_batch(op: Composite, batched: Sequence[bool], *inputs: Any, **how: Any) -> Any:
    """The mapped axis joins the batch, and brings a seed for each of its items.

    Both passes then drop the same weights, whichever of them are mapped.
    """
    flags = spread(batched, [x is not None for x in inputs])
    if any(batched[len(inputs) - flags.count(None) :]) or how["scale"].ndim > 3:
        return None
    pairs = list(zip(inputs, flags, strict=True))
    size = next(len(x) for x, flag in pairs if flag)
    if how["rate"] is not None and not size:
        return None
    batch = inputs[0].shape[-4]

    def folded(name: str, x: Any, flag: bool | None) -> Any:
        if x is None or isinstance(x, Scalar):
            return x
        own, inner = x.shape[bool(flag)], x.shape[1 + bool(flag) :]
        if own == 1 and not flag and name in ("bias", "captured", "offset"):
            return x
        count = own if name == "seed" else batch
        return expand(x, (size, count, *inner)).reshape(size * count, *inner)

    names = [*op.schema.input_names, *["captured"] * len(inputs)]
    results = op(*map(folded, names, inputs, flags), **how)
    return [y.reshape(size, batch, *y.shape[1:]) for y in results]


sdpa.batching_rule = functools.partial(_on_batch, sdpa)
_sdpa_backward.batching_rule = functools.partial(_on_batch, _sdpa_backward)
