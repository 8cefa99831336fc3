"""How many neighbouring elements a thread can move in one access."""

from collections.abc import Iterable, Sequence

from oprt.backends.loop_nest import LoopNest
from oprt.graph.ir import Value
from oprt.layout import FULL_ALIGNMENT, Axis


def pack_width(nest: LoopNest, operands: Iterable[Value], loop: Axis) -> int:
    """How many elements along the loop make a 16-byte access of the widest operand."""
    in_memory = [value for value in operands if value not in nest.iotas]
    moving = [value for value in in_memory if nest.varies_along(value, loop)]
    sizes = (value.dtype.itemsize for value in moving or in_memory or nest.operands)
    return FULL_ALIGNMENT // max(sizes)


def can_pack(nest: LoopNest, operand: Value, loops: Sequence[Axis], width: int) -> bool:
    """Whether `width` elements along the last of `loops` are one aligned access, or one element."""
    if operand in nest.leaves:  # A load finds out as it runs.
        return True
    at = nest.place[operand]
    *outer, inner = (loop.strides[at] for loop in loops)
    access = min(width * operand.dtype.itemsize, FULL_ALIGNMENT)
    aligned = nest.region.layouts[operand].alignment >= access
    return inner == 0 or (inner == 1 and aligned and all(stride % width == 0 for stride in outer))


def widest_pack(nest: LoopNest, loops: list[Axis], width: int) -> int:
    """The widest up to `width` that all operands allow."""
    operands = nest.swept_operands
    while width > 1 and (
        loops[-1].size % width or not all(can_pack(nest, v, loops, width) for v in operands)
    ):
        width //= 2
    return min(width, 8)
