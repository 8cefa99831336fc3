"""Ops that make, rearrange or index arrays."""

import itertools
import math
from typing import Any

import numpy as np

from oprt import ops
from oprt.dtypes import DType, as_dtype
from oprt.errors import ArgumentValueError, Unsupported
from oprt.graph.ir import Value
from oprt.layout import checked_axes
from oprt.onnx.constants import constant, splat
from oprt.onnx.operators.table import convert_all, converts
from oprt.onnx.tensors import Array, dtype_of
from oprt.ops.matmul import as_matrix
from oprt.ops.padding import PAD_MODES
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
    Trilu=lambda x, *, upper, k=0: (ops.triu if upper else ops.tril)(x, np.asarray(k).item()),
)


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
        return splat(input, 0, DType.float32)
    return splat(input, value.item(), as_dtype(value.dtype))


@converts("Range", ignoring=["stash_type"])
def _range(*, start: Array, limit: Array, delta: Array) -> Any:
    return ops.arange(start.item(), limit.item(), delta.item(), start.dtype)


@converts("EyeLike")
def _eye_like(x: Value, *, k: int, dtype: int | None = None) -> Any:
    return ops.tril(ops.triu(ops.ones_like(x, dtype_of(dtype) if dtype else None), k), k)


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
    return ops.tile(x, repeats)


@converts("Pad")
def _pad(x: Value, fill: Value | None = None, *, pads: Any, mode: Any, axes: Any = None) -> Any:
    axes = checked_axes(range(x.ndim) if axes is None else axes, x.ndim)
    if len(pads) != 2 * len(axes):
        raise ArgumentValueError(f"needs {2 * len(axes)} pads, got {pads}.")
    if mode not in PAD_MODES:
        raise Unsupported(f"oprt does not support Pad in mode {mode}.")
    widths = np.zeros((x.ndim, 2), int)
    widths[list(axes)] = np.reshape(pads, (2, -1)).T
    added = np.maximum(widths, 0)
    kept = tuple(slice(-before, after or None) for before, after in (widths - added).tolist())
    if mode != "constant":
        return ops.pad(x[kept], added, mode)
    return ops.pad(x, added, constant_values=None if fill is None else fill.reshape(()))[kept]
