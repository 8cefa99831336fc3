"""Attention, forward or backward, through cuDNN's graph API."""

import contextlib
import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from oprt.backends.contract import Kernel, Region
from oprt.backends.cudnn import binding
from oprt.dtypes import DType
from oprt.errors import Unsupported
from oprt.graph.ir import Node, Scalar, Value
from oprt.graph.primitives import read_as
from oprt.layout import FULL_ALIGNMENT, Layout, Shape, Strides, dense_strides

OPS = {"Attend": ("result", "log_totals"), "AttendGradient": ("dq", "dk", "dv")}  # Their outputs.
HEADS_INSIDE = ("result", "dy", "dq", "dk", "dv")  # These are [batch, length, heads, width].
DATA_TYPES = {DType.float16: "HALF", DType.bfloat16: "BFLOAT16", DType.float32: "FLOAT"}
GRANULE = 256
# The most heads in a batch, rows in a head and elements in a head that count as brief work.
BRIEF_HEADS, BRIEF_LENGTH, BRIEF_ELEMENTS = 128, 128, 4096


class Operand(NamedTuple):
    """As cuDNN sees it: [batch, heads, length, width]."""

    name: str
    dtype: DType
    shape: Shape
    strides: Strides


class AttentionKernel(Kernel):
    def __init__(self, region: Region, node: Node) -> None:
        # An input with no name is a constant that only the formula needs.
        values = {name: v for name, v in zip(node.names, node.inputs, strict=True) if name}
        scale = values.pop("scale")
        _require_supported(values, scale)
        values |= dict(zip(OPS[node.op.name], node.outputs, strict=True))
        operands = region.graph.inputs + region.graph.outputs
        if "log_totals" in values and values["log_totals"] not in operands:
            del values["log_totals"]

        # cuDNN writes every gradient, so those that nobody wants go to the workspace.
        self._places: list[int] = []
        self._spare_offsets: list[int] = []
        self._spare_bytes = 0
        described, awkward = [], []
        for name, value in values.items():
            if value in operands:
                self._places.append(operands.index(value))
            else:
                self._places.append(len(operands) + len(self._spare_offsets))
                self._spare_offsets.append(self._spare_bytes)
                self._spare_bytes += -(-value.size * value.dtype.itemsize // GRANULE) * GRANULE
            layout = region.layouts.get(value, Layout(dense_strides(value.shape)))
            described.append(_operand(name, value, layout.strides, "dy" in values))
            if layout.alignment < FULL_ALIGNMENT or not _suits_cudnn(described[-1]):
                awkward.append(value)
        if awkward:
            raise Unsupported("cuDNN needs aligned, contiguous heads", unless_dense=awkward)
        self._operands, self._causal = tuple(described), node.attributes["causal"]
        assert isinstance(scale, Scalar)
        self.scalars = [read_as(scale, DType.float32)]
        self.source = f"cuDNN graph, {'sdpa_backward' if 'dy' in values else 'sdpa'}"

    def check(self, scalars: Sequence[Any]) -> None:
        if not 0 < scalars[0] < math.inf:  # It would give NaN.
            raise Unsupported("cuDNN needs a positive scale")

    def load(self, device: str) -> None:
        self._graph = _built(device, self._operands, self._causal)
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
        by_number = {number: addresses[at] for number, at in enumerate(self._places, 1)}
        by_number[len(by_number) + 1] = ctypes.addressof(scale)
        with self._lock:
            binding.cudnn.SetStream(self._handle, stream.handle)
            self._graph._execute(by_number, workspace + self._spare_bytes, self._handle.value)


def _require_supported(values: dict[str, Value], scale: Value) -> None:
    widths = [values[name].shape[-1] for name in "qv"]
    if values["q"].dtype not in (DType.float16, DType.bfloat16):
        raise Unsupported("cuDNN's attention takes float16 and bfloat16")
    if not isinstance(scale, Scalar):
        raise Unsupported("cuDNN needs the scale as a plain number")
    if any(width % 8 or width > 256 for width in widths):
        raise Unsupported("cuDNN needs heads whose width is a multiple of 8, up to 256")
    if not all(0 < value.size < 2**31 for value in values.values()):
        raise Unsupported("cuDNN takes no empty array, and none of 2**31 elements")
    if "bias" in values and values["bias"].shape[-1] != values["k"].shape[-2]:
        raise Unsupported("cuDNN needs a mask with an element for each key")
    if {"bias", "dy"} <= values.keys() and values["k"].shape[-2] % 128 == 64:
        raise Unsupported("with a mask and this many keys, cuDNN's gradient can be NaN")


def _operand(name: str, value: Value, strides: Strides, is_backward: bool) -> Operand:
    order = (0, 2, 1, 3) if name in HEADS_INSIDE else range(4)
    sizes, steps = ([each[axis] for axis in order] for each in (value.shape, strides))
    if name == "bias":  # An expanded mask is read as the small one that it is.
        for axis in range(2 if is_backward else 3):  # Backward, cuDNN needs a row for each query.
            sizes[axis] = sizes[axis] if steps[axis] else 1
    for axis in reversed(range(4)):  # cuDNN checks even the strides that it never steps by.
        if sizes[axis] == 1:
            steps[axis] = math.prod(sizes[axis + 1 : axis + 2] + steps[axis + 1 : axis + 2])
    return Operand(name, value.dtype, tuple(sizes), tuple(steps))


def _suits_cudnn(operand: Operand) -> bool:
    *outer, inner = operand.strides
    if operand.name in ("bias", "log_totals"):
        return operand.strides == dense_strides(operand.shape)
    return inner == 1 and all(step > 0 and step % 8 == 0 for step in outer)


@functools.cache
def _frontend() -> Any:
    binding.cudnn.load()  # First, so that the frontend finds the copy that the process has.
    try:
        import cudnn
    except ImportError:
        raise Unsupported("nvidia-cudnn-frontend is not installed") from None
    return cudnn


@functools.lru_cache(maxsize=256)
def _built(device: str, operands: tuple[Operand, ...], causal: bool) -> Any:
    """Building takes most of a second, and a model's layers are alike."""
    cudnn, (handle, lock) = _frontend(), binding.handle_for(device)
    refusals = cudnn.cudnnGraphNotSupportedError, RuntimeError, ValueError

    def build(*, allow_workspace: bool) -> Any:
        with lock:
            graph = described_graph(operands, causal, handle.value)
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


def described_graph(operands: tuple[Operand, ...], causal: bool, handle: int | None) -> Any:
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
        inputs = map(given, ["q", "k", "v", "result", "dy", "log_totals"])
        made = graph.sdpa_backward(*inputs, use_deterministic_algorithm=True, **settings)
    else:
        made = graph.sdpa(*map(given, "qkv"), generate_stats="log_totals" in numbered, **settings)
    for name, tensor in zip(
        OPS["AttendGradient" if "dy" in numbered else "Attend"], made, strict=True
    ):
        if name in numbered:
            number, (_, dtype, shape, strides) = numbered[name]
            tensor.set_output(True).set_uid(number).set_data_type(types[dtype])
            tensor.set_dim(shape).set_stride(strides)
    return graph
