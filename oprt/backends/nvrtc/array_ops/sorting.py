"""The kernel for sorts and top-k. sort.cuh says how the first few of a long row are found."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from oprt.backends.contract import Region
from oprt.backends.nvrtc.array_ops.radix_sort import SortKeys, add_radix_sort, sort_keys
from oprt.backends.nvrtc.array_ops.rows import RowView, new_rows, rows_of
from oprt.backends.nvrtc.array_ops.sequence import LaunchSequence, Pointer
from oprt.backends.nvrtc.integers import divisor
from oprt.dtypes import DType
from oprt.errors import Unsupported
from oprt.graph.ir import Node, Value
from oprt.layout import FULL_ALIGNMENT, alignment_of, ceil_div
from oprt.specs import DeviceInfo

THREADS, ITEMS = 256, 16  # As in sort.cuh.
TILE = THREADS * ITEMS
LONGEST_COLUMN = TILE // 8  # A tile of fewer columns would use only part of each sector it reads.
MOST_CHUNK_BITS = 7  # A warp reads that many elements at once, in any dtype.

# Microseconds on an H100, estimated from instruction counts. They only choose the chunks' size.
LAUNCH, PER_BYTE, PER_CHUNK = 2.0, 4e-7, 4e-6
PER_STAGE, PER_ENTRY_AND_STAGE, STAGES_TO_LOAD = 0.1, 2.5e-7, 15


def layouts_wanted(node: Node) -> Mapping[Value, Sequence[int]]:
    """Long columns are worth a transposing copy."""
    if node.builtin != "SortWithPositions":
        return {}
    axis, rank = node.argument("axis"), node.inputs[0].ndim
    order = [*range(axis), *range(axis + 1, rank), axis]
    operands = node.inputs + node.outputs if axis < rank - 1 else ()
    return {value: order for value in operands if value.shape[axis] > LONGEST_COLUMN}


def sort_kernel(region: Region, device: DeviceInfo) -> LaunchSequence:
    (node,) = region.graph.nodes
    (source,) = node.inputs
    axis, kept, descending = map(node.argument, ("axis", "kept", "descending"))
    length = source.shape[axis]
    is_radix = length > TILE and len(kept) > TILE // 2
    kernel = LaunchSequence(region, device, "radix_sort.cuh" if is_radix else "sort.cuh")
    x, values, positions = operands = rows_of(kernel, region, axis)
    is_across = x.are_columns and length > LONGEST_COLUMN and axis == source.ndim - 1
    if is_across or (is_radix and any(each.step != 1 for each in operands)):
        raise Unsupported("its long rows are strided", unless_dense=region.not_contiguous())
    count, dtype, bits = source.size // length, source.dtype, node.argument("key_bits")
    all_bits = 1 if dtype is DType.bool_ else 8 * dtype.itemsize
    bits = all_bits if bits is None else min(max(bits, 1), all_bits)
    if is_radix:
        keys = sort_keys(dtype, bits, descending)
        add_radix_sort(kernel, operands, keys, bits, count, length, kept)
        return kernel
    if from_end := kept.start > 0:  # The end of an order is the start of its reverse.
        values, positions = values.reversed(len(kept)), positions.reversed(len(kept))
        descending = not descending
    position_bits = _bits_for(length)
    keys = sort_keys(dtype, bits, descending)
    entries = _Entries(keys, position_bits, (2**position_bits - 1) * from_end)
    words = 1 if bits + position_bits <= 32 else 2 if bits <= 32 else 3
    selection = _Selection(kernel, entries, words, descending, count, len(kept))
    selection.add(x, values, positions, length, region.layouts[source].alignment)
    return kernel


def _bits_for(count: int) -> int:
    return (count - 1).bit_length()


class _Entries(NamedTuple):
    keys: SortKeys
    position_bits: int
    flipped_positions: int


class _Deal(NamedTuple):
    row_bits: int
    length_bits: int
    are_columns: bool


@dataclass
class _Selection:
    """Adds the launches that find the first `kept` elements of each of `count` rows, in order."""

    kernel: LaunchSequence
    entries: _Entries
    words: int
    descending: bool
    count: int
    kept: int

    def add(
        self, x: RowView, values: RowView, positions: RowView, length: int, alignment: int
    ) -> None:
        _, chunk_bits = _quickest(self.count, length, self.kept, x.base.itemsize)
        if not chunk_bits or (x.are_columns and length <= LONGEST_COLUMN):
            return self._sort(x, values, positions, length, positions.base.as_null(), 0)
        bests = self._chunk_bests(x, length, chunk_bits, alignment)
        winners = new_rows(self.kernel, positions.base, self.count, self.kept)
        self.add(bests, RowView(x.base.as_null()), winners, bests.outer, FULL_ALIGNMENT)
        return self._sort(x, values, positions, length, winners.base, chunk_bits)

    def _chunk_bests(self, x: RowView, length: int, chunk_bits: int, alignment: int) -> RowView:
        chunks, itemsize = ceil_div(length, 2**chunk_bits), x.base.itemsize
        offsets = (each * itemsize for each in (x.outer, x.inner, length, 2**chunk_bits))
        is_packed = x.step == 1 and alignment_of(alignment, *offsets) == FULL_ALIGNMENT
        width, depth = (FULL_ALIGNMENT // itemsize, 2) if is_packed else (1, 8)
        if 2**chunk_bits >= 8 * width * depth:  # Four lanes still read whole sectors together.
            depth *= 2
        team_bits = max(chunk_bits - _bits_for(width * depth), 0)
        bests = new_rows(self.kernel, x.base, self.count, chunks)
        best = "Greatest" if self.descending else "Least"
        self.kernel.add(
            f"find_chunk_bests<{width}, {depth}, {best}, {x.base.type}>",
            str(THREADS),
            ceil_div(self.count * chunks << team_bits, THREADS),
            THREADS,
            x=x,
            bests=bests.base,
            count=self.count * chunks,
            chunks=divisor(chunks),
            length=length,
            chunk_bits=chunk_bits,
            team_bits=team_bits,
        )
        return bests

    def _sort(
        self,
        x: RowView,
        values: RowView,
        positions: RowView,
        length: int,
        winners: Pointer,
        chunk_bits: int,
    ) -> None:
        span_bits = _bits_for(self.kept << chunk_bits if chunk_bits else length)
        # Few rows take smaller tiles, down to one warp, so that more multiprocessors share them.
        share = ceil_div(self.count << span_bits, 2 * self.kernel.device.multiprocessors)
        tile_bits = max(_bits_for(min(max(share, 32 * ITEMS), TILE)), span_bits)
        row_bits, result = tile_bits - span_bits, positions if positions.base.is_set else values
        self.kernel.add(
            f"sort_tiles<{self.words}, {x.base.type}, {positions.base.type}>",
            f"{THREADS}, {2 if self.words == 3 else 3}",
            ceil_div(self.count, 2**row_bits),
            2**tile_bits // ITEMS,
            x=x,
            values=values,
            positions=positions,
            entries=self.entries,
            rows=self.count,
            length=length,
            kept=self.kept,
            winners=winners,
            chunk_bits=chunk_bits,
            reads=_Deal(row_bits, span_bits, x.are_columns),
            writes=_Deal(row_bits, _bits_for(self.kept), result.are_columns),
        )


@functools.lru_cache(maxsize=1024)
def _quickest(count: int, length: int, kept: int, itemsize: int) -> tuple[float, int]:
    """The time to select from these rows, and the chunk size in bits, or 0 to sort them whole."""

    def sorting(entries: int) -> float:
        bits = _bits_for(entries)
        stages = bits * (bits + 1) // 2 + STAGES_TO_LOAD
        return LAUNCH + stages * (PER_STAGE + (count << bits) * PER_ENTRY_AND_STAGE)

    routes = [(sorting(length), 0)] if length <= TILE else []
    for bits in range(1, MOST_CHUNK_BITS + 1):
        if kept << bits <= min(TILE, length - 1):
            chunks = ceil_div(length, 2**bits)
            reading = LAUNCH + count * (length * itemsize * PER_BYTE + chunks * PER_CHUNK)
            ranking, _ = _quickest(count, chunks, kept, itemsize)
            routes.append((reading + ranking + sorting(kept << bits), bits))
    return min(routes)
