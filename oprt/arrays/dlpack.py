"""Exporting memory through DLPack."""

import ctypes
from typing import Any

from oprt.dtypes import DType
from oprt.specs import ArraySpec, numpy_view

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13  # DLPack's device types.
NO_SYNCHRONISATION = -1  # As a stream: the consumer orders the work itself.
# Where a capsule keeps its dtype's code. The versioned one has a 32-byte header first.
_TYPE_CODE_OFFSET = {b"dltensor": 20, b"dltensor_versioned": 52}
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def export(address: int, spec: ArraySpec, owner: object, **request: Any) -> Any:
    """A capsule that keeps `owner` alive. The caller orders the streams."""
    if spec.dtype.dlpack_code is not None:
        # Neither NumPy nor cuda.core exports it, so it goes as an integer and is relabelled.
        bits = DType(f"uint{8 * spec.dtype.itemsize}")
        capsule = export(address, spec._replace(dtype=bits), owner, **request)
        name = _capsule_name(capsule)
        code = _capsule_pointer(capsule, name) + _TYPE_CODE_OFFSET[name]
        ctypes.c_uint8.from_address(code).value = spec.dtype.dlpack_code
        return capsule
    if spec.device == "cpu":
        return numpy_view(address, spec, owner).__dlpack__(**request)
    from oprt.cuda.interchange import export_dlpack

    return export_dlpack(address, spec, owner, **request)
