"""A convolution or one of its gradients, through cuDNN's graph API."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

from oprt.backends.contract import Kernel, Region
from oprt.backends.cudnn.conv_engines import (
    DATA_GRADIENT,
    FILTER_GRADIENT,
    OPS,
    Problem,
    best_graphs,
)
from oprt.backends.cudnn.conv_epilogue import read_epilogue
from oprt.backends.cudnn.graph import Graph, Operand
from oprt.dtypes import DType
from oprt.errors import Unsupported
from oprt.graph.ir import Node, Value
from oprt.layout import FULL_ALIGNMENT, Layout, Shape, dense_strides, padded, same_strides
from oprt.sliding import Slide, channels_last_order

MAX_ELEMENTS = 2**31 - 1  # Past this, the quick engines are missing or sum in 16 bits.
WORKSPACE_FLOOR = 256 << 20  # Bytes. The limit is this, or twice the operands' size.
TUNED_ENGINES = 10
MANY_PRODUCTS, MANY_CHANNELS = 2**27, 128  # From which a matmul is worth the copies around it.
FEW_CHANNELS = 4  # Up to which a 16-bit strided data gradient is quicker as a matmul.


def is_convolution(node: Node) -> bool:
    """With an empty array, the formula only fills in zeros."""
    return node.builtin in OPS and all(x.size for x in (*node.inputs, *node.outputs))


def loses_to_a_matmul(node: Node) -> bool:
    """Whether its formula is quicker. Without tensor cores, cuDNN has few exact engines."""
    arrays = dict(zip(OPS[node.op.name][1:], (*node.inputs, *node.outputs), strict=True))
    w, how = arrays["w"], node.attributes
    if (
        node.origin.backend
        or how["groups"] > 1
        or arrays["y"].size * w.size < MANY_PRODUCTS * len(w)
    ):
        return False
    is_strided = any(slide.stride > 1 for slide in how["slides"])
    if w.dtype.is_half:  # With few channels, cuDNN's tiles are nearly empty.
        return node.builtin == DATA_GRADIENT and is_strided and w.shape[1] <= FEW_CHANNELS
    if w.dtype is DType.float64 or how.get("allow_tf32", True):
        return w.dtype is DType.float64
    if node.builtin == DATA_GRADIENT:
        return w.shape[1] >= MANY_CHANNELS or is_strided
    return node.builtin == FILTER_GRADIENT


def wanted_layouts(node: Node) -> Mapping[Value, Sequence[int]]:
    """The tensor cores read channels-last. From any other order, cuDNN copies to it and back."""
    arrays = *node.inputs, *node.outputs
    dtype = arrays[0].dtype
    if node.attributes["given_row_major"] and _is_a_batched_matmul(node):
        return {}
    uses_them = dtype.is_half or (dtype is DType.float32 and node.attributes["allow_tf32"])
    return {x: channels_last_order(x.ndim) for x in arrays} if uses_them else {}


def _is_a_batched_matmul(node: Node) -> bool:
    """Of row-major images, whose channels then are aligned rows. It needs no copy."""
    pixels = math.prod(node.inputs[0].shape[2:])
    is_pointwise = set(node.attributes["slides"]) == {Slide(1)} and node.attributes["groups"] == 1
    return is_pointwise and pixels * node.inputs[0].dtype.itemsize % FULL_ALIGNMENT == 0


class ConvolutionKernel(Kernel):
    def __init__(self, region: Region) -> None:
        node, operands = region.graph.nodes[0], region.graph.inputs + region.graph.outputs
        addends, has_relu = read_epilogue(region)
        function, *names = OPS[node.op.name]
        arrays = dict(zip(names, (*node.inputs, *region.graph.outputs), strict=True)) | addends
        if addends and arrays["w"].shape[1] == 1 < node.attributes["groups"]:
            raise Unsupported("cuDNN's depthwise engines have no epilogue")
        if addends and len(arrays["w"]) * arrays["w"].dtype.itemsize % FULL_ALIGNMENT:
            raise Unsupported("with so odd a number of filters, cuDNN's epilogue is slow")
        if len(arrays["x"]) > 1 and max(x.size for x in arrays.values()) > MAX_ELEMENTS:
            raise Unsupported("cuDNN takes so large a batch in pieces")
        slides = node.attributes["slides"]
        pairs = zip(arrays["x"].shape[2:], slides, strict=True)
        if any(size + 2 * slide.before < slide.extent for size, slide in pairs):
            raise Unsupported("cuDNN can crash where a window fits only by its uneven padding")
        self._places = [operands.index(x) for x in arrays.values()]
        size = sum(x.size * x.dtype.itemsize for x in arrays.values())
        self._problem = Problem(
            node.op.name,
            _described(arrays, region.layouts),
            (Slide(1), *slides) if len(slides) == 1 else slides,
            has_relu,
            region.allow_tf32,
            region.deterministic,
            workspace_limit=max(WORKSPACE_FLOOR, 2 * size),
        )
        reads, writes = (region.layouts[arrays[name]].strides[1] == 1 for name in "xy")
        if addends and reads and not writes and min(arrays[name].shape[1] for name in "xy") > 1:
            self.drawback = "cuDNN would copy its result to channels-last and back"
        self.source = self._work = ", ".join(
            ["cuDNN graph", function, *addends, *["relu"] * has_relu]
        )

    def load(self, device: str) -> None:
        self._device = device
        self._use(*best_graphs(device, self._problem, 1)[0])

    def alternatives(self) -> Sequence[Kernel]:
        _, *others = best_graphs(self._device, self._problem, TUNED_ENGINES)
        return [copy.copy(self)._use(*each) for each in others]

    def _use(self, engine: str, graph: Graph) -> Kernel:
        self._graph, self.workspace_bytes = graph, graph.workspace_bytes
        self.source = f"{self._work}, on {engine}"
        return self

    def launch(
        self,
        inputs: Sequence[int],
        outputs: Sequence[int],
        scalars: Sequence[Any],
        workspace: int,
        stream: Any,
    ) -> None:
        given = [*inputs, *outputs]
        self._graph.launch([given[at] for at in self._places], workspace, stream)


def _described(arrays: Mapping[str, Value], layouts: Mapping[Value, Layout]) -> tuple[Operand, ...]:
    """Each is row-major or channels-last. One that is both counts as what the images are."""
    rank = arrays["x"].ndim

    def lies(x: Value, *, last: bool) -> bool:
        order = channels_last_order(rank) if last and x.ndim == rank else None
        return same_strides(x.shape, layouts[x].strides, dense_strides(x.shape, order))

    awkward = [
        x
        for x in arrays.values()
        if layouts[x].alignment < FULL_ALIGNMENT or not (lies(x, last=True) or lies(x, last=False))
    ]
    if awkward:
        raise Unsupported("cuDNN needs dense, aligned arrays", unless_dense=awkward)
    usual = all(lies(arrays[name], last=True) for name in "xy")

    def operand(name: str, x: Value) -> Operand:
        shape = _with_two_axes(padded(x.shape, rank))
        is_last = usual if lies(x, last=usual) else not usual
        order = channels_last_order(len(shape)) if is_last else None
        return Operand(name, x.dtype, shape, dense_strides(shape, order))

    return tuple(operand(*each) for each in arrays.items())


def _with_two_axes(shape: Shape) -> Shape:
    """A signal is an image of one row."""
    return (*shape[:2], *padded(shape[2:], 2))
