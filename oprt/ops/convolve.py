"""The three ops that backends see: a convolution, and its gradients for the data and the filters.

Each is linear in both operands, so the gradients of any one are the other two. Axes are logical:
images are (N, C, ...) and filters (K, C / groups, ...), in any memory order. Both operands have
one floating dtype, and the `slides` give just the result's size, with no negative padding.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from oprt.graph.ir import Graph, Node, Value
from oprt.graph.op import Composite
from oprt.graph.tracing import trace_formula
from oprt.layout import INT32_REACH, resized
from oprt.ops import im2col, stems
from oprt.ops.define import internal
from oprt.ops.indexing import concat
from oprt.ops.views import afresh
from oprt.sliding import channels_last_order
from oprt.transforms.batching import all_batched

IMAGES, FILTERS = 1, 0  # The kinds of array, by the axis that the groups divide.
MOST_PATCHES = 2**26  # Elements of those that the formula stores at once.


def _core(name: str, *kinds: int) -> Callable[[Callable[..., Any]], Composite]:
    """`kinds` are those of the two operands and the result."""

    def declare(function: Callable[..., Any]) -> Composite:
        op = internal(Composite, name)(function)
        op.is_matmul = op.ignores_autocast = op.is_worth_saving = op.takes_epilogue = True
        op.is_convolution, op.layout_rule = True, _as_in_torch
        op.decomposition_rule = functools.partial(_in_pieces, kinds)
        op.batching_rule = functools.partial(_on_batch, op, kinds)
        return op

    return declare


def _as_in_torch(*orders: Sequence[int]) -> list[Sequence[int] | None]:
    """Channels-last, if either operand is."""
    is_last = any(order.index(1) > 1 for order in orders)
    return [channels_last_order(len(orders[0])) if is_last else None]


def _patch_elements(node: Node, a: Value, b: Value) -> int:
    """At most. Only at stride 1 may the formula take its patches from the convolution's result."""
    slides = node.attributes["slides"]
    taps = math.prod(slide.kernel for slide in slides)
    if all(slide.stride == 1 for slide in slides):
        return max(a.size, b.size) * taps
    x, y = (b, a) if node.op is data_gradient else (a, b)
    return len(x) * x.shape[1] * math.prod(y.shape[2:]) * taps


def _in_pieces(kinds: Sequence[int], node: Node) -> Graph:
    """Its formula or, if that would be too large, the op itself on pieces of the batch."""
    x, y = (
        v for v, kind in zip((*node.inputs, *node.outputs), kinds, strict=True) if kind == IMAGES
    )
    if (size := max(x.size, y.size)) > INT32_REACH:
        step = len(x) * INT32_REACH // size
    else:
        step = len(x) * MOST_PATCHES // max(_patch_elements(node, x, y), size, 1)
    if len(x) <= (step := max(step, 1)) or not size:
        assert node.body
        return node.body

    def formula(a: Value, b: Value) -> list[Any]:
        cuts = [slice(at, at + step) for at in range(0, len(a), step)]
        if kinds[1] == FILTERS:
            return [concat(*(node.op(a[cut], b, **node.attributes) for cut in cuts))]
        a, wide = afresh(a), a.dtype.computed_in  # Or all the forward pass's patches would be kept.
        own = a.dtype if size > INT32_REACH else wide  # A few vast pieces keep the tensor cores.
        parts = (node.op(a[cut].astype(own), b[cut].astype(own), **node.attributes) for cut in cuts)
        total = functools.reduce(operator.add, (dw.astype(wide) for dw in parts))
        return [total.astype(a.dtype)]

    return trace_formula(formula, node.inputs)


def _on_batch(
    op: Composite, kinds: Sequence[int], batched: Any, a: Value, b: Value, **attributes: Any
) -> Any:
    """A batch of images is more images. Any other batch is more groups."""
    if kinds[1] == FILTERS and not batched[1]:
        y = op(a.reshape(len(a) * a.shape[1], *a.shape[2:]), b, **attributes)
        return y.reshape(*a.shape[:2], *y.shape[1:])

    def joined(x: Any, axis: int) -> Any:
        x = x.swapaxes(0, axis)
        return x.reshape(*x.shape[:axis], size * x.shape[axis + 1], *x.shape[axis + 2 :])

    operands = all_batched((a, b), batched)
    size, axis = len(operands[0]), kinds[2]
    if not size:
        return None
    y = op(*map(joined, operands, kinds), **attributes | {"groups": attributes["groups"] * size})
    parts = y.reshape(resized(y.shape, axis, size, y.shape[axis] // size))
    return parts.swapaxes(0, axis)


@_core("Convolve", IMAGES, FILTERS, IMAGES)
def convolve(x: Value, w: Value, *, slides: Any, groups: int) -> Any:
    return im2col.convolved(x, w, slides, groups)


@_core("ConvolveDataGradient", IMAGES, FILTERS, IMAGES)
def data_gradient(dy: Value, w: Value, *, slides: Any, groups: int, sizes: Any) -> Any:
    """That of an x of these `sizes`. It is also the transposed convolution."""
    return im2col.data_gradient(dy, w, slides, groups, sizes)


@_core("ConvolveFilterGradient", IMAGES, IMAGES, FILTERS)
def filter_gradient(x: Value, dy: Value, *, slides: Any, groups: int) -> Any:
    return im2col.filter_gradient(x, dy, slides, groups)


convolve.simplification_rule = stems.convolved
filter_gradient.simplification_rule = stems.filter_gradient


def filter_gradient_by_convolve(x: Value, dy: Value, *, slides: Any, groups: int) -> Any:
    """For runtimes that lack the op. The batch is summed as channels, and dy is the filters."""
    (batch, channels, *sizes), pairs = x.shape, zip(slides, dy.shape[2:], strict=True)
    images = x.reshape(batch, groups, channels // groups, *sizes).swapaxes(0, 2)
    images = images.reshape(channels // groups, groups * batch, *sizes)
    swapped = tuple(s._replace(kernel=n, stride=s.dilation, dilation=s.stride) for s, n in pairs)
    dw = convolve(
        images, dy.transpose(1, 0, *range(2, dy.ndim)), slides=swapped, groups=groups
    ).swapaxes(0, 1)
    return dw[:, :, *(slice(each.kernel) for each in slides)]


@convolve.define_gradient
def _(x: Value, w: Value, dy: Value, **how: Any) -> Any:
    return data_gradient(dy, w, sizes=x.shape[2:], **how), filter_gradient(x, dy, **how)


@data_gradient.define_gradient
def _(y: Value, w: Value, dx: Value, *, sizes: Any, **how: Any) -> Any:
    return convolve(dx, w, **how), filter_gradient(dx, y, **how)


@filter_gradient.define_gradient
def _(x: Value, y: Value, dw: Value, **how: Any) -> Any:
    return data_gradient(y, dw, sizes=x.shape[2:], **how), convolve(x, dw, **how)
