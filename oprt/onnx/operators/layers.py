"""Products and norms."""

from typing import Any

from oprt import ops
from oprt.errors import Unsupported
from oprt.graph.ir import Value
from oprt.layout import checked_axes
from oprt.onnx.operators.table import converts
from oprt.onnx.tensors import dtype_of
from oprt.ops.products import swapped


@converts("MatMul")
def _matmul(a: Value, b: Value) -> Any:
    return a @ b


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
    result = (swapped(a) if transA and a.ndim > 1 else a) @ (b.T if transB else b)
    result = result if alpha == 1 else alpha * result
    if c is not None and beta:
        result = result + (c if beta == 1 else beta * c)
    return result.astype(a.dtype)


@converts("LayerNormalization")
def _layer_norm(
    x: Value, scale: Value, bias: Value | None = None, *, axis: int, epsilon: float, stash_type: int
) -> Any:
    y = ops.layer_norm(x, scale, bias, axis=axis, epsilon=epsilon)
    # The statistics are dropped from the trace unless the model reads them.
    axes, wide = range(checked_axes(axis, x.ndim)[0], x.ndim), x.astype(x.dtype.computed_in)
    mean = wide.mean(axes, True)
    spread = ops.rsqrt(((wide - mean) ** 2).mean(axes, True) + epsilon)
    return y, mean.astype(dtype_of(stash_type)), spread.astype(dtype_of(stash_type))


@converts("RMSNormalization", ignoring=["stash_type"])
def _rms_norm(x: Value, scale: Value, *, axis: int, epsilon: float) -> Any:
    return ops.rms_norm(x, scale, axis=axis, epsilon=epsilon).astype(scale.dtype)


def _per_channel(vector: Value, x: Value) -> Any:
    return vector.reshape(vector.size, *[1] * (x.ndim - 2))


@converts("InstanceNormalization")
def _instance_norm(x: Value, scale: Value, bias: Value, *, epsilon: float) -> Any:
    return ops.layer_norm(x, _per_channel(scale, x), _per_channel(bias, x), axis=2, epsilon=epsilon)


@converts("BatchNormalization", ignoring=["momentum"])
def _batch_norm(x: Value, *vectors: Value, epsilon: float, training_mode: int = 0) -> Any:
    if training_mode:
        raise Unsupported("oprt does not support BatchNormalization in training mode.")
    scale, bias, mean, variance = (_per_channel(vector, x) for vector in vectors)
    return ((x - mean) * (scale * ops.rsqrt(variance + epsilon)) + bias).astype(x.dtype)


@converts("LpNormalization")
def _lp_norm(x: Value, *, axis: int, p: int) -> Any:
    wide = x.astype(x.dtype.computed_in)
    total = (abs(wide) ** p).sum(axis, True)
    norm = ops.where(total == 0, 1, total) ** (1 / p)
    return (wide / norm).astype(x.dtype)
