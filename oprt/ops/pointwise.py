"""The pointwise primitives: each one's typing, its meaning in NumPy, and its gradient."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from oprt.dtypes import DType, as_result_dtype
from oprt.errors import ArgumentTypeError
from oprt.graph.ir import Scalar, Value, common_dtype
from oprt.graph.op import Composite, marked
from oprt.graph.primitives import Pointwise, Typing
from oprt.graph.registry import register
from oprt.graph.schema import Input, Schema
from oprt.ops import on_host
from oprt.ops.define import internal

Function = Callable[..., Any]


def _alike(*inputs: Value) -> Typing:
    dtype = common_dtype(*inputs)
    return Typing((dtype,) * len(inputs), dtype)


def _signed(*inputs: Value) -> Typing:
    if common_dtype(*inputs) is DType.bool_:
        raise ArgumentTypeError("takes numbers, got bool. Use ~ or ^, or cast it.")
    return _alike(*inputs)


def floating_dtype(*inputs: Value) -> DType:
    dtype = common_dtype(*inputs)
    if dtype.is_floating:
        return dtype
    return DType.float64 if all(isinstance(x, Scalar) and x.weak for x in inputs) else DType.float32


def _floating(*inputs: Value) -> Typing:
    dtype = floating_dtype(*inputs)
    return Typing((dtype,) * len(inputs), dtype)


def _comparing(*inputs: Value) -> Typing:
    dtype = common_dtype(*inputs)
    # A Python number is rounded first, so that float16(0.1) equals 0.1 as it does in NumPy.
    return Typing((dtype,) * len(inputs), DType.bool_, rounds_numbers=True)


def _rounding(x: Value) -> Typing | Value:
    return _floating(x) if x.dtype.is_floating else x


def _logical(*inputs: Value) -> Typing:
    if others := [value.dtype for value in inputs if value.dtype is not DType.bool_]:
        raise ArgumentTypeError(f"takes bool, got {others[0]}. Compare first, as in x != 0.")
    return _alike(*inputs)


def _selecting(condition: Value, x: Value, y: Value) -> Typing:
    _logical(condition)
    dtype = common_dtype(x, y)
    if x.weak and y.weak and not isinstance(condition, Scalar) and dtype.is_floating:
        dtype = DType.float32
    return Typing((DType.bool_, dtype, dtype), dtype)


def _powering(x: Value, y: Value) -> Typing | Value:
    typing = _signed(x, y)
    exponent = y.evaluate(()) if isinstance(y, Scalar) and y.literal else None
    if exponent in (1, 2, 3, 4) and typing.result is x.dtype and y.weak:
        return functools.reduce(operator.mul, [x] * int(exponent))
    return typing


def _casting(x: Value, *, dtype: Any) -> Typing | Value:
    dtype = as_result_dtype(dtype)
    return x if x.dtype is dtype and not x.weak else Typing((x.dtype,), dtype, {"dtype": dtype})


def _declare(
    name: str,
    inputs: str,
    typing: Function,
    numpy: Function,
    doc: str,
    gradient: Function | None = None,
) -> Pointwise:
    schema = (
        Schema(tuple(map(Input, inputs.split())), {})
        if inputs
        else Schema.of(typing, by_position=True)
    )
    op = Pointwise(name, typing, schema=schema, doc=doc)
    op.on_host, op.gradient_rule = numpy, gradient
    register(op)
    return op


def _smooth(name: str, numpy: Function, doc: str, slope: Function) -> Pointwise:
    return _declare(name, "x", _floating, numpy, doc, lambda x, dy: dy * slope(x))


def _stepped(name: str, typing: Function, numpy: Function, doc: str) -> Pointwise:
    return _declare(name, "x", typing, numpy, doc, lambda x, dy: pass_nan(x, 0))


def pass_nan(x: Value, otherwise: Any) -> Value:
    """NaN where x is, for a slope that would not otherwise depend on x's value."""
    result: Value = where(isnan(x), x, otherwise)
    return result


@marked("picks_slope")
@internal(Composite, "Order")
def _order(x: Value, y: Value) -> Any:
    """x < y, x == y and x > y, for the gradient of a kink."""
    return x < y, x == y, x > y


def is_tie(x: Value, y: Value | int) -> Any:
    return _order(x, y)[1]


def _minimum_gradient(x: Value, y: Value, dy: Value) -> tuple[Value, Value]:
    is_less, is_equal, is_greater = _order(x, y)
    tie_or_nan = where(is_equal, 0.5 * dy, math.nan)
    return (
        where(is_less, dy, where(is_greater, 0, tie_or_nan)),
        where(is_greater, dy, where(is_less, 0, tie_or_nan)),
    )


@marked("picks_slope")
@internal(Composite, "AbsSlope")
def _abs_slope(x: Value) -> Any:
    return sign(x)


def _pow_gradient(x: Value, y: Value, dy: Value) -> tuple[Value, Value]:
    y = y if y.weak else y.astype(dy.dtype)
    dx = where(is_tie(y, 0), 0, dy * y * x ** (y - 1))
    return dx, where(is_tie(x, 0), 0, dy * x**y * log(x))


def _tanh_slope(x: Value) -> Any:
    # 1 - tanh(x)**2 would cancel in the tails.
    decay = exp(-2 * abs(x))
    return 4 * decay * reciprocal(1 + decay) ** 2


def _erf_slope(x: Value) -> Any:
    return 2 / math.sqrt(math.pi) * exp(-(x * x))


# Declared ahead, as gradient rules refer to them before they are made.
sign: Pointwise
reciprocal: Pointwise
rsqrt: Pointwise
exp: Pointwise
cos: Pointwise
tan: Pointwise
cosh: Pointwise
where: Pointwise

# fmt: off
add = _declare("Add", "x y", _alike, np.add, "x + y.", lambda x, y, dy: (dy, dy))
sub = _declare("Sub", "x y", _signed, np.subtract, "x - y.", lambda x, y, dy: (dy, -dy))
mul = _declare("Mul", "x y", _alike, np.multiply, "x * y.", lambda x, y, dy: (dy * y, dy * x))
div = _declare("Div", "x y", _floating, np.divide, "x / y. Integers give float32.",
               lambda x, y, dy: (dy / y, -(dy / y) * (x / y)))
pow = _declare("Pow", "x y", _powering, on_host.power,
               "x ** y. An integer to a negative power is rounded towards zero.", _pow_gradient)
minimum = _declare("Minimum", "x y", _alike, np.minimum,
                   "The smaller, or NaN if either is. Ties share the gradient.",
                   _minimum_gradient)
maximum = _declare("Maximum", "x y", _alike, np.maximum,
                   "The larger, or NaN if either is. Ties share the gradient.",
                   lambda x, y, dy: _minimum_gradient(y, x, dy))
neg = _declare("Neg", "x", _signed, np.negative, "-x.", lambda x, dy: -dy)
abs = _declare("Abs", "x", _signed, np.abs, "|x|.", lambda x, dy: dy * _abs_slope(x))
identity = _declare("Identity", "x", _alike, np.asarray, "A copy of x.", lambda x, dy: dy)
stop_gradient = _declare("StopGradient", "x", _alike, np.asarray, "x, with no gradient.",
                         lambda x, dy: None)

sign = _stepped("Sign", _signed, np.sign, "-1, 0 or 1.")
floor = _stepped("Floor", _rounding, np.floor, "x, rounded down.")
ceil = _stepped("Ceil", _rounding, np.ceil, "x, rounded up.")
round = _stepped("Round", _rounding, np.rint, "The nearest whole number; ties go to the even one.")

reciprocal = _smooth("Reciprocal", np.reciprocal, "1 / x.", lambda x: -(reciprocal(x) ** 2))
sqrt = _smooth("Sqrt", np.sqrt, "The square root.", lambda x: 0.5 * rsqrt(x))
rsqrt = _smooth("Rsqrt", lambda x: 1 / np.sqrt(x), "1 / sqrt(x).",
                lambda x: -0.5 * rsqrt(x) * rsqrt(x) * rsqrt(x))
exp = _smooth("Exp", np.exp, "e ** x.", lambda x: exp(x))
expm1 = _smooth("Expm1", np.expm1, "e ** x - 1, exact near 0.", exp)
log = _smooth("Log", np.log, "The natural logarithm.", reciprocal)
log1p = _smooth("Log1p", np.log1p, "log(1 + x), exact near 0.", lambda x: reciprocal(1 + x))
erf = _smooth("Erf", on_host.erf, "The error function.", _erf_slope)
erfc = _smooth("Erfc", on_host.erfc, "1 - erf(x), exact in the tail.", lambda x: -_erf_slope(x))
sin = _smooth("Sin", np.sin, "The sine.", lambda x: cos(x))
cos = _smooth("Cos", np.cos, "The cosine.", lambda x: -sin(x))
tan = _smooth("Tan", np.tan, "The tangent.", lambda x: 1 + tan(x) ** 2)
atan = _smooth("Atan", np.arctan, "The inverse tangent.", lambda x: reciprocal(1 + x * x))
sinh = _smooth("Sinh", np.sinh, "The hyperbolic sine.", lambda x: cosh(x))
cosh = _smooth("Cosh", np.cosh, "The hyperbolic cosine.", sinh)
tanh = _smooth("Tanh", np.tanh, "The hyperbolic tangent.", _tanh_slope)

equal = _declare("Equal", "x y", _comparing, np.equal, "x == y.")
not_equal = _declare("NotEqual", "x y", _comparing, np.not_equal, "x != y.")
less = _declare("Less", "x y", _comparing, np.less, "x < y.")
less_equal = _declare("LessOrEqual", "x y", _comparing, np.less_equal, "x <= y.")
greater = _declare("Greater", "x y", _comparing, np.greater, "x > y.")
greater_equal = _declare("GreaterOrEqual", "x y", _comparing, np.greater_equal, "x >= y.")
isnan = _declare("IsNaN", "x", _comparing, np.isnan, "Whether x is NaN.")
logical_and = _declare("And", "x y", _logical, np.logical_and, "x & y, on bool.")
logical_or = _declare("Or", "x y", _logical, np.logical_or, "x | y, on bool.")
logical_xor = _declare("Xor", "x y", _logical, np.logical_xor, "x ^ y, on bool.")
logical_not = _declare("Not", "x", _logical, np.logical_not, "~x, on bool.")

where = _declare("Where", "condition x y", _selecting, np.where,
                 "x where the condition holds, else y.",
                 lambda on, x, y, dy: (None, where(on, dy, 0), where(on, 0, dy)))
cast = _declare("Cast", "", _casting, on_host.cast,
                "x in another dtype. To an integer, a float truncates and saturates; NaN is 0.",
                lambda x, dy, *, dtype: dy)
# fmt: on

for _op in (sign, floor, ceil, round, equal, not_equal, less, less_equal, greater, greater_equal):
    _op.is_step = True
for _op in (minimum, maximum, neg, abs, identity, stop_gradient, where):
    _op.selects = True
for _op in (div, reciprocal, sqrt, rsqrt, exp, expm1, log, log1p, erf, erfc, tanh):
    _op.may_be_approximated = True
for _op in (pow, rsqrt):
    _op.misses_whole_results = True
