"""What `grad`, `vmap` and their relatives give: a function that traces another."""

from __future__ import annotations

import types
from collections.abc import Callable, Sequence
from typing import Any

from oprt.api import trees
from oprt.api.jit import name_of
from oprt.api.torch_hooks import intercept
from oprt.api.trees import Template
from oprt.arrays.lookup import library_of
from oprt.errors import ArgumentTypeError
from oprt.graph import tracing
from oprt.graph.closure import Closure
from oprt.graph.ir import Graph, Value
from oprt.graph.tracing import Values, as_value
from oprt.pickling import reduced
from oprt.runtime import caches, dispatch
from oprt.runtime.program import GraphProgram, Traced, record_on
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
            return _run_untraced(self._record, self.__name__, args, kwargs)
        return self._record(*args, **kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        return reduced(self, self.__wrapped__, self._recipe)


def subgraph(
    function: Callable[[Values], Any],
    inputs: Sequence[Value],
    is_output: Callable[[Any], bool] = trees.is_operand,
) -> tuple[Graph, Template]:
    """The graph of a function of these inputs, and the structure of its result."""
    templates = []

    def record(*values: Value) -> Values:
        template, leaves = Template.split(function(values), is_output, is_result=True)
        templates.append(template)
        return tuple(map(as_value, leaves))

    return tracing.trace(record, tuple(Value(v.shape, v.dtype) for v in inputs)), templates[0]


def _run_untraced(function: Function, name: str, args: Any, kwargs: Any) -> Any:
    """It is traced at every call, and so always sees the current contents of what it closes over.

    Those arrays and floats become operands, so the graph is the same each time, as is its plan.
    """
    template, leaves = Template.split((args, kwargs))
    arrays = list(filter(trees.is_array, leaves))
    floats = [float(leaf) for leaf in leaves if not trees.is_array(leaf)]
    types = [library_of(x).view(x)._spec if trees.is_array(x) else float for x in leaves]
    rebuilds = []

    def record(*operands: Any) -> Values:
        args, kwargs = template.fill_arguments(operands)
        outputs, rebuild = trees.traced_results(function(*args, **kwargs))
        rebuilds.append(rebuild)
        return outputs

    graph, captured = record_on(types, record, Closure(parameters=floats))
    fixed = {key: each.array for key, each in captured.items() if each.fixed}
    key = (graph.structure, len(floats), *fixed)
    traced = Traced(graph, list(fixed.values()))
    program = caches.graph_programs.find_or_add(key, lambda: GraphProgram(name, traced))
    closed_over = [each.array for each in captured.values() if not each.fixed]
    results = dispatch.run(program, [*closed_over, *arrays, *floats], intercept=intercept)
    return rebuilds[0](results, floats)
