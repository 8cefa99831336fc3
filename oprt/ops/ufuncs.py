"""Further pointwise primitives, for NumPy's ufuncs and for ONNX. They have no public names."""

import math
from typing import Any

import numpy as np

from oprt.graph.ir import Value
from oprt.graph.primitives import Pointwise
from oprt.graph.registry import builtins
from oprt.graph.schema import Input, Schema
from oprt.ops.pointwise import (
    Function,
    atan,
    ceil,
    exp,
    floor,
    log,
    maximum,
    minimum,
    mod,
    pass_nan,
    pick_slope,
    reciprocal,
    rsqrt,
    sqrt,
    where,
)


def _like(model: Pointwise, name: str, ufunc: np.ufunc, rule: Function, **traits: Any) -> Pointwise:
    """An op with the typing of `model`, and a gradient `rule`."""
    schema, doc = Schema(tuple(map(Input, "xy"[: ufunc.nin])), {}), f"`numpy.{ufunc.__name__}`."
    builtins[name] = op = Pointwise(name, model.function, ufunc, doc, schema, **traits)
    op.gradient_rule = rule
    return op


def _smooth(name: str, ufunc: np.ufunc, slope: Function, **traits: Any) -> Pointwise:
    return _like(exp, name, ufunc, lambda x, dy: dy * slope(x), has_branches=True, **traits)


def _sign(x: Value) -> Any:
    return pick_slope(x, by="Sign")


def _fmod_gradient(x: Value, y: Value, dy: Value) -> tuple[Value, Value]:
    return dy, -dy * pick_slope(abs(x), abs(y), by="FloorDivide") * _sign(x) * _sign(y)


def _hypot_gradient(x: Value, y: Value, dy: Value) -> tuple[Value, Value]:
    length = hypot(x, y)
    length = where(pick_slope(length, 0, by="Equal"), 1, length)  # As for abs, the slope at 0 is 0.
    return dy * (x / length), dy * (y / length)


def _atan2_gradient(rise: Value, run: Value, dy: Value) -> tuple[Value, Value]:
    length = hypot(rise, run)  # Its square could overflow.
    return dy * (run / length / length), -dy * (rise / length / length)


def _ratio(x: Value, y: Value) -> Any:
    """|x / y|, where 0 / 0 is 0 and inf / inf is 1."""
    return where(abs(x) == abs(y), x != 0, abs(x / y))


def _hypot_from_sqrt(x: Value, y: Value) -> Any:
    larger = maximum(abs(x), abs(y))
    return larger * sqrt(1 + _ratio(minimum(abs(x), abs(y)), larger) ** 2)


def _atan2_from_atan(rise: Value, run: Value) -> Any:
    angle = atan(_ratio(rise, run))
    return copysign(where(copysign(1, run) < 0, math.pi - angle, angle), rise)


# Declared ahead, as rules refer to them before they are made.
hypot: Pointwise
copysign: Pointwise
exp2: Pointwise
cbrt: Pointwise

# fmt: off
fmod = _like(mod, "Fmod", np.fmod, _fmod_gradient,
             cuda="truncated_mod({}, {})", is_step=True, has_branches=True)
trunc = _like(floor, "Trunc", np.trunc, lambda x, dy: pass_nan(x, 0),
              is_step=True, onnx=lambda x: where(x < 0, ceil(x), floor(x)))
copysign = _like(exp, "CopySign", np.copysign,
                 lambda x, y, dy: (dy * _sign(x) * pick_slope(1, y, by="CopySign"), None),
                 is_step=True, onnx=lambda x, y: abs(x) * where((y < 0) | (1 / y < 0), -1, 1))
hypot = _like(exp, "Hypot", np.hypot, _hypot_gradient,
              has_branches=True, misses_whole_results=True, onnx=_hypot_from_sqrt)
atan2 = _like(exp, "Atan2", np.arctan2, _atan2_gradient, has_branches=True, onnx=_atan2_from_atan)

asin = _smooth("Asin", np.arcsin, lambda x: rsqrt((1 - x) * (1 + x)))
acos = _smooth("Acos", np.arccos, lambda x: -rsqrt((1 - x) * (1 + x)))
asinh = _smooth("Asinh", np.arcsinh, lambda x: reciprocal(hypot(x, 1)))
acosh = _smooth("Acosh", np.arccosh, lambda x: rsqrt(x - 1) * rsqrt(x + 1))
atanh = _smooth("Atanh", np.arctanh, lambda x: reciprocal((1 - x) * (1 + x)))
exp2 = _smooth("Exp2", np.exp2, lambda x: math.log(2) * exp2(x),
               misses_whole_results=True, onnx=lambda x: 2**x)
log2 = _smooth("Log2", np.log2, lambda x: reciprocal(x) / math.log(2),
               misses_whole_results=True, onnx=lambda x: log(x) / math.log(2))
log10 = _smooth("Log10", np.log10, lambda x: reciprocal(x) / math.log(10),
                misses_whole_results=True, onnx=lambda x: log(x) / math.log(10))
cbrt = _smooth("Cbrt", np.cbrt, lambda x: reciprocal(3 * cbrt(x) ** 2),
               misses_whole_results=True, onnx=lambda x: copysign(abs(x) ** (1 / 3), x))
# fmt: on
