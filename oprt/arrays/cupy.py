"""CuPy arrays. This module is loaded only once one has been seen."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import cupy

from oprt import cuda
from oprt.arrays.library import Allocator, NativeLibrary, foreign_spec
from oprt.arrays.tensor import Tensor
from oprt.cuda.handles import handle_and_owner, stream_key
from oprt.dtypes import as_dtype
from oprt.specs import ArraySpec

if TYPE_CHECKING:
    from oprt.cuda.streams import Stream


class CupyLibrary(NativeLibrary):
    @staticmethod
    def describe(array: Any) -> tuple[Hashable, int]:
        memory = array.data
        address, index = memory.ptr, memory.device_id
        stream = stream_key(cupy.cuda.get_current_stream(index).ptr)
        return (array.shape, array.strides, array.dtype, index, address & 15, stream), address

    def view(self, array: Any) -> Tensor:
        address, device = array.data.ptr, f"cuda:{array.device.id}"
        spec = foreign_spec(address, array.shape, as_dtype(array.dtype), array.strides, device)
        return Tensor(address, spec, array, self.current_stream(device))

    def current_stream(self, device: str) -> Stream:
        gpu = cuda.gpu(device)
        return gpu.stream(*handle_and_owner(cupy.cuda.get_current_stream(gpu.index)))

    def allocator(self, spec: ArraySpec, stream: Stream | None) -> Allocator:
        shape, dtype = spec.shape, spec.dtype.numpy
        size = math.prod(shape) * dtype.itemsize
        strides = tuple(stride * dtype.itemsize for stride in spec.strides)

        def allocate() -> tuple[Any, int]:
            if not size:
                return cupy.empty(shape, dtype), 0
            memory = cupy.cuda.alloc(size)
            return cupy.ndarray(shape, dtype, memory, strides), memory.ptr

        return allocate
