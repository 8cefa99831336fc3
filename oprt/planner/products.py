"""Gives each matrix product as much of its surroundings as some backend takes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from oprt.graph.ir import Node
from oprt.graph.primitives import Reduction
from oprt.planner.dataflow import Dataflow
from oprt.planner.fusion import Group
from oprt.planner.offers import Offers, named_backend
from oprt.planner.steps import Step
from oprt.planner.tails import gated_layer, sums_beside, with_tail

# Of the library's own epilogues, these are sometimes slower than a second kernel.
BACKWARD = ("GeluGradient", "GeluBackward", "ReduceSum")


def settle_products(flow: Dataflow, offers: Offers) -> dict[Group, list[Step]]:
    settled: dict[Group, list[Step]] = {}
    taken: set[Node] = set()
    for node in flow.placement.nodes:
        if node.builtin == "MatMul" and node not in taken:
            nodes, steps = _Product(node, flow, offers, taken).settle()
            last = nodes[-1] if nodes[-1].pointwise else node
            settled[Group(nodes, flow.position[last])] = steps
            taken.update(nodes)
    return settled


class _Product:
    def __init__(self, node: Node, flow: Dataflow, offers: Offers, taken: set[Node]) -> None:
        self._node, self._flow, self._offers, self._taken = node, flow, offers, taken
        self._usual = offers.up_to_first_for(node)

    def settle(self) -> tuple[list[Node], list[Step]]:
        refusals: dict[str, str] = {}  # Each backend's first, which is of the longest region.
        for nodes, shown in self._regions():
            declined: dict[str, str] = {}
            among = () if self._saves_work(nodes) else self._usual
            steps = self._offers.offer(nodes, declined, shown, among)
            if steps and not self._loses_to_two_kernels(steps, nodes, declined):
                break
            self._offers.left_out[nodes[-1]] = declined
            refusals = declined | refusals
        else:
            nodes, steps = [self._node], self._offers.alone(self._node)
        own = self._own(steps)
        own.declined |= {name: why for name, why in refusals.items() if name != own.backend}
        return nodes, steps

    def _own(self, steps: list[Step]) -> Step:
        """The others are copies."""
        return next(step for step in steps if self._node in step.nodes)

    def _regions(self) -> Iterator[tuple[list[Node], list[Node]]]:
        """Longest first, each with the nodes that a backend is shown."""
        context = self._flow, self._taken
        if gated := gated_layer(self._node, *context):
            yield gated, gated
        for nodes in _prefixes(with_tail([self._node], *context), shortest=2):
            yield nodes, nodes
        for total, restated in sums_beside(self._node, *context):
            yield [self._node, total], [self._node, restated]

    def _saves_work(self, nodes: list[Node]) -> bool:
        """If not, only the backend that takes the bare product is asked."""
        flow, last = self._flow, nodes[-1]
        readers = [reader for value in last.outputs for reader in flow.readers[value]]
        is_followed = all(each.pointwise or isinstance(each.op, Reduction) for each in readers)
        if is_followed and flow.delivered.isdisjoint(last.outputs):
            return False  # By a kernel that could do this work too.
        # Later pointwise kernels could work these out again from the product, and not read them.
        kept = [
            value
            for value in flow.outputs(nodes[:-1], inside=nodes)
            if value not in flow.delivered and all(each.pointwise for each in flow.readers[value])
        ]
        return len(kept) < 2 * sum(node.builtin == "MatMul" for node in nodes)

    def _loses_to_two_kernels(
        self, steps: list[Step], nodes: list[Node], declined: dict[str, str]
    ) -> bool:
        """Only tuning can tell."""
        if not self._offers.is_tuning or named_backend(nodes):
            return False
        own = self._own(steps)
        is_usual = any(backend.name == own.backend for backend in self._usual)
        if is_usual and nodes[-1].builtin not in BACKWARD:
            return False
        seconds = self._offers.timings({"epilogue": steps, "two kernels": self._apart(nodes)})
        own.timings |= seconds
        if seconds["epilogue"] <= seconds["two kernels"]:
            return False
        figures = " against ".join(f"{each * 1e6:.1f}" for each in seconds.values())
        declined[own.backend] = f"its epilogue is slower than two kernels: {figures} µs"
        return True

    def _apart(self, nodes: list[Node]) -> list[Step]:
        """Each product with what its usual backend takes of `nodes`, and the rest in one kernel."""
        steps, rest = list[Step](), list(nodes)
        for product in (node for node in nodes if node.builtin == "MatMul"):
            tail = with_tail([product], self._flow, {*self._taken, nodes[-1]})
            for part in _prefixes([node for node in tail if node in rest], shortest=1):
                if taken := self._offers.offer(part, {}, among=self._usual):
                    steps, rest = steps + taken, [node for node in rest if node not in part]
                    break
        return steps + self._offers.whole_or_singly(rest, set(self._flow.outputs(rest, rest)))


def _prefixes(nodes: Sequence[Node], shortest: int) -> Iterator[list[Node]]:
    return (list(nodes[:length]) for length in range(len(nodes), shortest - 1, -1))
