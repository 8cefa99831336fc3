"""Finding what stock code hides, such as attention that is written out, or a mask that is causal.

This pass runs before a graph is planned or differentiated. It knows no pattern itself: each op's
`recognition_rule` looks at what leads to the op, through `Facts`.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from oprt.graph import tracing
from oprt.graph.closure import Closure
from oprt.graph.ir import Graph, Node, Scalar, Value
from oprt.graph.tracer import unwrap
from oprt.graph.tracing import Values, current_trace
from oprt.settings import this_thread
from oprt.transforms.known_values import Array, can_evaluate, compressed, evaluated
from oprt.transforms.merging import with_layers_merged

MAX_DEPTH = 64  # Of the formulas that are followed back.
MAX_CONSTANT = 2**26  # Elements of a stored array that is looked at.


def recognised(
    graph: Graph,
    constants: Sequence[Any] = (),
    differentiated: Iterable[Value] = (),
    *,
    may_redraw: bool = False,
) -> Graph:
    """A graph with the same inputs and results, and less work.

    `constants` are the tensors in its first inputs, which never change. `differentiated` are the
    inputs whose gradients will be taken. With `may_redraw`, dropout may drop other elements than
    its key says. Then both passes must be derived from the result.
    """
    differentiated = set(differentiated)
    tensors, outer = dict(zip(graph.inputs, constants, strict=False)), {}
    if recording := this_thread.trace:  # The graph's free values come from there.
        captured = recording.closure.arrays.values()
        tensors |= {each.value: each.array for each in captured if each.fixed}
        outer = recording.producers

    def read(value: Value) -> Array | None:
        is_known = value in tensors and value.size <= MAX_CONSTANT
        return _held(tensors[value].numpy(), value) if is_known else None

    if _has_rules(graph):
        graph = Facts(graph, read, outer, differentiated, may_redraw).rewritten()
    return with_layers_merged(graph, tensors, differentiated)


def _has_rules(graph: Graph) -> bool:
    return any(node.op.recognition_rule or _has_rules_inside(node) for node in graph.nodes)


def _has_rules_inside(node: Node) -> bool:
    return bool(node.body and not (node.op.builtin or node.pointwise) and _has_rules(node.body))


def _held(array: Array, value: Value) -> Array:
    bits = compressed(array.view(f"u{array.itemsize}"))  # NumPy compares 16-bit floats slowly.
    return np.broadcast_to(
        bits.view(array.dtype).astype(value.dtype.computed_in.numpy), value.shape
    )


class Facts:
    """What a rule can ask about the graph that is being rewritten."""

    def __init__(
        self,
        graph: Graph,
        read: Callable[[Value], Array | None],
        outer: Mapping[Value, Node],
        differentiated: Iterable[Value],
        may_redraw: bool,
    ) -> None:
        self._graph, self._read, self._outer, self.may_redraw = graph, read, outer, may_redraw
        self._active = set(differentiated)
        self._contents: dict[Value, Array | None] = {}
        self._opened: dict[Value, Value] = {}
        self._has_changed = False
        self.memo: dict[Any, Any] = {}  # For the rules, as a model's layers share their mask.

    def rewritten(self) -> Graph:
        def record(*inputs: Value) -> Values:
            return tracing.inline(self._graph, inputs, self._rewrite)

        # A closure of its own, as the caller's may have autocast convert what a rule records.
        result = tracing.trace(record, self._graph.inputs, Closure(), formula=True)
        return result if self._has_changed else self._graph

    def _rewrite(self, node: Node, inputs: Values) -> Values:
        recording = current_trace()
        if _has_rules_inside(node) and not node.origin.backend:
            node = self._with_recognised_body(node, inputs)
        outputs = recording.keep(node, inputs)
        rule = None if node.origin.backend else node.op.recognition_rule
        if rule and (better := rule(recording.producers[outputs[0]], self)) is not None:
            outputs, self._has_changed = (unwrap(better),), True
        return self._track_gradients(inputs, outputs)

    def _with_recognised_body(self, node: Node, inputs: Values) -> Node:
        """For a user's op, or one that a transform made, such as a checkpoint."""
        assert node.body
        recording, given = current_trace(), dict(zip(node.body.inputs, inputs, strict=True))

        def read(value: Value) -> Array | None:
            with recording.resumed():
                return self.contents(given[value]) if value in given else None

        active = [own for own, value in given.items() if value in self._active]
        body = Facts(node.body, read, {}, active, self.may_redraw).rewritten()
        self._has_changed |= body is not node.body
        return node if body is node.body else replace(node, body=body)

    def node_of(self, value: Value) -> Node | None:
        """The node that makes it, as it was recorded."""
        return current_trace().producers.get(value) or self._outer.get(value)

    def producer(self, value: Value) -> Node | None:
        """The primitive that makes it, or else a composite that has to stay whole."""
        while (node := self.node_of(value)) and not node.origin.backend:
            if not (node.body and node.op.builtin) or node.op.gradient_rule:
                return node
            value = self._inside(node, value)
        return None

    def _inside(self, node: Node, value: Value) -> Value:
        """A composite's result, from its formula. Whatever of that stays unused is dropped."""
        assert node.body
        if value not in self._opened:
            results = tracing.inline(node.body, node.inputs, self._repeat)
            self._opened.update(zip(node.outputs, results, strict=True))
        return self._opened[value]

    def _repeat(self, node: Node, inputs: Values) -> Values:
        return self._track_gradients(inputs, tracing.repeat(node, inputs))

    def opened(self, value: Value) -> Value:
        """An equal value, which a composite that `producer` sees through has handed on."""
        self.producer(value)
        while value in self._opened:
            value = self._opened[value]
        return value

    def contents(self, value: Value, depth: int = MAX_DEPTH) -> Array | None:
        """Its elements, if they depend on shapes and constants alone, and are cheap to find."""
        if value not in self._contents:
            self._contents[value] = self._evaluate(value, depth) if depth else None
        return self._contents[value]

    def _evaluate(self, value: Value, depth: int) -> Array | None:
        if isinstance(value, Scalar):
            with np.errstate(all="ignore"):
                return None if value.varies else np.asarray(value.evaluate(()))
        if (node := self.node_of(value)) is None:
            return self._read(value)
        if node.body and node.op.builtin and not node.op.is_matmul:
            return self.contents(self._inside(node, value), depth - 1)
        if not can_evaluate(node):
            return None
        arrays = []
        for each in node.inputs:
            if (array := self.contents(each, depth - 1)) is None:
                return None
            arrays.append(array)
        return evaluated(node, arrays)

    def needs_gradient(self, value: Value) -> bool:
        """Of the graph's values, and those inside its composites."""
        return value in self._active

    def _track_gradients(self, inputs: Values, outputs: Values) -> Values:
        if self._active and not self._active.isdisjoint(inputs):
            self._active.update(value for value in outputs if value.dtype.is_floating)
        return outputs

    @functools.cached_property
    def builtins(self) -> set[str | None]:
        """The names of the graph's ops, by which a rule can tell at once that it will not apply."""
        return {node.builtin for node in self._graph.nodes}

    @functools.cached_property
    def _readers(self) -> dict[Value, list[Value | None]]:
        """The results of the nodes that read each value, and None for the graph's caller."""
        readers: dict[Value, list[Value | None]] = collections.defaultdict(list)
        for node in self._graph.nodes:
            for value in node.arrays:
                readers[value] += node.outputs
        for value in self._graph.outputs:
            readers[value].append(None)
        return readers

    def serve_only(self, values: Collection[Value], result: Value) -> bool:
        """Whether nothing would need these values if `result` came another way."""
        return all(
            reader is not None
            and (reader is result or reader in values or self.contents(reader) is not None)
            for value in values
            for reader in self._readers.get(value, ())
        )

    def lead_to_a_number(self, values: Collection[Value], besides: Value) -> bool:
        """Whether a single number, as a loss is, depends smoothly on them by another way."""
        seen, pending = {*values, besides}, list(values)
        while pending:
            for reader in self._readers.get(pending.pop(), ()):
                if reader is not None and reader.dtype.is_floating and reader not in seen:
                    if reader.size == 1:
                        return True
                    seen.add(reader)
                    pending.append(reader)
        return False
