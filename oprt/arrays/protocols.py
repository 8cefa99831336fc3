"""Arrays that show no stream or allocator: host data, JAX, and the interchange protocols."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from oprt import cuda
from oprt.arrays import dlpack
from oprt.arrays.devices import current_stream
from oprt.arrays.library import Library, foreign_spec
from oprt.arrays.tensor import Tensor, from_numpy
from oprt.dtypes import as_dtype
from oprt.errors import ArgumentTypeError, ArgumentValueError
from oprt.layout import checked_shape

if TYPE_CHECKING:
    from oprt.cuda.streams import Stream


class HostLibrary(Library):
    """NumPy arrays, and all that NumPy can read. They have no device of their own."""

    def view(self, array: Any) -> Tensor:
        if isinstance(array, np.ndarray) and hasattr(array, "mask"):
            raise ArgumentTypeError("a masked array would lose its mask. Pass x.filled(...).")
        try:
            plain = np.asarray(array)
        except (ValueError, TypeError, RuntimeError) as error:
            raise ArgumentValueError(
                f"cannot read {type(array).__name__} as an array: {error}"
            ) from None
        if plain.dtype.kind in "OSU" and not isinstance(array, np.ndarray):
            raise ArgumentTypeError(f"needs an array of numbers, got {array!r:.60}.")
        checked_shape(plain.shape)
        dtype = as_dtype(plain.dtype.name)
        if not (plain.dtype.isnative and plain.flags.aligned):
            writable = plain.flags.writeable
            plain = plain.astype(dtype.numpy)
            plain.flags.writeable = writable
        return from_numpy(plain, dtype)

    def hand_back(self, result: Tensor) -> Any:
        return result.numpy()

    def finish_write(self, array: Any, view: Tensor) -> None:
        if view._address != array.ctypes.data:  # `view` had to be a copy.
            array[...] = view.numpy()


class _Loan:
    """Keeps a producer's memory until queued work on it has ended. It cannot know our stream."""

    def __init__(self, borrowed: object, stream: Stream) -> None:
        self._borrowed, self._stream = borrowed, stream
        stream.gpu.release_unused()

    def __del__(self) -> None:
        if self._stream.gpu.is_running():
            self._stream.keep_until_done(self._borrowed)


class DLPackLibrary(Library):
    def view(self, array: Any) -> Tensor:
        kind, index = array.__dlpack_device__()
        if kind in (dlpack.CPU, dlpack.CUDA_HOST):
            return self._view_on_host(array)
        if kind not in (dlpack.CUDA, dlpack.CUDA_MANAGED):
            raise ArgumentValueError(f"DLPack device type {int(kind)} is neither a CPU nor CUDA.")
        device = f"cuda:{index}"
        stream = current_stream(device)
        assert stream
        from oprt.cuda.interchange import import_dlpack

        with stream.gpu.current():
            view = import_dlpack(array, stream.handle)
        dtype = as_dtype(view.dtype)
        strides = view.strides and tuple(stride * dtype.itemsize for stride in view.strides)
        spec = foreign_spec(
            view.ptr, view.shape, dtype, strides, device, writable=not view.readonly
        )
        return Tensor(view.ptr, spec, _Loan(view, stream), stream)

    def _view_on_host(self, array: Any) -> Tensor:
        return HostLibrary().view(np.from_dlpack(array))

    def finish_write(self, array: Any, view: Tensor) -> None:
        if view._stream:  # The protocol has no way to make the producer's stream wait.
            view._stream.synchronize()


class JaxLibrary(DLPackLibrary):
    def view(self, array: Any) -> Tensor:
        if isinstance(array, sys.modules["jax"].core.Tracer):
            raise ArgumentTypeError(
                "cannot run on a JAX tracer. Call oprt outside jax.jit and jax.grad."
            )
        if len(array.devices()) > 1:
            raise ArgumentValueError("the JAX array is spread over several devices.")
        view = super().view(array)
        view._spec = view._spec._replace(writable=False)
        return view

    def _view_on_host(self, array: Any) -> Tensor:
        return HostLibrary().view(array)  # NumPy's DLPack import knows no bfloat16.

    def hand_back(self, result: Tensor) -> Any:
        jax = sys.modules["jax"]
        if jax.dtypes.canonicalize_dtype(result.dtype) != result.dtype:
            raise ArgumentTypeError(
                f"the result is {result.dtype}, which JAX would narrow. Set jax_enable_x64, or "
                "pass oprt.asarray(x)."
            )
        if result._stream:
            return jax.dlpack.from_dlpack(result)
        return jax.device_put(result.numpy(), jax.devices("cpu")[0])


class CudaInterfaceLibrary(DLPackLibrary):
    """Producers of `__cuda_array_interface__`."""

    def view(self, array: Any) -> Tensor:
        interface = array.__cuda_array_interface__
        address, read_only = interface["data"]
        dtype = np.dtype(interface["typestr"])
        if interface.get("mask") is not None or not dtype.isnative:
            raise ArgumentTypeError("a GPU array must have no mask, and the usual byte order.")
        gpu = cuda.gpu("cuda:0")
        if address:
            from oprt.cuda.interchange import device_of_address

            gpu = cuda.gpu(device_of_address(address))
        handle = interface.get("stream")
        stream = gpu.stream(handle) if handle else current_stream(gpu.name)
        assert stream
        shape, strides = interface["shape"], interface.get("strides")
        spec = foreign_spec(
            address, shape, as_dtype(dtype), strides, gpu.name, writable=not read_only
        )
        return Tensor(address, spec, _Loan(array, stream), stream)
