"""Ops that make, rearrange or index arrays."""

import itertools
import math
from typing import Any

import numpy as np

from oprt import ops
from oprt.dtypes import DType, as_dtype
from oprt.errors import ArgumentValueError, Unsupported
from oprt.graph.ir import Scalar, Value
from oprt.layout import checked_axes, dense_strides
from oprt.onnx.constants import constant, filled
from oprt.onnx.operators.table import convert_all, converts
from oprt.onnx.tensors import Array, dtype_of
from oprt.ops.matmul import as_matrix
from oprt.ops.views import positions

convert_all(
    Shape=lambda x, *, start=0, end=None: constant(x.shape[start:end], np.int64),
    Size=lambda x: constant(x.size, np.int64),
    Transpose=lambda x, *, perm=None: ops.transpose(x, perm),
    Squeeze=lambda x, *, axes=None: ops.squeeze(x, axes),
    Unsqueeze=lambda x, *, axes: ops.unsqueeze(x, axes),
    Flatten=lambda x, *, axis: as_matrix(x, axis),
    Expand=ops.expand,
    Concat=ops.concat,
)


def along(x: Value, axis: int, index: int | slice) -> Any:
    return x[(*[slice(None)] * checked_axes(axis, x.ndim)[0], index)]


def reversed_along(x: Value, axis: int) -> Any:
    return along(x, axis, slice(None, None, -1))


@converts("Constant")
def _constant(
    *,
    value: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
) -> Any:
    if value_int is not None or value_ints is not None:
        return constant(value_ints if value_int is None else value_int, np.int64)
    if value_float is not None or value_floats is not None:
        return constant(value_floats if value_float is None else value_float, np.float32)
    return constant(value)


@converts("ConstantOfShape")
def _constant_of_shape(*, input: Any, value: Any = None) -> Any:
    if value is None:
        return filled(input, 0, DType.float32)
    return filled(input, value.item(), as_dtype(value.dtype))


@converts("Range", ignoring=["stash_type"])
def _range(*, start: Array, limit: Array, delta: Array) -> Any:
    first, end, step = start.item(), limit.item(), delta.item()
    if not step or not math.isfinite(end - first):
        raise ArgumentValueError(f"cannot count from {first} to {end} in steps of {step}.")
    if isinstance(step, int):  # NumPy would count them in float64.
        return constant(first + step * np.arange(len(range(first, end, step))), start.dtype)
    return constant(np.arange(first, end, step).astype(start.dtype))


def _diagonals(x: Value) -> Any:
    return (positions(x, -1) - positions(x, -2)).astype(DType.int64)


@converts("EyeLike")
def _eye_like(x: Value, *, k: int, dtype: int | None = None) -> Any:
    return (_diagonals(x) == k).astype(dtype_of(dtype) if dtype else x.dtype)


@converts("Trilu")
def _triangle(x: Value, *, upper: int, k: Any = 0) -> Any:
    diagonal = _diagonals(x)
    return ops.where(diagonal >= k if upper else diagonal <= k, x, filled((), 0, x.dtype))


@converts("OneHot")
def _one_hot(indices: Value, values: Value, *, depth: Array, axis: int) -> Any:
    count = int(depth.item())
    chosen = ops.unsqueeze(indices.astype(DType.int64), axis)
    shape = list(chosen.shape)
    shape[axis] = count
    classes = positions(ops.expand(chosen, shape), axis)
    return ops.where((chosen == classes) | (chosen == classes - count), values[1], values[0])


@converts("Reshape")
def _reshape(x: Value, *, shape: list[int], allowzero: int = 0) -> Any:
    if not allowzero:
        shape = [x.shape[at] if not n and at < x.ndim else n for at, n in enumerate(shape)]
    return ops.reshape(x, shape)


def _blocks_in_depth(mode: str) -> tuple[int, ...]:
    """The order in which the depth holds (batch, channel, row, its block, column, its block)."""
    if mode not in ("DCR", "CRD"):
        raise ArgumentValueError(f"mode must be DCR or CRD, got {mode!r}.")
    return (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)


@converts("SpaceToDepth")
def _space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Any:
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    blocks = x.reshape(batch, channels, rows, blocksize, columns, blocksize)
    depth = channels * blocksize**2
    return blocks.transpose(_blocks_in_depth(mode)).reshape(batch, depth, rows, columns)


@converts("DepthToSpace")
def _depth_to_space(x: Value, *, blocksize: int, mode: str) -> Any:
    batch, depth, rows, columns = x.shape
    channels, order = depth // blocksize**2, _blocks_in_depth(mode)
    sizes = batch, channels, rows, blocksize, columns, blocksize
    blocks = x.reshape([sizes[axis] for axis in order]).transpose(*map(order.index, range(6)))
    return blocks.reshape(batch, channels, rows * blocksize, columns * blocksize)


@converts("Slice")
def _slice(x: Value, *, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    axes = checked_axes(range(len(starts)) if axes is None else axes, x.ndim)
    # Going backwards from before the first element, ONNX takes that element and Python does not.
    starts = [max(start, -x.shape[axis]) for start, axis in zip(starts, axes, strict=False)]
    return ops.slice(x, starts, ends, axes, steps)


@converts("Split")
def _split(
    x: Value, *, axis: int, output_count: int, split: Any = None, num_outputs: int = 0
) -> Any:
    size, count = x.shape[checked_axes(axis, x.ndim)[0]], num_outputs or output_count
    if split and sum(split) != size:
        raise ArgumentValueError(f"cannot split size {size} into {split}.")
    sizes = split or [math.ceil(size / count)] * count
    return ops.split(x, list(itertools.accumulate(sizes[:-1])), axis)


@converts("Tile")
def _tile(x: Value, *, repeats: list[int]) -> Any:
    if len(repeats) != x.ndim:
        raise ArgumentValueError(f"needs one repeat for each axis of {x.shape}, got {repeats}.")
    pairs = list(zip(repeats, x.shape, strict=True))
    spaced = ops.unsqueeze(x, tuple(range(0, 2 * x.ndim, 2)))
    return ops.expand(spaced, list(itertools.chain(*pairs))).reshape(list(map(math.prod, pairs)))


@converts("Pad")
def _pad(x: Value, fill: Value | None = None, *, pads: Any, mode: Any, axes: Any = None) -> Any:
    axes = checked_axes(range(x.ndim) if axes is None else axes, x.ndim)
    if len(pads) != 2 * len(axes):
        raise ArgumentValueError(f"needs {2 * len(axes)} pads, got {pads}.")
    if mode not in ("constant", "edge", "reflect", "wrap"):
        raise Unsupported(f"oprt does not support Pad in mode {mode}.")
    fill = filled((), 0, x.dtype) if fill is None else fill.reshape(())
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        widths = max(before, 0), max(after, 0)
        kept = slice(max(-before, 0), min(after, 0) or None)
        if not any(widths):
            x = along(x, axis, kept)
        elif mode == "constant":
            ends = [ops.expand(fill, (*x.shape[:axis], n, *x.shape[axis + 1 :])) for n in widths]
            x = along(ops.concat([ends[0], x, ends[1]], axis), axis, kept)
        else:
            x = ops.gather(x, constant(np.pad(np.arange(x.shape[axis])[kept], widths, mode)), axis)
    return x


@converts("Gather")
def _gather(x: Value, indices: Value, *, axis: int) -> Any:
    if isinstance(indices, Scalar) and indices.literal:
        return along(x, axis, int(indices.evaluate(())))
    return ops.gather(x, indices, axis)


def _at_coordinates(x: Value, coordinates: list[Any]) -> Any:
    """x[*coordinates]. As in Gather, a coordinate that is out of range gives NaN, or 0."""
    leading = x.shape[: len(coordinates)]
    rows, row, is_inside = math.prod(leading), filled((), 0, DType.int64), True
    for at, size, stride in zip(coordinates, leading, dense_strides(leading), strict=True):
        row = row + ops.where(at < 0, at + size, at).astype(DType.int64) * stride
        is_inside = is_inside & (at >= -size) & (at < size)
    return ops.gather(x.reshape(rows, *x.shape[len(leading) :]), ops.where(is_inside, row, rows))


@converts("GatherElements")
def _gather_elements(x: Value, indices: Value, *, axis: int) -> Any:
    (axis,) = checked_axes(axis, x.ndim)
    coordinates = [indices if at == axis else positions(indices, at) for at in range(x.ndim)]
    return _at_coordinates(x, coordinates)


@converts("GatherND")
def _gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Any:
    if not indices.shape[-1]:
        raise ArgumentValueError(f"indices {indices.shape} must hold at least one coordinate each.")
    columns = [indices[..., at] for at in range(indices.shape[-1])]
    return _at_coordinates(x, [*(positions(columns[0], at) for at in range(batch_dims)), *columns])
