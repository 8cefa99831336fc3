"""Strided arrays as cuBLASLt's column-major matrices.

Epilogues need a column-major result. A row-major a @ b is therefore issued as b.T @ a.T.
"""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

from oprt.backends.contract import Region
from oprt.backends.cublaslt.epilogue import Matmul
from oprt.errors import Unsupported
from oprt.graph.ir import Value
from oprt.layout import Axis, Shape, Strides, alignment_of, broadcast_strides, collapse, is_dense

MAX_SIZE = 2**31 - 1
BYTES_PER_LAUNCH = 8 << 20  # What a GPU can move in the time that one more launch takes.


class Matrix(NamedTuple):
    """As it is stored, column by column. `transposed` says whether the matmul must flip it."""

    rows: int
    columns: int
    leading: int
    transposed: bool
    batch_stride: int
    alignment: int


@dataclass(frozen=True)
class Geometry:
    matrices: dict[str, Matrix]  # For "a", "b", "result", and "addend" and "aux" if present.
    batch: int
    # A call takes one batch stride. Any other batch axes are a loop over these byte offsets.
    offsets: list[dict[str, int]]


def read_geometry(region: Region, matmul: Matmul) -> Geometry:
    roles = ("a", "b", "result", "addend", "aux")
    values = {role: value for role in roles if (value := getattr(matmul, role)) is not None}
    shape = matmul.result.shape
    *batch_axes, row_axis, _ = range(len(shape))
    strides = {
        r: broadcast_strides(v.shape, region.layouts[v].strides, len(shape))
        for r, v in values.items()
    }
    (k, n) = matmul.b.shape[-2:]

    # Batch axes that b lacks are more rows of one matmul, where the strides allow.
    along_rows = [(*each[:-2], 0, 0) if role == "b" else each for role, each in strides.items()]
    batches = collapse(shape, along_rows, [*batch_axes, row_axis])
    single = Axis(1, (0,) * len(values))
    shares_b = bool(batches) and batches[-1].strides[1] == 0
    has_rows = shares_b and (shape[-2] > 1 or batches[-1].strides[0] != 0)
    rows = batches.pop() if has_rows else single
    batches.sort(key=lambda axis: axis.size)
    batch = batches.pop() if batches else single
    if max(rows.size, k, n, batch.size) > MAX_SIZE:
        raise Unsupported("it takes no size past 2**31 - 1")
    if matmul.aux is not None and batch.size > 1:
        raise Unsupported("it keeps GELU's input only for a single matmul")

    matrices, awkward = {}, []
    for at, (role, value) in enumerate(values.items()):
        if role == "b":
            stored = as_stored(k, n, *strides[role][-2:])
        else:
            width = k if role == "a" else n
            stored = as_stored(rows.size, width, rows.strides[at], strides[role][-1])
        steps = [axis.strides[at] for axis in (batch, *batches)]
        if stored is None or min(steps) < 0 or (stored[-1] and role not in ("a", "b")):
            awkward.append(value)
            continue
        byte_steps = [step * value.dtype.itemsize for step in steps]
        alignment = alignment_of(region.layouts[value].alignment, *byte_steps)
        matrices[role] = Matrix(*stored, batch.strides[at], alignment)
    vector = matmul.vector
    if vector is not None and not is_dense(vector.shape, region.layouts[vector].strides):
        awkward.append(vector)
    # The planner copies only once, so a refusal names all that it may be worth copying.
    uneven = _unevenly_spaced(shape, {values[role]: strides[role] for role in values})
    if awkward:
        raise Unsupported(
            "it needs matrices with one contiguous axis", unless_dense=awkward + uneven
        )
    calls = math.prod(axis.size for axis in batches)
    copying = sum(BYTES_PER_LAUNCH + 2 * value.size * value.dtype.itemsize for value in uneven)
    if 0 < copying < (calls - 1) * BYTES_PER_LAUNCH:
        raise Unsupported(f"its batch would take {calls} calls", unless_dense=uneven)
    # The heuristic does not check this, and the kernel would fault.
    if (aux := matrices.get("aux")) and (aux.leading % 8 or aux.alignment < 16):
        raise Unsupported("GELU's input must be aligned, with rows a multiple of 8 apart")

    offsets = [
        {
            role: value.dtype.itemsize
            * sum(i * axis.strides[at] for i, axis in zip(point, batches, strict=True))
            for at, (role, value) in enumerate(values.items())
        }
        for point in itertools.product(*(range(axis.size) for axis in batches))
    ]
    return Geometry(matrices, batch.size, offsets)


def _unevenly_spaced(shape: Shape, strides: dict[Value, Strides]) -> list[Value]:
    """The operands with no single batch stride, provided that a dense copy of each has one."""
    axes = range(len(shape) - 2)
    uneven = [value for value, own in strides.items() if len(collapse(shape, [own], axes)) > 1]
    is_broadcast = any(math.prod(value.shape[:-2]) < math.prod(shape[:-2]) for value in uneven)
    return [] if is_broadcast else uneven


def as_stored(height: int, width: int, down: int, across: int) -> tuple[int, int, int, bool] | None:
    """Rows, columns and leading dimension in memory, and whether it is column-major to us."""
    if (across == 1 or width == 1) and (width <= down <= MAX_SIZE or height == 1):
        return width, height, down if height > 1 else width, False
    if (down == 1 or height == 1) and (height <= across <= MAX_SIZE or width == 1):
        return height, width, across if width > 1 else height, True
    return None
