"""The contents of values that depend on shapes and constants alone, worked out on the host.

The arrays are strided views, which store one element for an axis that is uniform, and one for each
diagonal where those are. So a causal mask costs its length, not its area.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from oprt.graph.indexing import Gather, Iota, is_fetch
from oprt.graph.ir import Node
from oprt.graph.primitives import Concatenation, Pointwise, Reduction, View
from oprt.layout import Shape, broadcast_shapes

Array = np.ndarray[Any, Any]

MAX_ELEMENTS = 2**21  # That one op may work out.
# These give the same on (x + c, y + c) as on (x, y).
_SHIFT_INVARIANT = {"Sub", "Equal", "NotEqual", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}


def can_evaluate(node: Node) -> bool:
    """Only what gives the same on every device."""
    if isinstance(op := node.op, Pointwise):
        return not (node.outputs[0].dtype.is_floating and (op.quick_cuda or op.has_branches))
    if isinstance(op, Reduction) or node.builtin == "Scan":
        return op.selects or not node.outputs[0].dtype.is_floating
    return isinstance(op, Iota | View | Gather | Concatenation) and not is_fetch(node)


def evaluated(node: Node, arrays: Sequence[Array]) -> Array | None:
    """A primitive's result, in the dtype that it is computed in, or None if that costs too much."""
    op, (result,) = node.op, node.outputs
    if not result.size:
        return np.empty(result.shape, result.dtype.computed_in.numpy)
    with np.errstate(all="ignore"):
        if isinstance(op, View):
            return _view(node, *arrays)
        if isinstance(op, Pointwise):
            return _pointwise(node, op, arrays)
        if isinstance(op, Iota):
            found = _iota(node)
        elif isinstance(op, Gather):
            found = _gather(node, *arrays)
        elif isinstance(op, Concatenation):
            found = _concatenation(node, arrays)
        else:
            found = _totals(node, *arrays)
    return None if found is None else np.broadcast_to(_stored(node, found), result.shape)


def compact(x: Array) -> Array:
    """With size 1 along the axes that it is broadcast along."""
    return x[(..., *(slice(None if step else 1) for step in x.strides))]


def compressed(x: Array) -> Array:
    """With size 1 along the axes that it is uniform along."""
    x = compact(x)
    for axis in range(x.ndim):
        lines = np.moveaxis(x, axis, 0)
        if len(lines) > 1 and (lines[-1] == lines[0]).all() and (lines == lines[0]).all():
            x = np.take(x, [0], axis)
    return x


def has_uniform_diagonals(x: Array) -> bool:
    return x.ndim > 1 and x.strides[-2] == -x.strides[-1]


def diagonals(x: Array) -> Array:
    """The first element of each diagonal of each matrix, from the bottom left to the top right."""
    x = x[tuple(slice(None if step else 1) for step in x.strides[:-2])]
    return np.concatenate([x[..., :0:-1, 0], x[..., 0, :]], -1)


def from_diagonals(line: Array, shape: Shape) -> Array:
    line = np.broadcast_to(line, (*shape[:-2], sum(shape[-2:]) - 1))
    *outer, step = line.strides
    return as_strided(line[..., shape[-2] - 1 :], shape, (*outer, -step, step))


def _fits(shape: Shape) -> bool:
    return math.prod(shape) <= MAX_ELEMENTS


def _stored(node: Node, found: Any) -> Array:
    dtype = node.outputs[0].dtype
    return compressed(np.asarray(found)).astype(dtype.numpy).astype(dtype.computed_in.numpy)


def _view(node: Node, x: Array) -> Array | None:
    assert isinstance(node.op, View)
    shape, strides = node.outputs[0].shape, tuple(step // x.itemsize for step in x.strides)
    if shape == x.shape and not hasattr(node.op, "strides_rule"):
        return x
    if (placed := node.op.strides_rule(node.inputs[0], strides, **node.attributes)) is None:
        return _reshaped(x, shape)
    first = as_strided(x, (2,), (placed[1] * x.itemsize,))[1:]
    return as_strided(first, shape, [step * x.itemsize for step in placed[0]])


def _reshaped(x: Array, shape: Shape) -> Array | None:
    return np.broadcast_to(compressed(x.reshape(shape)), shape) if _fits(shape) else None


def _pointwise(node: Node, op: Pointwise, arrays: Sequence[Array]) -> Array | None:
    shape = node.outputs[0].shape
    whole = [np.broadcast_to(x, shape) for x in arrays]
    by_diagonals = len(shape) > 1 and min(shape[-2:]) > 1
    by_diagonals = by_diagonals and (
        all(map(has_uniform_diagonals, whole))
        or (node.builtin in _SHIFT_INVARIANT and _rise_together(*whole))
    )
    parts = list(map(diagonals if by_diagonals else compact, whole))
    if not _fits(broadcast_shapes(*(x.shape for x in parts))):
        return None
    operands = (x.astype(to.numpy) for x, to in zip(parts, op.operand_dtypes(node), strict=True))
    found = _stored(node, op.on_host(*operands, **node.attributes))
    return from_diagonals(found, shape) if by_diagonals else np.broadcast_to(found, shape)


def _rise_together(x: Array, y: Array) -> bool:
    """Whether one counts the rows and the other the columns, in equal steps."""
    rows, columns = sorted(map(compact, (x, y)), key=lambda each: each.shape[-1])
    if {x.dtype.kind, y.dtype.kind} != {"i"} or rows.shape[-1] > 1 or columns.shape[-2] > 1:
        return False
    down, across = np.diff(rows, axis=-2), np.diff(columns)
    if not (down.size and across.size) or max(np.abs(rows).max(), np.abs(columns).max()) >= 2**30:
        return False
    return bool(down.min() == down.max() == across.min() == across.max())


def _iota(node: Node) -> Array | None:
    function = node.attributes["function"]
    shape = function.varying_shape(node.outputs[0].shape)
    if not _fits(shape):
        return None
    terms = zip(function.steps, np.indices(shape, sparse=True), strict=True)
    return np.asarray(function.start + sum(step * positions for step, positions in terms))


def _gather(node: Node, x: Array, *indices: Array) -> Array | None:
    rank, remaining, positions = node.outputs[0].ndim, map(compact, indices), []
    for axis, size, step in zip(node.attributes["axes"], x.shape, x.strides, strict=True):
        if axis is None:
            at = next(remaining)
            if not _fits(at.shape) or at.min() < -size or at.max() >= size:
                return None
        else:
            at = np.arange(size).reshape(size, *[1] * (rank - 1 - axis))
        positions.append(at if step else np.zeros((), int))
    return x[tuple(positions)] if _fits(broadcast_shapes(*(at.shape for at in positions))) else None


def _concatenation(node: Node, parts: Sequence[Array]) -> Array | None:
    (result,) = node.outputs
    if not _fits(result.shape):
        return None
    joined = np.zeros(result.shape, result.dtype.computed_in.numpy)
    for part, ranges in zip(parts, node.attributes["windows"], strict=True):
        joined[np.ix_(*ranges)] = part
    return joined


def _totals(node: Node, x: Array) -> Array | None:
    """A reduction or a scan."""
    (result,), axis = node.outputs, node.attributes["axis"]
    dtype, axes = result.dtype.computed_in.numpy, np.atleast_1d(axis)
    x = x[(..., *(slice(None if step or at in axes else 1) for at, step in enumerate(x.strides)))]
    if not (x.size and _fits(x.shape)):
        return None
    if isinstance(node.op, Reduction):
        return np.asarray(
            node.op.ufunc.reduce(x, axis, dtype, keepdims=node.attributes["keepdims"])
        )
    backwards = axis if node.attributes["reverse"] else ()
    ufunc = getattr(np, node.attributes["by"])
    totals: Array = ufunc.accumulate(np.flip(x, backwards), axis, dtype)
    return np.flip(totals, backwards)
