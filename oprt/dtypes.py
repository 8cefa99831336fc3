"""Element types, each in one row with its names in other systems, and their promotion."""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from oprt.errors import ArgumentTypeError


class DType(enum.StrEnum):
    """An element type. It equals its name and NumPy's type, and NumPy takes it as a dtype."""

    # The columns are the parameters of __init__.
    # fmt: off
    bool_    = "bool",     1, "bool",    "?", "bool",          "BOOL"
    int32    = "int32",    4, "int32",   "i", "int",           "INT32"
    int64    = "int64",    8, "int64",   "q", "long long",     "INT64"
    float16  = "float16",  2, "float32", "e", "__half",        "FLOAT16",  "R_16F",  "HALF"
    bfloat16 = "bfloat16", 2, "float32", "E", "__nv_bfloat16", "BFLOAT16", "R_16BF", "BFLOAT16", 4
    float32  = "float32",  4, "float32", "f", "float",         "FLOAT",    "R_32F",  "FLOAT"
    float64  = "float64",  8, "float64", "d", "double",        "DOUBLE",   "R_64F",  "DOUBLE"
    # These are read, and widened at once. No op computes in them.
    int8     = "int8",     1, "int32",   "b", "signed char"
    int16    = "int16",    2, "int32",   "h", "short"
    uint8    = "uint8",    1, "int32",   "B", "unsigned char"
    uint16   = "uint16",   2, "int32",   "H", "unsigned short"
    uint32   = "uint32",   4, "int64",   "I", "unsigned"
    # fmt: on

    def __new__(cls, name: str, *columns: Any) -> DType:
        member = str.__new__(cls, name)
        member._value_ = name
        return member

    def __init__(
        self,
        name: str,
        itemsize: int = 0,
        computed_in: str = "",
        letter: str = "",  # In the struct module, which has none for bfloat16.
        cpp: str = "",  # In a user's CUDA C++. Generated kernels use the dtype's own name.
        onnx: str = "",  # A member of TensorProto.
        cublaslt: str = "",  # A member of the binding's DataType.
        cudnn: str = "",  # A member of the binding's Data, and of the frontend's data_type.
        dlpack_code: int | None = None,  # Only where NumPy has the dtype from ml_dtypes.
    ) -> None:
        self.itemsize, self._computed_in, self.letter, self.cpp = itemsize, computed_in, letter, cpp
        self.onnx, self.cublaslt, self.cudnn, self.dlpack_code = onnx, cublaslt, cudnn, dlpack_code
        self.is_floating = "float" in name
        self.is_half = self.is_floating and itemsize == 2
        self.is_in_numpy = dlpack_code is None

    def __repr__(self) -> str:
        return str(self)

    def __eq__(self, other: object) -> bool:
        """As NumPy's dtypes compare: `x.dtype == np.float32` and `x.dtype == float`."""
        if isinstance(other, str):
            return str.__eq__(self, other)
        return isinstance(other, type | np.dtype) and self.numpy == other

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    # What NumPy code asks of a dtype.
    name = enum.property(str)
    kind = property(lambda self: "f" if self.is_floating else self.numpy.kind)
    type = property(lambda self: self.numpy.type)

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        if not self.is_in_numpy:
            import ml_dtypes  # noqa: F401  It teaches NumPy the name, and can take a second.
        return np.dtype(str(self))

    @functools.cached_property
    def computed_in(self) -> DType:
        """The type that holds this one's values during arithmetic."""
        return DType(self._computed_in)

    @functools.cached_property
    def widened(self) -> DType:
        """The type that ops see when an array has this one."""
        return self if self.is_floating else self.computed_in


def as_dtype(dtype: Any) -> DType:
    """Read a name, a Python type, or a NumPy, JAX or torch dtype."""
    if isinstance(dtype, DType):
        return dtype
    name = str(dtype).removeprefix("torch.")
    try:
        # NumPy would read None as float64, and knows bfloat16 only once ml_dtypes is loaded.
        by_name = dtype is None or name in tuple(DType)
        return DType(name if by_name else np.dtype(dtype).name)
    except (TypeError, ValueError):
        usable = ", ".join(each for each in DType if each is each.widened)
        usable += ", with real and imaginary parts in two arrays" * ("complex" in name)
        raise ArgumentTypeError(f"unsupported dtype {name}. Use one of {usable}.") from None


def as_result_dtype(dtype: Any) -> DType:
    result = as_dtype(dtype)
    if result is not result.widened:
        raise ArgumentTypeError(f"{result} arrays can be read but not made. Use {result.widened}.")
    return result


def index_dtype(size: int, at_least: DType = DType.int32) -> DType:
    """For positions on an axis of this size, and for the size itself."""
    return at_least if size < 2**31 else DType.int64


def promote(strong: Iterable[DType], weak: Iterable[DType] = ()) -> DType:
    """The common type of arrays (`strong`) and Python scalars (`weak`)."""
    strong, weak = set(strong), set(weak)
    if not strong:
        strong, weak = weak, set()
    floating = {dtype for dtype in strong if dtype.is_floating}
    if floating == {DType.float16, DType.bfloat16}:
        return DType.float32
    if not floating and any(dtype.is_floating for dtype in weak):
        return DType.float32
    candidates = floating or (strong - {DType.bool_}) or (weak | strong)
    return max(candidates, key=lambda dtype: dtype.itemsize)
