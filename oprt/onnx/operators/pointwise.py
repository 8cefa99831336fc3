"""Arithmetic, comparisons, logic, casts and activations."""

import functools
import math
from collections.abc import Callable
from typing import Any

from oprt import ops
from oprt.dtypes import DType
from oprt.errors import Unsupported
from oprt.graph.ir import Scalar, Value
from oprt.graph.registry import builtins
from oprt.onnx.constants import filled
from oprt.onnx.operators import integers
from oprt.onnx.operators.table import convert_all, converts
from oprt.onnx.tensors import dtype_of

SAME_AS_OURS = """
    Abs Add And Atan Ceil Celu Cos Cosh Elu Equal Exp Expm1 Floor Gelu Greater GreaterOrEqual
    HardSigmoid HardSwish IsNaN LeakyRelu Less LessOrEqual Log Log1p Mish Mul Neg Not Or Reciprocal
    Round Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Tan Tanh Where Xor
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
    Erf=lambda x: ops.erf(x if x.dtype.is_floating else integers.real(x)).astype(x.dtype),
    Relu=lambda x: ops.relu(x) if x.dtype.is_floating else ops.maximum(x, 0),
    Swish=lambda x, *, alpha: ops.swish(x, beta=alpha),
    PRelu=lambda x, slope: ops.where(x < 0, slope * x, x),
    Asin=lambda x: ops.atan(x * ops.rsqrt((1 - x) * (1 + x))),
    Acos=lambda x: 2 * ops.atan(ops.sqrt((1 - x) / (1 + x))),
    Atanh=lambda x: (ops.log1p(x) - ops.log1p(-x)) / 2,
)


@converts("Asinh")
def _asinh(x: Value) -> Any:
    sign = ops.where(x < 0, -1, 1)  # Unlike abs, this has a slope at 0.
    size = sign * x
    near = ops.minimum(size, 1e9)  # Beyond this the square would overflow, and 1 is lost beside it.
    small = ops.log1p(near + near * near / (1 + ops.sqrt(1 + near * near)))
    return sign * ops.where(size > 1e9, ops.log(ops.maximum(size, 1)) + math.log(2), small)


@converts("Acosh")
def _acosh(x: Value) -> Any:
    return 2 * _asinh(ops.sqrt((x - 1) / 2))


@converts("Cast", ignoring=FLOAT8_ATTRIBUTES)
def _cast(x: Value, *, to: int) -> Any:
    return x.astype(dtype_of(to))


@converts("CastLike", ignoring=FLOAT8_ATTRIBUTES)
def _cast_like(x: Value, like: Value) -> Any:
    return x.astype(like.dtype)


@converts("Mod")
def _remainder(x: Value, y: Value, *, fmod: int) -> Any:
    if x.dtype.is_floating:  # x - trunc(x / y) * y is wrong once the quotient is large.
        raise Unsupported(f"oprt does not support Mod on {x.dtype}.")
    return integers.remainder(x, y, floored=not fmod)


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
    real = integers.real(x)
    term, step = (x, int(bias)) if bias.is_integer() and not x.dtype.is_floating else (real, bias)
    shrunk = ops.where(real < -lambd, term + step, ops.where(real > lambd, term - step, 0))
    return shrunk.astype(x.dtype)


@converts("IsInf")
def _is_infinite(x: Value, *, detect_negative: int, detect_positive: int) -> Any:
    return ((x == -math.inf) & bool(detect_negative)) | ((x == math.inf) & bool(detect_positive))


@converts("Dropout", ignoring=["seed"])
def _dropout(x: Value, *, ratio: float = 0.5, training_mode: bool = False) -> Any:
    if training_mode and ratio:
        raise Unsupported("oprt does not support Dropout in training mode.")
    return x, filled(x.shape, True, DType.bool_)
