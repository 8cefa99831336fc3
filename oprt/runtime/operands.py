"""A call's operands, checked, and seen as tensors on the device where it runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from oprt.arrays.devices import CPU, chosen_device, chosen_stream, default_device, device_name
from oprt.arrays.library import Library, NativeLibrary
from oprt.arrays.lookup import HOST, TENSORS, library_of, note_write
from oprt.arrays.tensor import moved
from oprt.backends.registry import get_backend
from oprt.errors import ArgumentTypeError, ArgumentValueError, prefix_errors
from oprt.runtime.executable import Executable
from oprt.runtime.overlap import OverlapCheck, require_fit
from oprt.runtime.program import NUMBERS, Program, Traced
from oprt.runtime.signature import Signature
from oprt.runtime.targets import TargetCheck, memory_of, require_writable
from oprt.settings import this_thread


class Operands:
    def __init__(
        self, program: Program, operands: Sequence[Any], device: Any, outs: Sequence[Any]
    ) -> None:
        self._program, self._outs = program, outs
        with prefix_errors(program.name):
            operands = program.normalised(operands)
            self.parameters = tuple(operand for operand in operands if type(operand) in NUMBERS)
            self._arrays = arrays = [
                operand for operand in operands if type(operand) not in NUMBERS
            ]
            self._input_count = len(arrays)
            self._libraries = [*map(library_of, arrays), *map(_library_of_target, outs)]
            self._views = [
                lib.view(x) for lib, x in zip(self._libraries, [*arrays, *outs], strict=True)
            ]
            self._kind, place = self._settle(device)
        library = self._kind if isinstance(self._kind, NativeLibrary) else TENSORS
        self.are_native = all(isinstance(each, NativeLibrary) for each in self._libraries)
        stream = chosen_stream(place) or library.current_stream(place)
        self._tensors = [moved(view, place, stream) for view in self._views[: self._input_count]]
        # A result bound for host memory is computed on the device, and then brought back.
        self._brings_back = any(view.device != place for view in self._views[self._input_count :])
        if not self._brings_back:
            self._tensors += self._views[self._input_count :]
        tensors = iter(self._tensors)
        inputs = [x if type(x) in NUMBERS else next(tensors) for x in operands]
        own_outs = list(tensors)
        self.as_tensors = [*inputs, *own_outs]
        types = [type(x) if type(x) in NUMBERS else x for x in inputs]
        self.signature = Signature(program, types, own_outs, library, place, this_thread.options)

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

    def check_targets(self, traced: Traced) -> None:
        """On the caller's own arrays, of which an executable may see only copies."""
        if not traced.targets:
            return
        with prefix_errors(self._program.name):
            for at, name in traced.targets.items():
                _library_of_target(self._arrays[at], name)
            addresses, specs = zip(*map(memory_of, self._arrays, self._views), strict=True)
            require_writable(specs, traced.targets)
            TargetCheck(specs, traced.targets, traced.closed_over)(addresses)

    def run(self, executable: Executable) -> Any:
        """For operands that cannot be used as they are."""
        out_views = self._views[self._input_count :]
        if self._brings_back:
            with prefix_errors(self._program.name):
                specs = [view._spec for view in self._views]
                require_fit(specs[self._input_count :], executable.graph)
                OverlapCheck(specs, len(out_views), executable.graph)(
                    [view._address for view in self._views]
                )
        addresses = [tensor._address for tensor in self._tensors]
        if not self._outs:
            self.check_targets(executable.traced)
            results = executable.run(addresses, self.as_tensors, self._kind.hand_back)
            for at in executable.traced.targets:
                if self._tensors[at] is not self._views[at]:  # Host data, written on a GPU.
                    self._views[at].numpy()[...] = self._tensors[at].numpy()
                self._libraries[at].finish_write(self._arrays[at], self._views[at])
            return results
        results = executable.run(addresses, self.as_tensors)
        for at, (out, library) in enumerate(
            zip(self._outs, self._libraries[self._input_count :], strict=True)
        ):
            if self._brings_back:
                out[...] = results[at].numpy()
            else:
                library.finish_write(out, out_views[at])
            note_write(out)
        return self._outs


def _library_of_target(out: Any, name: str = "out") -> Library:
    library = library_of(out)
    if library is HOST and not isinstance(out, np.ndarray):
        raise ArgumentTypeError(f"{name} must be an array, got {type(out).__name__}.")
    return library
