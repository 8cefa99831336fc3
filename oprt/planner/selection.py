"""Offers regions to backends, and keeps the reason for each refusal."""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from oprt.backends.contract import Backend, Region
from oprt.backends.registry import BUILT_IN, get_backend
from oprt.errors import Unsupported
from oprt.graph.ir import Graph, Node, Origin, Value
from oprt.graph.primitives import Concatenation, copy_node, wants_aligned_rows
from oprt.layout import dense_strides
from oprt.planner import tuning
from oprt.planner.claims import DeclinedError
from oprt.planner.concatenation import copies_for, writing_windows
from oprt.planner.dataflow import Dataflow
from oprt.planner.groups import Group
from oprt.planner.kernels import Kernels
from oprt.planner.places import Place
from oprt.planner.steps import Offer, Step

Places = Mapping[Value, Place]


class Route(NamedTuple):
    """One way to run a region: its own step, among any copies that its backend needs."""

    own: Step
    steps: list[Step]


class _Work(NamedTuple):
    """A region, with the places of its operands and the key of its kernels."""

    region: Region
    places: Places
    structure: Hashable


def named_backend(nodes: Sequence[Node]) -> str | None:
    """The backend that was asked for. Copies and casts on its behalf may go to any."""
    named = nodes[0].origin.backend
    return None if named and all(node.op.only_converts for node in nodes) else named


class Selector:
    def __init__(
        self, flow: Dataflow, kernels: Kernels, exact: Container[Value], repeated: Iterable[Value]
    ) -> None:
        self._flow, self.target, self._exact = flow, kernels.target, exact
        self._kernels = kernels
        # Fusion adds more, once the epilogues are settled.
        self._recomputed = {
            *repeated,
            *(v for v in flow.from_positions if len(flow.readers[v]) > 1),
        }
        self.left_out: dict[Node, dict[str, str]] = {}  # Why an epilogue ended before a node.

    def steps_for(
        self, groups: list[Group], settled: Mapping[Group, list[Step]], recomputed: Iterable[Value]
    ) -> list[Step]:
        flow, steps = self._flow, list[Step]()
        self._recomputed = self._recomputed.union(recomputed)
        # A result that each of its readers works out for itself never reaches memory.
        stored = flow.delivered | {flow.root(value) for group in groups for value in group.inputs}
        for group in groups:
            if (own := settled.get(group)) is None:
                own = self.whole_or_singly(flow.in_order(group.nodes), stored)
            steps += own
        _require_named_backends_ran(steps)
        return steps

    def whole_or_singly(self, nodes: list[Node], stored: set[Value]) -> list[Step]:
        outputs = tuple(value for node in nodes for value in node.outputs if value in stored)
        graph = Graph(self._flow.inputs(nodes), tuple(nodes), outputs)
        places = self._places(graph)
        if isinstance(nodes[-1].op, Concatenation):
            graph, places = writing_windows(graph, places)
        # A named plugin that takes copies only one at a time must not lose them to another.
        named = nodes[0].origin.backend
        among = [get_backend(named)] if named and named not in BUILT_IN else []
        if len(nodes) > 1 and (route := self._offer_graph(graph, places, {}, among)):
            return route.steps
        return [step for node in nodes for step in self._singly(node)]

    def _singly(self, node: Node) -> list[Step]:
        if not isinstance(node.op, Concatenation):
            return self.alone(node).steps
        if route := self.offer([node], {}):
            return route.steps
        copies = copies_for(node, self._flow.placement.places)
        return [step for graph, places in copies for step in self._copies(graph, places)]

    def alone(self, node: Node) -> Route:
        declined: dict[str, str] = {}
        if route := self.offer([node], declined):
            return route
        name, named, backends = node.origin.name, named_backend([node]), self.target.backends
        is_claimed = node.body and not node.pointwise
        if named:
            work = self._bare(node)
            able = [b.name for b in backends if b.name != named and self._answer(b, work)[0]]
            part = "" if name == node.op.name else f" run its {node.op.name}"
            way_out = f"Backends that can{part}: {', '.join(able) or 'none'}."
            if is_claimed and not able:
                way_out = "Without backend=, the other backends run its formula."
            raise Unsupported(f"{name} cannot run on {named!r}: {declined[named]}. {way_out}")
        if is_claimed:
            raise DeclinedError(
                node, {b.name: declined[b.name] for b in backends if b.claims(node)}
            )
        reasons = "; ".join(f"{backend}: {reason}" for backend, reason in declined.items())
        raise Unsupported(f"No backend can run {name} on {self.target.info.type}. {reasons}.")

    def up_to_first_for(self, node: Node) -> list[Backend]:
        """The backends as far as the first that would run `node` alone, but any that stand back."""
        found, work = [], self._bare(node)
        for backend in self.target.backends:
            is_able, stands_back = self._answer(backend, work)
            if not stands_back:
                found.append(backend)
                if is_able:
                    break
        return found

    def _answer(self, backend: Backend, work: _Work) -> tuple[bool, bool]:
        """Whether it can do the work, and whether it would then leave that to another."""
        try:
            kernel = self._kernels.get(backend, work.region, Offer(backend.name, work.structure))
        except Unsupported as refusal:
            return bool(refusal.unless_dense), False
        return True, bool(kernel.drawback) and backend.name not in self.target.preferred

    def _bare(self, node: Node) -> _Work:
        graph = self._graph([node], [node])
        return self._work(graph, self._places(graph))

    def _graph(self, nodes: Sequence[Node], shown: Sequence[Node]) -> Graph:
        return Graph(self._flow.inputs(shown), tuple(shown), self._flow.outputs(nodes, nodes))

    def _places(self, graph: Graph) -> dict[Value, Place]:
        return {v: self._flow.placement.places[v] for v in graph.inputs + graph.outputs}

    def _work(self, graph: Graph, places: Places) -> _Work:
        layout, leeway = self._flow.placement.layout, self.target.leeway_of(graph.nodes[0])
        layouts = {value: layout(places[value]) for value in graph.inputs + graph.outputs}
        region = Region(graph, layouts, *leeway, self._recomputed, self._exact)
        return _Work(region, places, self._kernels.structure_of(region))

    def offer(
        self,
        nodes: Sequence[Node],
        declined: dict[str, str],
        shown: Sequence[Node] | None = None,
        among: Sequence[Backend] = (),
    ) -> Route | None:
        """That of the first backend that takes the nodes. `declined` gains the refusals."""
        graph = self._graph(nodes, shown or nodes)
        return self._offer_graph(graph, self._places(graph), declined, among)

    def _offer_graph(
        self, graph: Graph, places: Places, declined: dict[str, str], among: Sequence[Backend] = ()
    ) -> Route | None:
        named, work = named_backend(graph.nodes), self._work(graph, places)
        backends = [get_backend(named)] if named else among or self.target.backends
        if wish := graph.nodes[0].origin.backend:
            backends = sorted(backends, key=lambda backend: backend.name != wish)
        accepted: dict[str, Route] = {}
        for backend in backends:
            try:
                accepted[backend.name] = self._with_copies(backend, work)
            except Unsupported as refusal:
                declined[backend.name] = str(refusal)
            if accepted and not self.target.is_tuning:
                break
        if not accepted:
            return None
        route = self._quickest(accepted)
        for node in graph.nodes:
            declined |= self.left_out.get(node, {})
        route.own.declined = {name: why for name, why in declined.items() if name not in accepted}
        return route

    def _quickest(self, accepted: dict[str, Route]) -> Route:
        """The first choice or, when tuning, the winner among every backend's kernels."""
        routes = dict(accepted)
        for name, (own, steps) in accepted.items() if self.target.is_tuning else ():
            for number, kernel in enumerate(own.kernel.alternatives(), 2):
                other = replace(own, kernel=kernel, timings={})
                routes[f"{name} {number}"] = Route(other, [other if s is own else s for s in steps])
        if len(routes) == 1:
            return next(iter(routes.values()))
        seconds = tuning.timings({name: each.steps for name, each in routes.items()}, self.target)
        winner = routes[min(seconds, key=seconds.__getitem__)]
        winner.own.timings = seconds
        return winner

    def _with_copies(self, backend: Backend, work: _Work) -> Route:
        """Of the operands that it refuses: dense, or failing that with rows that start aligned."""
        graph, places, stand_ins = work.region.graph, work.places, dict[Value, Place]()
        retries = [_dense, *[_with_aligned_rows] * wants_aligned_rows(graph.nodes[0])]
        while True:
            try:
                own = self._step(backend, work)
                break
            except Unsupported as refusal:
                awkward = [value for value in places if value in refusal.unless_dense]
                if not (awkward and retries):
                    raise
            stand_ins.update(zip(awkward, map(retries.pop(0), awkward), strict=True))
            work = self._work(graph, {**places, **stand_ins})
        steps, origin = [own], graph.nodes[0].origin
        for value, stand_in in stand_ins.items():
            if value in graph.inputs:
                steps = self.copy(value, places[value], stand_in, origin) + steps
            else:
                steps += self.copy(value, stand_in, places[value], origin)
        return Route(own, steps)

    def copy(self, value: Value, source: Place, target: Place, origin: Origin) -> list[Step]:
        copy = Value(value.shape, value.dtype)
        graph = Graph((value,), (copy_node(value, copy, origin),), (copy,))
        return self._copies(graph, {value: source, copy: target})

    def _copies(self, graph: Graph, places: Places) -> list[Step]:
        declined: dict[str, str] = {}
        if route := self._offer_graph(graph, places, declined):
            return route.steps
        raise Unsupported(f"it needs a copy, which no backend makes: {declined}")

    def _step(self, backend: Backend, work: _Work) -> Step:
        region, places, structure = work
        target, graph = self.target, region.graph
        if backend.device_type != target.info.type:
            raise Unsupported(
                f"it runs on {backend.device_type}, and the arrays are on {target.info.type}"
            )
        offer = Offer(backend.name, structure)
        drawback = self._kernels.get(backend, region, offer).drawback
        is_wanted = backend.name in (graph.nodes[0].origin.backend, *target.preferred)
        if drawback and not (is_wanted or target.is_tuning):
            raise Unsupported(drawback)
        kernel = self._kernels.get(backend, region, offer, load=True)
        inputs, outputs = ([places[v] for v in values] for values in (graph.inputs, graph.outputs))
        return Step(offer, region, kernel, inputs, outputs)


def _dense(value: Value) -> Place:
    return Place(Value(value.shape, value.dtype), dense_strides(value.shape))


def _with_aligned_rows(value: Value) -> Place:
    return Place.with_aligned_rows(value, range(value.ndim))


def _require_named_backends_ran(steps: list[Step]) -> None:
    ran = [(node.origin, s.backend) for s in steps for node in s.nodes if node.origin.backend]
    satisfied = {origin for origin, backend in ran if backend == origin.backend}
    for origin, backend in ran:
        if origin not in satisfied:
            raise Unsupported(
                f"{origin.name} cannot run on {origin.backend!r}: it has no kernel that "
                f"only copies or casts. Backends that can: {backend}."
            )
