"""Convolutions and pools."""

import math
from typing import Any

from oprt import ops
from oprt.dtypes import DType
from oprt.errors import ArgumentValueError, Unsupported
from oprt.graph.ir import Value
from oprt.onnx.operators.table import convert_all, converts
from oprt.ops.maxima import window_max
from oprt.ops.pooling import averaged, windows_of
from oprt.ops.views import iota
from oprt.ops.widening import wide
from oprt.ops.windowed import window_sum
from oprt.sliding import Slide, Slides, arguments_of, per_axis, slides_for

SAME = ("SAME_UPPER", "SAME_LOWER")


def _slides(
    x: Value,
    w: Value | None = None,
    *,
    auto_pad: str,
    kernel_shape: Any = None,
    pads: Any = None,
    strides: Any = 1,
    dilations: Any = 1,
) -> Slides:
    """With the padding that `pads` or `auto_pad` gives."""
    kernel = tuple(kernel_shape) if w is None else w.shape[2:]
    if x.ndim - 2 != (rank := len(kernel)) or not rank:
        raise ArgumentValueError(f"x {x.shape} must be (N, C) and an axis for each of {kernel}.")
    if rank > 3:
        raise Unsupported(f"oprt does not support windows along {rank} axes, only 1 to 3.")
    if tuple(kernel_shape or kernel) != kernel:
        raise ArgumentValueError(f"kernel_shape is {kernel_shape}, but the filters' is {kernel}.")
    auto_pad, pads = auto_pad or "NOTSET", pads or [0] * 2 * rank
    if auto_pad not in ("NOTSET", "VALID", *SAME) or (auto_pad != "NOTSET" and any(pads)):
        raise ArgumentValueError(
            f"needs either pads or an auto_pad of VALID, {' or '.join(SAME)}, got {pads} and "
            f"{auto_pad!r}."
        )
    if len(pads) != 2 * rank:
        raise ArgumentValueError(f"needs {2 * rank} pads, got {pads}.")
    pairs = list(zip(pads[:rank], pads[rank:], strict=True))
    slides = slides_for(per_axis(kernel, rank, "the kernel"), strides, pairs, dilations)
    if auto_pad not in SAME:
        return slides
    padded = map(Slide.same, slides, x.shape[2:])
    return tuple(_padded_by(each.before + each.after, each, auto_pad) for each in padded)


def _padded_by(total: int, slide: Slide, auto_pad: str) -> Slide:
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return slide._replace(before=before, after=total - before)


@converts("Conv")
def _conv(x: Value, w: Value, b: Value | None = None, *, group: int, **attributes: Any) -> Any:
    return ops.conv(x, w, b, groups=group, **arguments_of(_slides(x, w, **attributes)))


@converts("ConvTranspose")
def _conv_transpose(
    x: Value,
    w: Value,
    b: Value | None = None,
    *,
    group: int,
    output_padding: Any = 0,
    output_shape: Any = None,
    **attributes: Any,
) -> Any:
    slides, auto_pad = list(_slides(x, w, **attributes)), attributes["auto_pad"]
    extras = list(per_axis(output_padding, len(slides), "output_padding", least=0))
    if output_shape and len(output_shape) not in (len(slides), x.ndim):
        raise ArgumentValueError(f"output_shape needs {len(slides)} sizes, got {output_shape}.")
    for axis, slide in enumerate(slides if output_shape or auto_pad in SAME else ()):
        count = x.shape[2 + axis]
        size = output_shape[axis - len(slides)] if output_shape else count * slide.stride
        excess = (count - 1) * slide.stride + slide.extent + extras[axis] - size
        slides[axis] = _padded_by(max(excess, 0), slide, auto_pad)
        extras[axis] -= min(excess, 0)
        if excess < 0 and (not output_shape or extras[axis] >= max(slide.stride, slide.dilation)):
            raise Unsupported(  # onnx and onnxruntime differ on where the zeros go.
                f"oprt does not support a result of size {size}, which is more than x {x.shape} "
                f"and w {w.shape} reach. Give pads and output_padding instead."
            )
    arguments = arguments_of(tuple(slides))
    return ops.conv_transpose(x, w, b, groups=group, output_padding=tuple(extras), **arguments)


def _pool(x: Value, ceil_mode: int = 0, **attributes: Any) -> tuple[Slides, bool]:
    """Its slides, and whether it is in ceil mode."""
    slides = _slides(x, **attributes)
    if not all(x.shape[2:]) or any(max(s.before, s.after) >= s.extent for s in slides):
        raise Unsupported(f"oprt does not support windows that hold nothing of x {x.shape}.")
    return slides, bool(ceil_mode)


@converts("MaxPool")
def _max_pool(x: Value, *, storage_order: int, output_count: int, **attributes: Any) -> Any:
    slides, ceil_mode = _pool(x, **attributes)
    if output_count == 1:
        kernel = tuple(each.kernel for each in slides)
        return ops.max_pool(x, kernel, ceil_mode=ceil_mode, **arguments_of(slides))
    order = (0, 1, *range(2, x.ndim)[:: -1 if storage_order else 1])
    positions = iota(x.size).reshape([x.shape[axis] for axis in order]).transpose(order)
    y, chosen = window_max(x, windows_of(x, slides, ceil_mode), positions)
    return y, chosen.astype(DType.int64)


@converts("AveragePool")
def _average_pool(x: Value, *, count_include_pad: int, **attributes: Any) -> Any:
    slides, ceil_mode = _pool(x, **attributes)
    overhangs = any(s.places > s.slide.places(s.size) for s in windows_of(x, slides, ceil_mode))
    if count_include_pad and overhangs and any(each.dilation > 1 for each in slides):
        raise Unsupported(
            "oprt does not support a dilated window that runs past the padding, with "
            "count_include_pad: onnx and onnxruntime count it differently. Widen the pads instead."
        )
    return averaged(x, slides, ceil_mode, bool(count_include_pad))


@converts("LpPool")
def _lp_pool(x: Value, *, p: int, **attributes: Any) -> Any:
    windows = windows_of(x, *_pool(x, **attributes))
    return (window_sum(abs(wide(x)) ** p, stencils=windows) ** (1 / p)).astype(x.dtype)


@converts("GlobalLpPool")
def _global_lp_pool(x: Value, *, p: int) -> Any:
    return ((abs(wide(x)) ** p).sum(range(2, x.ndim), True) ** (1 / p)).astype(x.dtype)


convert_all(
    GlobalAveragePool=lambda x: x.mean(range(2, x.ndim), True),
    GlobalMaxPool=lambda x: x.max(range(2, x.ndim), True),
)


@converts("LRN")
def _local_response_norm(x: Value, *, size: int, alpha: float, beta: float, bias: float) -> Any:
    squares = (wide(x) ** 2).reshape(len(x), 1, x.shape[1], math.prod(x.shape[2:]))
    means = ops.avg_pool(squares, (size, 1), stride=1, padding=(((size - 1) // 2, size // 2), 0))
    return (x / (bias + alpha * means.reshape(x.shape)) ** beta).astype(x.dtype)
