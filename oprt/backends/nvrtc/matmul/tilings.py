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
    fills = WIDE.across(problem) * WIDE.columns <= 1.05 * ROOMY.across(problem) * ROOMY.columns
    is_short = 150 * _instructions(problem) <= problem.k
    return [WIDE, CROWDED, ROOMY] if fills and is_short else [CROWDED, ROOMY, WIDE]


def drawback_of(problem: Problem, tiling: Tiling, device: DeviceInfo) -> str | None:
    """The library is credited with filling the GPU perfectly, so a close call goes to it."""
    products, matrices = len(problem.bs), [each for each in problem.operands if each[0].is_full]
    plain = sum(access in (Access.PlainInput, Access.PlainOutput) for _, access in matrices)
    multiplying = PER_K * problem.k * products
    finishing = PER_INSTRUCTION * _instructions(problem) + PER_PLAIN_MATRIX * plain

    area = tiling.rows * tiling.columns / products / TILE
    turns = ceil_div(tiling.pairs(problem), device.multiprocessors // 2)
    turn = multiplying + max(finishing - multiplying / 4, 0)  # They compete for instruction slots.
    fused = area * (turns * turn + 2 * finishing)  # Nothing hides the last tile's formula.

    moved = 2 * products + sum(matrix.value.dtype.itemsize // 2 for matrix, _ in matrices)
    tiles = problem.m * problem.n / TILE / device.multiprocessors
    second = max(PER_OPERAND * moved, PER_INSTRUCTION * min(_instructions(problem), 50))
    apart = tiles * (multiplying + second) + SECOND_LAUNCH
    if fused <= apart:
        return None
    cause = "too few tiles to fill the GPU"
    if area * turns < 1.2 * tiles:
        cause = "a matrix that is not 16-bit with aligned rows" if plain else "a long formula"
    return f"with {cause}, its matmul is likely to be slower than two kernels"


def _instructions(problem: Problem) -> int:
    def cost(node: Node) -> int:
        own = (INSTRUCTIONS | BRANCHING).get(node.op.name, 1)
        dtype = node.outputs[0].dtype
        precision = {DType.float32: 3, DType.float64: 20}.get(dtype, 1) if 1 < own < 100 else 1
        return own * precision

    return sum(map(cost, problem.epilogue.graph.nodes))
