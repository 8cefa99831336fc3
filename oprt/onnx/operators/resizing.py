"""Resize: where each of the result's elements lies in the input, by ONNX's many conventions."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from oprt import ops
from oprt.errors import ArgumentValueError, Unsupported
from oprt.graph.ir import Value
from oprt.layout import checked_axes, checked_shape
from oprt.onnx.constants import constant, splat
from oprt.onnx.operators.table import converts
from oprt.onnx.tensors import Array
from oprt.ops import filters
from oprt.ops.resizing import linear, nearest
from oprt.ops.stencils import Stencil
from oprt.ops.windowed import window_sum

TIE = 1e-6  # onnxruntime takes a position this near to a half for one.
ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5 - TIE),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5 + TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}


class Axis(NamedTuple):
    """One that goes from `size` elements to `places`. A crop is from `start` to `end`, of 1."""

    size: int
    places: int
    scale: float = 1.0
    start: float = 0.0
    end: float = 1.0

    def sources(self, convention: str, dtype: Any) -> Any:
        size, count, scale, start, end = self
        places = np.arange(count, dtype=dtype)
        match convention:
            case "pytorch_half_pixel" | "align_corners" if count == 1:
                return places
            case "half_pixel" | "pytorch_half_pixel":
                return (places + 0.5) / scale - 0.5
            case "half_pixel_symmetric":  # onnxruntime finishes this one in float64.
                offset = size / 2 * (1 - count / (dtype(scale) * size))
                return (offset + (places.astype(float) + 0.5) / dtype(scale) - 0.5).astype(dtype)
            case "tf_half_pixel_for_nn":
                return (places + 0.5) / scale
            case "asymmetric":
                return places / scale
            case "align_corners":
                return places * (size - 1) / (count - 1)
            case "tf_crop_and_resize" if count == 1:
                return places + (start + end) * (size - 1) / 2
            case "tf_crop_and_resize":
                return start * (size - 1) + places * (end - start) * (size - 1) / (count - 1)
        raise Unsupported(f"oprt does not support Resize with coordinates by {convention}.")

    def nearest(self, convention: str, rounding: str) -> Stencil:
        """In float32, since onnxruntime's rounding decides between two neighbours."""
        sources = self.sources(convention, np.float32).astype(float)
        return nearest(self.size, ROUNDINGS[rounding](sources))


def _resized(before: list[int], scales: Any, sizes: Any, policy: str) -> list[Axis]:
    if bool(scales) == bool(sizes) or len(scales or sizes) != len(before):
        raise ArgumentValueError(
            f"needs either {len(before)} scales or as many sizes, got {scales} and {sizes}."
        )
    if scales:
        sizes = [math.floor(np.float32(s) * n) for s, n in zip(scales, before, strict=True)]
    else:
        scales = [new / old if old else 1.0 for new, old in zip(sizes, before, strict=True)]
        if policy != "stretch":
            scales = [(min if policy == "not_larger" else max)(scales)] * len(before)
            sizes = [int(scales[0] * n + 0.5) for n in before]
    if min(scales) < 0 or any(new and not old for new, old in zip(sizes, before, strict=True)):
        raise ArgumentValueError(f"cannot resize {before} to {sizes}.")
    return list(map(Axis, before, sizes, scales))


@converts("Resize")
def _resize(
    x: Value,
    *,
    mode: str,
    nearest_mode: str,
    coordinate_transformation_mode: str,
    cubic_coeff_a: float,
    exclude_outside: int,
    extrapolation_value: float,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    axes: Any = None,
    antialias: int = 0,
    keep_aspect_ratio_policy: str = "stretch",
) -> Any:
    convention, policy = coordinate_transformation_mode, keep_aspect_ratio_policy
    for given, known in [
        (mode, ("nearest", "linear", "cubic")),
        (nearest_mode, tuple(ROUNDINGS)),
        (policy, ("stretch", "not_larger", "not_smaller")),
    ]:
        if given not in known:
            raise ArgumentValueError(f"{given!r} is none of {known}.")
    if mode != "nearest" and not x.dtype.is_floating:
        raise Unsupported(f"oprt does not support {mode} Resize of {x.dtype}. Cast it to a float.")
    axes = checked_axes(axes or range(x.ndim), x.ndim)
    resized = _resized([x.shape[at] for at in axes], scales, sizes, policy)
    if crops := convention == "tf_crop_and_resize" and bool(roi):
        bounds = zip(resized, roi[: len(axes)], roi[len(axes) :], strict=True)
        resized = [each._replace(start=start, end=end) for each, start, end in bounds]
    changed = {at: a for at, a in zip(axes, resized, strict=True) if a != Axis(a.size, a.size)}
    every = [changed.get(at, Axis(size, size)) for at, size in enumerate(x.shape)]
    shape = checked_shape([each.places for each in every])
    if not all(shape):
        return splat(shape, 0, x.dtype)

    def stencil(axis: Axis) -> Stencil:
        if axis == Axis(axis.size, axis.size):
            return nearest(axis.size, np.arange(axis.size))
        if mode == "nearest":
            return axis.nearest(convention, nearest_mode)
        sources, scale = axis.sources(convention, float), min(axis.scale, 1) if antialias else 1
        if mode == "linear" and scale == 1:
            return linear(axis.size, sources)
        cubic = functools.partial(filters.cubic, a=cubic_coeff_a)
        weigh = cubic if mode == "cubic" else filters.triangle
        return filters.filtered(axis.size, sources, weigh, scale, bool(exclude_outside))

    y = window_sum(x, stencils=tuple(map(stencil, every[min(changed) :]))) if changed else x
    for at, axis in changed.items() if crops else ():
        sources = axis.sources(convention, np.float32).reshape(-1, *[1] * (x.ndim - 1 - at))
        is_outside = constant((sources < 0) | (sources > axis.size - 1))
        y = ops.where(is_outside, constant(extrapolation_value, x.dtype.numpy), y)
    return y
