"""torch's type promotion. It differs from oprt's for 0-d tensors, and for integers with floats."""

from __future__ import annotations

from typing import Any

from oprt.dtypes import DType
from oprt.graph.ir import Value


def promoted(dtype: DType, *operands: Any) -> list[Any]:
    """Tensors in `dtype`. Numbers stay numbers, so a 16-bit op reads them unrounded, as torch's do."""
    return [_promoted(dtype, each) for each in operands]


def _promoted(dtype: DType, operand: Any) -> Any:
    if operand is None:
        return None
    if isinstance(operand, Value):
        return operand if operand.weak and not operand.shape else operand.astype(dtype)
    if dtype.is_floating:
        return operand
    if dtype is DType.bool_:
        return bool(operand)
    half = 2 ** (8 * dtype.itemsize - 1)
    return (int(operand) + half) % (2 * half) - half  # torch wraps one that does not fit.
