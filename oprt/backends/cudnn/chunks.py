"""Cutting attention along its batch and heads, so that the scores of one launch stay few."""

import itertools
import math
import operator

from oprt.backends.cudnn.graph import Operand
from oprt.errors import Unsupported
from oprt.layout import Shape

# The deterministic backward pass keeps a 16-bit gradient for each score, in whole tiles.
# Each further chunk costs about 70 µs on an H100, in kernels that leave the GPU part empty.
SCORES_LIMIT_BYTES, SCORE_TILE = 512 << 20, 128


def chunk_within_limit(q: Shape, k: Shape) -> Shape:
    """How many items of the batch, and how many heads of each, one launch takes."""
    (batch, heads, length, _), (_, groups, keys, _) = q, k
    tiles = math.ceil(length / SCORE_TILE) * math.ceil(keys / SCORE_TILE)
    room = max(SCORES_LIMIT_BYTES // (2 * tiles * SCORE_TILE**2), 1)

    def evenly(count: int, most: int) -> int:
        return math.ceil(count / math.ceil(count / most))

    if room >= heads:
        return evenly(batch, room // heads), heads
    if room < (sharing := heads // groups):
        raise Unsupported(f"the scores of the {sharing} heads that share keys are too large")
    return 1, evenly(groups, room // sharing) * sharing


def chunk_starts(chunk: Shape, whole: Shape) -> list[Shape]:
    """The last chunk may overlap the one before, so that one graph serves them all."""
    along = [
        [min(start, count - step) for start in range(0, count, step)]
        for count, step in zip(whole, chunk, strict=True)
    ]
    return list(itertools.product(*along))


def chunk_of(operand: Operand, sizes: Shape, whole: Shape) -> Operand:
    """Its part of a chunk of q, which has `sizes` of the `whole` batch and heads."""
    own = [max(operand.shape[axis] * sizes[axis] // whole[axis], 1) for axis in range(2)]
    if operand.shape[0] > whole[0]:  # Ragged offsets, which also say where the last item ends.
        own[0] = sizes[0] + 1
    return resized(operand, (*own, *operand.shape[2:]))


def byte_offset(operand: Operand, start: Shape, whole: Shape) -> int:
    own = [min(operand.shape[axis], whole[axis]) * start[axis] // whole[axis] for axis in range(2)]
    if operand.offsets:  # Those lead to its items.
        own[0] = 0
    return sum(map(operator.mul, own, operand.strides)) * operand.dtype.itemsize


def resized(operand: Operand, shape: Shape) -> Operand:
    steps = list(operand.strides)
    for axis in reversed(range(4)):  # cuDNN checks even the strides that it never steps by.
        if shape[axis] == 1:
            inner = zip(shape[axis + 1 :], steps[axis + 1 :], strict=True)
            steps[axis] = next((size * step for size, step in inner if step), 1)
    if operand.offsets and shape[1] == 1:  # It lays out a shared head's copies by this one.
        steps[1] = shape[3]
    return operand._replace(shape=shape, strides=tuple(steps))
