"""A depthwise convolution with any epilogue, and its gradients, around depthwise.cuh."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from oprt.backends.contract import Kernel, Region
from oprt.backends.nvrtc.cpp import FOLLOW, braced, call, templated
from oprt.backends.nvrtc.launches import Launch
from oprt.backends.nvrtc.matmul.problem import epilogue_of
from oprt.backends.nvrtc.source import Source
from oprt.dtypes import DType
from oprt.errors import Unsupported
from oprt.graph.ir import Node, Value
from oprt.layout import (
    FULL_ALIGNMENT,
    INT32_REACH,
    Layout,
    Shape,
    ceil_div,
    dense_strides,
    padded,
    same_strides,
)
from oprt.sliding import Slide, Slides, channels_last_order
from oprt.specs import DeviceInfo

FORWARD, DATA_GRADIENT, FILTER_GRADIENT = OPS = (
    "Convolve",
    "ConvolveDataGradient",
    "ConvolveFilterGradient",
)
THREADS = 128  # As in depthwise.cuh.
MOST_TAPS, LONGEST, MOST_STRIDE = 49, 32, 2


class Tiling(NamedTuple):
    """A thread's share of the results, and how many blocks a multiprocessor holds."""

    channels: int
    rows: int
    columns: int
    resident: int


def is_depthwise(node: Node) -> bool:
    """With one filter for each channel, whose taps in a plane fit a thread's registers."""
    if node.builtin not in OPS:
        return False
    arrays, slides = (*node.inputs, *node.outputs), node.attributes["slides"]
    w = _filters(node)
    return (
        w.shape[:2] == (node.attributes["groups"], 1)
        and len(w) > 1
        and w.dtype is not DType.float64
        and all(0 < x.size <= INT32_REACH for x in arrays)
        and all(slide.dilation == 1 and slide.stride <= MOST_STRIDE for slide in slides)
        and math.prod(slide.kernel for slide in slides[-2:]) <= MOST_TAPS
        and max(slide.kernel for slide in slides) <= LONGEST
    )


def depthwise_layouts(node: Node) -> Mapping[Value, Sequence[int]]:
    """Channels are innermost, but in the filters' gradient."""
    w = _filters(node)
    images = dict.fromkeys((*node.inputs, *node.outputs), channels_last_order(w.ndim))
    return images | {w: range(w.ndim) if w in node.outputs else (*range(2, w.ndim), 1, 0)}


def depthwise_kernel(region: Region, device: DeviceInfo) -> Kernel:
    node = region.graph.nodes[0]
    for x, order in depthwise_layouts(node).items():
        wanted = dense_strides(x.shape, order)
        strides, alignment = region.layouts.get(x, Layout(wanted))
        if alignment < FULL_ALIGNMENT or not same_strides(x.shape, strides, wanted):
            raise Unsupported("its depthwise convolution needs aligned, channels-last arrays")
    source = _Source(region, tiling_for(node))
    build = _filter_gradient if node.builtin == FILTER_GRADIENT else _convolution
    return build(source, device)


def tiling_for(node: Node) -> Tiling:
    """The more taps, the fewer registers are left for a tile."""
    _, down, across = _slides(node)
    taps, channels = down.kernel * across.kernel, len(_filters(node))
    if down.kernel == down.stride == 1:
        return Tiling(math.gcd(channels, 2), 1, 16, 3)
    rows = 4 if taps <= 25 else 2
    if across.stride > 1:
        return Tiling(math.gcd(channels, 4 if taps <= 9 else 2), rows, 4, 3)
    columns = min((7, 8), key=lambda count: -_results(node).shape[-1] % count)
    return Tiling(math.gcd(channels, 2), rows, columns, 4 if taps <= 9 else 3)


def _results(node: Node) -> Value:
    """The images that are cut into tiles."""
    return node.inputs[1] if node.builtin == FILTER_GRADIENT else node.outputs[0]


def _slides(node: Node) -> Slides:
    """Along planes, rows and columns."""
    return (Slide(1), Slide(1), *node.attributes["slides"])[-3:]


def _filters(node: Node) -> Value:
    return node.outputs[0] if node.builtin == FILTER_GRADIENT else node.inputs[1]


class _Source(Source):
    def __init__(self, region: Region, tiling: Tiling) -> None:
        graph = region.graph
        self.node, self.tiling = graph.nodes[0], tiling
        super().__init__(
            epilogue_of(region, [self.node]), "depthwise.cuh", graph.inputs + graph.outputs
        )
        self.channels = len(_filters(self.node))
        self._results = _results(self.node)
        self._tile = 1, tiling.rows, tiling.columns
        self.tiles = len(self._results), *map(ceil_div, _extent(self._results), self._tile)

    def declarations(self) -> list[str]:
        """Of `conv`, which is a `Depthwise`."""
        node = self.node
        transposed = node.builtin == DATA_GRADIENT
        axes = (
            templated("Slide", slide.kernel, slide.stride, slide.before, tile, transposed)
            for slide, tile in zip(_slides(node), self._tile, strict=True)
        )
        extents = (
            braced(*(self.integer(f"{name}{at}", size) for at, size in enumerate(_extent(x))))
            for name, x in (("sources", node.inputs[0]), ("results", self._results))
        )
        parameters = self._results.dtype, self.channels, self.tiling.channels, *axes
        return [
            self.space_of("tiles", self.tiles),
            f"const {templated('Depthwise', *parameters)}",
            f"    conv{braced('tiles', *extents)};",
        ]

    def operand(self, value: Value) -> str:
        """One of the epilogue's. Its strides go by images, planes, rows, columns and channels."""
        nest, width = self.nest, self.tiling.channels
        batch, across, *spatial = nest.strides(value)
        steps = batch, *[0] * (3 - len(spatial)), *spatial
        width = width if across else 1
        is_aligned = nest.region.layouts[value].alignment >= width * value.dtype.itemsize
        if width > 1 and not (across == 1 and is_aligned and math.gcd(width, *steps) == width):
            raise Unsupported("its depthwise convolution needs an epilogue's arrays channels-last")
        pointer, usual = self.pointer(value), (0, 1, self.channels)
        names = (
            str(step) if step in usual else self.number(f"{pointer}_step{at}", step)
            for at, step in enumerate((*steps, across))
        )
        holder = self.holder(value, 5, width, self.tiling.columns if steps[-1] else 1)
        return holder + braced(pointer, braced(*names))


def _convolution(source: _Source, device: DeviceInfo) -> Kernel:
    nest, tiling = source.nest, source.tiling
    if nest.iotas or nest.accesses:
        raise Unsupported("its depthwise convolution has no epilogue over positions")
    packs = source.channels // tiling.channels
    formula, (_, *operands) = source.formula("formula", nest.sweeps[0], {})
    images, filters = map(source.pointer, source.node.inputs)
    body = [
        *source.declarations(),
        *formula,
        FOLLOW,
        *call(f"conv.convolve({images}, {filters}", ["formula", *map(source.operand, operands)]),
    ]
    entry = source.add_entry("depthwise", f"__launch_bounds__({THREADS}, {tiling.resident})", body)
    blocks = ceil_div(math.prod(source.tiles) * packs, THREADS)
    return source.kernel(device, Launch(entry, (blocks, 1), (THREADS, 1)))


def _filter_gradient(source: _Source, device: DeviceInfo) -> Kernel:
    """Blocks leave partial sums in the workspace, and a second launch adds those in order."""
    (x, dy), (dw,), tiling = source.node.inputs, source.node.outputs, source.tiling
    if dw not in source.operands or len(source.nest.operands) > 2:
        raise Unsupported("its depthwise filter gradient has no epilogue")
    packs = source.channels // tiling.channels
    lanes = min((32, 16, 8), key=lambda count: -packs % count)
    across = ceil_div(packs, lanes) * _extent(dw)[0]
    room = max(device.multiprocessors * tiling.resident // across, 1)
    shares = ceil_div(math.prod(source.tiles), THREADS // lanes)
    down = ceil_div(shares, ceil_div(shares, room))
    partials, count = "reinterpret_cast<float*>(workspace)", source.integer("partials", down)

    def entry(name: str, resident: int, *arguments: str) -> str:
        body = [*source.declarations(), FOLLOW, f"conv.{name}({', '.join(arguments)});"]
        return source.add_entry(name, f"__launch_bounds__({THREADS}, {resident})", body)

    first = entry("filter_gradient", tiling.resident, *map(source.pointer, (x, dy)), partials)
    second = entry("join_partials", 1, partials, count, source.pointer(dw))
    return source.kernel(
        device,
        Launch(first, (across, down), (lanes, THREADS // lanes)),
        Launch(second, (ceil_div(dw.size, 8), 1), (8, THREADS // 8)),
        workspace_bytes=4 * down * dw.size,
    )


def _extent(x: Value) -> Shape:
    return padded(x.shape[2:], 3)
