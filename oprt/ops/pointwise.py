"""The pointwise primitives, each in one row: its typing, NumPy, C++, cost, gradient and traits."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from oprt.dtypes import DType, as_result_dtype
from oprt.errors import ArgumentTypeError
from oprt.graph.bounds import Bounds
from oprt.graph.ir import Node, Scalar, Value, common_dtype
from oprt.graph.op import Composite, marked
from oprt.graph.primitives import Pointwise, Typing
from oprt.graph.registry import builtins, register
from oprt.graph.schema import Input, Schema
from oprt.ops import on_host
from oprt.ops.define import internal
from oprt.ops.widening import floating_dtype

Function = Callable[..., Any]


def _alike(*inputs: Value) -> Typing:
    dtype = common_dtype(*inputs)
    return Typing((dtype,) * len(inputs), dtype)


def _signed(*inputs: Value) -> Typing:
    if common_dtype(*inputs) is DType.bool_:
        raise ArgumentTypeError("takes numbers, got bool. Use ~ or ^, or cast it.")
    return _alike(*inputs)


def _floating(*inputs: Value) -> Typing:
    dtype = floating_dtype(*inputs)
    return Typing((dtype,) * len(inputs), dtype)


def _comparing(*inputs: Value) -> Typing:
    dtype = common_dtype(*inputs)
    if dtype is DType.float32 and all(
        x.dtype.kind == "i" or (type(x) is Scalar and x.weak) for x in inputs
    ):
        dtype = DType.float64  # float32 would round the integers, as in `seconds > 1.7e9`.
    # A Python number is rounded first, so that float16(0.1) equals 0.1 as it does in NumPy.
    return Typing((dtype,) * len(inputs), DType.bool_, rounds_numbers=True)


def _rounding(x: Value) -> Typing | Value:
    return _floating(x) if x.dtype.is_floating else x


def _logical(*inputs: Value) -> Typing:
    if others := [value.dtype for value in inputs if value.dtype is not DType.bool_]:
        raise ArgumentTypeError(f"takes bool, got {others[0]}. Compare first, as in x != 0.")
    return _alike(*inputs)


def _integral(*inputs: Value) -> Typing:
    if others := [value.dtype for value in inputs if value.dtype.is_floating]:
        raise ArgumentTypeError(f"takes integers or bool, got {others[0]}. Compare or cast first.")
    return _alike(*inputs)


def _shifting(x: Value, y: Value) -> Typing:
    return _signed(x, y) if _integral(x, y).result is DType.bool_ else _alike(x, y)


def _dividing(x: Value, y: Value) -> Typing:
    return _signed(x, y)._replace(rounds_numbers=True)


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
    **traits: Any,
) -> Pointwise:
    """`Pointwise` lists the traits. With no `inputs`, the typing rule's signature is the op's."""
    named = tuple(map(Input, inputs.split()))
    schema = Schema(named, {}) if named else Schema.of(typing, by_position=True)
    op = Pointwise(name, typing, numpy, doc, schema, gradient_rule=gradient, **traits)
    register(op)
    return op


def _smooth(name: str, numpy: Function, doc: str, slope: Function, **traits: Any) -> Pointwise:
    return _declare(name, "x", _floating, numpy, doc, lambda x, dy: dy * slope(x), **traits)


def _stepped(name: str, typing: Function, numpy: Function, doc: str, **traits: Any) -> Pointwise:
    return _declare(
        name, "x", typing, numpy, doc, lambda x, dy: pass_nan(x, 0), is_step=True, **traits
    )


def _comparison(name: str, numpy: Function, symbol: str, **traits: Any) -> Pointwise:
    doc, cuda = f"x {symbol} y.", f"{{}} {symbol} {{}}"
    return _declare(name, "x y", _comparing, numpy, doc, cuda=cuda, is_step=True, **traits)


def _bitwise(name: str, numpy: Function, symbol: str, on_bool: Pointwise) -> Pointwise:
    def typing(*inputs: Value) -> Any:
        found = _integral(*inputs)
        return on_bool(*inputs) if found.result is DType.bool_ else found

    inputs = " ".join(on_bool.schema.input_names)
    doc = f"{symbol.format('x', 'y')}, on integers or bool."
    return _declare(name, inputs, typing, numpy, doc, cuda=symbol)


def pass_nan(x: Value, otherwise: Any) -> Value:
    """NaN where x is, for a slope that would not otherwise depend on x's value."""
    result: Value = where(isnan(x), x, otherwise)
    return result


@marked("picks_slope")
@internal(Composite, "PickSlope")
def pick_slope(*inputs: Value, by: str) -> Any:
    """The step function `by`, where it only chooses a gradient's branch, and so rounds nothing."""
    return builtins[by](*inputs)


def is_tie(x: Value, y: Value | int) -> Any:
    return pick_slope(x, y, by="Equal")


def _minimum_gradient(x: Value, y: Value, dy: Value) -> tuple[Value, Value]:
    is_less, is_equal, is_greater = (pick_slope(x, y, by=op) for op in ("Less", "Equal", "Greater"))
    tie_or_nan = where(is_equal, 0.5 * dy, math.nan)
    return (
        where(is_less, dy, where(is_greater, 0, tie_or_nan)),
        where(is_greater, dy, where(is_less, 0, tie_or_nan)),
    )


def _pow_gradient(x: Value, y: Value, dy: Value) -> tuple[Value, Value]:
    y = y if y.weak else y.astype(dy.dtype)
    dx = where(is_tie(y, 0), 0, dy * y * x ** (y - 1))
    return dx, where(is_tie(x, 0), 0, dy * x**y * log(x))


def is_one(x: Value) -> bool:
    return isinstance(x, Scalar) and x.literal and x.evaluate(()) == 1


def _without_a_one(node: Node, *factors: Value) -> Value | None:
    """Gradients begin with a product by one."""
    for x, factor in (factors, factors[::-1]):
        if is_one(factor) and (x.dtype, x.weak) == (node.outputs[0].dtype, node.outputs[0].weak):
            return x
    return None


def _tanh_slope(x: Value) -> Any:
    # 1 - tanh(x)**2 would cancel in the tails.
    decay = exp(-2 * abs(x))
    return 4 * decay * reciprocal(1 + decay) ** 2


def _erf_slope(x: Value) -> Any:
    return 2 / math.sqrt(math.pi) * exp(-(x * x))


def _log1p_from_log(x: Value) -> Any:
    rounded = 1 + x
    kept = rounded - 1  # The quotient makes up for the part of x that was rounded away.
    return where(kept == 0, x, log(rounded) * where(kept == x, 1, x / kept))


# Declared ahead, as gradient rules refer to them before they are made.
reciprocal: Pointwise
rsqrt: Pointwise
exp: Pointwise
cos: Pointwise
tan: Pointwise
tanh: Pointwise
cosh: Pointwise
where: Pointwise

# fmt: off
add = _declare("Add", "x y", _alike, np.add, "x + y.", lambda x, y, dy: (dy, dy),
               cuda="{} + {}", wraps=True,
               bounds=lambda x, y: Bounds(x.low + y.low, x.high + y.high))
sub = _declare("Sub", "x y", _signed, np.subtract, "x - y.", lambda x, y, dy: (dy, -dy),
               cuda="{} - {}", wraps=True)
mul = _declare("Mul", "x y", _alike, np.multiply, "x * y.", lambda x, y, dy: (dy * y, dy * x),
               cuda="{} * {}", wraps=True, bounds=Bounds.times, simplification_rule=_without_a_one)
div = _declare("Div", "x y", _floating, np.divide, "x / y. Integers give float32.",
               lambda x, y, dy: (dy / y, -(dy / y) * (x / y)),
               cuda="{} / {}", quick_cuda="quick::divide({}, {})", instructions=2)
pow = _declare("Pow", "x y", _powering, on_host.power,
               "x ** y. An integer to a negative power is rounded towards zero.", _pow_gradient,
               cuda="power({}, {})", has_branches=True, misses_whole_results=True)
minimum = _declare("Minimum", "x y", _alike, np.minimum,
                   "The smaller, or NaN if either is. Ties share the gradient.",
                   _minimum_gradient,
                   selects=True, onnx="Min", bounds=lambda x, y: Bounds(*map(min, x, y)))
maximum = _declare("Maximum", "x y", _alike, np.maximum,
                   "The larger, or NaN if either is. Ties share the gradient.",
                   lambda x, y, dy: _minimum_gradient(y, x, dy),
                   selects=True, onnx="Max", bounds=lambda x, y: Bounds(*map(max, x, y)))
neg = _declare("Neg", "x", _signed, np.negative, "-x.", lambda x, dy: -dy,
               cuda="-{}", wraps=True, instructions=0, selects=True,
               bounds=lambda x: Bounds(-x.high, -x.low))
abs = _declare("Abs", "x", _signed, np.abs, "|x|.",
               lambda x, dy: dy * pick_slope(x, by="Sign"),
               instructions=0, selects=True, bounds=lambda x: Bounds(0, x.magnitude))
identity = _declare("Identity", "x", _alike, np.asarray, "A copy of x.", lambda x, dy: dy,
                    cuda="{}", instructions=0, selects=True, only_converts=True)
stop_gradient = _declare("StopGradient", "x", _alike, np.asarray, "x, with no gradient.",
                         lambda x, dy: None, cuda="{}", selects=True, onnx=lambda x: x)
stop_gradient.simplification_rule = lambda node, x: None if node.origin.backend else x

sign = _stepped("Sign", _signed, np.sign, "-1, 0 or 1.")
floor = _stepped("Floor", _rounding, np.floor, "x, rounded down.")
ceil = _stepped("Ceil", _rounding, np.ceil, "x, rounded up.")
round = _stepped("Round", _rounding, np.rint, "The nearest whole number; ties go to the even one.",
                 cuda="rint({})")

reciprocal = _smooth("Reciprocal", np.reciprocal, "1 / x.", lambda x: -(reciprocal(x) ** 2),
                     cuda="1 / {}", quick_cuda="quick::divide(1, {})")
sqrt = _smooth("Sqrt", np.sqrt, "The square root.", lambda x: 0.5 * rsqrt(x),
               quick_cuda="quick::sqrt({})", instructions=4)
rsqrt = _smooth("Rsqrt", lambda x: 1 / np.sqrt(x), "1 / sqrt(x).",
                lambda x: -0.5 * rsqrt(x) * rsqrt(x) * rsqrt(x),
                quick_cuda="quick::rsqrt({})", instructions=4, misses_whole_results=True,
                onnx=lambda x: 1 / sqrt(x))
exp = _smooth("Exp", np.exp, "e ** x.", lambda x: exp(x),
              quick_cuda="quick::exp({})", instructions=2,
              bounds=lambda x: Bounds(0, math.exp(x.high) if x.high < 88 else math.inf))
expm1 = _smooth("Expm1", np.expm1, "e ** x - 1, exact near 0.", exp,
                quick_cuda="quick::expm1({})", instructions=7,
                onnx=lambda x: tanh(x / 2) * (exp(x) + 1))
log = _smooth("Log", np.log, "The natural logarithm.", reciprocal,
              cuda="logarithm({})", quick_cuda="quick::log({})", instructions=4,
              misses_whole_results=True)
log1p = _smooth("Log1p", np.log1p, "log(1 + x), exact near 0.", lambda x: reciprocal(1 + x),
                quick_cuda="quick::log1p({})", instructions=7, onnx=_log1p_from_log)
erf = _smooth("Erf", on_host.erf, "The error function.", _erf_slope,
              cuda="error_function({})", quick_cuda="quick::erf({})", instructions=11)
erfc = _smooth("Erfc", on_host.erfc, "1 - erf(x), exact in the tail.", lambda x: -_erf_slope(x),
               cuda="complementary_erf({})", quick_cuda="quick::erfc({})", instructions=11,
               onnx=lambda x: 1 - erf(x))
sin = _smooth("Sin", np.sin, "The sine.", lambda x: cos(x), has_branches=True)
cos = _smooth("Cos", np.cos, "The cosine.", lambda x: -sin(x), has_branches=True)
tan = _smooth("Tan", np.tan, "The tangent.", lambda x: 1 + tan(x) ** 2, has_branches=True)
atan = _smooth("Atan", np.arctan, "The inverse tangent.", lambda x: reciprocal(1 + x * x),
               has_branches=True)
sinh = _smooth("Sinh", np.sinh, "The hyperbolic sine.", lambda x: cosh(x), has_branches=True)
cosh = _smooth("Cosh", np.cosh, "The hyperbolic cosine.", sinh, has_branches=True)
tanh = _smooth("Tanh", np.tanh, "The hyperbolic tangent.", _tanh_slope,
               quick_cuda="quick::tanh({})", instructions=9)

equal = _comparison("Equal", np.equal, "==")
not_equal = _comparison("NotEqual", np.not_equal, "!=", onnx=lambda x, y: ~equal(x, y))
less = _comparison("Less", np.less, "<")
less_equal = _comparison("LessOrEqual", np.less_equal, "<=")
greater = _comparison("Greater", np.greater, ">")
greater_equal = _comparison("GreaterOrEqual", np.greater_equal, ">=")
isnan = _declare("IsNaN", "x", _comparing, np.isnan, "Whether x is NaN.", cuda="{0} != {0}")
logical_and = _declare("And", "x y", _logical, np.logical_and, "x & y, on bool.", cuda="{} && {}")
logical_or = _declare("Or", "x y", _logical, np.logical_or, "x | y, on bool.", cuda="{} || {}")
logical_xor = _declare("Xor", "x y", _logical, np.logical_xor, "x ^ y, on bool.", cuda="{} != {}")
logical_not = _declare("Not", "x", _logical, np.logical_not, "~x, on bool.", cuda="!{}")

bitwise_and = _bitwise("BitwiseAnd", np.bitwise_and, "{} & {}", logical_and)
bitwise_or = _bitwise("BitwiseOr", np.bitwise_or, "{} | {}", logical_or)
bitwise_xor = _bitwise("BitwiseXor", np.bitwise_xor, "{} ^ {}", logical_xor)
bitwise_not = _bitwise("BitwiseNot", np.invert, "~{}", logical_not)
left_shift = _declare("LeftShift", "x y", _shifting, np.left_shift,
                      "x << y. A negative y, or one past the width, gives 0.",
                      cuda="left_shift({}, {})")
right_shift = _declare("RightShift", "x y", _shifting, np.right_shift,
                       "x >> y. A negative y, or one past the width, leaves the sign: 0 or -1.",
                       cuda="right_shift({}, {})")

floor_divide = _declare("FloorDivide", "x y", _dividing, np.floor_divide,
                        "x // y, rounded down. An integer divided by 0 gives 0.",
                        lambda x, y, dy: (pass_nan(maximum(x, y), 0),) * 2,
                        cuda="floor_divide({}, {})", is_step=True, has_branches=True)
mod = _declare("Mod", "x y", _dividing, np.mod,
               "x % y, with the sign of y. An integer divided by 0 leaves 0.",
               lambda x, y, dy: (dy, -dy * pick_slope(x, y, by="FloorDivide")),
               cuda="floored_mod({}, {})", is_step=True, has_branches=True)

where = _declare("Where", "condition x y", _selecting, np.where,
                 "x where the condition holds, else y.",
                 lambda on, x, y, dy: (None, where(on, dy, 0), where(on, 0, dy)),
                 cuda="{} ? {} : {}", selects=True)
cast = _declare("Cast", "", _casting, on_host.cast,
                "x in another dtype. To an integer, a float truncates and saturates; NaN is 0.",
                lambda x, dy, *, dtype: dy, cuda="cast<{dtype}>({})", only_converts=True)
# fmt: on
