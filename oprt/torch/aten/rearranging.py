"""Joining, padding and reordering."""

import functools
from collections.abc import Sequence
from typing import Any

from oprt import ops
from oprt.graph.ir import Value
from oprt.layout import resized
from oprt.ops.indexing import ranges_over, update
from oprt.torch.aten.table import Call, converts

PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


@converts("cat")
def _cat(tensors: Sequence[Value], dim: int, *, call: Call) -> Any:
    if not any(x.size for x in tensors):
        return ops.concat([x.reshape(0).astype(call.dtype) for x in tensors]).reshape(call.shape)
    empty = resized(call.shape, dim % len(call.shape), 0)  # Shape (0,) may join any other.
    parts = [x.astype(call.dtype).reshape(x.shape if x.size else empty) for x in tensors]
    return ops.concat(parts, dim)


@converts("stack")
def _stack(tensors: Sequence[Value], dim: int, *, call: Call) -> Any:
    return ops.stack([x.astype(call.dtype) for x in tensors], dim)


@converts("pad")
def _pad(x: Value, pad: Sequence[int], mode: str, value: float | None = None) -> Any:
    """The pairs begin at the last axis, and a negative width crops."""
    pairs = [(0, 0)] * (x.ndim - len(pad) // 2) + [*zip(pad[-2::-2], pad[::-2], strict=True)]
    crop = tuple(slice(max(-before, 0), min(after, 0) or None) for before, after in pairs)
    widths = [(max(before, 0), max(after, 0)) for before, after in pairs]
    if not any(map(any, widths)):
        return x[crop]
    if mode == "circular":  # It alone wraps what is left after cropping.
        return ops.pad(x[crop], widths, "wrap")
    fill = ops.full((), value, x.dtype) if value else None
    return ops.pad(x, widths, PAD_MODES[mode], constant_values=fill)[crop]


@converts("constant_pad_nd")
def _constant_pad(x: Value, pad: Sequence[int], value: float) -> Any:
    return _pad(x, pad, "constant", value)


for _kind, _mode in (("reflection", "reflect"), ("replication", "replicate")):
    converts(*(f"{_kind}_pad{rank}d" for rank in (1, 2, 3)))(functools.partial(_pad, mode=_mode))


@converts("roll")
def _roll(x: Value, shifts: Sequence[int], dims: Sequence[int]) -> Any:
    return ops.roll(x, shifts, dims or None) if x.ndim else x


@converts("flip")
def _flip(x: Value, dims: Sequence[int]) -> Any:
    return ops.flip(x, dims) if x.ndim else x


@converts("repeat")
def _repeat(x: Value, repeats: Sequence[int]) -> Any:
    return ops.tile(x, repeats)


@converts("tril")
def _tril(x: Value, diagonal: int) -> Any:
    return ops.tril(x, diagonal)


@converts("triu")
def _triu(x: Value, diagonal: int) -> Any:
    return ops.triu(x, diagonal)


def _reordered(x: Value, sizes: Sequence[int], order: Sequence[int], call: Call) -> Any:
    """The last three axes, as `sizes`, in another order."""
    batch = x.ndim - 3
    axes = (*range(batch), *(batch + axis for axis in order))
    return x.reshape(*x.shape[:batch], *sizes).transpose(axes).reshape(call.shape)


@converts("pixel_shuffle")
def _pixel_shuffle(x: Value, factor: int, *, call: Call) -> Any:
    return _reordered(x, (call.shape[-3], factor, factor, *x.shape[-2:]), (0, 3, 1, 4, 2), call)


@converts("pixel_unshuffle")
def _pixel_unshuffle(x: Value, factor: int, *, call: Call) -> Any:
    height, width = call.shape[-2:]
    return _reordered(x, (x.shape[-3], height, factor, width, factor), (0, 2, 4, 1, 3), call)


@converts("channel_shuffle")
def _channel_shuffle(x: Value, groups: int) -> Any:
    grouped = x.reshape(resized(x.shape, 1, groups, x.shape[1] // groups))
    return grouped.transpose(0, 2, 1, *range(3, grouped.ndim)).reshape(x.shape)


@converts("slice_scatter")
def _slice_scatter(
    x: Value, src: Value, dim: int, start: int | None, end: int | None, step: int
) -> Any:
    taken = {dim % x.ndim: range(x.shape[dim])[start:end:step]}
    return update(x, src.astype(x.dtype), ranges=ranges_over(x.shape, taken))


@converts("select_scatter")
def _select_scatter(x: Value, src: Value, dim: int, index: int) -> Any:
    return _slice_scatter(x, ops.unsqueeze(src, dim), dim, index, index + 1 or None, 1)
