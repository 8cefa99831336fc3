"""Which library an array belongs to. No library is imported before its user has done so."""

import sys
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from oprt.arrays.guests import CudaInterfaceLibrary, DLPackLibrary, HostLibrary, JaxLibrary
from oprt.arrays.library import Library, NativeLibrary, TensorLibrary
from oprt.arrays.tensor import Tensor
from oprt.caching import BoundedCache
from oprt.errors import ArgumentTypeError
from oprt.graph.ir import Value

TENSORS = TensorLibrary()
HOST = HostLibrary()

describers: BoundedCache[type, Callable[[Any], tuple[Hashable, int]]] = BoundedCache(256)
_native: BoundedCache[type, NativeLibrary] = BoundedCache(256)


def library_of(array: Any) -> Library:
    if isinstance(array, np.ndarray):
        return HOST
    if native := _native.get(type(array)):
        return native
    if native := _find_native(array):
        describers.add(type(array), native.describe)
        return _native.add(type(array), native)
    if isinstance(array, Value):
        raise ArgumentTypeError(f"the traced value {array!r} was used after its function returned.")
    if _is_instance(array, "jax", "Array"):
        return JaxLibrary()
    if hasattr(array, "__dlpack_device__"):
        return DLPackLibrary()
    return CudaInterfaceLibrary() if hasattr(array, "__cuda_array_interface__") else HOST


def _find_native(array: Any) -> NativeLibrary | None:
    if isinstance(array, Tensor):
        return TENSORS
    if _is_instance(array, "torch", "Tensor"):
        from oprt.arrays.torch import TorchLibrary

        return TorchLibrary()
    if _is_instance(array, "cupy", "ndarray"):
        from oprt.arrays.cupy import CupyLibrary

        return CupyLibrary()
    return None


def _is_instance(array: Any, module: str, kind: str) -> bool:
    return isinstance(array, getattr(sys.modules.get(module), kind, ()))
