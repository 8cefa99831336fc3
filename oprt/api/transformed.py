"""What `grad`, `vmap` and their relatives give: a function that traces another."""

from __future__ import annotations

import types
from collections.abc import Callable, Sequence
from typing import Any

from oprt.api.jit import name_of
from oprt.api.trees import Template
from oprt.api.untraced import run_untraced
from oprt.errors import ArgumentTypeError
from oprt.graph import tracing
from oprt.graph.ir import Graph, Value
from oprt.graph.tracing import Values, as_value
from oprt.pickling import reduced
from oprt.settings import this_thread

Function = Callable[..., Any]


class Transformed:
    """`record` works under a trace. Outside one, a call makes its own.

    It pickles as its `recipe`: the function that made it, and that function's arguments.
    """

    def __init__(self, kind: str, function: Function, record: Function, recipe: Any = None) -> None:
        if not callable(function):
            raise ArgumentTypeError(f"{kind} takes a function, got {function!r}.")
        self.__name__ = self.__qualname__ = f"{kind}({name_of(function)})"
        self.__doc__ = function.__doc__
        self.__wrapped__, self._record, self._recipe = function, record, recipe

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if this_thread.trace is None:
            return run_untraced(self._record, self.__name__, args, kwargs)
        return self._record(*args, **kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        return reduced(self, self.__wrapped__, self._recipe)


def subgraph(function: Callable[[Values], Any], inputs: Sequence[Value]) -> tuple[Graph, Template]:
    """The graph of a function of these inputs, and the structure of its result."""
    templates = []

    def record(*values: Value) -> Values:
        template, leaves = Template.split(function(values), is_result=True)
        templates.append(template)
        return tuple(map(as_value, leaves))

    return tracing.trace(record, tuple(Value(v.shape, v.dtype) for v in inputs)), templates[0]
