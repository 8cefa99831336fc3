"""Showing what a call would launch."""

from collections.abc import Callable
from typing import Any

from oprt.api.jit import Jitted
from oprt.api.net import Net
from oprt.api.run_op import explain_op
from oprt.graph.op import Op
from oprt.graph.registry import get_op
from oprt.planner.explanation import Explanation


def explain(target: str | Callable[..., Any] | Net, /, *args: Any, **kwargs: Any) -> Explanation:
    """Plan a call of an op, a function or a net's `run`, without running it.

    Print the result, or read its `.steps`, each of which has its `.source`. A function is shown as
    `jit` would run it.
    """
    if isinstance(target, Net):
        jitted, arguments = target._bound(*args, **kwargs)
        return jitted._explain(arguments, {})
    if isinstance(target, Op) or not callable(target):
        return explain_op(target if isinstance(target, Op) else get_op(target), *args, **kwargs)
    return (target if isinstance(target, Jitted) else Jitted(target))._explain(args, kwargs)
