"""Element types and their promotion."""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from oprt.errors import ArgumentTypeError


class DType(enum.StrEnum):
    """An element type. It equals its name, so `x.dtype == "float32"` holds."""

    bool_ = "bool"
    int32 = "int32"
    int64 = "int64"
    float16 = "float16"
    bfloat16 = "bfloat16"
    float32 = "float32"
    float64 = "float64"
    # These are read, and widened at once. No op computes in them.
    int8 = "int8"
    int16 = "int16"
    uint8 = "uint8"
    uint16 = "uint16"
    uint32 = "uint32"

    def __repr__(self) -> str:
        return self.value

    @functools.cached_property
    def itemsize(self) -> int:
        return 2 if self is DType.bfloat16 else self.numpy.itemsize

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        if self is DType.bfloat16:
            import ml_dtypes  # noqa: F401  It teaches NumPy the name, and can take a second.

            return np.dtype("bfloat16")
        return np.dtype(self.value)

    @functools.cached_property
    def is_floating(self) -> bool:
        return "float" in self.value

    @functools.cached_property
    def computed_in(self) -> DType:
        """The type that holds this one's values during arithmetic."""
        if self.is_floating:
            return DType.float64 if self is DType.float64 else DType.float32
        if self is DType.bool_:
            return self
        return DType.int64 if self in (DType.int64, DType.uint32) else DType.int32

    @property
    def is_half(self) -> bool:
        return self in (DType.float16, DType.bfloat16)

    @property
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
        raise ArgumentTypeError(
            f"unsupported dtype {name}. Use float16, bfloat16, float32, float64, int32, int64 "
            "or bool."
        ) from None


def as_result_dtype(dtype: Any) -> DType:
    result = as_dtype(dtype)
    if result is not result.widened:
        raise ArgumentTypeError(f"{result} arrays can be read but not made. Use {result.widened}.")
    return result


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
