"""The launches that sort long rows, eight bits of the key at a time."""

from typing import NamedTuple

from oprt.backends.nvrtc.array_ops.rows import RowView, new_rows
from oprt.backends.nvrtc.array_ops.scan import Scan
from oprt.backends.nvrtc.array_ops.sequence import LaunchSequence, null
from oprt.backends.nvrtc.integers import divisor
from oprt.dtypes import DType
from oprt.layout import ceil_div

RADIX = 256  # As in radix_sort.cuh.
RESIDENT_BLOCKS = 3
FEW_TILES = 32  # Each block adds up the counts of so many itself, which saves a launch.


class SortKeys(NamedTuple):
    """As in sort_keys.cuh."""

    flipped: int


def sort_keys(dtype: DType, bits: int, descending: bool) -> SortKeys:
    has_sign = not dtype.is_floating and bits == 8 * dtype.itemsize
    return SortKeys((2**bits - 1) * descending ^ has_sign << (bits - 1))


class _Pass(NamedTuple):
    keys: SortKeys
    shift: int
    length: int
    tiles: int


def add_radix_sort(
    kernel: LaunchSequence,
    operands: list[RowView],
    keys: SortKeys,
    bits: int,
    count: int,
    length: int,
    kept: range,
) -> None:
    x, values, positions = operands
    items = 16 if x.base.itemsize <= 4 else 12  # What fits in shared memory.
    tiles, shifts = ceil_div(length, RADIX * items), range(0, bits, 8)
    counts = new_rows(kernel, null(DType.int32), count * RADIX, tiles)
    if tiles <= FEW_TILES:  # Threads then read across the digits.
        counts = RowView(counts.base, RADIX, RADIX * tiles, 1, divisor(RADIX))

    origins = RowView(null(DType.int32))
    spares = [
        (
            new_rows(kernel, x.base, count, length),
            new_rows(kernel, origins.base, count, length) if positions.base.is_set else origins,
        )
        for _ in shifts[1:3]
    ]
    for number, shift in enumerate(shifts):
        is_last, radix = shift == shifts[-1], _Pass(keys, shift, length, tiles)
        moved, their_origins = (values, positions) if is_last else spares[number % 2]
        written, types = kept if is_last else range(length), f"{items}, {x.base.type}"
        shape = count * tiles, RADIX
        kernel.add(f"count_digits<{types}>", str(RADIX), *shape, x=x, counts=counts, radix=radix)
        if tiles > FEW_TILES:
            Scan.of(kernel, "add", DType.int32).rows(counts, counts, count * RADIX, tiles)
        kernel.add(
            f"move_by_digit<{types}, {their_origins.base.type}>",
            f"{RADIX}, {RESIDENT_BLOCKS}",
            *shape,
            x=x,
            origins=origins,
            values=moved,
            positions=their_origins,
            counts=counts,
            are_counts_scanned=tiles > FEW_TILES,
            radix=radix,
            first_kept=written.start,
            kept=len(written),
        )
        x, origins = moved, their_origins
