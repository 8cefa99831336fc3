"""How a reduction's points are dealt out to threads. reduce.cuh has the other half."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from oprt.backends.nest import LoopNest
from oprt.backends.nvrtc.source import ceil_div, pack_width
from oprt.graph.ir import Value
from oprt.layout import Axis
from oprt.specs import DeviceInfo

THREADS = 256
DEPTH = 4  # Loads in flight for each thread and operand.
HELD_ELEMENTS = 32  # Of each input, that a thread can keep in registers between sweeps.
THREADS_TO_FILL = 2048  # One multiprocessor.


@dataclass(frozen=True)
class Walk:
    kind: str  # "Rows" or "Columns".
    kept: list[Axis]
    folded: list[Axis]
    block: tuple[int, int]
    threads: int  # That share a row, or a block's columns.
    width: int
    depth: int
    may_split: bool = False
    splits: int = 1
    held: set[Value] = field(default_factory=set)  # Inputs that are read once for all sweeps.

    @property
    def kept_per_block(self) -> int:
        return self.block[0] // self.threads if self.kind == "Rows" else self.block[0] * self.width


def _power_of_two_from(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _count(loops: list[Axis]) -> int:
    return math.prod(loop.size for loop in loops)


def choose_walk(nest: LoopNest, device: DeviceInfo) -> Walk:
    kept = nest.loops([axis for axis in range(len(nest.shape)) if axis not in nest.axes])
    folded = nest.loops(nest.axes)
    innermost = next(axis for axis in reversed(nest.order) if nest.shape[axis] > 1)
    if len(nest.sweeps) > 1:
        return _rows_swept_again(nest, kept, folded)
    walk = (_rows if innermost in nest.axes else _columns)(nest, kept, folded)
    if walk.kind == "Rows" and walk.threads < THREADS:
        return walk
    resident = device.multiprocessors * THREADS_TO_FILL // THREADS
    per_batch = walk.depth * (walk.threads * walk.width if walk.kind == "Rows" else walk.block[1])
    wanted = resident // ceil_div(_count(kept), walk.kept_per_block)
    return replace(
        walk, may_split=True, splits=max(1, min(wanted, _count(folded) // (4 * per_batch)))
    )


def _can_pack(nest: LoopNest, operand: Value, loops: Sequence[Axis], width: int) -> bool:
    """Whether `width` elements along the last of `loops` are one aligned access, or one element."""
    at = nest.place[operand]
    *outer, inner = (loop.strides[at] for loop in loops)
    aligned = nest.region.layouts[operand].alignment >= width * operand.dtype.itemsize
    return inner == 0 or (inner == 1 and aligned and all(stride % width == 0 for stride in outer))


def _widest_pack(nest: LoopNest, loops: list[Axis]) -> int:
    operands = nest.swept_operands
    width = pack_width(operands or nest.operands)
    while width > 1 and (
        loops[-1].size % width or not all(_can_pack(nest, v, loops, width) for v in operands)
    ):
        width //= 2
    return min(width, 8)


def _row_walk(kept: list[Axis], folded: list[Axis], threads: int, width: int, depth: int) -> Walk:
    return Walk("Rows", kept, folded, (threads if threads > 32 else 128, 1), threads, width, depth)


def _rows(nest: LoopNest, kept: list[Axis], folded: list[Axis]) -> Walk:
    width = _widest_pack(nest, kept + folded)
    depth = DEPTH if width == pack_width(nest.swept_operands or nest.operands) else 2 * DEPTH
    threads = min(_power_of_two_from(ceil_div(_count(folded), width * depth)), THREADS)
    return _row_walk(kept, folded, threads, width, depth)


def _rows_swept_again(nest: LoopNest, kept: list[Axis], folded: list[Axis]) -> Walk:
    width, length = _widest_pack(nest, kept + folded), _count(folded)
    threads = _power_of_two_from(ceil_div(length, HELD_ELEMENTS))
    if threads > 1024:
        return _row_walk(kept, folded, 1024, width, DEPTH)
    walk = _row_walk(kept, folded, threads, width, ceil_div(length, threads * width))
    return replace(walk, held=set(nest.swept_operands) & set(nest.graph.inputs))


def _columns(nest: LoopNest, kept: list[Axis], folded: list[Axis]) -> Walk:
    width = _widest_pack(nest, folded + kept)
    across = min(_power_of_two_from(_count(kept) // width), 32)
    return Walk("Columns", kept, folded, (across, THREADS // across), THREADS, width, DEPTH)


def walk_over_parts(walk: Walk) -> Walk:
    """The walk that joins the results of a split one."""
    across = 8 if walk.splits > 32 else 32
    parts = [Axis(walk.splits, ())]
    return Walk("Columns", walk.kept, parts, (across, THREADS // across), THREADS, 1, DEPTH)
