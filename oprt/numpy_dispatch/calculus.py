"""Differences, integrals and convolutions of samples."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from oprt import ops
from oprt.dtypes import DType
from oprt.errors import ArgumentValueError
from oprt.graph.ir import common_dtype
from oprt.layout import checked_axes
from oprt.numpy_dispatch.table import (
    Array,
    as_array,
    as_floating,
    converts,
    one_axis,
    require_one_of,
    require_vectors,
)
from oprt.ops.rearranging import along, resized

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
    steps = _steps(spacing, f, axis) if spacing.ndim else spacing
    chords = _diff(f, axis=axis) / steps
    if spacing.ndim:
        (left, right), (h0, h1) = _neighbours(chords, axis), _neighbours(steps, 0)
        inner = (h1 * left + h0 * right) / (h0 + h1)
    else:
        before, after = _neighbours(f, axis, 2)
        inner = (after - before) / (2 * steps)
    first, last = (
        along(chords, axis, end)
        if edge_order == 1
        else 2 * along(chords, axis, end) - along(inner, axis, end)
        for end in (slice(1), slice(-1, None))
    )
    return np.concatenate([first, inner, last], axis, dtype=f.dtype)


@converts("convolve")
def _convolve(a: Array, v: Array, mode: str = "full") -> Array:
    require_one_of("mode", mode, "full", "same", "valid")
    a, v = np.atleast_1d(a, v)
    require_vectors(a=a, v=v)
    if not (a.size and v.size):
        raise ArgumentValueError(f"needs elements in both, got shapes {a.shape} and {v.shape}.")
    dtype, (a, v) = common_dtype(a, v), (a, v) if len(a) >= len(v) else (v, a)
    taps, weights = len(v), v[::-1].astype(dtype.computed_in)
    margins = {"full": taps - 1, "same": (taps // 2, (taps - 1) // 2), "valid": 0}[mode]
    a = np.pad(a, margins).astype(dtype.computed_in)
    if taps > MOST_UNROLLED_TAPS:
        return (sliding_window_view(a, taps) * weights).sum(1).astype(dtype)
    first, *terms = (a[at : len(a) - taps + 1 + at] * weights[at] for at in range(taps))
    return sum(terms, first).astype(dtype)


@converts("correlate")
def _correlate(a: Array, v: Array, mode: str = "valid") -> Array:
    require_vectors(a=a, v=v)
    return _convolve(a, v[::-1], mode) if len(a) >= len(v) else _convolve(v, a[::-1], mode)[::-1]
