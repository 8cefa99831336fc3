"""The tiles that the kernel can use, and whether it is likely to beat two kernels.

The times are microseconds on one multiprocessor for 128 x 128 results, fitted on an H200.
"""

from collections.abc import Callable
from typing import NamedTuple

from oprt.backends.nvrtc.matmul.problem import Access, Problem
from oprt.backends.nvrtc.source import ceil_div
from oprt.dtypes import DType
from oprt.graph.ir import Node
from oprt.specs import DeviceInfo

SHARED_BYTES = 227 << 10  # All that a block can have.
TILE = 128 * 128
PER_K = 0.0056  # At the tensor cores.
PER_OPERAND = 0.7  # To move a 16-bit matrix through a pointwise kernel.
PER_INSTRUCTION = 0.075  # Of a formula, there or in an epilogue.
PER_PLAIN_MATRIX = 3.0  # In an epilogue, without TMA.
SECOND_LAUNCH = 1.0
# A small product takes the time of its launches, and of one block's loads.
SMALL_LAUNCH = 2.3
SMALL_PER_K = 0.0017  # For a tile of 64 x 64.
LIBRARY_PER_K = 0.0008  # Its tiles can be narrower still, or split k.

# Roughly, for 16-bit results. Any other primitive takes one.
INSTRUCTIONS = {"Identity": 0, "Neg": 0, "Abs": 0, "Exp": 2, "Div": 2, "Log": 4, "Sqrt": 4}
INSTRUCTIONS |= {"Rsqrt": 4, "Expm1": 7, "Log1p": 7, "Tanh": 9, "Erfc": 11, "Erf": 11}
# These have branches, whose latency the few warps of an epilogue cannot hide.
BRANCHING = dict.fromkeys(["Sin", "Cos", "Tan", "Atan", "Sinh", "Cosh", "Pow"], 100)

# The time of the library's route, and the fused kernel's for a given time of its epilogue.
Estimate = tuple[float, Callable[[float], float]]


class Tiling(NamedTuple):
    rows: int
    columns: int  # Of sums. A gated layer has two for each result.
    consumers: int
    blocks: int = 2  # In a cluster, each with a tile.
    shared_bytes: int = SHARED_BYTES

    @property
    def threads(self) -> int:
        return 128 * (self.consumers + 1)

    def across(self, problem: Problem) -> int:
        return ceil_div(problem.n * len(problem.bs), self.columns)

    def clusters(self, problem: Problem) -> int:
        """How many would cover the result."""
        return ceil_div(problem.m, self.blocks * self.rows) * self.across(problem)

    def grid(self, problem: Problem, device: DeviceInfo) -> int:
        room = device.multiprocessors * (SHARED_BYTES // self.shared_bytes)
        return self.blocks * min(self.clusters(problem), room // self.blocks)

    def turns(self, problem: Problem, device: DeviceInfo) -> int:
        """The tiles of the busiest multiprocessor."""
        return ceil_div(self.clusters(problem), device.multiprocessors // self.blocks)


WIDE = Tiling(128, 192, 2)  # Loads least for each product, but has few registers to spare.
ROOMY = Tiling(128, 128, 2)
CROWDED = Tiling(128, 128, 3)  # Gives the formula two turns, at a cost in shared memory.
SMALL = Tiling(64, 64, 1, blocks=1, shared_bytes=113 << 10)  # Leaves room for a second block.
SMALL_GATED = Tiling(64, 128, 1, blocks=1)


def tilings_for(problem: Problem, device: DeviceInfo) -> list[Tiling]:
    """The likeliest first. M decides only the order of the first two: a small and a large one."""
    products, (large, *others) = len(problem.bs), _large_tilings(problem)
    small = SMALL if products == 1 else SMALL_GATED
    is_small = small.turns(problem, device) * products <= 2
    return [small, large, *others] if is_small else [large, small, *others]


def _large_tilings(problem: Problem) -> list[Tiling]:
    accesses = [access for _, access in problem.operands]
    is_simple = len(accesses) <= 3 and set(accesses) <= {Access.RowVector, Access.TiledOutput}
    if not is_simple:
        return [ROOMY]
    if len(problem.bs) > 1:
        return [ROOMY, CROWDED]
    if 150 * _instructions(problem) > problem.k:
        return [CROWDED, ROOMY, WIDE]
    fills = WIDE.across(problem) * WIDE.columns <= 1.01 * problem.n
    return [WIDE, ROOMY, CROWDED] if fills else [ROOMY, WIDE, CROWDED]


def drawback_of(problem: Problem, tiling: Tiling, device: DeviceInfo) -> str | None:
    estimate = _estimate_large if tiling.blocks > 1 else _estimate_small
    apart, fused = estimate(problem, tiling, device)
    instructions = _instructions(problem)
    plain = [each.value for each, access in problem.operands if each.is_full and access.is_plain]
    formula = PER_INSTRUCTION * instructions
    if fused(formula + PER_PLAIN_MATRIX * len(plain)) <= apart:
        return None
    if fused(formula) <= apart:
        cause = f"it would move {plain[0]!r} element by element"
    elif fused(min(formula, 1)) <= apart and instructions > 30:
        cause = "the formula is long"
    else:
        cause = "its tiles would leave much of the GPU idle"
    return f"its matmul is likely to be slower than two kernels, as {cause}"


def _estimate_large(problem: Problem, tiling: Tiling, device: DeviceInfo) -> Estimate:
    """The library is credited with filling the GPU perfectly, so a close call goes to it."""
    products, turns = len(problem.bs), tiling.turns(problem, device)
    multiplying = PER_K * problem.k * products
    matrices = {matrix for matrix, _ in problem.operands if matrix.is_full}
    moved = 2 * products + sum(matrix.value.dtype.itemsize / 2 for matrix in matrices)
    second = max(PER_OPERAND * moved, PER_INSTRUCTION * min(_instructions(problem), 50))
    tiles = problem.m * problem.n / TILE / device.multiprocessors
    area = tiling.rows * tiling.columns / products / TILE

    def fused(finishing: float) -> float:
        turn = multiplying + max(finishing - multiplying / 4, 0)  # They share instruction slots.
        return area * (turns * turn + 2 * finishing)  # Nothing hides the last tile's formula.

    return tiles * (multiplying + second) + SECOND_LAUNCH, fused


def _estimate_small(problem: Problem, tiling: Tiling, device: DeviceInfo) -> Estimate:
    products, turns = len(problem.bs), tiling.turns(problem, device)
    loading = SMALL_PER_K * problem.k * (1 + products) / 2
    apart = products * (SMALL_LAUNCH + LIBRARY_PER_K * problem.k) + SMALL_LAUNCH
    return apart, lambda finishing: SMALL_LAUNCH + turns * (loading + finishing * 64 * 64 / TILE)


def _instructions(problem: Problem) -> int:
    def cost(node: Node) -> int:
        own = (INSTRUCTIONS | BRANCHING).get(node.op.name, 1)
        dtype = node.outputs[0].dtype
        precision = {DType.float32: 3, DType.float64: 20}.get(dtype, 1) if 1 < own < 100 else 1
        return own * precision

    return sum(map(cost, problem.epilogue.graph.nodes))
