"""What the ctypes bindings share: a table of C functions, loaded at first use."""

import ctypes
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from oprt.errors import DeviceError, Unsupported


class CLibrary:
    """`library.Name(...)` calls the C function `<prefix>Name`, and checks its status."""

    def __init__(
        self, name: str, signatures: Mapping[str, Sequence[Any]], declines: Callable[[int], bool]
    ) -> None:
        self.name, self.signatures, self._declines = name, signatures, declines

    def __getattr__(self, function_name: str) -> Any:
        if function_name not in self.signatures:
            raise AttributeError(function_name)
        function = self.load()[self.name + function_name]
        function.argtypes, function.errcheck = self.signatures[function_name], self._check
        setattr(self, function_name, function)
        return function

    def load(self) -> Any:
        from oprt.cuda import libraries

        try:
            library = libraries.load(self.name)
            libraries.require_generation(
                self.name, library[f"{self.name}GetCudartVersion"]() // 1000
            )
        except DeviceError as error:
            raise Unsupported(str(error)) from None
        return library

    def _check(self, status: int, function: Any, arguments: Any) -> int:
        if status:
            kind = Unsupported if self._declines(status) else DeviceError
            raise kind(f"{function.__name__} returned status {status}")
        return status

    def create(self, create: str, destroy: str, *arguments: Any) -> ctypes.c_void_p:
        """A handle or descriptor that is destroyed when the last reference to it goes."""
        handle = ctypes.c_void_p()
        getattr(self, create)(ctypes.byref(handle), *arguments)
        weakref.finalize(handle, getattr(self, destroy), handle.value).atexit = False
        return handle
