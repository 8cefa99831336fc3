"""The three ops that backends see: a convolution, and its gradients for the data and the filters.

Each is linear in both operands, so the gradients of any one are the other two. Axes are logical:
images are (N, C, ...) and filters (K, C / groups, ...), in any memory order. Both operands have
one floating dtype, and the `slides` give just the result's size, with no negative padding.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from oprt.graph.ir import Value
from oprt.graph.op import Composite
from oprt.ops import im2col
from oprt.ops.define import internal
from oprt.transforms.batching import all_batched

IMAGES, FILTERS = 1, 0  # The kinds of array, by the axis that the groups divide.


def _core(name: str, *kinds: int) -> Callable[[Callable[..., Any]], Composite]:
    """`kinds` are those of the two operands and the result."""

    def declare(function: Callable[..., Any]) -> Composite:
        op = internal(Composite, name)(function)
        op.is_matmul = op.ignores_autocast = op.is_worth_saving = op.takes_epilogue = True
        op.is_convolution, op.layout_rule = True, _as_the_images
        op.batching_rule = functools.partial(_on_batch, op, kinds)
        return op

    return declare


def _as_the_images(images: Sequence[int], _: Sequence[int]) -> list[Sequence[int]]:
    return [images]


def _on_batch(
    op: Composite, kinds: Sequence[int], batched: Any, a: Value, b: Value, **attributes: Any
) -> Any:
    """A batch of images is more images. Any other batch is more groups."""
    if kinds[1] == FILTERS and not batched[1]:
        y = op(a.reshape(len(a) * a.shape[1], *a.shape[2:]), b, **attributes)
        return y.reshape(*a.shape[:2], *y.shape[1:])

    def joined(x: Value, axis: int) -> Any:
        x = x.swapaxes(0, axis)
        return x.reshape(*x.shape[:axis], size * x.shape[axis + 1], *x.shape[axis + 2 :])

    operands = all_batched((a, b), batched)
    size, axis = len(operands[0]), kinds[2]
    if not size:
        return None
    y = op(*map(joined, operands, kinds), **attributes | {"groups": attributes["groups"] * size})
    parts = y.reshape(*y.shape[:axis], size, y.shape[axis] // size, *y.shape[axis + 1 :])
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


@convolve.define_gradient
def _(x: Value, w: Value, dy: Value, **how: Any) -> Any:
    return data_gradient(dy, w, sizes=x.shape[2:], **how), filter_gradient(x, dy, **how)


@data_gradient.define_gradient
def _(y: Value, w: Value, dx: Value, *, sizes: Any, **how: Any) -> Any:
    return convolve(dx, w, **how), filter_gradient(dx, y, **how)


@filter_gradient.define_gradient
def _(x: Value, y: Value, dw: Value, **how: Any) -> Any:
    return data_gradient(y, dw, sizes=x.shape[2:], **how), convolve(x, dw, **how)
