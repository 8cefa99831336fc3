"""Affine functions of a position in an index space."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from oprt.dtypes import DType, index_dtype
from oprt.layout import Shape, Strides, broadcast_strides, extent


class Affine(NamedTuple):
    """`start`, plus each axis's step times the position along that axis."""

    start: int
    steps: Strides

    @classmethod
    def constant(cls, number: int, rank: int) -> Affine:
        return cls(number, (0,) * rank)

    @classmethod
    def along(cls, axis: int, shape: Shape) -> Affine:
        """The position along one axis."""
        return cls(0, tuple(int(at == axis and size > 1) for at, size in enumerate(shape)))

    @classmethod
    def combining(cls, start: int, terms: Iterable[tuple[int, Affine]], rank: int) -> Affine:
        """`start`, plus each function times its factor."""
        steps = [0] * rank
        for factor, function in terms:
            start += factor * function.start
            for axis, step in enumerate(function.steps):
                steps[axis] += factor * step
        return cls(start, tuple(steps))

    def broadcast(self, shape: Shape, rank: int) -> Affine:
        """As a function over a space of `rank` axes, to which `shape` is broadcast."""
        return Affine(self.start, broadcast_strides(shape, self.steps, rank))

    def varying_shape(self, shape: Shape) -> Shape:
        """`shape`, with size 1 where the position does not matter."""
        return tuple(size if step else 1 for size, step in zip(shape, self.steps, strict=True))

    def reach(self, shape: Shape) -> range:
        """From its least value over the space to its greatest."""
        low, end = extent(shape, self.steps)
        return range(self.start + low, self.start + end)

    def dtype_over(self, shape: Shape) -> DType:
        """The narrower of those that hold all its values."""
        reach = self.reach(shape)
        return index_dtype(max(-reach.start, reach.stop))

    def stays_below(self, size: int, shape: Shape) -> bool:
        """Whether it always is a position on an axis of this size."""
        reach = self.reach(shape)
        return reach.start >= 0 and reach.stop <= size


def identity(shape: Shape) -> tuple[Affine, ...]:
    return tuple(Affine.along(axis, shape) for axis in range(len(shape)))


def offset_of(axes: Iterable[Affine | None], strides: Strides, rank: int) -> Affine:
    """Where an array's element lies, given the position along each of its axes that has one."""
    terms = [(stride, axis) for axis, stride in zip(axes, strides, strict=True) if axis]
    return Affine.combining(0, terms, rank)


def may_meet(first: Affine, its_shape: Shape, second: Affine, other_shape: Shape) -> bool:
    """False only where they share no value: for different rows of an array, or columns."""
    a, b = first.reach(its_shape), second.reach(other_shape)
    spacing = math.gcd(*first.broadcast(its_shape, len(its_shape)).steps, *second.steps)
    return (
        a.start < b.stop and b.start < a.stop and not (first.start - second.start) % (spacing or 1)
    )
