"""Softmax, the norms and global average pooling."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from oprt import ops
from oprt.graph.ir import Value
from oprt.errors import Unsupported
from oprt.ops.norms import norm_with_moments, normalised, wide
from oprt.ops.views import size_at_launch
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


def _per_channel(vector: Value | None, channels: Sequence[int], x: Value) -> Any:
    trailing = (1,) * (x.ndim - 1 - len(channels))
    return None if vector is None else vector.reshape(1, *channels, *trailing)


@converts("group_norm")
def _group_norm(
    x: Value, groups: int, weight: Value | None, bias: Value | None, eps: float, _: bool
) -> Any:
    channels = groups, x.shape[1] // groups
    grouped = x.reshape(len(x), *channels, *x.shape[2:])
    scale, shift = (_per_channel(each, channels, grouped) for each in (weight, bias))
    axes = tuple(range(2, grouped.ndim))
    return norm_with_moments(grouped, scale, shift, axes, eps)[0].reshape(x.shape)


def _tracking_norm(
    batch_axes: tuple[int, ...],
    x: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value | None,
    running_var: Value | None,
    training: bool,
    momentum: float,
    eps: float,
    _: bool,
    *,
    call: Call,
) -> Any:
    vectors = running_mean, running_var, weight, bias
    old_mean, old_variance, scale, shift = (_per_channel(v, x.shape[1:2], x) for v in vectors)
    if not training:
        return normalised(x, old_mean, old_variance, scale, shift, eps)
    axes = (*batch_axes, *range(2, x.ndim))
    result, mean, variance = norm_with_moments(x, scale, shift, axes, eps)
    count = size_at_launch(math.prod(x.shape[axis] for axis in axes))
    updates = {
        "running_mean": (old_mean, mean),
        "running_var": (old_variance, variance * (count / (count - 1))),
    }
    for name, (old, new) in updates.items():
        if old is not None and x.size:
            new = ops.stop_gradient(new if batch_axes else new.mean(0, True))
            moved = wide(old) * (1 - momentum) + new * momentum
            call.write(name, moved.astype(old.dtype).reshape(old.size))
    return result


converts("batch_norm")(functools.partial(_tracking_norm, (0,)))
converts("instance_norm")(functools.partial(_tracking_norm, ()))


@converts("adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d")
def _adaptive_avg_pool(x: Value, output_size: Sequence[int]) -> Any:
    if set(output_size) != {1}:
        raise Unsupported("oprt has no pooling, but to one element")
    return ops.reduce_mean(x, range(-len(output_size), 0), True)
