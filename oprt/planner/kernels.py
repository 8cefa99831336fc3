"""Preparing and loading kernels, once for all alike regions, such as those of a model's layers."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from oprt.backends.contract import Backend, Kernel, Region
from oprt.errors import ArgumentTypeError, Unsupported
from oprt.graph.ir import Scalar
from oprt.planner.steps import Offer, Target


class _Refusal(NamedTuple):
    reason: str
    awkward: list[int]  # The operands, by position, whose layouts are the only obstacle.


def structure_of(region: Region) -> Hashable:
    """Equal for regions that one kernel can run."""
    computed = [value for node in region.graph.nodes for value in node.outputs]
    marks = [(value in region.recomputed, value in region.exact) for value in computed]
    return region.graph.structure, *region.layouts.values(), *marks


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
        self._target = target
        self._answers: dict[Offer, Kernel | _Refusal] = {
            offer: _Refusal(reason, []) for offer, reason in target.vetoes.items()
        }
        self._loaded: set[Offer] = set()

    def get(self, backend: Backend, region: Region, offer: Offer, *, load: bool = False) -> Kernel:
        """Raises `Unsupported`, in terms of this region's values."""
        answer, operands = self._answers.get(offer), list(region.layouts)
        if isinstance(answer, _Refusal):
            raise Unsupported(answer.reason, unless_dense=[operands[at] for at in answer.awkward])
        try:
            if answer is None:
                answer = _checked(backend.prepare(region, self._target.info), backend)
                self._answers[offer] = answer
            if load and self._target.device and offer not in self._loaded:
                answer.load(self._target.device)
                self._loaded.add(offer)
        except Unsupported as refusal:
            awkward = [at for at, value in enumerate(operands) if value in refusal.unless_dense]
            self._answers[offer] = _Refusal(str(refusal), awkward)
            raise
        return answer
