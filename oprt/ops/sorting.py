"""Sorting, and the few smallest or largest elements. One primitive does both."""

from typing import Any, Literal

from oprt.dtypes import DType
from oprt.errors import ArgumentValueError
from oprt.graph.ir import Node, Value
from oprt.graph.op import Composite, Inferred, Primitive, marked
from oprt.graph.primitives import filled
from oprt.graph.tracing import current_trace
from oprt.layout import resized, within
from oprt.ops import indexing
from oprt.ops.define import builtin, internal
from oprt.ops.scans import along_one_axis

MAX_LENGTH = 2**31 - 2**16  # Kernels count positions in int32, and pad a row to whole tiles.
MOST_SELECTED = 2048  # A window that reaches no further into a sort is worth selecting alone.

Kind = Literal[None, "stable", "quicksort", "mergesort", "heapsort"]


@marked("is_step")
@marked("is_worth_saving")
@internal(Primitive, "SortWithPositions")
def sort_with_positions(
    x: Value,
    *,
    axis: int,
    descending: bool = False,
    kept: Any = None,
    key_bits: int | None = None,
    index_dtype: Any = DType.int32,
) -> list[Inferred]:
    """x's elements in order, and where each came from. Ties keep their order, and NaN is largest.

    `kept` is the range of that order to give, which begins or ends with it. Integers that all lie
    in [0, 2**key_bits) take fewer passes.
    """
    if (length := x.shape[axis]) > MAX_LENGTH:
        raise ArgumentValueError(f"cannot sort {length:,} elements. The limit is {MAX_LENGTH:,}.")
    axis, kept = axis % x.ndim, range(length) if kept is None else kept
    shape = resized(x.shape, axis, len(kept))
    return [Inferred(shape, x.dtype, {"axis": axis, "kept": kept}), Inferred(shape, index_dtype)]


@sort_with_positions.define_gradient
def _(x: Value, dy: Value, _: Value, *, axis: int, **attributes: Any) -> Any:
    positions = sort_with_positions(x, axis=axis, **attributes)[1]
    axes = indexing.elements_along(axis, x.ndim)
    return indexing.store(filled(x.shape, x.dtype, 0), dy, positions, axes=axes)


@sort_with_positions.define_batching
def _(batched: Any, x: Value, *, axis: int, **attributes: Any) -> Any:
    return sort_with_positions(x, axis=axis + 1, **attributes)


@builtin(Composite, "Sort", by_position=True)
def sort(x: Value, *, axis: Any = -1, kind: Kind = None, stable: bool | None = None) -> Any:
    """x in ascending order, with NaN last. Every kind is stable. With no axis, x is flattened."""
    x, axis = along_one_axis(x, axis)
    return sort_with_positions(x, axis=axis, index_dtype=DType.int64)[0]


@builtin(Composite, "ArgSort", by_position=True)
def argsort(x: Value, *, axis: Any = -1, kind: Kind = None, stable: bool | None = None) -> Any:
    """The positions, as int64, from which `sort` takes its elements."""
    x, axis = along_one_axis(x, axis)
    return sort_with_positions(x, axis=axis, index_dtype=DType.int64)[1]


@builtin(Composite, "TopK", by_position=True)
def topk(x: Value, *, k: int, axis: Any = -1, largest: bool = True) -> Any:
    """The k largest or smallest elements, best first, and their positions as int64.

    Of equal elements, the earlier comes first. NaN is the largest.
    """
    x, axis = along_one_axis(x, axis)
    if not 0 <= k <= x.shape[axis]:
        raise ArgumentValueError(
            f"k must be from 0 to {x.shape[axis]}, the size of axis {axis} of {x.shape}, got {k}."
        )
    return sort_with_positions(
        x, axis=axis, descending=largest, kept=range(k), index_dtype=DType.int64
    )


def _simpler_window(node: Node, x: Value) -> Value | None:
    """A window of a window is one, so that a sort is found however far back it is."""
    ranges, source = node.attributes["ranges"], current_trace().producers.get(x)
    if not (source and all(ranges)):
        return None
    if source.op is not node.op:
        return _selected(x, ranges)
    x, ranges = source.inputs[0], tuple(map(within, source.attributes["ranges"], ranges))
    selected = _selected(x, ranges)
    return indexing.window.emit(x, ranges=ranges) if selected is None else selected


def _selected(x: Value, ranges: indexing.Ranges) -> Value | None:
    """A window near either end of a sort, as in `argsort(x)[::-1][:10]`, needs only that end."""
    source = current_trace().producers.get(x)
    if not (source and source.op is sort_with_positions):
        return None
    axis = source.attributes["axis"]
    length, wanted = source.inputs[0].shape[axis], within(source.attributes["kept"], ranges[axis])
    low, high = sorted((wanted[0], wanted[-1]))
    reach = min(high + 1, length - low)
    if reach > len(wanted):  # So that a loop over `order[:, i]` shares a few selections.
        reach = 1 << (reach - 1).bit_length()
    if reach > min(MOST_SELECTED, x.shape[axis] // 2):
        return None
    kept = range(reach) if high < reach else range(length - reach, length)
    with current_trace().instead_within(source.origin):
        results = source.op.emit(*source.inputs, **{**source.attributes, "kept": kept})
    ranges = (*ranges[:axis], within(range(-kept.start, length), wanted), *ranges[axis + 1 :])
    window: Value = indexing.window.emit(results[source.outputs.index(x)], ranges=ranges)
    return window


indexing.window.simplification_rule = _simpler_window
