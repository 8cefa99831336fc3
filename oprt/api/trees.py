"""Nested dicts, tuples, lists and layers, as arguments and results."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import optree

from oprt.errors import ArgumentTypeError, prefix_errors
from oprt.graph.ir import Parameters, Scalar, Value
from oprt.graph.tracer import as_arguments, wrap_all
from oprt.graph.tracing import Values, as_value

NAMESPACE = "oprt"
# A function may iterate over a dict, so the order of its keys is part of its structure.
_keeping_order = optree.dict_insertion_ordered(True, namespace=NAMESPACE)
_keeping_order.__enter__()
_ARRAY_MARKS = ("__array__", "__dlpack__", "__cuda_array_interface__")


def _is_list_of_numbers(node: Any) -> bool:
    if type(node) is not list or not node:
        return False
    return all(isinstance(x, int | float | np.number) or _is_list_of_numbers(x) for x in node)


def flatten(tree: Any) -> tuple[list[Any], optree.PyTreeSpec]:
    """The leaves and the structure. A list of numbers is one leaf: an array."""
    return optree.tree_flatten(tree, _is_list_of_numbers, namespace=NAMESPACE)


# The same for a tree with no such list, and several times faster.
flatten_quickly: Callable[[Any], tuple[list[Any], optree.PyTreeSpec]]
flatten_quickly = functools.partial(optree.tree_flatten, namespace=NAMESPACE)


def named_leaves(tree: Any) -> list[tuple[str, Any]]:
    """Each leaf, with a name such as "layers.0.weight"."""
    leaves, structure = flatten(tree)
    names = (".".join(map(str, path)) for path in structure.paths())
    return list(zip(names, leaves, strict=True))


def tree_map(function: Callable[..., Any], tree: Any, /, *others: Any) -> Any:
    """`tree`, with each leaf replaced by `function` of it and of its match in each of the `others`.

    A tree is any nesting of dicts, tuples, lists and layers. None is an empty branch, and each
    number in a list is a leaf.
    """
    leaves, structure = flatten_quickly(tree)
    with prefix_errors("tree_map: each further tree"):
        matches = list(map(Template(leaves, structure, [True] * len(leaves)).matching, others))
    return structure.unflatten([function(*each) for each in zip(leaves, *matches, strict=True)])


def is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.generic | type):
        return False
    return isinstance(leaf, list | Value) or any(hasattr(leaf, mark) for mark in _ARRAY_MARKS)


def is_operand(leaf: Any) -> bool:
    """Arrays and floats may change from call to call. Any other leaf is part of the function."""
    return isinstance(leaf, float | np.floating) or is_array(leaf)


def refuse_hidden_arrays(leaves: Iterable[Any]) -> None:
    """Arrays inside any other kind of object would go stale, or stay traced values."""
    pending, seen = [(leaf, leaf) for leaf in leaves if not is_array(leaf)], set()
    while pending:
        leaf, outermost = pending.pop()
        if is_array(leaf):
            raise ArgumentTypeError(
                f"oprt cannot see the arrays inside a {type(outermost).__name__}. Keep them in "
                "dicts, tuples, named tuples, lists or a subclass of oprt.nn.Layer."
            )
        if not hasattr(leaf, "__name__") and id(leaf) not in seen:
            seen.add(id(leaf))
            attributes = object.__getstate__(leaf)  # Its dict and its slots.
            pending += [(inner, outermost) for inner in flatten_quickly(attributes)[0]]


class Template:
    """A tree with gaps in place of some of its leaves."""

    def __init__(
        self, leaves: Sequence[Any], structure: optree.PyTreeSpec, is_gap: Sequence[bool]
    ) -> None:
        self._structure = structure
        self._gaps = list(itertools.compress(itertools.count(), is_gap))
        self._leaves = [None if gap else leaf for leaf, gap in zip(leaves, is_gap, strict=True)]

    @classmethod
    def split(
        cls, tree: Any, is_gap: Callable[[Any], bool] = is_operand, *, is_result: bool = False
    ) -> tuple[Template, list[Any]]:
        """The template, and the leaves that were taken out of it."""
        leaves, structure = (flatten_quickly if is_result else flatten)(tree)
        refuse_hidden_arrays(itertools.filterfalse(is_gap, leaves))
        return cls(leaves, structure, list(map(is_gap, leaves))), list(filter(is_gap, leaves))

    def matching(self, tree: Any) -> list[Any]:
        """What `tree`, which has the same structure, holds at the gaps."""
        try:
            leaves = self._structure.flatten_up_to(tree)
        except ValueError:
            raise ArgumentTypeError(
                f"needs the structure {self._structure}, got {flatten(tree)[1]}."
            ) from None
        return [leaves[at] for at in self._gaps]

    def with_numbers_zeroed(self) -> Template:
        """For a gradient, in which an integer must not look like one."""
        zeroed = copy.copy(self)
        zeroed._leaves = [
            0 if isinstance(leaf, int | np.integer) else leaf for leaf in self._leaves
        ]
        return zeroed

    def fill_traced(self, values: Iterable[Any]) -> Any:
        """For traced code, which is given the IR's values as tracers."""
        return self.fill(wrap_all(values))

    def fill_arguments(self, values: Iterable[Any]) -> Any:
        """With tracers that may not be written."""
        return self.fill(as_arguments(values))

    def fill(self, contents: Sequence[Any]) -> Any:
        if len(contents) == len(self._leaves):
            return self._structure.unflatten(contents)
        leaves = self._leaves.copy()
        for at, content in zip(self._gaps, contents, strict=True):
            leaves[at] = content
        return self._structure.unflatten(leaves)


def traced_results(result: Any) -> tuple[Values, Callable[[Sequence[Any], Parameters], Any]]:
    """A traced function's outputs, and how to build its result from their arrays.

    A number that was worked out from float arguments alone comes back as a Python number.
    """
    template, leaves = Template.split(result, is_array, is_result=True)
    values = list(map(as_value, leaves))
    numbers = {at: v for at, v in enumerate(values) if isinstance(v, Scalar) and v.weak}

    def rebuild(arrays: Sequence[Any], parameters: Parameters) -> Any:
        if numbers:
            arrays = list(arrays)
            with np.errstate(all="ignore"):
                for at, scalar in numbers.items():
                    arrays.insert(at, np.asarray(scalar.evaluate(parameters)).item())
        return template.fill(arrays)

    return tuple(value for at, value in enumerate(values) if at not in numbers), rebuild
