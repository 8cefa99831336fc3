"""Convolution and its two gradients as matmuls over patches.

These formulas say what the ops mean. They run on the CPU, and wherever a GPU's backends decline.
"""

import math
from typing import Any

from oprt.graph.indexing import Outside
from oprt.graph.ir import Value
from oprt.graph.primitives import filled
from oprt.layout import Shape
from oprt.ops.matmul import swapped
from oprt.ops.padding import pad
from oprt.ops.rearranging import flip
from oprt.ops.stencils import Windows
from oprt.ops.views import afresh, channels_first, channels_last
from oprt.ops.windowed import Taps, Walk, sliding_windows, summed, transposed
from oprt.sliding import Slides, places_in

MOST_WIDENING = 8  # Filters for each channel, up to which dy's patches are quicker than col2im.


def convolved(x: Value, w: Value, slides: Slides, groups: int) -> Any:
    places = places_in(x.shape[2:], slides)
    if not (x.size and w.size):
        return filled((len(x), len(w), *places), x.dtype, 0)
    y = _patches(x, slides, groups) @ swapped(_filter_rows(w, groups))
    return channels_first(y.transpose(1, 0, 2).reshape(len(x), *places, len(w)))


def filter_gradient(x: Value, dy: Value, slides: Slides, groups: int) -> Any:
    filters, channels, kernel = dy.shape[1], x.shape[1] // groups, [s.kernel for s in slides]
    if not (x.size and dy.size):
        return filled((filters, channels, *kernel), x.dtype, 0)
    rows = channels_last(dy).reshape(-1, groups, filters // groups).transpose(1, 2, 0)
    return channels_first((rows @ _patches(x, slides, groups)).reshape(filters, *kernel, channels))


def data_gradient(dy: Value, w: Value, slides: Slides, groups: int, sizes: Shape) -> Any:
    if not (dy.size and w.size and all(sizes)):
        return filled((len(dy), w.shape[1] * groups, *sizes), dy.dtype, 0)
    is_a_convolution = all(s.stride == 1 and max(s.before, s.after) < s.extent for s in slides)
    if is_a_convolution and len(w) // groups <= MOST_WIDENING * w.shape[1]:
        return convolved(dy, _mirrored(w, groups), tuple(s.mirrored for s in slides), groups)
    return _col2im(dy, w, slides, groups, sizes)


def _mirrored(w: Value, groups: int) -> Any:
    """The filters of the transposed convolution: reversed, with inputs and outputs swapped."""
    filters, channels, *kernel = w.shape
    grouped = flip(w, range(2, w.ndim)).reshape(groups, filters // groups, channels, *kernel)
    return grouped.swapaxes(1, 2).reshape(groups * channels, filters // groups, *kernel)


def _col2im(dy: Value, w: Value, slides: Slides, groups: int, sizes: Shape) -> Any:
    """The patches' gradients are added where they overlap, and only then rounded."""
    wide, kernel, places = dy.dtype.computed_in, w.shape[2:], dy.shape[2:]
    filters = w.reshape(groups, len(w) // groups, -1).astype(wide)
    patches = swapped(filters) @ dy.reshape(len(dy), *filters.shape[:2], -1).astype(wide)
    patches = afresh(patches.reshape(len(dy), -1, math.prod(kernel), *places))

    def term(walk: Walk, taps: Taps) -> Any:
        return walk.fetched(patches, taps, Outside.zero, walk.number(taps, kernel))

    stencils = transposed(tuple(map(Windows, sizes, places, slides)))
    return summed((*patches.shape[:2], *places), stencils, term, dy.dtype)


def _patches(x: Value, slides: Slides, groups: int) -> Any:
    """For each group, a matrix with a row for each of the result's positions."""
    unpadded = tuple(slide._replace(before=0, after=0) for slide in slides)
    windows = channels_last(sliding_windows(_padded(x, slides), unpadded))
    taps, channels = math.prod(slide.kernel for slide in slides), x.shape[1] // groups
    grouped = windows.reshape(-1, taps, groups, channels).transpose(2, 0, 1, 3)
    return grouped.reshape(groups, -1, taps * channels)


def _padded(x: Value, slides: Slides) -> Any:
    """Stored channels-last, so that the windows are a view, and copied in long runs."""
    widths = [(0, 0), *((slide.before, slide.after) for slide in slides), (0, 0)]
    return channels_first(afresh(pad(channels_last(x), widths)))


def _filter_rows(w: Value, groups: int) -> Any:
    return channels_last(w).reshape(groups, len(w) // groups, -1)
