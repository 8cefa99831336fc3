"""The pointwise kernel in which a thread keeps its columns' vectors for several rows."""

import math

from oprt.backends.loop_nest import LoopNest
from oprt.backends.nvrtc.cpp import FOLLOW, braced, call
from oprt.backends.nvrtc.launches import GeneratedKernel, Launch
from oprt.backends.nvrtc.packs import can_pack
from oprt.backends.nvrtc.source import Source
from oprt.graph.ir import Value
from oprt.layout import FULL_ALIGNMENT, Axis, ceil_div, dense_strides, same_strides
from oprt.specs import DeviceInfo

THREADS, BAND_ROWS = 128, 4
POINTS_FOR_BANDS = 2**20  # With fewer, there would be too few threads to fill the GPU.


def width_in_bands(nest: LoopNest, operands: list[Value], loops: list[Axis]) -> int | None:
    """If the vectors that rows share take more loads than any array does, as in a batch norm."""
    *_, outer, row = loops
    is_large = outer.size >= BAND_ROWS**2 and math.prod(nest.shape) >= POINTS_FOR_BANDS
    if nest.leaves or nest.accesses or not is_large:
        return None
    moving = [value for value in operands if nest.varies_along(value, row)]
    sizes = [value.dtype.itemsize for value in moving if nest.varies_along(value, outer)]
    shared = [value.dtype.itemsize for value in moving if not nest.varies_along(value, outer)]
    if sum(shared) <= max(sizes):
        return None
    width = min(FULL_ALIGNMENT // max(sizes), 2 * FULL_ALIGNMENT // max(shared))
    fits = row.size % width == 0 and all(can_pack(nest, v, loops, width) for v in operands)
    return width if fits else None


def banded_kernel(
    source: Source,
    formula: list[str],
    operands: list[Value],
    loops: list[Axis],
    width: int,
    device: DeviceInfo,
) -> GeneratedKernel:
    nest, index, (*_, outer, row) = source.nest, source.index_type, loops
    in_order = dense_strides(nest.shape, nest.order)

    def holder(value: Value) -> str:
        if value.shape == nest.shape and same_strides(nest.shape, nest.strides(value), in_order):
            return source.holder(value, 0, width, BAND_ROWS) + braced(source.pointer(value), "{1}")
        lanes = width if nest.varies_along(value, row) else 1
        depth = BAND_ROWS if nest.varies_along(value, outer) else 1
        strides = source.strides("space", loops, value, fix_inner=True)
        kind = source.holder(value, len(loops), lanes, depth)
        return kind + braced(source.pointer(value), strides)

    size = outer.size * row.size
    threads = math.prod(nest.shape) // size, ceil_div(outer.size, BAND_ROWS), row.size // width
    opening = (
        f"map_bands<{THREADS}, {width}, {BAND_ROWS}>(space, threads, {source.number('size', size)}"
    )
    body = [
        FOLLOW,
        source.space("space", loops, index),
        source.space_of("threads", threads, index),
        *formula,
        *call(f"{opening}, formula", map(holder, operands)),
    ]
    entry = source.add_entry("map", f"__launch_bounds__({THREADS})", body)
    return source.kernel(
        device, Launch(entry, (ceil_div(math.prod(threads), THREADS), 1), (THREADS, 1))
    )
