"""Orders a graph into stages, torch's and oprt's in turn, with as few of oprt's as can be.

Views and constants belong to no stage. Each side works them out where it needs them, so a view is
never copied, and the planner sees a mask's whole formula.
"""

from __future__ import annotations

import collections
import enum
from typing import Any

import torch
from torch.fx import Graph, Node

from oprt.torch.backend.nodes import Form, example, memory_of, tensors_in
from oprt.torch.backend.survey import Findings, is_element, tensor_nodes

# Stand for all memory that may have other names, such as the inputs', and for torch's generator.
OUTSIDE, GENERATOR = object(), object()


class Side(enum.Enum):
    TORCH = 0  # The parity of its stages.
    OPRT = 1
    EITHER = enum.auto()


class Schedule:
    """It replaces each use of an in-place operator's result by the tensor that it changed."""

    def __init__(self, graph: Graph, findings: dict[Node, Findings]) -> None:
        self.findings = findings
        self.refusals = {node: each.refusal for node, each in findings.items() if each.refusal}
        self.device = _main_device(graph)
        # The nodes whose memory a node's result lies in: itself, unless it is a view.
        self.bases: dict[Node, list[Node]] = {}
        self.written: dict[Node, list[Node]] = {}  # The bases that each node writes.
        self.shared: set[Node] = set()  # The bases whose memory has other names.
        self._read_only: set[Node] = set()
        self.sides: dict[Node, Side] = {}
        # What each node needs of the stages, looking through views and constants.
        self.needs: dict[Node, dict[Node, None]] = {}
        self._constants: set[Node] = set()
        self.stage_of: dict[Node, int] = {}

        nodes = [n for n in graph.nodes if n in findings or n.op in ("placeholder", "get_attr")]
        for node in nodes:
            self._trace_memory(node)
        self._refuse_writes_under_hidden_views()
        self._changed = {base for bases in self.written.values() for base in bases}
        for node in nodes:
            self.needs[node] = self.needed_by(node)
            self.sides[node] = self._side(node)
        self._assign_stages([node for node in nodes if self.sides[node] is not Side.EITHER])

    def needed_by(self, node: Node) -> dict[Node, None]:
        needs: dict[Node, None] = {}
        for each in node.all_input_nodes:
            needs |= self.needs[each] if self.sides[each] is Side.EITHER else {each: None}
        return needs

    def _trace_memory(self, node: Node) -> None:
        self.bases[node], inputs = [node], node.all_input_nodes
        if (findings := self.findings.get(node)) is None or findings.is_opaque:
            self.shared.update([node], self._bases_of(inputs))
            if any(map(_is_expanded, tensors_in(example(node)))):
                self._read_only.add(node)
        elif is_element(node):
            if self.bases[inputs[0]] != inputs:
                self._add_view(node, inputs)
            elif inputs[0] in self.shared:
                self.shared.add(node)
        elif findings.writes:
            targets = [inputs[at] for at in findings.writes]
            self.written[node] = self._bases_of(targets)
            if any(each in self._read_only for each in targets):
                self.refusals.setdefault(node, "it writes through a view that oprt cannot follow")
            if findings.returns is not None:
                node.replace_all_uses_with(inputs[findings.returns])
        if findings and findings.shares and findings.returns is None:
            parents = [inputs[at] for at in findings.shares]
            if node in self.refusals:
                self.shared.update([node], self._bases_of(parents))
                self._read_only.add(node)
            else:
                self._add_view(node, parents)

    def _refuse_writes_under_hidden_views(self) -> None:
        """To a segment, a view that torch has made is another tensor."""
        names = collections.Counter(map(memory_of, self.shared))
        made = {memory_of(node) for node in self.shared if node in self.findings}
        for node, bases in self.written.items():
            if any(names[memory] > 1 for memory in made.intersection(map(memory_of, bases))):
                self.refusals.setdefault(node, "its tensor has a view that oprt cannot follow")

    def _add_view(self, node: Node, parents: list[Node]) -> None:
        self.bases[node] = self._bases_of(parents)
        if not (self.findings[node].is_writable and self._read_only.isdisjoint(parents)):
            self._read_only.add(node)

    def _bases_of(self, nodes: list[Node]) -> list[Node]:
        return list({base: None for each in nodes for base in self.bases[each]})

    def _side(self, node: Node) -> Side:
        if node in self.refusals or node not in self.findings:
            return Side.TORCH
        findings, tensors = self.findings[node], tensor_nodes(node.all_input_nodes)
        is_constant = self._constants.issuperset(tensors) and not (findings.keys or findings.writes)
        if findings.is_number:
            if any(self.sides[each] is Side.OPRT for each in self.needs[node]):
                return Side.OPRT
            return Side.EITHER if tensors and is_constant else Side.TORCH
        if is_element(node) and self.sides[node.all_input_nodes[0]] is Side.TORCH:
            return Side.TORCH
        if is_constant and node not in self._changed and node not in self.shared:
            self._constants.add(node)
        if node in self._constants or self.bases[node] != [node]:
            return Side.EITHER
        examples = [example(each) for each in (node, *self.needs[node])]
        if others := {x.device for x in tensors_in(examples)} - {self.device}:
            self.refusals[node] = f"it uses {others.pop()}, and oprt's part is on {self.device}"
            return Side.TORCH
        return Side.OPRT

    def _assign_stages(self, nodes: list[Node]) -> None:
        """Each goes to its side's first stage after all that it needs or must not overtake."""
        last_read, last_write = collections.defaultdict[Any, int](int), dict[Any, int]()
        floor = last = 0

        def memory(bases: Any) -> list[Any]:
            return [OUTSIDE if base in self.shared else base for base in bases]

        for node in nodes:
            findings = self.findings.get(node)
            if findings is None or (is_element(node) and node.args[0] in self.stage_of):
                self.stage_of[node] = self.stage_of[node.args[0]] if findings else 0
                continue
            read = [] if findings.is_number else memory(tensor_nodes(self.needs[node]))
            written = memory(self.written.get(node, ())) + [GENERATOR] * findings.is_random
            stage = max(
                [
                    last if findings.is_opaque else floor,
                    *(self.stage_of[each] for each in self.needs[node]),
                    *(last_write.get(each, 0) for each in read + written),
                    *(last_read[each] for each in written),
                ]
            )
            self.stage_of[node] = stage = stage + (stage + self.sides[node].value) % 2
            last_read.update({each: max(last_read[each], stage) for each in read})
            last_write.update(dict.fromkeys(written, stage))
            floor, last = stage if findings.is_opaque else floor, max(last, stage)


def _is_expanded(tensor: Any) -> bool:
    return tensor.layout is torch.strided and 0 in Form.of(tensor).strides


def _main_device(graph: Graph) -> Any:
    devices = [x.device for node in graph.nodes for x in tensors_in(example(node))]
    return next((each for each in devices if each.type == "cuda"), torch.device("cpu"))
