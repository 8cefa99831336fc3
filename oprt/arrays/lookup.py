"""Which library an array belongs to. No library is imported before its user has done so."""

import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from oprt.arrays.library import Library, NativeLibrary, TensorLibrary
from oprt.arrays.protocols import CudaInterfaceLibrary, DLPackLibrary, HostLibrary, JaxLibrary
from oprt.arrays.tensor import Tensor
from oprt.caching import BoundedCache
from oprt.errors import ArgumentTypeError
from oprt.graph.ir import Value

TENSORS = TensorLibrary()
HOST = HostLibrary()


class _Describers(BoundedCache[type, Callable[[Any], tuple[Hashable, int]]]):
    """Of the native libraries' array types. Any other type is missing."""

    def __missing__(self, kind: type) -> Callable[[Any], tuple[Hashable, int]]:
        if (native := _find_native(kind)) is None:
            raise KeyError(kind)
        return self.add(kind, native.describe)


describers = _Describers(256)
_native: BoundedCache[type, NativeLibrary] = BoundedCache(256)


def library_of(array: Any) -> Library:
    if isinstance(array, np.ndarray):
        return HOST
    if native := _native.get(type(array)):
        return native
    if native := _find_native(type(array)):
        return _native.add(type(array), native)
    if isinstance(array, Value):
        raise ArgumentTypeError(f"the traced value {array!r} was used after its function returned.")
    if isinstance(array, _class_in("jax", "Array")):
        return JaxLibrary()
    if hasattr(array, "__dlpack_device__"):
        return DLPackLibrary()
    return CudaInterfaceLibrary() if hasattr(array, "__cuda_array_interface__") else HOST


def note_write(array: Any) -> None:
    """Tell the library whose memory it is, which for a tensor of ours may be another."""
    array = array._owner if isinstance(array, Tensor) else array
    if native := _native.get(type(array)):
        native.note_write(array)


def note_writes(arrays: Sequence[Any]) -> None:
    """The same for many, as an optimizer has, with one call to each library."""
    for kind in (kinds := set(map(type, arrays))):
        alike: Any = arrays if len(kinds) == 1 else [x for x in arrays if type(x) is kind]
        if issubclass(kind, Tensor):
            note_writes([x._owner for x in alike])
        elif native := _native.get(kind):
            native.note_write(*alike)


def libraries_in_use() -> list[NativeLibrary]:
    """Those that have started CUDA, or can do so at no cost."""
    torch = sys.modules.get("torch")
    kinds = [torch.Tensor] if torch and torch.cuda.is_initialized() else []
    kinds += [sys.modules["cupy"].ndarray] if "cupy" in sys.modules else []
    return [TENSORS, *filter(None, map(_find_native, kinds))]


def _find_native(kind: type) -> NativeLibrary | None:
    if issubclass(kind, Tensor):
        return TENSORS
    if issubclass(kind, _class_in("torch", "Tensor")):
        from oprt.arrays.torch import TorchLibrary

        return TorchLibrary()
    if issubclass(kind, _class_in("cupy", "ndarray")):
        from oprt.arrays.cupy import CupyLibrary

        return CupyLibrary()
    return None


def _class_in(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, ())
