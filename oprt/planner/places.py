"""Where each value lies, as `layouts.py` has decided it."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from oprt.affine import Affine, may_meet, offset_of
from oprt.graph.ir import Node, Value
from oprt.layout import (
    FULL_ALIGNMENT,
    Layout,
    Shape,
    Strides,
    aligned_strides,
    alignment_of,
    dense_strides,
    extent,
    memory_order,
    padded,
)


class Place(NamedTuple):
    """A value lies in the memory of `root`, from `offset` elements in."""

    root: Value
    strides: Strides
    offset: int = 0

    @staticmethod
    def with_aligned_rows(value: Value, order: Sequence[int]) -> Place:
        strides = aligned_strides(value.shape, order, value.dtype.itemsize)
        return Place(Value((extent(value.shape, strides)[1],), value.dtype), strides)


class Places:
    """A value with padded rows, or a part of an assembled concatenation, lies in a larger block.

    It counts as a root, with one node that writes it, until `move_into_blocks`.
    """

    def __init__(self) -> None:
        self.places: dict[Value, Place] = {}
        self._alignments: dict[Value, int] = {}
        self._blocks: dict[Value, Place] = {}

    def layout(self, place: Place) -> Layout:
        root, strides, offset = self.in_its_block(place)
        return _layout(strides, self._alignments.get(root, 0), offset * root.dtype.itemsize)

    def innermost(self, value: Value) -> int | None:
        """The axis that its neighbours in memory lie along, unless it is broadcast."""
        return _innermost(value.shape, self.places[value].strides)

    def twin_of(self, value: Value) -> Value:
        """One more value of its type and memory order, for another node to compute."""
        twin = Value(value.shape, value.dtype, value.weak)
        order = memory_order(value.shape, self.places[value].strides)
        self._own(twin, Layout(dense_strides(value.shape, order)))
        return twin

    def in_its_block(self, place: Place) -> Place:
        while block := self._blocks.get(place.root):
            place = Place(block.root, place.strides, block.offset + place.offset)
        return place

    def move_into_blocks(self, operands: Iterable[list[Place]]) -> None:
        """Those of the steps too."""
        if self._blocks:
            self.places.update({v: self.in_its_block(place) for v, place in self.places.items()})
            for places in operands:
                places[:] = map(self.in_its_block, places)

    def is_safe_to_read(self, value: Value, write: Node) -> bool:
        """Whether no point of the write changes an element of `value` that another point reads."""
        axes, shape = write.attributes["axes"], write.attributes["shape"]
        array, own = self.places[write.inputs[0]], self.places[value]
        if own.root is not array.root or None in axes:
            return own.root is not array.root
        start, strides = offset_of(axes, array.strides, len(shape))
        read, written = Affine(own.offset, own.strides), Affine(array.offset + start, strides)
        is_full = padded(value.shape, len(shape)) == shape
        if is_full and read.broadcast(value.shape, len(shape)) == written:
            return True
        return not may_meet(read, value.shape, written, shape)

    def _own(self, value: Value, layout: Layout) -> None:
        self.places[value] = Place(value, layout.strides)
        self._alignments[value] = layout.alignment


@functools.lru_cache(maxsize=1024)
def _layout(strides: Strides, alignment: int, bytes_in: int) -> Layout:
    return Layout(strides, alignment_of(alignment, bytes_in))


@functools.lru_cache(maxsize=1024)
def _innermost(shape: Shape, strides: Strides) -> int | None:
    step, back = min((abs(strides[at]), -at) for at, size in enumerate(shape) if size > 1)
    return -back if step else None  # The last of a tie, as in sliding windows.


def has_aligned_rows(x: Value, strides: Strides, start: int) -> bool:
    """`start` is its offset in bytes, or its alignment."""
    steps = (step for size, step in zip(x.shape, strides, strict=True) if size > 1 and step != 1)
    return alignment_of(start, *(step * x.dtype.itemsize for step in steps)) == FULL_ALIGNMENT
