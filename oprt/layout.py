"""Shape and stride arithmetic. Strides count elements, not bytes."""

from __future__ import annotations

import functools
import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from oprt.errors import ArgumentTypeError, ArgumentValueError, IndexingError

Shape = tuple[int, ...]
Strides = tuple[int, ...]

MAX_RANK = 16
MAX_ELEMENTS = 2**38  # What one grid of the generated kernels covers, at one element a thread.
INT32_REACH = 2**31 - 2**26  # In elements. It leaves room for the threads that start past the end.
FULL_ALIGNMENT = 16  # The widest access that a kernel makes, in bytes.
WORKSPACE_ALIGNMENT = 256  # What libraries ask of a workspace, and of each array in one.
HEADS_INSIDE = (0, 2, 1, 3)  # Between [batch, heads, length, width] and its like, either way.


class Layout(NamedTuple):
    """Where an array's elements lie. `alignment` divides its address, and is at most 16."""

    strides: Strides
    alignment: int = FULL_ALIGNMENT


class Axis(NamedTuple):
    """One loop over several arrays: its length, and each array's stride."""

    size: int
    strides: Strides


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def rounded_up(count: int, step: int) -> int:
    return ceil_div(count, step) * step


def alignment_of(*byte_offsets: int) -> int:
    return math.gcd(FULL_ALIGNMENT, *byte_offsets)


def as_integers(values: Any, name: str) -> tuple[int, ...]:
    """Read one integer or a sequence of them."""
    try:
        many = isinstance(values, (tuple, list, Sequence)) or getattr(values, "ndim", 0) > 0
        return tuple(map(operator.index, values if many else [values]))
    except TypeError:
        raise ArgumentTypeError(f"{name} must be an integer or several, got {values!r}.") from None


def checked_shape(sizes: Any) -> Shape:
    shape = as_integers(sizes, "shape")
    if shape and min(shape) < 0:
        raise ArgumentValueError(f"shape {shape} has a negative size.")
    if len(shape) > MAX_RANK:
        raise ArgumentValueError(f"rank {len(shape)} is past the limit of {MAX_RANK}.")
    if math.prod(shape) >= MAX_ELEMENTS:
        raise ArgumentValueError(f"shape {shape} is past the limit of 2**38 - 1 elements.")
    return shape


def checked_axes(axes: Any, rank: int) -> tuple[int, ...]:
    """The given axes, in their order, counted from the front."""
    given = as_integers(axes, "axis")
    for axis in given:
        if not -rank <= axis < rank:
            raise ArgumentValueError(f"axis {axis} is out of range for rank {rank}.")
    positive = tuple(axis % rank for axis in given)
    if len(set(positive)) < len(positive):
        raise ArgumentValueError(f"axes {given} name one axis twice.")
    return positive


def checked_permutation(axes: Any, rank: int) -> tuple[int, ...]:
    order = tuple(reversed(range(rank))) if axes is None else checked_axes(axes, rank)
    if len(order) != rank:
        raise ArgumentValueError(f"axes {axes} must name each of the {rank} axes once.")
    return order


def resolved_shape(old: Shape, sizes: Any) -> Shape:
    """The shape that `old` is reshaped to, with a -1 filled in."""
    asked = as_integers(sizes, "shape")
    count, known = math.prod(old), math.prod(size for size in asked if size != -1)
    if -1 in asked and not known:
        raise ArgumentValueError(
            f"cannot reshape {old} to {asked}: beside 0, -1 could be any size."
        )
    fills = asked.count(-1) == 1
    new = checked_shape([count // known if fills and size == -1 else size for size in asked])
    if math.prod(new) != count:
        raise ArgumentValueError(f"cannot reshape {old}, with {count} elements, to {asked}.")
    return new


def padded(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def resized(shape: Shape, axis: int, *sizes: int) -> Shape:
    """`shape`, with these sizes in place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


@functools.lru_cache(maxsize=1024)
def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result = []
    for sizes in zip(*(padded(shape, rank) for shape in shapes), strict=True):
        size, *others = sorted(set(sizes) - {1}) or [1]
        if others:
            listed = " with ".join(map(str, shapes))
            raise ArgumentValueError(
                f"cannot broadcast {listed}: sizes {size} and {others[0]} differ."
            )
        result.append(size)
    return tuple(result)


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, full) for size, full in pairs)


def broadcast_strides(shape: Shape, strides: Strides, rank: int) -> Strides:
    """The strides with which an array is read when it is broadcast to `rank` axes."""
    own = tuple(0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True))
    return (0,) * (rank - len(shape)) + own


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Strides:
    """Strides with no gaps. `order` lists the axes from outermost to innermost."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step *= shape[axis] or 1
    return tuple(strides)


def aligned_strides(shape: Shape, order: Sequence[int], itemsize: int) -> Strides:
    """Dense strides, but for a gap after each row that lets the next one start aligned."""
    sizes, inner = list(shape), next((axis for axis in reversed(order) if shape[axis] > 1), None)
    if inner is not None:
        sizes[inner] += -sizes[inner] % (FULL_ALIGNMENT // itemsize)
    return dense_strides(tuple(sizes), order)


def memory_order(shape: Shape, strides: Strides) -> list[int]:
    """The axes from outermost to innermost. Those that take no room keep their place."""
    real = [axis for axis, size in enumerate(shape) if size > 1 and strides[axis]]
    ranked = iter(sorted(real, key=lambda axis: -abs(strides[axis])))
    return [next(ranked) if axis in real else axis for axis in range(len(shape))]


def same_strides(shape: Shape, first: Strides, second: Strides) -> bool:
    return 0 in shape or all(n == 1 or a == b for n, a, b in zip(shape, first, second, strict=True))


def is_dense(shape: Shape, strides: Strides) -> bool:
    """Whether the elements fill one block of memory, in any order of the axes."""
    return same_strides(shape, strides, dense_strides(shape, memory_order(shape, strides)))


def may_overlap_itself(shape: Shape, strides: Strides) -> bool:
    reach = 0
    for stride, size in sorted((abs(s), n) for n, s in zip(shape, strides, strict=True) if n > 1):
        if stride <= reach:
            return 0 not in shape
        reach += stride * (size - 1)
    return False


def extent(shape: Shape, strides: Strides) -> tuple[int, int]:
    """The lowest element offset, and one past the highest."""
    if 0 in shape:
        return 0, 0
    spans = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return sum(s for s in spans if s < 0), sum(s for s in spans if s > 0) + 1


def collapse(shape: Shape, strides: Sequence[Strides], order: Sequence[int]) -> list[Axis]:
    """The fewest loops, outermost first, that walk the axes in `order` for all the arrays."""
    loops: list[Axis] = []
    for axis in order:
        size, steps = shape[axis], tuple(each[axis] for each in strides)
        if loops and loops[-1].strides == tuple(step * size for step in steps):
            loops[-1] = Axis(loops[-1].size * size, steps)
        elif size != 1:
            loops.append(Axis(size, steps))
    return loops


@functools.lru_cache(maxsize=1024)
def reshaped_strides(shape: Shape, strides: Strides, new: Shape) -> Strides | None:
    """The strides of a reshaped view, or None if it takes a copy."""
    if 0 in shape:
        return dense_strides(new)
    runs = collapse(shape, [strides], range(len(shape)))
    result, left, step = [], 1, 1
    for size in reversed(new):
        if left == 1 and runs:
            left, (step,) = runs.pop()
        if left % size:
            return None
        result.append(step)
        left, step = left // size, step * size
    return tuple(reversed(result))


def is_basic(index: Any) -> bool:
    """Whether it holds no array and no traced integer."""
    if isinstance(index, tuple):
        return all(map(is_basic, index))
    item = index.start if isinstance(index, slice) else index
    return item is None or item is ... or isinstance(item, numbers.Integral)


def parse_index(shape: Shape, index: Any) -> tuple[tuple[range, ...], Shape]:
    """A basic index as one range for each axis, and the shape of the result."""
    items = list(index) if isinstance(index, tuple) else [index]
    spare = len(shape) - sum(item is not None and item is not ... for item in items)
    ellipses = [at for at, item in enumerate(items) if item is ...] or [len(items)]
    if spare < 0 or len(ellipses) > 1:
        raise IndexingError(f"too many indices for shape {shape}.")
    items[ellipses[0] : ellipses[0] + 1] = [slice(None)] * spare
    ranges: list[range] = []
    result: list[int] = []
    for item in items:
        if item is None:
            result.append(1)
            continue
        ranges.append(taken_by(item, shape[len(ranges)]))
        if isinstance(item, slice):
            result.append(len(ranges[-1]))
    return tuple(ranges), tuple(result)


def taken_by(item: Any, size: int) -> range:
    """The positions that an integer or a slice takes along an axis of this size."""
    try:
        if isinstance(item, bool):
            raise TypeError
        taken = range(size)[item]
    except IndexError:
        raise IndexingError(f"index {item} is out of range for size {size}.") from None
    except (TypeError, ValueError):
        raise IndexingError(
            f"an index is made of integers, slices, None and ..., got {item!r}. A traced array "
            "also takes arrays of integers or bool."
        ) from None
    return taken if isinstance(taken, range) else range(taken, taken + 1)


def within(outer: range, inner: range) -> range:
    """The items of `outer` at the positions `inner`."""
    start, step = outer.start + inner.start * outer.step, outer.step * inner.step
    return range(start, start + len(inner) * step, step)


def sliced(strides: Strides, ranges: Sequence[range]) -> tuple[Strides, int]:
    """The strides and the element offset of the view that takes `ranges`."""
    pairs = list(zip(ranges, strides, strict=True))
    offset = sum(taken.start * stride for taken, stride in pairs) if all(ranges) else 0
    steps = tuple(taken.step * stride if len(taken) > 1 else stride for taken, stride in pairs)
    return steps, offset
