"""NumPy's and SciPy's ufuncs."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from oprt import ops
from oprt.dtypes import DType
from oprt.graph.ir import common_dtype
from oprt.numpy_dispatch.table import (
    CONVERTERS,
    Array,
    as_bool,
    as_floating,
    convert_all,
    converts,
)
from oprt.ops import ufuncs

# fmt: off
convert_all(
    add=ops.add, subtract=ops.sub, multiply=ops.mul, divide=ops.div, power=ops.pow,
    floor_divide=ops.floor_divide, remainder=ops.mod, fmod=ufuncs.fmod, matmul=ops.matmul,
    negative=ops.neg, positive=ops.identity, conjugate=ops.identity, sign=ops.sign,
    copysign=ufuncs.copysign, minimum=ops.minimum, maximum=ops.maximum,
    floor=ops.floor, ceil=ops.ceil, trunc=ufuncs.trunc,
    sqrt=ops.sqrt, cbrt=ufuncs.cbrt, hypot=ufuncs.hypot,
    exp=ops.exp, exp2=ufuncs.exp2, expm1=ops.expm1,
    log=ops.log, log2=ufuncs.log2, log10=ufuncs.log10, log1p=ops.log1p,
    sin=ops.sin, cos=ops.cos, tan=ops.tan, sinh=ops.sinh, cosh=ops.cosh, tanh=ops.tanh,
    arcsin=ufuncs.asin, arccos=ufuncs.acos, arctan=ops.atan, arctan2=ufuncs.atan2,
    arcsinh=ufuncs.asinh, arccosh=ufuncs.acosh, arctanh=ufuncs.atanh,
    equal=ops.equal, not_equal=ops.not_equal, less=ops.less, less_equal=ops.less_equal,
    greater=ops.greater, greater_equal=ops.greater_equal, isnan=ops.isnan,
    bitwise_and=ops.bitwise_and, bitwise_or=ops.bitwise_or, bitwise_xor=ops.bitwise_xor,
    invert=ops.bitwise_not, left_shift=ops.left_shift, right_shift=ops.right_shift,
)
# fmt: on
convert_all(
    absolute=lambda x: +x if x.dtype is DType.bool_ else abs(x),
    fabs=lambda x: abs(as_floating(x)),
    square=lambda x: x * x,
    reciprocal=lambda x: ops.reciprocal(x) if x.dtype.is_floating else x**-1,
    float_power=lambda x, y: x.astype(DType.float64) ** y.astype(DType.float64),
    rint=lambda x: ops.round(as_floating(x)),
    divmod=lambda x, y: divmod(x, y),
    modf=lambda x: (np.copysign(np.where(np.isinf(x), 0, x - np.trunc(x)), x), np.trunc(x * 1.0)),
    fmin=lambda x, y: np.minimum(_unless_nan(x, y), _unless_nan(y, x)),
    fmax=lambda x, y: np.maximum(_unless_nan(x, y), _unless_nan(y, x)),
    heaviside=lambda x, y: np.where(x == 0, y, np.maximum(np.sign(as_floating(x)), 0)),
    deg2rad=lambda x: x * (math.pi / 180),
    radians=lambda x: np.deg2rad(x),
    rad2deg=lambda x: x * (180 / math.pi),
    degrees=lambda x: np.rad2deg(x),
    logaddexp=lambda x, y: _log_of_sum(x, y, lambda gap: np.log1p(np.exp(gap))),
    logaddexp2=lambda x, y: _log_of_sum(x, y, lambda gap: np.log1p(np.exp2(gap)) / math.log(2)),
    isinf=lambda x: np.fabs(x) == math.inf,
    isfinite=lambda x: np.fabs(x) < math.inf,
    signbit=lambda x: np.copysign(1, x) < 0,
    logical_and=lambda x, y: as_bool(x) & as_bool(y),
    logical_or=lambda x, y: as_bool(x) | as_bool(y),
    logical_xor=lambda x, y: as_bool(x) ^ as_bool(y),
    logical_not=lambda x: ~as_bool(x),
)


def _unless_nan(x: Array, otherwise: Array) -> Array:
    return np.where(np.isnan(x), otherwise, x)


def _log_of_sum(x: Array, y: Array, excess: Callable[[Array], Array]) -> Array:
    """The larger, and a function of the gap. `maximum` would lose the curvature at a tie."""
    high: Any = np.where(x > y, x, y)
    low: Any = np.where(x > y, y, x)
    return high + excess(np.where((x == y) & np.isinf(x), 0, low - high))


def _times(x: Array, logarithm: Array, y: Array) -> Array:
    """x times a logarithm of y, where 0 times an infinity is 0."""
    return x * np.where((x == 0) & ~np.isfinite(logarithm) & ~np.isnan(y), 0, logarithm)


@converts("scipy.special.logit")
def _logit(p: Array) -> Array:
    is_central = abs(p - 0.5) < 0.25  # There the logarithm of the odds would cancel.
    central = 2 * np.arctanh(np.where(is_central, 2 * p - 1, 0))
    return np.where(is_central, central, np.log(p / (1 - p)))


@converts("scipy.special.rel_entr")
def _rel_entr(x: Array, y: Array) -> Array:
    x, y = (as_floating(each.astype(common_dtype(x, y))) for each in (x, y))
    is_inside = (x > 0) & (y > 0)
    edge = np.where(np.isnan(x) | np.isnan(y), math.nan, np.where((x == 0) & (y >= 0), 0, math.inf))
    return np.where(is_inside, x * np.log(np.where(is_inside, x / y, 1)), edge)


_SPECIAL: dict[str, Any] = {
    "erf": ops.erf,
    "erfc": ops.erfc,
    "expit": ops.sigmoid,
    "expm1": ops.expm1,
    "log1p": ops.log1p,
    "exp2": ufuncs.exp2,
    "cbrt": ufuncs.cbrt,
    "exp10": lambda x: 10.0**x,
    "ndtr": lambda x: 0.5 * ops.erfc(x * -math.sqrt(0.5)),
    "log_expit": lambda x: -ops.softplus(-as_floating(x)),
    "xlogy": lambda x, y: _times(x, np.log(y), y),
    "xlog1py": lambda x, y: _times(x, np.log1p(y), y),
    "entr": lambda x: np.where(x < 0, -math.inf, -_times(x, np.log(x), x)),
}
CONVERTERS.update({f"scipy.special.{name}": each for name, each in _SPECIAL.items()})
