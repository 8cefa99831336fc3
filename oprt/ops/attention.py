"""Scaled dot-product attention: its arguments and masks, as the core in sdpa.py needs them."""

import math
from numbers import Real
from typing import Any

from oprt.dtypes import DType
from oprt.errors import ArgumentTypeError, ArgumentValueError
from oprt.graph.ir import Value
from oprt.graph.op import Composite, marked
from oprt.graph.primitives import filled
from oprt.graph.tracing import as_value, require
from oprt.layout import Shape, broadcast_shapes, broadcasts_to, padded
from oprt.ops.define import builtin, internal
from oprt.ops.indexing import concat
from oprt.ops.pointwise import maximum, minimum, where
from oprt.ops.random import words_and_positions
from oprt.ops.score import Score, for_kernels
from oprt.ops.sdpa import sdpa
from oprt.ops.sorting import sort
from oprt.ops.views import expand, iota, size_at_launch
from oprt.ops.visibility import Visibility
from oprt.ops.widening import floating_dtype


@marked("is_matmul")
@builtin(Composite, "Attention")
def attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    lengths: Value | None = None,
    starts: Value | None = None,
    key: Value | None = None,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: int | None = None,
    score: Score | None = None,
    dropout: Real = 0.0,  # type: ignore[assignment]
) -> Any:
    """SDPA: softmax(q @ k.T * scale + mask) @ v, on arrays of [..., heads, length, width].

    `scale` defaults to 1 / sqrt(width). A bool mask is True where a query may attend, and `causal`
    lets query i attend to keys 0 to i, or with `window` to the last so many of those. A query with
    no key gives zeros. Where k and v have fewer heads than q, each serves a group of neighbouring
    ones. `score(s, b, h, i, j)` replaces each scaled score, before the masks. `lengths` gives each
    item's keys in use, and a causal mask then lines the last query up with the last of them.
    `starts` gives the first position of each packed document. `dropout` needs a `key`.
    """
    _require_fit(q, k, v)
    if window is not None and window < 1:
        raise ArgumentValueError(f"window must be at least 1, for the query itself, got {window}.")
    dtype, rank = floating_dtype(q, k, v), max(q.ndim, k.ndim)
    batch = broadcast_shapes(q.shape[:-3], k.shape[:-3])
    (heads, length, width), keys = padded(q.shape[-3:], 3), k.shape[-2]
    causal = causal or bool(window)
    window = window if window and window < max(length, keys) else None
    lengths = None if lengths is None else _checked_lengths(lengths, batch, keys)
    starts = None if starts is None else _boundaries(starts, batch, length, keys)
    visibility = Visibility(length, keys, causal, window, lengths, starts)
    # cuDNN needs help with a mask that can be so large that it absorbs the scores.
    absorbing = mask is not None and dtype.is_half and _has_float32_range(mask, dtype)
    if mask is not None:
        scores = (*batch, heads, length, keys)[-rank:]
        if not broadcasts_to(mask.shape, scores):
            raise ArgumentValueError(
                f"mask {mask.shape} does not broadcast to the scores {scores}."
            )
        mask = _as_bias(mask, dtype, absorbing)
        mask = _in_four_axes(mask, batch if math.prod(mask.shape[:-3]) != 1 else mask.shape[:-3])
    q, k, v = (_in_four_axes(x.astype(dtype), batch) for x in (q, k, v))
    captured: tuple[Value, ...] = ()
    if score is not None:
        b, h = iota(len(q))[:, None, None, None], iota(heads)[None, :, None, None]
        score, captured = for_kernels(score, (b, h, *visibility.positions()), dtype.computed_in)
        pairs = zip(captured, score.possible_masks(captured), strict=True)
        captured = tuple(_as_bias(x, dtype, dtype.is_half) if may else x for x, may in pairs)
        # As a mask it costs the gradient less, unless that would copy it out to a row a query.
        if score.only_adds and captured[0].shape[3:] == (keys,) and keys > 1:
            bias = captured[0] if mask is None else mask + captured[0]
            if not visibility.would_grow(bias):
                mask, absorbing, score, captured = bias, dtype.is_half, None, ()
    if mask is not None and absorbing and not visibility.would_grow(mask):
        mask = visibility.recentred(mask)
    seed, offset, rate = _dropout_state(dropout, key)
    scale = 1 / math.sqrt(max(width, 1)) if scale is None else scale
    how = {"causal": causal, "absorbing": absorbing, "rate": rate, "window": window, "score": score}
    result, _ = sdpa(q, k, v, mask, seed, offset, lengths, starts, *captured, scale=scale, **how)
    return result.reshape((*batch, heads, length, v.shape[-1])[-rank:])


def _dropout_state(rate: Any, key: Value | None) -> tuple[Any, Any, Any]:
    """The generator's seed and offset, and the rate. Each backend draws its own mask from them."""
    if not isinstance(rate, Value) and rate == 0:
        return None, None, None
    if (number := as_value(rate)).shape:
        raise ArgumentValueError(f"dropout must be one number, got {number!r}.")
    require((number >= 0) & (number <= 1), "dropout must be in [0, 1], got {}.", number)
    if key is None:
        raise ArgumentTypeError("dropout needs a key. Make one with oprt.random.key(seed).")
    low, high = (word.astype(DType.int64) for word in words_and_positions(key, ())[:2])
    seed, offset = high << 32 | low & 0xFFFFFFFF, iota(1).astype(DType.int64)
    return seed.reshape(1, 1, 1, 1), offset.reshape(1, 1, 1, 1), rate


def _for_each_item(name: str, x: Value, batch: Shape, inner: Shape, most: int) -> Any:
    """Positions, clipped so that no kernel can be led out of its arrays."""
    if x.dtype.kind != "i" and x.size:
        raise ArgumentTypeError(f"{name} must hold integers, got {x.dtype}. Cast it.")
    if not broadcasts_to(x.shape, shape := (*(batch or (1,)), *inner)):
        raise ArgumentValueError(
            f"{name} {x.shape} does not broadcast to {shape}. The batch is the axes in front of "
            "[heads, length, width]."
        )
    wide = x.astype(DType.int32) if x.dtype.itemsize < 4 else x
    clipped = minimum(maximum(wide, 0), size_at_launch(most)).astype(DType.int32)
    return expand(clipped, shape).reshape(math.prod(batch), *inner)


def _checked_lengths(lengths: Value, batch: Shape, keys: int) -> Any:
    return _for_each_item("lengths", lengths, batch, (), keys)[:, None, None, None]


def _boundaries(starts: Value, batch: Shape, queries: int, keys: int) -> Any:
    """Of the documents, in order from 0 to the length."""
    if queries != keys:
        raise ArgumentValueError(f"starts needs as many queries as keys, got {queries} and {keys}.")
    if not starts.ndim:
        raise ArgumentValueError("starts needs an axis for the documents, as in [0, 300, 512].")
    starts = _for_each_item("starts", starts, batch, starts.shape[-1:], keys)
    first = filled((len(starts), 1), DType.int32, 0)
    return concat(first, sort(starts), first + as_value(size_at_launch(keys)), axis=1)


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
