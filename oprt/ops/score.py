"""A formula over attention's scores: the user's, and the part of it that a kernel must work out."""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar

from oprt.dtypes import DType
from oprt.graph import tracing
from oprt.graph.formula import Formula
from oprt.graph.ir import Graph, Node, Scalar, Value
from oprt.graph.op import Composite
from oprt.graph.tracer import unwrap, wrap_all
from oprt.graph.tracing import Values
from oprt.ops.pointwise import tanh, where
from oprt.ops.visibility import ABSORBING
from oprt.transforms.autodiff import backward
from oprt.transforms.batching import batch

PEAK_ERROR = 2.0**-22  # Of a row's logsumexp, relative to it: two roundings.


class Score(Formula):
    """From (s, b, h, i, j, *captured) to the new score. In SDPA it is pointwise.

    i and j are positions. With `starts` they count from the start of the document, and with
    `lengths` and a causal mask, row r has i = lengths[b] - L + r.
    """

    parameters: ClassVar = {"s": DType.float32} | dict.fromkeys("bhij", DType.int32)

    @property
    def only_adds(self) -> bool:
        """Whether it is s plus its one captured value."""
        (s, *_), nodes = self.graph.inputs, self.graph.nodes
        is_sum = len(nodes) == len(self.captured) == 1 and nodes[0].builtin == "Add"
        return is_sum and set(nodes[0].inputs) == {s, *self.captured}

    @property
    def reads_keys(self) -> bool:
        """Whether it depends on j."""
        return self.graph.inputs[4] in self._read_by(self.graph.nodes)

    def possible_masks(self, captured: Sequence[Value]) -> list[bool]:
        """Which of its values could hide a row with -1e9. A factor for a whole head is no mask."""
        others = self._read_by([n for n in self.graph.nodes if n.builtin not in ("Mul", "Div")])
        return [
            x.dtype.is_floating and x.ndim > 0 and (x.shape[2:] != (1, 1) or own in others)
            for own, x in zip(self.captured, captured, strict=True)
        ]

    def _read_by(self, nodes: Sequence[Node]) -> set[Value]:
        return {*self.graph.outputs, *(x for node in nodes for x in node.inputs)}

    @property
    def is_recentred(self) -> bool:
        return any(node.op is _less_peak for node in self.graph.nodes)

    def recentred(self, is_biased: bool) -> "Score":
        """It captures a bias too, which it adds, and then each row's peak, which it takes off."""

        def record(*inputs: Value) -> list[Value]:
            *own, peak = inputs
            return [_less_peak(self(*own[:-1]) + own[-1] if is_biased else self(*own), peak)]

        further = [Value((), DType.float32) for _ in range(1 + is_biased)]
        return Score(tracing.trace(record, (*self.graph.inputs, *further)))

    @functools.cached_property
    def slope(self) -> Graph:
        """The like graph for the derivative with respect to s."""
        graph, s = tracing.rewritten(self.graph, _with_quick_slopes), self.graph.inputs[0]

        def record(*inputs: Value) -> list[Value]:
            one = Scalar.of(1.0).astype(s.dtype)
            (slope,) = backward(graph, tracing.replay(graph, inputs), [one], [s], ())
            return [Scalar.of(0.0).astype(s.dtype) if slope is None else slope]

        return tracing.trace(record, graph.inputs, formula=True)


# A score's slope need not be exact in the tails, and this one reuses the forward value.
_tanh = Composite("ScoreTanh", lambda x: tanh(x))
_tanh.define_gradient(lambda x, dy: dy * (1 - tanh(x) ** 2))


@functools.partial(Composite, "ScoreLessPeak")
def _less_peak(x: Value, peak: Value) -> Any:
    """Where the peak absorbs the scores, its own error would outweigh them."""
    error = abs(peak) * PEAK_ERROR
    return where((error >= ABSORBING * PEAK_ERROR) & (abs(x - peak) <= error), 0, x - peak)


_less_peak.define_gradient(lambda x, peak, dy: (dy, None))


def _with_quick_slopes(node: Node, inputs: Values) -> Sequence[Value]:
    return [_tanh.emit(*inputs)] if node.op is tanh else tracing.repeat(node, inputs)


def for_kernels(score: Any, indices: Sequence[Value], dtype: DType) -> tuple[Score, Values]:
    """A user's formula as a pointwise one in `dtype`, and the values that this captures.

    Those are numbers, and arrays that broadcast to the scores: each look-up, and whatever depends
    on no more than b and h. So a kernel may renumber its items and its heads.
    """
    graph = score.formula.graph
    s, _, _, i, j = graph.inputs[:5]
    varying, after_i, after_j, inner = {s, i, j}, {i}, {j}, list[Node]()
    for node in graph.nodes:
        is_pointwise = node.pointwise and not node.outputs[0].shape
        for after in after_i, after_j:
            after.update(() if after.isdisjoint(node.inputs) else node.outputs)
        is_square = node.outputs[0] in after_i and node.outputs[0] in after_j  # Too large to store.
        if is_pointwise and (is_square or not varying.isdisjoint(node.inputs)):
            varying.update(node.outputs)
            inner.append(node)
    inner = Graph((), tuple(inner), ()).needed_for(graph.outputs)
    read = dict.fromkeys([*(x for node in inner for x in node.inputs), *graph.outputs])
    hoisted = tuple(x for x in read if x not in varying and not isinstance(x, Scalar))
    outer = Graph(graph.inputs[1:], graph.nodes, hoisted).pruned()
    found = _at_each(outer, tuple(map(unwrap, indices)), tuple(map(unwrap, score.captured)))
    captured = [x.astype(dtype) if x.dtype.is_floating else x for x in found]
    captured = [x.astype(DType.int32) if x.dtype is DType.bool_ else x for x in captured]

    pointwise = Graph(graph.inputs[:5] + hoisted, tuple(inner), graph.outputs)
    own = [Value((), dtype if x.dtype.is_floating else x.dtype) for x in (s, *captured)]
    inputs = (own[0], *graph.inputs[1:5], *own[1:])
    return Score(_retyped(pointwise, inputs)), wrap_all(captured)


def _retyped(graph: Graph, inputs: Values) -> Graph:
    """It works in the dtype of s, though a NumPy table may have widened what it met to float64."""
    dtype = inputs[0].dtype

    def narrowed(x: Value) -> Any:
        return x.astype(dtype) if x.dtype is DType.float64 and not x.weak else x

    def rewrite(node: Node, operands: Values) -> Values:
        if node.builtin == "Cast" and node.outputs[0].dtype is DType.float64:
            return (operands[0].astype(dtype),)
        return tracing.repeat(node, tuple(map(narrowed, operands)))

    def record(*own: Value) -> list[Value]:
        pairs = zip(own, graph.inputs, strict=True)
        given = [x.astype(old.dtype) if old.dtype is DType.bool_ else x for x, old in pairs]
        return [tracing.inline(graph, given, rewrite)[0].astype(dtype)]

    return tracing.trace(record, inputs)


def _at_each(graph: Graph, indices: Values, captured: Values) -> Values:
    """A graph of single indices, mapped over each axis of arrays of them."""
    if not indices[0].ndim:
        return tracing.inline(graph, indices + captured)
    is_mapped = [len(x) != 1 for x in indices]
    examples = tuple(Value(x.shape[1:], x.dtype) for x in indices)
    inner = tracing.trace(lambda *own: _at_each(graph, own, captured), examples)
    inputs = tuple(x if len(x) != 1 else x.reshape(x.shape[1:]) for x in indices)
    return tuple(
        y if has_axis or isinstance(y, Scalar) else y.reshape(1, *y.shape)
        for y, has_axis in zip(*batch(inner, inputs, is_mapped), strict=True)
    )
