"""Preparing and loading kernels, once for all alike regions, such as those of a model's layers.

Compiling is most of a first call, so a plan's kernels compile at once, on threads. While they do,
planning goes on as if each kernel would load, and the loads come last.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from oprt.backends.contract import Backend, Kernel, Region
from oprt.backends.registry import get_backend
from oprt.errors import ArgumentTypeError, Unsupported
from oprt.graph.ir import Scalar
from oprt.planner.steps import Offer, Step, Target
from oprt.planner.workers import Workers


class _Refusal(NamedTuple):
    reason: str
    is_awkward: list[bool]  # For each operand, whether such layouts are the only obstacle.


def _checked(kernel: Kernel, backend: Backend) -> Kernel:
    if not hasattr(kernel, "launch"):
        raise ArgumentTypeError(
            f"the backend {backend.name!r} must return a Kernel from prepare, or raise "
            f"Unsupported, got {kernel!r}."
        )
    for each in kernel.scalars:
        if not isinstance(each, Scalar):
            raise ArgumentTypeError(
                f"the backend {backend.name!r} has {each!r} in a kernel's scalars, which must each "
                "be a Scalar. Keep a constant on the kernel, and read an array from the inputs."
            )
    return kernel


class Kernels:
    def __init__(self, target: Target) -> None:
        self.target = target
        self._answers: dict[Offer, Kernel | _Refusal] = {
            offer: _Refusal(reason, []) for offer, reason in target.vetoes.items()
        }
        self._structures: dict[Hashable, Hashable] = {}
        self._loaded: set[Offer] = set()
        self._put_off: set[Offer] = set()
        self._may_put_off = not target.is_tuning  # Tuning launches kernels as they are offered.
        self._workers, self._compiling = Workers(), set[str]()  # The backends that gave them work.

    def close(self) -> None:
        self._workers.close()

    def structure_of(self, region: Region) -> Hashable:
        """One object for all regions that one kernel can run, so that offers compare quickly."""
        graph, recomputed, exact = region.graph, region.recomputed, region.exact
        marks = [(y in recomputed, y in exact) for node in graph.nodes for y in node.outputs]
        structure = graph.structure, *region.layouts.values(), *marks
        return self._structures.setdefault(structure, structure)

    def get(self, backend: Backend, region: Region, offer: Offer, *, load: bool = False) -> Kernel:
        """Raises `Unsupported`, in terms of this region's values."""
        if isinstance(answer := self._answers.get(offer), _Refusal):
            awkward = itertools.compress(region.layouts, answer.is_awkward)
            raise Unsupported(answer.reason, unless_dense=list(awkward))
        try:
            if answer is None:
                answer = _checked(backend.prepare(region, self.target.info), backend)
                self._answers[offer] = answer
            is_due = load and offer not in self._loaded
            if is_due and self.target.device and not self._puts_off(backend, answer, offer):
                answer.load(self.target.device)
                self._loaded.add(offer)
        except Unsupported as refusal:
            is_awkward = [value in refusal.unless_dense for value in region.layouts]
            self._answers[offer] = _Refusal(str(refusal), is_awkward)
            raise
        return answer

    def joined(self, backend: Backend, members: Sequence[Kernel], offer: Offer) -> Kernel:
        """It is ready after `finish_loading`. Raises `Unsupported`."""
        kernel = self._answers[offer] = _checked(backend.join(members), backend)
        if self.target.device:
            self._put_off.add(offer)
            if task := backend.compile_task(kernel, self.target.info):
                self._workers.start(task)
                self._compiling.add(backend.name)
        return kernel

    def _puts_off(self, backend: Backend, kernel: Kernel, offer: Offer) -> bool:
        if not self._may_put_off:
            return False
        if offer not in self._put_off and (task := backend.compile_task(kernel, self.target.info)):
            self._workers.start(task)
            self._compiling.add(backend.name)
        if self._compiling:
            self._put_off.add(offer)
        return offer in self._put_off

    def finish_loading(self, steps: Sequence[Step]) -> bool:
        """Whether every step's kernel loads. From now on, each loads as it is offered."""
        put_off, self._put_off, self._may_put_off = self._put_off, set(), False
        if not put_off:
            return True
        due = {step.offer: step for step in steps if step.offer in put_off}.values()
        self._workers.give_head_start()
        loads = [self._loads(step) for step in due if step.backend not in self._compiling]
        self._workers.wait()
        return all(loads + [self._loads(step) for step in due if step.backend in self._compiling])

    def _loads(self, step: Step) -> bool:
        try:
            self.get(get_backend(step.backend), step.region, step.offer, load=True)
        except Unsupported:
            return False
        return True
