"""Offers regions to backends, and keeps the reason for each refusal."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from oprt.backends.contract import Backend, Region
from oprt.backends.registry import get_backend, ranked
from oprt.errors import Unsupported
from oprt.graph.ir import Graph, Node, Origin, Value
from oprt.graph.op import Op
from oprt.layout import dense_strides
from oprt.planner import tuning
from oprt.planner.assembly import copies_for
from oprt.planner.dataflow import Dataflow
from oprt.planner.fusion import Fuser, Group
from oprt.planner.placement import Place, copy_node
from oprt.planner.steps import Offer, Step, Target
from oprt.planner.tails import sums_beside, tail_of


class MustOpenError(Exception):
    """A composite was kept whole for a backend that then declined it."""

    def __init__(self, op: Op) -> None:
        self.op = op


class Chooser:
    def __init__(self, flow: Dataflow, target: Target) -> None:
        self._flow, self._target = flow, target
        self._backends = ranked(target.info.type, target.prefer)
        self._device = target.device or ""
        self._is_tuning = target.tune and self._device.startswith("cuda")
        self._turns = itertools.count()
        self._left_out: dict[Node, dict[str, str]] = {}  # Why a product's tail ended before a node.

    def steps(self) -> list[Step]:
        settled: dict[Group, list[Step]] = {}
        taken: set[Node] = set()
        for node in self._flow.placement.nodes:
            if node.builtin == "MatMul":
                group, settled_steps = self._product(node, taken)
                settled[group] = settled_steps
                taken.update(group.nodes)
        flow = self._flow
        groups = Fuser(flow, settled).groups()
        # A result that each of its readers works out for itself never reaches memory.
        stored = flow.delivered | {flow.root(value) for group in groups for value in group.inputs}
        steps = []
        for group in groups:
            steps += settled.get(group) or self._whole_or_singly(flow.in_order(group.nodes), stored)
        self._require_named_backends_ran(steps)
        return steps

    def _product(self, product: Node, taken: set[Node]) -> tuple[Group, list[Step]]:
        """The product with as much of its surroundings as some backend takes."""
        flow = self._flow
        tail = tail_of(product, flow, taken)
        for length in range(len(tail), 0, -1):
            nodes, declined = [product, *tail[:length]], dict[str, str]()
            steps = self._offer(nodes, declined)
            if steps and not self._loses_to_two_kernels(steps, nodes, declined):
                return Group(nodes, flow.position[nodes[-1]]), steps
            self._left_out[nodes[-1]] = declined
        for total, restated in sums_beside(product, flow, taken):
            nodes, declined = [product, total], {}
            steps = self._offer(nodes, declined, shown=[product, restated])
            if steps and not self._loses_to_two_kernels(steps, nodes, declined):
                return Group(nodes, flow.position[product]), steps
            self._left_out[total] = declined
        return Group([product], flow.position[product]), self._alone(product)

    def _loses_to_two_kernels(
        self, steps: list[Step], nodes: list[Node], declined: dict[str, str]
    ) -> bool:
        """The backward epilogues sometimes do, which only tuning can tell."""
        is_backward = nodes[-1].builtin in ("GeluGradient", "GeluBackward", "ReduceSum")
        if not (self._is_tuning and is_backward) or self._named_backend(nodes):
            return False
        apart = [step for node in nodes for step in self._alone(node)]
        seconds = tuning.timings({"epilogue": steps, "two kernels": apart}, self._device)
        steps[-1].timings |= seconds
        if seconds["epilogue"] <= seconds["two kernels"]:
            return False
        figures = " against ".join(f"{each * 1e6:.1f}" for each in seconds.values())
        declined[steps[-1].offer[1]] = f"its epilogue is slower than two kernels: {figures} µs"
        return True

    def _whole_or_singly(self, nodes: list[Node], stored: set[Value]) -> list[Step]:
        if nodes[0].builtin == "Assemble":
            copies = copies_for(nodes[0], self._flow.placement.places)
            return [step for graph, places in copies for step in self._copies(graph, places)]
        outputs = tuple(value for node in nodes for value in node.outputs if value in stored)
        graph = Graph(self._flow.inputs(nodes), tuple(nodes), outputs)
        if len(nodes) > 1 and (steps := self._offer_graph(graph, self._places(graph), {})):
            return steps
        return [step for node in nodes for step in self._alone(node)]

    def _alone(self, node: Node) -> list[Step]:
        declined: dict[str, str] = {}
        if steps := self._offer([node], declined):
            return steps
        name, named = node.origin.name, self._named_backend([node])
        if named is None and node.body and not node.pointwise:
            raise MustOpenError(node.op)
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

    @staticmethod
    def _named_backend(nodes: Sequence[Node]) -> str | None:
        """The backend that was asked for. Copies and casts on its behalf may go to any."""
        converts = all(node.builtin in ("Identity", "Cast") for node in nodes)
        return None if converts else nodes[0].origin.backend

    def _require_named_backends_ran(self, steps: list[Step]) -> None:
        ran = {(node.origin, step.offer[1]) for step in steps for node in step.nodes}
        for step in steps:
            for origin in (node.origin for node in step.nodes):
                if origin.backend and (origin, origin.backend) not in ran:
                    raise Unsupported(
                        f"{origin.name} cannot run on {origin.backend!r}: it has no kernel that "
                        f"only copies or casts. Backends that can: {step.offer[1]}."
                    )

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
        return Region(graph, layouts, self._target.allow_tf32)

    def _offer(
        self, nodes: Sequence[Node], declined: dict[str, str], shown: Sequence[Node] | None = None
    ) -> list[Step] | None:
        graph, places = self._graph(nodes, shown or nodes)
        return self._offer_graph(graph, places, declined)

    def _offer_graph(
        self, graph: Graph, places: dict[Value, Place], declined: dict[str, str]
    ) -> list[Step] | None:
        """The steps of the first backend that takes the region. `declined` gains the refusals."""
        turn, named = next(self._turns), self._named_backend(graph.nodes)
        backends = [get_backend(named)] if named else self._backends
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
            if accepted and not self._is_tuning:
                break
        if not accepted:
            return None
        steps = self._quickest(accepted, turn)
        for node in graph.nodes:
            declined |= self._left_out.get(node, {})
        for step in steps:
            if step.offer[0] == turn:
                step.declined = {
                    name: why for name, why in declined.items() if name not in accepted
                }
        return steps

    def _quickest(self, accepted: dict[str, list[Step]], turn: int) -> list[Step]:
        """The first choice or, when tuning, the winner among every backend's kernels."""
        candidates = dict(accepted)
        for name, steps in accepted.items() if self._is_tuning else ():
            (own,) = (step for step in steps if step.offer[0] == turn)
            for number, kernel in enumerate(own.kernel.alternatives(), 2):
                other = replace(own, kernel=kernel, timings={})
                candidates[f"{name} {number}"] = [other if step is own else step for step in steps]
        if len(candidates) == 1:
            return next(iter(candidates.values()))
        seconds = tuning.timings(candidates, self._device)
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
        if target.device:
            kernel.load(target.device)
        inputs, outputs = ([places[v] for v in values] for values in (graph.inputs, graph.outputs))
        shapes = [value.shape for value in graph.inputs + graph.outputs]
        return Step(offer, graph.nodes, kernel, inputs, outputs, {}, shapes, region)
