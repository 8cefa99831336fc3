"""NumPy's ways to rearrange an array, as windows and concats wherever those will do.

Their accesses are affine, so kernels read whole packs, and their gradients need no scatter.
"""

from typing import Any

import numpy as np

from oprt.errors import ArgumentValueError
from oprt.graph.ir import Value
from oprt.graph.op import Composite
from oprt.graph.primitives import filled
from oprt.layout import as_integers, checked_axes, checked_shape, padded, resized
from oprt.ops.define import builtin
from oprt.ops.indexing import concat, elements_along, gather, require_integers, take
from oprt.ops.pointwise import where
from oprt.ops.scans import along_one_axis
from oprt.ops.views import expand, positions, size_at_launch, unsqueeze


def along(x: Value, axis: int, index: int | slice) -> Any:
    return x[(*[slice(None)] * checked_axes(axis, x.ndim)[0], index)]


@builtin(Composite, "Flip", by_position=True)
def flip(x: Value, *, axis: Any = None) -> Any:
    """x, reversed along the given axes, or all."""
    axes = range(x.ndim) if axis is None else checked_axes(axis, x.ndim)
    return x[tuple(slice(None, None, -1 if at in axes else 1) for at in range(x.ndim))]


@builtin(Composite, "Roll", by_position=True)
def roll(x: Value, *, shift: Any, axis: Any = None) -> Any:
    """x, shifted along each axis. What leaves at one end enters at the other.

    With no axis, x is rolled as if it were flat.
    """
    if axis is None:
        return roll.function(x.reshape(x.size), shift=shift, axis=0).reshape(x.shape)
    shifts, axes = as_integers(shift, "shift"), as_integers(axis, "axis")
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ArgumentValueError(f"needs one shift for each of the axes {axes}, got {shifts}.")
    totals = [0] * x.ndim
    for distance, each in np.broadcast(shifts, axes):
        totals[checked_axes(each, x.ndim)[0]] += int(distance)
    for at, distance in enumerate(totals):
        if x.size and (cut := -distance % x.shape[at]):
            x = concat([along(x, at, slice(cut, None)), along(x, at, slice(cut))], at)
    return x


def _counts(counts: Any, name: str) -> tuple[int, ...]:
    if min(checked := as_integers(counts, name), default=0) < 0:
        raise ArgumentValueError(f"{name} must not be negative, got {counts!r:.80}.")
    return checked


@builtin(Composite, "Tile", by_position=True)
def tile(x: Value, *, reps: Any) -> Any:
    """The whole of x, `reps` times along each axis."""
    reps = padded(_counts(reps, "reps"), x.ndim)
    x = x.reshape(padded(x.shape, len(reps)))
    spaced: list[int] = []
    repeated: list[int] = []
    for count, size in zip(reps, x.shape, strict=True):
        spaced += [size] if 1 in (count, size) else [1, size]
        repeated += [count * size] if 1 in (count, size) else [count, size]
    shape = [count * size for count, size in zip(reps, x.shape, strict=True)]
    return expand(x.reshape(spaced), repeated).reshape(shape)


@builtin(Composite, "Repeat", by_position=True)
def repeat(x: Value, *, repeats: Any, axis: int | None = None) -> Any:
    """Each element, `repeats` times, which is one count or one for each. They cannot be traced.

    With no axis, x is flattened.
    """
    x, axis = along_one_axis(x, axis)
    counts, size = _counts(repeats, "repeats"), x.shape[axis]
    if len(counts) not in (1, size):
        raise ArgumentValueError(f"needs 1 or {size} repeats for {x.shape}, got {len(counts)}.")
    if len(set(counts)) > 1:
        checked_shape(resized(x.shape, axis, sum(counts)))
        return gather(x, np.repeat(np.arange(size), counts), axis)
    count = max(counts, default=0)
    copies = expand(unsqueeze(x, axis + 1), resized(x.shape, axis, size, count))
    return copies.reshape(resized(x.shape, axis, size * count))


def _triangle(x: Value, k: int, *, upper: bool) -> Any:
    if not x.ndim:
        raise ArgumentValueError("needs a vector, a matrix or a batch of them, got shape ().")
    x = expand(x, x.shape * 2) if x.ndim == 1 else x
    diagonal = size_at_launch(min(max(k, -x.shape[-2]), x.shape[-1]))
    offsets = positions(x, -1) - positions(x, -2)
    return where(offsets >= diagonal if upper else offsets <= diagonal, x, filled((), x.dtype, 0))


@builtin(Composite, "Tril", by_position=True)
def tril(x: Value, *, k: int = 0) -> Any:
    """Each matrix, with zeros above its k-th diagonal."""
    return _triangle(x, k, upper=False)


@builtin(Composite, "Triu", by_position=True)
def triu(x: Value, *, k: int = 0) -> Any:
    """Each matrix, with zeros below its k-th diagonal."""
    return _triangle(x, k, upper=True)


@builtin(Composite, "TakeAlongAxis", by_position=True)
def take_along_axis(x: Value, indices: Value, *, axis: Any = -1) -> Any:
    """From each line of x along the axis, the elements at that line's own indices.

    A negative index counts from the end, and one out of range gives NaN, or 0.
    """
    x, axis = along_one_axis(x, axis)
    others = zip(resized(x.shape, axis), resized(indices.shape, axis), strict=False)
    if indices.ndim != x.ndim or any(a != b and 1 not in (a, b) for a, b in others):
        raise ArgumentValueError(
            f"indices {indices.shape} must have the rank of x {x.shape}, and broadcast with it on "
            f"every axis but {axis}."
        )
    require_integers(indices)
    return take(x, indices, axes=elements_along(axis, x.ndim))
