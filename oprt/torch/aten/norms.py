"""Softmax, the norms and global average pooling."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from oprt import ops
from oprt.errors import Unsupported
from oprt.graph.ir import Value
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


def _per_channel(vector: Value | None, x: Value, sizes: Sequence[int]) -> Any:
    return None if vector is None else vector.reshape(1, *sizes, *[1] * (x.ndim - 1 - len(sizes)))


def _of_nothing(x: Value, *vectors: Value | None) -> Any:
    """An empty x's moments are NaN, but the vectors' gradients are zero."""
    return sum((vector.sum() for vector in vectors if vector is not None), x)


def _by_own_moments(
    x: Value, scale: Any, bias: Any, eps: float, call: Call, *, grouped: bool, whole_batch: bool
) -> Any:
    """The result, mean and variance of x, which is (N, C, ...), or grouped as (N, G, C / G, ...).

    The axes go in the order of memory, by which the planner tells rows from columns.
    """
    channels, spatial = range(1, 2 + grouped), range(2 + grouped, x.ndim)
    is_channels_last = call.arguments["input"].stride(1) == 1
    order = [0, *spatial, *channels] if is_channels_last else [0, *channels, *spatial]
    axes = tuple(map(order.index, [*[0] * whole_batch, *spatial]))
    group = (order.index(2),) if grouped else ()
    scale, bias = (None if each is None else each.transpose(order) for each in (scale, bias))
    result, *moments = norm_with_moments(x.transpose(order), scale, bias, eps, axes, group)
    return result.transpose(np.argsort(order)), *moments


@converts("group_norm")
def _group_norm(
    x: Value,
    groups: int,
    weight: Value | None,
    bias: Value | None,
    eps: float,
    _: bool,
    *,
    call: Call,
) -> Any:
    if not x.size:
        return _of_nothing(x, weight, bias)
    sizes = groups, x.shape[1] // groups
    parts = x.reshape(len(x), *sizes, *x.shape[2:])
    scale, shift = (_per_channel(vector, parts, sizes) for vector in (weight, bias))
    results = _by_own_moments(parts, scale, shift, eps, call, grouped=True, whole_batch=False)
    return results[0].reshape(x.shape)


def _tracking_norm(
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
    whole_batch: bool,
) -> Any:
    if not x.size:
        return _of_nothing(x, weight, bias)
    vectors = running_mean, running_var, weight, bias
    old_mean, old_var, scale, shift = (_per_channel(each, x, x.shape[1:2]) for each in vectors)
    if not training:
        return normalised(x, old_mean, ops.rsqrt(wide(old_var) + eps), scale, shift)
    result, mean, variance = _by_own_moments(
        x, scale, shift, eps, call, grouped=False, whole_batch=whole_batch
    )
    if old_mean is not None:
        count = size_at_launch(x.size // mean.size)
        unbiased = variance * (count / (count - 1))
        for name, old, new in ("running_mean", old_mean, mean), ("running_var", old_var, unbiased):
            new = ops.stop_gradient(new if whole_batch else new.mean(0, True))
            moved = wide(old.reshape(new.shape)) * (1 - momentum) + new * momentum
            call.write(name, moved.astype(old.dtype).reshape(old.size))
    return result


converts("batch_norm")(functools.partial(_tracking_norm, whole_batch=True))
converts("instance_norm")(functools.partial(_tracking_norm, whole_batch=False))


@converts("adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d")
def _adaptive_avg_pool(x: Value, output_size: Sequence[int]) -> Any:
    if set(output_size) != {1}:
        raise Unsupported("oprt has no pooling, but to one element")
    return ops.reduce_mean(x, range(-len(output_size), 0), True)
