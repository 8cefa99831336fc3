"""How a reduction's points are dealt out to threads. reduce.cuh has the other half."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from oprt.graph.ir import Value
from oprt.layout import Axis, ceil_div
from oprt.specs import DeviceInfo

WARP, THREADS = 32, 256
DEPTH = 4  # Loads in flight for each thread and operand.
THREADS_TO_FILL = 1024  # One multiprocessor, at that depth.
HELD_ELEMENTS = 32  # Of each input's row, that a thread keeps in registers.
SHORT_COLUMN = 1023  # Up to this length, a split and its join cost more than narrow blocks do.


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


def points(loops: Sequence[Axis]) -> int:
    return math.prod(loop.size for loop in loops)


def split_among_blocks(walk: Walk, threads: int, device: DeviceInfo) -> Walk:
    """With each total shared among as many blocks as give each multiprocessor so many threads."""
    resident, terms = threads // THREADS, points(walk.reduced)
    wanted = device.multiprocessors * resident // walk.grid[0]
    per_batch = walk.depth * (walk.threads * walk.width if walk.kind == "Rows" else walk.block[1])
    splits, batches = max(1, min(wanted, terms // (4 * per_batch))), ceil_div(terms, per_batch)
    if batches > 4 and terms > SHORT_COLUMN:
        # A few long rows, such as one token's logits, would leave most multiprocessors idle.
        splits = max(splits, min(device.multiprocessors // walk.grid[0], batches))
    return replace(walk, may_split=True, grid=(walk.grid[0], splits), resident_blocks=resident)
