"""DLPack for device memory, in both directions."""

from typing import Any

from cuda import core
from cuda.bindings import driver
from cuda.core.utils import StridedMemoryView

from oprt.cuda.status import checked
from oprt.layout import extent
from oprt.specs import ArraySpec


def import_dlpack(array: Any, stream: int) -> Any:
    """A view, with `.ptr`, `.shape`, `.strides` and `.dtype`, that is ready on `stream`."""
    return StridedMemoryView.from_dlpack(array, stream)


def export_dlpack(address: int, spec: ArraySpec, owner: object, **request: Any) -> Any:
    """A capsule that keeps `owner` alive. The caller orders the streams."""
    size = extent(spec.shape, spec.strides)[1] * spec.dtype.itemsize
    view = StridedMemoryView.from_buffer(
        core.Buffer.from_handle(address, size, owner=owner),
        spec.shape,
        spec.strides,
        dtype=spec.dtype.numpy,
        is_readonly=not spec.writable,
    )
    return view.__dlpack__(**request)


def device_of_address(address: int) -> str:
    ordinal = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return f"cuda:{int(checked(driver.cuPointerGetAttribute(ordinal, address)))}"
