"""Attention of one query over a cache, around single_query.cuh."""

from oprt.backends.contract import Kernel, Region
from oprt.backends.nvrtc.cpp import FOLLOW, Entry, braced, call, module_text
from oprt.backends.nvrtc.integers import power_of_two_from
from oprt.backends.nvrtc.launches import GeneratedKernel, Launch
from oprt.dtypes import DType
from oprt.errors import Unsupported
from oprt.graph.ir import Node, Scalar, Value
from oprt.graph.primitives import read_as
from oprt.layout import FULL_ALIGNMENT
from oprt.specs import DeviceInfo

THREADS, NAME = 256, "oprt_single_query"  # As in single_query.cuh.
WIDEST_BYTES = 32 * FULL_ALIGNMENT  # A key is read by at most a warp.
ARRAYS = ("q", "k", "v", "lengths")
BRIEF_BYTES = 192 << 10  # What a multiprocessor reads in the time that cuDNN takes to start.


def is_single_query(node: Node) -> bool:
    """With `lengths`, and with no other mask than a window, no dropout and no score formula."""
    return (
        node.builtin == "SDPA"
        and node.inputs[0].shape[2] == 1
        and set(filter(None, node.names)) == {*ARRAYS, "scale"}
        and not node.argument("score")
    )


def single_query_kernel(region: Region, device: DeviceInfo) -> Kernel:
    node, *others = region.graph.nodes
    if others or not is_single_query(node):
        raise Unsupported("its attention takes one query, with lengths and no other mask")
    given = dict(zip(node.names, node.inputs, strict=True))
    (q, k, v, lengths), (result, logsumexp) = map(given.__getitem__, ARRAYS), node.outputs
    if not isinstance(scale := given["scale"], Scalar):
        raise Unsupported("its attention needs the scale as a plain number")
    _require_packs(region, [q, k, v], result)

    operands, numbers = region.graph.inputs + region.graph.outputs, dict[str, int]()
    (batch, heads, _, key_width), (_, groups, keys, value_width) = q.shape, v.shape

    def passed(**named: int) -> list[str]:
        numbers.update(named)
        return list(named)

    def as_heads(x: Value) -> str:
        if x not in operands:
            return "{}"  # Nothing reads this result.
        pointer, strides = f"p{operands.index(x)}", region.layouts[x].strides
        return braced(pointer, *passed(**{f"{pointer}_stride{at}": strides[at] for at in range(3)}))

    first, *arguments = map(as_heads, (q, k, v, lengths, result, logsumexp))
    window = min(node.argument("window") or keys, keys)
    sizes = passed(heads=heads, sharing=heads // groups, window=window)
    arguments += [braced(*sizes, *passed(key_width=key_width, value_width=value_width)), "scale"]
    lanes = power_of_two_from(max(key_width, value_width) * q.dtype.itemsize // FULL_ALIGNMENT)
    passed(is_dependent=(is_dependent := device.capability >= (9, 0)))
    parameters = [f"{x.dtype}* p{at}" for at, x in enumerate(operands)]
    parameters += ["float32 scale", "int64* workspace", *(f"int64 {name}" for name in numbers)]
    body = [FOLLOW, *call(f"attend<{q.dtype}, {lanes}>({first}", arguments)]
    entry = Entry(NAME, f"__launch_bounds__({THREADS}, 2)", body)
    kernel = GeneratedKernel(
        module_text("single_query.cuh", parameters, [entry]),
        device,
        [Launch(NAME, (batch * heads, 1), (THREADS, 1))],
        len(operands),
        list(numbers.values()),
        [read_as(scale, DType.float32)],
        is_dependent=is_dependent,
    )
    if q.dtype.is_half:  # Otherwise only the formula is left, which reads the whole cache.
        in_use = min(window, keys // 2) * (key_width + value_width) * q.dtype.itemsize
        kernel.drawback = _drawback(batch * heads, batch * groups, in_use, device)
    return kernel


def _drawback(heads: int, groups: int, head_bytes: int, device: DeviceInfo) -> str | None:
    """cuDNN shares a long head out among blocks, and reads a group's keys once."""
    busiest = max(heads / device.multiprocessors, 1) * head_bytes
    # One multiprocessor can read about twice its share of what the memory gives.
    if busiest <= BRIEF_BYTES + 2 * groups * head_bytes / device.multiprocessors:
        return None
    return "it gives each head one block, which is slow for few, long or grouped heads"


def _require_packs(region: Region, inputs: list[Value], result: Value) -> None:
    """That every row is a whole number of aligned packs."""
    dtype = result.dtype
    if dtype is DType.float64 or not all(x.size > 0 and x.shape[2] < 2**30 for x in inputs):
        raise Unsupported("its attention takes no float64, and from 1 to 2**30 keys")
    widths = [x.shape[3] * dtype.itemsize for x in inputs]
    if any(width % FULL_ALIGNMENT or width > WIDEST_BYTES for width in widths):
        raise Unsupported(f"its attention needs heads of 16, 32, ... or {WIDEST_BYTES} bytes")

    def is_packed(x: Value) -> bool:
        (*outer, inner), alignment = region.layouts[x]
        steps = [step * dtype.itemsize for step, size in zip(outer, x.shape) if size > 1]  # noqa: B905
        return inner == 1 and all(each % FULL_ALIGNMENT == 0 for each in (alignment, *steps))

    if awkward := [x for x in (*inputs, result) if x in region.layouts and not is_packed(x)]:
        raise Unsupported("its attention needs aligned, contiguous heads", unless_dense=awkward)
