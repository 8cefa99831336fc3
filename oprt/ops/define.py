"""Declaring ops: `define_op` for users, and its counterparts for the built-in ones."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

from oprt.errors import ArgumentTypeError, ArgumentValueError, prefix_errors
from oprt.graph.op import Composite, Op
from oprt.graph.registry import builtins, register, visible
from oprt.graph.schema import Schema
from oprt.transforms.autodiff import DerivedGradient

Kind = TypeVar("Kind", bound=Op)
Function = Callable[..., Any]


def define_op(name: str) -> Callable[[Function], Composite]:
    """Make a formula over `oprt.ops` into the op `name`, and derive `<name>Gradient` from it.

    Positional parameters are tensors, and keyword-only ones are attributes. Using a name again
    replaces the earlier op, but a `<name>Gradient` that you defined yourself is kept.
    """
    if not isinstance(name, str):
        raise ArgumentTypeError(f'define_op takes a name, as in @define_op("Serf"), got {name!r}.')
    return functools.partial(register_users_op, Composite, name)


def register_users_op(kind: type[Kind], name: str, function: Function) -> Kind:
    if not (isinstance(name, str) and name.isidentifier()):
        raise ArgumentValueError(f"an op's name must be a Python identifier, got {name!r}.")
    with prefix_errors(name):
        op = kind(name, function, builtin=False)
        if op.schema.variadic or not op.schema.inputs:
            raise ArgumentTypeError("an op needs named positional inputs, at least one.")
    register(op)
    taken = visible.get(f"{name}Gradient")
    if taken is None or taken.builtin or isinstance(taken, DerivedGradient):
        derive_gradient(op)
    return op


def derive_gradient(op: Op) -> None:
    register(DerivedGradient(op, f"{op.name}Gradient"))


def builtin(
    kind: type[Kind], name: str, *aliases: str, by_position: bool = False
) -> Callable[[Function], Kind]:
    def declare(function: Function) -> Kind:
        op = kind(name, function, schema=Schema.of(function, by_position=by_position))
        register(op, *aliases)
        return op

    return declare


def internal(kind: type[Kind], name: str) -> Callable[[Function], Kind]:
    """An op that only other ops use. It is not listed, and cannot be run by name."""

    def declare(function: Function) -> Kind:
        builtins[name] = op = kind(name, function)
        return op

    return declare


def gradient_variant(op: Kind) -> Callable[[Function], Kind]:
    """Make a gradient rule into a copy of `op` that has it. Backends know the copy by op's name."""

    def declare(rule: Function) -> Kind:
        variant = object.__new__(type(op))
        variant.__setstate__(vars(op) | {"gradient_rule": rule})
        return variant

    return declare


def functions_in(*modules: ModuleType) -> dict[str, Function]:
    """Their listed ops, under the public names that they have there, and their gradients."""
    functions: dict[str, Function] = {}
    for module in modules:
        for name, op in vars(module).items():
            if isinstance(op, Op) and op.name in visible and not name.startswith("_"):
                functions[name] = op
                if isinstance(gradient := visible.get(f"{op.name}Gradient"), DerivedGradient):
                    functions[f"{name}_gradient"] = gradient
    return functions
