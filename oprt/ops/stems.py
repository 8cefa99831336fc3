"""A kernel over a few channels, such as a network's first layer, arranged for tensor cores.

They take a tap's channels eight or more at a time. So each row of a window becomes one pixel's
channels, and the kernel one column wide: 7 x 7 over 3 channels is 7 x 1 over 21 and 11 zeros.
"""

from collections.abc import Callable
from typing import Any

from oprt.graph.ir import Node, Value
from oprt.graph.tracing import decomposing, inline, trace_formula
from oprt.ops.padding import pad
from oprt.ops.pointwise import where
from oprt.ops.views import channels_first, channels_last, iota
from oprt.ops.windowed import sliding_windows
from oprt.sliding import Slide, Slides

FEW_CHANNELS = 8
FEWEST_IN_A_ROW, FEWEST_ELEMENTS = 5, 2**18  # Of a window and of x. With less, a copy costs more.


def convolved(node: Node, x: Value, w: Value) -> Value | None:
    def formula(x: Value, w: Value, slides: Slides) -> Any:
        rows = channels_last(w).reshape(len(w), *w.shape[2:-1], 1, -1)
        widths = [(0, 0)] * (rows.ndim - 1) + [(0, x.shape[1] - rows.shape[-1])]
        return node.op(x, channels_first(pad(rows, widths)), slides=slides, groups=1)

    return _with_rows_as_channels(node, formula, x, w)


def filter_gradient(node: Node, x: Value, dy: Value) -> Value | None:
    """Only for wide rows. On 16 channels cuDNN's is up to three times as slow as on the image."""
    columns = node.outputs[0].shape[-1]
    if columns < FEWEST_IN_A_ROW or columns * x.shape[1] <= 2 * FEW_CHANNELS:
        return None

    def formula(x: Value, dy: Value, slides: Slides) -> Any:
        filters, channels, *kernel = node.outputs[0].shape
        rows = channels_last(node.op(x, dy, slides=slides, groups=1))[..., : kernel[-1] * channels]
        return channels_first(rows.reshape(filters, *kernel, channels))

    return _with_rows_as_channels(node, formula, x, dy)


def _with_rows_as_channels(
    node: Node, formula: Callable[[Value, Value, Slides], Any], x: Value, other: Value
) -> Value | None:
    *outer, across = node.attributes["slides"]
    is_stem = x.shape[1] < FEW_CHANNELS and across.kernel > 2
    is_stem = is_stem and across.kernel * x.shape[1] >= FEWEST_IN_A_ROW
    is_plain = outer and node.attributes["groups"] == across.dilation == 1
    if not (is_stem and is_plain and x.dtype.is_half and x.size >= FEWEST_ELEMENTS):
        return None
    slides, operands = (*outer, Slide(1)), (x, other)
    graph = trace_formula(lambda x, y: [formula(_rows(x, across), y, slides)], operands)
    in_primitives = decomposing(lambda each: each.pointwise or each.op is node.op)
    return inline(graph, operands, in_primitives)[0]


def _rows(x: Value, across: Slide) -> Any:
    """The spare channels are zeros, and not the next pixels, so that no NaN spreads."""
    kernel, stride, before, after = (count * x.shape[1] for count in across[:4])
    channels = max(1 << (kernel - 1).bit_length(), 2 * FEW_CHANNELS)
    flat = channels_last(x).reshape(len(x), *x.shape[2:-1], -1)
    windows = sliding_windows(flat, (Slide(channels, stride, before, after + channels - kernel),))
    return channels_first(where(iota(channels) < kernel, windows, 0))
