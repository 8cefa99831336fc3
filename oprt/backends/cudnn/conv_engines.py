"""Which of cuDNN's engines may run a convolution, and their plans, likeliest first."""

import functools
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from oprt.backends.cudnn.graph import Graph, Operand, defined, frontend, planning
from oprt.dtypes import DType
from oprt.errors import Unsupported
from oprt.sliding import Slides

# Each op's function in the frontend, its operands and its result. A gradient has its array's name.
OPS = {
    "Convolve": ("conv_fprop", "x", "w", "y"),
    "ConvolveDataGradient": ("conv_dgrad", "y", "w", "x"),
    "ConvolveFilterGradient": ("conv_wgrad", "x", "y", "w"),
}


class Problem(NamedTuple):
    op: str
    operands: tuple[Operand, ...]  # Besides x, w and y, there may be a "residual" and a "bias".
    slides: Slides
    has_relu: bool
    allow_tf32: bool
    deterministic: bool
    workspace_limit: int


@functools.lru_cache(maxsize=1024)
def best_graphs(device: str, problem: Problem, count: int) -> list[tuple[str, Graph]]:
    """Up to so many, each with its engine's name."""
    cudnn = frontend()
    with planning(device) as handle:
        plans = defined(problem.operands, _define, [problem], handle)
        plans.validate()
        plans.build_operation_graph()
        plans.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        _deselect(plans, problem)
        built = list(islice(_built(plans), count))
    if not built:
        raise Unsupported("none of cuDNN's engines is exact enough within the workspace limit")
    return [(name, Graph(device, plans, index)) for name, index in built]


def _define(graph: Any, given: Any, problem: Problem) -> dict[str, Any]:
    function, a, b, result = OPS[problem.op]
    _, stride, before, after, dilation = zip(*problem.slides, strict=True)
    y = getattr(graph, function)(
        given(a), given(b), pre_padding=before, post_padding=after, stride=stride, dilation=dilation
    )
    for addend in filter(None, map(given, ["residual", "bias"])):  # No other order is prebuilt.
        y = graph.add(y, addend)
    return {result: graph.relu(y) if problem.has_relu else y}


def _deselect(plans: Any, problem: Problem) -> None:
    cudnn = frontend()
    note = cudnn.numerical_note
    barred = [note.DOWN_CONVERT_INPUTS, note.REDUCED_PRECISION_REDUCTION]
    # These mix neighbouring pixels, so that a NaN or a large value spoils results far from it.
    barred += [note.FFT, note.WINOGRAD]
    if problem.operands[0].dtype is DType.float32 and not problem.allow_tf32:
        barred.append(note.TENSOR_CORE)
    if problem.deterministic:
        barred.append(note.NONDETERMINISTIC)
    plans.deselect_numeric_notes(barred)
    plans.deselect_workspace_greater_than(problem.workspace_limit)
    if len(problem.operands) > 3:
        plans.deselect_behavior_notes([cudnn.behavior_note.RUNTIME_COMPILATION])


def _built(plans: Any) -> Iterator[tuple[str, int]]:
    """The name and the index of each distinct plan that builds."""
    seen = set[str]()
    for index in range(plans.get_execution_plan_count()):
        if (name := plans.get_plan_name_at_index(index)) not in seen:
            seen.add(name)
            try:
                plans.build_plan_at_index(index)
            except (frontend().cudnnGraphNotSupportedError, RuntimeError):
                continue
            yield name, index
