"""NumPy's rules for what stands between the brackets of `x[...]`.

An item is an integer, a slice, None, `...`, a NumPy array, which is known while tracing, or a value
of the IR, which is not.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from oprt.dtypes import DType, index_dtype
from oprt.errors import ArgumentValueError, IndexingError
from oprt.graph.ir import Scalar, Value
from oprt.graph.registry import builtins
from oprt.graph.tracer.selection import Part, Selection
from oprt.layout import Shape, broadcast_shapes, padded, taken_by
from oprt.settings import this_thread


class Mask(NamedTuple):
    """A traced mask. It broadcasts to a selection, whose last `trailing` axes it does not span."""

    value: Value
    trailing: int

    def guarded(self, x: Value) -> Value:
        """x where it is chosen. A NaN in the gradient of the other elements stops here."""
        if not x.dtype.is_floating or x.weak:
            return x
        chosen: Value = builtins["Where"].emit(self.value, x, 1)
        return chosen


class Subscript(NamedTuple):
    selection: Selection  # With a mask, it has all the elements that the mask may choose.
    is_view: bool
    mask: Mask | None = None


def parse(source: Shape, items: Sequence[Any]) -> Subscript:
    arrays = [item for item in items if isinstance(item, np.ndarray | Value) and _is_array(item)]
    masks = [item for item in arrays if item.dtype == "bool"]
    ellipses = sum(item is ... for item in items)
    spare = len(source) - sum(item is not None for item in items) + ellipses
    spare -= sum(mask.ndim - 1 for mask in masks)
    if spare < 0 or ellipses > 1:
        raise IndexingError(f"too many indices for shape {source}.")
    joint, joint_at = _joint_axes(items, arrays) if arrays else ((), None)

    shape: list[int] = []
    parts: list[Part] = []
    indices: dict[int, Any] = {}  # By the axis of the source.
    joint_end = 0
    for at, item in enumerate(items if ellipses else (*items, ...)):
        if at == joint_at:
            shape += joint
            joint_end = len(shape)
        axis = len(parts)
        if item is None:
            shape.append(1)
        elif item is ... or any(item is mask for mask in masks):
            sizes = source[axis : axis + (spare if item is ... else item.ndim)]
            if item is ...:
                parts += [Part(range(size), along) for along, size in enumerate(sizes, len(shape))]
                shape += sizes
            elif item.shape != sizes:
                raise IndexingError(f"a mask of shape {item.shape} does not match axes of {sizes}.")
            elif isinstance(item, Value):
                parts += [Part(range(n), a) for a, n in enumerate(sizes, joint_end - len(sizes))]
            else:
                parts += [Part(range(1))] * len(sizes)
                indices.update(enumerate(item.nonzero(), axis))
        elif type(item) is slice:
            positions, offset = _sliced(source[axis], item)
            parts.append(Part(positions, len(shape), offset))
            shape.append(len(positions))
        elif isinstance(item, np.ndarray | Value):
            indices[axis] = item
            parts.append(Part(range(1)))
        else:
            parts.append(Part(taken_by(item, source[axis])))

    trailing, may_repeat = len(shape) - joint_end, False
    if indices:
        may_repeat = _add_indices(parts, indices, source, joint, joint_end, trailing)
    selection = Selection(source, tuple(shape), tuple(parts), may_repeat)
    if masks and isinstance(masks[0], Value):
        mask = masks[0].reshape(joint + (1,) * trailing)
        return Subscript(selection, False, Mask(mask, trailing))
    # Integers for all the axes give a number, which is a copy.
    return Subscript(selection, not arrays and bool(shape or ellipses))


def _is_array(item: Any) -> bool:
    """Whether it makes an advanced index. One integer does not."""
    if item.dtype.kind not in "biu":
        raise IndexingError(f"an array in an index holds integers or bool, got {item.dtype}.")
    return bool(item.ndim or item.dtype == "bool")


def _joint_axes(items: Sequence[Any], arrays: list[Any]) -> tuple[Shape, int]:
    """The shape that the arrays broadcast to, and the item in whose place its axes go.

    That is the first of the arrays and integers if they are side by side, or else the very first.
    """
    places = [at for at, x in enumerate(items) if not (x is None or x is ... or type(x) is slice)]
    are_adjacent = places[-1] - places[0] == len(places) - 1
    if any(isinstance(each, Value) and each.dtype is DType.bool_ for each in arrays):
        if len(arrays) > 1 or not are_adjacent:
            raise IndexingError(
                "a traced mask cannot share an index with another array, or with an integer that "
                "is not next to it. Index in two steps, as in x[0][:, mask], or use np.where."
            )
        return arrays[0].shape, places[0]
    shapes = [(int(x.sum()),) if x.dtype == "bool" else x.shape for x in arrays]
    try:
        return broadcast_shapes(*shapes), places[0] if are_adjacent else 0
    except ArgumentValueError as error:
        raise IndexingError(f"the arrays of an index must broadcast: {error}") from None


def _add_indices(
    parts: list[Part], indices: dict[int, Any], source: Shape, joint: Shape, end: int, trailing: int
) -> bool:
    """Put each index in its axis's part, and say whether they may select an element twice."""
    known = {}
    free_axes = {axis for axis, size in enumerate(joint, end - len(joint)) if size != 1}
    for axis, index in indices.items():
        if isinstance(index, np.ndarray):
            if 0 not in joint:
                known[axis] = index = _from_start(index, source[axis])
            part = _evenly_spaced(index, end)
            if part and (part.along is None or part.along in free_axes):
                free_axes.discard(part.along)
                parts[axis] = part
                continue
            index = _captured(index.astype(index_dtype(source[axis]).numpy))
        if not source[axis] and 0 not in joint:
            raise IndexingError(f"axis {axis} of shape {source} has no elements to index.")
        spaced = index.reshape(index.shape + (1,) * trailing) if index.ndim else index
        parts[axis] = Part(range(1), None, spaced)
    if not (free_axes and known):
        return bool(free_axes)
    flat = np.ravel_multi_index(tuple(known.values()), [source[axis] for axis in known])
    return padded(flat.shape, len(joint)) != joint or len(np.unique(flat)) < flat.size


def _from_start(index: np.ndarray[Any, Any], size: int) -> np.ndarray[Any, Any]:
    for extreme in (index.min(), index.max()):
        taken_by(int(extreme), size)
    index = index.astype(np.int64)
    return np.where(index < 0, index + size, index)


def _captured(index: np.ndarray[Any, Any]) -> Value:
    """Once for each content, since a loop uses the same index at each step."""
    known, key = this_thread.trace.closure.traced, (index.shape, index.dtype, index.tobytes())
    if key not in known:
        known[key] = this_thread.trace.capture(index)
    value: Value = known[key]
    return value


def _evenly_spaced(index: np.ndarray[Any, Any], end: int) -> Part | None:
    """A part that needs no array. The index's axes end before axis `end` of the selection."""
    if not index.size or index.size != max(index.shape, default=1):
        return None
    flat, first = index.ravel(), index.item(0)
    if index.size == 1:
        return Part(range(first, first + 1))
    step = int(flat[1]) - first
    if not step or (np.diff(flat) != step).any():
        return None
    along = end - index.ndim + index.shape.index(index.size)
    return Part(range(first, first + step * index.size, step), along)


def _sliced(size: int, item: slice) -> tuple[range, Value | None]:
    """The positions, and the traced offset that they count from."""
    start, stop, step = item.start, item.stop, item.step
    if not (isinstance(start, Value) or isinstance(stop, Value) or isinstance(step, Value)):
        return taken_by(item, size), None
    ends = [end for end in (start, stop) if isinstance(end, Value)]
    if any(end.ndim or end.dtype not in (DType.int32, DType.int64) for end in ends):
        raise IndexingError(f"the ends of a slice are single integers, got {item!r}.")
    length = _difference(stop, start) if len(ends) == 2 else None
    if length is None or isinstance(step, Value):
        raise IndexingError(
            "the length of this slice depends on the data, and so cannot be traced. Write it as "
            "x[p : p + n] with a Python integer n, or mask it: np.where(np.arange(n) < p, x, 0)."
        )
    positions = range(0, length, taken_by(slice(None, None, step), 1).step)
    if positions and abs(positions[-1]) >= size:
        raise IndexingError(f"a slice of length {abs(length)} does not fit in an axis of {size}.")
    return positions, start


def _difference(first: Value, second: Value) -> int | None:
    """first - second, if their sums and multiples show that it is constant."""
    producers, constant = this_thread.trace.producers, 0
    factors = collections.Counter({first: 1})
    factors[second] -= 1
    while factors := collections.Counter({x: factor for x, factor in factors.items() if factor}):
        # The latest first, so that what the two have in common cancels and is not looked into.
        value = max(factors, key=_recency)
        factor, node = factors.pop(value), producers.get(value)
        if (number := _literal(value)) is not None:
            constant += factor * number
            continue
        if node is None or any(x.dtype.is_floating for x in node.inputs):
            return None
        numbers = list(map(_literal, node.inputs))
        if node.builtin == "Mul" and numbers != [None, None]:
            slopes: Sequence[int] = (numbers[1], 0) if numbers[1] is not None else (0, numbers[0])
        elif (slopes := _SLOPES.get(node.builtin, ())) == ():
            return None
        for x, slope in zip(node.inputs, slopes, strict=True):
            factors[x] += factor * slope
    return constant


_SLOPES = {"Add": (1, 1), "Sub": (1, -1), "Neg": (-1,), "Identity": (1,)}


def _recency(value: Value) -> Any:
    return np.inf if isinstance(value, Scalar) else value.key  # An array's is a serial number.


def _literal(value: Value) -> Any:
    return int(value.evaluate(())) if isinstance(value, Scalar) and value.literal else None
