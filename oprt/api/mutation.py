"""`jit`'s `mutates`: the parameters whose arrays a function may write."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any

import optree

from oprt.api import trees
from oprt.errors import ArgumentTypeError, ArgumentValueError, hint
from oprt.graph.ir import Scalar
from oprt.graph.tracer import Tracer


def checked_names(function: Callable[..., Any], mutates: str | Sequence[str]) -> tuple[str, ...]:
    names = tuple(mutates) if isinstance(mutates, list | tuple | set) else (mutates,)
    for name in names:
        if not isinstance(name, str):
            raise ArgumentTypeError(
                f"jit: mutates takes the names of parameters, got {name!r:.60}."
            )
        if name not in (known := inspect.signature(function).parameters):
            way_out = hint(name, known, otherwise=f"It has {', '.join(known) or 'none'}.")
            raise ArgumentValueError(f"jit: the function has no parameter {name!r}. {way_out}")
    return names


def call(
    function: Callable[..., Any], mutates: Sequence[str], args: Any, kwargs: Any
) -> tuple[Any, dict[int, str]]:
    """Its result on these tracers, and the name of each that it might write, by its id."""
    if not mutates:
        return function(*args, **kwargs), {}
    given = inspect.signature(function).bind(*args, **kwargs).arguments
    before, names = {}, {}
    for name in filter(given.__contains__, mutates):
        paths, leaves, structure = optree.tree_flatten_with_path(
            given[name], namespace=trees.NAMESPACE
        )
        before[name] = leaves, structure
        for path, leaf in zip(paths, leaves, strict=True):
            if isinstance(leaf, Tracer) and not isinstance(leaf, Scalar):
                leaf.read_only, leaf.is_mutated = None, True
                names[id(leaf)] = name + "".join(f"[{key!r}]" for key in path)
    result = function(*args, **kwargs)
    for name, (leaves, structure) in before.items():
        now, new_structure = trees.flatten_quickly(given[name])
        if structure != new_structure or not all(map(operator.is_, leaves, now)):
            raise ArgumentValueError(
                f"the function replaces an entry of {name}, but mutates changes only the contents "
                f"of arrays. Write {name}[key][...] = y or {name}[key] -= y, and keep each number "
                "that changes in an array."
            )
    return result, names
