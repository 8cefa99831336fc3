"""Arrays as the planner and the kernels see them: a description and an address."""

from __future__ import annotations

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from oprt.dtypes import DType
from oprt.layout import FULL_ALIGNMENT, Layout, Shape, Strides


@dataclass(frozen=True)
class DeviceInfo:
    """What planning needs to know about a device. Making one needs no GPU."""

    type: str
    name: str = ""
    capability: tuple[int, int] = (0, 0)
    multiprocessors: int = 0


class ArraySpec(NamedTuple):
    """Everything about an array but its address and its contents."""

    shape: Shape
    dtype: DType
    strides: Strides
    device: str
    alignment: int = FULL_ALIGNMENT
    writable: bool = True

    @property
    def layout(self) -> Layout:
        return Layout(self.strides, self.alignment)


def numpy_view(address: int, spec: ArraySpec, owner: object = None) -> np.ndarray[Any, Any]:
    """Host memory as a NumPy array, which keeps `owner` alive."""
    shape, dtype, strides, *_ = spec
    interface = {
        "version": 3,
        "data": (address, False),
        "shape": shape,
        "typestr": f"<u{dtype.itemsize}",  # The interface cannot spell bfloat16.
        "strides": tuple(stride * dtype.itemsize for stride in strides),
    }
    memory = SimpleNamespace(__array_interface__=interface, owner=owner)
    array = np.empty(shape, dtype.numpy) if 0 in shape else np.asarray(memory).view(dtype.numpy)
    array.flags.writeable = spec.writable
    return array
