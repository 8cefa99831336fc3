"""The kernel for a pointwise region."""

import math
from typing import NamedTuple

from oprt.backends.loop_nest import LoopNest
from oprt.backends.nvrtc.bands import banded_kernel, width_in_bands
from oprt.backends.nvrtc.cpp import FOLLOW, braced, call
from oprt.backends.nvrtc.indexing import Indexer, Loops
from oprt.backends.nvrtc.launches import GeneratedKernel, Launch
from oprt.backends.nvrtc.packs import pack_width
from oprt.backends.nvrtc.source import STENCIL_LOADS, Source
from oprt.backends.nvrtc.transpose import Tiling, inputs_to_stage
from oprt.backends.nvrtc.walks import WARP
from oprt.dtypes import DType
from oprt.graph.indexing import LOAD, axes_followed
from oprt.graph.ir import Value
from oprt.layout import Axis, ceil_div, dense_strides, same_strides
from oprt.specs import DeviceInfo

THREADS = 128
MOST_DEPTH = 4
MANY_STRIDED = 4  # Operands, as RoPE has.
PREFETCH_BYTES = 3 << 20  # About what a Hopper card's memory delivers within its latency.
CACHED_BYTES = 24 << 20  # Half its L2 cache. A smaller input is likely to be there already.
STRIP_ROWS, STRIP_DEPTH = 8, 4
# A shorter row wastes much of its last strip, and longer ones are too far apart to prefetch.
STRIP_LENGTHS = range(8 * WARP * STRIP_DEPTH, 2**16)


def pointwise_kernel(nest: LoopNest, device: DeviceInfo) -> GeneratedKernel:
    """The source depends on how the operands lie and broadcast, but not on their sizes."""
    source, count = Source(nest, "pointwise.cuh"), math.prod(nest.shape)
    formula, operands = source.formula("formula", nest.sweeps[0], {})
    loops = nest.loops(range(len(nest.shape)), rank=2)
    if width := width_in_bands(nest, operands, loops):
        return banded_kernel(source, formula, operands, loops, width, device)
    staged = inputs_to_stage(nest, loops, operands)
    width, depth, is_ragged = _share(nest, operands, staged, loops)
    # Strips load single elements, for which 16 bits are too few.
    if in_strips := width in (2, 4) and not staged and _suits_strips(nest, loops):
        width, depth, is_ragged = 1, STRIP_DEPTH, False
    tiling = Tiling(source, loops, staged, width, device) if staged else None
    steps = {value: _flat_step(nest, value, width) for value in operands}
    if is_padded := not staged and _writes_padded_rows(nest, operands, loops, width):
        steps = {value: None if step else step for value, step in steps.items()}
    index = source.index_type
    if None not in steps.values():
        loops, index = [Axis(count, ())], DType.int64
    has_whole_packs = count == loops[-1].size or loops[-1].size % width == 0
    indexer = Indexer(source, Loops("space", loops), aligned=has_whole_packs)

    # Only these may depend on their rows' alignment. Others find it out as they run, at some cost.
    is_specialised = bool(nest.leaves) or [*steps.values()].count(None) >= MANY_STRIDED

    def holder(value: Value) -> str:
        if (step := steps[value]) is not None:
            return _flat_holder(source, value, step, width, depth if step or is_ragged else 1)
        if tiling and value in staged:
            return tiling.holder(value)
        if value in nest.iotas or value in nest.accesses:
            return "".join(indexer.holder(value, width, depth))
        is_one_access = is_specialised and indexer.is_one_access(value, width)
        return _strided_holder(source, value, loops, width, depth, is_one_access)

    holders = list(map(holder, operands))
    lambdas = [*indexer.take_declarations(), *formula]
    if tiling:
        return tiling.kernel([FOLLOW, source.space("space", loops, index), *lambdas], holders)
    if in_strips:
        walk, block = "map_strip", (WARP, STRIP_ROWS)
        spaces, blocks = _strips(source, loops)
    else:
        walk = "map_padded" if is_padded else "map_ragged" if is_ragged else "map"
        walk, block = f"{walk}<{THREADS}, {width}, {depth}>", (THREADS, 1)
        spaces, run = [source.space("space", loops, index)], loops[-1].size if is_padded else count
        blocks = count // run * ceil_div(run, THREADS * width * depth)
    # Index arithmetic delays a kernel's loads. A plain one, or one of many inputs, would only lose.
    streamed = [value for value in nest.swept_inputs if steps.get(value) == 1]
    if nest.leaves and len(streamed) == 1:
        spaces.insert(0, _prefetch(source, streamed[0], math.prod(block) * width * depth, blocks))
    body = [FOLLOW, *spaces, *lambdas, *call(f"{walk}(space, formula", holders)]
    entry = source.add_entry("map", f"__launch_bounds__({math.prod(block)})", body)
    return source.joinable_kernel(device, Launch(entry, (blocks, 1), block))


def _prefetch(source: Source, x: Value, points: int, blocks: int) -> str:
    """For an input that lies in the space's order, of which a block takes up to so many points."""
    share, ahead = ceil_div(x.size, blocks), PREFETCH_BYTES // x.dtype.itemsize
    is_large = x.size * x.dtype.itemsize > CACHED_BYTES
    fetching = (x.size - ahead - points) // share if is_large else 0
    numbers = {"blocks": fetching, "ahead": ahead, "share": share}
    names = ", ".join(source.number(f"prefetch_{name}", n) for name, n in numbers.items())
    return f"prefetch<{points}>({source.pointer(x)}, {names});"


def _suits_strips(nest: LoopNest, loops: list[Axis]) -> bool:
    """Whether it is a wide stencil: several loads under one range check, which ends along a row."""
    *_, outer, row = loops
    checks = {tuple(nest.guards(value)) for value in nest.accesses}
    is_stencil = len(nest.accesses) >= STENCIL_LOADS and len(checks) == 1
    if not is_stencil or outer.size == 1 or row.size not in STRIP_LENGTHS:
        return False
    return any(row.strides[nest.place[guard]] for guard in checks.pop())


def _strips(source: Source, loops: list[Axis]) -> tuple[list[str], int]:
    """The declarations that lead to `space`, and the number of blocks."""
    index, rows = source.index_type, math.prod(loop.size for loop in loops[:-1])
    grid = ceil_div(rows, STRIP_ROWS), ceil_div(loops[-1].size, WARP * STRIP_DEPTH)
    lines = [
        source.space("whole", loops, index),
        source.space_of("grid", grid, index),
        f"const Strip<{index}, {len(loops)}, {STRIP_DEPTH}> space(whole, grid);",
    ]
    return lines, math.prod(grid)


class _Share(NamedTuple):
    """A thread's: the width of a pack, and how many it has in flight."""

    width: int
    depth: int
    is_ragged: bool = False  # Whether packs that cross a row's end are taken apart.


def _share(nest: LoopNest, operands: list[Value], staged: list[Value], loops: list[Axis]) -> _Share:
    *_, outer, row = loops
    others = [value for value in operands if value not in staged]
    widest = pack_width(nest, operands, row)
    # Where no pack could be one access, neighbouring threads had better take neighbouring points.
    width = 1 if any(_jumps(nest, value, row) for value in others) else widest
    if width == 1 and all(_is_spread(nest, v) for v in others if _jumps(nest, v, row)):
        width = widest
    strided = [value for value in others if _flat_step(nest, value, width) is None]
    keeps_to_rows = outer.size > 1 and any(_needs_one_row(nest, value, row) for value in strided)
    while keeps_to_rows and row.size % width and (staged or row.size < width**2):
        width //= 2
    is_ragged = keeps_to_rows and row.size % width != 0
    # 16-bit data takes twice the arithmetic for each byte, which a second load in flight hides.
    # Strided operands take many instructions to compile, so several of them do without.
    depth = 2 if width == 8 and len(strided) < 2 else widest // width
    depth = MOST_DEPTH if width == 1 else min(depth, MOST_DEPTH)
    return _Share(width, 1 if staged else depth, is_ragged)


def _writes_padded_rows(
    nest: LoopNest, operands: list[Value], loops: list[Axis], width: int
) -> bool:
    """If so, packs follow the outputs' rows, since an unaligned one is stored a lane at a time."""
    *outer, row = loops
    if row.size % width == 0 or row.size < THREADS * width or outer[-1].size == 1:
        return False
    outputs = [nest.place[value] for value in operands if nest.is_output(value)]
    return not any(loop.strides[at] % width for loop in outer for at in outputs)


def _needs_one_row(nest: LoopNest, value: Value, row: Axis) -> bool:
    return value in nest.iotas or value in nest.accesses or not nest.varies_along(value, row)


def _jumps(nest: LoopNest, value: Value, loop: Axis) -> bool:
    """Whether its elements along the loop are not neighbours in memory."""
    if value in nest.iotas:
        return False
    return loop.strides[nest.place[value]] not in (0, 1) or nest.has_index_along(value, loop)


def _is_spread(nest: LoopNest, value: Value) -> bool:
    """Whether neighbours load the same elements of a smaller image, as in upsampling."""
    if (node := nest.accesses.get(value)) is None or node.op is not LOAD:
        return False
    return axes_followed(node) is not None and node.inputs[0].shape[-1] < nest.shape[-1]


def _flat_step(nest: LoopNest, value: Value, width: int) -> int | None:
    """1 for an aligned operand in the space's own order, 0 for a single number, or else None."""
    if value in nest.accesses:
        return None
    if value.shape != nest.shape:
        return 0 if value.shape in ((), (1,)) else None
    start, strides = nest.function(value)
    if value in nest.iotas:
        is_aligned = start % width == 0
    else:
        is_aligned = nest.region.layouts[value].alignment >= width * value.dtype.itemsize
    in_order = same_strides(nest.shape, strides, dense_strides(nest.shape, nest.order))
    return 1 if in_order and is_aligned else None


def _flat_holder(source: Source, value: Value, step: int, width: int, depth: int) -> str:
    width, strides = width if step else 1, braced(str(step))
    if value in source.nest.iotas:
        kind = f"Positions<{value.dtype}, 0, {width}, {depth}, {width}>"
        return kind + braced(source.start(value), strides, str(step))
    return source.holder(value, 0, width, depth) + braced(source.pointer(value), strides)


def _strided_holder(
    source: Source, value: Value, loops: list[Axis], width: int, depth: int, is_one_access: bool
) -> str:
    step, rank = loops[-1].strides[source.nest.place[value]], len(loops)
    place = braced(
        source.pointer(value), source.strides("space", loops, value, fix_inner=width > 1)
    )
    if width > 1 and step:
        if is_one_access:
            return source.holder(value, rank, width, depth) + place
        return "Strided" + source.holder(value, rank, width, depth) + braced(place)
    return source.holder(value, rank, 1, depth) + place
