"""PyTorch tensors. This module is loaded only once one has been seen."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd import forward_ad

from oprt import cuda
from oprt.arrays import torch_internals as internals
from oprt.arrays.devices import CPU, device_name
from oprt.arrays.library import Allocator, NativeLibrary, Recogniser, foreign_spec
from oprt.arrays.tensor import Tensor
from oprt.cuda.handles import handle_and_owner
from oprt.dtypes import as_dtype
from oprt.errors import ArgumentTypeError, ArgumentValueError
from oprt.specs import ArraySpec

if TYPE_CHECKING:
    from oprt.cuda.streams import Stream


PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_LOWEST_GPU_ADDRESS = 2**32  # Anything less is an offset from no storage.
_MANY_ARRAYS = 8  # From here on, checking all their addresses at once is quicker than a loop.


def _has_plain_storage(array: Any) -> bool:
    """A wrapper such as DTensor has none, and FSDP frees a parameter's. Both give pointers."""
    if array.layout is not torch.strided or array.is_nested or hasattr(array, "__tensor_flatten__"):
        return False
    try:
        with internals.without_torch_function():
            return bool(array.untyped_storage().data_ptr() or not array.numel())
    except RuntimeError:
        return False


def _autocast_state() -> Hashable:
    kinds = ("cpu", "cuda")
    return tuple(torch.is_autocast_enabled(k) and torch.get_autocast_dtype(k) for k in kinds)


class TorchLibrary(NativeLibrary):
    reserves_for_graphs = allocates_quickly = True

    @staticmethod
    def describe(array: Any) -> tuple[Hashable, int]:
        address, device = array.data_ptr(), array.device
        key = (
            array.shape,
            array.stride(),
            array.dtype,
            device,
            address & 15,
            (type(array) in PLAIN_TYPES and address >= _LOWEST_GPU_ADDRESS)
            or _has_plain_storage(array),
            array.requires_grad and torch.is_grad_enabled(),
            array.is_neg() or internals.is_recorded(),
            internals.is_any_autocast_enabled() and _autocast_state(),
            internals.dual_level() >= 0 and forward_ad.unpack_dual(array).tangent is not None,
            array.is_cuda and internals.current_stream_handle(device.index),
        )
        return key, address

    def recogniser(self, arrays: Sequence[Any]) -> Recogniser | None:
        """torch's guards check types, devices, layouts, flags and the thread's dispatch keys.

        Those keys show autocast, tracing and transforms, but not modes such as make_fx's.
        """
        # The guards refuse a tensor that comes twice.
        if not internals.TensorGuards or len(set(map(id, arrays))) < len(arrays):
            return None
        if not all(isinstance(x, torch.Tensor) and not x.data_ptr() & 15 for x in arrays):
            return None
        matches = internals.TensorGuards(
            *arrays,
            dynamic_dims_sizes=[list(x.shape) for x in arrays],
            dynamic_dims_strides=[list(x.stride()) for x in arrays],
        ).check
        address_of, is_grad_enabled = torch.Tensor.data_ptr, torch.is_grad_enabled
        stream_of, dual_level = internals.current_stream_handle, internals.dual_level
        gpu, requires_grad = arrays[0].device.index, any(x.requires_grad for x in arrays)
        stream = stream_of(gpu) if arrays[0].is_cuda else None
        autocast = internals.is_any_autocast_enabled() and _autocast_state()
        grad_mode, has_mode = is_grad_enabled(), internals.may_have_dispatch_mode
        are_many = len(arrays) >= _MANY_ARRAYS

        def recognise(arrays: Sequence[Any]) -> list[int] | None:
            if (
                not matches(*arrays)
                or (stream is not None and stream_of(gpu) != stream)
                or (requires_grad and is_grad_enabled() is not grad_mode)
                or (autocast and _autocast_state() != autocast)
                or (has_mode() and internals.is_recorded())
                or dual_level() >= 0
            ):
                return None
            if are_many:
                addresses = list(map(address_of, arrays))
                if math.gcd(*addresses) % 16 == 0 and min(addresses) >= _LOWEST_GPU_ADDRESS:
                    return addresses
            addresses = []
            for array in arrays:
                address = address_of(array)
                if address & 15 or not (
                    address >= _LOWEST_GPU_ADDRESS or _has_plain_storage(array)
                ):
                    return None
                addresses.append(address)
            return addresses

        return recognise

    def view(self, array: Any) -> Tensor:
        if internals.is_batched_by_autograd(array):
            raise ArgumentValueError(
                "torch.autograd's is_grads_batched and vectorize are not supported. "
                "Use torch.vmap or torch.func.jacrev."
            )
        if forward_ad.unpack_dual(array).tangent is not None:
            raise ArgumentValueError("oprt has no forward-mode derivative. Use torch.func.jacrev.")
        if array.requires_grad and torch.is_grad_enabled():
            raise ArgumentValueError(
                "a torch tensor needs gradients, and this would cut it off from autograd, which "
                "follows only ops and jitted functions, with no out=. "
                "Pass x.detach(), or call under torch.no_grad()."
            )
        if internals.is_recorded():
            raise ArgumentValueError(
                "torch cannot trace a call on real tensors. Use torch.compile."
            )
        if array.is_neg():
            raise ArgumentValueError("a torch tensor is lazily negated. Pass x.resolve_neg().")
        device, dtype = device_name(array.device), as_dtype(array.dtype)
        if not _has_plain_storage(array):
            raise ArgumentTypeError(
                "only dense torch tensors with their own storage can be used, and this "
                f"{type(array).__name__} has none. Pass the plain tensor that it stands for."
            )
        address, strides = array.data_ptr(), array.stride()
        byte_strides = tuple(stride * dtype.itemsize for stride in strides)
        spec = foreign_spec(address, array.shape, dtype, byte_strides, device)
        return Tensor(address, spec, array, self.current_stream(device))

    def current_stream(self, device: str) -> Stream | None:
        if device == CPU:
            return None
        return cuda.gpu(device).stream(*handle_and_owner(torch.cuda.current_stream(device)))

    def allocator(self, spec: ArraySpec, stream: Stream | None) -> Allocator:
        shape, strides, empty = spec.shape, spec.strides, torch.empty_strided
        dtype, device = getattr(torch, spec.dtype), torch.device(spec.device)

        def allocate() -> tuple[Any, int]:
            array = empty(shape, strides, dtype=dtype, device=device)
            return array, array.data_ptr()

        def allocate_on_gpu() -> tuple[Any, int]:
            if not is_alone and current_gpu() != index:
                return allocate()
            array = empty_on_current_gpu(shape, strides, dtype)
            return array, array.data_ptr()

        if stream is None:
            return allocate
        empty_on_current_gpu, current_gpu = internals.empty_on_current_gpu, internals.current_gpu
        index, is_alone = device.index, stream.gpu.is_alone
        return allocate_on_gpu

    def owner_of(self, array: Any) -> Any:
        return array.untyped_storage()

    def note_write(self, *arrays: Any) -> None:
        # So that autograd notices if it had saved the old contents.
        torch.autograd.graph.increment_version(arrays)
