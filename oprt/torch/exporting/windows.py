"""Convolutions, pools and resizing as ATen's own, wherever those take the same arguments."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from oprt.graph.ir import Node
from oprt.ops.pooling import pool_slides
from oprt.sliding import Slides, per_axis, slides_for
from oprt.torch.exporting.indexing import for_arithmetic

Keywords = dict[str, Any]


def _by_rank(name: str, x: Any, *inputs: Any, **keywords: Any) -> Any:
    return getattr(functional, f"{name}{x.ndim - 2}d")(x, *inputs, **keywords)


def _avg_pool(x: Any, **keywords: Any) -> Any:
    """In three dimensions, the CPU has no kernel for 16 bits."""
    return _by_rank("avg_pool", for_arithmetic(x) if x.ndim == 5 else x, **keywords)


def _convolve(x: Any, w: Any, *, slides: Slides, groups: int) -> Any:
    _, stride, _, _, dilation = zip(*slides, strict=True)
    padded = functional.pad(x, [n for each in slides[::-1] for n in (each.before, each.after)])
    return _by_rank("conv", padded, w, stride=stride, dilation=dilation, groups=groups)


def _data_gradient(dy: Any, w: Any, *, slides: Slides, groups: int, sizes: Any) -> Any:
    _, stride, before, _, dilation = zip(*slides, strict=True)
    dx = _by_rank("conv_transpose", dy, w, stride=stride, dilation=dilation, groups=groups)
    for axis, (start, size) in enumerate(zip(before, sizes, strict=True), 2):
        beyond = torch.sym_max(start + size - dx.shape[axis], 0)
        dx = functional.pad(dx, [0, 0] * (dx.ndim - 1 - axis) + [0, beyond]).narrow(
            axis, start, size
        )
    return dx


WINDOWED: dict[str, Callable[..., Any]] = {
    "Convolution": partial(_by_rank, "conv"),
    "ConvolutionTranspose": partial(_by_rank, "conv_transpose"),
    "Convolve": _convolve,
    "ConvolveDataGradient": _data_gradient,
    "MaxPooling": partial(_by_rank, "max_pool"),
    "AveragePooling": _avg_pool,
    "AdaptiveAveragePooling": partial(_by_rank, "adaptive_avg_pool"),
    "Resize": functional.interpolate,
}


def windowed_keywords(node: Node) -> Keywords | None:
    """For the node's function. None if that cannot do it, which leaves it to its formula."""
    (x, *_), (y,), given = node.inputs, node.outputs, dict(node.attributes)
    is_plain = all(v.dtype is y.dtype and all(v.shape[1:]) for v in node.operands)
    if not (y.dtype.is_floating and is_plain):
        return None
    match node.builtin:
        case "Convolution" | "ConvolutionTranspose":
            geometry = map(given.get, ("stride", "padding", "dilation"))
            slides = slides_for(node.inputs[1].shape[2:], *geometry)
            if "output_padding" in given:
                given["output_padding"] = per_axis(
                    given["output_padding"], len(slides), "", least=0
                )
            return _with_geometry(given, slides) if y.size else None
        case "MaxPooling" | "AveragePooling":
            kernel, dilation = given.pop("kernel"), given.get("dilation", 1)
            slides = pool_slides(x, kernel, given["stride"], given["padding"], dilation)
            sizes = zip(slides, x.shape[2:], strict=True)
            if any(2 * s.before > s.kernel or (x.ndim == 5 and s.kernel > n) for s, n in sizes):
                return None
            return _with_geometry(given | {"kernel_size": [s.kernel for s in slides]}, slides)
        case "AdaptiveAveragePooling":
            return {"output_size": y.shape[2:]}
        case "Resize":
            return _interpolation(y.shape[2:], **given)
    return given if x.size and y.size else None


def _with_geometry(keywords: Keywords, slides: Slides) -> Keywords | None:
    _, stride, before, after, dilation = zip(*slides, strict=True)
    if before != after:
        return None
    geometry = {"stride": stride, "padding": before, "dilation": dilation}
    return {name: geometry.get(name, given) for name, given in keywords.items()}


def _interpolation(sizes: Any, *, scale: Any, mode: str, align_corners: bool, **_: Any) -> Keywords:
    how: Keywords = {"mode": mode}
    if mode == "linear":
        how = {"mode": ["", "bi", "tri"][len(sizes) - 1] + mode, "align_corners": align_corners}
    if scale is None:
        return how | {"size": sizes}
    scales = scale if isinstance(scale, list | tuple) else [scale] * len(sizes)
    return how | {"scale_factor": tuple(map(float, scales))}
