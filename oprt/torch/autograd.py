"""Calls that torch takes part in, and the autograd function that runs them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn

import torch

from oprt.api.arrays import asarray
from oprt.arrays import torch_internals as internals
from oprt.arrays.devices import device_name
from oprt.arrays.lookup import library_of
from oprt.dtypes import as_dtype
from oprt.errors import ArgumentValueError, prefix_errors
from oprt.runtime import dispatch
from oprt.runtime.executable import Executable, Runnable
from oprt.runtime.operands import Operands
from oprt.runtime.program import NUMBERS, Program
from oprt.runtime.signature import trace_of
from oprt.settings import this_thread
from oprt.torch import custom_op
from oprt.torch.bound_program import (
    Apply,
    BoundProgram,
    Tensors,
    donated_by,
    gradients_by_recomputing,
    gradients_from_residuals,
    is_plain,
    is_traced,
    needs_torch,
)
from oprt.torch.exporting.formula import run_in_aten
from oprt.torch.programs import ArraysFirst, Autocast, Batched, FixedTrace, Functional


def intercept(program: Program, operands: Sequence[Any], device: Any) -> Program | Runnable:
    """What runs the call or, if torch only lends its memory, the program to run."""
    tensors = [each for each in operands if isinstance(each, torch.Tensor)]
    if torch.is_autocast_enabled(kind := "cuda" if tensors[0].is_cuda else "cpu"):
        program = Autocast.of(program, as_dtype(torch.get_autocast_dtype(kind)))
    if not needs_torch(tensors):
        return program
    place = tensors[0].device
    with prefix_errors(program.name):
        if device is not None and device_name(device) != device_name(place):
            raise ArgumentValueError(f"device={device!r}, but a tensor is on {place}.")
        if program.mutates:
            return _WritesThroughTorch(program, operands, tensors)
        return _ThroughTorch(program, operands, tensors[0])


class _ThroughTorch(Runnable):
    """On plain tensors, it holds the forward pass's executable, and adds only autograd's node."""

    def __init__(self, program: Program, operands: Sequence[Any], tensor: Any) -> None:
        types = [type(x) if type(x) in NUMBERS else None for x in program.normalised(operands)]
        super().__init__(library_of(tensor), types)  # type: ignore[arg-type]
        self._program, self._device, self.streams = program, tensor.device, set()
        self._arrays_first = ArraysFirst.of(program, tuple(kind is None for kind in types))
        self.is_reusable = all(
            type(x) is kind if kind else is_plain(x)
            for x, kind in zip(operands, types, strict=True)
        )
        self._forward: tuple[Executable, Program, Any] | None = None

    def run(self, addresses: list[int], operands: Sequence[Any]) -> Any:
        if not addresses or internals.are_transforms_active():
            return self._run_on_any_arrays(operands)
        tensors, numbers = self._arrays_in(operands), tuple(self._numbers_in(operands))
        executable, program, rebuild = self._forward or self._prepare(tensors, numbers)
        results = executable.run(addresses, (*tensors, *numbers))
        outputs = _add_node((self._bound(program, numbers), results), *tensors)
        return [rebuild(outputs, numbers)] if rebuild else outputs

    def _prepare(self, tensors: Tensors, numbers: Any) -> tuple[Executable, Program, Any]:
        bound = self._bound(self._arrays_first, numbers)
        rebuild = self._arrays_first.of_base(bound.types(tensors)).rebuild
        program = bound.with_residuals(tensors).program
        with torch.no_grad():
            executable = dispatch.executable_for(Operands(program, (*tensors, *numbers), None, ()))
        self.streams, self._forward = executable.streams, (executable, program, rebuild)
        return self._forward

    def _run_on_any_arrays(self, operands: Sequence[Any]) -> list[Any]:
        with prefix_errors(self._program.name):
            operands = self._program.normalised(operands)
            tensors = [_as_torch(x, self._device) for x in self._arrays_in(operands)]
        bound = self._bound(self._arrays_first, tuple(self._numbers_in(operands)))
        outputs = list(apply(bound, tensors))
        rebuild = self._arrays_first.of_base(bound.types(tensors)).rebuild
        return [rebuild(outputs, bound.numbers)] if rebuild else outputs

    def _bound(self, program: Program, numbers: Any) -> BoundProgram:
        return BoundProgram(program, numbers, this_thread.options, self._program.owner)


class _WritesThroughTorch(Runnable):
    """Where autograd follows a call with `mutates`, torch's own `copy_` makes each write."""

    is_reusable = False

    def __init__(self, program: Program, operands: Sequence[Any], tensors: Tensors) -> None:
        if not all(map(is_plain, tensors)):
            raise ArgumentValueError(
                "mutates= cannot run under torch.func or torch.export, or on the meta device. "
                "Return the new arrays instead."
            )
        self._program = program
        self._functional = _ThroughTorch(Functional.of(program, None), operands, tensors[0])

    def run(self, addresses: list[int], operands: Sequence[Any]) -> list[Any]:
        with torch.no_grad():
            checked = Operands(self._program, operands, None, ())
        traced = trace_of(self._program, checked.signature.types)
        checked.check_targets(traced)
        operands = list(self._program.normalised(operands))
        places = [at for at, x in enumerate(operands) if type(x) not in NUMBERS]
        targets = {at: operands[places[at]] for at in traced.targets}
        with prefix_errors(self._program.name):
            for at, target in targets.items():
                _require_recordable(target, traced.targets[at])
                operands[places[at]] = target.clone()  # The backward pass reads its old contents.
        ((result, written),) = self._functional.run([], operands)
        for at, target in targets.items():
            target.copy_(written[at])
        return [result]


def _require_recordable(target: Any, name: str) -> None:
    if not isinstance(target, torch.Tensor):
        raise ArgumentValueError(
            f"cannot write to {name}, which is no torch tensor, while autograd follows the call. "
            "Call under torch.no_grad()."
        )
    if (base := internals.base_of(target)).is_leaf and base.requires_grad:
        raise ArgumentValueError(
            f"cannot write to {name}, a leaf that requires grad or a view of one. As in torch, "
            "call under torch.no_grad()."
        )


def _as_torch(array: Any, device: Any) -> Any:
    """Another library's array is copied, as autograd would not notice a later change."""
    if isinstance(array, torch.Tensor):
        return array
    if isinstance(array, list | tuple):  # So that a graph of torch's can hold it as a constant.
        return torch.tensor(asarray(array, device="cpu").numpy()).to(device)
    if device.type == "meta":
        return _as_torch(array, torch.device("cpu")).to(device)
    return torch.from_dlpack(asarray(array, device=device).__dlpack__(copy=True))


def apply(bound: BoundProgram, tensors: Tensors) -> Tensors:
    results: Tensors
    if tensors[0].is_meta or (torch.compiler.is_exporting() and any(map(is_traced, tensors))):
        results = run_in_aten(bound, tensors)
    elif internals.are_transforms_active():
        results = _TransformableNode.apply(bound, *tensors)
    elif any(map(is_traced, tensors)):
        results = custom_op.apply(bound, tensors)
    elif needs_torch(tensors):
        bound = bound.with_residuals(tensors)
        with torch.no_grad():
            results = bound.run(tensors)
        results = _Node.apply((bound, results), *tensors)
    else:
        results = bound.run(tensors)
    return results


class _Node(torch.autograd.Function):  # type: ignore[misc]
    """Puts the results of a forward pass that has already run into autograd's graph."""

    @staticmethod
    def forward(context: Any, call: tuple[Any, list[Any]], *tensors: Any) -> tuple[Any, ...]:
        context.bound, results = call
        count = context.bound.program.output_count
        context.save_for_backward(*tensors, *results[count:])
        context.set_materialize_grads(False)
        return tuple(results[:count])

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
        run: Apply = apply if torch.is_grad_enabled() else BoundProgram.run
        for dy in cotangents:
            if dy is not None and not is_plain(dy):
                run = apply
        residuals = context.bound.program.residual_count
        is_last_use = residuals and run is not apply
        saved = donated_by(context, residuals) if is_last_use else context.saved_tensors
        return None, *gradients_from_residuals(run, context.bound, saved, cotangents)


_add_node = internals.apply_to_plain_tensors(_Node)


class _TransformableNode(torch.autograd.Function):  # type: ignore[misc]
    """The form that `torch.func` needs. It can save only its inputs and its outputs."""

    @staticmethod
    def forward(bound: BoundProgram, *tensors: Any) -> tuple[Any, ...]:
        return tuple(apply(bound, tensors))

    @staticmethod
    def setup_context(context: Any, inputs: Any, _: Any) -> None:
        bound, *tensors = inputs
        traced = bound.traced(tensors)
        if not any(map(is_traced, tensors)):  # Whose sizes may yet change.
            bound = replace(bound, program=FixedTrace.of(bound.program, traced))
        context.bound, context.graph = bound, traced.graph
        context.save_for_backward(*tensors)
        context.set_materialize_grads(False)

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
        tensors, wanted = context.saved_tensors, context.needs_input_grad[1:]
        return None, *gradients_by_recomputing(
            apply, context.bound, context.graph, tensors, wanted, cotangents
        )

    @staticmethod
    def jvp(context: Any, *_: Any) -> NoReturn:
        raise ArgumentValueError(
            f"{context.bound.program.name}: oprt has no forward-mode derivative. Use jacrev."
        )

    @staticmethod
    def vmap(_: Any, axes: Any, bound: BoundProgram, *tensors: Any) -> tuple[Any, int]:
        program = Batched.of(bound.program, tuple(axis is not None for axis in axes[1:]))
        pairs = zip(tensors, axes[1:], strict=True)
        moved = [x if axis is None else x.movedim(axis, 0) for x, axis in pairs]
        return tuple(apply(replace(bound, program=program), moved)), 0
