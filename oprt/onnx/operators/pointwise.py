"""Arithmetic, comparisons, logic, casts and activations."""

import functools
import math
from collections.abc import Callable
from typing import Any

from oprt import ops
from oprt.dtypes import DType
from oprt.errors import ArgumentValueError, Unsupported
from oprt.graph.ir import Scalar, Value
from oprt.graph.registry import builtins
from oprt.onnx.constants import splat
from oprt.onnx.operators import integers
from oprt.onnx.operators.table import convert_all, converts
from oprt.onnx.tensors import dtype_of
from oprt.ops import ufuncs
from oprt.ops.widening import real

SAME_AS_OURS = """
    Abs Acos Acosh Add And Asin Asinh Atan Atanh BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Ceil
    Celu Cos Cosh Elu Equal Exp Expm1 Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish IsNaN
    LeakyRelu Less LessOrEqual Log Log1p Mish Mul Neg Not Or Reciprocal Round Selu Sigmoid Sign Sin
    Sinh Softplus Softsign Sqrt Sub Tan Tanh Where Xor
"""
FLOAT8_ATTRIBUTES = ("saturate", "round_mode")


def _variadic(op: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *inputs: functools.reduce(op, inputs)


convert_all(**{name: builtins[name] for name in SAME_AS_OURS.split()})
convert_all(
    Identity=lambda x: x,
    Sum=_variadic(ops.add),
    Max=_variadic(ops.maximum),
    Min=_variadic(ops.minimum),
    Mean=lambda *inputs: functools.reduce(ops.add, inputs) / len(inputs),
    Div=lambda x, y: x / y if x.dtype.is_floating else integers.divide(x, y),
    Erf=lambda x: ops.erf(x if x.dtype.is_floating else real(x)).astype(x.dtype),
    Relu=lambda x: ops.relu(x) if x.dtype.is_floating else ops.maximum(x, 0),
    Swish=lambda x, *, alpha: ops.swish(x, beta=alpha),
    PRelu=lambda x, slope: ops.where(x < 0, slope * x, x),
    Mod=lambda x, y, *, fmod: ufuncs.fmod(x, y) if fmod else x % y,
)


@converts("Cast", ignoring=FLOAT8_ATTRIBUTES)
def _cast(x: Value, *, to: int) -> Any:
    return x.astype(dtype_of(to))


@converts("CastLike", ignoring=FLOAT8_ATTRIBUTES)
def _cast_like(x: Value, like: Value) -> Any:
    return x.astype(like.dtype)


@converts("BitShift")
def _bit_shift(x: Value, y: Value, *, direction: str) -> Any:
    if direction not in ("LEFT", "RIGHT"):
        raise ArgumentValueError(f"direction must be LEFT or RIGHT, got {direction!r}.")
    return x << y if direction == "LEFT" else x >> y


@converts("Pow")
def _power(x: Value, y: Value) -> Any:
    exponent = y.evaluate(()) if isinstance(y, Scalar) and y.literal else math.inf
    if exponent in (1, 2, 3, 4):
        return x ** int(exponent)  # As a Python number, it becomes products.
    if x.dtype.is_floating == y.dtype.is_floating:
        return (x**y).astype(x.dtype)
    if not x.dtype.is_floating:
        return integers.power(x, y)
    # A dtype that rounded an odd exponent would lose the sign of the result.
    wide = x.dtype.computed_in if abs(float(exponent)) <= 2**24 else DType.float64
    return (x.astype(wide) ** y).astype(x.dtype)


@converts("Clip")
def _clip(x: Value, low: Value | None = None, high: Value | None = None) -> Any:
    low, high = (None if limit is None else limit.reshape(()) for limit in (low, high))
    if x.dtype.is_floating:
        return ops.clip(x, min=low, max=high)
    x = x if low is None else ops.maximum(x, low)
    return x if high is None else ops.minimum(x, high)


@converts("Shrink")
def _shrink(x: Value, *, bias: float, lambd: float) -> Any:
    """ONNX's body would truncate the attributes for an integer x, and not the result."""
    number = real(x)
    term, step = (x, int(bias)) if bias.is_integer() and not x.dtype.is_floating else (number, bias)
    shrunk = ops.where(number < -lambd, term + step, ops.where(number > lambd, term - step, 0))
    return shrunk.astype(x.dtype)


@converts("IsInf")
def _is_infinite(x: Value, *, detect_negative: int, detect_positive: int) -> Any:
    return ((x == -math.inf) & bool(detect_negative)) | ((x == math.inf) & bool(detect_positive))


@converts("Dropout", ignoring=["seed"])
def _dropout(x: Value, *, ratio: float = 0.5, training_mode: bool = False) -> Any:
    if training_mode and ratio:
        raise Unsupported("oprt does not support Dropout in training mode.")
    return x, splat(x.shape, True, DType.bool_)
