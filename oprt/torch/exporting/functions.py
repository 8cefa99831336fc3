"""oprt's primitives as torch's functions, with the same values and gradients.

A function takes its op's parameters. A pointwise one gets its inputs in the type it is computed in.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch

from oprt.dtypes import as_dtype
from oprt.graph.ir import Node
from oprt.graph.primitives import Pointwise
from oprt.graph.registry import builtins
from oprt.layout import checked_axes
from oprt.ops.random import DROPOUT_BITS, Stream, philox
from oprt.torch.exporting.indexing import INDEXING, Span, converted, for_arithmetic
from oprt.torch.exporting.windows import WINDOWED, windowed_keywords

Function = Callable[..., Any]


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


def _reduction(name: str, function: Function, x: Any, *, axis: Any, keepdims: bool) -> Any:
    if not axis:  # To torch that means all of them.
        return x.clone()
    if not x.numel():
        reduction: Any = builtins[name]
        return x.sum(axis, keepdims) + reduction.start(as_dtype(x.dtype))
    return function(for_arithmetic(x), axis, keepdims)


def _product(x: Any, axes: Sequence[int], keepdims: bool) -> Any:
    return reduce(lambda y, axis: y.prod(axis, keepdims), reversed(axes), x)


def _squared_deviations(x: Any, axes: Sequence[int], keepdims: bool) -> Any:
    return x.var(axes, correction=0, keepdim=keepdims) * math.prod([x.shape[at] for at in axes])


def _scan(x: Any, *, axis: int, by: str, reverse: bool) -> Any:
    if reverse:
        return _scan(x.flip(axis), axis=axis, by=by, reverse=False).flip(axis)
    if by in ("maximum", "minimum"):
        return (torch.cummax if by == "maximum" else torch.cummin)(x, axis).values
    return (torch.cumsum if by == "add" else torch.cumprod)(for_arithmetic(x), axis)


def _sort(x: Any, *, axis: int, descending: bool, kept: Span, **_: Any) -> Any:
    both = torch.sort(for_arithmetic(x), stable=True, dim=axis, descending=descending)
    return [each.narrow(axis, kept.start, kept.length) for each in both]


def _position_of(best: Function, x: Any, *, axis: int | None, keepdims: bool) -> Any:
    return best(for_arithmetic(x), axis, keepdims)


def _matmul(a: Any, b: Any, *, dtype: Any) -> Any:
    return for_arithmetic(a) @ for_arithmetic(b) if dtype else a @ b


_floor_divide = partial(torch.div, rounding_mode="floor")

# Any other pointwise primitive is torch's function of its name, in lower case, if there is one.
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
    "FloorDivide": partial(_dividing, _floor_divide),
    "Mod": partial(_dividing, torch.remainder),
    "Fmod": partial(_dividing, torch.fmod),
    "Sign": lambda x: torch.where(x.isnan(), x, x.sign()),
    "NormalQuantile": torch.special.ndtri,
    "Philox": lambda *inputs, form: _random_bits(*form, *inputs),
    "IsKept": lambda *xs: _random_bits(DROPOUT_BITS, Stream.SAMPLES, *xs[:3]) >= xs[3],
    "Cast": _cast,
    "Identity": torch.clone,
    "StopGradient": torch.detach,
    "Alias": lambda x, *, number: x,
    "Afresh": lambda x: x,
    "Reshape": torch.reshape,
    "Transpose": lambda x, *, axes: x.permute(axes),
    "Expand": lambda x, *, shape: x.expand(shape),
    **INDEXING,
    "ReduceSum": partial(_reduction, "ReduceSum", torch.sum),
    "ReduceProd": partial(_reduction, "ReduceProd", _product),
    "ReduceMax": partial(_reduction, "ReduceMax", torch.amax),
    "ReduceMin": partial(_reduction, "ReduceMin", torch.amin),
    "ReduceCentre": partial(_reduction, "ReduceCentre", torch.mean),
    "ReduceSquaredDeviations": partial(_reduction, "ReduceSquaredDeviations", _squared_deviations),
    "Scan": _scan,
    "SortWithPositions": _sort,
    "MatMul": _matmul,
    **WINDOWED,
    # Composites whose formulas would have another slope at a kink.
    "Clip": _clip,
    "Relu": torch.relu,
    "Sigmoid": torch.sigmoid,
    "Softplus": lambda x: torch.nn.functional.softplus(x, threshold=40),
    # Composites that torch does in fewer steps.
    "Concat": lambda *arrays, axis: torch.cat(arrays, *checked_axes(axis, arrays[0].ndim)),
    "ArgMax": partial(_position_of, torch.argmax),
    "ArgMin": partial(_position_of, torch.argmin),
}


def function_for(name: str) -> Function | None:
    if name not in FUNCTIONS and isinstance(builtins.get(name), Pointwise):
        return getattr(torch, name.lower(), None)
    return FUNCTIONS.get(name)


def keywords_of(node: Node, device: Any) -> dict[str, Any] | None:
    """The node's attributes, and what else its function needs to know. None if none can run it."""
    if not function_for(node.builtin or ""):
        return None
    if node.builtin in WINDOWED:
        return windowed_keywords(node)
    keywords = dict(node.attributes)
    match node.builtin:
        case "Iota":
            keywords["device"] = device
        case "Clip":
            keywords = {"low": "min" in node.names}
        case "Philox":
            keywords["form"] = node.op.on_host.args  # type: ignore[attr-defined]
    return keywords
