"""The kernel for a pointwise region."""

import math

from oprt.backends.loop_nest import LoopNest
from oprt.backends.nvrtc.source import (
    FOLLOW,
    GeneratedKernel,
    Launch,
    Source,
    braced,
    call,
    ceil_div,
    pack_width,
)
from oprt.dtypes import DType
from oprt.graph.ir import Value
from oprt.layout import Axis, dense_strides, same_strides
from oprt.specs import DeviceInfo

THREADS = 128


def pointwise_kernel(nest: LoopNest, device: DeviceInfo) -> GeneratedKernel:
    """The source depends on how the operands lie and broadcast, but not on their sizes."""
    source, count = Source(nest, "pointwise.cuh"), math.prod(nest.shape)
    width = pack_width(nest.operands)
    steps = {value: _flat_step(nest, value, width) for value in nest.operands}
    # 16-bit data takes twice the arithmetic for each byte, which a second load in flight hides.
    # Strided operands take many instructions to compile, so several of them do without.
    depth = 2 if width == 8 and list(steps.values()).count(None) < 2 else 1
    if None in steps.values():
        loops, index = nest.loops(range(len(nest.shape)), rank=2), source.index_type
    else:
        loops, index = [Axis(count, ())], DType.int64

    formula, operands = source.formula("formula", nest.sweeps[0], {})
    holders = []
    for value in operands:
        if (step := steps[value]) is None:
            place = braced(source.pointer(value), source.strides("stride", loops, value))
            holder = "Strided" + source.holder(value, len(loops), width, depth)
            holders.append(holder + braced(place))
        else:
            place = braced(source.pointer(value), braced(str(step)))
            holders.append(source.holder(value, 0, width if step else 1, depth) + place)
    body = [FOLLOW, source.space("space", loops, index), *formula]
    body += call(f"map<{THREADS}, {width}, {depth}>(space, formula", holders)
    entry = source.add_entry("map", f"__launch_bounds__({THREADS})", body)
    blocks = ceil_div(count, THREADS * width * depth)
    return source.kernel(device, Launch(entry, (blocks, 1), (THREADS, 1)))


def _flat_step(nest: LoopNest, value: Value, width: int) -> int | None:
    """1 for an aligned operand in the space's own order, 0 for a single number, or else None."""
    if value.shape != nest.shape:
        return 0 if value.shape in ((), (1,)) else None
    strides, alignment = nest.region.layouts[value]
    in_order = same_strides(nest.shape, strides, dense_strides(nest.shape, nest.order))
    return 1 if in_order and alignment >= width * value.dtype.itemsize else None
