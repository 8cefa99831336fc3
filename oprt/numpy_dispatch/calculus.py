"""Differences, integrals and convolutions of samples."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from oprt import ops
from oprt.dtypes import DType
from oprt.errors import ArgumentTypeError, ArgumentValueError
from oprt.graph.ir import common_dtype
from oprt.layout import checked_axes, resized
from oprt.numpy_dispatch.table import (
    Array,
    as_array,
    as_floating,
    converts,
    one_axis,
    require_one_of,
    require_vectors,
)
from oprt.ops.rearranging import along
from oprt.ops.views import size_at_launch

MOST_UNROLLED_TAPS = 16  # Each is an operand of one pointwise kernel. More make a reduction.


def _neighbours(x: Array, axis: int, distance: int = 1) -> tuple[Array, Array]:
    return along(x, axis, slice(-distance)), along(x, axis, slice(distance, None))


@converts("diff")
def _diff(
    a: Array, n: int = 1, axis: int = -1, prepend: Array = None, append: Array = None
) -> Array:
    if n < 0:
        raise ArgumentValueError(f"n must not be negative, got {n}.")
    if n and not (prepend is None and append is None):
        end = resized(a.shape, one_axis(axis, a.ndim), 1)
        parts = [x for x in (prepend, a, append) if x is not None]
        dtype = common_dtype(*parts)
        a = ops.concat([x if x.ndim else ops.expand(x.astype(dtype), end) for x in parts], axis)
    for _ in range(n):
        before, after = _neighbours(a, axis)
        a = after != before if a.dtype is DType.bool_ else after - before
    return a


@converts("ediff1d")
def _ediff1d(ary: Array, to_end: Array = None, to_begin: Array = None) -> Array:
    parts = [x for x in (to_begin, _diff(ary.ravel()), to_end) if x is not None]
    return np.concatenate(parts, axis=None, dtype=ary.dtype)


@converts("unwrap")
def _unwrap(p: Array, discont: Any = None, axis: int = -1, *, period: Any = math.tau) -> Array:
    if not p.dtype.is_floating:
        raise ArgumentTypeError(f"takes floats, got {p.dtype}. Cast it.")
    jumps, result = _diff(p, axis=axis), p.copy()
    turns = np.sign(jumps) * np.ceil(abs(jumps) / period - 0.5)  # Half a period is no turn.
    is_smooth = abs(jumps) < (period / 2 if discont is None else discont)
    later = along(result, axis, slice(1, None))
    later -= period * np.cumsum(np.where(is_smooth, 0, turns), axis)
    return result


def _steps(coordinates: Array, y: Array, axis: int) -> Array:
    """The distances between y's samples, from a vector of their coordinates."""
    if coordinates.shape != (y.shape[axis],):
        raise ArgumentValueError(
            f"coordinates {coordinates.shape} do not match axis {axis} of shape {y.shape}."
        )
    return _diff(coordinates).reshape(-1, *[1] * (y.ndim - 1 - axis))


@converts("trapezoid", "trapz")
def _trapezoid(y: Array, x: Array = None, dx: Any = 1.0, axis: int = -1) -> Array:
    axis = one_axis(axis, y.ndim)
    if x is not None:
        dx = _steps(x, y, axis) if x.ndim == 1 else _diff(x, axis=axis)
    before, after = _neighbours(y, axis)
    return (dx * (after + before) / 2.0).sum(axis)


@converts("gradient")
def _gradient(f: Array, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    require_one_of("edge_order", edge_order, 1, 2)
    axes = range(f.ndim) if axis is None else checked_axes(axis, f.ndim)
    spacings = list(map(as_array, varargs or [1.0]))
    if len(spacings) == 1 and not spacings[0].ndim:
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise ArgumentValueError(f"got {len(spacings)} spacings for {len(axes)} axes.")
    pairs = zip(spacings, axes, strict=True)
    slopes = tuple(_derivative(as_floating(f), *pair, edge_order) for pair in pairs)
    return slopes[0] if len(slopes) == 1 else slopes


def _derivative(f: Array, spacing: Array, axis: int, edge_order: int) -> Array:
    """The slope of the parabola through each three samples."""
    if f.shape[axis] <= edge_order:
        raise ArgumentValueError(
            f"axis {axis} of {f.shape} needs {edge_order + 1} samples or more."
        )
    if spacing.ndim:
        _steps(spacing, f, axis)  # It checks the length.

    def chords(part: slice) -> Array:
        samples = along(f, axis, part)
        steps = _steps(spacing[part], samples, axis) if spacing.ndim else spacing
        return _diff(samples, axis=axis) / steps

    def central(part: slice) -> Array:
        samples = along(f, axis, part)
        if not spacing.ndim:
            before, after = _neighbours(samples, axis, 2)
            return (after - before) / (2 * spacing)
        left, right = _neighbours(chords(part), axis)
        h0, h1 = _neighbours(_steps(spacing[part], samples, axis), 0)
        return (h1 * left + h0 * right) / (h0 + h1)

    first, last = chords(slice(2)), chords(slice(-2, None))
    if edge_order == 2:
        first, last = 2 * first - central(slice(3)), 2 * last - central(slice(-3, None))
    return np.concatenate([first, central(slice(None)), last], axis, dtype=f.dtype)


@converts("convolve")
def _convolve(a: Array, v: Array, mode: str = "full") -> Array:
    require_one_of("mode", mode, "full", "same", "valid")
    a, v = np.atleast_1d(a, v)
    require_vectors(a=a, v=v)
    if not (a.size and v.size):
        raise ArgumentValueError(f"needs elements in both, got shapes {a.shape} and {v.shape}.")
    dtype, (a, v) = common_dtype(a, v), (a, v) if len(a) >= len(v) else (v, a)
    taps, a, weights = len(v), a.astype(dtype.computed_in), v[::-1].astype(dtype.computed_in)
    overhang = {"full": 2 * (taps - 1), "same": taps - 1, "valid": 0}[mode]
    length, first = len(a) - taps + 1 + overhang, -overhang // 2
    # Products are padded, and not the samples, as 0 times an infinite weight would be NaN.
    if taps > MOST_UNROLLED_TAPS:
        at = ops.arange(first, first + length)[:, None] + ops.arange(taps)
        is_inside = (at >= 0) & (at < size_at_launch(len(a)))
        samples = np.where(is_inside, ops.gather(a, np.where(is_inside, at, 0)), False)
        return (samples * np.where(is_inside, weights, False)).sum(1).astype(dtype)
    terms = []
    for start, weight in enumerate(weights, first):
        products, before = a[max(start, 0) : start + length] * weight, max(-start, 0)
        terms.append(np.pad(products, (before, length - before - len(products))))
    return sum(terms[1:], terms[0]).astype(dtype)


@converts("correlate")
def _correlate(a: Array, v: Array, mode: str = "valid") -> Array:
    require_vectors(a=a, v=v)
    return _convolve(a, v[::-1], mode) if len(a) >= len(v) else _convolve(v, a[::-1], mode)[::-1]
