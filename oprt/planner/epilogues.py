"""Gives each anchor, such as a matmul, as long an epilogue as some backend takes."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from oprt.backends.contract import Backend
from oprt.graph.ir import Node
from oprt.planner import tuning
from oprt.planner.dataflow import Dataflow
from oprt.planner.epilogue_regions import (
    Anchors,
    before_a_long_wait,
    before_later_anchors,
    before_reduced_work,
    gated_layer,
    masks_for,
    sums_beside,
    with_epilogue,
)
from oprt.planner.groups import Group
from oprt.planner.inlining import is_loop
from oprt.planner.selection import Route, Selector, named_backend
from oprt.planner.side_branches import side_branches
from oprt.planner.steps import Step


def fuse_epilogues(flow: Dataflow, anchors: Anchors, selector: Selector) -> dict[Group, list[Step]]:
    """The steps of the groups that fusion may not add to. An assembled concatenation has none."""
    assembled = (node for node in flow.placement.assembled if node in flow.position)
    settled = {Group([node], flow.position[node]): list[Step]() for node in assembled}
    taken: set[Node] = set()
    for node in flow.placement.nodes:
        if node in anchors and node not in taken:
            nodes, route = _Search(node, anchors, flow, selector, taken).longest()
            last = nodes[-1] if nodes[-1].pointwise else node
            settled[Group(nodes, flow.position[last], masks=masks_for(nodes, flow))] = route.steps
            taken.update(nodes)
    return settled


class _Search:
    """For one anchor's epilogue, among the backends that take one."""

    def __init__(
        self,
        anchor: Node,
        anchors: Anchors,
        flow: Dataflow,
        selector: Selector,
        taken: set[Node],
    ) -> None:
        self._anchor, self._flow, self._selector, self._taken = anchor, flow, selector, taken
        self._anchors = anchors
        self._last_race: dict[str, float] = {}

    @functools.cached_property
    def _usual(self) -> list[Backend]:
        """Those that would run the bare anchor. To find them is to offer it."""
        anchor = self._anchor
        if anchor.op.takes_epilogue:
            return self._selector.up_to_first_for(anchor)
        return self._anchors[anchor]

    def longest(self) -> tuple[list[Node], Route]:
        refusals: dict[str, str] = {}  # Each backend's first, which is of the longest region.
        for nodes, shown in self._regions():
            saves = self._saves_work(nodes)
            if not saves and _itemsize(nodes[-1]) > _itemsize(self._anchor):
                continue  # It would only store more, as by a cast that a norm starts with.
            declined: dict[str, str] = {}
            among = self._anchors[self._anchor] if saves else self._usual
            route = self._selector.offer(nodes, declined, shown, among)
            if route and not self._loses_to_two_kernels(route, nodes, declined):
                break
            self._selector.left_out[nodes[-1]] = declined
            refusals = declined | refusals
        else:
            nodes, route = [self._anchor], self._selector.alone(self._anchor)
        refusals.pop(route.own.backend, None)
        route.own.declined |= refusals
        route.own.timings |= self._last_race
        return nodes, route

    def _regions(self) -> Iterator[tuple[list[Node], list[Node]]]:
        """Longest first, each with the nodes that a backend is shown."""
        anchor, context = self._anchor, (self._flow, self._taken)
        if gated := gated_layer(anchor, *context):
            yield gated, self._with_masks(gated)
        chain = before_later_anchors(with_epilogue([anchor], *context), self._flow, self._anchors)
        chain = before_a_long_wait(chain, self._flow, self._anchors)
        chain = before_reduced_work(chain, *context, is_followed=not self._saves_work(chain))
        if len(chain) > 1 and self._saves_work(chain) and (side := side_branches(chain, *context)):
            nodes = [anchor, *side, *chain[1:]]
            yield nodes, self._with_masks(nodes)
        for nodes in _prefixes(chain, shortest=2):
            yield nodes, self._with_masks(nodes)
        for total, restated in sums_beside(anchor, *context):
            yield [anchor, total], [anchor, restated]

    def _with_masks(self, nodes: list[Node]) -> list[Node]:
        return [nodes[0], *masks_for(nodes, self._flow), *nodes[1:]]

    def _saves_work(self, nodes: list[Node]) -> bool:
        """If not, only the backend that takes the bare anchor is asked."""
        flow, last = self._flow, nodes[-1]
        readers = [reader for value in last.outputs for reader in flow.readers[value]]
        is_followed = all(
            is_loop(r) and r not in self._taken and not flow.views_any(r.arrays, last.outputs)
            for r in readers
        )
        if is_followed and flow.delivered.isdisjoint(last.outputs):
            return False  # By a kernel that could do this work too.
        # Later pointwise kernels could work these out again from the anchor, and not read them.
        kept = [
            value
            for value in flow.outputs(nodes[:-1], inside=nodes)
            if value not in flow.delivered and all(each.pointwise for each in flow.readers[value])
        ]
        return len(kept) < 2 * len(self._anchors_in(nodes))

    def _anchors_in(self, nodes: list[Node]) -> list[Node]:
        return [node for node in nodes if node.op is self._anchor.op]

    def _loses_to_two_kernels(
        self, route: Route, nodes: list[Node], declined: dict[str, str]
    ) -> bool:
        """Only tuning can tell."""
        own, target = route.own, self._selector.target
        if not target.is_tuning or named_backend(nodes):
            return False
        if own.backend in (each.name for each in self._usual) and self._is_light(nodes[-1], nodes):
            return False
        seconds = tuning.timings(
            {"epilogue": route.steps, "two kernels": self._apart(nodes)}, target
        )
        self._last_race = seconds
        if seconds["epilogue"] <= seconds["two kernels"]:
            return False
        figures = " against ".join(f"{each * 1e6:.1f}" for each in seconds.values())
        declined[own.backend] = f"its epilogue is slower than two kernels: {figures} µs"
        return True

    def _is_light(self, node: Node, region: list[Node]) -> bool:
        """Whether it neither reduces nor reads a further whole array, as a bias or a Relu."""
        outside = set(self._flow.inputs(region)).intersection(node.arrays)
        return node.pointwise and all(value.size < node.outputs[0].size for value in outside)

    def _apart(self, nodes: list[Node]) -> list[Step]:
        """Each anchor with what its usual backend takes of `nodes`, and the rest in one kernel."""
        steps, rest = list[Step](), list(nodes)
        for anchor in self._anchors_in(nodes):
            longest = with_epilogue([anchor], self._flow, {*self._taken, nodes[-1]})
            for part in _prefixes([node for node in longest if node in rest], shortest=1):
                if route := self._selector.offer(part, {}, among=self._usual):
                    steps, rest = steps + route.steps, [node for node in rest if node not in part]
                    break
        return steps + self._selector.whole_or_singly(rest, set(self._flow.outputs(rest, rest)))


def _itemsize(node: Node) -> int:
    return node.outputs[0].dtype.itemsize


def _prefixes(nodes: Sequence[Node], shortest: int) -> Iterator[list[Node]]:
    return (list(nodes[:length]) for length in range(len(nodes), shortest - 1, -1))
