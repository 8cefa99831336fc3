"""Attention, forward or backward, through cuDNN's graph API."""

import contextlib
import ctypes
import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from oprt.backends.contract import Kernel, Region
from oprt.backends.cudnn.attention_limits import (
    has_linear_gradient,
    require_addressable,
    require_supported,
    require_version,
)
from oprt.backends.cudnn.dropout import committed, supported_rate
from oprt.backends.cudnn.graph import Operand, built_graph, frontend
from oprt.dtypes import DType
from oprt.errors import Unsupported
from oprt.graph.ir import Node, Scalar, Value
from oprt.graph.primitives import read_as
from oprt.layout import FULL_ALIGNMENT, Layout, Shape, Strides, dense_strides
from oprt.specs import DeviceInfo

OPS = {"SDPA": ("result", "logsumexp"), "SDPABackward": ("dq", "dk", "dv")}  # Their outputs.
SCALE = Operand("scale", DType.float32, (1, 1, 1, 1), (1, 1, 1, 1), is_on_host=True)
GRANULE = 256
# The deterministic backward pass keeps a 16-bit gradient for each score, in whole tiles.
SCORES_LIMIT_BYTES, SCORE_TILE = 256 << 20, 128
# The most heads in a batch, rows in a head and elements in a head that count as brief work.
BRIEF_HEADS, BRIEF_LENGTH, BRIEF_ELEMENTS = 128, 128, 4096


class AttentionKernel(Kernel):
    """One graph, launched once for each chunk of the batch and the heads."""

    def __init__(self, region: Region, node: Node, device: DeviceInfo) -> None:
        # An input with no name is a constant that only the formula needs.
        values = {name: v for name, v in zip(node.names, node.inputs, strict=True) if name}
        if {"lengths", "starts"} & set(values) or any(map(node.argument, ("window", "score"))):
            raise Unsupported("cuDNN is given no window, lengths, starts or score")
        scale = values.pop("scale")
        if not isinstance(scale, Scalar):
            raise Unsupported("cuDNN needs the scale as a plain number")
        if "scaled_dy" in values:
            values["dy"] = values.pop("scaled_dy")
        require_supported(values, device)
        queries, keys, self._rate = values["q"].shape[2], values["k"].shape[2], None
        if "rate" in values:
            self._rate = supported_rate(values.pop("rate"), queries, device)
        self._guard = committed if self._rate and "dy" not in values else contextlib.nullcontext
        self._causal = node.attributes["causal"]
        can_be_linear = has_linear_gradient(queries, keys, self._causal)
        self._keeps_scores = "dy" in values and (region.deterministic or not can_be_linear)
        values |= dict(zip(OPS[node.op.name], node.outputs, strict=True))
        operands = region.graph.inputs + region.graph.outputs
        # Without it cuDNN may choose another engine, which need not draw the same mask.
        if "logsumexp" in values and values["logsumexp"] not in operands and not self._rate:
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
            with self._guard():
                require_addressable(value.shape, layout.strides)
            described[name] = _operand(name, value, layout.strides, "dy" in values)
            if layout.alignment < FULL_ALIGNMENT or not _suits_cudnn(described[name]):
                awkward.append(value)
        chunk = whole = described["q"].shape[:2]
        if self._keeps_scores and not self._rate:  # A chunk would draw a mask of its own.
            chunk = _chunk_within_limit(described["q"].shape, described["k"].shape)
        if self._keeps_scores and can_be_linear:
            self.workspace_advice = (
                "Attention's deterministic backward pass keeps the scores of at least one head. "
                "With oprt.options(deterministic=False) around the forward call, it keeps none."
            )
        if awkward:
            raise Unsupported("cuDNN needs aligned, contiguous heads", unless_dense=awkward)
        self._operands = tuple(_chunk_of(each, chunk, whole) for each in described.values())
        self._offsets = [
            [_byte_offset(each, start, whole) for each in described.values()]
            for start in itertools.product(*map(_starts, whole, chunk))
        ]
        self.scalars = [read_as(scale, DType.float32)]
        self.source = f"cuDNN graph, {'sdpa_backward' if 'dy' in values else 'sdpa'}"
        if self._rate:
            self.source += f", with dropout of {self._rate}"
        if chunk != whole:
            self.source += f", in {len(self._offsets)} chunks of {math.prod(chunk)} heads"

    def check(self, scalars: Sequence[Any]) -> None:
        if not 0 < scalars[0] < math.inf:  # It would give NaN.
            raise Unsupported("cuDNN needs a positive scale")

    def load(self, device: str) -> None:
        shapes = {operand.name: operand.shape for operand in self._operands}
        require_version(frontend().backend_version(), shapes)
        build = functools.partial(built_graph, device, (*self._operands, SCALE))
        scoring = self._causal, self._rate
        if "dy" in shapes:
            self._graph = build(_define_backward, self._keeps_scores, *scoring)
        else:
            stats, is_brief = "logsumexp" in shapes, _is_brief(shapes) and not self._rate
            with self._guard():
                self._graph = build(_define_forward, stats, *scoring, avoid_workspace=is_brief)
        self.workspace_bytes = self._spare_bytes + self._graph.workspace_bytes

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
        for offsets in self._offsets:
            chunk = [addresses[at] + by for at, by in zip(self._places, offsets, strict=True)]
            chunk.append(ctypes.addressof(scale))
            self._graph.launch(chunk, workspace + self._spare_bytes, stream)


def _define_forward(graph: Any, given: Callable[[str], Any], stats: bool, *scoring: Any) -> Any:
    results = graph.sdpa(*map(given, "qkv"), generate_stats=stats, **_scoring(given, *scoring))
    return dict(zip(OPS["SDPA"], results, strict=True))


def _define_backward(
    graph: Any, given: Callable[[str], Any], deterministic: bool, *scoring: Any
) -> Any:
    inputs, how = map(given, [*"qkv", "result", "dy", "logsumexp"]), _scoring(given, *scoring)
    results = graph.sdpa_backward(*inputs, use_deterministic_algorithm=deterministic, **how)
    return dict(zip(OPS["SDPABackward"], results, strict=True))


def _scoring(given: Callable[[str], Any], causal: bool, rate: float | None) -> dict[str, Any]:
    return {
        "attn_scale": given("scale"),
        "bias": given("bias"),
        "use_causal_mask": causal,
        "dropout": rate and (rate, given("seed"), given("offset")),
    }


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


def _chunk_of(operand: Operand, sizes: Shape, whole: Shape) -> Operand:
    """Its part of a chunk of q, which has `sizes` of the `whole` batch and heads."""
    own = (max(operand.shape[axis] * sizes[axis] // whole[axis], 1) for axis in range(2))
    return _resized(operand, (*own, *operand.shape[2:]))


def _byte_offset(operand: Operand, start: Shape, whole: Shape) -> int:
    own = (operand.shape[axis] * start[axis] // whole[axis] for axis in range(2))
    return sum(map(operator.mul, own, operand.strides)) * operand.dtype.itemsize


def _resized(operand: Operand, shape: Shape) -> Operand:
    steps = list(operand.strides)
    for axis in reversed(range(4)):  # cuDNN checks even the strides that it never steps by.
        if shape[axis] == 1:
            inner = zip(shape[axis + 1 :], steps[axis + 1 :], strict=True)
            steps[axis] = next((size * step for size, step in inner if step), 1)
    return operand._replace(shape=shape, strides=tuple(steps))


def _operand(name: str, value: Value, strides: Strides, is_backward: bool) -> Operand:
    sizes, steps = list(value.shape), strides
    if name == "bias":  # An expanded mask is read as the small one that it is.
        for axis in range(2 if is_backward else 3):  # Backward, cuDNN needs a row for each query.
            sizes[axis] = sizes[axis] if steps[axis] else 1
    return _resized(Operand(name, value.dtype, (), steps), tuple(sizes))


def _suits_cudnn(operand: Operand) -> bool:
    *outer, inner = operand.strides
    if operand.name in ("bias", "logsumexp", "seed", "offset"):
        axes = list(zip(operand.shape, operand.strides, strict=True))
        dense = dense_strides(tuple(size if step else 1 for size, step in axes))
        return inner == 1 and all(step in (0, dense[at]) for at, step in enumerate(outer))
    return inner == 1 and all(step > 0 and step % 8 == 0 for step in outer)


def _is_brief(shapes: dict[str, Shape]) -> bool:
    """cuDNN's first choice clears its workspace in a launch of its own, which brief work feels."""
    return all(
        batch * heads <= BRIEF_HEADS and length <= min(BRIEF_LENGTH, BRIEF_ELEMENTS // width)
        for batch, heads, length, width in map(shapes.__getitem__, "qkv")
    )
