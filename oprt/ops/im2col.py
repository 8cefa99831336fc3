"""Convolution and its two gradients as matmuls over patches.

These formulas say what the ops mean. They run on the CPU, and wherever a GPU's backends decline.
"""

import math
from typing import Any

from oprt.graph.ir import Value
from oprt.graph.primitives import filled
from oprt.layout import Shape
from oprt.ops.indexing import concat_pad
from oprt.ops.matmul import swapped
from oprt.ops.rearranging import flip
from oprt.ops.windowed import sliding_windows
from oprt.sliding import Slide, Slides, places_in


def convolved(x: Value, w: Value, slides: Slides, groups: int) -> Any:
    places = places_in(x.shape[2:], slides)
    if not (x.size and w.size):
        return filled((len(x), len(w), *places), x.dtype, 0)
    y = _patches(x, slides, groups) @ swapped(_filter_rows(w, groups))
    return _channels_first(y.transpose(1, 0, 2).reshape(len(x), *places, len(w)))


def filter_gradient(x: Value, dy: Value, slides: Slides, groups: int) -> Any:
    filters, channels, kernel = dy.shape[1], x.shape[1] // groups, [s.kernel for s in slides]
    if not (x.size and dy.size):
        return filled((filters, channels, *kernel), x.dtype, 0)
    rows = _channels_last(dy).reshape(-1, groups, filters // groups).transpose(1, 2, 0)
    return _channels_first((rows @ _patches(x, slides, groups)).reshape(filters, *kernel, channels))


def data_gradient(dy: Value, w: Value, slides: Slides, groups: int, sizes: Shape) -> Any:
    """dy is spread out by the strides, and convolved with the mirrored filters."""
    if not (dy.size and w.size and all(sizes)):
        return filled((len(dy), w.shape[1] * groups, *sizes), dy.dtype, 0)
    shape, windows, kept = [*dy.shape[:2]], [*map(range, dy.shape[:2])], [slice(None)] * 2
    for slide, size, places in zip(slides, sizes, dy.shape[2:], strict=True):
        first = slide.extent - 1
        windows.append(range(first, first + (places - 1) * slide.stride + 1, slide.stride))
        kept.append(slice(slide.before, slide.before + size + first))
        shape.append(max(windows[-1].stop, kept[-1].stop))
    spread = concat_pad(dy, shape=tuple(shape), windows=(tuple(windows),))[tuple(kept)]
    dense = tuple(Slide(slide.kernel, dilation=slide.dilation) for slide in slides)
    return convolved(spread, mirrored(w, groups), dense, groups)


def mirrored(w: Value, groups: int) -> Any:
    """The filters of the transposed convolution: reversed, with inputs and outputs swapped."""
    filters, channels, *kernel = w.shape
    grouped = flip(w, range(2, w.ndim)).reshape(groups, filters // groups, channels, *kernel)
    return grouped.swapaxes(1, 2).reshape(groups * channels, filters // groups, *kernel)


def _patches(x: Value, slides: Slides, groups: int) -> Any:
    """For each group, a matrix with a row for each of the result's positions."""
    windows = _channels_last(sliding_windows(x, slides))
    taps, channels = math.prod(slide.kernel for slide in slides), x.shape[1] // groups
    grouped = windows.reshape(-1, taps, groups, channels).transpose(2, 0, 1, 3)
    return grouped.reshape(groups, -1, taps * channels)


def _filter_rows(w: Value, groups: int) -> Any:
    return _channels_last(w).reshape(groups, len(w) // groups, -1)


def _channels_last(x: Value) -> Any:
    return x.transpose(0, *range(2, x.ndim), 1)


def _channels_first(x: Value) -> Any:
    return x.transpose(0, x.ndim - 1, *range(1, x.ndim - 1))
