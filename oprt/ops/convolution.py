"""Convolution and its transpose, with torch's shapes and defaults."""

import itertools
import math
from typing import Any

from oprt.errors import ArgumentValueError
from oprt.graph.ir import Value, common_dtype
from oprt.graph.op import Composite, marked
from oprt.layout import Shape, checked_shape
from oprt.ops.convolve import convolve, data_gradient
from oprt.ops.define import builtin
from oprt.ops.padding import pad
from oprt.ops.stems import FEW_CHANNELS
from oprt.ops.views import channels_first
from oprt.ops.widening import floating_dtype
from oprt.sliding import Slide, fitted, per_axis, places_in, slides_for


@marked("is_matmul")
@builtin(Composite, "Convolution")
def conv(
    x: Value,
    w: Value,
    b: Value | None = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    """x (N, C, ...) convolved with the filters w (K, C / groups, ...), plus b (K,).

    There are one to three further axes. `stride`, `padding` and `dilation` are one integer, or one
    for each. `padding` may also be "same", "valid", or a pair for each axis.
    """
    _check_operands(x, w, groups, is_transposed=False)
    slides = slides_for(w.shape[2:], stride, padding, dilation)
    if min(places := places_in(x.shape[2:], slides)) < 1:
        padded = tuple(map(Slide.padded, slides, x.shape[2:]))
        raise ArgumentValueError(
            f"the kernel of w {w.shape} spans {tuple(s.extent for s in slides)}, which is larger "
            f"than x {x.shape} with its padding, {padded}."
        )
    x, w = _in_one_dtype(x, w, b)
    slides = fitted(slides, x.shape[2:], places)
    has_few_channels = 0 < x.shape[1] < FEW_CHANNELS <= math.prod(w.shape[1:])
    if groups == 1 and has_few_channels and all(map(_tiles, slides)):
        x, slides = _patches(x, w.shape[2:], places), (Slide(1),) * len(slides)
        w = w.reshape(len(w), x.shape[1], *[1] * len(slides))
    return _plus(convolve(x, w, slides=slides, groups=groups), b)


@marked("is_matmul")
@builtin(Composite, "ConvolutionTranspose")
def conv_transpose(
    x: Value,
    w: Value,
    b: Value | None = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    """The transpose of `conv`, for x (N, C, ...) and w (C, K / groups, ...), plus b (K,).

    `padding` is cut from both ends of the result, and `output_padding` is added at the far end.
    """
    _check_operands(x, w, groups, is_transposed=True)
    slides, places = slides_for(w.shape[2:], stride, padding, dilation), x.shape[2:]
    extras = per_axis(output_padding, len(slides), "output_padding", least=0)
    sizes, reached = list[int](), list[int]()
    for slide, count, extra in zip(slides, places, extras, strict=True):
        if extra >= max(slide.stride, slide.dilation):
            raise ArgumentValueError(
                f"output_padding must be less than the stride or the dilation, got {extras}."
            )
        end = (count - 1) * slide.stride + slide.extent - slide.before
        sizes.append(end - slide.after + extra)
        most = end + slide.stride - 1  # Any more would hold a further window.
        reached.append(min(sizes[-1], most))
    if min(*places, *reached) < 1:
        raise ArgumentValueError(
            f"x {x.shape} and w {w.shape} leave no result once padding {padding} is cut from it."
        )
    x, w = _in_one_dtype(x, w, b)
    slides = fitted(slides, tuple(reached), places)
    y = data_gradient(x, w, slides=slides, groups=groups, sizes=tuple(reached))
    return _plus(_widened(y, checked_shape((*y.shape[:2], *sizes))), b)


def _check_operands(x: Value, w: Value, groups: int, *, is_transposed: bool) -> None:
    filters = "(C, K / groups, ...)" if is_transposed else "(K, C / groups, ...)"
    if not 3 <= x.ndim == w.ndim <= 5:
        way_out = " For one image, use x[None]." if 2 <= x.ndim == w.ndim - 1 else ""
        raise ArgumentValueError(
            f"needs x (N, C, ...) and w {filters}, both of rank 3, 4 or 5, got {x.shape} and "
            f"{w.shape}.{way_out}"
        )
    if not all(w.shape[2:]):
        raise ArgumentValueError(f"the kernel of w {w.shape} has no elements.")
    if groups < 1 or len(w) % groups:
        raise ArgumentValueError(f"groups must divide the first axis of w {w.shape}, got {groups}.")
    if x.shape[1] != (needed := len(w) if is_transposed else w.shape[1] * groups):
        way_out = " If x has its channels last, transpose it." * (x.shape[-1] == needed)
        raise ArgumentValueError(
            f"x {x.shape} has {x.shape[1]} channels, but w {w.shape} with groups={groups} takes "
            f"{needed}. Its axes are {filters}.{way_out}"
        )


def _in_one_dtype(x: Value, w: Value, b: Value | None) -> tuple[Any, Any]:
    dtype = common_dtype(x, w) if b is None else common_dtype(x, w, b)
    dtype = floating_dtype(x.astype(dtype))
    return x.astype(dtype), w.astype(dtype)


def _tiles(slide: Slide) -> bool:
    return slide == Slide(slide.kernel, stride=slide.kernel)


def _patches(x: Value, kernel: Shape, places: Shape) -> Any:
    """Each window becomes one pixel's channels, as in a vision transformer's first layer."""
    pairs = list(zip(places, kernel, strict=True))
    covered = x[..., *(slice(count * size) for count, size in pairs)]
    split = covered.reshape(*x.shape[:2], *itertools.chain(*pairs))
    windows = split.transpose(0, *range(2, split.ndim, 2), *range(1, split.ndim, 2))
    return channels_first(windows.reshape(len(x), *places, x.shape[1] * math.prod(kernel)))


def _widened(y: Value, shape: Shape) -> Any:
    widths = [(0, size - own) for size, own in zip(shape, y.shape, strict=True)]
    return y if y.shape == shape else pad(y, widths)


def _plus(y: Value, b: Value | None) -> Any:
    if b is None:
        return y
    if b.shape != y.shape[1:2]:
        raise ArgumentValueError(f"the bias must have shape {y.shape[1:2]}, got {b.shape}.")
    return y + b.astype(y.dtype).reshape(len(b), *[1] * (y.ndim - 2))
