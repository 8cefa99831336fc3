"""A graph's forward and backward passes as two graphs, and what one hands to the other.

The backward pass is handed what is costly to work out again, such as a matmul's result, and
recomputes the rest.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from oprt.graph import tracing
from oprt.graph.closure import Closure
from oprt.graph.ir import Graph, Node, Value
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
        self._graph = graph = tracing.rewritten(graph, exposing)
        self._wanted = list(itertools.compress(graph.inputs, wanted))
        self._backward: dict[Flags, tuple[Graph, Flags]] = {}
        read = graph.inputs
        with contextlib.suppress(Exception):  # A rule that fails is the backward pass's error.
            read = self._worth_saving()
        ends = list(enumerate((*graph.inputs, *graph.outputs)))
        places = {value: at for at, value in reversed(ends) if is_stable[at]}
        further = tuple(value for value in read if value not in places)
        places.update({value: at for at, value in enumerate(further, len(ends))})
        self._read = tuple(sorted(read, key=places.__getitem__))
        self.forward = replace(graph, outputs=graph.outputs + further)
        self.saved = tuple(map(places.__getitem__, self._read))

    def backward(self, has_cotangent: Sequence[bool]) -> tuple[Graph, Flags]:
        """From the saved arrays and then the cotangents, to the gradients of the marked inputs.

        An array that a gradient rule closes over is a free value. `record_backward` supplies those.
        """
        if (key := tuple(has_cotangent)) not in self._backward:
            joint, forward, gives = self._joint(key)
            saved, cotangents = forward.of(self._read), joint.inputs[len(gives) :]
            nodes = tuple(joint.needed_for(joint.outputs, given=saved))
            rest = Graph(saved + cotangents, nodes, joint.outputs, joint.checks)
            self._backward[key] = rest, gives
        return self._backward[key]

    def record_backward(self, arrays: Sequence[Value | None], cotangents: Cotangents) -> Cotangents:
        """Each input's gradient. `arrays` are those that `saved` counts, and may lack the rest."""
        graph, gives = self.backward([dy is not None for dy in cotangents])
        closure, captured = current_trace().closure, self._closure.arrays
        own = [closure.value_for(x.array, key if x.fixed else None) for key, x in captured.items()]
        closed = replace(graph, inputs=(*(x.value for x in captured.values()), *graph.inputs))
        given = (*own, *(arrays[at] for at in self.saved), *cotangents)
        return spread(inline(closed, [x for x in given if x is not None]), gives)

    def _joint(self, has_cotangent: Flags) -> tuple[Graph, Environment, Flags]:
        """The graph from inputs and cotangents to gradients, and its forward pass's values."""
        graph, forward, found = self._graph, Environment(), {}
        own = [Value(y.shape, y.dtype) for y in itertools.compress(graph.outputs, has_cotangent)]

        def record(*_: Value) -> Values:
            forward.update(replay(graph, graph.inputs))
            gradients = backward(graph, forward, spread(own, has_cotangent), self._wanted)
            found.update(
                {x: dx for x, dx in zip(self._wanted, gradients, strict=True) if dx is not None}
            )
            return tuple(found.values())

        joint = tracing.trace(record, (*graph.inputs, *own), self._closure)
        return joint, forward, tuple(value in found for value in graph.inputs)

    def _worth_saving(self) -> Values:
        graph = self._graph
        joint, forward, _ = self._joint(tuple(y.dtype.is_floating for y in graph.outputs))
        replayed = set(forward.values())
        of_backward = [node for node in joint.nodes if node.outputs[0] not in replayed]
        read_back = {*joint.outputs, *(value for node in of_backward for value in node.inputs)}
        readers = collections.defaultdict(list)
        for node in graph.nodes:
            for value in set(node.inputs):
                readers[value].append(node)

        def with_its_epilogue(value: Value) -> Value:
            """After a bias, say, which the matmul's kernel adds before it stores anything."""
            while forward[value] not in read_back and len(readers[value]) == 1:
                (result, *others), reader = readers[value][0].outputs, readers[value][0]
                is_cheap = reader.pointwise or isinstance(reader.op, View)
                is_alike = (result.size, result.dtype) == (value.size, value.dtype)
                if others or result in graph.outputs or not (is_cheap and is_alike):
                    break
                value = result
            return value

        costly = (value for node in graph.nodes if _is_costly(node) for value in node.outputs)
        candidates = dict.fromkeys((*graph.inputs, *map(with_its_epilogue, costly)))
        nodes = joint.needed_for(joint.outputs, given=forward.of(candidates))
        read = {*joint.outputs, *(value for node in nodes for value in node.inputs)}
        return tuple(value for value in candidates if forward[value] in read)


def _is_costly(node: Node) -> bool:
    inside = node.body.nodes if node.body and not node.pointwise else ()
    return node.op.is_worth_saving or any(map(_is_costly, inside))


def _hides_residuals(node: Node) -> bool:
    """Whether its derived gradient may read a costly result inside it. Linear's does not."""
    if (
        node.body is None
        or node.op.gradient_rule
        or node.op.is_worth_saving
        or not _is_costly(node)
    ):
        return False
    first, *rest = node.body.nodes[list(map(_is_costly, node.body.nodes)).index(True) :]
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
