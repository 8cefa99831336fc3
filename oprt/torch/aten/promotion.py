"""torch's type promotion. It differs from oprt's for 0-d tensors, and for integers with floats."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from oprt.dtypes import DType, as_dtype
from oprt.graph.ir import Value
from oprt.torch.aten.table import Call, Converter, converts


def promoted(dtype: DType, *operands: Any) -> list[Any]:
    """Tensors in `dtype`. Floats stay numbers, which a 16-bit op reads unrounded, as in torch."""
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


def _computed_in(call: Call) -> DType:
    """The result's dtype, unless an in-place operator has a wider operand."""
    x, *others = call.arguments.values()
    if x is not call.result:
        return call.dtype
    dtypes = [torch.result_type(x, y) for y in others if isinstance(y, torch.Tensor)]
    return as_dtype(functools.reduce(torch.promote_types, dtypes, x.dtype))


def promotes(*names: str) -> Callable[[Converter], Converter]:
    """`converts`, for a formula that wants each positional argument in the result's dtype."""

    def declare(formula: Converter) -> Converter:
        @converts(*names)
        def _(*operands: Any, call: Call, **options: Any) -> Any:
            return formula(*promoted(_computed_in(call), *operands), **options)

        return formula

    return declare


def promote_all(**formulas: Callable[..., Any]) -> None:
    for name, formula in formulas.items():
        promotes(name)(formula)
