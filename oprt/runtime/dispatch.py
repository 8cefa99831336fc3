"""From a program and its operands to a prepared call.

The usual call has arrays that show their stream and allocator, all on one device. It takes one
look-up. Any other operand is first seen as a tensor or uploaded, and then takes the same path.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from oprt import settings
from oprt.arrays.devices import CPU, chosen_device, chosen_stream, default_device, device_name
from oprt.arrays.library import Library, NativeLibrary
from oprt.arrays.lookup import HOST, TENSORS, describers, library_of, note_write
from oprt.arrays.tensor import moved
from oprt.backends.registry import get_backend
from oprt.caching import BoundedCache
from oprt.errors import ArgumentTypeError, ArgumentValueError, DeviceError
from oprt.graph import registry
from oprt.planner.explanation import Explanation
from oprt.runtime import bridge, derived
from oprt.runtime.call import Call
from oprt.runtime.overlap import OverlapCheck, require_fit
from oprt.runtime.program import NUMBERS, Program
from oprt.runtime.replay import replays
from oprt.runtime.site import Site, naming, plans, traces

if TYPE_CHECKING:
    from oprt.cuda.streams import Stream

FINISHED_STREAMS_KEPT = 4  # Some are only a wrapper's, and come back.

_calls: BoundedCache[Any, Call] = BoundedCache(1024)
# Not a WeakSet, which cannot be listed while another thread adds to it.
_with_last_call: weakref.WeakKeyDictionary[Program, None] = weakref.WeakKeyDictionary()


def _forget_last_calls() -> None:
    for reference in _with_last_call.keyrefs():
        if program := reference():
            program.last_call = Program.last_call


def forget_plans() -> None:
    for cache in (_calls, plans, traces, replays, derived.programs):
        cache.clear()
    _forget_last_calls()


def forget_streams(streams: set[Stream]) -> None:
    if not streams:
        return
    stale = {key: call for key, call in _calls.copy().items() if call.streams & streams}
    _calls.drop(stale.__contains__)
    replays.drop(lambda call: bool(call.streams & streams))
    _forget_last_calls()
    for call in stale.values():
        call.repeat = None  # It refers to its call, which would wait for the garbage collector.


def _new_call(key: Any, site: Site) -> Call:
    if site.stream and site.stream.gpu.has_new_stream:
        finished = site.stream.gpu.finished_streams()
        if len(finished) > FINISHED_STREAMS_KEPT:
            forget_streams(finished)
    return _calls.add(key, Call(site))


def forget_programs(programs: Iterable[Program]) -> None:
    gone = set(programs)
    for program in gone:
        program.last_call = Program.last_call
    for cache in (_calls, plans, traces, derived.programs):
        cache.drop(lambda key: key[0].root in gone)
    replays.drop(lambda call: call.site.program.root in gone)


registry.on_change.append(forget_plans)
os.register_at_fork(after_in_child=forget_plans)


def run(program: Program, operands: Sequence[Any], device: Any, outs: Sequence[Any]) -> Any:
    options = settings.this_thread.options
    key: list[Any] = [program, device, len(outs), options]
    addresses, parameters, arrays = [], [], (*operands, *outs) if outs else operands
    try:
        for operand in arrays:
            kind = type(operand)
            if kind in NUMBERS:
                key.append(kind)
                parameters.append(operand)
            else:
                description, address = describers[kind](operand)
                key.append(description)
                addresses.append(address)
        call = _calls.get(tuple(key))
    except Exception:  # An operand of another kind, or a bad one, whose error comes below.
        key, call = [], None
    if call is None and not (outs or program.is_derived):
        needs_torch, autocast = bridge.needs_of(operands)
        if autocast:
            program = derived.Autocast.of(program, autocast)
        if needs_torch:
            from oprt.runtime.bridge import eager

            return eager.run(program, operands, device)
    try:
        if call is None:
            staged = Staged(program, operands, device, outs)
            if not (key and addresses and staged.is_native):
                return staged.run()
            call = _new_call(tuple(key), staged.site)
            if device is None and not (outs or program.is_derived) and staged.has_one_library:
                call.learn_to_repeat(operands)
                _with_last_call[program] = None
        if repeat := call.repeat:
            program.last_call = options, repeat
        results = call.run(addresses, parameters, arrays)
    except DeviceError as error:
        if not str(error).startswith((program.name, "step ")):
            error.within(program.name)
        raise
    for out in outs:
        note_write(out)
    return outs or results


def explain(
    program: Program, operands: Sequence[Any], device: Any, outs: Sequence[Any]
) -> Explanation:
    with bridge.without_gradients():
        staged = Staged(program, operands, device, outs)
    call, _ = staged.call().resolve(staged.parameters)
    return Explanation.of(call.plan, staged.site.device)


class Staged:
    """A call's operands, checked, and seen as tensors on the device where it runs."""

    def __init__(
        self, program: Program, operands: Sequence[Any], device: Any, outs: Sequence[Any]
    ) -> None:
        self._program, self._outs = program, outs
        with naming(program):
            operands = program.normalised(operands)
            self.parameters = [operand for operand in operands if type(operand) in NUMBERS]
            arrays = [operand for operand in operands if type(operand) not in NUMBERS]
            self._input_count = len(arrays)
            self._libraries = [*map(library_of, arrays), *map(_library_of_out, outs)]
            self._views = [
                lib.view(x) for lib, x in zip(self._libraries, [*arrays, *outs], strict=True)
            ]
            self._kind, place = self._settle(device)
        library = self._kind if isinstance(self._kind, NativeLibrary) else TENSORS
        self.has_one_library = len(set(map(type, self._libraries))) == 1
        self.is_native = all(isinstance(each, NativeLibrary) for each in self._libraries)
        stream = chosen_stream(place) or library.current_stream(place)
        self._tensors = [moved(view, place, stream) for view in self._views[: self._input_count]]
        # A result bound for host memory is computed on the device, and then brought back.
        self._brings_back = any(view.device != place for view in self._views[self._input_count :])
        if not self._brings_back:
            self._tensors += self._views[self._input_count :]
        tensors = iter(self._tensors)
        types = [type(x) if type(x) in NUMBERS else next(tensors) for x in operands]
        self.site = Site(
            program, types, list(tensors), library, place, settings.this_thread.options
        )

    def _settle(self, device: Any) -> tuple[Library, str]:
        """The library whose kind of array comes back, and the device."""
        pairs = zip(self._libraries, self._views, strict=True)
        residents = [(library, view.device) for library, view in pairs if library is not HOST]
        asked = None if device is None else device_name(device)
        if not residents:
            return HOST, asked or self._device_for_host_data()
        library, place = residents[0]
        if others := [other for _, other in residents if other != place]:
            raise ArgumentValueError(
                f"got arrays on both {place} and {others[0]}. Move one of them."
            )
        if asked not in (None, place):
            raise ArgumentValueError(
                f"device={device!r}, but an array is on {place} and runs there. Move it first."
            )
        if place != CPU and HOST in self._libraries[self._input_count :]:
            raise ArgumentValueError(f"out is on the cpu, but the inputs are on {place}.")
        return library, place

    def _device_for_host_data(self) -> str:
        backend = self._program.backend
        if backend is None or chosen_device():
            return default_device()
        return CPU if get_backend(backend).device_type == CPU else "cuda:0"

    def call(self) -> Call:
        site = self.site
        key = (
            site.program,
            site.types,
            site.outs,
            site.device,
            site.library,
            site.options,
            site.own_stream,
            site.homes,
        )
        return _calls.get(key) or _new_call(key, site)

    def run(self) -> Any:
        call, out_views = self.call(), self._views[self._input_count :]
        if self._brings_back:
            with naming(self._program):
                specs = [view._spec for view in self._views]
                require_fit(specs[self._input_count :], call.graph)
                OverlapCheck(specs, len(out_views), call.graph)(
                    [view._address for view in self._views]
                )
        addresses = [tensor._address for tensor in self._tensors]
        if not self._outs:
            return call.run(addresses, self.parameters, self._tensors, self._kind.hand_back)
        results = call.run(addresses, self.parameters, self._tensors)
        for at, (out, library) in enumerate(
            zip(self._outs, self._libraries[self._input_count :], strict=True)
        ):
            if self._brings_back:
                out[...] = results[at].numpy()
            else:
                library.finish_write(out, out_views[at])
            note_write(out)
        return self._outs


def _library_of_out(out: Any) -> Library:
    library = library_of(out)
    if library is HOST and not isinstance(out, np.ndarray):
        raise ArgumentTypeError(f"out must be an array, got {type(out).__name__}.")
    return library
