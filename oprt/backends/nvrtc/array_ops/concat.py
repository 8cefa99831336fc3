"""The kernel that concatenates many parts, of any sizes and strides, in a few launches."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from oprt.backends.contract import Kernel, Region
from oprt.backends.nvrtc.cpp import HEADERS
from oprt.backends.nvrtc.integers import divisor
from oprt.backends.nvrtc.launches import ARGUMENT_BYTES, Launch, should_launch_dependent
from oprt.dtypes import DType
from oprt.errors import Unsupported
from oprt.graph.ir import Scalar, Value
from oprt.graph.op import MAX_OPERANDS
from oprt.layout import Axis, alignment_of, ceil_div, collapse, extent, memory_order, sliced
from oprt.specs import DeviceInfo

THREADS = 128
SLAB_BYTES = 8 << 20  # What one row of the grid writes. It must stay in the L2 cache meanwhile.
LARGE_PART_BYTES = 1 << 20  # From here on, tiles save more time than a launch takes.
MAX_EXTENT = 2**30  # Offsets have 32 bits, with room for the threads that start past the end.
SOURCE = """#include "concat.cuh"
using namespace oprt;

extern "C" __global__ void __launch_bounds__({threads}) oprt_ConcatPad(
    const __grid_constant__ Parts<{rank}, {capacity}> parts) {{
  concat<{threads}, {units}>(parts);
}}
"""


class Part(NamedTuple):
    """A copy into one window. All but `unit_bytes` counts units, and not elements."""

    operand: int | None  # Which of the region's inputs it reads, or None for zeros.
    unit_bytes: int
    window_start: int
    loops: list[Axis]  # With the source's and the target's strides, which are 1 in the last.

    @property
    def units(self) -> int:
        return math.prod(loop.size for loop in self.loops)

    @property
    def blocks(self) -> int:
        return ceil_div(self.units, THREADS * min(64 // self.unit_bytes, 16))

    def fields(self, rank: int) -> list[int]:
        """Those of the kernel's `Part`."""
        fields = [self.unit_bytes, self.units, self.window_start]
        loops = [Axis(1, (0, 0))] * (rank - len(self.loops)) + self.loops
        for (size, _), (_, strides) in itertools.pairwise(reversed(loops)):
            fields += [size, divisor(size, DType.int32).magic, *strides]
        return fields


def concat_kernel(region: Region, device: DeviceInfo) -> Kernel:
    """What it declines goes to pointwise kernels, where parts of one shape share a launch."""
    (node,) = region.graph.nodes
    (result,), layouts = node.outputs, region.layouts
    if any(isinstance(x, Scalar) for x in node.inputs):
        raise Unsupported("it takes no number as a part")
    if any(abs(end) > MAX_EXTENT for v in layouts for end in extent(v.shape, layouts[v].strides)):
        raise Unsupported("it takes no array that spans more than 2**30 elements")
    arrays = [x for x in node.inputs if x.size]
    places = {x: at for at, x in enumerate(region.graph.inputs)}
    windows = zip(node.inputs, node.attributes["windows"], strict=True)
    parts = [_part(region, x, places[x], window) for x, window in windows if x.size]

    transposed_bytes = sum(x.size * x.dtype.itemsize for x in arrays if _is_transposed(region, x))
    if transposed_bytes >= len(arrays) * LARGE_PART_BYTES > 0:
        raise Unsupported("large transposed parts are quicker to copy in tiles")
    is_one_launch = len({x.shape for x in arrays}) <= 1 and len(arrays) <= MAX_OPERANDS // 2
    if is_one_launch and (transposed_bytes or all(part.unit_bytes == 16 for part in parts)):
        raise Unsupported("a pointwise kernel copies a few parts of one shape as quickly")

    if sum(x.size for x in arrays) == result.size:
        return ConcatKernel([parts], result, device)
    zeros = _part(region, result, None, tuple(map(range, result.shape)))
    return ConcatKernel([[zeros], parts], result, device)


def _is_transposed(region: Region, part: Value) -> bool:
    def innermost(array: Value) -> list[int]:
        order = memory_order(array.shape, region.layouts[array].strides)
        return [axis for axis in order if part.shape[axis] > 1][-1:]

    return innermost(part) != innermost(region.graph.outputs[0])


def _unit_sizes(itemsize: int) -> list[int]:
    """In bytes, widest first. Each adds a branch to compile."""
    return sorted({16, max(itemsize, 4), itemsize}, reverse=True)


def _part(region: Region, value: Value, operand: int | None, window: Sequence[range]) -> Part:
    (result,), itemsize = region.graph.outputs, value.dtype.itemsize
    source, target = region.layouts[value], region.layouts[result]
    target_strides, start = sliced(target.strides, window)
    order = memory_order(result.shape, target.strides)
    outer = collapse(value.shape, [source.strides, target_strides], order)
    run = outer.pop().size if outer and outer[-1].strides == (1, 1) else 1
    offsets = [run, start, *(stride for loop in outer for stride in loop.strides)]
    alignment = alignment_of(source.alignment, target.alignment, math.gcd(*offsets) * itemsize)
    unit_bytes = next(size for size in _unit_sizes(itemsize) if size <= max(alignment, itemsize))
    width = unit_bytes // itemsize
    loops = [Axis(size, tuple(stride // width for stride in strides)) for size, strides in outer]
    return Part(operand, unit_bytes, start // width, [*loops, Axis(run // width, (1, 1))])


class _Batch(NamedTuple):
    """The parts of one launch."""

    operands: list[int | None]
    grid: tuple[int, int]
    table: list[int]  # The end of the kernel's `Parts`, in 64-bit words.

    @classmethod
    def of(cls, parts: list[Part], rank: int, capacity: int) -> _Batch:
        slabs = ceil_div(sum(part.units * part.unit_bytes for part in parts), SLAB_BYTES)
        spare = capacity - len(parts)
        blocks = [ceil_div(part.blocks, slabs) for part in parts] + [0] * spare
        fields = [0, *itertools.accumulate(blocks)]
        fields += [field for part in parts for field in part.fields(rank)]
        table = np.array(fields + [0] * (len(fields) % 2)).astype(np.uint32).view(np.int64)
        operands = [part.operand for part in parts] + [None] * spare
        return cls(operands, (sum(blocks), slabs), table.tolist())


class ConcatKernel(Kernel):
    """Each of its `stages` is written after the one before. Its source names no size."""

    def __init__(self, stages: list[list[Part]], result: Value, device: DeviceInfo) -> None:
        rank = max(len(part.loops) for parts in stages for part in parts)
        capacity = (ARGUMENT_BYTES - 32) // (8 + 16 * rank)  # As `Parts` lays them out.
        units = ", ".join(map(str, _unit_sizes(result.dtype.itemsize)))
        self.source: str = SOURCE.format(threads=THREADS, rank=rank, capacity=capacity, units=units)
        self.batches = [
            _Batch.of(parts[start : start + capacity], rank, capacity)
            for parts in stages
            for start in range(0, len(parts), capacity)
        ]
        whole = Launch("", (sum(math.prod(batch.grid) for batch in self.batches), 1), (THREADS, 1))
        self._is_dependent = should_launch_dependent(whole, [result, result], device)
        self._capability = device.capability

    def load(self, device: str) -> None:
        from oprt.cuda.compiler import load_module
        from oprt.cuda.launching import launcher

        self._module = load_module(self.source, self._capability, HEADERS)
        # The arguments lie side by side as they are packed, so the kernel takes them as one struct.
        self._launchers = [
            launcher(
                self._module.get_kernel("oprt_ConcatPad"),
                grid,
                (THREADS, 1),
                [DType.int64] * (len(operands) + 2),
                [self._is_dependent, *table],
                is_dependent=self._is_dependent,
            )
            for operands, grid, table in self.batches
        ]

    def launch(
        self,
        inputs: Sequence[int],
        outputs: Sequence[int],
        scalars: Sequence[Any],
        workspace: int,
        stream: Any,
    ) -> None:
        for batch, launch in zip(self.batches, self._launchers, strict=True):
            sources = [0 if at is None else inputs[at] for at in batch.operands]
            launch(sources, outputs, (), 0, stream)
