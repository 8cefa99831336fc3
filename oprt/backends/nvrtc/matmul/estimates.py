"""Whether the kernel is likely to beat the library's matmul followed by a pointwise kernel.

The times are microseconds on one multiprocessor for 128 x 128 results, fitted on an H200.
"""

from collections.abc import Callable

from oprt.backends.nvrtc.matmul.problem import Access, Problem
from oprt.backends.nvrtc.matmul.tilings import Tiling
from oprt.layout import ceil_div
from oprt.specs import DeviceInfo

TILE = 128 * 128
PER_K = 0.0056  # At the tensor cores.
PER_OPERAND = 0.7  # To move a 16-bit matrix through a pointwise kernel.
PER_INSTRUCTION = 0.075  # Of a formula, there or in an epilogue.
PER_PLAIN_MATRIX = 3.0  # In an epilogue, without TMA.
SECOND_LAUNCH = 1.2
LONE_WAVE_MARGIN = 1.2  # One matmul in one wave gains little, and on an H100 it can lose.

# A small matmul takes the time of its launches, and of one block's loads.
SMALL_LAUNCH = 2.3
SMALL_PER_K = 0.0017  # For a tile of 64 x 64.
LIBRARY_PER_K = 0.0008  # Its tiles can be narrower still, or split k.
PER_ZERO = 6e-7  # That TMA fills in past an edge. All multiprocessors share this rate.

# The time of the library's route, and the fused kernel's for a given time of its epilogue.
Estimate = tuple[float, Callable[[float], float]]


def drawback_of(problem: Problem, tiling: Tiling, device: DeviceInfo) -> str | None:
    estimate = _estimate_large if tiling.blocks > 1 else _estimate_small
    apart, fused = estimate(problem, tiling, device)
    plain = [each.value for each, access in problem.operands if each.is_full and access.is_plain]
    formula = PER_INSTRUCTION * problem.instructions
    if fused(formula + PER_PLAIN_MATRIX * len(plain)) <= apart:
        return None
    if fused(formula) <= apart:
        cause = f"it would move {plain[0]!r} element by element"
    elif fused(min(formula, 1)) <= apart and problem.instructions > 30:
        cause = "the formula is long"
    else:
        cause = "its tiles would be too few or too empty"
    return f"its matmul is likely to be slower than two kernels, as {cause}"


def _estimate_large(problem: Problem, tiling: Tiling, device: DeviceInfo) -> Estimate:
    """The library is credited with filling the GPU perfectly, so a close call goes to it."""
    matmuls, waves = len(problem.bs), tiling.waves(problem, device)
    multiplying = PER_K * problem.k * matmuls
    matrices = {
        matrix for matrix, how in problem.operands if matrix.is_full and how is not Access.Iota
    }
    moved = 2 * matmuls + sum(matrix.value.dtype.itemsize / 2 for matrix in matrices)
    second = max(PER_OPERAND * moved, PER_INSTRUCTION * min(problem.instructions, 50))
    tiles = problem.m * problem.n / TILE / device.multiprocessors
    area = tiling.rows * tiling.columns / matmuls / TILE

    def fused(finishing: float) -> float:
        wave = multiplying * (LONE_WAVE_MARGIN if waves == matmuls == 1 else 1)
        wave += max(finishing - multiplying / 4, 0)  # They share instruction slots.
        return area * (waves * wave + 2 * finishing)  # Nothing hides the last tile's formula.

    launches = SECOND_LAUNCH + SMALL_LAUNCH * (matmuls - 1)
    return tiles * (multiplying + second) + launches, fused


def _estimate_small(problem: Problem, tiling: Tiling, device: DeviceInfo) -> Estimate:
    matmuls, waves = len(problem.bs), tiling.waves(problem, device)
    loading = SMALL_PER_K * problem.k * (1 + matmuls) / 2
    rows_past = 0 if tiling.is_cut_short(problem) else -problem.m % 64
    columns_past = -problem.n % 64 * matmuls
    past_edges = rows_past * tiling.across(problem) + columns_past * ceil_div(problem.m, 64)
    fixed = SMALL_LAUNCH + PER_ZERO * past_edges * problem.k
    apart = matmuls * (SMALL_LAUNCH + LIBRARY_PER_K * problem.k) + SMALL_LAUNCH
    return apart, lambda finishing: fixed + waves * (loading + finishing * 64 * 64 / TILE)
