"""Products and norms."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np

from oprt import ops
from oprt.errors import ArgumentTypeError, ArgumentValueError
from oprt.layout import checked_axes, padded
from oprt.numpy_dispatch.table import Array, as_array, convert_all, converts, fresh, require_one_of
from oprt.ops.widening import floating_dtype, wide


@converts("tensordot", "linalg.tensordot")
def _tensordot(a: Array, b: Array, axes: Any = 2) -> Array:
    if isinstance(axes, int | np.integer):
        axes = range(a.ndim - axes, a.ndim), range(axes)
    ours, theirs = checked_axes(axes[0], a.ndim), checked_axes(axes[1], b.ndim)
    inner = [a.shape[at] for at in ours]
    if inner != [b.shape[at] for at in theirs]:
        raise ArgumentValueError(f"axes {ours} of {a.shape} and {theirs} of {b.shape} differ.")
    a = np.moveaxis(a, ours, range(-len(ours), 0))
    b = np.moveaxis(b, theirs, range(len(theirs)))
    rows, columns, size = a.shape[: a.ndim - len(ours)], b.shape[len(ours) :], math.prod(inner)
    product = a.reshape(math.prod(rows), size) @ b.reshape(size, math.prod(columns))
    return fresh(product.reshape(rows + columns))


@converts("vecdot", "linalg.vecdot")
def _vecdot(x1: Array, x2: Array, *, axis: int = -1) -> Array:
    rows, columns = np.moveaxis(x1, axis, -1), np.moveaxis(x2, axis, -1)
    return fresh((rows[..., None, :] @ columns[..., None])[..., 0, 0])


@converts("linalg.multi_dot")
def _multi_dot(arrays: Any) -> Array:
    return functools.reduce(operator.matmul, map(as_array, arrays))


@converts("linalg.matrix_power")
def _matrix_power(a: Array, n: int) -> Array:
    if operator.index(n) < 0 or a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise ArgumentValueError(f"needs square matrices and n >= 0, got {a.shape} and {n}.")
    if n < 2:
        return a if n else np.zeros_like(a) + np.eye(a.shape[-1], dtype=a.dtype, like=a)
    half = _matrix_power(a @ a, n // 2)
    return half @ a if n % 2 else half


@converts("kron")
def _kron(a: Array, b: Array) -> Array:
    rank = max(a.ndim, b.ndim)
    sizes = list(zip(padded(a.shape, rank), padded(b.shape, rank), strict=True))
    outer = a.reshape([each for size, _ in sizes for each in (size, 1)])
    inner = b.reshape([each for _, size in sizes for each in (1, size)])
    return (outer * inner).reshape(list(map(math.prod, sizes)))


@converts("cross", "linalg.cross")
def _cross(a: Array, b: Array, *, axis: int = -1) -> Array:
    if not (a.ndim and b.ndim and a.shape[axis] == b.shape[axis] == 3):
        raise ArgumentValueError(f"needs vectors of 3 elements, got {a.shape} and {b.shape}.")
    (a0, a1, a2), (b0, b1, b2) = np.moveaxis(a, axis, 0), np.moveaxis(b, axis, 0)
    return ops.stack([a1 * b2 - a2 * b1, a2 * b0 - a0 * b2, a0 * b1 - a1 * b0], axis)


@converts("trace")
def _trace(a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Array:
    return np.sum(np.diagonal(a, offset, axis1, axis2), -1, dtype)


@converts("linalg.norm")
def _norm(x: Array, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Array:
    axes = tuple(range(x.ndim)) if axis is None else checked_axes(axis, x.ndim)
    if ord is None or (ord in ("fro", "f") and len(axes) == 2):
        return _vector_norm(x, axis=axes, keepdims=keepdims)
    if len(axes) == 1:
        return _vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
    require_one_of("the number of axes", len(axes), 1, 2)
    require_one_of("a matrix's ord", ord, "fro", 1, -1, math.inf, -math.inf)  # Others need an SVD.
    sums = _vector_norm(x, axis=axes[abs(ord) != 1], keepdims=True, ord=1)
    return (np.max if ord > 0 else np.min)(sums, axes, keepdims=keepdims)


@converts("linalg.vector_norm")
def _vector_norm(x: Array, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Array:
    if not isinstance(ord, int | float | np.number):
        raise ArgumentTypeError(f"a vector's ord must be a number that is not traced, got {ord!r}.")
    terms = wide(x)
    if math.isinf(ord):
        norm = (np.max if ord > 0 else np.min)(abs(terms), axis, keepdims=keepdims)
    elif ord == 2:
        norm = np.sqrt(np.sum(terms * terms, axis, keepdims=keepdims))
    else:
        norm = np.sum(abs(terms) ** ord if ord else terms != 0, axis, keepdims=keepdims)
        norm = norm ** (1 / ord) if ord else norm
    return norm.astype(floating_dtype(x))


convert_all(
    dot=lambda a, b: _tensordot(a, b, (-1, max(b.ndim - 2, 0))) if a.ndim and b.ndim else a * b,
    inner=lambda a, b: _tensordot(a, b, (-1, -1)) if a.ndim and b.ndim else a * b,
    vdot=lambda a, b: a.ravel() @ b.ravel(),
    outer=lambda a, b: a.ravel()[:, None] * b.ravel(),
    matvec=lambda a, b: (a @ b[..., None])[..., 0],
    vecmat=lambda a, b: (a[..., None, :] @ b)[..., 0, :],
)
