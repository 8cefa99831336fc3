"""Ops by name."""

from __future__ import annotations

from typing import TYPE_CHECKING

from oprt.errors import UnknownNameError, hint

if TYPE_CHECKING:
    from collections.abc import Callable

    from oprt.graph.op import Op

visible: dict[str, Op] = {}
builtins: dict[str, Op] = {}  # Never shadowed, so a user's op cannot change a built-in formula.
on_change: list[Callable[[], None]] = []
load_plugins: Callable[[], object] = object  # Set by oprt.plugins.discovery.


def register(op: Op, *aliases: str) -> None:
    for name in (op.name, *aliases):
        visible[name] = op
        if op.builtin:
            builtins[name] = op
    announce_change()


def announce_change() -> None:
    """Tell every cache that plans made so far may be stale."""
    for listener in on_change:
        listener()


def get_op(name: str) -> Op:
    """The op with this name. It has a `.schema`, a `.formula` and a `.doc`, and can be called."""
    if not (isinstance(name, str) and (name in visible or name in list_ops())):
        way_out = hint(name, visible, otherwise="oprt.list_ops() names them all.")
        way_out = "Pass its name, not the op." if callable(name) else way_out
        raise UnknownNameError(f"Unknown op {name!r}. {way_out}")
    return visible[name]


def get_builtin(name: str) -> Op:
    return builtins[name]


def list_ops() -> list[str]:
    """The names of all ops, sorted."""
    load_plugins()
    return sorted(visible)
