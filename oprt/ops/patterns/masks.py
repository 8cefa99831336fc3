"""Attention's masks, without what is known of them: a causal part, or one that hides nothing."""

import enum
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from oprt.dtypes import DType
from oprt.graph.ir import Node, Scalar, Value
from oprt.graph.primitives import Broadcast, Pointwise, Reshaping, View, expanded
from oprt.graph.tracing import repeat
from oprt.layout import Shape, padded
from oprt.transforms.known_values import Array, compact, diagonals, has_uniform_diagonals
from oprt.transforms.recognition import MAX_DEPTH, Facts

# A bias this low, such as float16's lowest, gives a weight of 0 beside a key that has no bias.
HIDING = -(2.0**15)


class Mask(NamedTuple):
    array: Value | None
    causal: bool


class _Area(enum.Enum):
    """Of the scores. The past has the diagonal."""

    WHOLE, PAST, FUTURE = range(3)


def simplified(facts: Facts, mask: Mask, keys: int) -> Mask:
    """One that gives the same weights, and is absent, smaller or causal where it can be."""
    if mask.array is None or not mask.array.size:
        return mask
    if (key := (mask, keys)) not in facts.memo:
        causal = mask.causal or (keys > 1 and _hides_the_future(facts, mask.array))
        rest = _restricted(facts, mask.array, _Area.PAST if causal else _Area.WHOLE)
        if _number(rest) == (mask.array.dtype is DType.bool_):  # True, or a bias of 0.
            facts.memo[key] = Mask(None, causal)
        elif isinstance(rest, Scalar) or rest is mask.array:
            facts.memo[key] = Mask(mask.array, causal)
        else:
            facts.memo[key] = Mask(expanded(rest, mask.array.shape[-1:]), causal)
    found: Mask = facts.memo[key]
    return found


def _hides_the_future(facts: Facts, mask: Value) -> bool:
    if (future := _number(_restricted(facts, mask, _Area.FUTURE))) is None:
        return False
    if mask.dtype is DType.bool_:
        return not future
    # Under a finite bias, a query whose whole past is masked as well does attend to the future.
    return bool(
        future == -math.inf
        or (future <= HIDING and _number(_restricted(facts, mask, _Area.PAST)) == 0)
    )


def is_finite(facts: Facts, bias: Value, depth: int = 4) -> bool:
    """Whether it is known to be, so that it leaves no query without a key."""
    if (known := facts.contents(bias)) is not None:
        return bool(np.isfinite(_distinct(known, _Area.WHOLE)).all())
    node = facts.producer(bias) if depth else None
    if node is None or any(x.dtype.itemsize > bias.dtype.itemsize for x in node.arrays):
        return False
    if node.builtin in ("Where", "Cast") or isinstance(node.op, View):
        floats = (x for x in node.inputs if x.dtype.is_floating)
        return all(
            is_finite(facts, x.astype(bias.dtype) if x.weak else x, depth - 1) for x in floats
        )
    return False


def _number(x: Value) -> Any:
    return x.evaluate(()) if isinstance(x, Scalar) and not x.varies else None


def _restricted(facts: Facts, x: Value, area: _Area, depth: int = MAX_DEPTH) -> Value:
    """A value that broadcasts to x, and equals it on that area."""
    if isinstance(x, Scalar) or not depth:
        return x
    if (key := (x, area)) not in facts.memo:
        uniform = _as_uniform(facts, x, area)
        facts.memo[key] = _rebuilt(facts, x, area, depth) if uniform is None else uniform
    found: Value = facts.memo[key]
    return found


def _as_uniform(facts: Facts, x: Value, area: _Area) -> Value | None:
    if (known := facts.contents(x)) is None:
        return None
    elements = _distinct(known, area)
    if not (elements.size and elements.min() == elements.max()):
        return None
    number = Scalar.of(elements.item(0))
    return number if x.weak else number.astype(x.dtype)


def _distinct(x: Array, area: _Area) -> Array:
    """An array with all the numbers that x has on that area, and perhaps others."""
    x = compact(x)
    if x.ndim < 2 or min(x.shape[-2:]) <= 1:
        return x
    rows, columns = x.shape[-2:]
    if has_uniform_diagonals(x):
        x, is_past = diagonals(x), np.arange(rows + columns - 1) < rows
    else:
        is_past = np.tri(rows, columns, dtype=bool)
    return x if area is _Area.WHOLE else x[..., is_past if area is _Area.PAST else ~is_past]


def _rebuilt(facts: Facts, x: Value, area: _Area, depth: int) -> Any:
    node = facts.producer(x)
    if node is None or not (isinstance(node.op, Broadcast | Pointwise) or _adds_unit_axes(node)):
        return x
    inputs = tuple(_restricted(facts, each, area, depth - 1) for each in node.inputs)
    if isinstance(node.op, Broadcast):
        return inputs[0]
    if inputs == node.inputs:
        return x
    if isinstance(node.op, Reshaping):
        return _with_unit_axes(inputs[0], node.inputs[0].shape, x.shape)
    (result,) = _short_circuited(node, inputs) or repeat(node, inputs)
    is_alike = result.dtype is x.dtype and result.weak == x.weak
    return result if is_alike else result.astype(x.dtype)


def _adds_unit_axes(node: Node) -> bool:
    """Or drops them, in front of the queries' and the keys' axes."""
    if not isinstance(node.op, Reshaping):
        return False
    shapes = (value.shape for value in (*node.inputs, *node.outputs))
    before, after = ([[n for n in shape[:-2] if n != 1], padded(shape[-2:], 2)] for shape in shapes)
    return before == after


def _with_unit_axes(x: Value, old: Shape, new: Shape) -> Any:
    """x broadcasts to `old`, and the result to `new`."""
    sizes = (own for own, size in zip(padded(x.shape, len(old)), old, strict=True) if size != 1)
    return x if isinstance(x, Scalar) else x.reshape([1 if n == 1 else next(sizes) for n in new])


# The operand that settles each op's result, and the one that changes nothing.
_ABSORBING_AND_NEUTRAL = {"And": (False, True), "Or": (True, False), "Add": (-math.inf, 0)}


def _short_circuited(node: Node, inputs: Sequence[Value]) -> tuple[Value] | None:
    if node.builtin == "Where" and (condition := _number(inputs[0])) is not None:
        return (inputs[1 if condition else 2],)
    if numbers := _ABSORBING_AND_NEUTRAL.get(node.builtin or ""):
        for x, other in (inputs, inputs[::-1]):
            if (number := _number(x)) in numbers:
                return (x if number == numbers[0] else other,)
    return None
