"""What torch.compile reads in place of a call of an op or a jitted function."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

import torch

from oprt.api.trees import flatten_quickly
from oprt.arrays.tensor import Tensor
from oprt.caching import enrolled

_REASON = {"reason": "an oprt call with mutates=, out=, a function or a Tensor cannot join a graph"}
_latest: dict[str, Any] = {}  # torch compiles under a lock.


class _NamedTuples:
    """The types of named tuples, as attributes, by which a treespec can name them."""


def call(token: str, args: Any, kwargs: Any) -> Any:
    """A graph's node can give only tensors, so the rest of the result is rebuilt around them."""
    if not _fits_a_graph((args, kwargs)):
        return call_between_graphs(token, args, kwargs)
    tensors = tensors_of_call(token, args, kwargs)
    return _built(_latest_treespec(), iter(tensors))


@torch.compiler.disable(**_REASON if torch.__version__ >= "2.8" else {})  # type: ignore[untyped-decorator]
def call_between_graphs(token: str, args: Any, kwargs: Any) -> Any:
    return enrolled[token](*args, **kwargs)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def tensors_of_call(token: str, args: Any, kwargs: Any) -> list[Any]:
    """torch.compile does not read this. It runs it on stand-ins, which reach the custom op."""
    tensors: list[Any] = []
    function = enrolled[token]
    args, kwargs = _plain(args), _plain(kwargs)
    result = function(*args, **kwargs)
    _latest["treespec"] = _treespec(result, tensors, function)
    if any(isinstance(leaf, int | float) for leaf in flatten_quickly(result)[0]):
        for leaf in flatten_quickly((args, kwargs))[0]:  # It may come from any size: pin them all.
            _plain(list(getattr(leaf, "shape", ())))
    return tensors


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _latest_treespec() -> Any:
    return _latest["treespec"]


def _fits_a_graph(tree: Any) -> bool:
    if isinstance(tree, (dict, list, tuple)):
        return all(map(_fits_a_graph, tree.values() if isinstance(tree, dict) else tree))
    if isinstance(tree, (torch.Tensor, type)):
        return True
    return not (isinstance(tree, Tensor) or callable(tree))


def _plain(tree: Any) -> Any:
    """Without torch's own containers and numbers. The graph then depends on each number's value."""
    if isinstance(tree, dict):
        return {name: _plain(branch) for name, branch in tree.items()}
    if isinstance(tree, list) or type(tree) is tuple:
        return (list if isinstance(tree, list) else tuple)(map(_plain, tree))
    kinds: dict[type, Any] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
    return kinds[type(tree)](tree) if type(tree) in kinds else tree


def _treespec(tree: Any, tensors: list[Any], function: Any) -> tuple[Any, ...]:
    """A kind, a detail and then the branches, in literals alone."""
    if isinstance(tree, torch.Tensor):
        tensors.append(tree)
        return ("tensor",)
    if not isinstance(tree, dict | list | tuple):
        return "constant", tree
    values = tree.values() if isinstance(tree, dict) else tree
    branches = [_treespec(value, tensors, function) for value in values]
    if isinstance(tree, dict):
        return "dict", tuple(tree), *branches
    if not hasattr(tree, "_fields"):
        return "list" if isinstance(tree, list) else "tuple", None, *branches
    if not hasattr(_NamedTuples, name := f"at_{id(type(tree))}_for_{id(function)}"):
        setattr(_NamedTuples, name, type(tree))
        weakref.finalize(function, delattr, _NamedTuples, name)
    return "named", name, *branches


def _built(treespec: tuple[Any, ...], tensors: Iterator[Any]) -> Any:
    kind, branches = treespec[0], [_built(branch, tensors) for branch in treespec[2:]]
    if kind == "tensor":
        return next(tensors)
    if kind == "constant":
        return treespec[1]
    if kind == "dict":
        return dict(zip(treespec[1], branches, strict=True))
    if kind == "named":
        return getattr(_NamedTuples, treespec[1])(*branches)
    return branches if kind == "list" else tuple(branches)
