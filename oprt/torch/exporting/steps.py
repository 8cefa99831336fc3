"""A graph as a list of calls of torch's functions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import optree

from oprt.dtypes import DType
from oprt.errors import Unsupported
from oprt.graph import tracing
from oprt.graph.ir import Graph, Node, Parameters, Scalar, Value, held_in
from oprt.graph.operators import Operators
from oprt.graph.primitives import Pointwise, View, filled
from oprt.graph.tracing import Values
from oprt.ops.convolve import filter_gradient, filter_gradient_by_convolve
from oprt.ops.indexing import fetch, fetched_by_take
from oprt.ops.pointwise import isnan, stop_gradient, where
from oprt.torch.exporting.functions import keywords_of
from oprt.torch.exporting.indexing import Span
from oprt.transforms.autodiff import through

_FORMULAS: dict[Any, Any] = {fetch: fetched_by_take, filter_gradient: filter_gradient_by_convolve}


class Operand(NamedTuple):
    """The tensor at a place among the inputs and the steps' results, or else a number."""

    place: int | None
    number: Any
    dtype: DType  # As it is read.


class Step(NamedTuple):
    """Plain data, so that the steps at two sizes can be compared."""

    op: str
    operands: list[Operand]
    keywords: dict[str, Any]
    dtypes: list[DType]


class Steps:
    """A graph, decomposed until torch has a function for each node."""

    def __init__(self, graph: Graph, numbers: Parameters, device: Any) -> None:
        for check in graph.checks:
            check.enforce(numbers)
        self._numbers, self._device, self._count = numbers, device, len(graph.inputs)
        self._owned: set[int] = set()  # The places of results that share no memory.
        self.steps: list[Step] = []
        self.outputs: list[Operand] = []
        places = self._add_graph(graph, range(self._count), is_wide=False)
        for value, place in zip(graph.outputs, places, strict=True):
            operand = self._operand(value, place, value.dtype)
            if place not in self._owned:
                (place,) = self._add(Step("Identity", [operand], {}, [value.dtype]))
            self._owned.discard(place)
            self.outputs.append(Operand(place, None, value.dtype))

    def _add_graph(self, graph: Graph, inputs: Sequence[int | None], is_wide: bool) -> list[Any]:
        """Inside a pointwise op, 16-bit values stay in float32, as they do in its kernel."""
        places = dict(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            given = list(map(places.get, node.inputs))
            if (keywords := keywords_of(node, self._device)) is not None:
                made = self._add_node(node, given, keywords, is_wide)
            else:
                made = self._add_body(node, given, is_wide)
            places.update(zip(node.outputs, made, strict=True))
        return list(map(places.get, graph.outputs))

    def _add_body(self, node: Node, places: Sequence[int | None], is_wide: bool) -> list[Any]:
        if (body := _formula(node) or node.body) is None:
            raise Unsupported(
                f"{node.op.name} has kernels but no formula, so torch's operators cannot "
                "express it. Write it with define_op, and register the kernels for that."
            )
        made = self._add_graph(body, places, is_wide or node.pointwise)
        for at, (value, y) in enumerate(zip(body.outputs, node.outputs, strict=True)):
            if made[at] is None or (y.dtype.is_half and not is_wide):  # A number, or unrounded.
                step = Step("Afresh", [self._operand(value, made[at], y.dtype)], {}, [y.dtype])
                (made[at],) = self._add(step, is_view=made[at] not in self._owned)
        return made

    def _add_node(
        self, node: Node, places: Sequence[int | None], keywords: Any, is_wide: bool
    ) -> list[Any]:
        dtypes, results = [x.dtype for x in node.inputs], [y.dtype for y in node.outputs]
        if isinstance(node.op, Pointwise):
            dtypes = node.op.operand_dtypes(node)
        elif node.pointwise:
            dtypes = [results[0].computed_in] * len(dtypes)
        if is_wide and not node.op.only_converts:
            results = [dtype.computed_in for dtype in results]
        operands = list(map(self._operand, node.operands, places, dtypes))
        keywords = optree.tree_map(_plain, keywords)
        step = Step(node.op.name, operands, keywords, results)
        return self._add(step, is_view=isinstance(node.op, View) or node.op is stop_gradient)

    def _add(self, step: Step, is_view: bool = False) -> list[int]:
        self.steps.append(step)
        places = list(range(self._count, self._count + len(step.dtypes)))
        self._count += len(places)
        self._owned.update(() if is_view else places)
        return places

    def _operand(self, value: Value, place: int | None, dtype: DType) -> Operand:
        if not isinstance(value, Scalar):
            return Operand(place, None, dtype)
        with np.errstate(all="ignore"):
            number = held_in(dtype, value.evaluate(self._numbers))
        return Operand(None, float(number) if dtype.is_floating else number.item(), dtype)


def _formula(node: Node) -> Graph | None:
    """An op that torch lacks is one that ONNX lacks, and has a formula for that."""
    if write := _FORMULAS.get(node.op):
        return tracing.trace_formula(lambda *xs: [write(*xs, **node.attributes)], node.inputs)
    if not (isinstance(op := node.op, Pointwise) and callable(formula := op.onnx)):
        return None
    dtypes = op.operand_dtypes(node)
    return tracing.trace_formula(
        lambda *inputs: [formula(*map(Operators.astype, inputs, dtypes))], node.inputs
    )


def _plain(leaf: Any) -> Any:
    if isinstance(leaf, range):
        return Span(leaf.start, len(leaf), leaf.step) if leaf else Span(0, 0, 1)
    return leaf


def _has_own_slope(node: Node) -> bool:
    is_users = not node.op.builtin and callable(node.op.gradient_rule)
    return is_users and node.pointwise and len(node.outputs) == 1


def with_own_slopes(graph: Graph) -> Graph:
    """torch saves no gradient rule. So a user's pointwise one becomes a term whose value is 0."""
    if graph.is_all_builtin:
        return graph
    stays_whole = lambda node: node.is_all_builtin or _has_own_slope(node)  # noqa: E731
    return tracing.rewritten(graph, tracing.decomposing(stays_whole, _straight_through))


def _straight_through(node: Node, inputs: Values) -> Values:
    results = tracing.repeat(node, inputs)
    if not (_has_own_slope(node) and (y := results[0]).dtype.is_floating):
        return results
    needed = [x.dtype.is_floating and not isinstance(x, Scalar) for x in inputs]
    slopes = through(node, inputs, [filled(y.shape, y.dtype, 1)], needed, y.shape)
    total = stop_gradient.emit(y)
    for x, slope, is_needed in zip(inputs, slopes, needed, strict=True):
        if slope is None or not is_needed:
            continue
        if slope.shape != y.shape:  # The rule has summed it.
            return results
        term = (x - stop_gradient.emit(x)) * stop_gradient.emit(slope)
        total = total + where.emit(isnan.emit(term), 0, term).astype(y.dtype)
    return (total,)
