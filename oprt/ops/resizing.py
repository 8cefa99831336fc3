"""Nearest and linear resizing, as `torch.nn.functional.interpolate` does them."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from oprt.errors import ArgumentValueError
from oprt.graph.ir import Value
from oprt.graph.op import Composite
from oprt.layout import checked_shape
from oprt.ops.define import builtin
from oprt.ops.pooling import for_each_axis, spatial_sizes
from oprt.ops.stencil_tables import tabulated
from oprt.ops.stencils import Stencil
from oprt.ops.widening import floating
from oprt.ops.windowed import window_sum


@builtin(Composite, "Resize", by_position=True)
def resize(
    x: Value,
    *,
    size: Any = None,
    scale: Any = None,
    mode: Literal["nearest", "nearest-exact", "linear"] = "nearest",
    align_corners: bool = False,
) -> Any:
    """x (N, C, ...) at a new `size`, or at `scale` times its size, rounded down.

    Either is one number, or one for each axis. "linear" is also bilinear and trilinear. With
    `align_corners`, it keeps the centres of the first and last elements, and not their outer edges.
    """
    if (size is None) == (scale is None):
        raise ArgumentValueError(f"needs either size or scale, got {size!r} and {scale!r}.")
    if align_corners and mode != "linear":
        raise ArgumentValueError(f'align_corners is for mode "linear", got "{mode}".')
    sizes = spatial_sizes(x)
    if scale is None:
        return interpolated(
            x, for_each_axis(x, size, "size"), [None] * len(sizes), mode, align_corners
        )
    scales = list(scale) if isinstance(scale, list | tuple) else [scale] * len(sizes)
    if len(scales) != len(sizes) or not all(
        isinstance(each, numbers.Real) and 1 <= float(each) * n < math.inf
        for each, n in zip(scales, sizes, strict=True)
    ):
        raise ArgumentValueError(
            f"scale is one plain number or {len(sizes)}, which must leave each axis of x "
            f"{x.shape} an element, got {scale!r}."
        )
    counts = [math.floor(float(each) * n) for each, n in zip(scales, sizes, strict=True)]
    return interpolated(x, counts, scales, mode, align_corners)


def interpolated(
    x: Value, counts: Sequence[int], scales: Sequence[Any], mode: str, align_corners: bool
) -> Any:
    """Along x's last axes. A scale that is None, or that changes no size, is the sizes' ratio."""

    def along(size: int, count: int, scale: float | None) -> Stencil:
        places, step = np.arange(count), 1 / scale if scale and count != size else size / count
        if mode != "linear":  # In float32, since torch's rounding decides between two neighbours.
            centres = places.astype(np.float32) + np.float32(0.5 * (mode == "nearest-exact"))
            return nearest(size, np.floor(centres * np.float32(step)))
        if align_corners:
            return linear(size, places * (size - 1) / max(count - 1, 1))
        return linear(size, (places + 0.5) * step - 0.5)

    checked_shape((*x.shape[: -len(counts)], *counts))
    stencils = tuple(map(along, x.shape[-len(counts) :], counts, scales))
    return window_sum(floating(x) if mode == "linear" else x, stencils=stencils)


def nearest(size: int, sources: Any) -> Stencil:
    """`sources` is a NumPy array of each result's position on an axis of this size."""
    return tabulated(size, np.clip(sources.astype(np.int64), 0, size - 1)[:, None])


def linear(size: int, sources: Any) -> Stencil:
    """As `nearest`, for positions that may lie between two elements."""
    below, fraction = np.divmod(np.clip(sources, 0, size - 1)[:, None], 1)
    return tabulated(
        size, below.astype(np.int64) + np.arange(2), np.hstack([1 - fraction, fraction])
    )
