"""The tiles that the kernel can use, and whether it is likely to beat two kernels.

The times are microseconds on one multiprocessor for 128 x 128 results, fitted on an H200.
"""

from typing import NamedTuple

from oprt.backends.nvrtc.matmul.problem import Access, Problem
from oprt.backends.nvrtc.source import ceil_div
from oprt.dtypes import DType
from oprt.graph.ir import Node
from oprt.specs import DeviceInfo

TILE = 128 * 128
PER_K = 0.0056  # At the tensor cores.
PER_OPERAND = 0.7  # To move a 16-bit matrix through a pointwise kernel.
PER_INSTRUCTION = 0.075  # Of a formula, there or in an epilogue.
PER_PLAIN_MATRIX = 3.0  # In an epilogue, without TMA.
SECOND_LAUNCH = 1.0

# Roughly, for 16-bit results. Any other primitive takes one.
INSTRUCTIONS = {"Identity": 0, "Neg": 0, "Abs": 0, "Exp": 2, "Div": 2, "Log": 4, "Sqrt": 4}
INSTRUCTIONS |= {"Rsqrt": 4, "Expm1": 7, "Log1p": 7, "Tanh": 9, "Erfc": 11, "Erf": 11}
# These have branches, whose latency the few warps of an epilogue cannot hide.
BRANCHING = dict.fromkeys(["Sin", "Cos", "Tan", "Atan", "Sinh", "Cosh", "Pow"], 100)


class Tiling(NamedTuple):
    rows: int
    columns: int  # Of sums. A gated layer has two for each result.
    consumers: int

    def across(self, problem: Problem) -> int:
        return ceil_div(problem.n * len(problem.bs), self.columns)

    def pairs(self, problem: Problem) -> int:
        """How many times a cluster takes two tiles."""
        return ceil_div(problem.m, 2 * self.rows) * self.across(problem)


WIDE = Tiling(128, 192, 2)  # Loads least for each product, but has few registers to spare.
ROOMY = Tiling(128, 128, 2)
CROWDED = Tiling(128, 128, 3)  # Gives the formula two turns, at a cost in shared memory.


def tilings_for(problem: Problem) -> list[Tiling]:
    """The likeliest first. The order does not depend on M, so that a new M compiles nothing."""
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
    """The library is credited with filling the GPU perfectly, so a close call goes to it."""
    products, instructions = len(problem.bs), _instructions(problem)
    matrices = {matrix: access for matrix, access in problem.operands if matrix.is_full}
    plain = [matrix.value for matrix, access in matrices.items() if access.is_plain]
    multiplying = PER_K * problem.k * products

    moved = 2 * products + sum(matrix.value.dtype.itemsize / 2 for matrix in matrices)
    second = max(PER_OPERAND * moved, PER_INSTRUCTION * min(instructions, 50))
    tiles = problem.m * problem.n / TILE / device.multiprocessors
    apart = tiles * (multiplying + second) + SECOND_LAUNCH

    area = tiling.rows * tiling.columns / products / TILE
    turns = ceil_div(tiling.pairs(problem), device.multiprocessors // 2)

    def fused(finishing: float) -> float:
        turn = multiplying + max(finishing - multiplying / 4, 0)  # They share instruction slots.
        return area * (turns * turn + 2 * finishing)  # Nothing hides the last tile's formula.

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


def _instructions(problem: Problem) -> int:
    def cost(node: Node) -> int:
        own = (INSTRUCTIONS | BRANCHING).get(node.op.name, 1)
        dtype = node.outputs[0].dtype
        precision = {DType.float32: 3, DType.float64: 20}.get(dtype, 1) if 1 < own < 100 else 1
        return own * precision

    return sum(map(cost, problem.epilogue.graph.nodes))
