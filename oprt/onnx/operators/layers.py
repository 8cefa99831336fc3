"""Matmuls, attention and norms."""

from typing import Any

from oprt import ops
from oprt.dtypes import DType
from oprt.errors import ArgumentValueError
from oprt.graph.ir import Value
from oprt.layout import HEADS_INSIDE, checked_axes
from oprt.onnx.operators.table import convert_all, converts
from oprt.onnx.tensors import dtype_of
from oprt.ops.channel_norms import all_but_channels, norm_with_moments, per_channel
from oprt.ops.matmul import swapped
from oprt.ops.widening import wide

convert_all(MatMul=lambda a, b: a @ b, Einsum=lambda *xs, equation: ops.einsum(equation, *xs))


@converts("Gemm")
def _gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,  # noqa: N803
    transB: int,  # noqa: N803
) -> Any:
    def matmul(a: Value) -> Any:
        return (swapped(a) if transA and a.ndim > 1 else a) @ (b.T if transB else b)

    # Integers that met a float scale would become float32.
    if a.dtype.is_floating:
        result = matmul(a)
    elif alpha.is_integer() and beta.is_integer():
        result, alpha, beta = matmul(a.astype(DType.int64)), int(alpha), int(beta)
    else:
        result = matmul(a.astype(DType.int64)).astype(DType.float64)
    result = result if alpha == 1 else alpha * result
    if c is not None and beta:
        c = c.astype(result.dtype)
        result = result + (c if beta == 1 else beta * c)
    return result.astype(a.dtype)


@converts("Attention", ignoring=["qk_matmul_output_mode"])
def _attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    *cache: Value | None,
    is_causal: int,
    softcap: float,
    output_count: int,
    scale: float | None = None,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    softmax_precision: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> Any:
    """Only where it means what `ops.attention` does."""
    has_cache = output_count > 1 or any(each is not None for each in cache)
    has_window = max(left_window_size, right_window_size) >= 0
    # ONNX adds an integer mask, and pads a short one where we would broadcast it.
    has_plain_mask = mask is None or (
        mask.dtype in (DType.bool_, q.dtype) and mask.shape[-1:] == k.shape[-2:-1]
    )
    has_our_dtypes = v.dtype is q.dtype and (
        not softmax_precision or dtype_of(softmax_precision) in (q.dtype, q.dtype.computed_in)
    )
    if has_cache or has_window or softcap or not (has_plain_mask and has_our_dtypes):
        return ()
    if is_packed := q.ndim == 3:
        q, k, v = map(_in_heads, (q, k, v), (q_num_heads, kv_num_heads, kv_num_heads))
    y = ops.attention(q, k, v, mask, scale=scale, causal=bool(is_causal))
    if not is_packed:
        return y
    batch, heads, length, width = y.shape
    return y.transpose(HEADS_INSIDE).reshape(batch, length, heads * width)


def _in_heads(x: Value, count: int) -> Any:
    if x.ndim != 3 or count < 1 or x.shape[2] % count:
        raise ArgumentValueError(f"cannot split {x.shape} into {count} heads.")
    return x.reshape(*x.shape[:2], count, x.shape[2] // count).transpose(HEADS_INSIDE)


@converts("LayerNormalization")
def _layer_norm(
    x: Value, scale: Value, bias: Value | None = None, *, axis: int, epsilon: float, stash_type: int
) -> Any:
    y = ops.layer_norm(x, scale, bias, axis=axis, epsilon=epsilon)
    # The statistics are dropped from the trace unless the model reads them.
    axes = range(checked_axes(axis, x.ndim)[0], x.ndim)
    mean = wide(x).mean(axes, True)
    spread = ops.rsqrt(((wide(x) - mean) ** 2).mean(axes, True) + epsilon)
    return y, mean.astype(dtype_of(stash_type)), spread.astype(dtype_of(stash_type))


@converts("RMSNormalization", ignoring=["stash_type"])
def _rms_norm(x: Value, scale: Value, *, axis: int, epsilon: float) -> Any:
    return ops.rms_norm(x, scale, axis=axis, epsilon=epsilon).astype(scale.dtype)


@converts("InstanceNormalization")
def _instance_norm(x: Value, scale: Value, bias: Value, *, epsilon: float) -> Any:
    return ops.group_norm(x, scale, bias, groups=scale.size or 1, epsilon=epsilon)


@converts("GroupNormalization", ignoring=["stash_type"])
def _group_norm(x: Value, *vectors: Value, epsilon: float, num_groups: int, opset: int) -> Any:
    if opset < 21 and num_groups > 0:  # Each group has one scale and one bias.
        vectors = tuple(ops.repeat(each, x.shape[1] // num_groups) for each in vectors)
    return ops.group_norm(x, *vectors, groups=num_groups, epsilon=epsilon)


@converts("MeanVarianceNormalization")
def _mean_variance_norm(x: Value, *, axes: Any, epsilon: float = 1e-9) -> Any:
    """In two passes: ONNX's body takes the squared mean from the mean square, which cancels."""
    axes = axes or range(x.ndim)
    deviation = wide(x) - wide(x).mean(axes, True)
    return (deviation / (ops.sqrt((deviation**2).mean(axes, True)) + epsilon)).astype(x.dtype)


@converts("BatchNormalization")
def _batch_norm(
    x: Value, *vectors: Value, epsilon: float, momentum: float, training_mode: int = 0
) -> Any:
    """Unlike torch's, its momentum is the old statistics' share, and its variance is biased."""
    if not training_mode:
        return ops.batch_norm(x, *vectors, epsilon=epsilon)
    scale, bias, *running = per_channel(
        x, **dict(zip(("scale", "B", "mean", "var"), vectors, strict=True))
    )
    y, *moments = norm_with_moments(x, scale, bias, epsilon, all_but_channels(x))
    return y, *(
        ops.stop_gradient(wide(old) * momentum + new * (1 - momentum)).astype(old.dtype).reshape(-1)
        for old, new in zip(running, moments, strict=True)
    )


@converts("LpNormalization")
def _lp_norm(x: Value, *, axis: int, p: int) -> Any:
    total = (abs(wide(x)) ** p).sum(axis, True)
    norm = ops.where(total == 0, 1, total) ** (1 / p)
    return (wide(x) / norm).astype(x.dtype)
