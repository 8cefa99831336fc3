"""Reading a convolution as a matmul, whose rows are the pixels of the result."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from oprt.backends.contract import Region
from oprt.backends.nvrtc.matmul.problem import (
    ALIGNED,
    MAX_SIZE,
    Factor,
    Im2col,
    Matrix,
    Problem,
    epilogue_of,
    factor_of,
    operands_of,
)
from oprt.errors import Unsupported
from oprt.graph.ir import Node, Value
from oprt.layout import FULL_ALIGNMENT, Shape, Strides, collapse, rounded_up
from oprt.sliding import Slide, Slides, channels_last_order

CONVOLUTIONS = ("Convolve", "ConvolveDataGradient")
STEP = 64  # The channels in one load.
MAX_STRIDE, TMA_BITS = 8, 16  # The axes share those bits, for each corner and for a tap's offset.


class _View(NamedTuple):
    value: Value
    shape: Shape
    strides: Strides
    alignment: int


def is_implicit_matmul(node: Node) -> bool:
    return node.builtin in CONVOLUTIONS and not _obstacle(node)


def channels_last(node: Node) -> Mapping[Value, Sequence[int]]:
    return {x: channels_last_order(x.ndim) for x in (*node.inputs, *node.outputs)}


def read_convolution(region: Region) -> Problem:
    node = region.graph.nodes[0]
    if obstacle := _obstacle(node):
        raise Unsupported(f"its convolution {obstacle}")
    (y,), slides, is_gradient = node.outputs, _slides(node), node.builtin != "Convolve"
    x, w = (_View(value, value.shape, *region.layouts[value]) for value in node.inputs)
    if not is_gradient:
        x, w, slides = _with_taps_as_channels(x, w, slides)
    (images, is_one_matrix), (filters, tap_stride) = _images(x), _filters(w, is_gradient)
    im2col, k = None, x.shape[1]
    if not (is_one_matrix and all(each[:4] == Slide(1)[:4] for each in slides)):
        axes = channels_last_order(len(x.shape))
        # A stride that is never used must still be aligned.
        strides = tuple(x.strides[axis] if x.shape[axis] > 1 else ALIGNED for axis in axes)
        shape = tuple(x.shape[axis] for axis in axes)
        im2col = Im2col(shape, strides, slides, tap_stride, is_gradient)
        k = math.prod(w.shape[2:]) * rounded_up(k, STEP)
    m, n, epilogue = y.size // y.shape[1], y.shape[1], epilogue_of(region, [node])
    operands = operands_of(epilogue, sums=1, columns=1)
    return Problem(region, m, n, k, images, [filters], epilogue, operands, im2col)


def _obstacle(node: Node) -> str | None:
    (x, w), (y,), slides = node.inputs, node.outputs, node.attributes["slides"]
    if not x.dtype.is_half:
        return "takes float16 and bfloat16"
    if node.attributes["groups"] > 1:
        return "takes no groups"
    if x.shape[1] % ALIGNED:
        return f"reads channels in multiples of {ALIGNED}"
    terms = math.prod(w.shape[2:]) * (x.shape[1] + STEP)
    if not (x.size and y.size) or max(*x.shape, *y.shape, y.size // y.shape[1], terms) > MAX_SIZE:
        return f"takes from 1 to {MAX_SIZE:,} pixels and channels"
    most = MAX_STRIDE if node.builtin == "Convolve" else 1
    if any(slide.stride > most for slide in slides):
        return f"takes strides of at most {most} here"
    half = 2 ** (TMA_BITS // len(slides) - 1)
    for slide in _slides(node):
        if slide.extent > 2 * half or not all(-half <= each < half for each in slide.corners):
            return f"takes windows and padding that reach less than {half} elements"
    return None


def _slides(node: Node) -> Slides:
    """A gradient for the data convolves dy with the mirrored filters, and pads the other way."""
    slides: Slides = node.attributes["slides"]
    return slides if node.builtin == "Convolve" else tuple(each.mirrored for each in slides)


def _with_taps_as_channels(x: _View, w: _View, slides: Slides) -> tuple[_View, _View, Slides]:
    """With no padding, a window's row is contiguous, and fills a load better than a pixel does."""
    last, channels = slides[-1], x.shape[1]
    is_contiguous = all((each.strides[1], each.strides[-1]) == (1, channels) for each in (x, w))
    if not (channels % STEP and is_contiguous and last == Slide(last.kernel, last.stride)):
        return x, w, slides

    def joined(view: _View) -> _View:
        count, _, *others, width = view.shape
        return view._replace(
            shape=(count, channels * last.kernel, *others, width - last.kernel + 1)
        )

    return joined(x), joined(w), (*slides[:-1], Slide(1, last.stride))


def _images(x: _View) -> tuple[Factor, bool]:
    """Its pixels by its channels, and whether those pixels are evenly spaced."""
    loops = collapse(x.shape, [x.strides], channels_last_order(len(x.shape))[:-1])
    steps = [loop.strides[0] for loop in loops] or [x.shape[1]]
    if x.strides[1] != 1 or x.alignment < FULL_ALIGNMENT or not all(map(_suits_tma, steps)):
        raise Unsupported("its convolution needs channels-last images, aligned to 16 bytes")
    pixels = math.prod(loop.size for loop in loops)
    matrix = Matrix(x.value, pixels, x.shape[1], steps[-1], 1, x.alignment)
    return Factor(matrix, along_k=True), len(loops) < 2 and matrix.suits_tma


def _filters(w: _View, is_gradient: bool) -> tuple[Factor, int]:
    """The first tap's matrix, and the stride to the next. A gradient sums over w's first axis."""
    matrix = Matrix(w.value, w.shape[0], w.shape[1], w.strides[0], w.strides[1], w.alignment)
    factor = factor_of(matrix.transposed if is_gradient else matrix)
    loops = collapse(w.shape, [w.strides], range(2, len(w.shape)))
    stride = loops[0].strides[0] if loops else ALIGNED
    if not factor or len(loops) > 1 or not _suits_tma(stride):
        raise Unsupported("its convolution needs channels-last filters, aligned to 16 bytes")
    return factor, stride


def _suits_tma(stride: int) -> bool:
    return 0 < stride < 2**39 and stride % ALIGNED == 0
