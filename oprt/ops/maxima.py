"""The maxima of windows. Their gradient needs only the number of each window's chosen tap."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from oprt.dtypes import DType, index_dtype
from oprt.graph.indexing import Outside
from oprt.graph.ir import Value
from oprt.graph.op import Composite, marked
from oprt.graph.primitives import Pointwise, Typing
from oprt.ops.define import internal
from oprt.ops.pointwise import isnan, maximum, where
from oprt.ops.reductions import reduce_max
from oprt.ops.searching import position_of_best
from oprt.ops.stencils import MOST_UNROLLED
from oprt.ops.views import afresh
from oprt.ops.windowed import (
    Stencils,
    Taps,
    Walk,
    kernel_of,
    overlap_little,
    stages,
    summed,
    taps_in,
    transposed,
    windowed,
)


def window_max(x: Value, stencils: Stencils, labels: Value | None = None) -> tuple[Any, Any]:
    """Each window's first maximum, or last NaN, and the element of `labels` at that position."""
    is_reduced = max(kernel_of(stencils)) > MOST_UNROLLED and overlap_little(stencils)
    steps = (stencils,) if is_reduced else tuple(stages(stencils))
    best, *choices = _maxima(x, stages=steps)
    return best, None if labels is None else _from_chosen(labels, *choices, stages=steps)


@marked("is_worth_saving")
@windowed("WindowMax")
def _maxima(x: Value, *, stages: Any) -> Any:
    """Then each stage's choices. They are stored, or a gradient would read whole windows again."""
    choices = []
    for at, stage in enumerate(stages):
        walk, count = Walk(x.shape, stage), taps_in(stage)
        best, chosen = (_unrolled if walk.is_unrolled else _reduced)(afresh(x) if at else x, walk)
        x = best.astype(x.dtype)
        # Padding is never chosen. Since this reads the maximum, one kernel also gives both.
        is_lowest = ~_overtakes(x, Outside.lowest.number(x.dtype))
        chosen = where(is_lowest, walk.first_inside(), chosen).astype(index_dtype(count))
        choices.append(afresh(_as_byte(chosen) if count <= 256 else chosen))
    return x, *choices


@_maxima.define_gradient
def _(x: Value, dy: Value, *_: Value, stages: Any) -> Any:
    return _to_chosen(dy, *_maxima(x, stages=stages)[1:], stages=stages)


def _unrolled(x: Value, walk: Walk) -> tuple[Any, Any]:
    (first, *rest), kernel = walk, kernel_of(walk.stencils)
    best, chosen = walk.read(x, first, Outside.lowest), 0
    for taps in rest:
        element = walk.read(x, taps, Outside.lowest)
        chosen = where(_overtakes(element, best), walk.number(taps, kernel), chosen)
        best = maximum(best, element)
    return best, chosen


def _reduced(x: Value, walk: Walk) -> tuple[Any, Any]:
    (taps,), axes = walk, walk.tap_axes
    elements = walk.fetched(x, taps, Outside.lowest)
    numbers = walk.number(taps, kernel_of(walk.stencils))
    last_nan = reduce_max(where(isnan(elements), numbers, -1), axes, True)
    first_best = position_of_best(elements, axes, True, largest=True)
    return reduce_max(elements, axes), where(last_nan < 0, first_best, last_nan).reshape(walk.shape)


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


def _widened(chosen: Value) -> Any:
    return chosen.astype(chosen.dtype.widened)


@windowed("ToChosen")
def _to_chosen(*y_and_choices: Value, stages: Any) -> Any:
    """For each element, the sum of y over the windows that chose it."""

    def term(y: Value, chosen: Value, stage: Stencils, walk: Walk, taps: Taps) -> Any:
        is_chosen = walk.read(_widened(chosen), taps) == walk.number(taps, kernel_of(stage))
        return where(is_chosen, walk.read(y, taps), 0)

    (y, *choices), dtype = y_and_choices, y_and_choices[0].dtype
    for at in reversed(range(len(stages))):
        holders = transposed(stages[at])
        wide = y.dtype if taps_in(holders) == 1 else dtype.computed_in
        terms = functools.partial(term, y, choices[at], stages[at])
        y = summed(y.shape, holders, terms, wide if at else dtype)
        y = afresh(y) if at else y
    return y


@windowed("FromChosen")
def _from_chosen(*x_and_choices: Value, stages: Any) -> Any:
    """For each window, the element of x that it chose."""

    def term(x: Value, chosen: Value, walk: Walk, taps: Taps) -> Any:
        number = walk.number(taps, kernel_of(walk.stencils))
        return where(_widened(chosen) == number, walk.read(x, taps), 0)

    x, *choices = x_and_choices
    for at, (stage, chosen) in enumerate(zip(stages, choices, strict=True)):
        x = summed(x.shape, stage, functools.partial(term, afresh(x) if at else x, chosen), x.dtype)
    return x


def _transpose_is(op: Composite, *inputs: Value, stages: Any) -> Any:
    _, *choices, cotangent = inputs
    return op(cotangent, *choices, stages=stages), *[None] * len(choices)


_to_chosen.define_gradient(functools.partial(_transpose_is, _from_chosen))
_from_chosen.define_gradient(functools.partial(_transpose_is, _to_chosen))
