"""The views that no subscript gives. Like any view, they see later writes to their source."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided, sliding_window_view

from oprt import ops
from oprt.errors import ArgumentValueError
from oprt.graph.ir import Value
from oprt.graph.tracer import unwrap, wrap
from oprt.layout import (
    Shape,
    Strides,
    as_integers,
    broadcast_shapes,
    broadcasts_to,
    checked_axes,
    checked_shape,
)
from oprt.numpy_dispatch.table import Array, as_array, converts
from oprt.ops.indexing import store
from oprt.ops.views import iota
from oprt.ops.windowed import sliding_windows
from oprt.sliding import Slide


class _Rearranged(NamedTuple):
    """The step to such a view, as a formula and as the NumPy function that it stands for."""

    source: Shape
    formula: Callable[[Array], Array]
    in_numpy: Callable[[Any], Any]

    def read(self, x: Value) -> Value:
        return unwrap(self.formula(wrap(x)))

    def write(self, x: Value, values: Value) -> Value:
        places = self.formula(iota(math.prod(self.source)).reshape(self.source))
        return unwrap(store(x.reshape(-1), values, places, axes=(None,)).reshape(self.source))

    def strides(self, source: Strides) -> Strides:
        unread = as_strided(np.empty(1, np.uint8), self.source, source)
        return tuple(self.in_numpy(unread).strides)


def _view(x: Array, formula: Callable[[Array], Array], in_numpy: Callable[[Any], Any]) -> Array:
    step = _Rearranged(x.shape, formula, in_numpy)
    return x._view(step.read(x.value), step)


def _read_only(x: Array) -> Array:
    x.read_only = "it is read-only, as in NumPy. Write to a copy."
    return x


@converts("broadcast_to")
def _broadcast_to(array: Array, shape: Any) -> Array:
    if not broadcasts_to(array.shape, shape := checked_shape(shape)):
        raise ArgumentValueError(f"cannot broadcast shape {array.shape} to {shape}.")
    view = _view(array, lambda x: ops.expand(x, shape), lambda x: np.broadcast_to(x, shape))
    return _read_only(view)


@converts("broadcast_arrays")
def _broadcast_arrays(*args: Any) -> tuple[Array, ...]:
    arrays = list(map(as_array, args))
    shape = broadcast_shapes(*(x.shape for x in arrays))
    return tuple(x if x.shape == shape else _broadcast_to(x, shape) for x in arrays)


@converts("lib.stride_tricks.sliding_window_view")
def _sliding_window_view(x: Array, window_shape: Any, axis: Any = None) -> Array:
    widths = as_integers(window_shape, "window_shape")
    axes = tuple(range(x.ndim)) if axis is None else checked_axes(axis, x.ndim)
    fits = all(0 <= width <= x.shape[at] for at, width in zip(axes, widths, strict=False))
    if len(axes) != len(widths) or not fits:
        raise ArgumentValueError(f"windows {widths} do not fit axes {axes} of {x.shape}.")

    def windows(x: Array) -> Array:
        for at, width in zip(axes, widths, strict=True):
            x = np.moveaxis(sliding_windows(np.moveaxis(x, at, -1), (Slide(width),)), -2, at)
        return x

    return _read_only(_view(x, windows, lambda x: sliding_window_view(x, widths, axes)))


@converts("diagonal")
def _diagonal(a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    a = np.moveaxis(a, (axis1, axis2), (-2, -1))
    *batch, rows, columns = a.shape
    top, left = max(-offset, 0), max(offset, 0)

    def diagonal(x: Array) -> Array:
        flat = x.reshape(*batch, rows * columns)[..., top * columns + left :: columns + 1]
        return flat[..., : max(min(rows - top, columns - left), 0)]

    return _read_only(_view(a, diagonal, lambda x: x.diagonal(offset, -2, -1)))


@converts("einsum")
def _einsum(*operands: Any, dtype: Any = None, optimize: Any = False) -> Array:
    """With one operand and nothing to sum, it is a view, as in `np.einsum("ii->i", a)[:] += 1`."""
    result = ops.einsum(*operands, dtype=dtype)
    at = int(isinstance(operands[0], str))
    if len(operands) > 3 - at or not result.ndim or result.dtype is not operands[at].dtype:
        return result

    def of(einsum: Callable[..., Any]) -> Callable[[Any], Any]:
        return lambda x: einsum(*operands[:at], x, *operands[at + 1 :])

    probe = np.zeros((1,) * operands[at].ndim)
    is_view = np.shares_memory(of(np.einsum)(probe), probe)
    return _view(operands[at], of(ops.einsum), of(np.einsum)) if is_view else result
