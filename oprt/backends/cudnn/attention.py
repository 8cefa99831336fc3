"""Attention, forward or backward, through cuDNN's graph API."""

import contextlib
import ctypes
import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from oprt import cuda
from oprt.backends.contract import Kernel, Region
from oprt.backends.cudnn import binding
from oprt.backends.cudnn.attention_limits import (
    has_linear_gradient,
    require_addressable,
    require_supported,
    require_version,
)
from oprt.dtypes import DType
from oprt.errors import DeviceError, Unsupported
from oprt.graph.ir import Node, Scalar, Value
from oprt.graph.primitives import read_as
from oprt.layout import FULL_ALIGNMENT, Layout, Shape, Strides, dense_strides
from oprt.specs import DeviceInfo

OPS = {"SDPA": ("result", "logsumexp"), "SDPABackward": ("dq", "dk", "dv")}  # Their outputs.
LENGTH_FIRST = ("result", "dy", "dq", "dk", "dv")  # These are [batch, length, heads, width].
DATA_TYPES = {DType.float16: "HALF", DType.bfloat16: "BFLOAT16", DType.float32: "FLOAT"}
GRANULE = 256
# The deterministic backward pass keeps a 16-bit gradient for each score, in whole tiles.
SCORES_LIMIT_BYTES, SCORE_TILE = 256 << 20, 128
# The most heads in a batch, rows in a head and elements in a head that count as brief work.
BRIEF_HEADS, BRIEF_LENGTH, BRIEF_ELEMENTS = 128, 128, 4096


class Operand(NamedTuple):
    """As cuDNN sees it: [batch, heads, length, width]."""

    name: str
    dtype: DType
    shape: Shape
    strides: Strides

    def resized(self, shape: Shape) -> "Operand":
        steps = list(self.strides)
        for axis in reversed(range(4)):  # cuDNN checks even the strides that it never steps by.
            if shape[axis] == 1:
                inner = zip(shape[axis + 1 :], steps[axis + 1 :], strict=True)
                steps[axis] = next((size * step for size, step in inner if step), 1)
        return self._replace(shape=shape, strides=tuple(steps))

    def chunk(self, sizes: Shape, whole: Shape) -> "Operand":
        """Its part of a chunk of q, which has `sizes` of the `whole` batch and heads."""
        own = (max(self.shape[axis] * sizes[axis] // whole[axis], 1) for axis in range(2))
        return self.resized((*own, *self.shape[2:]))

    def byte_offset(self, start: Shape, whole: Shape) -> int:
        own = (self.shape[axis] * start[axis] // whole[axis] for axis in range(2))
        return sum(map(operator.mul, own, self.strides)) * self.dtype.itemsize


class AttentionKernel(Kernel):
    """One graph, launched once for each chunk of the batch and the heads."""

    def __init__(self, region: Region, node: Node, device: DeviceInfo) -> None:
        # An input with no name is a constant that only the formula needs.
        values = {name: v for name, v in zip(node.names, node.inputs, strict=True) if name}
        scale = values.pop("scale")
        if not isinstance(scale, Scalar):
            raise Unsupported("cuDNN needs the scale as a plain number")
        if "scaled_dy" in values:
            values["dy"] = values.pop("scaled_dy")
        require_supported(values, device)
        self._causal = node.attributes["causal"]
        can_be_linear = has_linear_gradient(
            values["q"].shape[2], values["k"].shape[2], self._causal
        )
        self._keeps_scores = "dy" in values and (region.deterministic or not can_be_linear)
        values |= dict(zip(OPS[node.op.name], node.outputs, strict=True))
        operands = region.graph.inputs + region.graph.outputs
        if "logsumexp" in values and values["logsumexp"] not in operands:
            del values["logsumexp"]

        # cuDNN writes every gradient, so those that nobody wants go to the workspace.
        self._places: list[int] = []
        self._spare_offsets: list[int] = []
        self._spare_bytes = 0
        described, awkward = {}, []
        for name, value in values.items():
            if value in operands:
                self._places.append(operands.index(value))
            else:
                self._places.append(len(operands) + len(self._spare_offsets))
                self._spare_offsets.append(self._spare_bytes)
                self._spare_bytes += -(-value.size * value.dtype.itemsize // GRANULE) * GRANULE
            layout = region.layouts.get(value, Layout(dense_strides(value.shape)))
            require_addressable(value.shape, layout.strides)
            described[name] = _operand(name, value, layout.strides, "dy" in values)
            if layout.alignment < FULL_ALIGNMENT or not _suits_cudnn(described[name]):
                awkward.append(value)
        chunk = whole = described["q"].shape[:2]
        if self._keeps_scores:
            chunk = _chunk_within_limit(described["q"].shape, described["k"].shape)
        if self._keeps_scores and can_be_linear:
            self.workspace_advice = (
                "Attention's deterministic backward pass keeps the scores of at least one head. "
                "With oprt.options(deterministic=False) around the forward call, it keeps none."
            )
        if awkward:
            raise Unsupported("cuDNN needs aligned, contiguous heads", unless_dense=awkward)
        self._operands = tuple(each.chunk(chunk, whole) for each in described.values())
        self._offsets = [
            [each.byte_offset(start, whole) for each in described.values()]
            for start in itertools.product(*map(_starts, whole, chunk))
        ]
        self.scalars = [read_as(scale, DType.float32)]
        self.source = f"cuDNN graph, {'sdpa_backward' if 'dy' in values else 'sdpa'}"
        if chunk != whole:
            self.source += f", in {len(self._offsets)} chunks of {math.prod(chunk)} heads"

    def check(self, scalars: Sequence[Any]) -> None:
        if not 0 < scalars[0] < math.inf:  # It would give NaN.
            raise Unsupported("cuDNN needs a positive scale")

    def load(self, device: str) -> None:
        shapes = {operand.name: operand.shape for operand in self._operands}
        require_version(_frontend().backend_version(), shapes)
        self._graph = _built(device, self._operands, self._causal, self._keeps_scores)
        self._handle, self._lock = binding.handle_for(device)
        self.workspace_bytes = self._spare_bytes + self._graph.get_workspace_size()

    def launch(
        self,
        inputs: Sequence[int],
        outputs: Sequence[int],
        scalars: Sequence[Any],
        workspace: int,
        stream: Any,
    ) -> None:
        addresses = [*inputs, *outputs, *(workspace + offset for offset in self._spare_offsets)]
        scale = ctypes.c_float(scalars[0])
        with self._lock:
            binding.cudnn.SetStream(self._handle, stream.handle)
            for offsets in self._offsets:
                by_number = {n + 1: addresses[at] + offsets[n] for n, at in enumerate(self._places)}
                by_number[len(by_number) + 1] = ctypes.addressof(scale)
                self._graph._execute(by_number, workspace + self._spare_bytes, self._handle.value)


def _chunk_within_limit(q: Shape, k: Shape) -> Shape:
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


def _starts(count: int, step: int) -> list[int]:
    """The last chunk may overlap the one before, so that one graph serves them all."""
    return [min(start, count - step) for start in range(0, count, step)]


def _operand(name: str, value: Value, strides: Strides, is_backward: bool) -> Operand:
    order = (0, 2, 1, 3) if name in LENGTH_FIRST else range(4)
    sizes, steps = ([each[axis] for axis in order] for each in (value.shape, strides))
    if name == "bias":  # An expanded mask is read as the small one that it is.
        for axis in range(2 if is_backward else 3):  # Backward, cuDNN needs a row for each query.
            sizes[axis] = sizes[axis] if steps[axis] else 1
    return Operand(name, value.dtype, (), tuple(steps)).resized(tuple(sizes))


def _suits_cudnn(operand: Operand) -> bool:
    *outer, inner = operand.strides
    if operand.name in ("bias", "logsumexp"):
        axes = list(zip(operand.shape, operand.strides, strict=True))
        dense = dense_strides(tuple(size if step else 1 for size, step in axes))
        return inner == 1 and all(step in (0, dense[at]) for at, step in enumerate(outer))
    return inner == 1 and all(step > 0 and step % 8 == 0 for step in outer)


@functools.cache
def _frontend() -> Any:
    from oprt.cuda import libraries

    binding.cudnn.load()
    try:
        libraries.load("cudart")  # The frontend opens both by bare name, which finds no wheel.
        import cudnn
    except DeviceError as error:
        raise Unsupported(str(error)) from None
    except ImportError:
        raise Unsupported("nvidia-cudnn-frontend is not installed") from None
    return cudnn


@functools.lru_cache(maxsize=256)
def _built(device: str, operands: tuple[Operand, ...], causal: bool, deterministic: bool) -> Any:
    """Building takes most of a second, and a model's layers are alike."""
    cudnn, (handle, lock) = _frontend(), binding.handle_for(device)
    refusals = cudnn.cudnnGraphNotSupportedError, RuntimeError, ValueError

    def build(*, allow_workspace: bool) -> Any:
        with lock:
            # The handle's last stream may be gone, or be captured.
            binding.cudnn.SetStream(handle, cuda.gpu(device).side_stream.handle)
            graph = _described_graph(operands, causal, deterministic, handle.value)
            if not allow_workspace:
                graph.deselect_workspace_greater_than(0)
            graph.build([cudnn.heur_mode.A])
        return graph

    if _is_brief(operands):
        with contextlib.suppress(*refusals):
            return build(allow_workspace=False)
    try:
        return build(allow_workspace=True)
    except refusals as error:
        raise Unsupported(f"cuDNN has no plan for it: {str(error).strip():.200}") from None


def _is_brief(operands: tuple[Operand, ...]) -> bool:
    """cuDNN's first choice clears its workspace in a launch of its own, which brief work feels."""
    shapes = {operand.name: operand.shape for operand in operands}
    return "dy" not in shapes and all(
        batch * heads <= BRIEF_HEADS and length <= min(BRIEF_LENGTH, BRIEF_ELEMENTS // width)
        for batch, heads, length, width in map(shapes.__getitem__, "qkv")
    )


def _described_graph(
    operands: tuple[Operand, ...], causal: bool, deterministic: bool, handle: int | None
) -> Any:
    """Operands are numbered from 1 in their order, and the scale comes last."""
    cudnn = _frontend()
    types = {dtype: getattr(cudnn.data_type, name) for dtype, name in DATA_TYPES.items()}
    wide = types[DType.float32]
    # The compiled class itself: `pygraph` inspects every operand at every launch.
    graph = cudnn._pybind_module.backend_graph("oprt", types[operands[0].dtype], wide, wide, handle)
    numbered = {operand.name: (number, operand) for number, operand in enumerate(operands, 1)}

    def given(name: str) -> Any:
        number, (_, dtype, shape, strides) = numbered[name]
        return graph.tensor(shape, strides, types[dtype], name=name, uid=number)

    ones = (1, 1, 1, 1)
    settings = {
        "attn_scale": graph.tensor(ones, ones, wide, is_pass_by_value=True, uid=len(operands) + 1),
        "bias": given("bias") if "bias" in numbered else None,
        "use_causal_mask": causal,
    }
    if "dy" in numbered:
        inputs = map(given, ["q", "k", "v", "result", "dy", "logsumexp"])
        made = graph.sdpa_backward(*inputs, use_deterministic_algorithm=deterministic, **settings)
    else:
        made = graph.sdpa(*map(given, "qkv"), generate_stats="logsumexp" in numbered, **settings)
    for name, tensor in zip(OPS["SDPABackward" if "dy" in numbered else "SDPA"], made, strict=True):
        if name in numbered:
            number, (_, dtype, shape, strides) = numbered[name]
            tensor.set_output(True).set_uid(number).set_data_type(types[dtype])
            tensor.set_dim(shape).set_stride(strides)
    return graph
