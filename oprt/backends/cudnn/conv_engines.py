"""Which of cuDNN's engines may run a convolution, and their plans, likeliest first."""

import functools
from collections.abc import Container, Iterator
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

    @property
    def has_epilogue(self) -> bool:
        return len(self.operands) > 3


@functools.lru_cache(maxsize=1024)
def best_graphs(device: str, problem: Problem, count: int) -> list[tuple[str, Graph]]:
    """Up to so many, each with its engine's name."""
    cudnn = frontend()
    with planning(device) as handle:
        plans = defined(problem.operands, _define, [problem], handle)
        plans.validate()
        plans.build_operation_graph()
        # Mode A passes over the quick filter gradients of dilated and of small convolutions.
        mode = cudnn.heur_mode.B if problem.op == "ConvolveFilterGradient" else cudnn.heur_mode.A
        plans.create_execution_plans([mode, cudnn.heur_mode.FALLBACK])
        _deselect(plans, problem)
        built = list(islice(_built(plans, _faulty(problem)), count))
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
    barred += [
        each for name, each in note.__members__.items() if name.startswith(("FFT", "WINOGRAD"))
    ]
    if problem.operands[0].dtype is DType.float32 and not problem.allow_tf32:
        barred.append(note.TENSOR_CORE)
    # With uneven padding, the filter gradient that adds atomically leaves terms out.
    if problem.deterministic or any(slide.before != slide.after for slide in problem.slides):
        barred.append(note.NONDETERMINISTIC)
    plans.deselect_numeric_notes(barred)
    plans.deselect_workspace_greater_than(problem.workspace_limit)
    if problem.has_epilogue:
        plans.deselect_behavior_notes([cudnn.behavior_note.RUNTIME_COMPILATION])


def _faulty(problem: Problem) -> Container[str]:
    """These turn -inf into a number, and have no note that says so."""
    if problem.op == "Convolve" and problem.operands[0].dtype is DType.float16:
        return ["eng32" if problem.has_epilogue else "eng47"]
    return []


def _built(plans: Any, barred: Container[str]) -> Iterator[tuple[str, int]]:
    """The name and the index of each distinct plan that builds."""
    seen = set[str]()
    for index in range(plans.get_execution_plan_count()):
        name = plans.get_plan_name_at_index(index)  # The engine's, and then its settings.
        if name not in seen and name.partition("_")[0] not in barred:
            seen.add(name)
            try:
                plans.build_plan_at_index(index)
            except (frontend().cudnnGraphNotSupportedError, RuntimeError):
                continue
            yield name, index
