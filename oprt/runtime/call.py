"""A program, prepared for one kind of operands. Running it is an allocation and a launch."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from oprt.arrays.devices import chosen_stream, device_info, on_device_of
from oprt.arrays.library import NativeLibrary
from oprt.arrays.lookup import TENSORS
from oprt.arrays.tensor import Tensor, allocate, moved
from oprt.caching import BoundedCache
from oprt.dtypes import DType
from oprt.errors import OprtError
from oprt.graph.ir import Graph, Parameters
from oprt.graph.tracing import recording_into
from oprt.planner.offers import Offer, Target
from oprt.planner.plan import Numbers, Plan, VetoError
from oprt.runtime import replay
from oprt.runtime.folding import folded
from oprt.runtime.overlap import OverlapCheck, require_fit
from oprt.runtime.program import Program, Traced
from oprt.settings import Options, this_thread
from oprt.specs import ArraySpec

Vetoes = tuple[tuple[Offer, str], ...]


class Prepared(NamedTuple):
    traced: Traced  # Its constants are on the plan's device, and ready on any stream.
    plan: Plan


# Each key begins with its program.
traces: BoundedCache[Any, Traced] = BoundedCache(1024)
plans: BoundedCache[Any, Prepared] = BoundedCache(1024)


class Site:
    """All that a call depends on but its addresses and numbers. It holds on to no array."""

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
        self.homes = frozenset(x._stream for x in (*operands, *outs) if isinstance(x, Tensor))

    def prepare(self, vetoes: Vetoes) -> Prepared:
        """Plans are shared between streams and array libraries."""
        prefer, allow_tf32 = self.options.prefer, self.options.allow_tf32
        key = (self.program, self.types, self.outs, self.device, prefer, allow_tf32, vetoes)
        if known := plans.get(key):
            return known
        with on_device_of(self.stream), recording_into(None):
            traced = self._trace()
            if self.outs:
                with naming(self.program):
                    require_fit(self.outs, traced.graph)
            constants = [moved(each, self.device, self.stream) for each in traced.constants]
            target = Target(device_info(self.device), self.device, prefer, allow_tf32, dict(vetoes))
            graph = traced.graph
            if constants:
                run = functools.partial(self._run_once, constants, replace(target, vetoes={}))
                graph, constants = folded(graph, constants, run)
            for stream in {each._stream for each in constants if each._stream}:
                stream.synchronize()
            inputs = [spec.layout for spec in (*(each._spec for each in constants), *self.inputs)]
            plan = Plan(graph, inputs, [spec.layout for spec in self.outs], target)
        return plans.add(key, Prepared(replace(traced, graph=graph, constants=constants), plan))

    def _run_once(self, inputs: list[Tensor], target: Target, graph: Graph) -> list[Tensor]:
        plan = Plan(graph, [each._spec.layout for each in inputs], None, target)
        specs = [ArraySpec(v.shape, v.dtype, strides, self.device) for v, strides in plan.outputs]
        specs.append(ArraySpec((plan.arena_bytes,), DType.uint8, (1,), self.device))
        made = [allocate(spec, self.stream) for spec in specs]
        if self.stream:
            self.stream.gpu.synchronize()  # The inputs may come from any stream, and go at any time.
        plan.run([each._address for each in inputs + made], plan.bind(()), self.stream)
        return made[:-1]

    def _trace(self) -> Traced:
        """Traces are shared between layouts and devices too."""
        key = (self.program, *(x[:2] if isinstance(x, ArraySpec) else x for x in self.types))
        return traces.get(key) or traces.add(key, self.program.trace(self.types))


@contextlib.contextmanager
def naming(program: Program) -> Iterator[None]:
    try:
        yield
    except OprtError as error:
        error.within(program.name)
        raise


class Call:
    def __init__(self, site: Site, vetoes: Vetoes = ()) -> None:
        self.site, self._vetoes = site, vetoes
        traced, self.plan = site.prepare(vetoes)
        self._constants = traced.constants
        self.graph, self.rebuild = traced.graph, traced.rebuild
        self._stream = stream = site.stream
        self.overlap = (
            OverlapCheck([*site.inputs, *site.outs], len(site.outs), self.graph)
            if site.outs
            else None
        )

        results = [] if site.outs else self.plan.outputs
        specs = [ArraySpec(v.shape, v.dtype, strides, site.device) for v, strides in results]
        self._allocators = [site.library.allocator(spec, site.own_stream) for spec in specs]
        size = self.plan.arena_bytes
        # It is freed as soon as the launches are queued, so it must belong to their stream.
        owner = site.library if stream is site.own_stream else TENSORS
        arena = ArraySpec((size,), DType.uint8, (1,), site.device)
        self._allocate_arena = owner.allocator(arena, stream) if size else None
        self._constant_addresses = [tensor._address for tensor in self._constants]
        homes = {*site.homes, site.own_stream}
        self._other_streams = [home for home in homes if home and home is not stream]
        self._bound: tuple[Parameters | None, Numbers] = (None, [])
        self._fallbacks: dict[Offer, Call] = {}
        is_plain = len(self._allocators) == 1 and not (self._other_streams or self._constants)
        is_profiled = site.options.is_profiled
        self._sole_launch = (
            self.plan.sole_launch if is_plain and stream and not is_profiled else None
        )
        self._replays = site.program.replays and replay.pays(self.plan) and not is_profiled

    def resolve(self, parameters: Parameters) -> tuple[Call, Numbers]:
        """The call that can take these numbers, which is this one unless a kernel refuses them."""
        try:
            numbers = self.plan.bind(parameters)
        except VetoError as veto:
            offer, reason = veto.offer, veto.reason
        else:
            # 0.0 equals -0.0, so a zero is never recognised as the last call's.
            self._bound = (None if 0 in parameters else parameters), numbers
            return self, numbers
        if offer not in self._fallbacks:
            self._fallbacks[offer] = Call(self.site, (*self._vetoes, (offer, reason)))
        return self._fallbacks[offer].resolve(parameters)

    def run(self, addresses: list[int], parameters: Parameters) -> list[Any]:
        """Run on the inputs' and any outs' addresses, and return the arrays that were made."""
        bound, numbers = self._bound
        if bound != parameters:
            call, numbers = self.resolve(parameters)
            if call is not self:
                return call.run(addresses, parameters)
        stream = self._stream
        if self._sole_launch and stream and stream.gpu.is_current():  # The general case, cut short.
            array, address = self._allocators[0]()
            self._sole_launch(addresses, (address,), numbers[0], 0, stream)
            return [array]
        if self.overlap:
            with naming(self.site.program):
                self.overlap(addresses)
        previous = stream.gpu.activate() if stream else 0
        try:
            results = []
            for make in self._allocators:
                array, address = make()
                results.append(array)
                addresses.append(address)
            addresses = self._constant_addresses + addresses
            if self._other_streams:
                self._launch_between_streams(addresses, numbers)
            else:
                self._launch(addresses, numbers)
        finally:
            if stream and previous:
                stream.gpu.restore(previous)
        return results

    def _launch_between_streams(self, addresses: list[int], numbers: Numbers) -> None:
        """Each array's own stream must come after our work, since its memory is freed there."""
        stream = self._stream
        assert stream
        for other in self._other_streams:
            stream.wait(other)
        try:
            self._launch(addresses, numbers)
        finally:
            for other in self._other_streams:
                other.wait(stream)

    def _launch(self, addresses: list[int], numbers: Numbers) -> None:
        stream = self._stream
        if (
            self._replays
            and stream
            and replay.try_to_run(self, self.plan, stream, addresses, numbers)
        ):
            return
        # The arena may be freed on return: memory is reused only in stream order.
        _arena, arena_address = self._allocate_arena() if self._allocate_arena else (None, 0)
        addresses.append(arena_address)
        if self.site.options.is_profiled:
            this_thread.profile.run(self.plan, addresses, numbers, stream)
        else:
            self.plan.run(addresses, numbers, stream)
