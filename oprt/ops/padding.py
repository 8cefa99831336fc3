"""`numpy.pad`."""

from typing import Any

import numpy as np

from oprt.errors import ArgumentTypeError, ArgumentValueError
from oprt.graph.ir import Value
from oprt.graph.op import Composite, marked
from oprt.layout import broadcasts_to, checked_shape, resized
from oprt.ops.define import internal
from oprt.ops.indexing import concat, concat_pad, gather, take
from oprt.ops.pointwise import maximum, minimum, mod, where
from oprt.ops.rearranging import along, flip
from oprt.ops.views import expand, iota, size_at_launch
from oprt.transforms.autodiff import pull_back

PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


def pad(
    x: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = None, **options: Any
) -> Any:
    """`numpy.pad`, in the modes constant, edge, reflect, symmetric and wrap."""
    return _pad(x, constant_values, pad_width=pad_width, mode=mode, **options)


@marked("keeps_order")
@internal(Composite, "Pad")
def _pad(x: Value, constant_values: Value | None = None, *, pad_width: Any, mode: Any) -> Any:
    if mode not in PAD_MODES:
        raise ArgumentValueError(f"mode must be one of {', '.join(PAD_MODES)}, got {mode!r}.")
    widths = _pad_widths(pad_width, x.ndim)
    if mode != "constant":
        if constant_values is not None:
            raise ArgumentValueError(f"constant_values is only used in mode constant, got {mode}.")
        return _extended(x, widths=widths, mode=mode)
    if constant_values is None:
        shape = tuple(n + sum(pair) for n, pair in zip(x.shape, widths, strict=True))
        window = tuple(range(at, at + n) for n, (at, _) in zip(x.shape, widths, strict=True))
        return concat_pad(x, shape=checked_shape(shape), windows=(window,))
    if not broadcasts_to(constant_values.shape, (x.ndim, 2)):
        raise ArgumentValueError(
            "constant_values is one number, one pair or a pair for each axis, got shape "
            f"{constant_values.shape}."
        )
    fill = constant_values.astype(x.dtype)
    for axis, (before, after) in enumerate(widths):
        ends = expand(fill, (x.ndim, 2))[axis] if fill.ndim else (fill, fill)
        x = _between(x, axis, before, after, ends)
    return x


def _pad_widths(pad_width: Any, rank: int) -> list[list[int]]:
    if isinstance(pad_width, Value):
        raise ArgumentTypeError("pad_width sets the result's shape, so it cannot be traced.")
    try:
        widths = np.broadcast_to(pad_width, (rank, 2))
        if widths.size and (widths.dtype.kind not in "iu" or widths.min() < 0):
            raise ValueError
    except ValueError:
        raise ArgumentValueError(
            f"pad_width is one count, one pair or a pair for each of the {rank} axes, with none "
            f"negative, got {pad_width!r}."
        ) from None
    return list(widths.tolist())


def _between(x: Value, axis: int, before: int, after: int, ends: Any) -> Any:
    """x between two ends, which are broadcast to these widths."""
    front, back = (
        [expand(end, resized(x.shape, axis, width))] if width else []
        for end, width in zip(ends, (before, after), strict=True)
    )
    return concat([*front, x, *back], axis) if front or back else x


@internal(Composite, "Extend")
def _extended(x: Value, *, widths: Any, mode: str) -> Any:
    """One load for each element. Concats would have a case for each edge and corner."""
    axes = tuple(None if any(pair) else axis for axis, pair in enumerate(widths))
    indices = [
        _sources(x.shape[axis], before, after, mode).reshape(resized((1,) * x.ndim, axis, -1))
        for axis, (before, after) in enumerate(widths)
        if before or after
    ]
    return take(x, *indices, axes=axes) if indices else x


def _sources(size: int, before: int, after: int, mode: str) -> Any:
    """The position that each element of a padded axis comes from."""
    at, last = iota(before + size + after) - size_at_launch(before), size_at_launch(size - 1)
    if not size:
        raise ArgumentValueError(f"an axis that has no elements cannot be padded in mode {mode}.")
    if mode == "edge" or size == 1:
        return minimum(maximum(at, 0), last)
    mirror = 2 * last + int(mode == "symmetric")  # A position and its image add up to this.
    if max(before, after) >= size:
        at = mod(at, last + 1 if mode == "wrap" else mirror + int(mode == "symmetric"))
    if mode == "wrap":
        return where(at > last, at - (last + 1), at)
    at = abs(at) if mode == "reflect" else maximum(at, ~at)
    return minimum(at, mirror - at)


@_extended.define_gradient
def _(x: Value, dy: Value, *, widths: Any, mode: str) -> Any:
    """Through concats where they will do, whose gradient needs no scatter."""

    def by_concats(x: Value) -> Any:
        skipped = int(mode == "reflect")  # It does not repeat the element at the edge.
        for axis, (before, after) in enumerate(widths):
            end = x.shape[axis] - skipped
            if mode == "edge" or not before + after:
                cuts = slice(1), slice(-1, None)
            elif max(before, after) <= end:
                cuts = slice(end - before, end), slice(skipped, skipped + after)
            else:
                x = gather(x, _sources(x.shape[axis], before, after, mode), axis)
                continue
            neighbour = x if mode in ("edge", "wrap") else flip(x, axis)
            x = _between(x, axis, before, after, [along(neighbour, axis, cut) for cut in cuts])
        return x

    return pull_back(by_concats, (x,), dy)
