"""Results' sizes in terms of torch's symbolic ones. oprt traces plain sizes, so it tries a few."""

from __future__ import annotations

import contextlib
import math
from typing import Any, NamedTuple

import torch

from oprt.errors import OprtError
from oprt.layout import Shape
from oprt.torch.bound_program import BoundProgram, Tensors, example_size

SMALLEST, LARGE = 2, 2**16  # torch pins sizes under 2. Between these, any clamp shows.


class Size(NamedTuple):
    """`factor` times the inputs' sizes at `places`, each of which is an input and an axis."""

    factor: int
    places: tuple[tuple[int, int], ...] = ()


Rule = list[list[Size]]


def shapes_by(rule: Rule, tensors: Tensors) -> list[list[Any]]:
    return [
        [
            math.prod((tensors[at].shape[axis] for at, axis in places), start=factor)
            for factor, places in shape
        ]
        for shape in rule
    ]


def size_rule(bound: BoundProgram, tensors: Tensors) -> Rule:
    """A symbol that fits no rule is pinned, so that another size will compile again."""
    rule = [list(map(Size, shape)) for shape in _shapes_at(bound, tensors, "", 0)]
    symbols = {
        str(size): (at, axis)
        for at, x in enumerate(tensors)
        for axis, size in enumerate(x.shape)
        if isinstance(size, torch.SymInt)
    }
    for name, (at, axis) in symbols.items():
        symbol = tensors[at].shape[axis]
        if (following := _proportional(bound, tensors, name, example_size(symbol))) is None:
            int(symbol)
        for result, side in following or ():
            factor, places = rule[result][side]
            rule[result][side] = Size(factor // example_size(symbol), (*places, (at, axis)))
    return rule


def _proportional(
    bound: BoundProgram, tensors: Tensors, name: str, now: int
) -> list[tuple[int, int]] | None:
    """The results' axes that are multiples of a symbol, if the others do not depend on it."""
    trials = (now, SMALLEST, max(LARGE, 3 * now))
    with contextlib.suppress(OprtError, ValueError):  # From zip too, if a rank has changed.
        found = []
        shapes = [_shapes_at(bound, tensors, name, size) for size in trials]
        for result, alike in enumerate(zip(*shapes, strict=True)):
            for axis, sizes in enumerate(zip(*alike, strict=True)):
                if len(set(sizes)) == 1:
                    continue
                if sizes != tuple(sizes[0] // now * size for size in trials):
                    return None
                found.append((result, axis))
        return found
    return None


def _shapes_at(bound: BoundProgram, tensors: Tensors, name: str, size: int) -> list[Shape]:
    traced = bound.traced(tensors, lambda each: size if str(each) == name else example_size(each))
    return [value.shape for value in traced.graph.outputs]
