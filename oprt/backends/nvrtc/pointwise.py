"""The kernel for a pointwise region."""

import math

from oprt.backends.nest import LoopNest
from oprt.backends.nvrtc.source import (
    GeneratedKernel,
    Launch,
    Source,
    can_pack,
    ceil_div,
    indented,
    pack_width,
)
from oprt.dtypes import DType
from oprt.layout import Axis
from oprt.specs import DeviceInfo

THREADS = 128


def pointwise_kernel(nest: LoopNest, device: DeviceInfo) -> GeneratedKernel:
    """The source depends on how the operands lie and broadcast, but not on their sizes."""
    source = Source(nest, "pointwise.cuh")
    width = pack_width(nest.operands)
    # 16-bit data takes twice the arithmetic for each byte, which a second load in flight hides.
    depth = 2 if width == 8 else 1
    if flat := _as_one_loop(nest, width):
        launch = _entry(source, "flat", [flat], DType.int64, width, depth, packed=True)
        return GeneratedKernel(source, device, launch)
    # Both forms are compiled together, since a new size can turn one into the other.
    loops, index = nest.loops(range(len(nest.shape)), rank=2), source.index_type
    packed = _entry(source, "packed", loops, index, width, depth, packed=True)
    strided = _entry(source, "strided", loops, index, 1, min(width, 8), packed=False)
    fits = loops[-1].size % width == 0 and all(
        can_pack(nest, v, loops, width) for v in nest.operands
    )
    return GeneratedKernel(source, device, packed if fits else strided)


def _as_one_loop(nest: LoopNest, width: int) -> Axis | None:
    """The loop over operands that are each aligned and alike, or a single number."""
    whole = [value.shape == nest.shape for value in nest.operands]
    if not all(
        fills or value.shape in ((), (1,))
        for fills, value in zip(whole, nest.operands, strict=True)
    ):
        return None
    flat = Axis(math.prod(nest.shape), tuple(map(int, whole)))
    is_dense = flat.size == 1 or nest.loops(range(len(nest.shape))) == [flat]
    return (
        flat if is_dense and all(can_pack(nest, v, [flat], width) for v in nest.operands) else None
    )


def _entry(
    source: Source,
    name: str,
    loops: list[Axis],
    index: DType,
    width: int,
    depth: int,
    *,
    packed: bool,
) -> Launch:
    nest = source.nest
    if packed:  # Its source must not change with a stride that only the other form can take.
        loops = [*loops[:-1], Axis(loops[-1].size, tuple(int(s != 0) for s in loops[-1].strides))]
    space = source.space("space", loops, index)
    formula, operands = source.formula("formula", nest.sweeps[0], {})
    arguments = []
    for value in operands:
        own_width = width if loops[-1].strides[nest.place[value]] else 1
        strides = source.strides("stride", loops, value, fix_inner=packed)
        holder = source.holder(value, len(loops), own_width, depth)
        arguments.append(f"{holder}{{{source.pointer(value)}, {strides}}}")
    ragged = "true" if name == "flat" else "false"
    call = f"map<{THREADS}, {width}, {depth}, {ragged}>(space, formula,"
    body = [space, *formula, call, *indented([",\n".join(arguments) + ");"])]
    blocks = ceil_div(math.prod(nest.shape), THREADS * width * depth)
    return Launch(source.add_entry(name, str(THREADS), body), (blocks, 1), (THREADS, 1))
