"""oprt's primitives as torch's functions, with the same values and gradients.

A function takes its op's parameters. A pointwise one gets its inputs in the type it is computed in.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from oprt.dtypes import as_dtype
from oprt.graph.ir import Node
from oprt.graph.primitives import Pointwise
from oprt.graph.registry import builtins
from oprt.layout import checked_axes
from oprt.ops.indexing import Axes
from oprt.ops.random import philox

Function = Callable[..., Any]


class Span(NamedTuple):
    """A range whose length may be symbolic."""

    start: int
    length: int
    step: int


def converted(x: Any, dtype: Any) -> Any:
    return x if x.dtype == dtype else x.to(dtype)


def _cast(x: Any, *, dtype: Any) -> Any:
    target = getattr(torch, dtype)
    if not x.is_floating_point() or dtype.kind != "i":
        return converted(x, target)
    limits = torch.iinfo(target)
    bound = -float(limits.min)  # A power of two, which every float holds.
    whole = torch.where(x.abs() < bound, x, 0).to(target)
    return whole.masked_fill(x >= bound, limits.max).masked_fill(x <= -bound, limits.min)


def _dividing(function: Function, x: Any, y: Any) -> Any:
    """torch traps on an integer's division by 0, and may on the least one's by -1."""
    if x.is_floating_point():
        return function(x, y)
    is_unsafe = (y == 0) | (y == -1)
    result = function(x, torch.where(is_unsafe, 1, y))
    return torch.where(is_unsafe, x * y, result) if function is _floor_divide else result


def _clip(x: Any, *limits: Any, low: bool) -> Any:
    """Unlike torch's clamp, it has no slope at a limit. `low` says whether the first is `min`."""
    for limit, is_past in zip(limits, (torch.le, torch.ge)[not low :], strict=False):
        x = torch.where(is_past(x, limit) | limit.isnan(), limit, x)
    return x


def _random_bits(bits: int, stream: int, key0: Any, key1: Any, position: Any) -> Any:
    width = 16 if bits <= 16 else 32 if bits <= 32 else 64
    count, start = position.long() // (128 // width), position.long() % (128 // width) * width
    keys = [key.long() & 0xFFFFFFFF for key in (key0, key1)]
    w0, w1, w2, w3 = philox([count & 0xFFFFFFFF, count >> 32, int(stream), 0], *keys)
    half = torch.where(start < 64, w1 << 32 | w0, w3 << 32 | w2)
    return half >> (start % 64 + width - bits) & (2**bits - 1)


def _along(size: int, axis: int, rank: int, device: Any) -> Any:
    return torch.arange(size, device=device).reshape(size, *[1] * (rank - 1 - axis))


def _iota(*, function: Any, shape: Any, dtype: Any, device: Any) -> Any:
    total = torch.full(shape, function.start, device=device)
    for axis, (size, step) in enumerate(zip(shape, function.steps, strict=True)):
        total = total + step * _along(size, axis, len(shape), device)
    return total


def _cut(size: int, span: Span) -> tuple[int, int, int]:
    """torch's steps are positive. For a negative one, this is the slice of the flipped axis."""
    start, step = span.start if span.step > 0 else size - 1 - span.start, abs(span.step)
    return start, start + span.length * step, step


def _window(x: Any, *, ranges: Sequence[Span]) -> Any:
    for axis, span in enumerate(ranges):
        if span != (0, size := x.shape[axis], 1):
            x = torch.ops.aten.slice(x if span.step > 0 else x.flip(axis), axis, *_cut(size, span))
    return x


def _update(x: Any, y: Any, *, ranges: Sequence[Span]) -> Any:
    y = converted(y, x.dtype).expand([span.length for span in ranges])
    wholes = [Span(0, size, 1) for size in x.shape]
    for axis, span in enumerate(ranges):  # Each widens y to the whole of one more axis.
        if span != wholes[axis]:
            around = _window(x, ranges=[*wholes[: axis + 1], *ranges[axis + 1 :]])
            flipped = (lambda each: each) if span.step > 0 else functools.partial(_flipped, axis)
            y = flipped(flipped(around).slice_scatter(y, axis, *_cut(x.shape[axis], span)))
    return y


def _flipped(axis: int, x: Any) -> Any:
    return x.flip(axis)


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
    table = _flat(_for_arithmetic(x))
    values = converted(values, table.dtype).expand(places.shape).reshape(-1)
    arguments = 0, places.reshape(-1), values
    written = table.scatter_reduce(*arguments, how) if how else table.scatter(*arguments)
    return written[:-1].reshape(x.shape)


def _for_arithmetic(x: Any) -> Any:
    wide = "int32" if x.dtype == torch.bool else as_dtype(x.dtype).computed_in
    return converted(x, getattr(torch, wide))


def _reduction(name: str, function: Function, x: Any, *, axis: Any, keepdims: bool) -> Any:
    if not axis:  # To torch that means all of them.
        return x.clone()
    if not x.numel():
        reduction: Any = builtins[name]
        return x.sum(axis, keepdims) + reduction.start(as_dtype(x.dtype))
    return function(_for_arithmetic(x), axis, keepdims)


def _product(x: Any, axes: Sequence[int], keepdims: bool) -> Any:
    return functools.reduce(lambda y, axis: y.prod(axis, keepdims), reversed(axes), x)


def _scan(x: Any, *, axis: int, by: str, reverse: bool) -> Any:
    if reverse:
        return _scan(x.flip(axis), axis=axis, by=by, reverse=False).flip(axis)
    if by in ("maximum", "minimum"):
        return (torch.cummax if by == "maximum" else torch.cummin)(x, axis).values
    return (torch.cumsum if by == "add" else torch.cumprod)(_for_arithmetic(x), axis)


def _sort(x: Any, *, axis: int, descending: bool, kept: Span, **_: Any) -> Any:
    both = torch.sort(_for_arithmetic(x), stable=True, dim=axis, descending=descending)
    return [each.narrow(axis, kept.start, kept.length) for each in both]


def _position_of(best: Function, x: Any, *, axis: int | None, keepdims: bool) -> Any:
    return best(_for_arithmetic(x), axis, keepdims)


def _matmul(a: Any, b: Any, *, dtype: Any) -> Any:
    return _for_arithmetic(a) @ _for_arithmetic(b) if dtype else a @ b


_floor_divide = functools.partial(torch.div, rounding_mode="floor")
_partial = functools.partial

# Any other pointwise primitive is torch's function of its name, in lower case.
FUNCTIONS: dict[str, Function] = {
    "Equal": torch.eq,
    "NotEqual": torch.ne,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "And": torch.logical_and,
    "Or": torch.logical_or,
    "Xor": torch.logical_xor,
    "Not": torch.logical_not,
    "BitwiseAnd": torch.bitwise_and,
    "BitwiseOr": torch.bitwise_or,
    "BitwiseXor": torch.bitwise_xor,
    "BitwiseNot": torch.bitwise_not,
    "LeftShift": torch.bitwise_left_shift,
    "RightShift": torch.bitwise_right_shift,
    "FloorDivide": _partial(_dividing, _floor_divide),
    "Mod": _partial(_dividing, torch.remainder),
    "Fmod": _partial(_dividing, torch.fmod),
    "Sign": lambda x: torch.where(x.isnan(), x, x.sign()),
    "Cbrt": lambda x: x.sign() * x.abs() ** (1 / 3),
    "NormalQuantile": torch.special.ndtri,
    "Philox": lambda *inputs, form: _random_bits(*form, *inputs),
    "Cast": _cast,
    "Identity": torch.clone,
    "StopGradient": torch.detach,
    "Alias": lambda x, *, number: x,
    "Afresh": lambda x: x,
    "Reshape": torch.reshape,
    "Transpose": lambda x, *, axes: x.permute(axes),
    "Expand": lambda x, *, shape: x.expand(shape),
    "Iota": _iota,
    "Window": _window,
    "Update": _update,
    "ConcatPad": _concat_pad,
    "Index": lambda x, *indices, axes: _flat(x)[_places(x, indices, axes)[None]][0],
    "IsLastAt": _is_last,
    "Store": _partial(_scatter, None),
    "Put": _partial(_scatter, None),
    "AddAt": _partial(_scatter, "sum"),
    "MultiplyAt": _partial(_scatter, "prod"),
    "MaximumAt": _partial(_scatter, "amax"),
    "MinimumAt": _partial(_scatter, "amin"),
    "ReduceSum": _partial(_reduction, "ReduceSum", torch.sum),
    "ReduceProd": _partial(_reduction, "ReduceProd", _product),
    "ReduceMax": _partial(_reduction, "ReduceMax", torch.amax),
    "ReduceMin": _partial(_reduction, "ReduceMin", torch.amin),
    "Scan": _scan,
    "SortWithPositions": _sort,
    "MatMul": _matmul,
    # Composites whose formulas would have another slope at a kink.
    "Clip": _clip,
    "Relu": torch.relu,
    "Sigmoid": torch.sigmoid,
    "Softplus": lambda x: torch.nn.functional.softplus(x, threshold=40),
    # Composites that torch does in fewer steps.
    "Concat": lambda *arrays, axis: torch.cat(arrays, *checked_axes(axis, arrays[0].ndim)),
    "Gather": _gather,
    "ArgMax": _partial(_position_of, torch.argmax),
    "ArgMin": _partial(_position_of, torch.argmin),
}


def function_for(name: str) -> Function | None:
    if name not in FUNCTIONS and isinstance(builtins.get(name), Pointwise):
        return getattr(torch, name.lower(), None)
    return FUNCTIONS.get(name)


def keywords_of(node: Node, device: Any) -> dict[str, Any]:
    """The node's attributes, and what else its function needs to know."""
    keywords = dict(node.attributes)
    match node.builtin:
        case "Iota":
            keywords["device"] = device
        case "Clip":
            keywords = {"low": "min" in node.names}
        case "Philox":
            keywords["form"] = node.op.on_host.args  # type: ignore[attr-defined]
    return keywords
