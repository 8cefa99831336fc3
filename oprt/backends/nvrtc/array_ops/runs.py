"""The kernel that reduces the runs of a sorted list of keys. See runs.cuh."""

import math
from typing import NamedTuple

from oprt.backends.contract import Region
from oprt.backends.nvrtc.array_ops.by_key import KeyedKernel, Matrices
from oprt.backends.nvrtc.array_ops.sequence import Pointer
from oprt.backends.nvrtc.cpp import templated
from oprt.backends.nvrtc.integers import Divisor, divisor
from oprt.layout import FULL_ALIGNMENT, ceil_div
from oprt.specs import DeviceInfo

LEVEL_BITS = 4  # As in runs.cuh.
THREADS, FILL_DEPTH = 256, 4
MOST_ROOTS = 64  # Nodes in the tree's top level, which one thread may have to walk.
LONG_RUN = 8  # Rows for each key, from which searching for a run beats testing each row.


class _Runs(NamedTuple):
    values: Matrices
    keys: Pointer
    positions: Pointer
    tree: Matrices
    length: int
    size: int
    key_batch_stride: int
    levels: int


class _Items(NamedTuple):
    threads: int
    in_batch: Divisor
    packs: Divisor


class RunsKernel(KeyedKernel):
    def __init__(self, region: Region, device: DeviceInfo) -> None:
        super().__init__(region, device, "runs.cuh")
        self.require_contiguous(*self.node.inputs[1:], self.result)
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
        values_type = self.values_type(values, self._pack)
        types = self.totals_type(self._pack), values_type, keys.type, tree.type_for(self._pack)
        runs_type = templated("Runs", *types)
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
