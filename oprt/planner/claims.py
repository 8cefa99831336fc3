"""Which composites stay whole: those that a backend wants, unless it then declines them."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import replace

from oprt.graph.ir import Node, Origin, frozen
from oprt.planner.steps import Step, Target


class DeclinedError(Exception):
    def __init__(self, node: Node, reasons: dict[str, str]) -> None:
        self.node, self.reasons = node, reasons


class Claims:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._withdrawn: dict[Hashable, dict[str, str]] = {}
        self._reasons: dict[Origin, dict[str, str]] = {}

    def stays_whole(self, node: Node) -> bool:
        """A pointwise composite is decomposed only inside its kernel."""
        return node.pointwise or self.is_claimed(node)

    def is_claimed(self, node: Node) -> bool:
        if self._withdrawn and (reasons := self._withdrawn.get(_kind(node))) is not None:
            self._reasons[node.origin] = reasons
            return False
        if node.op.is_convolution:  # Its formula's matmuls go by their own option.
            allow_tf32 = self._target.allow_tf32 or self._target.leeway_of(node).allow_tf32
            node = replace(node, attributes={**node.attributes, "allow_tf32": allow_tf32})
        return any(backend.claims(node) for backend in self._target.consulted_on(node))

    def withdraw(self, declined: DeclinedError) -> None:
        """One refusal stands for all alike composites."""
        self._withdrawn[_kind(declined.node)] = declined.reasons

    def add_refusals_to(self, steps: Iterable[Step]) -> None:
        """To the first step of each composite that was declined, for `explain`."""
        for step in steps if self._reasons else ():
            for origin in self._reasons.keys() & {node.origin for node in step.nodes}:
                step.declined |= self._reasons.pop(origin)


def _kind(node: Node) -> Hashable:
    return node.op, node.origin.backend, frozen(node.attributes), *(v._type for v in node.inputs)
