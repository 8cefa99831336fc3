"""Attention's masks, without what is known of them: a causal part, a window, or no effect."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from oprt.dtypes import DType
from oprt.graph.ir import Node, Scalar, Value
from oprt.graph.primitives import Broadcast, Pointwise, Reshaping, View, expanded
from oprt.graph.tracing import repeat
from oprt.layout import Shape, padded
from oprt.transforms.known_values import (
    Array,
    compact,
    diagonals,
    from_diagonals,
    has_uniform_diagonals,
)
from oprt.transforms.recognition import MAX_DEPTH, Facts

# A bias this low, such as float16's lowest, gives a weight of 0 beside a key that has no bias.
HIDING = -(2.0**15)


class Mask(NamedTuple):
    array: Value | None
    causal: bool
    window: int | None = None


class _Area(NamedTuple):
    """The scores for which `low <= i - j < high`."""

    low: float = -math.inf
    high: float = math.inf


def _seen(mask: Mask) -> _Area:
    return _Area(0, mask.window or math.inf) if mask.causal else _Area()


def simplified(facts: Facts, mask: Mask, keys: int) -> Mask:
    """One with the same weights that is absent, smaller, causal or a window, where it can be."""
    if (array := mask.array) is None or not array.size:
        return mask
    if (key := (mask, keys)) not in facts.memo:
        windows = [] if mask.window else sorted(_likely_windows(facts, array))
        wishes = (Mask(array, True, window) for window in [*windows, mask.window])
        best = next((x for x in wishes if keys > 1 and _hides_all_but(facts, mask, x)), mask)
        rest = _restricted(facts, array, _seen(best))
        if _number(rest) == (array.dtype is DType.bool_):  # True, or a bias of 0.
            best = best._replace(array=None)
        elif not isinstance(rest, Scalar) and rest is not array:
            best = best._replace(array=expanded(rest, array.shape[-1:]))
        facts.memo[key] = best
    found: Mask = facts.memo[key]
    return found


def _likely_windows(facts: Facts, mask: Value) -> set[int]:
    """From where the last row first changes, in each known array that goes into the mask."""
    windows, values = set[Any](), [mask]
    for x in itertools.islice(values, MAX_DEPTH):
        if x.ndim < 2 or not 1 < x.shape[-2] <= x.shape[-1]:
            continue
        if (known := facts.contents(x)) is not None:
            row = known[(0,) * (x.ndim - 2)][-1, : x.shape[-2]]
            windows.update(len(row) - np.flatnonzero(row != row[0])[:1])
        elif node := facts.producer(x):
            values += node.arrays
    return set(map(int, windows))


def _hides_all_but(facts: Facts, mask: Mask, wish: Mask) -> bool:
    """Whether the mask's array hides whatever the wish's flags hide and its own do not."""
    array, areas = wish.array, [_Area(high=0)] * (not mask.causal)
    areas += [_Area(low=wish.window)] if wish.window and not mask.window else []
    assert array is not None
    fills = [_number(_restricted(facts, array, area)) for area in areas]
    if None in fills:
        return False
    if array.dtype is DType.bool_:
        return not any(fills)
    # Under a finite bias, a query whose other keys are masked as well does attend to those.
    return all(fill == -math.inf for fill in fills) or bool(
        all(fill <= HIDING for fill in fills)
        and _number(_restricted(facts, array, _seen(wish))) == 0
    )


def is_finite(facts: Facts, bias: Value, depth: int = 4) -> bool:
    """Whether it is known to be, so that it leaves no query without a key."""
    if (known := facts.contents(bias)) is not None:
        return bool(np.isfinite(_distinct(known, _Area())).all())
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
    distances = np.arange(rows - 1, -columns, -1)
    is_inside = (area.low <= distances) & (distances < area.high)
    if has_uniform_diagonals(x):
        return diagonals(x)[..., is_inside]
    return x if is_inside.all() else x[..., from_diagonals(is_inside, (rows, columns))]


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
