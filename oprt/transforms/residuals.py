"""A graph's forward and backward passes as two graphs, and what one hands to the other.

The backward pass takes the inputs too. It is handed what is costly to work out again, such as a
matmul's result, and recomputes the rest.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from oprt.graph import tracing
from oprt.graph.ir import Graph, Node, Value
from oprt.graph.primitives import View
from oprt.graph.registry import builtins
from oprt.graph.tracing import Environment, Values, inline, replay
from oprt.transforms.autodiff import (
    Cotangents,
    Pullback,
    backward,
    or_zeros,
    record_with_gradient,
    spread,
)


class Split:
    """For the gradients of the `wanted` inputs. `forward` gives the outputs, then the residuals.

    A composite is decomposed to reach a residual inside it, unless it `stays_whole`.
    """

    def __init__(
        self, graph: Graph, wanted: Sequence[bool], stays_whole: Callable[[Node], bool]
    ) -> None:
        exposing = tracing.decomposing(lambda node: not _hides_residuals(node) or stays_whole(node))
        self._graph = graph = tracing.rewritten(graph, exposing)
        self._wanted = [value for value, flag in zip(graph.inputs, wanted, strict=True) if flag]
        self.residuals: Values = ()
        if any(map(_is_costly, graph.nodes)):
            with contextlib.suppress(Exception):  # A rule that fails is the backward pass's error.
                self.residuals = self._worth_saving()
        self.forward = replace(graph, outputs=graph.outputs + self.residuals)

    def record_backward(self, inputs: Values, residuals: Values, cotangents: Cotangents) -> Values:
        joint, forward = self._joint(cotangents)
        saved = forward.of(self.residuals)
        nodes = tuple(joint.needed_for(joint.outputs, given=saved))
        rest = Graph(joint.inputs + saved, nodes, joint.outputs, joint.checks)
        return inline(rest, (*inputs, *(dy for dy in cotangents if dy is not None), *residuals))

    def _joint(self, cotangents: Cotangents) -> tuple[Graph, Environment]:
        """The graph from inputs and cotangents to gradients, and its forward pass's values."""
        graph, forward = self._graph, Environment()
        own = [None if dy is None else Value(dy.shape, dy.dtype) for dy in cotangents]

        def record(*_: Value) -> Values:
            forward.update(replay(graph, graph.inputs))
            gradients = backward(graph, forward, own, self._wanted)
            return tuple(map(or_zeros, gradients, self._wanted))

        return tracing.trace(
            record, (*graph.inputs, *(dy for dy in own if dy is not None))
        ), forward

    def _worth_saving(self) -> Values:
        graph = self._graph
        joint, forward = self._joint([y if y.dtype.is_floating else None for y in graph.outputs])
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
        candidates = dict.fromkeys(map(with_its_epilogue, costly))
        nodes = joint.needed_for(joint.outputs, given=forward.of(candidates))
        read = {*joint.outputs, *(value for node in nodes for value in node.inputs)}
        return tuple(value for value in candidates if forward[value] in read)


def _is_costly(node: Node) -> bool:
    inside = node.body.nodes if node.body and not node.pointwise else ()
    return node.op.is_worth_saving or any(map(_is_costly, inside))


def _hides_residuals(node: Node) -> bool:
    """Whether its derived gradient may read a costly result inside it. Linear's does not."""
    if node.body is None or node.op.gradient_rule or not _is_costly(node):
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
