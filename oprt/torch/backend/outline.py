"""What a segment runs, takes and gives, and its recording for one set of sizes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch.fx import Node

from oprt.errors import prefix_errors
from oprt.graph.ir import Value
from oprt.torch.backend.contents import Contents
from oprt.torch.backend.conversion import Conversions, Held
from oprt.torch.backend.nodes import (
    arguments_of,
    example,
    function_of,
    leaves,
    meets_gradients,
    name_of,
)
from oprt.torch.backend.survey import Findings, is_element


class Outline(NamedTuple):
    """In nodes of Dynamo's graph."""

    nodes: dict[Node, Findings]
    device: Any
    tensors: list[Node]
    numbers: list[Node]
    results: list[Node]  # Tensors and numbers. One of `tensors` stands for its new contents.
    targets: list[Node]  # Those of `tensors` whose own memory must change.
    volatile: set[Node]  # Those whose memory changes before the backward pass.

    def run_in_torch(self, tensors: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
        found = dict(zip([*self.tensors, *self.numbers], [*tensors, *numbers], strict=True))
        for node, findings in self.nodes.items():
            with findings.state.entered():
                found[node] = _called(node, found)
        return [found[node] for node in self.results]


class Recording:
    """An outline's nodes in the current trace. `found` has each one's `Held` or number.

    `floats` has the scalars of those numbers that are passed at launch.
    """

    def __init__(
        self,
        outline: Outline,
        inputs: Mapping[Node, Any],
        floats: Mapping[Node, Value],
        keys: Iterator[Value],
        wanted: Sequence[Node],
    ) -> None:
        # Each goes through torch as a float that no code is likely to hold.
        marks = {node: 1 / (at + 1.3719460582) for at, node in enumerate(floats)}
        scalars = {marks[node]: scalar for node, scalar in floats.items()}
        self._conversions, self._keys = Conversions(scalars, bool(wanted)), keys
        self.found = {**inputs, **marks}
        self._followed = _bases([inputs[node] for node in wanted])
        for node, findings in outline.nodes.items():
            self._record(node, findings)

    def needs_gradients(self, node: Node) -> bool:
        """Dynamo's example does so even if only a later write makes it."""
        return self.found[node].contents.base in self._followed and example(node).requires_grad

    def _record(self, node: Node, findings: Findings) -> None:
        arguments = [self.found[each] for each in node.all_input_nodes]
        if is_element(node) or (findings.is_number and not leaves(arguments, Held)):
            self.found[node] = _called(node, self.found)
            return
        forms = [x.form if isinstance(x, Held) else x for x in arguments]
        with prefix_errors(name_of(node)):
            conversion = self._conversions.of(node, findings.state, forms)
            self.found[node] = result = conversion.applied(arguments, self._keys)
        may_follow = findings.state.follows_gradients and meets_gradients(node)
        if may_follow and not self._followed.isdisjoint(_bases(arguments)):
            self._followed |= _bases([result, *(arguments[at] for at in findings.writes)])


def _called(node: Node, found: Mapping[Node, Any]) -> Any:
    args, kwargs = arguments_of(node, found)
    return function_of(node)(*args, **kwargs)


def _bases(tree: Any) -> set[Contents]:
    return {x.contents.base for x in leaves(tree, Held)}
