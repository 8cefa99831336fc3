"""Sums and maxima over stencils, one for each of an array's last axes, and their gradients.

Up to `MOST_UNROLLED` taps are one pointwise formula, which fuses with its neighbours. Larger
windows are a reduction or, where they overlap much, are taken a few axes at a time.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from oprt.dtypes import DType
from oprt.graph.indexing import Outside
from oprt.graph.ir import Value
from oprt.graph.op import Composite, Op, marked
from oprt.graph.primitives import Pointwise, Reduction, Typing
from oprt.layout import Shape
from oprt.ops.define import internal
from oprt.ops.indexing import fetch
from oprt.ops.pointwise import isnan, maximum, where
from oprt.ops.reductions import reduce_max, reduce_sum
from oprt.ops.stencils import MOST_UNROLLED, Stencil, Tap, Windows, literal_if_small
from oprt.ops.views import afresh, expand
from oprt.sliding import Slide, Slides, places_in
from oprt.transforms.batching import all_batched

Stencils = tuple[Stencil, ...]
Taps = Sequence[Tap]  # One for each stencil.
MOST_READS = 2  # Of each element, for large windows to be reduced all at once.


def sliding_windows(x: Value, slides: Slides) -> Any:
    """(..., *places, *kernel) along x's last axes, with zeros for the padding."""
    first, sizes = x.ndim - len(slides), x.shape[-len(slides) :]
    places = places_in(sizes, slides)
    space = (*x.shape[:first], *places, *(slide.kernel for slide in slides))
    positions = [
        each.position(Tap(space, axis, own_axis=axis + len(slides)))
        for axis, each in enumerate(map(Windows, sizes, places, slides), first)
    ]
    return fetch(x, *positions, axes=(*range(first), *[None] * len(slides)), outside=Outside.zero)


class _Walk:
    """Over the taps of each window. Unless they are unrolled, they lie along leading axes."""

    def __init__(self, shape: Shape, stencils: Stencils) -> None:
        self.stencils, counts = stencils, tuple(each.taps for each in stencils)
        self.shape = (*shape[: -len(stencils)], *(each.places for each in stencils))
        self.is_unrolled = math.prod(counts) <= MOST_UNROLLED
        space = self.shape if self.is_unrolled else counts + self.shape
        self._tap_axes = tuple(range(len(space) - len(shape)))
        self._taps = [
            [Tap(space, axis, number) for number in range(count)]
            if self.is_unrolled
            else [Tap(space, axis, own_axis=at)]
            for at, (axis, count) in enumerate(enumerate(counts, len(space) - len(counts)))
        ]
        self._position = functools.cache(lambda stencil, tap: stencil.position(tap))

    def __iter__(self) -> Iterator[Taps]:
        return itertools.product(*self._taps)

    def read(self, x: Value, taps: Taps, outside: Outside = Outside.zero) -> Any:
        kept = range(len(self._tap_axes), len(self._tap_axes) + x.ndim - len(taps))
        positions = map(self._position, self.stencils, taps)
        found = fetch(x, *positions, axes=(*kept, *[None] * len(taps)), outside=outside)
        return found.astype(x.dtype.computed_in)

    def reduced(self, op: Reduction, term: Callable[[Taps], Any], taps: Taps = ()) -> Any:
        """Each axis's weights multiply a partial result, so that no two are multiplied."""
        if (at := len(taps)) == len(self.stencils):
            return term(taps)
        parts = []
        for tap in self._taps[at]:
            part = self.reduced(op, term, (*taps, tap))
            weight = self.stencils[at].weight(tap, part.dtype)
            parts.append(part if weight is None else part * weight)
        total = functools.reduce(op.join, parts)
        return total if at or self.is_unrolled else op(total, self._tap_axes)

    def number(self, taps: Taps, kernel: Shape) -> Any:
        """In a window of this shape, in row-major order."""
        return _row_major(
            [s.number(tap) for s, tap in zip(self.stencils, taps, strict=True)], kernel
        )

    def first_inside(self, kernel: Shape) -> Any:
        pairs = zip(self.stencils, next(iter(self)), strict=True)
        return _row_major([stencil.first_inside(tap) for stencil, tap in pairs], kernel)


def _row_major(numbers: Sequence[Any], kernel: Shape) -> Any:
    total = numbers[0]
    for number, size in zip(numbers[1:], kernel[1:], strict=True):
        total = total * literal_if_small(size) + number
    return total


def _kernel(stencils: Stencils) -> Shape:
    return tuple(each.taps for each in stencils)


def _transposed(stencils: Stencils) -> Stencils:
    return tuple(each.transposed() for each in stencils)


def _stages(stencils: Stencils) -> list[Stencils]:
    """The last axes come first, so that ties go as in row-major order."""
    reads = math.prod(each.taps * each.places / each.size for each in stencils)
    if reads <= MOST_READS:
        return [stencils]
    cut = len(stencils) - 1
    while cut and math.prod(_kernel(stencils[cut - 1 :])) <= max(MOST_UNROLLED, stencils[-1].taps):
        cut -= 1
    if math.prod(_kernel(stencils[cut:])) == math.prod(_kernel(stencils)):
        return [stencils]
    done = tuple(Windows(each.places, each.places, Slide(1)) for each in stencils[cut:])
    return [stencils[cut:], *(stage + done for stage in _stages(stencils[:cut]))]


def _on_leading_axes(op: Op, batched: Any, *inputs: Value, **attributes: Any) -> Any:
    return op(*all_batched(inputs, batched[: len(inputs)]), **attributes)


def _windowed(name: str) -> Callable[[Callable[..., Any]], Composite]:
    def declare(function: Callable[..., Any]) -> Composite:
        op = internal(Composite, name)(function)
        op.batching_rule = functools.partial(_on_leading_axes, op)
        return op

    return declare


@_windowed("WindowSum")
def window_sum(x: Value, *, stencils: Any, divisor: int = 1) -> Any:
    """Each window's weighted sum over `divisor`, rounded once."""
    total = x
    for at, stage in enumerate(_stages(stencils)):
        walk = _Walk(total.shape, stage)
        # Stored, or the planner would work each stage out again for every tap of the next.
        read = functools.partial(walk.read, afresh(total) if at else total)
        total = expand(walk.reduced(reduce_sum, read), walk.shape)
    return (total if divisor == 1 else total / literal_if_small(divisor)).astype(x.dtype)


@window_sum.define_gradient
def _(x: Value, dy: Value, *, stencils: Stencils, divisor: int) -> Any:
    return window_sum(dy, stencils=_transposed(stencils), divisor=divisor)


def window_max(x: Value, stencils: Stencils, labels: Value | None = None) -> tuple[Any, Any]:
    """Each window's first maximum, or last NaN, and the element of `labels` at that position."""
    for at, stage in enumerate(_stages(stencils)):
        x, chosen = _maximum(afresh(x) if at else x, stencils=stage)
        if labels is not None:
            labels = _picked(afresh(labels) if at else labels, chosen, stencils=stage)
    return x, labels


@marked("is_continuous")
@internal(Composite, "Overtakes")
def _overtakes(x: Value, best: Value) -> Any:
    """Between near ties either answer gives the maximum, so neither operand need be exact."""
    return (x > best) | isnan(x)


_as_byte = Pointwise(
    "AsByte",
    lambda x: Typing((DType.int32,), DType.uint8),
    np.asarray,
    "An integer below 256, to be stored in one byte.",
    cuda="{}",
    instructions=0,
    onnx=lambda x: x,
)


@marked("is_worth_saving")
@_windowed("WindowMax")
def _maximum(x: Value, *, stencils: Any) -> Any:
    """Also the number of the chosen tap, which is all that the gradient needs."""
    walk, kernel = _Walk(x.shape, stencils), _kernel(stencils)
    count, (first, *rest) = math.prod(kernel), walk
    best, chosen = walk.read(x, first, Outside.lowest), walk.first_inside(kernel)
    if walk.is_unrolled:
        for taps in rest:
            element = walk.read(x, taps, Outside.lowest)
            chosen = where(_overtakes(element, best), walk.number(taps, kernel), chosen)
            best = maximum(best, element)
    else:
        elements, number = best, walk.number(first, kernel)
        best = walk.reduced(reduce_max, lambda _: elements)
        is_tie = (elements == best) & (number >= chosen)
        rank = where(isnan(elements), number, where(is_tie, ~number, ~literal_if_small(count)))
        rank = walk.reduced(reduce_max, lambda _: rank)
        chosen = maximum(rank, ~rank)
    chosen = expand(chosen, walk.shape).astype(DType.int32 if count < 2**31 else DType.int64)
    # Stored, as working it out again would read the whole window.
    return best.astype(x.dtype), afresh(_as_byte(chosen) if count < 256 else chosen)


@_maximum.define_gradient
def _(x: Value, dy: Value, _: Value, *, stencils: Stencils) -> Any:
    return _routed(dy, _maximum(x, stencils=stencils)[1], stencils=stencils)


@_windowed("ToChosen")
def _routed(y: Value, chosen: Value, *, stencils: Any) -> Any:
    """For each element, the sum of y over the windows that chose it."""
    walk, kernel = _Walk(y.shape, _transposed(stencils)), _kernel(stencils)

    def term(taps: Taps) -> Any:
        return where(walk.read(chosen, taps) == walk.number(taps, kernel), walk.read(y, taps), 0)

    return expand(walk.reduced(reduce_sum, term), walk.shape).astype(y.dtype)


@_windowed("FromChosen")
def _picked(x: Value, chosen: Value, *, stencils: Any) -> Any:
    """For each window, the element of x that it chose."""
    walk, kernel = _Walk(x.shape, stencils), _kernel(stencils)

    def term(taps: Taps) -> Any:
        is_chosen = chosen.astype(chosen.dtype.widened) == walk.number(taps, kernel)
        return where(is_chosen, walk.read(x, taps), 0)

    return walk.reduced(reduce_sum, term).astype(x.dtype)


_routed.define_gradient(lambda y, chosen, dx, **how: (_picked(dx, chosen, **how), None))
_picked.define_gradient(lambda x, chosen, dy, **how: (_routed(dy, chosen, **how), None))
