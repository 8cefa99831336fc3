"""Calls that torch takes part in, and the autograd function that runs them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn

import torch

from oprt.api.arrays import asarray
from oprt.arrays.devices import device_name
from oprt.errors import ArgumentValueError
from oprt.runtime import dispatch
from oprt.runtime.program import NUMBERS, Program, naming
from oprt.settings import this_thread
from oprt.torch import custom_op
from oprt.torch.programs import Autocast, Flat, Forward, Pinned
from oprt.torch.work import (
    Tensors,
    Work,
    autocast_dtype,
    batched,
    gradients,
    is_plain,
    is_traced,
    needs_torch,
)


def intercept(program: Program, operands: Sequence[Any], device: Any) -> Any:
    """What runs the call, unless torch only lends its memory."""
    tensors = [each for each in operands if isinstance(each, torch.Tensor)]
    if dtype := autocast_dtype(tensors[0]):
        program = Autocast.of(program, dtype)
    if needs_torch(tensors):
        return _ThroughTorch(program, operands, device)
    return _UnderAutocast(program, device, all(map(is_plain, tensors))) if dtype else None


class _Interception:
    """Stands in the cache for an executable."""

    recognise = None
    streams: frozenset[Any] = frozenset()
    is_reusable: bool


class _UnderAutocast(_Interception):
    def __init__(self, program: Program, device: Any, is_reusable: bool) -> None:
        self._program, self._device, self.is_reusable = program, device, is_reusable

    def run(self, addresses: Any, parameters: Any, operands: Sequence[Any]) -> Any:
        return dispatch.run(self._program, operands, self._device)


class _ThroughTorch(_Interception):
    """All that does not change between calls on alike operands is worked out once."""

    def __init__(self, program: Program, operands: Sequence[Any], device: Any) -> None:
        self._program = program
        self._device = next(x for x in operands if isinstance(x, torch.Tensor)).device
        with naming(program):
            if device is not None and device_name(device) != device_name(self._device):
                raise ArgumentValueError(f"device={device!r}, but a tensor is on {self._device}.")
            given = [type(x) in NUMBERS or is_plain(x) for x in operands]
            is_array = tuple(type(x) not in NUMBERS for x in program.normalised(operands))
        self.is_reusable, self._flat = all(given), Flat.of(program, is_array)
        self._forward: Forward | None = None
        self._rebuild: Any = None

    def run(self, addresses: Any, numbers: tuple[Any, ...], operands: Sequence[Any]) -> list[Any]:
        program = self._program
        if self.is_reusable and addresses:
            tensors = [x for x in operands if type(x) not in NUMBERS] if numbers else operands
        else:
            with naming(program):
                operands = program.normalised(operands)
                tensors = [_as_torch(x, self._device) for x in operands if type(x) not in NUMBERS]
            numbers = tuple(x for x in operands if type(x) in NUMBERS)
        work = Work(self._flat, numbers, this_thread.options, program.owner)
        if self.is_reusable and not torch._C._are_functorch_transforms_active():
            self._forward = self._forward or _forward_of(work, tensors)
            results = list(_Call.apply(work, self._forward, *tensors))
        else:
            results = list(apply(work, tensors))
        if not program.has_structured_results:
            return results
        self._rebuild = self._rebuild or self._flat.unflattened(work.types(tensors)).rebuild
        return [self._rebuild(results, numbers)]


def _forward_of(work: Work, tensors: Tensors) -> Forward:
    wanted = tuple(x.requires_grad for x in tensors)
    return Forward.of(work.program, (work.traced(tensors), wanted, work.options.prefer))


def _as_torch(array: Any, device: Any) -> Any:
    """Another library's array is copied, as autograd would not notice a later change."""
    if isinstance(array, torch.Tensor):
        return array
    return torch.from_dlpack(asarray(array, device=device).__dlpack__(copy=True))


def apply(work: Work, tensors: Tensors) -> Tensors:
    results: Tensors
    if torch._C._are_functorch_transforms_active():
        results = _TransformableCall.apply(work, *tensors)
    elif any(map(is_traced, tensors)):
        results = custom_op.apply(work, tensors)
    elif needs_torch(tensors):
        results = _Call.apply(work, _forward_of(work, tensors), *tensors)
    else:
        results = work.run(tensors)
    return results


class _ReverseOnly(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def jvp(context: Any, *_: Any) -> NoReturn:
        raise ArgumentValueError(
            f"{context.work.program.name}: oprt has no forward-mode derivative. Use jacrev."
        )


class _Call(_ReverseOnly):
    @staticmethod
    def forward(context: Any, work: Work, forward: Forward, *tensors: Any) -> tuple[Any, ...]:
        results = work.run(tensors, forward)
        context.work, context.program = work, forward
        context.save_for_backward(*tensors, *results[forward.output_count :])
        context.set_materialize_grads(False)
        return tuple(results[: forward.output_count])

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
        work, forward, saved = context.work, context.program, context.saved_tensors
        present = tuple([dy is not None and dy.is_floating_point() for dy in cotangents])
        given = [*itertools.compress(cotangents, present)]
        # Residuals hide how they depend on the inputs, which a second derivative must see.
        if torch.is_grad_enabled() or not all(map(is_plain, given)):
            pinned = replace(work, program=Pinned.of(work.program, forward.traced))
            inputs, graph = saved[: len(forward.wanted)], forward.traced.graph
            return None, None, *gradients(apply, pinned, graph, inputs, forward.wanted, cotangents)
        backward = forward.backward(present)
        if not any(backward.gives):
            return (None,) * (2 + len(backward.gives))
        found = iter(work.lasting().run([*saved, *given], backward))
        return None, None, *[next(found) if flag else None for flag in backward.gives]


class _TransformableCall(_ReverseOnly):
    """The form that `torch.func` needs. It can save only its inputs and its outputs."""

    @staticmethod
    def forward(work: Work, *tensors: Any) -> tuple[Any, ...]:
        return tuple(apply(work, tensors))

    @staticmethod
    def setup_context(context: Any, inputs: Any, _: Any) -> None:
        work, *tensors = inputs
        traced = work.traced(tensors)
        if not any(map(is_traced, tensors)):  # Whose sizes may yet change.
            work = replace(work, program=Pinned.of(work.program, traced))
        context.work, context.graph = work, traced.graph
        context.save_for_backward(*tensors)
        context.set_materialize_grads(False)

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
        tensors, wanted = context.saved_tensors, context.needs_input_grad[1:]
        return None, *gradients(apply, context.work, context.graph, tensors, wanted, cotangents)

    @staticmethod
    def vmap(_: Any, axes: Any, work: Work, *tensors: Any) -> tuple[Any, int]:
        return tuple(batched(apply, work, tensors, axes[1:])), 0
