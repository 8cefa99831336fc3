"""Writes the function that runs a schedule: torch's nodes as they are, and the segments' calls."""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from oprt.arrays import torch_internals as internals
from oprt.torch.backend.nodes import example, function_of, memory_of, tensors_in
from oprt.torch.backend.outline import Outline
from oprt.torch.backend.passes import Mode
from oprt.torch.backend.schedule import Schedule, Side
from oprt.torch.backend.segment import Segment
from oprt.torch.backend.state import State
from oprt.torch.backend.survey import Survey


class Stitching:
    """`steps` has the segments and the nodes that torch runs, in order."""

    def __init__(self, module: GraphModule, survey: Survey, schedule: Schedule, mode: Mode) -> None:
        self._entry, self._schedule, self._mode = survey.entry, schedule, mode
        self._graph, self._made = Graph(), dict[Node, Node]()
        self._order = {node: at for at, node in enumerate(module.graph.nodes)}
        self.steps: list[Segment | Node] = []
        (output,) = module.graph.find_nodes(op="output")

        stages = collections.defaultdict(list)
        self._last_use: dict[Node, float] = {}
        self._last_write = _last_writes(schedule)
        for node, stage in sorted(schedule.stage_of.items(), key=operator.itemgetter(1)):
            stages[stage].append(node)
            self._last_use.update(dict.fromkeys(schedule.needs[node], stage))
        self._last_use.update(dict.fromkeys(schedule.needed_by(output), float("inf")))

        for stage, nodes in stages.items():
            if stage % 2 == Side.OPRT.value:
                self._add_segment(stage, nodes)
            else:
                for node in nodes:
                    self._in_torch(node)
        results = map_arg(output.args[0], self._in_torch)
        for node in survey.state_changes:
            self._made[node] = self._graph.node_copy(node, self._made.__getitem__)
        self._graph.output(results)
        self.run: Callable[..., Any] = GraphModule(module, self._graph).forward

    def _in_torch(self, node: Node) -> Node:
        if node not in self._made:
            findings = self._schedule.findings.get(node)
            if findings and findings.state != self._entry and node.op != "call_module":
                arguments = map_arg((node.args, node.kwargs), self._in_torch)
                function = _in_state(findings.state, function_of(node))
                self._made[node] = self._graph.call_function(function, *arguments)
            else:
                self._made[node] = self._graph.node_copy(node, self._in_torch)
            self.steps += [node] * bool(findings)
        return self._made[node]

    def _add_segment(self, stage: int, own: list[Node]) -> None:
        outline, schedule = self._outline(stage, own), self._schedule
        if not (outline.results or outline.targets):
            return
        arguments = map_arg((outline.tensors, outline.numbers), self._in_torch)
        self.steps.append(segment := Segment(outline, self._mode))
        call = self._graph.call_function(segment, arguments)
        if replaced := set(outline.results).intersection(outline.tensors):
            for node in list(self._made):
                if schedule.sides[node] is Side.EITHER and replaced & schedule.needs[node].keys():
                    del self._made[node]
        for at, node in enumerate(outline.results):
            self._made[node] = self._graph.call_function(operator.getitem, (call, at))

    def _outline(self, stage: int, own: list[Node]) -> Outline:
        schedule, nodes, inputs = self._schedule, set(own), set[Node]()
        for node in (pending := list(own)):
            for each in set(node.all_input_nodes) - nodes:
                if schedule.sides[each] is Side.EITHER:
                    nodes.add(each)
                    pending.append(each)
                else:
                    inputs.add(each)
        ordered = functools.partial(sorted, key=self._order.__getitem__)
        tensors = ordered(x for x in inputs if isinstance(example(x), torch.Tensor))
        written = inputs.intersection(x for node in own for x in schedule.written.get(node, ()))
        # Where nothing else can see the old contents, the new ones are just another tensor.
        fresh = [*own, *ordered(written - schedule.shared)]
        results = [node for node in fresh if self._last_use.get(node, 0) > stage]
        return Outline(
            {node: schedule.findings[node] for node in ordered(nodes)},
            schedule.device,
            tensors,
            ordered(inputs.difference(tensors)),
            results,
            ordered(written & schedule.shared),
            {x for x in tensors if self._last_write.get(memory_of(x), -1) >= stage}
            | {y for y in results if self._last_write.get(memory_of(y), -1) > stage},
        )


def _last_writes(schedule: Schedule) -> dict[Any, int]:
    """The last stage that overwrites each piece of memory, under any of its names."""
    known = collections.Counter(memory_of(x) for bases in schedule.written.values() for x in bases)
    last = {}
    for node, stage in sorted(schedule.stage_of.items(), key=operator.itemgetter(1)):
        for base in schedule.written.get(node, ()):
            if schedule.sides[node] is Side.TORCH or base in schedule.shared:
                last[memory_of(base)] = stage
        if node in schedule.findings and schedule.findings[node].is_opaque:
            for x in node.all_input_nodes:  # It may have made the writes that no other node did.
                if sum(map(internals.writes_to, tensors_in(example(x)))) > known[memory_of(x)]:
                    last[memory_of(x)] = stage
    return last


def _in_state(state: State, function: Callable[..., Any]) -> Callable[..., Any]:
    def in_state(*args: Any, **kwargs: Any) -> Any:
        with state.entered():
            return function(*args, **kwargs)

    return in_state
