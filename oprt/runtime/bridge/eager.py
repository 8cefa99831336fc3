"""Calls that torch takes part in, and the autograd function that runs them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from oprt.arrays.devices import device_name
from oprt.errors import ArgumentValueError
from oprt.runtime.bridge import rules
from oprt.runtime.bridge.rules import Tensors, Work
from oprt.runtime.creation import asarray
from oprt.runtime.derived import Flat, Pinned
from oprt.runtime.program import NUMBERS, Program
from oprt.runtime.site import naming
from oprt.settings import this_thread


def run(program: Program, operands: Sequence[Any], device: Any) -> list[Any]:
    """As `dispatch.run` does, for operands of which one at least is a torch tensor."""
    first = next(each for each in operands if isinstance(each, torch.Tensor))
    with naming(program):
        if device is not None and device_name(device) != device_name(first.device):
            raise ArgumentValueError(f"device={device!r}, but a tensor is on {first.device}.")
        operands = program.normalised(operands)
        tensors = [_as_torch(x, first.device) for x in operands if type(x) not in NUMBERS]
    numbers = tuple(x for x in operands if type(x) in NUMBERS)
    flat = Flat.of(program, tuple(type(x) not in NUMBERS for x in operands))
    work = Work(flat, numbers, this_thread.options, program.owner)
    results = list(apply(work, tensors))
    if not program.has_structured_results:
        return results
    rebuild = flat.unflattened(work.types(tensors)).rebuild
    assert rebuild
    return [rebuild(results, numbers)]


def _as_torch(array: Any, device: Any) -> Any:
    """Another library's array is copied, as autograd would not notice a later change."""
    if isinstance(array, torch.Tensor):
        return array
    return torch.from_dlpack(asarray(array, device=device).__dlpack__(copy=True))


def apply(work: Work, tensors: Tensors) -> Tensors:
    results: Tensors
    if torch._C._are_functorch_transforms_active():
        results = _TransformableCall.apply(work, *tensors)
    elif any(map(rules.is_traced, tensors)):
        from oprt.runtime.bridge import compiled

        results = compiled.apply(work, tensors)
    else:
        results = _Call.apply(work, *tensors) if rules.needs_torch(tensors) else work.run(tensors)
    return results


class _Call(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, work: Work, *tensors: Any) -> tuple[Any, ...]:
        results = work.run(tensors)
        _save(context, work, *tensors)
        return tuple(results)

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
        tensors, wanted = context.saved_tensors, context.needs_input_grad[1:]
        work = context.work
        return None, *rules.gradients(apply, work, context.graph, tensors, wanted, cotangents)

    @staticmethod
    def jvp(context: Any, *_: Any) -> NoReturn:
        raise ArgumentValueError(
            f"{context.work.program.name}: oprt has no forward-mode derivative. Use jacrev."
        )


class _TransformableCall(_Call):
    """The form that `torch.func` needs, for which torch inspects a signature at every call."""

    @staticmethod
    def forward(work: Work, *tensors: Any) -> tuple[Any, ...]:  # type: ignore[override]
        return tuple(apply(work, tensors))

    @staticmethod
    def setup_context(context: Any, inputs: Any, _: Any) -> None:
        _save(context, *inputs)

    @staticmethod
    def vmap(_: Any, axes: Any, work: Work, *tensors: Any) -> tuple[Any, int]:
        return tuple(rules.batched(apply, work, tensors, axes[1:])), 0


def _save(context: Any, work: Work, *tensors: Any) -> None:
    traced = work.traced(tensors)
    if not any(map(rules.is_traced, tensors)):  # Whose sizes may yet change.
        work = Work(Pinned.of(work.program, traced), work.numbers, work.options, work.owner)
    context.work, context.graph = work, traced.graph
    context.save_for_backward(*tensors)
    context.set_materialize_grads(False)
