"""Arithmetic, maths and selection, element by element."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from oprt import ops
from oprt.dtypes import DType
from oprt.graph.ir import Value
from oprt.ops import ufuncs
from oprt.ops.widening import computed
from oprt.torch.aten import kinks
from oprt.torch.aten.promotion import promote_all, promoted, promotes
from oprt.torch.aten.table import Call, converts

# fmt: off
promote_all(
    mul=ops.mul, neg=ops.neg, abs=kinks.absolute, reciprocal=ops.reciprocal,
    remainder=ops.mod, fmod=ufuncs.fmod, copysign=ufuncs.copysign,
    maximum=kinks.maximum, minimum=kinks.minimum,
    clamp_min=kinks.clamp_min, clamp_max=kinks.clamp_max,
    sqrt=ops.sqrt, rsqrt=ops.rsqrt, hypot=ufuncs.hypot, erf=ops.erf, erfc=ops.erfc,
    exp=ops.exp, exp2=ufuncs.exp2, expm1=ops.expm1,
    log=ops.log, log2=ufuncs.log2, log10=ufuncs.log10, log1p=ops.log1p,
    sin=ops.sin, cos=ops.cos, tan=ops.tan, sinh=ops.sinh, cosh=ops.cosh, tanh=ops.tanh,
    asin=ufuncs.asin, acos=ufuncs.acos, atan=ops.atan, atan2=kinks.atan2,
    asinh=ufuncs.asinh, acosh=ufuncs.acosh, atanh=ufuncs.atanh,
    # NumPy's functions record their formulas when they are given tracers.
    logaddexp=np.logaddexp, logaddexp2=np.logaddexp2, deg2rad=np.deg2rad, rad2deg=np.rad2deg,
)
# fmt: on
promote_all(
    add=lambda x, y, alpha=1: ops.add(x, scaled(y, alpha)),
    sub=lambda x, y, alpha=1: ops.sub(x, scaled(y, alpha)),
    rsub=lambda x, y, alpha=1: ops.sub(y, scaled(x, alpha)),
    addcmul=lambda x, a, b, value: x + scaled(a, *promoted(x.dtype, value)) * b,
    addcdiv=lambda x, a, b, value: x + scaled(a, value) / b,
    floor=lambda x: ops.floor(kinks.flat(x)),
    ceil=lambda x: ops.ceil(kinks.flat(x)),
    trunc=lambda x: ufuncs.trunc(kinks.flat(x)),
    frac=lambda x: x - ops.stop_gradient(ufuncs.trunc(x)),
    floor_divide=lambda x, y: ops.stop_gradient(ops.floor_divide(x, y)),
    fmax=lambda x, y: ops.where((x >= y) | ops.isnan(y), x, y),
    fmin=lambda x, y: ops.where((x <= y) | ops.isnan(y), x, y),
)


def scaled(x: Any, factor: Any) -> Any:
    return x if factor == 1 else x * factor


@promotes("div")
def _div(x: Any, y: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return ops.div(x, y)
    x, y = (kinks.flat(each) if isinstance(each, Value) else each for each in (x, y))
    if rounding_mode == "floor":
        return ops.floor_divide(x, y)
    remainder = ufuncs.fmod(x, y)
    if remainder.dtype.is_floating:
        return ufuncs.trunc(ops.div(x, y))
    return (x - remainder) // y


# torch computes these so too, which shows at -0 and -inf.
_POWERS: dict[float, Any] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: ops.sqrt,
    -0.5: ops.rsqrt,
    -1: ops.reciprocal,
}


@promotes("pow")
def _pow(x: Any, exponent: Any) -> Any:
    if not isinstance(exponent, Value) and exponent in _POWERS:
        return _POWERS[exponent](x)
    return ops.pow(x, exponent)


@promotes("sign", "sgn")
def _sign(x: Value) -> Any:
    """Of NaN and of -0, it is 0."""
    return x if x.dtype is DType.bool_ else ops.where((x > 0) | (x < 0), ops.sign(kinks.flat(x)), 0)


@converts("round")
def _round(x: Value, *, decimals: int = 0) -> Any:
    if not decimals:
        return ops.round(kinks.flat(x))
    x, scale = computed(x), 10.0 ** abs(decimals)
    return _round(x * scale) / scale if decimals > 0 else _round(x / scale) * scale


@promotes("clamp")
def _clamp(x: Value, low: Any, high: Any) -> Any:
    x = x if low is None else kinks.clamp_min(x, low)
    return x if high is None else kinks.clamp_max(x, high)


@promotes("lerp")
def _lerp(start: Value, end: Value, weight: Any) -> Any:
    """From the nearer end, so that both ends are exact."""
    span, is_early = end - start, abs(weight) < 0.5
    if isinstance(weight, Value):
        return ops.where(is_early, start, end) + span * ops.where(is_early, weight, weight - 1)
    return start + span * weight if is_early else end + span * (weight - 1)


@promotes("xlogy")
def _xlogy(x: Any, y: Any) -> Any:
    is_undefined = ops.equal(x, 0) & (ops.less_equal(y, 0) | ops.equal(y, math.inf))
    return x * ops.log(ops.where(is_undefined, 1, y))


@converts("nan_to_num")
def _nan_to_num(x: Any, nan: float | None, posinf: float | None, neginf: float | None) -> Any:
    return np.nan_to_num(x, nan=nan or 0.0, posinf=posinf, neginf=neginf)


@converts("where.self")
def _where(condition: Value, x: Value, y: Value, *, call: Call) -> Any:
    return ops.where(condition.astype(DType.bool_), *promoted(call.dtype, x, y))


@converts("masked_fill")
def _masked_fill(x: Value, mask: Value, value: Any) -> Any:
    return ops.where(mask, *promoted(x.dtype, value, x))
