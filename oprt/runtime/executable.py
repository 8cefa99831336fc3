"""A program, planned for one signature. Running it is an allocation and a launch."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from oprt.arrays.library import Recogniser
from oprt.arrays.lookup import TENSORS
from oprt.arrays.tensor import Tensor
from oprt.cuda.handles import LEGACY_STREAM
from oprt.dtypes import DType
from oprt.graph.ir import Parameters
from oprt.picking import picker
from oprt.planner.plan import Numbers, Plan, VetoError
from oprt.planner.steps import Offer
from oprt.runtime import cuda_graphs
from oprt.runtime.debug import run_checked
from oprt.runtime.overlap import OverlapCheck
from oprt.runtime.program import NUMBERS, naming
from oprt.runtime.signature import Signature, Vetoes
from oprt.settings import this_thread
from oprt.specs import ArraySpec

if TYPE_CHECKING:
    from oprt.cuda.streams import Stream


class Executable:
    def __init__(self, signature: Signature, vetoes: Vetoes = ()) -> None:
        self.signature, self._vetoes = signature, vetoes
        traced, self.plan = signature.prepare(vetoes)
        self.constants = traced.constants
        self.graph, self.rebuild = traced.graph, traced.rebuild
        self._stream = stream = signature.stream
        self.overlap = (
            OverlapCheck([*signature.inputs, *signature.outs], len(signature.outs), self.graph)
            if signature.outs
            else None
        )

        results = [] if signature.outs else self.plan.outputs
        specs = [ArraySpec(v.shape, v.dtype, strides, signature.device) for v, strides in results]
        self._allocators = [
            signature.library.allocator(spec, signature.own_stream) for spec in specs
        ]
        size = self.plan.arena_bytes
        # It is freed as soon as the launches are queued, so it must belong to their stream.
        owner = signature.library if stream is signature.own_stream else TENSORS
        arena = ArraySpec((size,), DType.uint8, (1,), signature.device)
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
        self.streams = {*signature.homes, signature.own_stream, stream}
        self._other_streams = [each for each in self.streams if each and each is not stream]
        self._bound: tuple[Parameters | None, Numbers] = (None, [])
        self.recognise: Recogniser | None = None
        self._fallbacks: dict[Offer, Executable] = {}
        is_plain = len(self._allocators) == 1 and not (self._other_streams or self.constants)
        is_watched = signature.options.is_profiled or signature.options.debug
        # With one GPU, no other's context can be current.
        is_direct = is_plain and stream and stream.gpu.is_alone and not is_watched
        self._sole_launch = self.plan.sole_launch if is_direct else None
        replays = signature.program.replays and cuda_graphs.suits(self.plan, signature.options)
        is_replayed = replays and stream and not is_watched
        self._replay = cuda_graphs.Replay(self.plan, stream) if stream and is_replayed else None

    def learn_to_recognise(self, operands: Sequence[Any]) -> None:
        """Most calls are like the one before, and that is quicker to confirm than to describe."""
        numbers = [at for at, operand in enumerate(operands) if type(operand) in NUMBERS]
        self._arrays_in = picker([at for at in range(len(operands)) if at not in numbers])
        self._numbers_in = picker(numbers)
        self._number_types = [type(operands[at]) for at in numbers]
        self.recognise = self.signature.library.recogniser(self._arrays_in(operands))

    def run_if_alike(self, operands: Sequence[Any]) -> list[Any] | None:
        """The fast path. It gives None for operands that are not just like those it has learnt."""
        arrays, parameters = operands, ()
        if self._number_types:
            arrays, parameters = self._arrays_in(operands), tuple(self._numbers_in(operands))
            if [*map(type, parameters)] != self._number_types:
                return None
        if not (addresses := self.recognise(arrays)):  # type: ignore[misc]
            return None
        bound, numbers = self._bound
        if self._sole_launch and bound == parameters:
            try:
                if not (self._is_captured and self._is_captured()):
                    array, address = self._allocators[0]()
                    self._sole_launch(addresses, (address,), numbers[0], 0, self._stream)
                    return [self.rebuild([array], parameters) if self.rebuild else array]
            except Exception:  # Such as a thread with no context. `run` mends or reports it.
                pass
        return self.run(addresses, parameters, operands)

    def resolve(self, parameters: Parameters) -> tuple[Executable, Numbers]:
        """The one that can take these numbers, which is this one unless a kernel refuses them."""
        try:
            numbers = self.plan.bind(parameters)
        except VetoError as veto:
            offer, reason = veto.offer, veto.reason
        else:
            # 0.0 equals -0.0, so a zero is never recognised as the last call's.
            self._bound = (None if 0 in parameters else parameters), numbers
            return self, numbers
        if offer not in self._fallbacks:
            self._fallbacks[offer] = Executable(self.signature, (*self._vetoes, (offer, reason)))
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
            able, numbers = self.resolve(parameters)
            if able is not self:
                return able.run(addresses, parameters, operands, hand_back)
        stream = self._stream
        if self.overlap:
            with naming(self.signature.program):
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
        try:
            if not (self._replay and self._replay.try_to_run(addresses, numbers)):
                self._launch_steps(addresses, numbers)
        except Exception as error:
            _add_advice(error, self.plan)
            raise

    def _launch_steps(self, addresses: list[int], numbers: Numbers) -> object:
        """Gives the arena, which may be freed at once: memory is reused only in stream order."""
        arena, arena_address = self._allocate_arena() if self._allocate_arena else (None, 0)
        addresses.append(arena_address)
        if self.signature.options.debug:
            run_checked(self.plan, addresses, numbers, self._stream)
        elif self.signature.options.is_profiled:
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
