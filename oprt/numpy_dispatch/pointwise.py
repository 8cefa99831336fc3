"""Elementwise functions that are not ufuncs."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np

from oprt import ops
from oprt.dtypes import DType
from oprt.errors import ArgumentTypeError, ArgumentValueError
from oprt.numpy_dispatch.refusals import sized_by_data
from oprt.numpy_dispatch.table import Array, as_array, as_bool, convert_all, converts, fresh
from oprt.ops.widening import wide

convert_all(
    real=lambda val: val,
    imag=lambda val: np.zeros_like(val),
    fix=lambda x: np.trunc(x),
    isposinf=lambda x: x == math.inf,
    isneginf=lambda x: x == -math.inf,
)


@converts("where")
def _where(condition: Array, x: Array = None, y: Array = None, /) -> Array:
    if x is None or y is None:
        raise ArgumentTypeError(f"with one argument, {sized_by_data('where')}")
    return ops.where(as_bool(condition), x, y)


@converts("select")
def _select(condlist: Any, choicelist: Any, default: Array = 0) -> Array:
    if len(condlist) != len(choicelist):
        raise ArgumentValueError(f"got {len(condlist)} conditions for {len(choicelist)} choices.")
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        default = ops.where(as_array(condition), as_array(choice), default)
    return default


@converts("piecewise")
def _piecewise(x: Array, condlist: Any, funclist: Any, *args: Any) -> Array:
    """By masked assignment, which refuses a function that is not elementwise."""
    masks = as_bool(as_array(condlist))
    masks = list(masks) if masks.ndim > x.ndim else [masks]
    if len(funclist) == len(masks) + 1:
        masks.append(~functools.reduce(operator.or_, masks))
    if len(funclist) != len(masks):
        raise ArgumentValueError(f"got {len(masks)} conditions for {len(funclist)} functions.")
    y = np.zeros_like(x)
    for mask, piece in zip(masks, funclist, strict=True):
        y[mask] = piece(x[mask], *args) if callable(piece) else piece
    return y


@converts("choose")
def _choose(a: Array, choices: Any) -> Array:
    return _select([a == at for at in range(len(choices))], choices)


@converts("clip")
def _clip(
    a: Array, a_min: Array = None, a_max: Array = None, *, min: Array = None, max: Array = None
) -> Array:
    """`ops.clip` would make integers floating."""
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    a = ops.identity(a) if low is None else ops.maximum(a, low)
    return a if high is None else ops.minimum(a, high)


@converts("round", "around")
def _round(a: Array, decimals: int = 0) -> Array:
    scale = 10.0 ** abs(operator.index(decimals))
    if decimals < 0:
        scaled = (a if a.dtype.is_floating else a.astype(DType.float64)) / scale
        return (ops.round(scaled) * scale).astype(a.dtype)
    return ops.round(a * scale) / scale if decimals and a.dtype.is_floating else ops.round(a)


def _largest(dtype: DType) -> float:
    """From the bits below infinity's, as `np.finfo` does not know bfloat16."""
    bits = np.array(math.inf, dtype.numpy).view(f"i{dtype.itemsize}")
    return float((bits - 1).view(dtype.numpy))


@converts("nan_to_num")
def _nan_to_num(
    x: Array, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Array:
    result = fresh(x)
    if x.dtype.is_floating:
        largest = _largest(x.dtype)
        high = largest if posinf is None else posinf
        low = -largest if neginf is None else neginf
        result = _select([np.isnan(x), x == math.inf, x == -math.inf], [nan, high, low], x)
    if not copy:
        x[...] = result
    return result.astype(x.dtype) if copy else x


@converts("isclose")
def _isclose(
    a: Array, b: Array, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False
) -> Array:
    # float32 cannot tell large integers apart.
    b = b if a.dtype.is_floating or b.dtype.is_floating else b.astype(DType.float64)
    close = (abs(a - b) <= atol + rtol * np.abs(b)) & np.isfinite(b) | (a == b)
    return close | (np.isnan(a) & np.isnan(b)) if equal_nan else close


@converts("allclose")
def _allclose(
    a: Array, b: Array, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False
) -> Array:
    return _isclose(a, b, rtol, atol, equal_nan).all()


@converts("array_equal")
def _array_equal(a1: Array, a2: Array, equal_nan: bool = False) -> Any:
    if a1 is None or a2 is None or a1.shape != a2.shape:
        return False
    return ((a1 == a2) | (np.isnan(a1) & np.isnan(a2) & bool(equal_nan))).all()


@converts("sinc")
def _sinc(x: Array) -> Array:
    angle = math.pi * wide(x)
    divisor, series = np.where(x == 0, 1, angle), 1 - angle * angle / 6  # It has the curvature.
    return np.where(x == 0, series, np.sin(divisor) / divisor).astype((x * 1.0).dtype)


@converts("polyval")
def _polyval(p: Any, x: Array) -> Array:
    # Untraced coefficients stay an array, whose dtype counts as it does in NumPy.
    return functools.reduce(lambda y, term: y * x + term, as_array(p), np.zeros_like(x))
