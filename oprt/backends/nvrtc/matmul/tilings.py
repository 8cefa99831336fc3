"""The tiles that the kernel can use, and which suits a problem."""

from typing import NamedTuple

from oprt.backends.nvrtc.matmul.problem import Access, Problem
from oprt.layout import ceil_div
from oprt.specs import DeviceInfo

SHARED_BYTES = 227 << 10  # All that a block can have.


class Tiling(NamedTuple):
    rows: int
    columns: int  # Of sums. A gated layer has two for each result.
    consumers: int
    blocks: int = 2  # In a cluster, each with a tile.
    shared_bytes: int = SHARED_BYTES
    shares_a: bool = False  # Whether those tiles lie side by side, and not one above the other.

    @property
    def blocks_across(self) -> int:
        return self.blocks if self.shares_a else 1

    @property
    def blocks_down(self) -> int:
        return self.blocks // self.blocks_across

    @property
    def threads(self) -> int:
        """The producer is one warp, or a warpgroup where it hands its registers to several."""
        return 128 * self.consumers + (128 if self.consumers > 1 else 32)

    def is_cut_short(self, problem: Problem) -> bool:
        """Whether it loads only the rows that a has. matmul.cuh has the same rule."""
        return problem.m < self.rows == 64 and problem.a.along_k and not problem.im2col

    def across(self, problem: Problem) -> int:
        return ceil_div(problem.n * len(problem.bs), self.blocks_across * self.columns)

    def clusters(self, problem: Problem) -> int:
        """How many would cover the result."""
        return ceil_div(problem.m, self.blocks_down * self.rows) * self.across(problem)

    def grid(self, problem: Problem, device: DeviceInfo) -> int:
        room = device.multiprocessors * (SHARED_BYTES // self.shared_bytes)
        return self.blocks * min(self.clusters(problem), room // self.blocks)

    def waves(self, problem: Problem, device: DeviceInfo) -> int:
        """How many tiles the busiest multiprocessor gets."""
        return ceil_div(self.clusters(problem), device.multiprocessors // self.blocks)


WIDE = Tiling(128, 192, 2)  # Loads least for each matmul, but has few registers to spare.
ROOMY = Tiling(128, 128, 2)
CROWDED = Tiling(128, 128, 3)  # Gives the formula two turns, at a cost in shared memory.
SMALL = Tiling(64, 64, 1, blocks=1, shared_bytes=113 << 10)  # Leaves room for a second block.
SMALL_GATED = Tiling(64, 128, 1, blocks=1)


def tilings_for(problem: Problem, device: DeviceInfo) -> list[Tiling]:
    """The likeliest first. M decides only the order of the first two: a small and a large one."""
    matmuls, (large, *others) = len(problem.bs), _large_tilings(problem)
    small = SMALL if matmuls == 1 else SMALL_GATED
    is_small = small.waves(problem, device) * matmuls <= 2
    return [small, large, *others] if is_small else [large, small, *others]


def _large_tilings(problem: Problem) -> list[Tiling]:
    accesses = [access for _, access in problem.operands]
    is_simple = len(accesses) <= 3 and set(accesses) <= {Access.RowVector, Access.TiledOutput}
    if not is_simple:
        return [ROOMY]
    if len(problem.bs) > 1:
        return [ROOMY, CROWDED]
    if 150 * problem.instructions > problem.k:
        return [CROWDED, ROOMY, WIDE]
    fills = WIDE.across(problem) * WIDE.columns <= 1.01 * problem.n
    return [WIDE, ROOMY, CROWDED] if fills else [ROOMY, WIDE, CROWDED]
