"""Making tensors."""

from __future__ import annotations

from typing import Any

from oprt.arrays.devices import current_stream, default_device, device_name
from oprt.arrays.lookup import HOST, library_of
from oprt.arrays.tensor import Tensor, allocate, copied, moved, run_at_once
from oprt.dtypes import as_result_dtype
from oprt.layout import checked_shape, dense_strides, may_overlap_itself
from oprt.specs import ArraySpec


def asarray(x: Any, dtype: Any = None, device: Any = None) -> Tensor:
    """`x` as a tensor, which shares its memory unless the dtype or the device must change.

    NumPy arrays and lists go to the default device. Other arrays stay where they are.
    """
    library = library_of(x)
    tensor = library.view(x)
    if device is None:
        place = default_device() if library is HOST else tensor.device
    else:
        place = device_name(device)
    if place != tensor.device:
        tensor = moved(tensor, place, current_stream(place))
        # The upload of a broadcast is a view, whose elements could not be written one by one.
        if may_overlap_itself(tensor.shape, tensor.strides):
            tensor = copied(tensor)
    wanted = tensor._spec.dtype.widened if dtype is None else as_result_dtype(dtype)
    return tensor if wanted is tensor._spec.dtype else run_at_once("Cast", tensor, dtype=wanted)


def empty(shape: Any, dtype: Any = "float32", device: Any = None) -> Tensor:
    """A row-major tensor whose contents are not set."""
    shape, dtype = checked_shape(shape), as_result_dtype(dtype)
    place = default_device() if device is None else device_name(device)
    return allocate(ArraySpec(shape, dtype, dense_strides(shape), place), current_stream(place))


def zeros(shape: Any, dtype: Any = "float32", device: Any = None) -> Tensor:
    """A row-major tensor of zeros."""
    tensor = empty(shape, dtype, device)
    tensor[...] = 0
    return tensor
