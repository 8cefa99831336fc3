"""The walks in which a team of threads takes all the terms of one total."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from oprt.backends.loop_nest import LoopNest
from oprt.backends.nvrtc.integers import power_of_two_from
from oprt.backends.nvrtc.packs import can_pack, pack_width, widest_pack
from oprt.backends.nvrtc.walks import (
    DEPTH,
    HELD_ELEMENTS,
    THREADS,
    THREADS_TO_FILL,
    WARP,
    Walk,
    points,
    split_among_blocks,
)
from oprt.graph.ir import Node, Value
from oprt.graph.primitives import Pointwise
from oprt.layout import Axis, ceil_div
from oprt.specs import DeviceInfo

NARROW_BLOCK = 128  # As in reduce.cuh.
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
WORTH_SAVING = 8  # Instructions for each element, against a register for each.
# What one multiprocessor takes on at once, which caps the registers. Measured on an H200.
THREADS_HOLDING_SEVERAL, THREADS_TAKING_TURNS, SUMS_CROSSING = 768, 512, 18432


def streamed_rows(
    nest: LoopNest, kept: list[Axis], reduced: list[Axis], device: DeviceInfo
) -> Walk:
    width, ragged_like = _row_packs(nest, kept, reduced)
    depth = DEPTH if width == pack_width(nest, nest.swept_operands, reduced[-1]) else 2 * DEPTH
    threads = min(power_of_two_from(ceil_div(points(reduced), width * depth)), THREADS)
    walk = _row_walk(kept, reduced, threads, width, depth)
    walk = replace(walk, sets_team_at_launch=1 < threads < WARP, ragged_like=ragged_like)
    return walk if threads < THREADS else split_among_blocks(walk, THREADS_TO_FILL, device)


def held_rows(nest: LoopNest, kept: list[Axis], reduced: list[Axis], device: DeviceInfo) -> Walk:
    """Each row is read once, into the registers of as many threads as that takes."""
    (width, ragged_like), length = _row_packs(nest, kept, reduced), points(reduced)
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
    has_spares = not is_tiny and points(kept) % walk.block[1] != 0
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


def held_columns(nest: LoopNest, kept: list[Axis], reduced: list[Axis]) -> Walk:
    """A short column is one thread's row. Its neighbours' lie beside it, and nothing is joined."""
    held = [value for value in nest.swept_inputs if _differs_by_row(nest, value, kept)]
    walk = _row_walk(kept, reduced, 1, 1, points(reduced))
    return replace(walk, is_one_batch=True, is_full=True, held=held)


def _row_packs(nest: LoopNest, kept: list[Axis], reduced: list[Axis]) -> tuple[int, Value | None]:
    """The width, and `ragged_like` where that allows a wider one."""
    width = min(pack_width(nest, nest.swept_operands, reduced[-1]), 8)
    aligned = widest_pack(nest, kept + reduced, width)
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
    grid = ceil_div(points(kept), teams) * blocks
    return Walk("Rows", kept, reduced, (grid, 1), (threads, teams), threads, width, depth, blocks)


def _differs_by_row(nest: LoopNest, operand: Value, kept: list[Axis]) -> bool:
    """A single row has no strides to tell by, and should get the kernel that several do."""
    return operand.shape == nest.shape or any(nest.varies_along(operand, loop) for loop in kept)


def _cost(nodes: Iterable[Node]) -> int:
    ops = (node.op for node in nodes if isinstance(node.op, Pointwise))
    return sum(WORTH_SAVING if op.has_branches else op.instructions for op in ops)


def _is_long_and_light(nest: LoopNest, reduced: list[Axis]) -> bool:
    if not LONG_ROW < points(reduced) <= LONG_SHARES[-1] * LONG_BLOCK * MAX_CLUSTER:
        return False
    rows = [x.dtype.itemsize for x in nest.swept_inputs if nest.varies_along(x, reduced[-1])]
    nodes = (node for sweep in nest.sweeps for node in nest.nodes_for(sweep.values))
    cost = _cost(node for node in nodes if node.outputs[0].shape == nest.shape)
    return rows == [2] and cost <= LIGHT_FORMULA and not nest.crossing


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
