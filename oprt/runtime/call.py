"""A program, prepared for one kind of operands. Running it is an allocation and a launch."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from itertools import compress
from typing import TYPE_CHECKING, Any

from oprt.arrays.lookup import TENSORS
from oprt.arrays.tensor import Tensor
from oprt.cuda.handles import LEGACY_STREAM
from oprt.dtypes import DType
from oprt.graph.ir import Parameters
from oprt.planner.plan import Numbers, Plan, VetoError
from oprt.planner.steps import Offer
from oprt.runtime import replay
from oprt.runtime.debugging import run_checked
from oprt.runtime.overlap import OverlapCheck
from oprt.runtime.program import NUMBERS
from oprt.runtime.site import Site, Vetoes, naming
from oprt.settings import this_thread
from oprt.specs import ArraySpec

if TYPE_CHECKING:
    from oprt.cuda.streams import Stream


class Call:
    def __init__(self, site: Site, vetoes: Vetoes = ()) -> None:
        self.site, self._vetoes = site, vetoes
        traced, self.plan = site.prepare(vetoes)
        self.constants = traced.constants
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
        self._arena_is_reserved = owner.reserves_for_graphs
        self._is_captured = (
            stream.is_capturing if stream and stream.handle != LEGACY_STREAM else None
        )
        # Constants are freed in another stream's order, and by then a lent one may be gone.
        self._lends_constants = bool(stream and self.constants and stream.is_lent)
        if stream and self.constants and not stream.is_lent:
            weakref.finalize(self, _outlast_work, stream, self.constants).atexit = False
        self._constant_addresses = [tensor._address for tensor in self.constants]
        self.streams = {*site.homes, site.own_stream, stream}
        self._other_streams = [each for each in self.streams if each and each is not stream]
        self._bound: tuple[Parameters | None, Numbers] = (None, [])
        self.repeat: Callable[[Sequence[Any]], list[Any] | None] | None = None
        self._fallbacks: dict[Offer, Call] = {}
        is_plain = len(self._allocators) == 1 and not (self._other_streams or self.constants)
        is_watched = site.options.is_profiled or site.options.debug
        self._sole_launch = (
            self.plan.sole_launch if is_plain and stream and not is_watched else None
        )
        self._replays = (
            site.program.replays and replay.suits(self.plan, site.options) and not is_watched
        )

    def learn_to_repeat(self, operands: Sequence[Any]) -> None:
        """Set `repeat`, which runs on operands just like these, and gives None for any others.

        Most calls are like the one before, and that is quicker to confirm than a key is to build.
        """
        kinds = [*map(type, operands)]
        is_number = [kind in NUMBERS for kind in kinds]
        is_array = [not flag for flag in is_number]
        recognise = self.site.library.recogniser([*compress(operands, is_array)])
        if recognise is None:
            return
        run, stream, is_captured = self.run, self._stream, self._is_captured

        def with_numbers(operands: Sequence[Any]) -> list[Any] | None:
            addresses = [*map(type, operands)] == kinds and recognise(
                [*compress(operands, is_array)]
            )
            return run(addresses, [*compress(operands, is_number)], operands) if addresses else None

        def arrays_alone(operands: Sequence[Any]) -> list[Any] | None:
            return run(addresses, [], operands) if (addresses := recognise(operands)) else None

        self.repeat = with_numbers if any(is_number) else arrays_alone
        launch = self._sole_launch
        # With one GPU, no other's context can be current.
        if any(is_number) or self.rebuild or not (launch and stream and stream.gpu.is_alone):
            return
        call, (scalars, *_) = self.resolve([])
        (make,) = self._allocators

        def one_launch(operands: Sequence[Any]) -> list[Any] | None:
            if addresses := recognise(operands):
                try:
                    if is_captured and is_captured():
                        return None
                    array, address = make()
                    launch(addresses, (address,), scalars, 0, stream)
                except Exception:  # Such as a thread with no context. `run` mends or reports it.
                    return None
                return [array]
            return None

        if call is self:
            self.repeat = one_launch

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

    def run(
        self,
        addresses: list[int],
        parameters: Parameters,
        operands: Sequence[Any],
        hand_back: Callable[[Any], Any] | None = None,
    ) -> list[Any]:
        """Take the inputs' and outs' addresses. Give the new arrays, or a function's result."""
        bound, numbers = self._bound
        if bound != parameters:
            call, numbers = self.resolve(parameters)
            if call is not self:
                return call.run(addresses, parameters, operands, hand_back)
        stream = self._stream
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
            is_captured = self._is_captured and self._is_captured()
            if is_captured or self._other_streams or self._lends_constants:
                self._launch_with_care(addresses, numbers, [*operands, *results])
            else:
                self._launch(addresses, numbers)
        finally:
            if stream and previous:
                stream.gpu.restore(previous)
        if hand_back:
            results = [*map(hand_back, results)]
        return [self.rebuild(results, parameters)] if self.rebuild else results

    def _launch_with_care(self, addresses: list[int], numbers: Numbers, arrays: list[Any]) -> None:
        """Between other streams, on a lent one, or into the user's CUDA graph."""
        stream, others = self._stream, self._other_streams
        assert stream
        for other in others:
            stream.wait(other)
        try:
            if stream.is_capturing():
                others = [other for other in others if other.is_capturing()]
                arena = self._launch_steps(addresses, numbers)
                ours = [each for each in arrays if isinstance(each, Tensor)]
                stream.keep_until_done(
                    (self.plan, self.constants, ours, None if self._arena_is_reserved else arena)
                )
            else:
                self._launch(addresses, numbers)
                if self._lends_constants:
                    stream.gpu.release_unused()
                    stream.keep_until_done(self.constants)
        finally:
            for other in others:  # An array's memory is freed on its own stream.
                other.wait(stream)

    def _launch(self, addresses: list[int], numbers: Numbers) -> None:
        stream = self._stream
        try:
            if (
                self._replays
                and stream
                and replay.try_to_run(self, self.plan, stream, addresses, numbers)
            ):
                return
            self._launch_steps(addresses, numbers)
        except Exception as error:
            _add_advice(error, self.plan)
            raise

    def _launch_steps(self, addresses: list[int], numbers: Numbers) -> object:
        """Gives the arena, which may be freed at once: memory is reused only in stream order."""
        arena, arena_address = self._allocate_arena() if self._allocate_arena else (None, 0)
        addresses.append(arena_address)
        if self.site.options.debug:
            run_checked(self.plan, addresses, numbers, self._stream)
        elif self.site.options.is_profiled:
            this_thread.profile.run(self.plan, addresses, numbers, self._stream)
        else:
            self.plan.run(addresses, numbers, self._stream)
        return arena


def _outlast_work(stream: Stream, constants: list[Tensor]) -> None:
    if stream.gpu.is_running():
        stream.keep_until_done(constants)


def _add_advice(error: Exception, plan: Plan) -> None:
    """Each library has a class of its own for a full device, which its users catch."""
    if type(error).__name__ == "OutOfMemoryError":
        advice = dict.fromkeys(step.kernel.workspace_advice for step in plan.steps)
        error.args = (" ".join(filter(None, [str(error), *advice])),)
