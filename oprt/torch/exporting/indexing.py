"""Windows, gathers and scatters in torch, where an index out of range is no error."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from oprt.dtypes import as_dtype
from oprt.layout import checked_axes
from oprt.ops.indexing import Axes


class Span(NamedTuple):
    """A range whose length may be symbolic."""

    start: int
    length: int
    step: int


def converted(x: Any, dtype: Any) -> Any:
    return x if x.dtype == dtype else x.to(dtype)


def for_arithmetic(x: Any) -> Any:
    wide = "int32" if x.dtype == torch.bool else as_dtype(x.dtype).computed_in
    return converted(x, getattr(torch, wide))


def _along(size: int, axis: int, rank: int, device: Any) -> Any:
    return torch.arange(size, device=device).reshape(size, *[1] * (rank - 1 - axis))


def _iota(*, function: Any, shape: Any, dtype: Any, device: Any) -> Any:
    total = torch.full(shape, function.start, device=device)
    for axis, (size, step) in enumerate(zip(shape, function.steps, strict=True)):
        total = total + step * _along(size, axis, len(shape), device)
    return total


def _forwards(x: Any, axis: int, span: Span) -> Any:
    """torch's slices have positive steps."""
    return x if span.step > 0 else x.flip(axis)


def _cut(size: int, span: Span) -> tuple[int, int, int]:
    """The slice of an axis that runs `_forwards`."""
    start, step = span.start if span.step > 0 else size - 1 - span.start, abs(span.step)
    return start, start + span.length * step, step


def _window(x: Any, *, ranges: Sequence[Span]) -> Any:
    for axis, span in enumerate(ranges):
        if span != (0, size := x.shape[axis], 1):
            x = torch.ops.aten.slice(_forwards(x, axis, span), axis, *_cut(size, span))
    return x


def _update(x: Any, y: Any, *, ranges: Sequence[Span]) -> Any:
    y = converted(y, x.dtype).expand([span.length for span in ranges])
    wholes = [Span(0, size, 1) for size in x.shape]
    for axis, span in enumerate(ranges):  # Each widens y to the whole of one more axis.
        if span != wholes[axis]:
            around = _window(x, ranges=[*wholes[: axis + 1], *ranges[axis + 1 :]])
            y = _forwards(around, axis, span).slice_scatter(y, axis, *_cut(x.shape[axis], span))
            y = _forwards(y, axis, span)
    return y


def _concat_pad(*parts: Any, shape: Any, windows: Any) -> Any:
    result = parts[0].new_zeros(shape)
    for part, ranges in zip(parts, windows, strict=True):
        result = _update(result, part, ranges=ranges)
    return result


def _in_range(index: Any, size: int) -> tuple[Any, Any]:
    """The index counted from the start, or else 0, and whether it is in range."""
    index = converted(index, torch.int64)
    is_inside = (index >= -size) & (index < size)
    return torch.where(is_inside, torch.where(index < 0, index + size, index), 0), is_inside


def _missing(x: Any) -> Any:
    return x.new_full((), math.nan if x.is_floating_point() else 0)


def _gather(x: Any, indices: Any, *, axis: int) -> Any:
    (axis,) = checked_axes(axis, x.ndim)
    at, is_inside = _in_range(indices.reshape(-1), x.shape[axis])
    is_inside = is_inside.reshape(len(at), *[1] * (x.ndim - 1 - axis))
    found = torch.where(is_inside, x.index_select(axis, at), _missing(x))
    return found.reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


def _places(x: Any, indices: Sequence[Any], axes: Axes) -> Any:
    """Where the indexed elements lie in `_flat(x)`. Those out of range are its last."""
    rank = max([*(index.ndim for index in indices), *(a + 1 for a in axes if a is not None), 0])
    place, given = x.new_zeros((), dtype=torch.int64), iter(indices)
    are_inside = x.new_ones((), dtype=torch.bool)
    for size, axis in zip(x.shape, axes, strict=True):
        index = next(given) if axis is None else _along(size, axis, rank, x.device)
        at, is_inside = _in_range(index, size)
        place, are_inside = place * size + at, are_inside & is_inside
    return torch.where(are_inside, place, x.numel())


def _flat(x: Any) -> Any:
    return torch.cat([x.reshape(-1), _missing(x)[None]])


def _is_last(x: Any, *indices: Any, axes: Axes) -> Any:
    places = _places(x, indices, axes)
    flat, turns = places.reshape(-1), torch.arange(places.numel(), device=x.device)
    latest = turns.new_zeros(x.numel() + 1).scatter_reduce(0, flat, turns, "amax")
    return (latest[flat] == turns).reshape(places.shape)


def _scatter(how: str | None, x: Any, values: Any, *indices: Any, axes: Axes) -> Any:
    """`how` is one of torch's reductions. With none, the last of repeated indices is written."""
    places = _places(x, indices, axes)
    if how is None:
        places = torch.where(_is_last(x, *indices, axes=axes), places, x.numel())
    table = _flat(for_arithmetic(x))
    values = converted(values, table.dtype).expand(places.shape).reshape(-1)
    arguments = 0, places.reshape(-1), values
    written = table.scatter_reduce(*arguments, how) if how else table.scatter(*arguments)
    return written[:-1].reshape(x.shape)


INDEXING: dict[str, Callable[..., Any]] = {
    "Iota": _iota,
    "Window": _window,
    "Update": _update,
    "ConcatPad": _concat_pad,
    "Index": lambda x, *indices, axes: _flat(x)[_places(x, indices, axes)[None]][0],
    "IsLastAt": _is_last,
    "Store": partial(_scatter, None),
    "Put": partial(_scatter, None),
    "AddAt": partial(_scatter, "sum"),
    "MultiplyAt": partial(_scatter, "prod"),
    "MaximumAt": partial(_scatter, "amax"),
    "MinimumAt": partial(_scatter, "amin"),
    "Gather": _gather,  # A composite, which can take whole slices.
}
