"""A flat program's value, gradient and batching, on torch tensors."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from oprt.arrays.torch import PLAIN_TYPES
from oprt.dtypes import DType, as_dtype
from oprt.errors import ArgumentValueError
from oprt.graph.ir import Graph
from oprt.runtime import dispatch
from oprt.runtime.program import OperandType, Program, Traced
from oprt.runtime.signature import trace_of
from oprt.settings import Options, changed, this_thread
from oprt.specs import ArraySpec
from oprt.torch.programs import Batched, Gradient, reached

Tensors = Sequence[Any]
_is_transformed = torch._C._functorch.is_functorch_wrapped_tensor


def example_size(size: Any) -> int:
    """A symbolic size's present value, without making a compiled graph depend on it."""
    known: int | None = size if type(size) is int else size.node.hint
    if known is None:
        raise ArgumentValueError("oprt cannot be compiled on a size that depends on the data.")
    return known


@dataclass(slots=True)
class Work:
    """All of a call but its tensors."""

    program: Program
    numbers: tuple[Any, ...]
    options: Options  # Autograd runs the backward pass on a thread of its own.
    owner: object  # A program holds its function weakly, and the backward pass needs it.

    def run(self, tensors: Tensors, program: Program | None = None) -> list[Any]:
        """Its own program, or another that takes the same numbers."""
        program, operands = program or self.program, (*tensors, *self.numbers)
        if self.options == this_thread.options:
            return list(dispatch.run(program, operands))
        with changed(**self.options._asdict()):
            return list(dispatch.run(program, operands))

    def lasting(self) -> Work:
        """Without the options that end with the call."""
        if self.options.stream is None and not self.options.is_profiled:
            return self
        return replace(self, options=self.options._replace(stream=None, is_profiled=False))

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


Apply = Callable[[Work, Tensors], Tensors]


def gradients(
    apply: Apply,
    work: Work,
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
    program = Gradient.of(work.program, (wanted, present))
    found = iter(apply(replace(work.lasting(), program=program), [*tensors, *given]))
    return [next(found) if flag else None for flag in wanted]


def batched(apply: Apply, work: Work, tensors: Tensors, axes: Sequence[int | None]) -> Tensors:
    """Each result has the batch as its first axis."""
    program = Batched.of(work.program, tuple(axis is not None for axis in axes))
    moved = [
        x if axis is None else x.movedim(axis, 0) for x, axis in zip(tensors, axes, strict=True)
    ]
    return apply(replace(work, program=program), moved)


def is_plain(tensor: Any) -> bool:
    return type(tensor) in PLAIN_TYPES and not _is_transformed(tensor)


def is_traced(tensor: Any) -> bool:
    """Whether it stands for a tensor that a compiled graph will have."""
    return not is_plain(tensor) and bool(torch._subclasses.fake_tensor.is_fake(tensor))


def needs_torch(tensors: Tensors) -> bool:
    has_gradients = torch.is_grad_enabled()
    return any(
        (has_gradients and x.requires_grad) or _is_transformed(x) or is_traced(x) for x in tensors
    )


def autocast_dtype(tensor: Any) -> DType | None:
    if not torch._C._is_any_autocast_enabled():
        return None
    kind = "cuda" if tensor.is_cuda else "cpu"
    return as_dtype(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else None
