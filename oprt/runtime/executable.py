"""A program, planned for one signature. Running it is an allocation and a launch."""

from __future__ import annotations

import abc
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from oprt.arrays.library import Allocator, NativeLibrary, Recogniser
from oprt.arrays.lookup import TENSORS, note_writes
from oprt.arrays.tensor import Tensor
from oprt.backends.contract import Kernel
from oprt.cuda.handles import LEGACY_STREAM
from oprt.dtypes import DType
from oprt.errors import OprtError, prefix_errors
from oprt.graph.ir import Parameters, Scalar
from oprt.graph.primitives import read_as
from oprt.picking import picker
from oprt.planner.plan import Numbers, Plan, VetoError
from oprt.planner.steps import Offer
from oprt.runtime import cuda_graphs, stepwise
from oprt.runtime.debug import run_checked
from oprt.runtime.overlap import OverlapCheck
from oprt.runtime.signature import Signature, Vetoes
from oprt.runtime.targets import TargetCheck
from oprt.settings import this_thread
from oprt.specs import ArraySpec

if TYPE_CHECKING:
    from oprt.cuda.streams import Stream


class Runnable(abc.ABC):
    """What is kept for one signature: an executable, or a framework's wrapper of one."""

    is_reusable = True  # Whether it may serve a later call of the same description.
    streams: set[Stream | None]
    recognise: Recogniser  # Once it has learnt to.

    def __init__(self, library: NativeLibrary, types: Sequence[object]) -> None:
        """`types` has each number's class, and anything else for each array."""
        self._library = library
        self._numbers = {at: kind for at, kind in enumerate(types) if isinstance(kind, type)}
        self._numbers_in = picker(list(self._numbers))
        self._arrays_in = picker([at for at in range(len(types)) if at not in self._numbers])

    def learn_to_recognise(self, operands: Sequence[Any]) -> bool:
        """Most calls are like an earlier one, and that is quicker to confirm than to describe."""
        if hasattr(self, "recognise") and self.recognise(operands):
            return True
        numbers, arrays_in = list(self._numbers.items()), self._arrays_in
        if not (recognise_arrays := self._library.recogniser(arrays_in(operands))):
            return False

        def recognise(operands: Sequence[Any]) -> list[int] | None:
            for at, kind in numbers:
                if type(operands[at]) is not kind:
                    return None
            return recognise_arrays(arrays_in(operands))

        self.recognise = recognise if numbers else recognise_arrays
        return True

    @abc.abstractmethod
    def run(self, addresses: list[int], operands: Sequence[Any]) -> list[Any]:
        """Take the inputs' and outs' addresses. Give the new arrays, or a function's result."""


class Executable(Runnable):
    def __init__(self, signature: Signature, vetoes: Vetoes = ()) -> None:
        super().__init__(signature.library, signature.types)
        self.signature, self._vetoes = signature, vetoes
        traced, self.plan = signature.prepare(vetoes)
        self.constants = traced.constants
        self.traced, self.graph, self.rebuild = traced, traced.graph, traced.rebuild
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

        def allocator_of_size(size: int) -> Allocator:
            return owner.allocator(ArraySpec((size,), DType.uint8, (1,), signature.device), stream)

        self._allocate_arena = allocator_of_size(size) if size else None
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
        self._fallbacks: dict[Offer, Executable] = {}
        is_plain = len(self._allocators) == 1 and not (self._other_streams or self.constants)
        is_watched = signature.options.is_profiled or signature.options.debug
        # With one GPU, no other's context can be current.
        is_direct = (
            is_plain and stream and stream.gpu.is_alone and not (is_watched or traced.targets)
        )
        self._sole_launch = self.plan.sole_launch if is_direct else None
        self._scalars_in = self._scalar_picker() if self._sole_launch else None
        replays = signature.program.replays and cuda_graphs.suits(self.plan, signature.options)
        is_replayed = replays and stream and not is_watched
        self._replay = cuda_graphs.Replay(self.plan, stream) if stream and is_replayed else None
        self._stepwise = None
        needs_arena = is_replayed or is_watched or signature.outs
        if owner.allocates_quickly and not needs_arena and stepwise.suits(self.plan):
            arrays = self._arrays_in(range(len(signature.types)))
            self._stepwise = stepwise.Stepwise(
                self.plan, arrays, self._allocators, allocator_of_size
            )

    def _scalar_picker(self) -> Callable[[Parameters], Sequence[Any]] | None:
        """In place of `Plan.bind`, if the kernel takes the call's floats just as they are.

        One with no `check` refuses none, and rounds them as it packs its arguments.
        """
        (step,), count = self.plan.steps, len(self._numbers)
        places = {
            read_as(Scalar.parameter(at, float), dtype).key: at
            for at, kind in enumerate(self._numbers.values())
            for dtype in (DType.float32, DType.float64)
            if kind is float
        }
        scalars = step.kernel.scalars
        is_computed = any(each.varies and each.key not in places for each in scalars)
        is_checked = self.graph.checks or type(step.kernel).check is not Kernel.check
        if not places or is_computed or is_checked:
            return None
        pick = picker([places.get(each.key, at) for at, each in enumerate(scalars, count)])
        if all(each.varies for each in scalars):
            return pick
        with np.errstate(all="ignore"):
            fixed = tuple(None if each.varies else each.evaluate(()) for each in scalars)
        return lambda parameters: pick((*parameters, *fixed))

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
        operands: Sequence[Any],
        hand_back: Callable[[Any], Any] | None = None,
    ) -> list[Any]:
        parameters = tuple(self._numbers_in(operands)) if self._numbers else ()
        bound, numbers = self._bound
        if (
            (launch := self._sole_launch)
            and not hand_back
            and (self._scalars_in or bound == parameters)
        ):
            try:
                if not (self._is_captured and self._is_captured()):
                    scalars = self._scalars_in(parameters) if self._scalars_in else numbers[0]
                    array, address = self._allocators[0]()
                    launch(addresses, (address,), scalars, 0, self._stream)
                    return [self.rebuild([array], parameters) if self.rebuild else array]
            except Exception:  # Such as a thread with no context. Below, it is mended or reported.
                pass
        if bound != parameters:
            able, numbers = self.resolve(parameters)
            if able is not self:
                return able.run(addresses, operands, hand_back)
        stream = self._stream
        if self.overlap:
            with prefix_errors(self.signature.program.name):
                self.overlap(addresses)
        previous = stream.gpu.activate() if stream else 0
        try:
            addresses = self._constant_addresses + addresses
            is_captured = self._is_captured and self._is_captured()
            if is_captured or self._other_streams or self._lends_constants:
                results = self._allocate_results(addresses)
                self._launch_and_retain(addresses, numbers, [*operands, *results])
            elif self._stepwise:
                results = self._stepwise.run(addresses, operands, numbers, stream)
            else:
                results = self._allocate_results(addresses)
                self._launch(addresses, numbers)
        except Exception as error:
            _add_advice(error, self.plan)
            raise
        finally:
            if stream and previous:
                stream.gpu.restore(previous)
        if hand_back:
            results = [*map(hand_back, results)]
        return [self.rebuild(results, parameters)] if self.rebuild else results

    def _allocate_results(self, addresses: list[int]) -> list[Any]:
        results = []
        for make in self._allocators:
            array, address = make()
            results.append(array)
            addresses.append(address)
        return results

    def _launch_and_retain(self, addresses: list[int], numbers: Numbers, arrays: list[Any]) -> None:
        """In order with the other streams. A lent stream or a capture keeps what it reads alive."""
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
        if not (self._replay and self._replay.try_to_run(addresses, numbers)):
            self._launch_steps(addresses, numbers)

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


class MutatingExecutable(Executable):
    """Of a function with `mutates`. A class of its own, so that no other call pays for it."""

    def __init__(self, signature: Signature) -> None:
        super().__init__(signature)
        self._check = TargetCheck(signature.inputs, self.traced.targets, self.traced.closed_over)
        arrays = self._arrays_in(range(len(signature.types)))
        self._targets_in = picker([arrays[at] for at in self.traced.targets])

    def run(
        self,
        addresses: list[int],
        operands: Sequence[Any],
        hand_back: Callable[[Any], Any] | None = None,
    ) -> list[Any]:
        try:
            self._check(addresses)
        except OprtError as error:
            error.within(self.signature.program.name)
            raise
        results = super().run(addresses, operands, hand_back)
        note_writes(self._targets_in(operands))
        return results


def _outlast_work(stream: Stream, constants: list[Tensor]) -> None:
    if stream.gpu.is_running():
        stream.keep_until_done(constants)


def _add_advice(error: Exception, plan: Plan) -> None:
    """Each library has a class of its own for a full device, which its users catch."""
    if type(error).__name__ == "OutOfMemoryError":
        advice = dict.fromkeys(step.kernel.workspace_advice for step in plan.steps)
        error.args = (" ".join(filter(None, [str(error), *advice])),)
