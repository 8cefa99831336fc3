"""The part of cuBLASLt's C interface that oprt uses. Names are the header's, less their prefix."""

import ctypes
import enum
from ctypes import c_int, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

from oprt.backends.foreign import CLibrary


class Status(enum.IntEnum):
    INVALID_VALUE = 7
    NOT_SUPPORTED = 15


class DataType(enum.IntEnum):
    R_32F = 0
    R_64F = 1
    R_16F = 2
    R_16BF = 14


class Compute(enum.IntEnum):
    COMPUTE_32F = 68
    COMPUTE_32F_FAST_TF32 = 77
    COMPUTE_64F = 70


class Operation(enum.IntEnum):
    N = 0
    T = 1


class Epilogue(enum.IntEnum):
    DEFAULT = 1
    RELU = 2
    BIAS = 4
    RELU_BIAS = 6
    GELU = 32
    GELU_BIAS = 36
    GELU_AUX = 160
    GELU_AUX_BIAS = 164
    DGELU = 192
    BGRADA = 256
    BGRADB = 512


class ReductionScheme(enum.IntEnum):
    COMPUTE_TYPE = 2


class _Attribute(enum.Enum):
    """An attribute's number and C type."""

    def __init__(self, number: int, c_type: Any) -> None:
        self.number, self.c_type = number, c_type


class MatmulDesc(_Attribute):
    TRANSA = 3, c_int32
    TRANSB = 4, c_int32
    EPILOGUE = 7, c_uint32
    BIAS_POINTER = 8, c_void_p
    EPILOGUE_AUX_POINTER = 11, c_void_p
    EPILOGUE_AUX_LD = 12, c_int64


class MatrixLayout(_Attribute):
    BATCH_COUNT = 5, c_int32
    STRIDED_BATCH_OFFSET = 6, c_int64


class MatmulPreference(_Attribute):
    MAX_WORKSPACE_BYTES = 1, c_uint64
    REDUCTION_SCHEME_MASK = 3, c_uint32
    MIN_ALIGNMENT_A_BYTES = 5, c_uint32
    MIN_ALIGNMENT_B_BYTES = 6, c_uint32
    MIN_ALIGNMENT_C_BYTES = 7, c_uint32
    MIN_ALIGNMENT_D_BYTES = 8, c_uint32


class HeuristicResult(ctypes.Structure):
    _fields_ = (
        ("algo", c_uint64 * 8),
        ("workspaceSize", c_size_t),
        ("state", c_int),
        ("wavesCount", ctypes.c_float),
        ("reserved", c_int * 4),
    )


_SETTER = (c_void_p, c_int, c_void_p, c_size_t)

cublaslt = CLibrary(
    "cublasLt",
    {
        "Create": [c_void_p],
        "Destroy": [c_void_p],
        "MatmulDescCreate": [c_void_p, c_int, c_int],
        "MatmulDescDestroy": [c_void_p],
        "MatmulDescSetAttribute": _SETTER,
        "MatrixLayoutCreate": [c_void_p, c_int, c_uint64, c_uint64, c_int64],
        "MatrixLayoutDestroy": [c_void_p],
        "MatrixLayoutSetAttribute": _SETTER,
        "MatmulPreferenceCreate": [c_void_p],
        "MatmulPreferenceDestroy": [c_void_p],
        "MatmulPreferenceSetAttribute": _SETTER,
        "MatmulAlgoGetHeuristic": [*[c_void_p] * 7, c_int, c_void_p, c_void_p],
        "Matmul": [*[c_void_p] * 14, c_size_t, c_void_p],
    },
    declines=lambda status: status in tuple(Status),
)


def create(kind: type[_Attribute], *arguments: int) -> c_void_p:
    return cublaslt.create(f"{kind.__name__}Create", f"{kind.__name__}Destroy", *arguments)


def set_attribute(descriptor: c_void_p, attribute: _Attribute, number: int) -> None:
    value = attribute.c_type(number)
    setter = getattr(cublaslt, f"{type(attribute).__name__}SetAttribute")
    setter(descriptor, attribute.number, ctypes.addressof(value), ctypes.sizeof(value))
