"""A plan: the kernels that run a graph, and the addresses that each is given."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from oprt.arrays.tensor import Tensor
from oprt.errors import DeviceError, OprtError, Unsupported
from oprt.graph.ir import Graph, Parameters, Scalar, Value
from oprt.layout import Layout, dense_strides, memory_order
from oprt.picking import picker
from oprt.planner.buffers import Arena
from oprt.planner.pipeline import ConstantFolder, run_passes
from oprt.planner.places import Place
from oprt.planner.steps import Offer, Target

Numbers = list[list[Any]]  # The values of each step's scalars.


class VetoError(Exception):
    """A kernel refuses one call's floats. Planning again with the veto finds the next choice."""

    def __init__(self, offer: Offer, reason: str) -> None:
        self.offer, self.reason = offer, reason


class Plan:
    """A call supplies addresses: the inputs', the outputs', then the arena's.

    `in_place` gives, for each of the graph's last outputs, the input that it replaces, counted from
    the end. Such an output has no address of its own. `constants` are in its first inputs.
    """

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Layout],
        outs: Sequence[Layout | None] | None,
        target: Target,
        fold_constants: ConstantFolder | None = None,
        in_place: Mapping[int, int] | None = None,
        constants: Sequence[Tensor] = (),
    ) -> None:
        in_place = in_place or {}
        placement, self.steps = run_passes(
            graph, inputs, outs, target, fold_constants, in_place, constants
        )
        returned = placement.outputs[: len(placement.outputs) - len(in_place)]
        self._checks = graph.checks
        # An empty view, or an axis of one, may have any stride, and torch takes no negative one.
        orders = [memory_order(v.shape, placement.places[v].strides) for v in returned]
        self.outputs = [
            (value, dense_strides(value.shape, order))
            for value, order in zip(returned, orders, strict=True)
        ]
        for at, out in enumerate(outs or ()):
            if out:
                self.outputs[at] = (returned[at], out.strides)

        self.inputs, self.results = placement.inputs, [placement.places[v].root for v in returned]
        external = {v: at for at, v in enumerate([*self.inputs, *self.results])}
        arena = Arena(self.steps, external)
        self.arena_bytes = arena.size

        # Addresses at an offset from a supplied one are worked out at each call, and appended.
        supplied = len(external) + 1
        # Where in that list each address is, by its buffer and its offset in bytes.
        self.slots = {(root, 0): at for root, at in external.items()}

        def slot(root: Value, offset: int = 0) -> int:
            return self.slots.setdefault((root, offset), len(self.slots) + 1)

        def slot_of(place: Place) -> int:
            return slot(place.root, place.offset * place.root.dtype.itemsize)

        self._launches = [
            (
                step.kernel.launch,
                picker([slot_of(place) for place in step.inputs]),
                picker([slot_of(place) for place in step.outputs]),
                slot(step.workspace) if step.kernel.workspace_bytes else supplied - 1,
                step,
            )
            for step in self.steps
        ]
        self._derived = [
            (external.get(root, supplied - 1), arena.offsets.get(root, 0) + offset)
            for root, offset in list(self.slots)[len(external) :]
        ]
        self._supplied = supplied
        # For each step, the supplied addresses that it depends on.
        self.slots_used = [
            {external.get(place.root, supplied - 1) for place in step.inputs + step.outputs}
            for step in self.steps
        ]

        # Where one kernel takes the supplied addresses just as they come, it can be called itself.
        self.sole_launch = None
        if len(self.steps) == 1 and not self.arena_bytes:
            (step,) = self.steps
            if list(map(slot_of, step.inputs + step.outputs)) == list(range(len(external))):
                self.sole_launch = step.kernel.launch

    def bind(self, parameters: Parameters) -> Numbers:
        """Check a call's Python numbers, and work out each kernel's scalars from them."""
        with np.errstate(all="ignore"):
            for check in self._checks:
                check.enforce(parameters)
            known: dict[Scalar, Any] = {}
            numbers = [
                [s.evaluate(parameters, known) for s in step.kernel.scalars] for step in self.steps
            ]
        for step, scalars in zip(self.steps, numbers, strict=True):
            try:
                step.kernel.check(scalars)
            except Unsupported as refusal:
                raise VetoError(step.offer, str(refusal)) from None
        return numbers

    def operands_of(self, step: int, addresses: list[int]) -> tuple[Sequence[int], Sequence[int]]:
        """The addresses of one step's inputs and outputs."""
        derived = [addresses[base] + offset for base, offset in self._derived]
        _, inputs, outputs, *_ = self._launches[step]
        return inputs(every := addresses[: self._supplied] + derived), outputs(every)

    def run(
        self, addresses: list[int], numbers: Numbers, stream: Any, steps: range | None = None
    ) -> None:
        """Launch all the steps, or some. `addresses` gains those that derive from it."""
        if len(addresses) == self._supplied:
            addresses += [addresses[base] + offset for base, offset in self._derived]
        for at in steps or range(len(numbers)):
            (launch, inputs, outputs, workspace, step), scalars = self._launches[at], numbers[at]
            try:
                launch(inputs(addresses), outputs(addresses), scalars, addresses[workspace], stream)
            except MemoryError:
                raise
            except Exception as error:
                cause = error if isinstance(error, OprtError) else repr(error)
                raise DeviceError(
                    f"{', '.join(step.ops)} failed on {step.backend}: {cause}"
                ) from error
