"""All that a call depends on but its addresses and numbers, and the plan that follows from it."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from oprt.arrays.devices import chosen_stream, device_info, on_device_of
from oprt.arrays.library import NativeLibrary
from oprt.arrays.tensor import Tensor, allocate, moved
from oprt.dtypes import DType
from oprt.errors import prefix_errors
from oprt.graph.ir import Graph
from oprt.graph.tracing import recording_into
from oprt.layout import Layout
from oprt.planner.constant_folding import folded
from oprt.planner.plan import Plan
from oprt.planner.steps import Offer, Target
from oprt.runtime import caches
from oprt.runtime.collector import collector_paused
from oprt.runtime.debug import run_checked
from oprt.runtime.overlap import require_fit
from oprt.runtime.program import OperandType, Program, Traced
from oprt.runtime.targets import require_writable
from oprt.settings import Options
from oprt.specs import ArraySpec

Vetoes = tuple[tuple[Offer, str], ...]


class Prepared(NamedTuple):
    traced: Traced  # Its constants are on the plan's device, and ready on any stream.
    plan: Plan


# The keys are weak too, since queued work may keep a copy after its original has gone.
_uploads = weakref.WeakValueDictionary[tuple[weakref.ref[Tensor], str], Tensor]()


class Signature:
    """It holds on to no array."""

    def __init__(
        self,
        program: Program,
        operands: Sequence[Tensor | type],
        outs: Sequence[Tensor],
        library: NativeLibrary,
        device: str,
        options: Options,
    ) -> None:
        self.program, self.library, self.device, self.options = program, library, device, options
        self.types = tuple(x._spec if isinstance(x, Tensor) else x for x in operands)
        self.inputs = [kind for kind in self.types if isinstance(kind, ArraySpec)]
        self.outs = tuple(out._spec for out in outs)
        self.own_stream = library.current_stream(device)
        self.stream = chosen_stream(device) or self.own_stream
        self._side_stream = self.stream and self.stream.gpu.side_stream
        self.homes = frozenset(x._stream for x in (*operands, *outs) if isinstance(x, Tensor))

    def prepare(self, vetoes: Vetoes) -> Prepared:
        """Plans are shared between streams and array libraries."""
        options = self.options
        choices = options._replace(device=None, stream=None, is_profiled=False, replay=None)
        key = (self.program, self.types, self.outs, self.device, choices, vetoes)
        known: Prepared | None = caches.plans.find(key)
        if known:
            return known
        with on_device_of(self.stream), recording_into(None), collector_paused():
            traced = trace_of(self.program, self.types)
            with prefix_errors(self.program.name):
                require_writable(self.inputs, traced.targets)
                if self.outs:
                    require_fit(self.outs, traced.graph)
            constants = traced.constants
            traced = replace(traced, constants=list(map(self._on_device, constants)))
            target = Target(
                device_info(self.device),
                self.device,
                options.prefer,
                options.allow_tf32,
                dict(vetoes),
                options.tune,
                options.deterministic,
                options.convolutions,
            )
            fold = functools.partial(self._fold, traced, target) if traced.constants else None
            outs = [spec.layout for spec in self.outs] or traced.layouts
            plan = Plan(
                traced.graph, self._layouts(traced), outs, target, fold, traced.in_place, constants
            )
        prepared: Prepared = caches.plans.add(key, Prepared(traced, plan))
        return prepared

    def _layouts(self, traced: Traced) -> list[Layout]:
        return [spec.layout for spec in (*(x._spec for x in traced.constants), *self.inputs)]

    def _fold(self, traced: Traced, target: Target, graph: Graph) -> tuple[Graph, list[Layout]]:
        """`traced` is left with the smaller graph, and the constants that it takes."""
        _wait_for(traced.constants)
        once = replace(target, vetoes={}, tune=False, is_exact=True)
        run = functools.partial(self._run_once, traced.constants, once)
        traced.graph, traced.constants = folded(graph, traced.constants, run, target.layouts_wanted)
        _wait_for(traced.constants)
        return traced.graph, self._layouts(traced)

    def _on_device(self, constant: Tensor) -> Tensor:
        """Plans share one copy of a constant, which is freed with the last of them."""
        if constant.device == self.device:
            return constant
        key = (weakref.ref(constant), self.device)
        if (copy := _uploads.get(key)) is None:
            copy = _uploads[key] = moved(constant, self.device, self._side_stream)
        return copy

    def _run_once(
        self, inputs: list[Tensor], target: Target, graph: Graph, outs: Sequence[Layout | None]
    ) -> list[Tensor]:
        plan = Plan(graph, [each._spec.layout for each in inputs], outs, target)
        specs = [ArraySpec(v.shape, v.dtype, strides, self.device) for v, strides in plan.outputs]
        specs.append(ArraySpec((plan.arena_bytes,), DType.uint8, (1,), self.device))
        made = [allocate(spec, self._side_stream) for spec in specs]
        run = run_checked if self.options.debug else Plan.run
        run(plan, [each._address for each in inputs + made], plan.bind(()), self._side_stream)
        return made[:-1]


def _wait_for(tensors: Sequence[Tensor]) -> None:
    for stream in {each._stream for each in tensors if each._stream}:
        stream.synchronize()


def trace_of(program: Program, types: Sequence[OperandType]) -> Traced:
    """Traces are shared between layouts and devices too."""
    key = (program, *(x[:2] if isinstance(x, ArraySpec) else x for x in types))
    return caches.traces.find_or_add(key, lambda: program.trace(types))
