"""Softmax and the norms."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from oprt import ops
from oprt.graph.ir import Value
from oprt.ops.channel_norms import norm_with_moments, tracked
from oprt.torch.aten.table import Call, converts


def _along(op: Any, x: Value, dim: int, call: Call) -> Any:
    """In the result's dtype, which an argument may have named."""
    return op(x.astype(call.dtype).reshape(x.shape or 1), dim).reshape(x.shape)


@converts("softmax", "_softmax")
def _softmax(x: Value, dim: int, dtype: Any, *, call: Call) -> Any:
    return _along(ops.softmax, x, dim, call)


@converts("log_softmax", "_log_softmax")
def _log_softmax(x: Value, dim: int, dtype: Any, *, call: Call) -> Any:
    return _along(ops.log_softmax, x, dim, call)


@converts("layer_norm")
def _layer_norm(
    x: Value, shape: Sequence[int], weight: Value | None, bias: Value | None, eps: float, _: bool
) -> Any:
    return ops.layer_norm(x, weight, bias, axis=-len(shape), epsilon=eps)


@converts("rms_norm")
def _rms_norm(x: Value, shape: Sequence[int], weight: Value | None, eps: float | None) -> Any:
    eps = float(np.finfo(x.dtype.computed_in.numpy).eps) if eps is None else eps
    return ops.rms_norm(x, weight, axis=-len(shape), epsilon=eps)


@converts("group_norm")
def _group_norm(
    x: Value, groups: int, weight: Value | None, bias: Value | None, eps: float, _: bool
) -> Any:
    return ops.group_norm(x, weight, bias, groups=groups, epsilon=eps)


def _write_running(call: Call, statistics: Sequence[Value]) -> None:
    for name, value in zip(("running_mean", "running_var"), statistics, strict=True):
        call.write(name, value)


@converts("batch_norm")
def _batch_norm(x: Value, *arguments: Any, call: Call) -> Any:
    *vectors, training, momentum, eps, _ = arguments
    result = ops.batch_norm(x, *vectors, training=training, momentum=momentum, epsilon=eps)
    if not isinstance(result, tuple):
        return result
    _write_running(call, result[1:])
    return result[0]


@converts("instance_norm")
def _instance_norm(x: Value, weight: Any, bias: Any, *arguments: Any, call: Call) -> Any:
    *running, by_own_moments, momentum, eps, _ = arguments
    if not by_own_moments:
        return ops.batch_norm(x, weight, bias, *running, epsilon=eps)
    if running[0] is not None:
        _, *moments = norm_with_moments(x, None, None, eps, tuple(range(2, x.ndim)))
        _write_running(call, tracked(x, running, moments, momentum))
    return ops.group_norm(x, weight, bias, groups=x.shape[1], epsilon=eps)
