"""A traced segment's forward and backward passes, as one node of torch's autograd."""

from __future__ import annotations

import functools
from collections.abc import MutableSet, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple

import torch

from oprt.arrays import torch_internals as internals
from oprt.backends.registry import is_claimed_by_choice
from oprt.errors import ArgumentValueError
from oprt.graph.ir import Value
from oprt.layout import Layout, is_dense
from oprt.picking import picker
from oprt.runtime import dispatch
from oprt.runtime.collector import collector_paused
from oprt.runtime.program import OperandType, Program, Traced
from oprt.settings import Leeway, Options, this_thread
from oprt.specs import ArraySpec
from oprt.torch.bound_program import donated_by
from oprt.torch.programs import traced_on, with_constants
from oprt.transforms.autodiff import spread
from oprt.transforms.residuals import Flags, Split


class Mode(NamedTuple):
    """What torch.compile's `mode` asks for."""

    replays: bool = False
    tunes: bool = False

    def options(self, convolves: bool) -> Options:
        """The thread's, with torch's own switches."""
        is_deterministic = torch.are_deterministic_algorithms_enabled()
        convolutions, cudnn = None, torch.backends.cudnn
        if convolves:
            allow_tf32 = _allows_tf32(getattr(cudnn, "conv", cudnn))
            convolutions = Leeway(allow_tf32, is_deterministic or cudnn.deterministic)
        allow_tf32 = _allows_tf32(torch.backends.cuda.matmul)
        return _changed(this_thread.options, allow_tf32, is_deterministic, convolutions, self.tunes)


def _allows_tf32(switches: Any) -> Any:
    precision = getattr(switches, "fp32_precision", None)  # Since torch 2.9.
    return switches.allow_tf32 if precision is None else precision == "tf32"


@functools.lru_cache(maxsize=64)  # The fast path knows options by their identity.
def _changed(
    options: Options, allow_tf32: bool, deterministic: bool, convolutions: Leeway | None, tune: bool
) -> Options:
    return options._replace(
        allow_tf32=allow_tf32,
        deterministic=deterministic,
        convolutions=convolutions,
        tune=tune or options.tune,
    )


def _run(program: Program, operands: Sequence[Any], options: Options) -> list[Any]:
    outer, this_thread.options = this_thread.options, options
    try:
        return dispatch.run(program, operands)  # type: ignore[no-any-return]
    finally:
        this_thread.options = outer


class _Forward(Program):
    name = "a compiled graph"

    def __init__(self, traced: Traced, specs: Sequence[ArraySpec], mode: Mode) -> None:
        self.traced, self.specs = traced, specs
        self.replays, self.mutates = mode.replays, bool(traced.targets)

    def trace(self, types: Sequence[OperandType]) -> Traced:
        for spec, given in zip(self.specs, types, strict=False):
            if isinstance(given, ArraySpec) and given[:2] != spec[:2]:
                raise ArgumentValueError(
                    f"{self.name}: torch traced {spec.dtype}{list(spec.shape)}, but gave "
                    f"{given.dtype}{list(given.shape)}. A custom op's fake kernel may be wrong."
                )
        return self.traced


class _Backward(Program):
    """From the saved tensors and the cotangents, to the gradients that `gives` marks."""

    name = "a compiled graph's backward pass"

    def __init__(self, forward: _Forward, split: Split, has_cotangent: Flags) -> None:
        self._forward, self._split, self._has_cotangent = forward, split, has_cotangent
        self.replays, self._constants = forward.replays, len(forward.traced.constants)
        with collector_paused():
            self.gives = split.backward(has_cotangent)[1][self._constants :]

    @property
    def root(self) -> Program:
        return self._forward

    def trace(self, types: Sequence[OperandType]) -> Traced:
        places = [at for at in self._split.saved if at >= self._constants]

        def record(*operands: Value) -> list[Any]:
            _, constants = with_constants(self._forward.traced, ())
            arrays: Any = dict([*enumerate(constants), *zip(places, operands, strict=False)])
            cotangents = spread(operands[len(places) :], self._has_cotangent)
            return [dx for dx in self._split.record_backward(arrays, cotangents) if dx is not None]

        # Autograd would copy a gradient that lies otherwise than its parameter.
        layouts = [
            Layout(x.strides) if is_dense(x.shape, x.strides) else None
            for x in compress(self._forward.specs, self.gives)
        ]
        return replace(traced_on(types, record), layouts=layouts)


class Passes:
    """`volatile` marks inputs and then outputs. The outputs end with its targets' new contents."""

    def __init__(
        self,
        traced: Traced,
        specs: Sequence[ArraySpec],
        mode: Mode,
        *,
        floats: int,
        wanted: Sequence[bool],
        differentiable: Sequence[bool],
        volatile: Sequence[bool],
        programs: MutableSet[Program],
    ) -> None:
        self._mode, self.floats, self.differentiable = mode, floats, tuple(differentiable)
        self.split: Split | None = None
        self._backward: dict[Flags, _Backward] = {}
        if any(wanted) and any(differentiable):
            traced = self._with_residuals(traced, wanted, volatile)
        self.forward = _Forward(traced, specs, mode)
        programs.add(self.forward)

    def _with_residuals(
        self, traced: Traced, wanted: Sequence[bool], volatile: Sequence[bool]
    ) -> Traced:
        graph, constants, count = traced.graph, len(traced.constants), len(self.differentiable)
        flags = [*[False] * constants, *wanted]
        flags += [False] * (len(graph.inputs) - len(flags))
        changing = compress((*graph.inputs[constants:], *graph.outputs), volatile)
        stays_whole = functools.partial(is_claimed_by_choice, this_thread.options.prefer)
        self.split = split = Split(graph, flags, stays_whole, changing, traced.constants)
        # The targets stay last, and are not among the results.
        outputs, end = split.forward.outputs, len(graph.outputs)
        reordered = outputs[:count] + outputs[end:] + outputs[count:end]
        self.residuals = len(outputs) - end
        first_residual = len(graph.inputs) + end
        self.saved_in = picker(
            [
                at - constants - len(traced.targets) * (at >= first_residual)
                for at in split.saved
                if at >= constants
            ]
        )
        return replace(traced, graph=replace(split.forward, outputs=reordered))

    def options(self) -> Options:
        return self._mode.options(self.forward.traced.graph.convolves)

    def __call__(self, tensors: Sequence[Any], floats: Sequence[float]) -> list[Any]:
        options = self.options()
        with torch.set_grad_enabled(self.split is not None):
            if self.split:
                return list(_add_node((self, floats, options), *tensors))
            return _run(self.forward, (*tensors, *floats), options)

    def backward(self, has_cotangent: Flags) -> _Backward:
        assert self.split
        if has_cotangent not in self._backward:
            flags = has_cotangent + (False,) * len(self.forward.traced.targets)
            self._backward[has_cotangent] = _Backward(self.forward, self.split, flags)
        return self._backward[has_cotangent]


class _CompiledGraph(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, call: tuple[Passes, Any, Options], *tensors: Any) -> tuple[Any, ...]:
        passes, floats, options = context.call = call
        results = _run(passes.forward, (*tensors, *floats), options)
        context.save_for_backward(*passes.saved_in((*tensors, *results)))
        context.set_materialize_grads(False)
        pairs = list(zip(results, passes.differentiable, strict=False))
        context.mark_non_differentiable(*[y for y, flag in pairs if not flag])
        return tuple(results[: len(pairs)])

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise ArgumentValueError(
                "a compiled graph has no second derivative, so create_graph=True is refused. "
                "Run that part uncompiled, or as a function under oprt.jit."
            )
        passes, floats, options = context.call
        if options.stream or options.is_profiled:  # These end with the call.
            options = options._replace(stream=None, is_profiled=False)
        present = tuple([dy is not None for dy in cotangents])
        backward = passes.backward(present)
        operands = donated_by(context, passes.residuals)
        operands += (*map(_in_memory, compress(cotangents, present)), *floats)
        gradients = _run(backward, operands, options) if any(backward.gives) else ()
        return None, *spread(gradients, backward.gives)


def _in_memory(dy: Any) -> Any:
    """Autograd may give one that is sparse, or lazily negated, zero or communicated."""
    is_lazy = type(dy) is not torch.Tensor or dy.is_neg() or internals.is_lazily_zero(dy)
    return dy.to_dense().clone() if is_lazy or dy.layout is not torch.strided else dy


_add_node = internals.apply_to_plain_tensors(_CompiledGraph)
