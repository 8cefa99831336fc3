"""Taking arrays apart and putting them together."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

from oprt import layout
from oprt.dtypes import DType
from oprt.errors import ArgumentTypeError, ArgumentValueError
from oprt.graph.ir import Node, Value, common_dtype
from oprt.graph.op import Composite, Inferred, Primitive
from oprt.graph.primitives import Concatenation, View, filled
from oprt.graph.tracing import current_trace
from oprt.layout import Shape, as_integers, checked_axes
from oprt.ops.define import builtin, internal
from oprt.ops.pointwise import add
from oprt.ops.views import unsqueeze
from oprt.transforms.batching import all_batched

Ranges = tuple[range, ...]


@internal(View, "Window")
def _window(x: Value, *, ranges: Any) -> Inferred | Value:
    """The elements at one range of each axis."""
    is_whole = ranges == tuple(map(range, x.shape))
    return x if is_whole else Inferred(tuple(map(len, ranges)), x.dtype)


_window.define_strides(lambda x, strides, *, ranges: layout.sliced(strides, ranges))
_window.define_batching(lambda batched, x, *, ranges: _window(x, ranges=(range(len(x)), *ranges)))


@_window.define_gradient
def _(x: Value, dy: Value, *, ranges: Ranges) -> Any:
    return _concat_pad(dy, shape=x.shape, windows=(ranges,))


@internal(Concatenation, "ConcatPad")
def _concat_pad(*parts: Value, shape: Any, windows: Any) -> Inferred:
    return Inferred(shape, parts[0].dtype)


@_concat_pad.define_gradient
def _(*parts_and_dy: Value, shape: Shape, windows: Sequence[Ranges]) -> Any:
    return [_window(parts_and_dy[-1], ranges=ranges) for ranges in windows]


@_concat_pad.define_batching
def _(batched: Any, *parts: Value, shape: Shape, windows: Sequence[Ranges]) -> Any:
    parts = all_batched(parts, batched)
    size = len(parts[0])
    windows = tuple((range(size), *ranges) for ranges in windows)
    return _concat_pad(*parts, shape=(size, *shape), windows=windows)


def _merged_paddings(node: Node, x: Value, y: Value) -> Any:
    """The gradient of several slices adds up their paddings, which seldom overlap."""
    first, second = map(current_trace().producers.get, (x, y))
    if not (first and second and first.op is second.op is _concat_pad):
        return None
    ours, theirs = first.attributes["windows"], second.attributes["windows"]
    may_overlap = any(all(map(_may_meet, a, b)) for a, b in itertools.product(ours, theirs))
    if may_overlap or (x.shape, x.dtype) != (y.shape, y.dtype):
        return None
    return _concat_pad.emit(*first.inputs, *second.inputs, shape=x.shape, windows=ours + theirs)


def _may_meet(a: range, b: range) -> bool:
    if not (a and b):
        return False
    return min(a[0], a[-1]) <= max(b[0], b[-1]) and min(b[0], b[-1]) <= max(a[0], a[-1])


add.simplification_rule = _merged_paddings


def _along(shape: Shape, taken: dict[int, range]) -> Ranges:
    return tuple(taken.get(axis, range(size)) for axis, size in enumerate(shape))


@builtin(Composite, "Slice", by_position=True)
def slice(x: Value, *, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    """x[start:end:step] along each of `axes`, which default to the first ones."""
    starts, ends = as_integers(starts, "starts"), as_integers(ends, "ends")
    axes = checked_axes(range(len(starts)) if axes is None else axes, x.ndim)
    steps = (1,) * len(starts) if steps is None else as_integers(steps, "steps")
    if len({len(starts), len(ends), len(axes), len(steps)}) > 1 or 0 in steps:
        raise ArgumentValueError("needs as many starts, ends, axes and steps, and no step of 0.")
    cuts = zip(axes, starts, ends, steps, strict=True)
    taken = {axis: range(x.shape[axis])[start:end:step] for axis, start, end, step in cuts}
    return _window(x, ranges=_along(x.shape, taken))


@builtin(Composite, "Split", by_position=True)
def split(x: Value, *, sections: Any, axis: int = 0) -> Any:
    """x in a number of equal parts, or cut at the given positions, as by `numpy.split`."""
    (axis,) = checked_axes(axis, x.ndim)
    size, cuts = x.shape[axis], as_integers(sections, "sections")
    if isinstance(sections, int):
        if sections < 1 or size % sections:
            raise ArgumentValueError(f"cannot split size {size} into {sections} equal parts.")
        cuts = tuple(size // sections * part for part in range(1, sections))
    parts = (range(size)[start:end] for start, end in itertools.pairwise((0, *cuts, size)))
    return [_window(x, ranges=_along(x.shape, {axis: part})) for part in parts]


@builtin(Composite, "Concat", by_position=True)
def concat(*arrays: Value, axis: int = 0) -> Any:
    """The arrays, or one list of them, joined along an axis."""
    first, dtype = arrays[0].shape, common_dtype(*arrays)
    (axis,) = checked_axes(axis, len(first))
    for x in arrays:
        if x.ndim != len(first) or any(x.shape[a] != n for a, n in enumerate(first) if a != axis):
            raise ArgumentValueError(f"cannot join {first} and {x.shape} along axis {axis}.")
    edges = [0, *itertools.accumulate(x.shape[axis] for x in arrays)]
    shape = (*first[:axis], edges[-1], *first[axis + 1 :])
    windows = tuple(_along(shape, {axis: range(*span)}) for span in itertools.pairwise(edges))
    return _concat_pad(*(x.astype(dtype) for x in arrays), shape=shape, windows=windows)


@builtin(Composite, "Stack", by_position=True)
def stack(*arrays: Value, axis: int = 0) -> Any:
    """The arrays, or one list of them, joined along a new axis."""
    if len(shapes := list(dict.fromkeys(x.shape for x in arrays))) > 1:
        raise ArgumentValueError(f"needs arrays of one shape, got {shapes[0]} and {shapes[1]}.")
    dtype = common_dtype(*arrays)
    return concat([unsqueeze(x.astype(dtype), axis) for x in arrays], axis)


@builtin(Composite, "Gather", by_position=True)
def gather(x: Value, indices: Value, *, axis: int = 0) -> Any:
    """`numpy.take`. A negative index counts from the end, and one out of range gives NaN, or 0."""
    if indices.dtype not in (DType.int32, DType.int64):
        raise ArgumentTypeError(f"indices must be integers, got {indices.dtype}.")
    (axis,) = checked_axes(axis, x.ndim)
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if not size and indices.size:
        raise ArgumentValueError(f"axis {axis} of shape {x.shape} has no elements to take.")
    table = x.reshape(1, math.prod(before), size, math.prod(after))
    return _take(table, indices.reshape(1, indices.size)).reshape(before + indices.shape + after)


@internal(Primitive, "Take")
def _take(table: Value, indices: Value) -> Inferred:
    """result[b, p, i, q] = table[b, p, indices[b, i], q]."""
    return Inferred((*table.shape[:2], indices.shape[1], table.shape[3]), table.dtype)


@internal(Primitive, "ScatterAdd")
def _scatter_add(rows: Value, indices: Value, *, size: int) -> Inferred | Any:
    """Take's transpose. Rows with one index are added in their order."""
    shape = (*rows.shape[:2], size, rows.shape[3])
    return Inferred(shape, rows.dtype) if rows.size else filled(shape, rows.dtype, 0)


_take.define_gradient(lambda x, at, dy: (_scatter_add(dy, at, size=x.shape[2]), None))
_scatter_add.define_gradient(lambda rows, at, dy, *, size: (_take(dy, at), None))


def _in_one_batch(op: Primitive, batched: Any, *inputs: Value, **attributes: Any) -> Any:
    inputs = all_batched(inputs, batched)
    outer, inner = inputs[0].shape[:2]
    result = op(*(x.reshape(outer * inner, *x.shape[2:]) for x in inputs), **attributes)
    return result.reshape(outer, inner, *result.shape[1:])


@_take.define_batching
def _(batched: Any, table: Value, indices: Value) -> Any:
    if batched[0]:
        return _in_one_batch(_take, batched, table, indices)
    # One table serves all, and must not be copied for each.
    (size, own, count), (_, before, _, after) = indices.shape, table.shape
    rows = _take(table, indices.transpose(1, 0, 2).reshape(own, size * count))
    return rows.reshape(own, before, size, count, after).transpose(2, 0, 1, 3, 4)


_scatter_add.define_batching(functools.partial(_in_one_batch, _scatter_add))
