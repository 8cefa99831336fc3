"""Reading the nodes of Dynamo's graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from oprt.arrays import torch_internals as internals

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def example(node: Node) -> Any:
    """Its result when Dynamo traced it, with fake tensors and perhaps symbolic sizes."""
    return node.meta.get("example_value", node.meta.get("val"))


def name_of(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def function_of(node: Node) -> Any:
    if node.op != "call_method":
        return node.target
    return lambda self, /, *args, **kwargs: getattr(self, node.target)(*args, **kwargs)


def arguments_of(node: Node, results: Mapping[Node, Any]) -> tuple[Any, Any]:
    return map_arg(node.args, results.__getitem__), map_arg(node.kwargs, results.__getitem__)


def leaves(tree: Any, kind: type) -> list[Any]:
    if isinstance(tree, dict | list | tuple):
        branches = tree.values() if isinstance(tree, dict) else tree
        return [leaf for branch in branches for leaf in leaves(branch, kind)]
    return [tree] if isinstance(tree, kind) else []


def tensors_in(tree: Any) -> list[Any]:
    return leaves(tree, torch.Tensor)


def memory_of(node: Node) -> Any:
    """Equal for nodes whose tensors shared memory when Dynamo traced them."""
    try:
        return example(node).untyped_storage()
    except (AttributeError, RuntimeError):
        return node


def meets_gradients(node: Node) -> bool:
    return any(x.requires_grad for x in tensors_in(list(map(example, node.all_input_nodes))))


def mapped(function: Callable[[Any], Any], tree: Any, kind: type = torch.Tensor) -> Any:
    """With Python's containers in place of fx's."""
    if isinstance(tree, dict):
        return {name: mapped(function, branch, kind) for name, branch in tree.items()}
    if not isinstance(tree, list | tuple) or isinstance(tree, torch.Size):
        return function(tree) if isinstance(tree, kind) else tree
    branches = [mapped(function, branch, kind) for branch in tree]
    if hasattr(tree, "_make"):  # A named tuple.
        return tree._make(branches)
    return branches if isinstance(tree, list) else tuple(branches)


def present_value(number: Any) -> Any:
    """Of a number that may be symbolic. It is None if that depends on the data."""
    return internals.size_hint(number) if isinstance(number, SYMBOLIC) else number


class Form(NamedTuple):
    """All of a tensor but its contents."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any
    device: Any

    @classmethod
    def of(cls, tensor: Any) -> Form:
        shape, strides = (tuple(map(present_value, x)) for x in (tensor.shape, tensor.stride()))
        return cls(shape, strides, tensor.dtype, tensor.device)

    def empty(self) -> Any:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)
