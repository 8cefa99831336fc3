"""The kernel that reduces by a few keys, in tables in shared memory. See histogram.cuh."""

import math
from typing import NamedTuple

from oprt.backends.contract import Region
from oprt.backends.nvrtc.array_ops.by_key import KeyedKernel
from oprt.backends.nvrtc.array_ops.sequence import Pointer
from oprt.backends.nvrtc.cpp import templated
from oprt.backends.nvrtc.integers import Divisor, divisor, power_of_two_from, power_of_two_within
from oprt.layout import FULL_ALIGNMENT, ceil_div
from oprt.specs import DeviceInfo

BLOCK_WARPS = 4  # As in histogram.cuh.
# A block's shared memory, in two sizes. Six of the larger fit on a multiprocessor.
SMALL_TABLES, LARGE_TABLES, RESIDENT_BLOCKS = 2**13, 2**15, 6
NARROWEST_TILE = 16  # Columns. Fewer would use only part of each sector that they read.
DEPTH = 8  # Steps whose loads a warp has in flight.
FEWEST_STEPS = 2 * DEPTH  # That are worth a further table.
JOINING_THREADS = 256  # At least, in a block that joins the splits.


class _Histogram(NamedTuple):
    batch: int
    rows: int
    size: int
    width: int
    key_batch_stride: int
    key_stride: int
    tiles: Divisor
    splits: Divisor
    split_rows: int
    team_bits: int
    warps: int
    lane_bits: int
    slots: int
    sharers: int
    key_bits: int


class HistogramKernel(KeyedKernel):
    def __init__(self, region: Region, device: DeviceInfo) -> None:
        super().__init__(region, device, "histogram.cuh")
        self.require_contiguous(self.result)
        pack = math.gcd(self.width, FULL_ALIGNMENT // self.total.itemsize)
        plan, block_bytes, depth = self._plan(pack)
        values, result, splits = self.matrices(self.values), self.matrices(self.result), plan.splits
        if splits.size > 1:
            result = self.reserve_totals(splits.size * self.batch, self.size, self.width)
        types = self.totals_type(pack), self.values_type(values, pack), result.type_for(pack)
        tasks = self.batch * plan.tiles.size * splits.size
        self.add(
            templated("histogram", block_bytes, depth, *types),
            f"{32 * BLOCK_WARPS}, {RESIDENT_BLOCKS}",
            ceil_div(tasks << plan.team_bits, 32 * BLOCK_WARPS),
            32 * BLOCK_WARPS,
            values=values,
            keys=self.pointer_to(self.keys),
            result=result,
            start_bits=self.start_bits,
            plan=plan,
        )
        if splits.size > 1:
            self._join_splits(result.base, splits.size)

    def _plan(self, pack: int) -> tuple[_Histogram, int, int]:
        """With the shared memory of a block, and the steps that a warp takes at once."""
        slot_bytes, packs = self.size * pack * self.total.itemsize, self.width // pack
        ample_slots = LARGE_TABLES // BLOCK_WARPS // slot_bytes  # Leave each warp a table.
        wanted = min(max(ample_slots, NARROWEST_TILE // pack), power_of_two_from(packs), 32)
        lanes = power_of_two_within(LARGE_TABLES // slot_bytes, wanted)
        steps, tiles = ceil_div(self.count, 32 // lanes), ceil_div(packs, lanes)
        # With more copies of a table, fewer of a step's rows meet in one.
        slots = lanes * power_of_two_within(min(ample_slots, 32) // lanes, steps // FEWEST_STEPS)
        tables = power_of_two_within(LARGE_TABLES // (slots * slot_bytes), BLOCK_WARPS)
        warps = power_of_two_within(steps // DEPTH, tables)
        teams, depth = tables // warps, DEPTH if steps > 2 else 1

        wave = self.device.multiprocessors * RESIDENT_BLOCKS * teams
        splits = max(min(wave // (self.batch * tiles), steps // (warps * FEWEST_STEPS)), 1)
        rows_at_once = warps * depth * 32 // lanes
        split_rows = ceil_div(self.count, splits * rows_at_once) * rows_at_once
        plan = _Histogram(
            batch=self.batch,
            rows=self.count,
            size=self.size,
            width=self.width,
            key_batch_stride=self.strides(self.keys)[0],
            key_stride=self.strides(self.keys)[1],
            tiles=divisor(tiles),
            splits=divisor(ceil_div(self.count, split_rows)),
            split_rows=split_rows,
            team_bits=(32 * BLOCK_WARPS // teams).bit_length() - 1,
            warps=warps,
            lane_bits=lanes.bit_length() - 1,
            slots=slots,
            sharers=sum(1 << lane for lane in range(0, 32, slots)),
            key_bits=(self.size - 1).bit_length(),
        )
        is_small = tables * slots * slot_bytes <= SMALL_TABLES
        return plan, SMALL_TABLES if is_small else LARGE_TABLES, depth

    def _join_splits(self, partials: Pointer, splits: int) -> None:
        down = power_of_two_within(splits // DEPTH, 32)
        across = max(JOINING_THREADS // down, 32)
        self.add(
            f"join_splits<{self.totals_type(1)}>",
            "1024",
            ceil_div(self.result.size, across),
            across * down,
            partials=partials,
            result=self.pointer_to(self.result),
            start_bits=self.start_bits,
            count=self.result.size,
            splits=splits,
            width_bits=across.bit_length() - 1,
        )
