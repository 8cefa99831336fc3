"""Arithmetic, comparisons, logic and maths, element by element."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from oprt import ops
from oprt.dtypes import DType, as_dtype
from oprt.graph.ir import Value
from oprt.torch.aten.promotion import promoted
from oprt.torch.aten.table import Call, converts

Formula = Callable[..., Any]


def elementwise(*names: str) -> Callable[[Formula], Formula]:
    """Declare a converter whose positional arguments are promoted to the result's dtype."""

    def declare(formula: Formula) -> Formula:
        def converter(*operands: Any, call: Call, **options: Any) -> Any:
            return formula(*promoted(call.dtype, *operands), **options)

        converts(*names)(converter)
        return formula

    return declare


def _comparison(name: str, op: Formula) -> None:
    @converts(name)
    def _(x: Value, y: Any, *, call: Call) -> Any:
        return op(*promoted(as_dtype(torch.result_type(*call.arguments.values())), x, y))


def _logical(name: str, op: Formula) -> None:
    converts(name)(lambda *operands: op(*promoted(DType.bool_, *operands)))


for _name in [
    "neg",
    "reciprocal",
    "sqrt",
    "rsqrt",
    "exp",
    "expm1",
    "log",
    "log1p",
    "erf",
    "erfc",
    "sin",
    "cos",
    "tan",
    "atan",
    "sinh",
    "cosh",
    "tanh",
    "mul",
    "bitwise_and",
    "bitwise_or",
    "bitwise_xor",
    "bitwise_not",
    "where",
][:-1]:
    elementwise(_name)(getattr(ops, _name))
for _name, _op in {
    "eq": ops.equal,
    "ne": ops.not_equal,
    "lt": ops.less,
    "le": ops.less_equal,
    "gt": ops.greater,
    "ge": ops.greater_equal,
}.items():
    _comparison(_name, _op)
for _name in ("logical_and", "logical_or", "logical_xor", "logical_not"):
    _logical(_name, getattr(ops, _name))


def scaled(x: Any, factor: Any) -> Any:
    return x if factor == 1 else x * factor


@converts("add")
def _add(x: Value, y: Any, alpha: Any = 1, *, call: Call) -> Any:
    x, y, alpha = promoted(call.dtype, x, y, alpha)
    return x + scaled(y, alpha)


@elementwise("sub")
def _sub(x: Value, y: Any, alpha: Any = 1) -> Any:
    return x - scaled(y, alpha)


@elementwise("rsub")
def _rsub(x: Value, y: Any, alpha: Any = 1) -> Any:
    return y - scaled(x, alpha)


elementwise("div.Tensor", "div.Scalar")(ops.div)


@elementwise("pow.Tensor_Scalar")
def _power(x: Value, exponent: Any) -> Any:
    if exponent in (1, 2, 3):
        return math.prod([x] * (int(exponent) - 1), start=x)
    return x**exponent


@converts("where.self")
def _where(condition: Value, x: Value, y: Value, *, call: Call) -> Any:
    return ops.where(condition.astype(DType.bool_), *promoted(call.dtype, x, y))


@converts("masked_fill")
def _masked_fill(x: Value, mask: Value, value: Any) -> Any:
    return ops.where(mask, *promoted(x.dtype, value, x))
