"""A graph's forward and backward passes as two graphs, and what one hands to the other."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from oprt.graph import tracing
from oprt.graph.closure import Closure
from oprt.graph.ir import Graph, Node, Scalar, Value
from oprt.graph.primitives import View
from oprt.graph.registry import builtins
from oprt.graph.tracing import Environment, Values, current_trace, inline, replay
from oprt.transforms.autodiff import (
    Cotangents,
    Pullback,
    backward,
    record_with_gradient,
    spread,
)
from oprt.transforms.recognition import recognised
from oprt.transforms.recomputation import is_costly, read_from_memory, worth_saving

Flags = tuple[bool, ...]


class Split:
    """For the gradients of the `wanted` inputs.

    `forward` gives the outputs, then any further residuals. `saved` says which arrays the backward
    pass reads, by their positions in (*graph.inputs, *forward.outputs). It reads no input or output
    that is `volatile`, as that may be overwritten in between.

    A composite is decomposed to reach a residual inside it, unless it `stays_whole`. `constants`
    are the tensors in the graph's first inputs.
    """

    def __init__(
        self,
        graph: Graph,
        wanted: Sequence[bool],
        stays_whole: Callable[[Node], bool],
        volatile: Iterable[Value] = (),
        constants: Sequence[Any] = (),
    ) -> None:
        changing, self._closure = set(volatile), Closure()
        is_stable = [value not in changing for value in (*graph.inputs, *graph.outputs)]
        graph = recognised(graph, constants, itertools.compress(graph.inputs, wanted))
        exposing = tracing.decomposing(lambda node: not _hides_residuals(node) or stays_whole(node))
        self._graph = tracing.rewritten(graph, exposing)
        # Once it is differentiated, so that a rule can share the forward pass's statistics.
        self._lowering = tracing.decomposing(lambda node: _is_atomic(node) or stays_whole(node))
        self._lowered = graph = tracing.rewritten(self._graph, self._lowering)
        self._wanted = list(itertools.compress(graph.inputs, wanted))
        self._joints: dict[Flags, _Joint] = {}
        ends = list(enumerate((*graph.inputs, *graph.outputs)))
        places = {value: at for at, value in reversed(ends) if is_stable[at]}
        try:
            joint = self._joint(tuple(y.dtype.is_floating for y in graph.outputs))
        except Exception:  # A rule that fails is the backward pass's error.
            read = graph.inputs
        else:
            read = worth_saving(graph, *joint.reads(), at_hand=places)
        further = tuple(value for value in read if value not in places)
        places.update({value: at for at, value in enumerate(further, len(ends))})
        self._read = tuple(sorted(read, key=places.__getitem__))
        self.forward = replace(graph, outputs=graph.outputs + further)
        self.saved = tuple(map(places.__getitem__, self._read))

    def backward(self, has_cotangent: Sequence[bool]) -> tuple[Graph, Flags]:
        """From the saved arrays and then the cotangents, to the gradients of the marked inputs.

        An array that a gradient rule closes over is a free value. `record_backward` supplies those.
        """
        joint = self._joint(tuple(has_cotangent))
        return joint.backward_from(self._read), joint.gives

    def record_backward(self, arrays: Sequence[Value | None], cotangents: Cotangents) -> Cotangents:
        """Each input's gradient. `arrays` are those that `saved` counts, and may lack the rest."""
        graph, gives = self.backward([dy is not None for dy in cotangents])
        closure, captured = current_trace().closure, self._closure.arrays
        own = [closure.value_for(x.array, key if x.fixed else None) for key, x in captured.items()]
        closed = replace(graph, inputs=(*(x.value for x in captured.values()), *graph.inputs))
        given = (*own, *(arrays[at] for at in self.saved), *cotangents)
        return spread(inline(closed, [x for x in given if x is not None]), gives)

    def _joint(self, has_cotangent: Flags) -> _Joint:
        if has_cotangent in self._joints:
            return self._joints[has_cotangent]
        graph, forward, found = self._graph, Environment(), {}
        own = [Value(y.shape, y.dtype) for y in itertools.compress(graph.outputs, has_cotangent)]

        def differentiate(*_: Value) -> Values:
            seeds = spread(own, has_cotangent)
            gradients = backward(graph, replay(graph, graph.inputs), seeds, self._wanted)
            pairs = zip(self._wanted, gradients, strict=True)
            found.update({x: dx for x, dx in pairs if dx is not None})
            return tuple(found.values())

        def lower(*inputs: Value) -> Values:
            forward.update(replay(self._lowered, graph.inputs))  # Equal work is recorded once.
            return inline(whole, inputs, self._lowering)

        whole = tracing.trace(differentiate, (*graph.inputs, *own), self._closure)
        gives = tuple(value in found for value in graph.inputs)
        joint = _Joint(tracing.trace(lower, whole.inputs, self._closure), forward, gives)
        return self._joints.setdefault(has_cotangent, joint)


class _Joint:
    """A graph from inputs and cotangents to gradients, and what `forward`'s values are in it."""

    def __init__(self, graph: Graph, forward: Environment, gives: Flags) -> None:
        self._graph, self._forward, self.gives = graph, forward, gives
        self._originals = {new: old for old, new in forward.items()}

    def reads(self) -> tuple[set[Value], set[Value]]:
        """The forward values that the backward nodes read, and those that must be in memory."""
        nodes, originals = [*filter(self._is_backward, self._graph.nodes)], self._originals
        read = {*self._graph.outputs, *(value for node in nodes for value in node.arrays)}
        return (
            {originals[x] for x in read if x in originals},
            {originals[x] for x in read_from_memory(nodes) if x in originals},
        )

    def backward_from(self, residuals: Values) -> Graph:
        """With each value recomputed just before its first use, so that few are held at once."""
        graph, saved = self._graph, self._forward.of(residuals)
        nodes = graph.needed_for(graph.outputs, given=saved)
        first_use: dict[Value, int] = {}
        due: dict[Node, int] = {}
        for at, node in reversed(list(enumerate(nodes))):
            uses = (first_use.get(y, len(nodes)) for y in node.outputs)
            due[node] = at if self._is_backward(node) else min(uses)
            first_use.update({x: min(due[node], first_use.get(x, len(nodes))) for x in node.arrays})
        inputs = saved + graph.inputs[len(self.gives) :]
        return Graph(inputs, tuple(sorted(nodes, key=due.__getitem__)), graph.outputs, graph.checks)

    def _is_backward(self, node: Node) -> bool:
        return node.outputs[0] not in self._originals


def _is_atomic(node: Node) -> bool:
    """Whether nothing inside the composite may be saved, and it needs all its operands."""
    assert node.body
    if not node.pointwise:
        return is_costly(node) or isinstance(node.op.gradient_rule, Pullback)
    used = set(node.body.outputs).union(*(each.inputs for each in node.body.nodes))
    return all(value in used or isinstance(value, Scalar) for value in node.body.inputs)


def _hides_residuals(node: Node) -> bool:
    """Whether its derived gradient may read a costly result inside it. Linear's does not."""
    if node.body is None or node.op.gradient_rule or not is_costly(node):
        return False
    first, *rest = node.body.nodes[list(map(is_costly, node.body.nodes)).index(True) :]
    is_affine = all(isinstance(each.op, View) or each.builtin in ("Add", "Cast") for each in rest)
    return not is_affine or len(first.outputs) > 1 or _hides_residuals(first)


def record_checkpointed(graph: Graph, inputs: Values) -> Values:
    """As one op with no residuals: its gradient rule starts again from its inputs."""
    free = tuple(graph.free_values())  # They may need gradients too.
    whole = replace(graph, inputs=graph.inputs + free)

    return record_with_gradient(
        "Checkpoint", lambda *own: inline(whole, own), Pullback(_start_again), inputs + free
    )


def _start_again(
    node: Node, inputs: Values, cotangents: Cotangents, needed: list[bool]
) -> Cotangents:
    assert node.body
    # Equal work is otherwise done once, and its results kept.
    forward = replay(node.body, [builtins["Afresh"].emit(value) for value in inputs])
    wanted = list(itertools.compress(node.body.inputs, needed))
    return spread(backward(node.body, forward, cotangents, wanted), needed)
