"""Tiles, for a pointwise region whose inputs lie in another order than its output."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from oprt.backends.loop_nest import LoopNest
from oprt.backends.nvrtc.cpp import braced, call
from oprt.backends.nvrtc.launches import GeneratedKernel, Launch
from oprt.backends.nvrtc.source import Source
from oprt.dtypes import DType
from oprt.graph.ir import Value
from oprt.layout import (
    Axis,
    Shape,
    Strides,
    alignment_of,
    ceil_div,
    dense_strides,
    extent,
    resized,
    rounded_up,
)
from oprt.specs import DeviceInfo

THREADS = 256
PACKS = 5  # The most for each thread. Four make a square tile, and the fifth lets odd sizes fit.
BLOCKS_PER_SM = 4  # Tiles shrink until there are as many.
CHUNK = 16  # The bytes of one copy to shared memory.
SECTOR = 32  # The bytes that the L2 cache moves at once.
BANK_ROW = 128  # The bytes of all the banks.
COALESCED_BYTES = 64  # So much in a row, in the output's order, is read well enough directly.
FEWEST_ELEMENTS = 4096  # A smaller input stays in the L1 cache, in whatever order it is read.
MOST_STAGED = 8
MOST_NUMBERS = 440  # Of a kernel's 512 arguments.


def inputs_to_stage(
    nest: LoopNest, loops: Sequence[Axis], operands: Sequence[Value]
) -> list[Value]:
    """Those that a walk in the output's order would read in fractions of a sector."""
    staged = [x for x in operands if x in nest.graph.inputs and _is_transposed(nest, loops, x)]
    # Each loop takes 13 numbers, one for each operand, and up to 9 more for a staged one.
    room = (MOST_NUMBERS // len(loops) - 13 - len(nest.place)) // 9
    return staged[: max(min(room, MOST_STAGED), 0)]


def _byte_strides(nest: LoopNest, loops: Sequence[Axis], x: Value) -> Strides:
    return tuple(loop.strides[nest.place[x]] * x.dtype.itemsize for loop in loops)


def _inside_out(strides: Strides) -> list[int]:
    """The axes along which an array varies, innermost first."""
    varying = [axis for axis in reversed(range(len(strides))) if strides[axis]]
    return sorted(varying, key=lambda axis: abs(strides[axis]))


def _is_transposed(nest: LoopNest, loops: Sequence[Axis], x: Value) -> bool:
    strides = _byte_strides(nest, loops, x)
    order = _inside_out(strides)
    if x.size < FEWEST_ELEMENTS or not order or abs(strides[order[0]]) > CHUNK:
        return False
    for ours, theirs in zip(order, sorted(order, reverse=True), strict=True):
        if ours != theirs:
            in_order = math.prod(loop.size for loop in loops[theirs + 1 :])
            return in_order * x.dtype.itemsize < COALESCED_BYTES
    return False


class Rows(NamedTuple):
    """An input's tile in shared memory: rows that each lie as they do in the array. In bytes."""

    axes: list[int]  # Those that number the rows, outermost first.
    chunks: int  # That cover one row.
    pitches: Strides
    lowest: int  # From the tile's corner to the start of its first row.
    size: int

    @classmethod
    def of(cls, extents: Shape, strides: Strides, alignment: int) -> Rows:
        """`alignment` is that of each tile's corner."""
        axes, pitches, length, lowest = list[int](), [0] * len(extents), 0, 0
        for axis in _inside_out(strides):
            if extents[axis] > 1 and abs(strides[axis]) > length + CHUNK:
                axes.insert(0, axis)
            elif extents[axis] > 1:
                pitches[axis], span = strides[axis], (extents[axis] - 1) * strides[axis]
                length, lowest = length + abs(span), lowest + min(span, 0)
        alignment = alignment_of(alignment, lowest, *(strides[axis] for axis in axes))
        # No element crosses a chunk's end, so the last one's first byte stands for it.
        chunks = (CHUNK - alignment + length) // CHUNK + 1
        size = chunks * CHUNK
        for axis in reversed(axes):
            pitches[axis] = size + (strides[axis] - size) % CHUNK
            size += (extents[axis] - 1) * pitches[axis]
        return cls(axes, chunks, tuple(pitches), lowest, size + CHUNK)


def _swizzle(lane_bytes: int) -> tuple[int, int]:
    """The shift and the mask that send eight lanes, each so far from the last, to eight chunks."""
    period = max(lane_bytes & -lane_bytes, CHUNK)
    return (max(period, BANK_ROW) // CHUNK).bit_length() - 1, min(period, BANK_ROW) - CHUNK


def _doubled(extent: int, size: int, itemsize: int) -> int:
    """About twice the extent, so that the axis splits evenly, and at whole sectors or chunks."""
    even = ceil_div(size, ceil_div(size, 2 * extent))
    step = min(2 * extent, (CHUNK if size * itemsize % SECTOR else SECTOR) // itemsize)
    return min(rounded_up(even, step), size)


class Tiling:
    """A box of the index space for each block, with long rows in every array's own order."""

    def __init__(
        self,
        source: Source,
        loops: Sequence[Axis],
        staged: Sequence[Value],
        width: int,
        device: DeviceInfo,
    ) -> None:
        self._source, self._width, self._device = source, width, device
        self._sizes = tuple(loop.size for loop in loops)
        self._strides = {x: _byte_strides(source.nest, loops, x) for x in staged}
        self._sector = SECTOR // source.nest.region.graph.outputs[0].dtype.itemsize  # In points.
        shared_bytes = THREADS * (PACKS + 1) * CHUNK * min(len(staged), 2)  # With the overlap.
        shares = sum(x.dtype.itemsize for x in staged) * BANK_ROW
        self._room = {x: shared_bytes * x.dtype.itemsize // shares * BANK_ROW for x in staged}
        self._extents = self._grown()
        self._cut = self._cut_of(self._extents)

    def _cut_of(self, extents: Shape) -> int:
        """The innermost axis of which a tile has only a part."""
        return max((axis for axis, n in enumerate(self._sizes) if extents[axis] < n), default=0)

    def _is_skewed(self, extents: Shape) -> bool:
        """Whether each row's ends move on to a sector's. Writing part of one costs a read of it."""
        cut = self._cut_of(extents)
        length, whole = math.prod(extents[cut:]), math.prod(self._sizes[cut:])
        is_ragged = length % self._sector or (cut and whole % self._sector)
        return bool(is_ragged) and 4 * self._sector <= length < whole

    def _staged_extents(self, extents: Shape) -> Shape:
        """A skewed tile reaches a little into the next."""
        cut = self._cut_of(extents)
        overlap = ceil_div(self._sector - 1, math.prod(extents[cut + 1 :]))
        return resized(extents, cut, extents[cut] + overlap * self._is_skewed(extents))

    def _rows(self, x: Value, extents: Shape) -> Rows:
        steps = zip(extents, self._sizes, self._strides[x], strict=True)
        corners = [extent * stride for extent, size, stride in steps if extent < size]
        alignment = alignment_of(self._source.nest.region.layouts[x].alignment, *corners)
        return Rows.of(self._staged_extents(extents), self._strides[x], alignment)

    def _grown(self) -> Shape:
        """Doubles the shortest of the arrays' rows, as long as any can grow."""
        sizes, outputs = self._sizes, self._source.nest.region.graph.outputs
        itemsizes = [x.dtype.itemsize for x in (*self._strides, *outputs)]
        width = CHUNK // max(itemsizes)
        fair_share = math.prod(sizes) // (BLOCKS_PER_SM * self._device.multiprocessors)
        most = min(max(fair_share, 2 * THREADS * width), PACKS * THREADS * width)
        orders = [(outputs[0].dtype.itemsize, [*reversed(range(len(sizes)))])]
        orders += [(x.dtype.itemsize, _inside_out(each)) for x, each in self._strides.items()]
        extents = (1,) * len(sizes)

        def candidates() -> Iterable[tuple[int, Shape]]:
            for row_bytes, order in orders:
                for axis in order:
                    row_bytes *= extents[axis]
                    if extents[axis] < sizes[axis]:
                        longer = _doubled(extents[axis], sizes[axis], min(itemsizes))
                        yield row_bytes, resized(extents, axis, longer)
                        break

        def fits(extents: Shape) -> bool:
            is_held = (self._rows(x, extents).size <= room for x, room in self._room.items())
            return math.prod(extents) <= most and all(is_held)

        while True:
            ranked = (each for _, each in sorted(candidates(), key=lambda pair: pair[0]))
            if not (larger := next(filter(fits, ranked), None)):
                return extents
            extents = larger

    def holder(self, x: Value) -> str:
        rank = len(self._sizes)
        spans = rank - self._cut if self._sizes[-1] % self._width else 1
        kind = f"StagedInput<{x.dtype}, {rank}, {self._width}, {spans}>"
        return kind + braced(f"{self._source.pointer(x)}_staged")

    def kernel(self, declarations: list[str], holders: list[str]) -> GeneratedKernel:
        """The declarations include `space` and `formula`. The holders are its operands."""
        source, sizes, extents, cut = self._source, self._sizes, self._extents, self._cut
        grid, strides = tuple(map(ceil_div, sizes, extents)), dense_strides(sizes)
        source.header = "transpose.cuh"
        body = [*declarations, self._space("grid", grid, source.index_type)]
        body.append(f"const Tile tile(grid, {self._vector('extent', extents)});")
        body += itertools.chain.from_iterable(map(self._staging, self._strides))
        skew, length = self._sector if self._is_skewed(extents) else 1, math.prod(extents[cut:])
        packs = rounded_up(length, skew) // self._width
        spares = self._spares() if skew == 1 else skew + self._width - 2
        body += [self._space("packs", (*extents[:cut], packs))]
        body += [self._space("spares", (*extents[:cut], spares))]
        shapes = f"{self._vector('size', sizes)}, {self._vector('step', strides)}"
        opening = f"map_tile<{THREADS}, {self._width}, {cut}>(space, formula, tile"
        body += call(opening, [shapes, f"packs, spares, {source.number('skew', skew)}", *holders])
        entry = source.add_entry("transpose", f"__launch_bounds__({THREADS})", body)
        # Two tiles leave no shared memory to spare.
        finished = source.joinable_kernel if len(self._strides) == 1 else source.kernel
        return finished(self._device, Launch(entry, (math.prod(grid), 1), (THREADS, 1)))

    def _spares(self) -> int:
        """The most points of a row that lie outside its whole packs."""
        cut, width = self._cut, self._width
        step = math.prod(self._sizes[cut + 1 :])
        full, last = self._extents[cut] * step, self._sizes[cut] % self._extents[cut] * step
        longest_head = width - math.gcd(width, full, last)
        heads = range(0, longest_head + 1, width - longest_head)
        return max(head + (length - head) % width for head in heads for length in (full, last))

    def _staging(self, x: Value) -> list[str]:
        source, name, rank = self._source, self._source.pointer(x), len(self._sizes)
        rows, strides = self._rows(x, self._extents), self._strides[x]
        ends = extent(x.shape, source.nest.region.layouts[x].strides)
        bounds = self._numbers(
            f"{name}_bound", [rows.lowest, *(end * x.dtype.itemsize for end in ends)]
        )
        stored = braced(name, self._vector(f"{name}_bytes", strides), *bounds)
        swizzle = self._numbers(f"{name}_swizzle", _swizzle(self._width * rows.pitches[-1]))
        chunks = [*(self._staged_extents(self._extents)[axis] for axis in rows.axes), rows.chunks]
        arguments = [
            f"Stored<{x.dtype}, {rank}>{stored}",
            f"{braced(f'{name}_tile', *swizzle)}, {self._vector(f'{name}_pitch', rows.pitches)}",
            f"{name}_chunks",
        ]
        for kind in ("bytes", "pitch"):
            arguments.append(braced(*(f"{name}_{kind}{axis}" for axis in rows.axes), "CHUNK"))
        return [
            f"__shared__ uint4 {name}_tile[{self._room[x] // CHUNK}];",
            self._space(f"{name}_chunks", chunks),
            *call(f"const auto {name}_staged = stage<{THREADS}>(tile", arguments),
        ]

    def _space(self, name: str, sizes: Sequence[int], index: DType = DType.int32) -> str:
        if 0 in sizes:  # The outermost size is the only one that is no divisor.
            sizes = [0] + [1] * (len(sizes) - 1)
        return self._source.space_of(name, sizes, index)

    def _numbers(self, name: str, values: Iterable[int]) -> list[str]:
        return [self._source.number(f"{name}{at}", value) for at, value in enumerate(values)]

    def _vector(self, name: str, values: Iterable[int]) -> str:
        return braced(*self._numbers(name, values))
