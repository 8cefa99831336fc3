"""Attention, forward or backward, through cuDNN's graph API."""

import contextlib
import ctypes
import functools
import math
import struct
from collections.abc import Sequence
from typing import Any

from oprt.backends.contract import Kernel, Region
from oprt.backends.cudnn import attention_limits as limits
from oprt.backends.cudnn import chunks
from oprt.backends.cudnn.dropout import committed, supported_rate
from oprt.backends.cudnn.graph import Operand, built_graph, frontend
from oprt.backends.cudnn.scoring import PEAK, Given, Scoring, scoring_of, stretched
from oprt.backends.cudnn.sequences import RAGGED, Sequences
from oprt.dtypes import DType
from oprt.errors import Unsupported
from oprt.graph.ir import Node, Scalar, Value
from oprt.graph.primitives import read_as
from oprt.layout import (
    FULL_ALIGNMENT,
    HEADS_INSIDE,
    WORKSPACE_ALIGNMENT,
    Layout,
    Shape,
    Strides,
    dense_strides,
    rounded_up,
    same_strides,
)
from oprt.specs import DeviceInfo

OPS = {"SDPA": ("result", "logsumexp"), "SDPABackward": ("dq", "dk", "dv")}  # Their outputs.
ONE = (1, 1, 1, 1)
LOOKED_UP = ("captured", "lengths", "starts")  # Only a score formula can make cuDNN read these.
# The most heads in a batch, rows in a head and elements in a head that count as brief work.
BRIEF_HEADS, BRIEF_LENGTH, BRIEF_ELEMENTS = 128, 128, 4096


class AttentionKernel(Kernel):
    """One graph, launched once for each chunk of the batch and the heads."""

    def __init__(self, region: Region, node: Node, device: DeviceInfo) -> None:
        values = _inputs_by_name(node)
        scale, rate = values["scale"], values.get("rate")
        if not isinstance(scale, Scalar):
            raise Unsupported("cuDNN needs the scale as a plain number")
        limits.require_supported(values, node, device)
        self._is_backward = "dy" in values
        queries, keys = values["q"].shape[2], values["k"].shape[2]
        causal = node.attributes["causal"]
        self._rate = None if rate is None else supported_rate(rate, queries, device)
        self._guard = committed if self._rate and not self._is_backward else contextlib.nullcontext
        self._scoring, numbers = scoring_of(node, values, self._rate)
        numbers = {"scale": read_as(scale, DType.float32), **numbers}
        self.scalars = list(numbers.values())
        self._packing = struct.Struct("".join(f"{x.dtype.letter}12x" for x in self.scalars))

        values |= dict(zip(OPS[node.op.name], node.outputs, strict=True))
        described = self._described(values, region, is_ragged(node))
        self._sequences = Sequences(described, device.capability) if is_ragged(node) else None
        if self._sequences:
            for table in self._sequences.tables:
                described[table.name] = table
                self._reserve(table.name, self._sequences.pitch)
        for name in [name for name in described if name.startswith(LOOKED_UP)]:
            if self._scoring.reads(name):
                described[name] = stretched(described[name], queries, keys, self._is_backward)
            else:
                del described[name]

        can_be_linear = is_ragged(node) or limits.has_linear_gradient(queries, keys, causal)
        self._keeps_scores = self._is_backward and (region.deterministic or not can_be_linear)
        whole = described["q"].shape[:2]
        chunk = self._chunk(described, "starts" in values)
        if self._keeps_scores and can_be_linear:
            self.workspace_advice = (
                "Attention's deterministic backward pass keeps the scores of at least one head. "
                "With oprt.options(deterministic=False) around the forward call, it keeps none."
            )
        self._operands = (
            *(chunks.chunk_of(each, chunk, whole) for each in described.values()),
            *(Operand(name, x.dtype, ONE, ONE, is_on_host=True) for name, x in numbers.items()),
        )
        self._offsets = [
            {name: chunks.byte_offset(each, start, whole) for name, each in described.items()}
            for start in chunks.chunk_starts(chunk, whole)
        ]
        self.source = f"cuDNN graph, {'sdpa_backward' if self._is_backward else 'sdpa'}"
        self.source += ", with score_mod" * bool(self._scoring.program)
        self.source += ", on ragged arrays" * is_ragged(node)
        if self._rate:
            self.source += f", with dropout of {self._rate}"
        if chunk != whole:
            self.source += f", in {len(self._offsets)} chunks of {math.prod(chunk)} heads"

    def _described(
        self, values: dict[str, Value], region: Region, ragged: bool
    ) -> dict[str, Operand]:
        """The arrays as cuDNN is told of them. Each is given its place, too."""
        operands = region.graph.inputs + region.graph.outputs
        # Without it cuDNN may choose another engine, which need not draw the same mask.
        if values["logsumexp"] not in operands and not self._rate:
            del values["logsumexp"]
        self._places: dict[str, int] = {}  # Among the inputs and outputs.
        self._spare_offsets: dict[str, int] = {}  # In the workspace.
        self._spare_bytes = 0
        described, awkward = {}, []
        for name, value in values.items():
            if isinstance(value, Scalar):
                continue
            if value in operands:
                self._places[name] = operands.index(value)
            else:  # cuDNN writes every gradient, even those that nobody wants.
                self._reserve(name, value.size * value.dtype.itemsize)
            layout = region.layouts.get(value, Layout(_spare_strides(name, value.shape)))
            with self._guard():
                limits.require_addressable(value.shape, layout.strides)
            described[name] = _operand(name, value, layout.strides, self._is_backward)
            if layout.alignment < FULL_ALIGNMENT or not _suits_cudnn(described[name], ragged):
                awkward.append(value)
        if awkward:
            raise Unsupported("cuDNN needs aligned, contiguous heads", unless_dense=awkward)
        return described

    def _chunk(self, described: dict[str, Operand], is_packed: bool) -> Shape:
        """With dropout there is one for each seed, as each draws a mask of its own."""
        q, k = described["q"].shape, described["k"].shape
        if self._rate:
            q = (q[0] // described["seed"].shape[0], *q[1:])
        if not self._keeps_scores or (self._rate and not is_packed):
            return q[:2]
        chunk = chunks.chunk_within_limit(q, k)
        if self._rate and chunk != q[:2]:
            raise Unsupported(
                "with dropout, cuDNN would keep an item's worth of scores for each document. "
                "Use oprt.options(deterministic=False)"
            )
        return chunk

    def _reserve(self, name: str, size: int) -> None:
        self._spare_offsets[name] = self._spare_bytes
        self._spare_bytes += rounded_up(size, WORKSPACE_ALIGNMENT)

    def check(self, scalars: Sequence[Any]) -> None:
        if not 0 < scalars[0] < math.inf:  # It would give NaN.
            raise Unsupported("cuDNN needs a positive scale")
        if self._scoring.program:
            limits.require_moderate(scalars[1:], self._is_backward)

    def load(self, device: str) -> None:
        shapes = {operand.name: operand.shape for operand in self._operands}
        limits.require_version(frontend().backend_version(), shapes)
        build = functools.partial(built_graph, device, self._operands)
        if self._sequences:
            self._sequences.load()
        if self._is_backward:
            rows = self._sequences and self._sequences.total_rows
            self._graph = build(_define_backward, self._scoring, self._keeps_scores, rows)
        else:
            stats = "logsumexp" in shapes
            is_brief = _is_brief(shapes) and not (self._rate or self._sequences)
            with self._guard():
                self._graph = build(_define_forward, self._scoring, stats, avoid_workspace=is_brief)
        self.workspace_bytes = self._spare_bytes + self._graph.workspace_bytes

    def launch(
        self,
        inputs: Sequence[int],
        outputs: Sequence[int],
        scalars: Sequence[Any],
        workspace: int,
        stream: Any,
    ) -> None:
        given = [*inputs, *outputs]
        addresses = {name: given[at] for name, at in self._places.items()}
        addresses |= {name: workspace + offset for name, offset in self._spare_offsets.items()}
        numbers = ctypes.create_string_buffer(self._packing.pack(*scalars))
        first = ctypes.addressof(numbers)
        if self._sequences:
            self._sequences.fill_tables(addresses, stream)
        for offsets in self._offsets:
            chunk = [addresses[name] + offset for name, offset in offsets.items()]
            chunk += range(first, first + self._packing.size, FULL_ALIGNMENT)
            self._graph.launch(chunk, workspace + self._spare_bytes, stream)
        if self._sequences:
            self._sequences.clear_unused(addresses, stream)


def is_ragged(node: Node) -> bool:
    return "lengths" in node.names or "starts" in node.names


def _inputs_by_name(node: Node) -> dict[str, Value]:
    """An input with no name is a constant that only the formula needs."""
    values = {
        f"{name} {at}" if name == "captured" else name: value
        for at, (name, value) in enumerate(zip(node.names, node.inputs, strict=True))
        if name
    }
    if (score := node.argument("score")) and score.is_recentred:
        values[PEAK] = values.pop([name for name in values if "captured" in name][-1])
    if "scaled_dy" in values:
        values["dy"] = values.pop("scaled_dy")
    return values


def _define_forward(graph: Any, given: Given, scoring: Scoring, stats: bool) -> Any:
    how = scoring.arguments(given, is_backward=False)
    results = graph.sdpa(*map(given, "qkv"), generate_stats=stats, **how)
    return dict(zip(OPS["SDPA"], results, strict=True))


def _define_backward(
    graph: Any, given: Given, scoring: Scoring, deterministic: bool, total_rows: int | None
) -> Any:
    results = graph.sdpa_backward(
        *map(given, [*"qkv", "result", "dy", "logsumexp"]),
        use_deterministic_algorithm=deterministic,
        max_total_seq_len_q=total_rows,
        max_total_seq_len_kv=total_rows,
        **scoring.arguments(given, is_backward=True),
    )
    return dict(zip(OPS["SDPABackward"], results, strict=True))


def _spare_strides(name: str, shape: Shape) -> Strides:
    """A gradient's heads lie inside its length, as they would if it were wanted."""
    return dense_strides(shape, None if name == "logsumexp" or len(shape) != 4 else HEADS_INSIDE)


def _operand(name: str, value: Value, strides: Strides, is_backward: bool) -> Operand:
    missing = 4 - value.ndim
    sizes, steps = [*value.shape, *[1] * missing], (*strides, *[1] * missing)
    if name == "bias":  # An expanded mask is read as the small one that it is.
        for axis in range(2 if is_backward else 3):  # Backward, cuDNN needs a row for each query.
            sizes[axis] = sizes[axis] if steps[axis] else 1
    return chunks.resized(Operand(name, value.dtype, (), steps), tuple(sizes))


def _suits_cudnn(operand: Operand, ragged: bool) -> bool:
    *outer, inner = operand.strides
    if operand.name in RAGGED and (ragged or operand.name != "logsumexp"):
        multiple = 1 if operand.name == "logsumexp" else 8
        return inner == 1 and all(step > 0 and step % multiple == 0 for step in outer)
    if operand.name != "bias":
        return same_strides(operand.shape, operand.strides, dense_strides(operand.shape))
    axes = zip(operand.shape, operand.strides, strict=True)
    dense = dense_strides(tuple(size if step else 1 for size, step in axes))
    return inner == 1 and all(step in (0, dense[at]) for at, step in enumerate(outer))


def _is_brief(shapes: dict[str, Shape]) -> bool:
    """cuDNN's first choice clears its workspace in a launch of its own, which brief work feels."""
    return all(
        batch * heads <= BRIEF_HEADS and length <= min(BRIEF_LENGTH, BRIEF_ELEMENTS // width)
        for batch, heads, length, width in map(shapes.__getitem__, "qkv")
    )
