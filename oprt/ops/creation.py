"""Arrays made from numbers. Inside a plan they take no memory."""

import math
import numbers
from typing import Any

from oprt.dtypes import DType, as_result_dtype
from oprt.errors import ArgumentTypeError, ArgumentValueError
from oprt.graph.ir import Scalar, Value
from oprt.graph.op import Composite
from oprt.graph.primitives import filled
from oprt.layout import broadcasts_to, checked_shape
from oprt.ops.define import builtin, internal
from oprt.ops.views import expand, iota


@builtin(Composite, "Arange", by_position=True)
def arange(*, start: Any = 0, stop: Any = None, step: Any = 1, dtype: Any = None) -> Any:
    """`numpy.arange`. Integers give int64, and floats give float32, rounded once from float64."""
    bounds = (0, start, step) if stop is None else (start, stop, step)
    if not all(isinstance(each, numbers.Real) for each in bounds):
        raise ArgumentTypeError(
            f"start, stop and step set the size, so they must be plain numbers, got {bounds}. "
            "From a traced start, write start + step * arange(count)."
        )
    start, stop, step = bounds
    if not (step and math.isfinite((stop - start) / step)):
        raise ArgumentValueError(f"cannot count from {start} to {stop} in steps of {step}.")
    is_whole = all(isinstance(each, int) for each in bounds)
    count = -((start - stop) // step) if is_whole else math.ceil((stop - start) / step)
    counted = iota(*checked_shape(max(count, 0)))
    counted = counted.astype(DType.int64 if is_whole else DType.float64)
    if (start, step) != (0, 1):  # No literals, or each range would compile a kernel.
        counted = counted * Scalar.of(step, key="step") + Scalar.of(start, key="start")
    return counted.astype((DType.int64 if is_whole else DType.float32) if dtype is None else dtype)


@internal(Composite, "Full")
def _full(fill_value: Value, *, shape: Any, dtype: Any) -> Any:
    if not broadcasts_to(fill_value.shape, shape := checked_shape(shape)):
        raise ArgumentValueError(f"cannot broadcast fill_value {fill_value.shape} to {shape}.")
    if dtype is None:
        is_number = fill_value.weak and fill_value.dtype.is_floating
        dtype = DType.float32 if is_number else fill_value.dtype
    return expand(fill_value.astype(dtype), shape)


def full(shape: Any, fill_value: Any, dtype: Any = None, **options: Any) -> Any:
    """An array of `fill_value`, which may be traced. A Python float gives float32."""
    dtype = DType.float32 if dtype is None and type(fill_value) is float else dtype
    return _full(fill_value, shape=shape, dtype=dtype, **options)


@builtin(Composite, "FullLike", by_position=True)
def full_like(x: Value, fill_value: Value, *, dtype: Any = None, shape: Any = None) -> Any:
    """An array of `fill_value`, with x's dtype and shape unless others are given."""
    return full(x.shape if shape is None else shape, fill_value, _dtype_like(x, dtype))


def _dtype_like(x: Value, dtype: Any) -> DType:
    return x.dtype if dtype is None else as_result_dtype(dtype)


def _filled_like(name: str, number: int, doc: str) -> Composite:
    def formula(x: Value, *, dtype: Any = None, shape: Any = None) -> Any:
        sizes = x.shape if shape is None else checked_shape(shape)
        return filled(sizes, _dtype_like(x, dtype), number)

    formula.__doc__ = f"{doc}, with x's dtype and shape unless others are given."
    return builtin(Composite, name, by_position=True)(formula)


zeros_like = _filled_like("ZerosLike", 0, "Zeros")
ones_like = _filled_like("OnesLike", 1, "Ones")
empty_like = _filled_like("EmptyLike", 0, "An array to be overwritten")
