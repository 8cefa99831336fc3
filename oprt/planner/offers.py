"""Offers regions to backends, and keeps the reason for each refusal."""

from __future__ import annotations

import itertools
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

from oprt.backends.contract import Backend, Region
from oprt.backends.registry import get_backend, preferred, ranked
from oprt.errors import Unsupported
from oprt.graph.ir import Graph, Node, Origin, Value
from oprt.graph.primitives import copy_node
from oprt.layout import dense_strides
from oprt.planner import tuning
from oprt.planner.assembly import copies_for
from oprt.planner.dataflow import Dataflow
from oprt.planner.placement import Place
from oprt.planner.steps import Offer, Step, Target


class MustOpenError(Exception):
    """A composite was kept whole for a backend that then declined it."""

    def __init__(self, node: Node, declined: dict[str, str]) -> None:
        self.node, self.declined = node, declined


def named_backend(nodes: Sequence[Node]) -> str | None:
    """The backend that was asked for. Copies and casts on its behalf may go to any."""
    converts = all(node.builtin in ("Identity", "Cast", "MaskToBias") for node in nodes)
    return None if converts else nodes[0].origin.backend


class Offers:
    def __init__(self, flow: Dataflow, target: Target, exact: Container[Value]) -> None:
        self._flow, self._target, self._exact = flow, target, exact
        self.recomputed: Container[Value] = ()  # Known once the matmuls are settled.
        self._backends = ranked(target.info.type, target.prefer)
        self._device = target.device or ""
        self.is_tuning = target.tune and self._device.startswith("cuda")
        self._turns = itertools.count()
        self.left_out: dict[Node, dict[str, str]] = {}  # Why a product's tail ended before a node.

    def timings(self, candidates: Mapping[str, Sequence[Step]]) -> dict[str, float]:
        return tuning.timings(candidates, self._device)

    def up_to_first_for(self, node: Node) -> list[Backend]:
        """The backends in their order, as far as the first that takes `node` alone."""
        able = (at for at, backend in enumerate(self._backends) if self._accepts(backend, node))
        return self._backends[: next(able, len(self._backends)) + 1]

    def whole_or_singly(self, nodes: list[Node], stored: set[Value]) -> list[Step]:
        if nodes[0].builtin == "ConcatPad":
            copies = copies_for(nodes[0], self._flow.placement.places)
            return [step for graph, places in copies for step in self._copies(graph, places)]
        outputs = tuple(value for node in nodes for value in node.outputs if value in stored)
        graph = Graph(self._flow.inputs(nodes), tuple(nodes), outputs)
        if len(nodes) > 1 and (steps := self._offer_graph(graph, self._places(graph), {})):
            return steps
        return [step for node in nodes for step in self.alone(node)]

    def alone(self, node: Node) -> list[Step]:
        declined: dict[str, str] = {}
        if steps := self.offer([node], declined):
            return steps
        name, named = node.origin.name, named_backend([node])
        if named is None and node.body and not node.pointwise:
            claimants = [each.name for each in self._backends if each.claims(node)]
            raise MustOpenError(node, {name: declined[name] for name in claimants})
        if named is None:
            reasons = "; ".join(f"{backend}: {reason}" for backend, reason in declined.items())
            raise Unsupported(f"No backend can run {name} on {self._target.info.type}. {reasons}.")
        raise self._refusal(node, named, declined[named])

    def _refusal(self, node: Node, named: str, reason: str) -> Unsupported:
        able = [b.name for b in self._backends if b.name != named and self._accepts(b, node)]
        part = "" if node.origin.name == node.op.name else f" run its {node.op.name}"
        way_out = f"Backends that can{part}: {', '.join(able) or 'none'}."
        return Unsupported(f"{node.origin.name} cannot run on {named!r}: {reason}. {way_out}")

    def _accepts(self, backend: Backend, node: Node) -> bool:
        graph, places = self._graph([node], [node])
        try:
            backend.prepare(self._region(graph, places), self._target.info)
        except Unsupported as refusal:
            return bool(refusal.unless_dense)
        return True

    def _graph(
        self, nodes: Sequence[Node], shown: Sequence[Node]
    ) -> tuple[Graph, dict[Value, Place]]:
        graph = Graph(
            self._flow.inputs(shown), tuple(shown), self._flow.outputs(nodes, inside=nodes)
        )
        return graph, self._places(graph)

    def _places(self, graph: Graph) -> dict[Value, Place]:
        return {v: self._flow.placement.places[v] for v in graph.inputs + graph.outputs}

    def _region(self, graph: Graph, places: Mapping[Value, Place]) -> Region:
        layouts = {value: self._flow.placement.layout(place) for value, place in places.items()}
        allow_tf32, deterministic = self._target.allow_tf32, self._target.deterministic
        return Region(graph, layouts, allow_tf32, deterministic, self.recomputed, self._exact)

    def offer(
        self,
        nodes: Sequence[Node],
        declined: dict[str, str],
        shown: Sequence[Node] | None = None,
        among: Sequence[Backend] = (),
    ) -> list[Step] | None:
        graph, places = self._graph(nodes, shown or nodes)
        return self._offer_graph(graph, places, declined, among)

    def _offer_graph(
        self,
        graph: Graph,
        places: dict[Value, Place],
        declined: dict[str, str],
        among: Sequence[Backend] = (),
    ) -> list[Step] | None:
        """The steps of the first backend that takes the region. `declined` gains the refusals."""
        turn, named = next(self._turns), named_backend(graph.nodes)
        backends = [get_backend(named)] if named else among or self._backends
        if wish := graph.nodes[0].origin.backend:
            backends = sorted(backends, key=lambda backend: backend.name != wish)
        accepted: dict[str, list[Step]] = {}
        for backend in backends:
            try:
                accepted[backend.name] = self._with_copies(
                    backend, (turn, backend.name), graph, places
                )
            except Unsupported as refusal:
                declined[backend.name] = str(refusal)
            if accepted and not self.is_tuning:
                break
        if not accepted:
            return None
        steps = self._quickest(accepted, turn)
        for node in graph.nodes:
            declined |= self.left_out.get(node, {})
        for step in steps:
            if step.offer[0] == turn:
                step.declined = {
                    name: why for name, why in declined.items() if name not in accepted
                }
        return steps

    def _quickest(self, accepted: dict[str, list[Step]], turn: int) -> list[Step]:
        """The first choice or, when tuning, the winner among every backend's kernels."""
        candidates = dict(accepted)
        for name, steps in accepted.items() if self.is_tuning else ():
            (own,) = (step for step in steps if step.offer[0] == turn)
            for number, kernel in enumerate(own.kernel.alternatives(), 2):
                other = replace(own, kernel=kernel, timings={})
                candidates[f"{name} {number}"] = [other if step is own else step for step in steps]
        if len(candidates) == 1:
            return next(iter(candidates.values()))
        seconds = self.timings(candidates)
        winner = candidates[min(seconds, key=seconds.__getitem__)]
        next(step for step in winner if step.offer[0] == turn).timings = seconds
        return winner

    def _with_copies(
        self, backend: Backend, offer: Offer, graph: Graph, places: dict[Value, Place]
    ) -> list[Step]:
        try:
            return [self._step(backend, offer, graph, places)]
        except Unsupported as refusal:
            if not refusal.unless_dense:
                raise
            awkward = [value for value in places if value in set(refusal.unless_dense)]
        dense = {v: Place(Value(v.shape, v.dtype), dense_strides(v.shape)) for v in awkward}
        steps = [self._step(backend, offer, graph, places | dense)]
        origin = graph.nodes[0].origin
        for value, stand_in in dense.items():
            if value in set(graph.inputs):
                steps = self._copy(value, places[value], stand_in, origin) + steps
            else:
                steps += self._copy(value, stand_in, places[value], origin)
        return steps

    def _copy(self, value: Value, source: Place, target: Place, origin: Origin) -> list[Step]:
        copy = Value(value.shape, value.dtype)
        graph = Graph((value,), (copy_node(value, copy, origin),), (copy,))
        return self._copies(graph, {value: source, copy: target})

    def _copies(self, graph: Graph, places: dict[Value, Place]) -> list[Step]:
        declined: dict[str, str] = {}
        if steps := self._offer_graph(graph, places, declined):
            return steps
        raise Unsupported(f"it needs a copy, which no backend makes: {declined}")

    def _step(
        self, backend: Backend, offer: Offer, graph: Graph, places: dict[Value, Place]
    ) -> Step:
        target = self._target
        if backend.device_type != target.info.type:
            raise Unsupported(
                f"it runs on {backend.device_type}, and the arrays are on {target.info.type}"
            )
        if offer in target.vetoes:
            raise Unsupported(target.vetoes[offer])
        region = self._region(graph, places)
        kernel = backend.prepare(region, target.info)
        is_wanted = backend.name in (graph.nodes[0].origin.backend, *preferred(target.prefer))
        if kernel.drawback and not (is_wanted or self.is_tuning):
            raise Unsupported(kernel.drawback)
        if target.device:
            kernel.load(target.device)
        inputs, outputs = ([places[v] for v in values] for values in (graph.inputs, graph.outputs))
        shapes = [value.shape for value in graph.inputs + graph.outputs]
        return Step(offer, graph.nodes, kernel, inputs, outputs, {}, shapes, region)
