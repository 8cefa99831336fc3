"""Which tile suits a convolution, and whether it is then likely to beat the library.

With few columns, the rate at which the L2 cache serves the images sets the pace more often than
the tensor cores do. So each tiling is judged by all its rates. The times are microseconds, fitted
on an H100, and an area of 1 is 128 x 128 results.
"""

import math

from oprt.backends.nvrtc.matmul.convolution import STEP
from oprt.backends.nvrtc.matmul.estimates import PER_INSTRUCTION, PER_PLAIN_MATRIX, TILE
from oprt.backends.nvrtc.matmul.problem import Access, Problem
from oprt.backends.nvrtc.matmul.tilings import SMALL, WIDE, Tiling
from oprt.layout import ceil_div, rounded_up
from oprt.specs import DeviceInfo

PLAIN = Tiling(128, 128, 2, blocks=1)  # Any epilogue fits it.
TILINGS = [
    PLAIN,
    WIDE,
    Tiling(128, 128, 2, shares_a=True),
    Tiling(192, 128, 2),
    Tiling(192, 128, 2, shares_a=True),
    Tiling(256, 64, 2),
    Tiling(128, 64, 3),
    Tiling(64, 128, 3),
    SMALL,
]
FEWEST_STAGES = 3

LAUNCH, BYTES_PER_MICROSECOND = 2.7, 3.1e6
PER_STEP = 0.29  # At the tensor cores, for an area of 1.
# To load 64 x 64 elements, while all multiprocessors do. Most of them read the same filters.
PER_IMAGE_SQUARE, PER_FILTER_SQUARE, PER_FILTER_SQUARE_IN_CLUSTER = 0.141, 0.043, 0.066
PER_ZERO_SQUARE = 0.42  # More, where TMA fills it in past the filters' edge.
PER_RESULT, PER_HIDDEN_INSTRUCTION = 1.74, 0.04  # An epilogue, beside other tiles' work.
PER_LAST_INSTRUCTION, PER_LAST_INPUT = 0.18, 0.9  # Nothing hides the last tile's.

LIBRARY_LAUNCH, LIBRARY_PER_STEP, LIBRARY_LATENCY = 4.0, 0.345, 0.12
LIBRARY_RESIDUAL = 1.1  # How much longer its kernels take if they add one.
SECOND_LAUNCH = 2.0
NARROW = 64  # Columns. For so few, the library's first choice of tile is often not its best.


def convolution_tilings(problem: Problem, device: DeviceInfo) -> list[Tiling]:
    """The quickest few, in order."""
    able = [tiling for tiling in TILINGS if tiling is PLAIN or _has_room(problem, tiling)]
    if SMALL in able and SMALL.waves(problem, device) > 3:  # Its one consumer hides no epilogue.
        able.remove(SMALL)
    return sorted(able, key=lambda tiling: _time(problem, tiling, device))[:4]


def convolution_drawback(problem: Problem, tiling: Tiling, device: DeviceInfo) -> str | None:
    apart = _library_time(problem, device)
    if len(problem.region.graph.nodes) == 1:
        is_quicker = problem.n <= NARROW and _time(problem, tiling, device) < apart
        return None if is_quicker else "with no epilogue, the library's convolution is as quick"
    if not _library_takes_epilogue(problem):
        moved = _full_bytes(problem) + 2 * problem.m * problem.n
        formula = PER_INSTRUCTION * min(problem.instructions, 50) * _tiles(problem, device)
        apart += max(SECOND_LAUNCH, moved / BYTES_PER_MICROSECOND, formula)
    elif _count(problem, Access.TiledInput):
        apart *= LIBRARY_RESIDUAL
    else:
        return "the library's convolution is as quick, and has this epilogue"
    if _time(problem, tiling, device) <= apart:
        return None
    return "its convolution is likely to be slower than the library's with a second kernel"


def _has_room(problem: Problem, tiling: Tiling) -> bool:
    """In a thread's registers, and in shared memory, for the operands of epilogue.cuh."""
    registers, scratch = tiling.rows * tiling.columns // 128, 0
    for matrix, access in problem.operands:
        words = ceil_div(matrix.value.dtype.itemsize, 4)
        if access is Access.RowVector:
            registers += words * tiling.columns // 32
            scratch += 4 * words * tiling.columns
        elif access is Access.PlainInput:
            registers += 32 * words
        else:
            registers += 16
            scratch += {Access.TiledOutput: 2 << 10, Access.TiledInput: 4 << 10}.get(access, 0)
    stages = FEWEST_STAGES * (tiling.rows + tiling.columns) * 2 * STEP
    padding = len(problem.operands) << 10
    fits = 4 * tiling.consumers * scratch + padding + stages < tiling.shared_bytes
    return fits and registers <= (152 if tiling.consumers > 2 else 232)


def _time(problem: Problem, tiling: Tiling, device: DeviceInfo) -> float:
    steps, waves = ceil_div(problem.k, STEP), tiling.waves(problem, device)
    tiles = tiling.clusters(problem) * tiling.blocks / device.multiprocessors
    area, plain = tiling.rows * tiling.columns / TILE, PER_PLAIN_MATRIX * _plain_matrices(problem)
    overlapping = _overlapped(
        waves * steps * area * PER_STEP,
        tiles * steps * _loading(problem, tiling),
        waves * area * (PER_RESULT + PER_HIDDEN_INSTRUCTION * problem.instructions + plain),
        _all_bytes(problem) / BYTES_PER_MICROSECOND,
    )
    last = PER_LAST_INSTRUCTION * problem.instructions + plain
    return (
        LAUNCH + overlapping + area * (last + PER_LAST_INPUT * _count(problem, Access.TiledInput))
    )


def _loading(problem: Problem, tiling: Tiling) -> float:
    """Of one step."""
    channels, n = problem.a.stored.columns, problem.n
    columns = tiling.across(problem) * tiling.blocks_across * tiling.columns
    # convolution.cuh fills in no box that lies wholly past the last filter.
    past = -n % (64 // tiling.blocks_down) if problem.im2col else columns - n
    zeros = past / columns + 1 - channels / rounded_up(channels, STEP)
    filters = PER_FILTER_SQUARE_IN_CLUSTER if tiling.blocks > 1 else PER_FILTER_SQUARE
    filters += PER_ZERO_SQUARE * zeros / tiling.blocks_down
    return (PER_IMAGE_SQUARE * tiling.rows / tiling.blocks_across + filters * tiling.columns) / 64


def _library_time(problem: Problem, device: DeviceInfo) -> float:
    """It is credited with its best kernel, so a close call goes to it."""
    x, w = problem.region.graph.nodes[0].inputs
    steps = math.prod(w.shape[2:]) * ceil_div(x.shape[1], STEP // 2) / 2
    tiles = _tiles(problem, device) * max(1, 128 / problem.n)  # Fewer columns load as much.
    waves = math.ceil(tiles) if tiles > 0.5 else tiles
    moved = _factor_bytes(problem) + 2 * problem.m * problem.n
    if _library_takes_epilogue(problem):
        moved = _all_bytes(problem)
    times = waves * steps * LIBRARY_PER_STEP, steps * LIBRARY_LATENCY, moved / BYTES_PER_MICROSECOND
    return LIBRARY_LAUNCH + _overlapped(*times)


def _library_takes_epilogue(problem: Problem) -> bool:
    """As relu(conv + residual + bias), where only the bias is required."""
    graph = problem.region.graph
    names = " ".join(node.op.name for node in graph.nodes).removesuffix(" Relu")
    has_bias, is_alone = _count(problem, Access.RowVector) == 1, len(graph.outputs) == 1
    return names in ("Convolve Add", "Convolve Add Add") and has_bias and is_alone


def _overlapped(*times: float) -> float:
    """About the longest, but more where others come close to it."""
    return float(sum(time**3 for time in times) ** (1 / 3))


def _tiles(problem: Problem, device: DeviceInfo) -> float:
    return problem.m * problem.n / TILE / device.multiprocessors


def _count(problem: Problem, access: Access) -> int:
    return sum(each is access for _, each in problem.operands)


def _plain_matrices(problem: Problem) -> int:
    return sum(matrix.is_full and access.is_plain for matrix, access in problem.operands)


def _factor_bytes(problem: Problem) -> int:
    x, w = problem.region.graph.nodes[0].inputs
    return 2 * (min(x.size, problem.m * w.size // problem.n) + w.size)


def _full_bytes(problem: Problem) -> int:
    """Of the epilogue's whole arrays."""
    arrays = (
        each.value for each, how in problem.operands if each.is_full and how is not Access.Iota
    )
    return sum(value.size * value.dtype.itemsize for value in arrays)


def _all_bytes(problem: Problem) -> int:
    return _factor_bytes(problem) + _full_bytes(problem)
