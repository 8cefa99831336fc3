"""Scaled dot-product attention: its arguments and masks, as the core in sdpa.py needs them."""

import math
from numbers import Real
from typing import Any

from oprt.dtypes import DType
from oprt.errors import ArgumentTypeError, ArgumentValueError
from oprt.graph.ir import Value
from oprt.graph.op import Composite, marked
from oprt.layout import broadcast_shapes, broadcasts_to, padded
from oprt.ops.define import builtin, internal
from oprt.ops.pointwise import floating_dtype, maximum, minimum, where
from oprt.ops.sdpa import recentred, sdpa, would_grow
from oprt.ops.views import expand, iota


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
    rate: Real,  # Not a float, which would be passed at launch. cuDNN needs a constant.
    scale: float | None = None,
    causal: bool = False,
) -> Any:
    """`attention`, with dropout on its weights. Each backend draws its own mask from a key."""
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
        if absorbing and not would_grow(mask, length, causal):
            mask = recentred(mask, causal)
    q, k, v = (_in_four_axes(x.astype(dtype), batch) for x in (q, k, v))
    scale = 1 / math.sqrt(max(width, 1)) if scale is None else scale
    result, _ = sdpa(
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
