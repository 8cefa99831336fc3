"""Max, average and adaptive pooling, with torch's shapes and defaults."""

import math
from typing import Any

import numpy as np

from oprt.errors import ArgumentValueError
from oprt.graph.ir import Value
from oprt.graph.op import Composite
from oprt.layout import Shape, as_integers, checked_shape
from oprt.ops.define import builtin
from oprt.ops.maxima import window_max
from oprt.ops.reductions import reduce_mean
from oprt.ops.stencil_tables import tabulated
from oprt.ops.stencils import Stencil, Windows
from oprt.ops.widening import floating
from oprt.ops.windowed import Stencils, window_sum
from oprt.sliding import Slide, Slides, per_axis, slides_for


@builtin(Composite, "MaxPooling", by_position=True)
def max_pool(
    x: Value,
    *,
    kernel: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Any:
    """The maximum of each window of x (N, C, ...), or NaN. The first of a tie gets the gradient.

    The arguments are as for `conv`, but `stride` defaults to `kernel`. With `ceil_mode`, the last
    window may run past the end.
    """
    slides = pool_slides(x, kernel, stride, padding, dilation)
    return window_max(x, windows_of(x, slides, ceil_mode))[0]


@builtin(Composite, "AveragePooling", by_position=True)
def avg_pool(
    x: Value,
    *,
    kernel: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Any:
    """The mean of each window of x (N, C, ...), with arguments as for `max_pool`.

    The padding counts as zeros, or without `count_include_pad` does not count.
    """
    return averaged(x, pool_slides(x, kernel, stride, padding, 1), ceil_mode, count_include_pad)


@builtin(Composite, "AdaptiveAveragePooling", by_position=True)
def adaptive_avg_pool(x: Value, *, size: Any) -> Any:
    """The means of windows that cover x (N, C, ...), of which each axis has `size`.

    That is one integer, or one for each axis. None keeps an axis as it is.
    """
    if isinstance(size, list | tuple) and len(size) == x.ndim - 2:
        size = [own if new is None else new for new, own in zip(size, x.shape[2:], strict=True)]
    stencils = adaptive_windows(x, for_each_axis(x, size, "size"), are_means=True)
    return _mean(x, stencils, math.prod(s.taps for s in stencils if isinstance(s, Windows)))


def spatial_sizes(x: Value) -> Shape:
    if not 3 <= x.ndim <= 5:
        raise ArgumentValueError(f"needs x (N, C, ...) of rank 3, 4 or 5, got {x.shape}.")
    if not all(x.shape[2:]):
        raise ArgumentValueError(f"only the first two axes of x may be empty, got {x.shape}.")
    return x.shape[2:]


def for_each_axis(x: Value, values: Any, name: str) -> Shape:
    rank, count = len(spatial_sizes(x)), len(as_integers(values, name))
    if count not in (1, rank):
        way_out = " For one image, use x[None]." if count == rank + 1 else ""
        raise ArgumentValueError(
            f"x {x.shape} has {rank} axes after (N, C), but {name} is {values!r}.{way_out}"
        )
    return per_axis(values, rank, name)


def pool_slides(x: Value, kernel: Any, stride: Any, padding: Any, dilation: Any) -> Slides:
    kernel = for_each_axis(x, kernel, "kernel")
    slides = slides_for(kernel, kernel if stride is None else stride, padding, dilation)
    if any(max(each.before, each.after) >= each.extent for each in slides):
        raise ArgumentValueError(
            f"padding must be less than the {tuple(each.extent for each in slides)} that a window "
            f"spans, or one would hold nothing of x {x.shape}. Got {padding!r}."
        )
    return slides


def windows_of(x: Value, slides: Slides, ceil_mode: bool) -> tuple[Windows, ...]:
    """Along x's last axes. In `ceil_mode`, one may run past the padding, but not start in it."""
    windows, sizes = [], x.shape[-len(slides) :]
    for slide, size in zip(slides, sizes, strict=True):
        places = slide.places(size + (slide.stride - 1) * ceil_mode)
        places -= ceil_mode and (places - 1) * slide.stride >= slide.before + size
        if places < 1:
            padded = tuple(map(Slide.padded, slides, sizes))
            raise ArgumentValueError(
                f"a window spans {tuple(each.extent for each in slides)}, which is larger than "
                f"x {x.shape} with its padding, {padded}."
            )
        windows.append(Windows(size, places, slide))
    return tuple(windows)


def averaged(x: Value, slides: Slides, ceil_mode: bool, count_include_pad: bool) -> Any:
    stencils, divisor = list[Stencil](), 1
    for each in windows_of(x, slides, ceil_mode):
        size, places, slide = each.size, each.places, each.slide
        counted = range(-slide.before, size + slide.after) if count_include_pad else range(size)
        last = (places - 1) * slide.stride + slide.extent - 1 - slide.before
        are_alike = -slide.before in counted and last in counted
        stencils.append(each if are_alike else Windows(size, places, slide, counted))
        divisor *= slide.kernel if are_alike else 1
    return _mean(x, tuple(stencils), divisor)


def adaptive_windows(x: Value, counts: Shape, *, are_means: bool = False) -> Stencils:
    """Those of unequal lengths are weighted if they `are_means`."""

    def along(size: int, places: int) -> Stencil:
        if size % places == 0:
            return Windows(size, places, Slide(size // places, size // places))
        edges = np.arange(places + 1)[:, None] * size
        starts, ends = edges[:-1] // places, -(-edges[1:] // places)
        positions = starts + np.arange((ends - starts).max())
        return tabulated(size, positions, (positions < ends) / (ends - starts) ** int(are_means))

    checked_shape((*x.shape[: -len(counts)], *counts))
    return tuple(map(along, x.shape[-len(counts) :], counts))


def _mean(x: Value, stencils: Stencils, divisor: int) -> Any:
    x, rank = floating(x), len(stencils)
    wholes = [(1, Slide(size)) for size in x.shape[-rank:]]
    if wholes == [(s.places, s.slide._replace(stride=1)) for s in stencils if type(s) is Windows]:
        return reduce_mean(x, range(-rank, 0), keepdims=True)
    return window_sum(x, stencils=stencils, divisor=divisor)
