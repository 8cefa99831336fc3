"""Running a transformed function outside `jit`.

It is traced at every call, and so always sees the current contents of what it closes over. Those
arrays and floats become operands, so the graph is the same each time, and its plan is reused.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from oprt.api import trees
from oprt.api.torch_hooks import intercept
from oprt.arrays.lookup import library_of
from oprt.graph.closure import Closure
from oprt.graph.tracing import Values
from oprt.runtime import caches, dispatch
from oprt.runtime.program import GraphProgram, Traced, record_on


def run_untraced(function: Callable[..., Any], name: str, args: Any, kwargs: Any) -> Any:
    template, leaves = trees.Template.split((args, kwargs))
    arrays = list(filter(trees.is_array, leaves))
    floats = [float(leaf) for leaf in leaves if not trees.is_array(leaf)]
    types = [library_of(x).view(x)._spec if trees.is_array(x) else float for x in leaves]
    rebuilds = []

    def record(*operands: Any) -> Values:
        args, kwargs = template.fill_traced(operands)
        outputs, rebuild = trees.traced_results(function(*args, **kwargs))
        rebuilds.append(rebuild)
        return outputs

    graph, captured = record_on(types, record, Closure(parameters=floats))
    fixed = {key: each.array for key, each in captured.items() if each.fixed}
    key = (graph.structure, *fixed)
    traced = Traced(graph, list(fixed.values()))
    program = caches.graph_programs.find_or_add(key, lambda: GraphProgram(name, traced))
    closed_over = [each.array for each in captured.values() if not each.fixed]
    results = dispatch.run(program, [*closed_over, *arrays, *floats], intercept=intercept)
    return rebuilds[0](results, floats)
