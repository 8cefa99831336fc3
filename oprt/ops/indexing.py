"""Taking arrays apart and putting them together."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from oprt import layout
from oprt.dtypes import DType, index_dtype
from oprt.errors import ArgumentTypeError, ArgumentValueError
from oprt.graph.indexing import Gather, Outside, Scatter, Update, indexed_shape
from oprt.graph.ir import Node, Value, common_dtype
from oprt.graph.op import Composite, Inferred, Op
from oprt.graph.primitives import Concatenation, View, filled
from oprt.graph.registry import builtins
from oprt.graph.tracing import current_trace, repeat
from oprt.layout import Shape, as_integers, checked_axes, padded, resized
from oprt.ops.define import builtin, internal
from oprt.ops.pointwise import identity, where
from oprt.ops.views import expand, size_at_launch, unsqueeze
from oprt.transforms.autodiff import pull_back
from oprt.transforms.batching import aligned, all_batched

Ranges = tuple[range, ...]
Axes = tuple[int | None, ...]


def ranges_over(shape: Shape, taken: Mapping[int, range] = {}) -> Ranges:
    """All of each axis, but for those of which only a range is `taken`."""
    return tuple(taken.get(axis, range(size)) for axis, size in enumerate(shape))


@internal(View, "Window")
def window(x: Value, *, ranges: Any) -> Inferred | Value:
    """The elements at one range of each axis."""
    is_whole = ranges == ranges_over(x.shape)
    return x if is_whole else Inferred(tuple(map(len, ranges)), x.dtype)


window.define_strides(lambda x, strides, *, ranges: layout.sliced(strides, ranges))
window.define_batching(lambda batched, x, *, ranges: window(x, ranges=(range(len(x)), *ranges)))


@window.define_gradient
def _(x: Value, dy: Value, *, ranges: Ranges) -> Any:
    return concat_pad(dy, shape=x.shape, windows=(ranges,))


@internal(Concatenation, "ConcatPad")
def concat_pad(*parts: Value, shape: Any, windows: Any) -> Inferred:
    return Inferred(shape, parts[0].dtype)


def _only_part(node: Node, *parts: Value) -> Value | None:
    """Where the others are empty, as a cache is at first."""
    whole = ranges_over(node.outputs[0].shape)
    pairs = zip(parts, node.attributes["windows"], strict=True)
    return next((part for part, ranges in pairs if ranges == whole and part.size), None)


concat_pad.simplification_rule = _only_part


@concat_pad.define_gradient
def _(*parts_and_dy: Value, shape: Shape, windows: Sequence[Ranges]) -> Any:
    return [window(parts_and_dy[-1], ranges=ranges) for ranges in windows]


@concat_pad.define_batching
def _(batched: Any, *parts: Value, shape: Shape, windows: Sequence[Ranges]) -> Any:
    parts = all_batched(parts, batched)
    size = len(parts[0])
    windows = tuple((range(size), *ranges) for ranges in windows)
    return concat_pad(*parts, shape=(size, *shape), windows=windows)


@internal(Update, "Update")
def update(x: Value, y: Value, *, ranges: Any) -> Inferred | Any:
    """x after `x[ranges] = y`. Both have one dtype."""
    if not all(ranges):
        return x
    is_whole = ranges == ranges_over(x.shape)
    return expand(y.astype(x.dtype), x.shape) if is_whole else Inferred(x.shape, x.dtype)


@update.define_gradient
def _(x: Value, y: Value, dy: Value, *, ranges: Ranges) -> Any:
    replaced = identity(window(dy, ranges=ranges))  # Copied first, so that dy can be overwritten.
    return update(dy, filled((), dy.dtype, 0), ranges=ranges), replaced


@update.define_batching
def _(batched: Any, x: Value, y: Value, *, ranges: Ranges) -> Any:
    x = all_batched((x, y), batched)[0]
    return update(x, *aligned([y], batched[1:], len(ranges)), ranges=(range(len(x)), *ranges))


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
    return window(x, ranges=ranges_over(x.shape, taken))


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
    return [window(x, ranges=ranges_over(x.shape, {axis: part})) for part in parts]


@builtin(Composite, "Concat", by_position=True)
def concat(*arrays: Value, axis: int = 0) -> Any:
    """The arrays, or one list of them, joined along an axis."""
    first, dtype = arrays[0].shape, common_dtype(*arrays)
    (axis,) = checked_axes(axis, len(first))
    for x in arrays:
        if x.ndim != len(first) or any(x.shape[a] != n for a, n in enumerate(first) if a != axis):
            raise ArgumentValueError(f"cannot join {first} and {x.shape} along axis {axis}.")
    edges = [0, *itertools.accumulate(x.shape[axis] for x in arrays)]
    shape = resized(first, axis, edges[-1])
    windows = tuple(ranges_over(shape, {axis: range(*span)}) for span in itertools.pairwise(edges))
    return concat_pad(*(x.astype(dtype) for x in arrays), shape=shape, windows=windows)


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
    require_integers(indices)
    (axis,) = checked_axes(axis, x.ndim)
    if not x.shape[axis] and indices.size:
        raise ArgumentValueError(f"axis {axis} of shape {x.shape} has no elements to take.")
    index, axes = slices_at(x, indices, axis)
    return take(x, index, axes=axes)


def require_integers(indices: Value) -> None:
    if indices.dtype not in (DType.int32, DType.int64):
        raise ArgumentTypeError(f"indices must be integers, got {indices.dtype}.")


def elements_along(axis: int, rank: int) -> Axes:
    """The axes with which `take` reads single elements, as `take_along_axis` does."""
    return tuple(None if at == axis else at for at in range(rank))


def slices_at(x: Value, indices: Value, axis: int) -> tuple[Any, Axes]:
    """The index and the axes with which `take` reads whole slices."""
    after = range(axis + indices.ndim, indices.ndim + x.ndim - 1)
    index = indices.reshape((1,) * axis + indices.shape + (1,) * len(after))
    return index, (*range(axis), None, *after)


@internal(Gather, "Index")
def take(x: Value, *indices: Value, axes: Any) -> Inferred:
    """x at the positions in `indices`, which broadcast to the result.

    `axes` has an entry for each axis of x: None where the next of the indices gives the position,
    or else the axis of the result that it runs along. So `take(x, i, axes=(0, None))[a, b]` is
    `x[a, i[a, b]]`. A negative index counts from the end, and one out of range gives NaN, or 0.
    """
    return Inferred(indexed_shape(x, indices, axes), x.dtype, {"axes": tuple(axes)})


@internal(Gather, "Fetch")
def fetch(x: Value, *indices: Value, axes: Any, outside: Any) -> Inferred:
    """As `take`, but a negative index is out of range too. There it gives what `outside` says."""
    return Inferred(indexed_shape(x, indices, axes), x.dtype, {"axes": tuple(axes)})


def fetched_by_take(x: Value, *indices: Value, axes: Axes, outside: Outside) -> Any:
    taken = take(x, *indices, axes=axes)
    sizes = (size for size, axis in zip(x.shape, axes, strict=True) if axis is None)
    for index, size in zip(indices, sizes, strict=True):
        taken = where((index >= 0) & (index < size_at_launch(size)), taken, outside.number(x.dtype))
    return taken.astype(x.dtype)


@fetch.define_gradient
def _(x: Value, *indices_and_dy: Value, **how: Any) -> Any:
    *indices, dy = indices_and_dy
    (dx,) = pull_back(lambda x: fetched_by_take(x, *indices, **how), (x,), dy)
    return dx, *[None] * len(indices)


def _before_widening(node: Node, x: Value, *indices: Value) -> Value | None:
    """Take from the narrow array that x is a view of a cast of, so that x need not be stored."""
    producers, views = current_trace().producers, []
    while (producer := producers.get(x)) and isinstance(producer.op, View):
        views.append(producer)
        (x,) = producer.inputs
    if not (producer and producer.builtin == "Cast" and x.dtype.itemsize > 2):
        return None
    source = producer.inputs[0]
    is_zero_filled_byte = source.dtype is DType.uint8 and Outside.of(node) is Outside.zero
    if not (is_zero_filled_byte or (x.dtype.is_floating and source.dtype.is_half)):
        return None
    for view in reversed(views):
        (source,) = repeat(view, (source,))
    taken: Value = repeat(node, (source, *indices))[0].astype(x.dtype)
    return taken


take.simplification_rule = fetch.simplification_rule = _before_widening


@internal(Scatter, "Store")
def store(x: Value, values: Value, *indices: Value, axes: Any) -> Inferred:
    """x with `values` where `take` would read. No index repeats; one out of range is dropped."""
    return Inferred(x.shape, x.dtype, {"axes": tuple(axes)})


@take.define_gradient
def _(x: Value, *indices_and_dy: Value, axes: Axes) -> Any:
    *indices, dy = indices_and_dy
    dx = builtins["AddAt"](filled(x.shape, x.dtype, 0), dy, *indices, axes=axes)
    return dx, *[None] * len(indices)


@store.define_gradient
def _(x: Value, values: Value, *indices_and_dy: Value, axes: Axes) -> Any:
    *indices, dy = indices_and_dy
    written = take_or_zero(dy, *indices, axes=axes)
    return store(dy, filled((), dy.dtype, 0), *indices, axes=axes), written, *[None] * len(indices)


def take_or_zero(x: Value, *indices: Value, axes: Axes) -> Any:
    taken = take(x, *indices, axes=axes)
    sizes = (size for size, axis in zip(x.shape, axes, strict=True) if axis is None)
    for index, size in zip(indices, sizes, strict=True):
        index = index.astype(index_dtype(size, index.dtype))
        end = size_at_launch(size)
        taken = where((index >= -end) & (index < end), taken, 0)
    return taken


def _on_batch(batched: Any, others: Sequence[Value], axes: Axes) -> Any:
    """The inputs after x, and the axes, for a result that has the batch's axis in front."""
    ranks = [each.ndim - flag for each, flag in zip(others, batched[1:], strict=True)]
    rank = max([*ranks, *(axis + 1 for axis in axes if axis is not None)], default=0)
    shifted = tuple(None if axis is None else axis + 1 for axis in axes)
    others = [
        each.reshape(padded(each.shape, rank + 1)) if each.ndim else each
        for each in aligned(others, batched[1:], rank)
    ]
    return others, (0, *shifted) if batched[0] else shifted


def _read_batch(op: Op, batched: Any, x: Value, *indices: Value, axes: Axes, **how: Any) -> Any:
    indices, axes = _on_batch(batched, indices, axes)
    return op(x, *indices, axes=axes, **how)


take.define_batching(functools.partial(_read_batch, take))
fetch.define_batching(functools.partial(_read_batch, fetch))


def write_batch(op: Op, batched: Any, x: Value, *others: Value, axes: Axes) -> Any:
    """The batching rule of `store` and the like."""
    x = all_batched((x, *others), batched)[0]
    others, axes = _on_batch([True, *batched[1:]], others, axes)
    return op(x, *others, axes=axes)


store.define_batching(functools.partial(write_batch, store))
