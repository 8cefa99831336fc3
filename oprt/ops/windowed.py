"""Walks and sums over stencils, one for each of an array's last axes.

Up to `MOST_UNROLLED` taps are one pointwise formula, which fuses with its neighbours. Larger
windows are a reduction or, where they overlap much, are taken a few axes at a time.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from oprt.dtypes import DType
from oprt.graph.indexing import Outside
from oprt.graph.ir import Value
from oprt.graph.op import MAX_OPERANDS, Composite, Op
from oprt.layout import Shape
from oprt.ops.define import internal
from oprt.ops.indexing import concat_pad, fetch
from oprt.ops.reductions import reduce_sum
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


class Walk:
    """Over the taps of each window. Unless they are unrolled, they lie along leading axes."""

    def __init__(self, shape: Shape, stencils: Stencils) -> None:
        self.stencils, counts = stencils, kernel_of(stencils)
        self.shape = (*shape[: -len(stencils)], *(each.places for each in stencils))
        self.is_unrolled = math.prod(counts) <= MOST_UNROLLED
        space = self.shape if self.is_unrolled else counts + self.shape
        self.tap_axes = tuple(range(len(space) - len(shape)))
        self._taps = [
            [Tap(space, axis, number) for number in range(count)]
            if self.is_unrolled
            else [Tap(space, axis, own_axis=at)]
            for at, (axis, count) in enumerate(enumerate(counts, len(space) - len(counts)))
        ]
        self._position = functools.cache(lambda stencil, tap: stencil.position(tap))

    def __iter__(self) -> Iterator[Taps]:
        return itertools.product(*self._taps)

    def fetched(self, x: Value, taps: Taps, outside: Outside, *indices: Any) -> Any:
        """Any `indices` are for further axes of x, before those of the stencils."""
        indices += tuple(map(self._position, self.stencils, taps))
        kept = range(len(self.tap_axes), len(self.tap_axes) + x.ndim - len(indices))
        return fetch(x, *indices, axes=(*kept, *[None] * len(indices)), outside=outside)

    def read(self, x: Value, taps: Taps, outside: Outside = Outside.zero) -> Any:
        return self.fetched(x, taps, outside).astype(x.dtype.computed_in)

    def total(self, term: Callable[[Taps], Any], taps: Taps = ()) -> Any:
        """Each axis's weights multiply a partial result, so that no two are multiplied."""
        if (at := len(taps)) == len(self.stencils):
            return term(taps)
        parts = []
        for tap in self._taps[at]:
            part = self.total(term, (*taps, tap))
            weight = self.stencils[at].weight(tap, part.dtype)
            parts.append(part if weight is None else part * weight)
        total = functools.reduce(operator.add, parts)
        return total if at or self.is_unrolled else reduce_sum(total, self.tap_axes)

    def number(self, taps: Taps, kernel: Shape) -> Any:
        """In a window of this shape, in row-major order."""
        return _row_major(
            [s.number(tap) for s, tap in zip(self.stencils, taps, strict=True)], kernel
        )

    def first_inside(self) -> Any:
        taps = (Tap(self.shape, axis) for axis in range(len(self.shape))[-len(self.stencils) :])
        pairs = zip(self.stencils, taps, strict=True)
        return _row_major(
            [stencil.first_inside(tap) for stencil, tap in pairs], kernel_of(self.stencils)
        )


def _row_major(numbers: Sequence[Any], kernel: Shape) -> Any:
    total = numbers[0]
    for number, size in zip(numbers[1:], kernel[1:], strict=True):
        total = total * literal_if_small(size) + number
    return total


def kernel_of(stencils: Stencils) -> Shape:
    return tuple(each.taps for each in stencils)


def taps_in(stencils: Stencils) -> int:
    return math.prod(kernel_of(stencils))


def transposed(stencils: Stencils) -> Stencils:
    return tuple(each.transposed() for each in stencils)


def overlap_little(stencils: Stencils) -> bool:
    return math.prod(each.taps * each.places / each.size for each in stencils) <= MOST_READS


def stages(stencils: Stencils) -> list[Stencils]:
    """The last axes come first, so that ties go as in row-major order."""
    cut, most = len(stencils) - 1, max(MOST_UNROLLED, stencils[-1].taps)
    while cut and taps_in(stencils[cut - 1 :]) <= most:
        cut -= 1
    if taps_in(stencils[cut:]) == taps_in(stencils):
        return [stencils]
    done = tuple(Windows(each.places, each.places, Slide(1)) for each in stencils[cut:])
    return [stencils[cut:], *(stage + done for stage in stages(stencils[:cut]))]


def summed(
    shape: Shape,
    stencils: Stencils,
    term: Callable[[Walk, Taps], Any],
    dtype: DType,
    divisor: int = 1,
) -> Any:
    """The sum of the terms of each window of an array of this shape, over `divisor`.

    Where strided windows overlap, a thread takes all the phases of a stride. It then loads each
    window once, and has no taps that are out of phase.
    """

    def total(stencils: Stencils) -> Any:
        walk = Walk(shape, stencils)
        found = walk.total(functools.partial(term, walk))
        found = found if divisor == 1 else found / literal_if_small(divisor)
        found = expand(found.astype(dtype), walk.shape)
        is_full = walk.is_unrolled and sum(each.arrays for each in stencils) > MAX_OPERANDS // 2
        return afresh(found) if is_full else found  # Its kernel has no room for later work.

    is_small = 1 < taps_in(stencils) <= MOST_UNROLLED
    phases = [each.phases() for each in stencils] if is_small else []
    if not 1 < math.prod(map(len, phases)) <= MAX_OPERANDS // 2:
        return total(stencils)
    ranges = [[range(size)] for size in shape[: -len(stencils)]]
    for each, parts in zip(stencils, phases, strict=True):
        ranges.append([range(at, each.places, len(parts)) for at in range(len(parts))])
    totals, windows = map(total, itertools.product(*phases)), tuple(itertools.product(*ranges))
    return afresh(concat_pad(*totals, shape=Walk(shape, stencils).shape, windows=windows))


def _on_leading_axes(op: Op, batched: Any, *inputs: Value, **attributes: Any) -> Any:
    return op(*all_batched(inputs, batched[: len(inputs)]), **attributes)


def windowed(name: str) -> Callable[[Callable[..., Any]], Composite]:
    def declare(function: Callable[..., Any]) -> Composite:
        op = internal(Composite, name)(function)
        op.batching_rule, op.keeps_order = functools.partial(_on_leading_axes, op), True
        return op

    return declare


@windowed("WindowSum")
def window_sum(x: Value, *, stencils: Any, divisor: int = 1) -> Any:
    """Each window's weighted sum over `divisor`, rounded once."""

    def reader(x: Value) -> Callable[[Walk, Taps], Any]:
        return lambda walk, taps: walk.read(x, taps)

    dtype, (*earlier, last) = x.dtype, [stencils] if overlap_little(stencils) else stages(stencils)
    for stage in earlier:  # Stored, or it would be worked out again for each tap of the next.
        x = afresh(summed(x.shape, stage, reader(x), dtype.computed_in))
    return summed(x.shape, last, reader(x), dtype, divisor)


@window_sum.define_gradient
def _(x: Value, dy: Value, *, stencils: Stencils, divisor: int) -> Any:
    return window_sum(dy, stencils=transposed(stencils), divisor=divisor)
