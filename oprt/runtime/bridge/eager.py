"""Calls that torch takes part in, and the autograd function that runs them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from oprt.arrays.devices import device_name
from oprt.errors import ArgumentValueError
from oprt.runtime.bridge import rules
from oprt.runtime.bridge.rules import Tensors, Work
from oprt.runtime.creation import asarray
from oprt.runtime.derived import Autocast, Flat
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
    dtype = rules.autocast_dtype(first)
    base = Autocast.of(program, dtype) if dtype else program
    flat = Flat.of(base, tuple(type(x) not in NUMBERS for x in operands))
    work = Work(flat, numbers, this_thread.options, program.owner)
    results = list(apply(work, tensors))
    if not program.has_structured_results:
        return results
    rebuild = flat.unflattened(work.types(tensors, rules.example_size)).rebuild
    assert rebuild
    return [rebuild(results, numbers)]


def _as_torch(array: Any, device: Any) -> Any:
    """Another library's array is copied, as autograd would not notice a later change."""
    if isinstance(array, torch.Tensor):
        return array
    return torch.from_dlpack(asarray(array, device=device).__dlpack__(copy=True))


def apply(work: Work, tensors: Tensors) -> Tensors:
    if any(map(rules.is_traced, tensors)):
        from oprt.runtime.bridge import compiled

        return compiled.apply(work, tensors)
    results: Tensors = (
        _Call.apply(work, *tensors) if rules.needs_torch(tensors) else work.run(tensors)
    )
    return results


class _Call(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(work: Work, *tensors: Any) -> tuple[Any, ...]:
        return tuple(work.run(tensors))

    @staticmethod
    def setup_context(context: Any, inputs: Any, _: Any) -> None:
        context.work = inputs[0]
        context.save_for_backward(*inputs[1:])
        context.set_materialize_grads(False)

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
        wanted = context.needs_input_grad[1:]
        return None, *rules.gradients(
            apply, context.work, context.saved_tensors, wanted, cotangents
        )

    @staticmethod
    def vmap(_: Any, axes: Any, work: Work, *tensors: Any) -> tuple[Any, int]:
        return tuple(rules.batched(apply, work, tensors, axes[1:])), 0
