"""Which of cuDNN's engines may run a convolution, and their plans, likeliest first."""

import functools
import math
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from oprt.backends.cudnn.graph import Graph, Operand, defined, frontend, planning
from oprt.dtypes import DType
from oprt.errors import Unsupported
from oprt.sliding import Slide, Slides

FORWARD, DATA_GRADIENT, FILTER_GRADIENT = (
    "Convolve",
    "ConvolveDataGradient",
    "ConvolveFilterGradient",
)
# Each op's function in the frontend, its operands and its result. A gradient has its array's name.
OPS = {
    FORWARD: ("conv_fprop", "x", "w", "y"),
    DATA_GRADIENT: ("conv_dgrad", "y", "w", "x"),
    FILTER_GRADIENT: ("conv_wgrad", "x", "y", "w"),
}
SHORT_SUM = 128  # Terms, up to which cuDNN's naive filter gradient is its quickest.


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
        # Mode A passes over the quick filter gradients of dilated convolutions.
        is_dilated = any(slide.dilation > 1 for slide in problem.slides)
        mode = "B" if is_dilated and problem.op == FILTER_GRADIENT else "A"
        plans.create_execution_plans([getattr(cudnn.heur_mode, mode), cudnn.heur_mode.FALLBACK])
        _deselect(plans, problem)
        built = list(islice(_built(plans, problem), count))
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
    if problem.deterministic:
        barred.append(note.NONDETERMINISTIC)
    plans.deselect_numeric_notes(barred)
    plans.deselect_workspace_greater_than(problem.workspace_limit)
    if problem.has_epilogue:
        plans.deselect_behavior_notes([cudnn.behavior_note.RUNTIME_COMPILATION])


def _faulty(problem: Problem) -> list[int]:
    """The engines that give wrong numbers, and have no note that says so."""
    if problem.has_epilogue:
        return [32] * (problem.operands[0].dtype is DType.float16)  # It turns -inf into a number.
    engines = [{FORWARD: 6, DATA_GRADIENT: 7, FILTER_GRADIENT: 17}[problem.op]]  # Winograd's.
    if problem.op == FORWARD and problem.operands[0].dtype is DType.float16:
        engines.append(47)  # As 32.
    if problem.op == FILTER_GRADIENT and problem.operands[0].dtype is DType.bfloat16:
        engines.append(47)  # It loses accuracy, as its note says only in float16.
    if problem.op != FORWARD and problem.operands[0].dtype.is_half:
        engines.append(2 if problem.op == DATA_GRADIENT else 61)  # They lose accuracy.
    if problem.op == FILTER_GRADIENT and any(s.before != s.after for s in problem.slides):
        engines += [1, 20]  # They take the padding to be even.
    if problem.op == DATA_GRADIENT and any(slide.stride > 1 for slide in problem.slides):
        # They multiply by zeros for the elements that a window misses, which a NaN then reaches.
        engines += [40, 43, 56, 57, 58]
        engines += [73] * any(map(_skips_between_taps, problem.slides))
    return engines


def _skips_between_taps(slide: Slide) -> bool:
    return math.gcd(slide.stride, slide.dilation) > 1


def _overrated(problem: Problem) -> list[int]:
    """The engines that the heuristics put first where they are several times slower than others."""
    if problem.op == DATA_GRADIENT and all(slide.stride == 1 for slide in problem.slides):
        return [73]
    if problem.op != FILTER_GRADIENT:
        return []
    batch, _, *places = problem.operands[1].shape
    return [39, *[0] * (batch * math.prod(places) > SHORT_SUM)]


def _built(plans: Any, problem: Problem) -> Iterator[tuple[str, int]]:
    """The name and the index of each distinct plan that builds."""
    indices: dict[str, int] = {}
    for index in range(plans.get_execution_plan_count()):
        indices.setdefault(plans.get_plan_name_at_index(index), index)
    faulty, overrated = _faulty(problem), _overrated(problem)
    names = (name for name in indices if _engine(name) not in faulty)
    for name in sorted(names, key=lambda name: _engine(name) in overrated):
        try:
            plans.build_plan_at_index(indices[name])
        except (frontend().cudnnGraphNotSupportedError, RuntimeError):
            continue
        yield name, indices[name]


def _engine(plan: str) -> int:
    """From a name such as "eng62_k2=5", which goes on with the engine's settings."""
    return int(plan.partition("_")[0].removeprefix("eng"))
