"""A summed cross-entropy, followed back through formulas and views to the layer before it."""

import functools
import math
from typing import Any

from oprt.dtypes import DType
from oprt.graph.ir import Node, Origin, Scalar, Value
from oprt.graph.primitives import Reshaping, filled
from oprt.graph.tracer import unwrap, wrap, wrap_all
from oprt.graph.tracing import Environment, current_trace, repeat
from oprt.layout import resized
from oprt.ops.cross_entropy import is_counted, softmax_cross_entropy, unless_zero
from oprt.ops.indexing import update, window
from oprt.ops.linear_loss import Head, linear_cross_entropy, summed_loss
from oprt.ops.pointwise import where
from oprt.transforms.recognition import Facts

LARGE_LOGITS = 2**24  # Elements. Fewer stay in the L2 cache between kernels.
# With fewer rows for each feature, it costs more to keep and to scale the weight's gradient than
# the logits. Those that are stored anyway save only one pass.
ROWS_PER_FEATURE, ROWS_PER_FEATURE_IF_STORED = 1, 8
MAX_DEPTH = 32  # Of a formula.
SLICED_OFF = -(2**63)  # A label to ignore, where the loss names none.


def as_linear_loss(node: Node, facts: Facts) -> Value | None:
    (losses,), (result,) = node.inputs, node.outputs
    if result.size != 1 or softmax_cross_entropy.name not in facts.builtins:
        return None
    passed = [losses]
    while (loss := facts.node_of(passed[-1])) and _keeps_numbers(loss):
        passed.append(loss.inputs[0])
    if not (loss and loss.op is softmax_cross_entropy and facts.serve_only(passed, result)):
        return None
    logits, labels = loss.inputs[:2]
    smoothing = loss.argument("label_smoothing")
    is_plain = not (labels.dtype.is_floating or loss.origin.backend)
    if logits.size < LARGE_LOGITS or not is_plain or facts.needs_gradient(smoothing):
        return None
    with current_trace().instead_within(Origin(linear_cross_entropy.name)):
        path = _Path(facts, logits, labels, loss.attributes["ignore_index"])
        if (head := path.head(passed[-1])) is None:
            return None
        labels, ignored = wrap(path.labels), path.ignore_index
        weight = 1 if node.builtin == "ReduceSum" else 1 / wrap(Scalar.of_size(losses.size))
        total = summed_loss(head, labels, ignored, unless_zero(wrap(smoothing)), weight)
        if ignored is not None:  # With no row left, a mean's cotangent is infinite.
            total = where(is_counted(labels, ignored).sum() > 0, total, 0)
        return unwrap(total.astype(result.dtype).reshape(result.shape))


def _keeps_numbers(node: Node) -> bool:
    return isinstance(node.op, Reshaping) or _widens(node)


def _widens(node: Node) -> bool:
    is_cast = node.builtin == "Cast" and node.inputs[0].dtype.is_half
    return is_cast and node.outputs[0].dtype is DType.float32


def _is_tame(node: Node) -> bool:
    """It and its slope are finite for any logit, unlike a logarithm."""
    by_a_number = node.builtin == "Div" and node.inputs[1].size == 1
    return by_a_number or node.builtin in ("Identity", "Cast", "Add", "Sub", "Mul", "Tanh")


class _Path:
    """From the logits back. The labels go along, with an axis of 1 in the place of the classes."""

    def __init__(self, facts: Facts, logits: Value, labels: Value, ignore_index: Any) -> None:
        self._facts, self._logits, self._axis = facts, logits, labels.ndim
        self.labels, self.ignore_index = labels.reshape(*labels.shape, 1), ignore_index
        self._values: set[Value] = set()
        self._steps: list[Node] = []  # Pointwise.
        self._beneath: dict[Value, Value] = {}  # What each view is a view of.
        self._captured: dict[Value, Value] = {}  # The formula's other arrays, each as a row.

    def head(self, losses: Value) -> Head | None:
        facts, y = self._facts, self._logits
        while (z := self._before_formula(y)) is not None and (layer := facts.node_of(z)):
            if layer.builtin in ("Linear", "MatMul"):
                return self._head_of(layer, losses)
            if not ((view := facts.producer(z)) and self._undo(view)):
                break
            self._beneath[z] = y = view.inputs[0]
        return None

    def _head_of(self, layer: Node, losses: Value) -> Head | None:
        facts, (x, w, *bias), (z,) = self._facts, layer.inputs, layer.outputs
        is_plain = w.ndim == 2 and x.dtype is w.dtype is z.dtype and not layer.origin.backend
        if not (is_plain and z.dtype.is_floating and self._axis == z.ndim - 1):
            return None
        is_transposed = layer.builtin == "MatMul"
        if is_transposed and (view := facts.node_of(w)) and view.builtin == "Transpose":
            w, is_transposed = view.inputs[0], False
        if layer.builtin == "MatMul" and (added := self._added_bias(z)):
            self._values.remove(z)
            bias, (z,) = added, self._steps.pop(0).outputs
        is_stored = not facts.serve_only(self._values, losses)
        least = x.shape[-1] * (ROWS_PER_FEATURE_IF_STORED if is_stored else ROWS_PER_FEATURE)
        if facts.needs_gradient(w) and math.prod(x.shape[:-1]) < least:
            return None
        # A second loss of the logits, as a z-loss is, would have two more matmuls of its own.
        has_other_loss = is_stored and facts.lead_to_a_number(self._values, besides=losses)
        if has_other_loss or (is_stored and not facts.needs_gradient(z)):
            return None
        return Head(
            wrap(x),
            wrap(w),
            wrap(bias[0]) if bias else None,
            formula=functools.partial(self._formula, z),
            captured=wrap_all(self._captured.values()),
            is_transposed=is_transposed,
            stored=wrap(z) if is_stored else None,
        )

    def _added_bias(self, z: Value) -> list[Value]:
        """The vector that the formula begins by adding to z, if it does."""
        for node in self._steps[:1]:
            is_sum = node.builtin == "Add" and z in node.inputs and node.outputs[0].dtype is z.dtype
            if is_sum and self._facts.serve_only([z], node.outputs[0]):
                return [x for x in node.inputs if x.shape == z.shape[-1:] and x is not z]
        return []

    def _before_formula(self, y: Value) -> Value | None:
        """The one array as large as y that it is a pointwise formula of. That may be y itself."""
        sources, nodes = set[Value](), dict[Node, None]()

        def visit(x: Value, depth: int) -> None:
            if isinstance(x, Scalar):
                return
            if x.size == 1 or (x.shape[-1] == x.size < y.size and self._axis == y.ndim - 1):
                self._captured[x] = x.reshape(x.shape[-1:] if x.size > 1 else ())
                return
            self._values.add(x)
            node = self._facts.node_of(x)
            is_open = depth and x.shape == y.shape
            if not (is_open and node and node.pointwise and not node.origin.backend):
                sources.add(x)
            elif node not in nodes:
                for each in node.inputs:
                    visit(each, depth - 1)
                nodes[node] = None

        visit(y, MAX_DEPTH)
        self._steps[:0] = nodes
        return sources.pop() if [x.shape for x in sources] == [y.shape] else None

    def _undo(self, view: Node) -> bool:
        """Give the labels the shape of its input, if it keeps each row of logits whole."""
        x, y, axis, labels = view.inputs[0], view.outputs[0], self._axis, self.labels
        if view.builtin == "Transpose":
            axes = view.attributes["axes"]
            self.labels, self._axis = labels.transpose(*map(axes.index, range(x.ndim))), axes[axis]
        elif isinstance(view.op, Reshaping) and axis == y.ndim - 1 and x.shape[-1] == y.shape[-1]:
            self.labels, self._axis = labels.reshape(*x.shape[:-1], 1), x.ndim - 1
        elif view.op is window and view.attributes["ranges"][axis] == range(x.shape[axis]):
            if not all(map(_is_tame, self._steps)):  # They will see the rows that are sliced off.
                return False
            ranges = [*view.attributes["ranges"]]
            ranges[axis] = range(1)
            self.ignore_index = SLICED_OFF if self.ignore_index is None else self.ignore_index
            ignored = filled(resized(x.shape, axis, 1), DType.int64, self.ignore_index)
            self.labels = update.emit(ignored, labels.astype(DType.int64), ranges=tuple(ranges))
        else:
            return False
        return True

    def _formula(self, source: Value, *own: Value) -> Any:
        values = Environment(zip((source, *self._captured), map(unwrap, own), strict=True))

        def now(x: Value) -> Value:
            while x in self._beneath:
                x = self._beneath[x]
            return values[x]

        for node in self._steps:
            results = repeat(node, tuple(map(now, node.inputs)))
            values.update(zip(node.outputs, results, strict=True))
        result = now(self._logits)
        last = current_trace().producers.get(result)  # The loss itself widens.
        return wrap(last.inputs[0] if last and _widens(last) else result)
