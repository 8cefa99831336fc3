"""The walks in which a block takes neighbouring totals, whose terms lie far apart."""

from dataclasses import replace

from oprt.backends.loop_nest import LoopNest
from oprt.backends.nvrtc.integers import power_of_two_from
from oprt.backends.nvrtc.packs import pack_width, widest_pack
from oprt.backends.nvrtc.running import running_results
from oprt.backends.nvrtc.walks import (
    DEPTH,
    HELD_ELEMENTS,
    SHORT_COLUMN,
    THREADS,
    THREADS_TO_FILL,
    WARP,
    Walk,
    points,
    split_among_blocks,
)
from oprt.graph.primitives import Moment
from oprt.layout import Axis, ceil_div
from oprt.specs import DeviceInfo

MOST_WORDS_HELD = 40  # Of a thread's 64 registers, in a full multiprocessor. More would spill.
# Short columns fill the GPU with narrow blocks, down to a cache line.
LINE_OF_PACKS, BLOCKS_TO_SHARE = 8, 3  # The last is for each multiprocessor.
SHORT_RUN = 64  # Bytes. Along a row, each run of terms would leave most of a cache line unused.
MOST_RUNNING_BYTES = 128  # For each thread, which pass through shared memory.


def columns(nest: LoopNest, kept: list[Axis], reduced: list[Axis], device: DeviceInfo) -> Walk:
    streamed = [v for v in nest.swept_operands if any(nest.varies_along(v, r) for r in reduced)]
    widest = pack_width(nest, streamed, kept[-1])
    of_vectors = 2 * pack_width(nest, nest.swept_operands, kept[-1])  # They may take two loads.
    of_totals = MOST_RUNNING_BYTES // max(each.bytes for each in running_results(nest))
    width = widest_pack(nest, reduced + kept, min(widest, of_vectors, of_totals))
    packs, most = points(kept) // width, WARP
    if points(reduced) <= SHORT_COLUMN:
        share = max(packs // (BLOCKS_TO_SHARE * device.multiprocessors), LINE_OF_PACKS)
        most = min(power_of_two_from(share), WARP)
    walk = _column_walk(kept, reduced, _even_share(packs, most), width)
    # Moments cost more for each batch and for each block, so they get fewer and larger ones.
    has_moments = any(isinstance(node.op, Moment) for node in nest.reductions)
    is_deep = has_moments and len(streamed) == 1
    walk = replace(walk, depth=DEPTH * min(max(widest // width, 1 + is_deep), 4))
    is_crowded = _words_held(nest, walk) > MOST_WORDS_HELD
    return split_among_blocks(walk, THREADS_TO_FILL // (1 + is_crowded), device)


def has_short_runs(nest: LoopNest, kept: list[Axis], reduced: list[Axis]) -> bool:
    """Whether each total's terms lie in many short runs, as a group of channels-last ones does."""
    *outer, run = reduced
    if nest.leaves or points(outer) <= HELD_ELEMENTS or points(kept) == 1:
        return False
    x = max(nest.swept_inputs, key=lambda value: value.size)
    is_between = kept[-1].strides[nest.place[x]] == run.size
    return is_between and run.size * x.dtype.itemsize <= SHORT_RUN


def columns_of_runs(
    nest: LoopNest, kept: list[Axis], reduced: list[Axis], device: DeviceInfo
) -> Walk:
    """Each place in a run is a column, so that reads are whole lines."""
    inner, run = kept[-1], reduced[-1]
    places = [nest.place[value] for value in nest.swept_operands]
    if all(inner.strides[at] == run.strides[at] * run.size for at in places):
        loops = [*kept[:-1], Axis(inner.size * run.size, run.strides)]
    else:
        loops = [*kept, run]
    return replace(columns(nest, loops, reduced[:-1], device), run=run.size)


def walk_over_parts(kept: list[Axis], parts: int, run: int) -> Walk:
    """The walk that joins partial results."""
    across = 8 if parts * run > 32 and points(kept) < 8192 else 32
    loops = [Axis(parts, ()), *[Axis(run, ())] * (run > 1)]
    return _column_walk(kept, loops, min(across, power_of_two_from(points(kept))), 1)


def _column_walk(kept: list[Axis], reduced: list[Axis], across: int, width: int) -> Walk:
    grid, block = (ceil_div(points(kept), across * width), 1), (across, THREADS // across)
    return Walk("Columns", kept, reduced, grid, block, THREADS, width, DEPTH)


def _even_share(packs: int, most: int) -> int:
    """A block's part of so many, such that few threads idle. Parts meet between sectors."""
    share = ceil_div(packs, ceil_div(packs, most))
    return share if share == packs else share + share % 2


def _words_held(nest: LoopNest, walk: Walk) -> int:
    """The registers that a walk down columns needs for a batch, its vectors and its totals."""
    words = walk.width * sum(each.registers for each in running_results(nest))
    for value in nest.swept_inputs:
        lanes = walk.width if nest.varies_along(value, walk.kept[-1]) else 1
        if any(nest.varies_along(value, loop) for loop in walk.reduced):
            words += walk.depth * ceil_div(lanes * value.dtype.itemsize, 4)
        else:
            words += lanes
    return words
