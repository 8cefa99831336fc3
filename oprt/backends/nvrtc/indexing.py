"""The kernels for Gather and its gradient."""

from oprt.backends.contract import Region
from oprt.backends.nvrtc.source import (
    FOLLOW,
    MAX_GRID,
    GeneratedKernel,
    Launch,
    ceil_div,
    power_of_two_from,
    should_launch_dependent,
)
from oprt.errors import Unsupported
from oprt.layout import alignment_of, dense_strides, same_strides
from oprt.specs import DeviceInfo

THREADS = 128
SOURCE = """#include "indexing.cuh"
using namespace oprt;

extern "C" __global__ void oprt_{name}(
    const {element}* source, const {index}* indices, {element}* result, int64*,
    int64 batch, int64 before, int64 size, int64 after, int64 count, int64 is_dependent) {{
  {follow}
  {call}(source, indices, result, {{batch, before, size, after, count}});
}}
"""


def indexing_kernel(region: Region, device: DeviceInfo) -> GeneratedKernel:
    (node,) = region.graph.nodes
    (source, indices), (result,) = node.inputs, node.outputs
    layouts = region.layouts
    awkward = [
        v for v in layouts if not same_strides(v.shape, layouts[v].strides, dense_strides(v.shape))
    ]
    if awkward:
        raise Unsupported("it indexes only row-major arrays", unless_dense=awkward)

    batch, before, size, after = (source if node.builtin == "Take" else result).shape
    count, itemsize = indices.shape[1], source.dtype.itemsize
    if node.builtin == "Take":
        chunk = alignment_of(after * itemsize, layouts[source].alignment, layouts[result].alignment)
        after = after * itemsize // chunk
        # Bytes of all ones are NaN in every floating type.
        element, call = f"Access<{chunk}>::Type", f"take<{0xFF * source.dtype.is_floating}>"
        across, rows = min(power_of_two_from(ceil_div(after, 2)), THREADS), batch * before * count
    else:
        depth = min(power_of_two_from(ceil_div(after, 32)), 32)
        element, call = source.dtype, f"scatter_add<{depth}>"
        across, rows = 32, batch * before * size * ceil_div(after, 32 * depth)
    text = SOURCE.format(
        name=node.builtin, element=element, index=indices.dtype, follow=FOLLOW, call=call
    )
    down = THREADS // across
    blocks = ceil_div(rows, down)
    layers = ceil_div(blocks, MAX_GRID[0])
    launch = Launch(f"oprt_{node.builtin}", (ceil_div(blocks, layers), layers), (across, down))
    is_dependent = should_launch_dependent(launch, [result], device)
    numbers = batch, before, size, after, count, is_dependent
    return GeneratedKernel(text, device, [launch], 3, numbers, is_dependent=is_dependent)
