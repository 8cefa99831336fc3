"""Pooling and resizing. torch's autograd turns the 1-D pools into 2-D ones."""

from __future__ import annotations

import functools
import math
from typing import Any

from oprt import ops
from oprt.errors import Unsupported
from oprt.graph.ir import Value
from oprt.ops.maxima import window_max
from oprt.ops.pooling import adaptive_windows, windows_of
from oprt.ops.resizing import interpolated
from oprt.ops.views import iota
from oprt.ops.windowed import Stencils, window_sum
from oprt.sliding import per_axis, slides_for
from oprt.torch.aten.table import converts


def _with_indices(x: Value, stencils: Stencils) -> Any:
    sizes = x.shape[-len(stencils) :]
    return window_max(x, stencils, ops.expand(iota(math.prod(sizes)).reshape(sizes), x.shape))


def _windows(
    rank: int, x: Value, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> Stencils:
    kernel = per_axis(kernel, rank, "kernel_size")
    return windows_of(x, slides_for(kernel, stride or kernel, padding, dilation), ceil_mode)


def _max_pool(rank: int, x: Value, *geometry: Any) -> Any:
    return _with_indices(x, _windows(rank, x, *geometry))


def _adaptive_max_pool(x: Value, size: Any) -> Any:
    return _with_indices(x, adaptive_windows(x, _not_empty(size)))


def _avg_pool(rank: int, x: Value, *arguments: Any) -> Any:
    kernel, stride, padding, ceil_mode, count_include_pad, divisor = arguments
    if not x.dtype.is_floating:
        raise Unsupported("torch rounds the means of integers")
    if divisor is not None:
        stencils = _windows(rank, x, kernel, stride, padding, 1, ceil_mode)
        return window_sum(x, stencils=stencils, divisor=divisor)
    how = {"padding": padding, "ceil_mode": ceil_mode, "count_include_pad": count_include_pad}
    return _in_a_batch(rank, ops.avg_pool, x, kernel=kernel, stride=stride or None, **how)


def _adaptive_avg_pool(x: Value, size: Any) -> Any:
    return _in_a_batch(len(size), ops.adaptive_avg_pool, x, size=_not_empty(size))


def _in_a_batch(rank: int, op: Any, x: Value, **attributes: Any) -> Any:
    return op(x, **attributes) if x.ndim == rank + 2 else op(x[None], **attributes)[0]


def _not_empty(size: Any) -> Any:
    if not all(size):
        raise Unsupported("it has no windows")
    return tuple(size)


def _resized(x: Value, size: Any, scales: Any, mode: str, align_corners: bool) -> Any:
    for old, new, scale in zip(x.shape[2:], size, scales, strict=True):
        if scale and scale * old != new and new in (old, 2 * old):
            raise Unsupported("only some of torch's kernels would use the fraction of that scale")
    return interpolated(x, size, scales, mode, align_corners)


def _nearest(mode: str, x: Value, size: Any, *scales: Any) -> Any:
    return _resized(x, size, scales, mode, False)


def _linear(x: Value, size: Any, align_corners: bool, *scales: Any) -> Any:
    if not x.dtype.is_floating:
        raise Unsupported("torch interpolates integers in fixed point")
    return _resized(x, size, scales, "linear", align_corners)


for _rank in (2, 3):
    converts(f"max_pool{_rank}d_with_indices")(functools.partial(_max_pool, _rank))
    converts(f"avg_pool{_rank}d")(functools.partial(_avg_pool, _rank))
    converts(f"adaptive_max_pool{_rank}d")(_adaptive_max_pool)
for _rank, _name in enumerate(["linear", "bilinear", "trilinear"], 1):
    converts(f"adaptive_avg_pool{_rank}d")(_adaptive_avg_pool)
    converts(f"upsample_{_name}{_rank}d.default")(_linear)
    converts(f"upsample_nearest{_rank}d.default")(functools.partial(_nearest, "nearest"))
    converts(f"_upsample_nearest_exact{_rank}d.default")(
        functools.partial(_nearest, "nearest-exact")
    )
