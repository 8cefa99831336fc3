"""An `ArraysFirst` program's value and gradients, on torch tensors."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from oprt.arrays import torch_internals as internals
from oprt.arrays.torch import PLAIN_TYPES
from oprt.dtypes import as_dtype
from oprt.errors import ArgumentValueError
from oprt.graph.ir import Graph
from oprt.runtime import dispatch
from oprt.runtime.program import OperandType, Program, Traced
from oprt.runtime.signature import trace_of
from oprt.runtime.stepwise import Donated
from oprt.settings import Options, changed, this_thread
from oprt.specs import ArraySpec
from oprt.torch.programs import FixedTrace, Forward, Gradient, reached
from oprt.transforms.autodiff import spread

Tensors = Sequence[Any]


def example_size(size: Any) -> int:
    """A symbolic size's present value, without making a compiled graph depend on it."""
    known = size if type(size) is int else internals.size_hint(size)
    if known is None:
        raise ArgumentValueError("oprt cannot be compiled on a size that depends on the data.")
    return known


@dataclass(slots=True)
class BoundProgram:
    """All of a call but its tensors."""

    program: Program
    numbers: tuple[Any, ...]
    options: Options  # Autograd runs the backward pass on a thread of its own.
    owner: object  # A program holds its function weakly, and the backward pass needs it.

    def run(self, tensors: Tensors) -> list[Any]:
        if self.options != this_thread.options:
            with changed(**self.options._asdict()):
                return self.run(tensors)
        operands = _extended(tensors, self.numbers)
        return dispatch.run(self.program, operands)  # type: ignore[no-any-return]

    def for_backward(self, program: Program) -> BoundProgram:
        """Without the options that end with the call."""
        options = self.options
        if options.stream or options.is_profiled:
            options = options._replace(stream=None, is_profiled=False)
        return BoundProgram(program, self.numbers, options, self.owner)

    def with_residuals(self, tensors: Tensors) -> BoundProgram:
        """The forward pass, which also gives what `gradients_from_residuals` takes."""
        wanted = tuple(x.requires_grad for x in tensors)
        setting = self.traced(tensors), wanted, self.options.prefer
        return replace(self, program=Forward.of(self.program, setting))

    def types(
        self, tensors: Tensors, size_of: Callable[[Any], int] = example_size
    ) -> list[OperandType]:
        """As far as tracing reads them."""
        specs = [
            ArraySpec(tuple(map(size_of, x.shape)), as_dtype(x.dtype), (), "") for x in tensors
        ]
        return [*specs, *map(type, self.numbers)]

    def traced(self, tensors: Tensors, size_of: Callable[[Any], int] = example_size) -> Traced:
        return trace_of(self.program, self.types(tensors, size_of))


Apply = Callable[[BoundProgram, Tensors], Tensors]


def gradients_by_recomputing(
    apply: Apply,
    bound: BoundProgram,
    graph: Graph,
    tensors: Tensors,
    needed: Sequence[bool],
    cotangents: Tensors,
) -> list[Any]:
    """From the inputs alone, and through `apply`, so that they can be differentiated in turn."""
    present = tuple(dy is not None and dy.is_floating_point() for dy in cotangents)
    given = [dy for dy, flag in zip(cotangents, present, strict=True) if flag]
    wanted = tuple(map(operator.and_, needed, reached(graph, present)[-len(tensors) :]))
    if not any(wanted):
        return [None] * len(tensors)
    program = Gradient.of(bound.program, (wanted, present))
    return spread(apply(bound.for_backward(program), [*tensors, *given]), wanted)


def gradients_from_residuals(
    apply: Apply, bound: BoundProgram, saved: Tensors, cotangents: Tensors
) -> list[Any]:
    """Of a program `with_residuals`, which has saved its inputs and then those."""
    forward: Forward = bound.program  # type: ignore[assignment]
    if torch.is_grad_enabled():  # A second derivative must see how they depend on the inputs.
        whole = replace(bound, program=FixedTrace.of(forward.base, forward.traced))
        inputs, graph = saved[: len(forward.wanted)], forward.traced.graph
        return gradients_by_recomputing(apply, whole, graph, inputs, forward.wanted, cotangents)
    present = tuple([dy is not None and dy.is_floating_point() for dy in cotangents])
    backward = forward.backward(present)
    tensors = _extended(saved, itertools.compress(cotangents, present))
    found = apply(bound.for_backward(backward), tensors) if any(backward.gives) else ()
    return spread(found, backward.gives)


def donated_by(context: Any, residuals: int) -> Donated:
    """An autograd function's saved tensors, of which the last few are `residuals` of its own."""
    saved = Donated(context.saved_tensors)
    if internals.release_saved_tensors(context):
        saved.overwritable = range(len(saved) - residuals, len(saved))
    return saved


def _extended(operands: Tensors, more: Iterable[Any]) -> Tensors:
    """A donated list must stay the only holder of its tensors."""
    if type(operands) is not Donated:
        return (*operands, *more)
    operands += more
    return operands


def is_plain(tensor: Any) -> bool:
    return type(tensor) in PLAIN_TYPES and not (internals.is_transformed(tensor) or tensor.is_meta)


def is_traced(tensor: Any) -> bool:
    """Whether it stands for a tensor that a compiled graph, or a model off "meta", will have."""
    return not is_plain(tensor) and (tensor.is_meta or internals.is_fake(tensor))


def needs_torch(tensors: Tensors) -> bool:
    has_gradients = torch.is_grad_enabled()
    return any(
        (has_gradients and x.requires_grad) or internals.is_transformed(x) or is_traced(x)
        for x in tensors
    )
