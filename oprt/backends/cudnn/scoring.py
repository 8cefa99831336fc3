"""What attention does to its scores, as the arguments of cuDNN's `sdpa` and `sdpa_backward`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from oprt.backends.cudnn.graph import Operand, frontend
from oprt.backends.cudnn.score_mod import lowered
from oprt.backends.cudnn.terms import (
    GRADIENT,
    SCORE,
    Program,
    Term,
    compared,
    index,
    node,
    number,
    virtual,
    where,
)
from oprt.dtypes import DType
from oprt.graph.ir import Node, Scalar, Value
from oprt.graph.primitives import read_as

TILE = 128  # No engine's tile of scores has a longer side.
PEAK = "captured peak"  # Each row's, which a recentred score takes off.
Given = Callable[[str], Any]


class Scoring(NamedTuple):
    causal: bool
    window: int | None
    is_bottom_right: bool  # Whether the last query lines up with the last key in use.
    rate: float | None
    # The new score and then, unless that only adds to the old one, the old one's gradient.
    # Beside it cuDNN refuses its flags for masks, so those are written out.
    program: Program | None

    def reads(self, name: str) -> bool:
        return self.program is not None and any(x.source == name for x in self.program.steps)

    def arguments(self, given: Given, *, is_backward: bool) -> dict[str, Any]:
        common = {
            "attn_scale": given("scale"),
            "seq_len_q": given("query counts"),
            "seq_len_kv": given("key counts"),
            "dropout": self.rate and (self.rate, given("seed"), given("offset")),
        }
        if self.program is None:
            alignment = "BOTTOM_RIGHT" if self.is_bottom_right else "TOP_LEFT"
            return common | {
                "bias": given("bias"),
                "use_padding_mask": given("key counts") is not None,
                "diagonal_alignment": getattr(frontend().diagonal_alignment, alignment),
                "diagonal_band_right_bound": 0 if self.causal else None,
                "diagonal_band_left_bound": self.window,
            }
        writer, (score, *gradient) = _Writer(self.program, given), self.program.results
        common["score_mod"] = lambda graph, s: self._masked(
            graph, writer.write(graph, score, score=s), given
        )
        if gradient and is_backward:
            common["score_mod_bprop"] = lambda graph, d: writer.write(graph, *gradient, gradient=d)
        return common

    def _masked(self, graph: Any, score: Any, given: Given) -> Any:
        """Node for node as the frontend writes its flags. cuDNN skips tiles only for these."""
        types, queries, keys = frontend().data_type, given("query counts"), given("key counts")
        whole, truth = (
            functools.partial(_add, graph, each) for each in (types.INT32, types.BOOLEAN)
        )

        def along(axis: int) -> Any:
            return whole("gen_index", score, axis)

        def only_where(visible: Any) -> Any:
            return graph.binary_select(score, given("hidden"), visible)

        if keys is not None:
            inside = truth("cmp_lt", along(2), queries), truth("cmp_lt", along(3), keys)
            score = only_where(truth("logical_and", *inside))
        if self.causal:
            row = along(2)
            if self.is_bottom_right:
                row = whole("sub", whole("add", row, keys), queries)
            score = only_where(truth("cmp_ge", row, along(3)))
        if self.window:
            if self.is_bottom_right:
                reach = whole("sub", whole("add", along(3), given("window")), keys)
                reach = whole("add", reach, queries)
            else:
                reach = _add(graph, types.FLOAT, "add", along(3), given("window"))
            score = only_where(truth("cmp_gt", reach, along(2)))
        return score


def _add(graph: Any, dtype: Any, mode: str, *arguments: Any) -> Any:
    return getattr(graph, mode)(*arguments, compute_data_type=dtype).set_data_type(dtype)


class _Writer:
    """Adds a program's steps to the frontend's graphs. The gradient may use the score's."""

    def __init__(self, program: Program, given: Given) -> None:
        self._steps, self._given, self._tensors = program.steps, given, list[Any]()

    def write(self, graph: Any, last: int, **inputs: Any) -> Any:
        types = frontend().data_type
        for mode, operands, is_integer, source in self._steps[len(self._tensors) : last + 1]:
            if mode in inputs:
                tensor = inputs[mode]
            elif mode == "operand":
                tensor = self._given(str(source))
            else:
                arguments = [self._tensors[at] for at in operands] + [source] * (source is not None)
                tensor = _add(graph, types.INT32 if is_integer else types.FLOAT, mode, *arguments)
            self._tensors.append(tensor)
        return self._tensors[last]


def scoring_of(
    sdpa: Node, values: Mapping[str, Value], rate: float | None
) -> tuple[Scoring, dict[str, Scalar]]:
    """With the numbers that it is given at launch. `values` has the op's inputs by name."""
    causal, window = sdpa.attributes["causal"], sdpa.argument("window")
    is_bottom_right = causal and "lengths" in values
    scoring = Scoring(causal, window, is_bottom_right, rate, None)
    has_flags = not (is_bottom_right and (rate or "bias" in values))
    if has_flags and sdpa.argument("score") is None:
        return scoring, {}
    program, numbers = Program.of(_terms(sdpa.argument("score"), values, is_bottom_right))
    if causal or "lengths" in values or "starts" in values:
        numbers["hidden"] = read_as(Scalar.of(-math.inf), DType.float32)
    if window:
        dtype = DType.int32 if is_bottom_right else DType.float32
        numbers["window"] = read_as(Scalar.of(window), dtype)
    return scoring._replace(program=program), numbers


def stretched(array: Operand, queries: int, keys: int, is_backward: bool) -> Operand:
    """A formula's array, in a shape that cuDNN reads rightly.

    It takes one number for each item to be the first of a row or a column of zeros. Its gradient
    steps along a row by the wrong stride, and reads a column's -inf as 0.
    """
    is_single = array.shape[2:] == (1, 1)
    if (is_single and array.shape[0] == 1) or not (is_single or is_backward):
        return array
    # A column is much the quicker.
    is_column = queries > 1 and (not is_backward or array.name in ("lengths", PEAK))
    steps = [step * (size > 1) for size, step in zip(array.shape, array.strides, strict=True)]
    return array._replace(
        shape=(*array.shape[:2], queries, 1 if is_column else keys),
        strides=(*array.strides[:2], *steps[2:]),
    )


def _terms(formula: Any, values: Mapping[str, Value], is_bottom_right: bool) -> list[Term]:
    queries, keys = values["q"].shape[2], values["k"].shape[2]
    # For one query cuDNN may fill a tile's rows with heads, and count those.
    i, j = index(2, queries) if queries > 1 else number(Scalar.of(0), True), index(3, keys)
    score, gradient = SCORE, []
    if formula is not None:
        position = i + Term("operand", (), True, keys, "lengths") - queries
        captured = [_read(name, x) for name, x in values.items() if name.startswith("captured")]
        inputs = [SCORE, i, i, position if is_bottom_right else i, j, *captured]  # No b and no h.
        score = lowered(formula.graph, inputs)
        # The gradient reads a weight as an integer if its register began as one. This has its own.
        score = node("max", score, score)
        if "dy" in values:
            slope = lowered(formula.slope, inputs, is_slope=True)
            gradient = [] if _is_one(slope) else [GRADIENT * slope]
            if not _is_finite(slope):  # Where a score is masked. The test costs registers.
                gradient = [where(compared("eq", GRADIENT, 0), GRADIENT, *gradient)]
    if "bias" in values:
        score += Term("operand", source="bias")
    # Past the arrays' ends cuDNN sets the scores to -inf, but before the formula.
    if formula is not None and not {"lengths", "starts"} & set(values):
        for along, size in (i, queries), (j, keys):
            if size % TILE and (along is j or "dy" in values):
                score = where(compared("lt", along, size), score, -math.inf)
    return [score, *gradient]


def _read(name: str, value: Value) -> Term | Scalar:
    if isinstance(value, Scalar):
        return value
    is_integer = value.dtype.kind == "i"
    array = Term("operand", (), is_integer, 2**31 - 1 if is_integer else math.inf, name)
    # Each node that reads a column counts as one, and the gradient has room for only two.
    return virtual(array) if name == PEAK else array


def _is_finite(slope: Term) -> bool:
    """At every position, and at a score of -inf. That is known of a soft cap's slope."""
    if slope.mode == "tanh":
        (x,) = slope.operands
        while x.mode in ("mul", "div") and isinstance(x.operands[1].source, Scalar):
            x = x.operands[0]
        return x is SCORE
    if isinstance(slope.source, Scalar) or slope.magnitude < math.inf:
        return True
    by_number = slope.mode == "div" and isinstance(slope.operands[1].source, Scalar)
    return (by_number or slope.mode in ("add", "sub", "mul")) and all(
        map(_is_finite, slope.operands)
    )


def _is_one(term: Term) -> bool:
    return isinstance(term.source, Scalar) and term.source.literal and term.source.evaluate(()) == 1
