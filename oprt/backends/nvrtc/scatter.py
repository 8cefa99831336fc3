"""The kernels for reductions by key. histogram.cuh and runs.cuh say how they work."""

import math
from typing import Any, NamedTuple

import numpy as np

from oprt.backends.contract import Region
from oprt.backends.nvrtc.sequence import LaunchSequence, Pointer
from oprt.backends.nvrtc.source import Divisor, ceil_div, divisor, power_of_two_from
from oprt.errors import Unsupported
from oprt.graph.ir import Value
from oprt.graph.registry import builtins
from oprt.layout import FULL_ALIGNMENT, Strides, alignment_of, broadcast_strides, dense_strides
from oprt.specs import DeviceInfo

BLOCK_WARPS, LEVEL_BITS = 4, 4  # As in the headers.

# A block's shared memory, in two sizes. Six of the larger fit on a multiprocessor.
SMALL_TABLES, LARGE_TABLES, RESIDENT_BLOCKS = 2**13, 2**15, 6
NARROWEST_TILE = 16  # Columns. Fewer would use only part of each sector that they read.
DEPTH = 8  # Steps whose loads a warp has in flight.
FEWEST_STEPS = 2 * DEPTH  # That are worth a further table.

THREADS, FILL_DEPTH = 256, 4
MOST_ROOTS = 64  # Nodes in the tree's top level, which one thread may have to walk.
LONG_RUN = 8  # Rows for each key, from which searching for a run beats testing each row.


class _Matrices(NamedTuple):
    base: Pointer
    batch_stride: int
    row_stride: int
    column_stride: int

    def type_for(self, width: int, alignment: int = FULL_ALIGNMENT) -> str:
        """In C++, for threads that take `width` columns each."""
        base, *outer, step = self
        aligned = alignment_of(alignment, *(stride * base.itemsize for stride in outer))
        piece = min(width, aligned // base.itemsize) if step == 1 else 1
        return f"Matrices<{base.type}, {width}, {max(piece, 1)}>"

    def in_groups(self, width: int) -> "_Matrices":
        """Each `width` batches, of one column, as the columns of one."""
        return self._replace(
            batch_stride=self.batch_stride * width, column_stride=self.batch_stride
        )


class _KeyedKernel(LaunchSequence):
    """Its operands are the values [batch, count, width], the keys, and the result."""

    def __init__(self, region: Region, device: DeviceInfo, header: str) -> None:
        super().__init__(region, device, header)
        (self.node,) = region.graph.nodes
        self.layouts, (self.result,) = region.layouts, self.node.outputs
        self.values, self.keys = self.node.inputs[:2]
        self.batch, self.count, self.width = self.values.shape
        self.size, self.reduction = map(self.node.argument, ("size", "reduction"))
        dtype = self.result.dtype.computed_in
        start = np.array(builtins[self.reduction].start(dtype), dtype.numpy)  # type: ignore[attr-defined]
        self.total = Pointer(dtype, dtype.itemsize)
        self.start_bits = int.from_bytes(start.tobytes(), "little")
        # The tables read their keys in any layout, but sorted ones come dense.
        dense = self.node.outputs + self.node.inputs[1:] * (len(self.node.inputs) > 2)
        if awkward := [value for value in region.not_contiguous() if value in dense]:
            raise Unsupported("it needs row-major arrays", unless_dense=awkward)

    def strides(self, value: Value) -> Strides:
        return broadcast_strides(value.shape, self.layouts[value].strides, value.ndim)

    def matrices(self, value: Value) -> _Matrices:
        return _Matrices(self.pointer_to(value), *self.strides(value))

    def reserve_totals(self, batch: int, rows: int, width: int) -> _Matrices:
        base = self.reserve(self.total, batch * rows * width)
        return _Matrices(base, *dense_strides((batch, rows, width)))

    def totals_type(self, width: int) -> str:
        return f"Totals<{self.reduction}, {self.total.type}, {width}>"


class _Histogram(NamedTuple):
    batch: int
    count: int  # type: ignore[assignment]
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


def _power_of_two_within(count: int, most: int) -> int:
    return 1 << max(min(count, most), 1).bit_length() - 1


class HistogramKernel(_KeyedKernel):
    def __init__(self, region: Region, device: DeviceInfo) -> None:
        super().__init__(region, device, "histogram.cuh")
        pack = math.gcd(self.width, FULL_ALIGNMENT // self.total.itemsize)
        plan, block_bytes, depth = self._plan(pack)
        values, result, splits = self.matrices(self.values), self.matrices(self.result), plan.splits
        if splits.size > 1:
            result = self.reserve_totals(splits.size * self.batch, self.size, self.width)
        types = values.type_for(pack, self.layouts[self.values].alignment), result.type_for(pack)
        self.add(
            f"histogram<{block_bytes}, {depth}, {self.totals_type(pack)}, {', '.join(types)}>",
            f"{32 * BLOCK_WARPS}, {RESIDENT_BLOCKS}",
            ceil_div(
                self.batch * plan.tiles.size * splits.size << plan.team_bits, 32 * BLOCK_WARPS
            ),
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
        slot_bytes = self.size * pack * self.total.itemsize
        ample_slots, packs = LARGE_TABLES // BLOCK_WARPS // slot_bytes, self.width // pack
        lanes = _power_of_two_within(max(ample_slots, NARROWEST_TILE // pack), 32)
        lanes = _power_of_two_within(
            LARGE_TABLES // slot_bytes, min(lanes, power_of_two_from(packs))
        )
        steps, tiles = ceil_div(self.count, 32 // lanes), ceil_div(packs, lanes)
        # With more copies of a table, fewer of a step's rows meet in one.
        slots = lanes * _power_of_two_within(min(ample_slots, 32) // lanes, steps // FEWEST_STEPS)
        tables = _power_of_two_within(LARGE_TABLES // (slots * slot_bytes), BLOCK_WARPS)
        warps = _power_of_two_within(steps // DEPTH, tables)
        teams, depth = tables // warps, DEPTH if steps > 2 else 1

        wave = self.device.multiprocessors * RESIDENT_BLOCKS * teams
        splits = max(min(wave // (self.batch * tiles), steps // (warps * FEWEST_STEPS)), 1)
        rows_at_once = warps * depth * 32 // lanes
        split_rows = ceil_div(self.count, splits * rows_at_once) * rows_at_once
        plan = _Histogram(
            *(self.batch, self.count, self.size, self.width, *self.strides(self.keys)),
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
        down = _power_of_two_within(splits // DEPTH, 32)
        across = max(THREADS // down, 32)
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


class _Runs(NamedTuple):
    values: _Matrices
    keys: Pointer
    positions: Pointer
    tree: _Matrices
    length: int
    size: int
    key_batch_stride: int
    levels: int


class _Items(NamedTuple):
    threads: int
    in_batch: Divisor
    packs: Divisor


class RunsKernel(_KeyedKernel):
    def __init__(self, region: Region, device: DeviceInfo) -> None:
        super().__init__(region, device, "runs.cuh")
        values, result = self.matrices(self.values), self.matrices(self.result)
        self._pack = math.gcd(self.width, FULL_ALIGNMENT // self.values.dtype.itemsize)
        if self.width == len(self.keys) == 1:  # Then several batches can share a thread's keys.
            self._pack = self.width = math.gcd(self.batch, 4)
            self.batch //= self.width
            values, result = values.in_groups(self.width), result.in_groups(self.width)
        levels = 1
        while self._nodes(levels) > MOST_ROOTS:
            levels += 1
        tree = self.reserve_totals(self.batch, max(2 * self._nodes(1), 1), self.width)
        keys, positions = map(self.pointer_to, self.node.inputs[1:])
        key_batch_stride = self.strides(self.keys)[0]
        runs = _Runs(values, keys, positions, tree, self.count, self.size, key_batch_stride, levels)
        values_type = values.type_for(self._pack, self.layouts[self.values].alignment)
        types = self.totals_type(self._pack), values_type, keys.type, tree.type_for(self._pack)
        runs_type = f"Runs<{', '.join(types)}>"
        for level in range(1, levels + 1):
            self._build_level(runs_type, runs, level)
        searches = self.count >= LONG_RUN * self.size
        items = self._items(self.size if searches else self.count)
        self.add(
            f"reduce_runs<{runs_type}, {result.type_for(self._pack)}>",
            f"{THREADS}, 4",
            ceil_div(items.threads, THREADS),
            THREADS,
            runs=runs,
            items=items,
            result=result,
            searches=searches,
            is_compact=self.node.argument("compact"),
        )

    def _nodes(self, level: int) -> int:
        return self.count >> LEVEL_BITS * level

    def _items(self, in_batch: int) -> _Items:
        packs = self.width // self._pack
        return _Items(self.batch * in_batch * packs, divisor(max(in_batch, 1)), divisor(packs))

    def _build_level(self, runs_type: str, runs: _Runs, level: int) -> None:
        result, items = self.pointer_to(self.result), self._items(self._nodes(level))
        in_block = THREADS * FILL_DEPTH * FULL_ALIGNMENT // result.itemsize
        fillers = ceil_div(self.result.size, runs.levels * in_block)
        builders, filled = ceil_div(items.threads, THREADS), (level - 1) * fillers * in_block
        self.add(
            f"build_level<{FILL_DEPTH}, {self.totals_type(self._pack)}, {runs_type}>",
            f"{THREADS}, 4",
            builders + fillers,
            THREADS,
            runs=runs,
            items=items,
            level=level,
            start_bits=self.start_bits,
            share=result.advanced(filled),
            share_size=self.result.size - filled,
            first_filler=builders,
        )


KERNELS: dict[str, Any] = {"ReduceByKey": HistogramKernel, "ReduceRuns": RunsKernel}
