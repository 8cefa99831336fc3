"""How a reduction's points are dealt out to threads. reduce.cuh has the other half."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from oprt.backends.loop_nest import LoopNest
from oprt.backends.nvrtc.source import ceil_div, pack_width, power_of_two_from
from oprt.graph.ir import Node, Value
from oprt.graph.primitives import Moment, Pointwise
from oprt.layout import FULL_ALIGNMENT, Axis
from oprt.specs import DeviceInfo

WARP, THREADS = 32, 256
NARROW_BLOCK = 128  # As in reduce.cuh.
DEPTH = 4  # Loads in flight for each thread and operand.
THREADS_TO_FILL = 1024  # One multiprocessor, at that depth.
MOST_WORDS_HELD = 40  # Of the 64 registers that each of those has. With more, it would spill.
HELD_ELEMENTS = 32  # Of each input's row, that a thread keeps in registers.
# A thread's share of a row is rounded up to one of these, so that lengths have kernels in common.
SHARES = (8, 16, 20, 24, 28, HELD_ELEMENTS)
# A long 16-bit row with a light formula is bound by its threads' joins, so it has fewer threads.
LONG_ROW, LONG_BLOCK, LIGHT_FORMULA = 2**14, 256, 32  # The last is instructions for each element.
LONG_SHARES = (40, 48, 56, 64, 80, 96, 128)
SHORT_ROW = 512  # Up to this length they have more in common, as a team's size is set at launch.
PACKS_TO_BE_RAGGED = 64  # Such a row has enough threads for one element each of its edges.
# A longer row goes to a cluster. One large block would leave its multiprocessor idle between the
# row's loads and its stores.
TEAM_BLOCK, MAX_CLUSTER = 128, 8
# Short columns fill the GPU with narrow blocks, down to a cache line, since a split needs a join.
SHORT_COLUMN, LINE_OF_PACKS, BLOCKS_TO_SHARE = 1023, 8, 3  # The last is for each multiprocessor.
SHORT_RUN = 64  # Bytes. Along a row, each run of terms would leave most of a cache line unused.
MOST_RUNNING_BYTES = 128  # For each thread, which pass through shared memory.
WORTH_SAVING = 8  # Instructions for each element, against a register for each.
# What one multiprocessor takes on at once, which caps the registers. Measured on an H200.
THREADS_HOLDING_SEVERAL, THREADS_TAKING_TURNS, SUMS_CROSSING = 768, 512, 18432


@dataclass(frozen=True)
class Walk:
    kind: str  # "Rows" or "Columns".
    kept: list[Axis]
    reduced: list[Axis]
    grid: tuple[int, int]
    block: tuple[int, int]
    threads: int  # That share a row in one block, or a block's columns.
    width: int
    depth: int
    blocks: int = 1  # That share a row.
    resident_blocks: int = 1  # That must fit on a multiprocessor at once.
    sets_team_at_launch: bool = False  # Whether `threads` stays out of the source.
    may_split: bool = False
    is_one_batch: bool = False  # Whether a thread's whole share of a row fits its registers.
    is_full: bool = False  # Whether the row also fills them exactly.
    takes_turns: bool = False  # Whether each block takes many rows.
    held: Sequence[Value] = ()  # The inputs that stay there for all the sweeps.
    saved: Sequence[Value] = ()  # At most one value of the first sweep, that stays there too.
    ragged_like: Value | None = None  # An operand whose aligned packs the threads take.
    run: int = 1  # So many neighbouring columns are parts of one total, which the join adds up.


def _count(loops: Sequence[Axis]) -> int:
    return math.prod(loop.size for loop in loops)


def accumulators(nest: LoopNest) -> dict[Node, Node]:
    """For each reduction, the one whose running result gives it. An array's moments share one."""
    first: dict[Value | Node, Node] = {}
    return {
        node: first.setdefault(node.inputs[0] if isinstance(node.op, Moment) else node, node)
        for node in nest.reductions
    }


def running_bytes(node: Node) -> int:
    return node.outputs[0].dtype.computed_in.itemsize * (4 if isinstance(node.op, Moment) else 1)


def choose_walk(nest: LoopNest, device: DeviceInfo) -> Walk:
    kept, reduced = nest.kept_loops, nest.loops(nest.axes)
    innermost = next(axis for axis in reversed(nest.order) if nest.shape[axis] > 1)
    is_short = _count(reduced) <= HELD_ELEMENTS and kept[-1].size >= WARP
    if innermost not in nest.axes and is_short and not nest.crossing:
        return _held_columns(nest, kept, reduced)
    if len(nest.sweeps) > 1 or nest.crossing:
        return _held_rows(nest, kept, reduced, device)
    if innermost not in nest.axes:
        walk = _columns(nest, kept, reduced, device)
    elif _has_short_runs(nest, kept, reduced):
        *outer, run = reduced
        walk = replace(_columns(nest, _with_run(nest, kept, run), outer, device), run=run.size)
    else:
        walk = _rows(nest, kept, reduced)
    if walk.kind == "Rows" and walk.threads < THREADS:
        return walk
    is_crowded = walk.kind == "Columns" and _words_held(nest, walk) > MOST_WORDS_HELD
    resident = THREADS_TO_FILL // THREADS // (2 if is_crowded else 1)
    wanted = device.multiprocessors * resident // walk.grid[0]
    per_batch = walk.depth * (walk.threads * walk.width if walk.kind == "Rows" else walk.block[1])
    terms = _count(walk.reduced)
    splits, batches = max(1, min(wanted, terms // (4 * per_batch))), ceil_div(terms, per_batch)
    if batches > 4 and terms > SHORT_COLUMN:
        # A few long rows, such as one token's logits, would leave most multiprocessors idle.
        splits = max(splits, min(device.multiprocessors // walk.grid[0], batches))
    return replace(walk, may_split=True, grid=(walk.grid[0], splits), resident_blocks=resident)


def _has_short_runs(nest: LoopNest, kept: list[Axis], reduced: list[Axis]) -> bool:
    """Whether each total's terms lie in many short runs, as a group of channels-last ones does."""
    *outer, run = reduced
    if nest.leaves or _count(outer) <= HELD_ELEMENTS or _count(kept) == 1:
        return False
    x = max(nest.swept_inputs, key=lambda value: value.size)
    is_between = kept[-1].strides[nest.place[x]] == run.size
    return is_between and run.size * x.dtype.itemsize <= SHORT_RUN


def _with_run(nest: LoopNest, kept: list[Axis], run: Axis) -> list[Axis]:
    """The totals do not move along the run, but only the swept operands need to."""
    *outer, inner = kept
    places = [nest.place[value] for value in nest.swept_operands]
    if all(inner.strides[at] == run.strides[at] * run.size for at in places):
        return [*outer, Axis(inner.size * run.size, run.strides)]
    return [*kept, run]


def _words_held(nest: LoopNest, walk: Walk) -> int:
    """The registers that a walk down columns needs for a batch, its vectors and its totals."""
    words = walk.width * sum(
        3 if isinstance(n.op, Moment) else 1 for n in {*accumulators(nest).values()}
    )
    for value in nest.swept_inputs:
        lanes = walk.width if nest.varies_along(value, walk.kept[-1]) else 1
        if any(nest.varies_along(value, loop) for loop in walk.reduced):
            words += walk.depth * ceil_div(lanes * value.dtype.itemsize, 4)
        else:
            words += lanes
    return words


def can_pack(nest: LoopNest, operand: Value, loops: Sequence[Axis], width: int) -> bool:
    """Whether `width` elements along the last of `loops` are one aligned access, or one element."""
    if operand in nest.leaves:  # A load finds out as it runs.
        return True
    at = nest.place[operand]
    *outer, inner = (loop.strides[at] for loop in loops)
    access = min(width * operand.dtype.itemsize, FULL_ALIGNMENT)
    aligned = nest.region.layouts[operand].alignment >= access
    return inner == 0 or (inner == 1 and aligned and all(stride % width == 0 for stride in outer))


def _widest_pack(nest: LoopNest, loops: list[Axis], width: int) -> int:
    """The widest up to `width` that all operands allow."""
    operands = nest.swept_operands
    while width > 1 and (
        loops[-1].size % width or not all(can_pack(nest, v, loops, width) for v in operands)
    ):
        width //= 2
    return min(width, 8)


def _row_packs(nest: LoopNest, kept: list[Axis], reduced: list[Axis]) -> tuple[int, Value | None]:
    """The width, and `ragged_like` where that allows a wider one."""
    width = min(pack_width(nest, nest.swept_operands, reduced[-1]), 8)
    aligned = _widest_pack(nest, kept + reduced, width)
    is_long = len(reduced) == 1 and reduced[0].size >= PACKS_TO_BE_RAGGED * width
    if aligned == width or not is_long or nest.crossing:
        return aligned, None
    operands = [v for v in nest.swept_operands if v not in nest.leaves]
    moving = [value for value in operands if nest.varies_along(value, reduced[0])]
    leaders = list(filter(nest.is_output, moving)) or moving  # Only inputs can be out of step.
    are_alike = len({row_shifts(nest, value, kept, width) for value in leaders}) == 1
    are_alike = are_alike and all(can_pack(nest, v, reduced, width) for v in moving)
    return (width, leaders[0]) if are_alike else (aligned, None)


def row_shifts(nest: LoopNest, operand: Value, kept: Sequence[Axis], width: int) -> tuple[int, ...]:
    """How far each step from row to row moves it between packs."""
    return tuple(loop.strides[nest.place[operand]] % width for loop in kept)


def _row_walk(
    kept: list[Axis], reduced: list[Axis], threads: int, width: int, depth: int, blocks: int = 1
) -> Walk:
    teams = 1 if threads > WARP else NARROW_BLOCK // threads
    grid = ceil_div(_count(kept), teams) * blocks
    return Walk("Rows", kept, reduced, (grid, 1), (threads, teams), threads, width, depth, blocks)


def _rows(nest: LoopNest, kept: list[Axis], reduced: list[Axis]) -> Walk:
    width, ragged_like = _row_packs(nest, kept, reduced)
    depth = DEPTH if width == pack_width(nest, nest.swept_operands, reduced[-1]) else 2 * DEPTH
    threads = min(power_of_two_from(ceil_div(_count(reduced), width * depth)), THREADS)
    walk = _row_walk(kept, reduced, threads, width, depth)
    return replace(walk, sets_team_at_launch=1 < threads < WARP, ragged_like=ragged_like)


def _differs_by_row(nest: LoopNest, operand: Value, kept: list[Axis]) -> bool:
    """A single row has no strides to tell by, and should get the kernel that several do."""
    return operand.shape == nest.shape or any(nest.varies_along(operand, loop) for loop in kept)


def _cost(nodes: Iterable[Node]) -> int:
    ops = (node.op for node in nodes if isinstance(node.op, Pointwise))
    return sum(WORTH_SAVING if op.has_branches else op.instructions for op in ops)


def _is_long_and_light(nest: LoopNest, reduced: list[Axis]) -> bool:
    if not LONG_ROW < _count(reduced) <= LONG_SHARES[-1] * LONG_BLOCK * MAX_CLUSTER:
        return False
    rows = [x.dtype.itemsize for x in nest.swept_inputs if nest.varies_along(x, reduced[-1])]
    nodes = (node for sweep in nest.sweeps for node in nest.nodes_for(sweep.values))
    cost = _cost(node for node in nodes if node.outputs[0].shape == nest.shape)
    return rows == [2] and cost <= LIGHT_FORMULA and not nest.crossing


def _held_rows(nest: LoopNest, kept: list[Axis], reduced: list[Axis], device: DeviceInfo) -> Walk:
    """Each row is read once, into the registers of as many threads as that takes."""
    (width, ragged_like), length = _row_packs(nest, kept, reduced), _count(reduced)
    inputs = nest.swept_inputs
    held = [v for v in inputs if _differs_by_row(nest, v, kept)]
    if device.capability >= (9, 0) and width == 8 and _is_long_and_light(nest, reduced):
        blocks = min(power_of_two_from(ceil_div(length, LONG_ROW)), MAX_CLUSTER)
        share = next(each for each in LONG_SHARES if each * LONG_BLOCK * blocks >= length)
        walk = _row_walk(kept, reduced, LONG_BLOCK, width, share // width, blocks)
        return replace(walk, is_one_batch=True, held=inputs, ragged_like=ragged_like)
    # Up to a warp, narrow packs get a larger team, which uses more of each sector that it touches.
    small_share = max(DEPTH * width, SHARES[0])
    team = max(min(ceil_div(length, small_share), WARP), ceil_div(length, HELD_ELEMENTS))
    team = power_of_two_from(team)
    blocks = min(ceil_div(team, TEAM_BLOCK), MAX_CLUSTER) if device.capability >= (9, 0) else 1
    if team // blocks > 1024 and not nest.crossing:
        # Too long: read it for each sweep.
        return replace(_row_walk(kept, reduced, 1024, width, DEPTH), ragged_like=ragged_like)
    threads = min(team // blocks, 1024)
    share = ceil_div(length, threads * blocks)
    is_tiny = length <= small_share // 2  # Such lengths are few, so each gets a kernel that fits.
    if not is_tiny:
        share = next((each for each in SHARES if each >= share), share)
    depth = ceil_div(share, width)
    walk = replace(
        _row_walk(kept, reduced, threads, width, depth, blocks),
        sets_team_at_launch=not is_tiny and length <= min(WARP * small_share, SHORT_ROW),
        is_one_batch=True,
        held=held,
        ragged_like=ragged_like,
    )

    # Vectors as long as a cluster's row fall out of the L1 cache, so blocks keep them in registers.
    has_vectors = any(nest.varies_along(v, reduced[-1]) for v in inputs if v not in held)
    takes_turns = bool(nest.crossing) or (blocks > 1 and has_vectors and ragged_like is None)
    if not takes_turns and sum(nest.varies_along(v, reduced[-1]) for v in held) < 2:
        # Not full: its branches make it recompute, and the registers saved are worth more. There
        # is then room to load a norm's two vectors with the row, which saves a wait for memory.
        has_room = len(inputs) <= 3 and threads <= TEAM_BLOCK
        saved = _worth_saving(nest, reduced) if ragged_like is None else []
        return replace(walk, held=inputs if has_room else held, saved=saved)
    # In a full walk a spare thread repeats the last row, which a column's sum would count twice.
    # A tiny row has one thread, which just stops.
    has_spares = not is_tiny and _count(kept) % walk.block[1] != 0
    is_full = length == threads * blocks * width * depth and not (nest.crossing and has_spares)
    is_full = is_full and ragged_like is None
    budget = THREADS_TAKING_TURNS if takes_turns else THREADS_HOLDING_SEVERAL
    if nest.crossing:  # Each thread also keeps a sum for each of its columns.
        sums = width * depth * max(len(nest.crossing), 2)
        budget = min(max(SUMS_CROSSING // sums, THREADS), budget)  # Fewer get no more registers.
    else:  # Those figures are for up to 4 bytes held for each element.
        budget = budget * 4 // max(sum(v.dtype.itemsize for v in held if v.shape == nest.shape), 4)
    walk = replace(walk, is_full=is_full, resident_blocks=max(budget // math.prod(walk.block), 1))
    if not takes_turns:
        return walk
    # Clusters cannot use every multiprocessor, and one that had to wait would double the time.
    room = device.multiprocessors * walk.resident_blocks * (0.9 if blocks > 1 else 1)
    grid = min(walk.grid[0], max(int(room) // blocks, 1) * blocks)
    return replace(walk, grid=(grid, 1), takes_turns=True)


def _worth_saving(nest: LoopNest, reduced: list[Axis]) -> list[Value]:
    """The one value that later sweeps need of the first, if costly, as in softmax(gelu(x))."""
    first, *others = nest.sweeps
    made = {
        y for node in nest.nodes_for(first.values) for y in node.outputs if y.shape == nest.shape
    }
    needed = [value for sweep in others for value in sweep.values]
    needed += [x for node in nest.nodes_for(needed, made) for x in node.inputs]
    # Those that lead to another are worked out again, as the argument of a slope is.
    shared = list(made.intersection(needed))
    earlier = {x for node in nest.nodes_for(shared) for x in node.inputs}
    if len(shared := [x for x in shared if x not in earlier]) != 1:
        return []
    cost = _cost(nest.nodes_for(shared))
    vectors = sum(nest.varies_along(value, reduced[-1]) for value in nest.inputs_for(shared)) - 1
    return shared if cost >= WORTH_SAVING or vectors > 1 else []


def _held_columns(nest: LoopNest, kept: list[Axis], reduced: list[Axis]) -> Walk:
    """A short column is one thread's row. Its neighbours' lie beside it, and nothing is joined."""
    held = [value for value in nest.swept_inputs if _differs_by_row(nest, value, kept)]
    walk = _row_walk(kept, reduced, 1, 1, _count(reduced))
    return replace(walk, is_one_batch=True, is_full=True, held=held)


def _column_walk(kept: list[Axis], reduced: list[Axis], across: int, width: int) -> Walk:
    grid, block = (ceil_div(_count(kept), across * width), 1), (across, THREADS // across)
    return Walk("Columns", kept, reduced, grid, block, THREADS, width, DEPTH)


def _even_share(packs: int, most: int) -> int:
    """A block's part of so many, such that few threads idle. Parts meet between sectors."""
    share = ceil_div(packs, ceil_div(packs, most))
    return share if share == packs else share + share % 2


def _columns(nest: LoopNest, kept: list[Axis], reduced: list[Axis], device: DeviceInfo) -> Walk:
    streamed = [v for v in nest.swept_operands if any(nest.varies_along(v, r) for r in reduced)]
    widest = pack_width(nest, streamed, kept[-1])
    of_vectors = 2 * pack_width(nest, nest.swept_operands, kept[-1])  # They may take two loads.
    of_totals = MOST_RUNNING_BYTES // max(map(running_bytes, nest.reductions))
    width = _widest_pack(nest, reduced + kept, min(widest, of_vectors, of_totals))
    packs, most = _count(kept) // width, WARP
    if _count(reduced) <= SHORT_COLUMN:
        share = max(packs // (BLOCKS_TO_SHARE * device.multiprocessors), LINE_OF_PACKS)
        most = min(power_of_two_from(share), WARP)
    walk = _column_walk(kept, reduced, _even_share(packs, most), width)
    # Moments cost more for each batch and for each block, so they get fewer and larger ones.
    has_moments = any(isinstance(node.op, Moment) for node in nest.reductions)
    is_deep = has_moments and len(streamed) == 1
    return replace(walk, depth=DEPTH * min(max(widest // width, 1 + is_deep), 4))


def walk_over_parts(kept: list[Axis], parts: int, run: int) -> Walk:
    """The walk that joins partial results."""
    across = 8 if parts * run > 32 and _count(kept) < 8192 else 32
    loops = [Axis(parts, ()), *[Axis(run, ())] * (run > 1)]
    return _column_walk(kept, loops, min(across, power_of_two_from(_count(kept))), 1)
