"""Results' sizes in terms of torch's symbolic ones. oprt traces plain sizes, so it tries a few."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from oprt.errors import OprtError
from oprt.torch.bound_program import Tensors, example_size

SMALLEST, LARGE = 2, 2**16  # torch pins sizes under 2. Between these, any clamp shows.


class Size(NamedTuple):
    """`factor` times the inputs' sizes at `places`, each of which is an input and an axis."""

    factor: int
    places: tuple[tuple[int, int], ...] = ()


Rule = list[list[Size]]
SizeOf = Callable[[Any], int]
# Gives the results' shapes, or other lists of numbers, once each symbol has a plain size.
Describe = Callable[[SizeOf], Sequence[Sequence[Any]]]


def shapes_by(rule: Rule, tensors: Tensors) -> list[list[Any]]:
    return [
        [
            math.prod((tensors[at].shape[axis] for at, axis in places), start=factor)
            for factor, places in shape
        ]
        for shape in rule
    ]


def size_rule(describe: Describe, tensors: Tensors, is_final: bool = False) -> Rule:
    """A symbol that fits no rule is pinned, so that another size will compile again.

    No later call checks a rule that `is_final`, so that is tried on odd and even sizes alike.
    """
    rule = [list(map(Size, shape)) for shape in describe(example_size)]
    symbols = {
        str(size): (at, axis)
        for at, x in enumerate(tensors)
        for axis, size in enumerate(x.shape)
        if isinstance(size, torch.SymInt)
    }
    for name, (at, axis) in symbols.items():
        symbol = tensors[at].shape[axis]
        if (following := _proportional(describe, name, example_size(symbol), is_final)) is None:
            int(symbol)
        for result, side in following or ():
            factor, places = rule[result][side]
            rule[result][side] = Size(int(factor) // example_size(symbol), (*places, (at, axis)))
    return rule


def _proportional(
    describe: Describe, name: str, now: int, is_final: bool
) -> list[tuple[int, int]] | None:
    """The entries that are multiples of a symbol, if the others do not depend on it."""

    def at(size: int) -> Any:
        return describe(lambda each: size if str(each) == name else example_size(each))

    trials = (now, SMALLEST, max(LARGE, 3 * now), *[now + 1] * is_final)
    with contextlib.suppress(OprtError, ValueError):  # From zip too, if a rank has changed.
        found = []
        for result, alike in enumerate(zip(*map(at, trials), strict=True)):
            for axis, sizes in enumerate(zip(*alike, strict=True)):
                if len(set(map(repr, sizes))) == 1:  # NaN differs from itself.
                    continue
                is_number = type(sizes[0]) in (int, float)
                if not is_number or sizes != tuple(sizes[0] // now * size for size in trials):
                    return None
                found.append((result, axis))
        return found
    return None
