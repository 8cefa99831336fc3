"""The types that formulas work in, whatever their inputs have."""

from typing import Any

from oprt.dtypes import DType
from oprt.graph.ir import Scalar, Value, common_dtype


def floating_dtype(*inputs: Value) -> DType:
    dtype = common_dtype(*inputs)
    if dtype.is_floating:
        return dtype
    return DType.float64 if all(isinstance(x, Scalar) and x.weak for x in inputs) else DType.float32


def floating(x: Value) -> Any:
    """Integers and bool become float32."""
    return x.astype(floating_dtype(x))


def computed(x: Value) -> Any:
    """16-bit floats become float32, which then holds even where a value passes between kernels."""
    return x.astype(x.dtype.computed_in)


def wide(x: Value) -> Any:
    """Both: in float32, unless x has float64."""
    return x.astype(floating_dtype(x).computed_in)


def real(x: Value) -> Any:
    """As `wide`, but integers become float64, which loses the least of them."""
    return x.astype(x.dtype.computed_in if x.dtype.is_floating else DType.float64)
