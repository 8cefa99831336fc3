"""The ops that ONNX lacks or defines otherwise, as formulas over those that it has.

A formula has its op's parameters. A pointwise one gets its inputs in the type it is computed in.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from oprt import ops
from oprt.affine import Affine
from oprt.dtypes import DType
from oprt.graph.indexing import indexed_shape
from oprt.graph.ir import Value
from oprt.graph.op import Inferred, Primitive
from oprt.graph.primitives import filled
from oprt.layout import Shape, broadcast_shapes, padded, resized
from oprt.ops.convolve import filter_gradient_by_convolve
from oprt.ops.indexing import Axes, Ranges, concat_pad, fetched_by_take
from oprt.ops.rearranging import along
from oprt.ops.scans import along_one_axis, scan
from oprt.ops.statistics import in_two_passes
from oprt.ops.views import iota


def _declared(*inputs: Value, op_type: str, types: Any, settings: Any) -> list[Inferred]:
    return [Inferred(*each) for each in types]


VERBATIM = Primitive("Verbatim", _declared, doc="One of ONNX's nodes, to be written as it is.")


def _standard(op_type: str, shape: Shape, *inputs: Any, dtype: Any = None, **settings: Any) -> Any:
    """ONNX's op, whose result has the dtype of its first input unless another is given."""
    types = [(shape, dtype or inputs[0].dtype)]
    return VERBATIM(*inputs, op_type=op_type, types=types, settings=settings)


def _for_arithmetic(x: Value) -> Any:
    return x.astype(DType.int32 if x.dtype is DType.bool_ else x.dtype.computed_in)


def _binary(op_type: str, x: Value, y: Value, **settings: Any) -> Any:
    return _standard(op_type, broadcast_shapes(x.shape, y.shape), x, y, **settings)


def _safe_divisor(y: Value) -> Any:
    """Other runtimes may trap on an integer's division by 0, and the least one's by -1."""
    return ops.where((y == 0) | (y == -1), 1, y)


def _fmod(x: Value, y: Value) -> Any:
    if x.dtype.is_floating:
        return _binary("Mod", x, y, fmod=1)
    return x - _binary("Div", x, _safe_divisor(y)) * _safe_divisor(y)  # Mod would go by float64.


def _was_rounded_up(rest: Value, y: Value) -> Any:
    return ((y < 0) & (rest > 0)) | ((y > 0) & (rest < 0))


def _mod(x: Value, y: Value) -> Any:
    if not x.dtype.is_floating:
        return _binary("Mod", x, _safe_divisor(y))
    rest = _fmod(x, y)
    return ops.where(_was_rounded_up(rest, y), rest + y, rest)


def _floor_divide(x: Value, y: Value) -> Any:
    rest = _fmod(x, y)
    excess = _was_rounded_up(rest, y)
    if x.dtype.is_floating:
        return ops.where(y == 0, x / y, ops.ceil((x - rest) / y - excess - 0.5))
    return ops.where((y == 0) | (y == -1), x * y, _binary("Div", x, _safe_divisor(y)) - excess)


def _shift(x: Value, y: Value, *, left: bool) -> Any:
    """By two powers of 2, as one might not fit. ONNX's BitShift takes only unsigned integers."""
    width = 8 * x.dtype.itemsize
    y = ops.where((y < 0) | (y > width), width, y)
    first, second = (
        (2.0 ** part.astype(DType.float64)).astype(x.dtype) for part in (y // 2, y - y // 2)
    )
    return x * first * second if left else x // first // second


def _iota(*, function: Affine, shape: Shape, dtype: DType) -> Any:
    result = filled(shape, dtype, function.start)
    for axis, (size, step) in enumerate(zip(shape, function.steps, strict=True)):
        counted = _standard("Range", (size,), *(filled((), dtype, n) for n in (0, size, 1)))
        result = result + step * counted.reshape(size, *[1] * (len(shape) - 1 - axis))
    return result


def _row_major(coordinates: Sequence[Value], shape: Shape) -> Any:
    """Where these coordinates lie in a flat array, or its size if one is out of range."""
    row, is_inside = filled((), DType.int64, 0), True
    for at, size in zip((each.astype(DType.int64) for each in coordinates), shape, strict=True):
        row = ops.add(row * size, ops.where(at < 0, at + size, at))
        is_inside = is_inside & (at >= -size) & (at < size)
    return ops.where(is_inside, row, math.prod(shape))


def _as_table(x: Value, indices: Sequence[Value], axes: Axes) -> tuple[Any, Any]:
    """x with its leading axes as one, and the rows to reach. Out of range is one past the last."""
    shape = indexed_shape(x, indices, axes)
    varying = padded(broadcast_shapes((), *(index.shape for index in indices)), len(shape))
    whole = 0  # How many of the last axes are reached whole.
    while whole < x.ndim and axes[~whole] == len(shape) - 1 - whole and varying[~whole] == 1:
        whole += 1
    leading, row_shape, given = x.shape[: x.ndim - whole], x.shape[x.ndim - whole :], iter(indices)
    coordinates = [
        next(given) if r is None else iota(size).reshape(size, *[1] * (len(shape) - 1 - r))
        for size, r in zip(leading, axes, strict=False)
    ]
    outer = shape[: len(shape) - whole]
    rows = ops.expand(_row_major(coordinates, leading), outer + (1,) * whole).reshape(outer)
    return x.reshape(math.prod(leading), *row_shape), rows


def _for_whole_rows(each: Value, table: Value) -> Any:
    """What there is one of for each row, broadcast along the rows."""
    column = each.reshape(each.shape + (1,) * (table.ndim - 1))
    return ops.expand(column, each.shape + table.shape[1:])


def _rows_of(table: Value, rows: Value) -> Any:
    return _standard("Gather", rows.shape + table.shape[1:], table, rows)


def _take(x: Value, *indices: Value, axes: Axes) -> Any:
    """Other runtimes refuse an index that is out of range."""
    table, rows = _as_table(x, indices, axes)
    is_inside = rows < len(table)
    missing = filled((), x.dtype, math.nan if x.dtype.is_floating else 0)
    found = _rows_of(table, ops.where(is_inside, rows, 0)) if len(table) else missing
    return ops.where(_for_whole_rows(is_inside, table), found, missing)


def _scattered(table: Value, rows: Value, values: Value, reduction: str) -> Any:
    """Not by ScatterND, whose rows onnxruntime writes at the same time, even if they repeat."""
    rows, shape = _for_whole_rows(rows, table), (rows.size, *table.shape[1:])
    rows, values = rows.reshape(shape), ops.expand(values, rows.shape).reshape(shape)
    return _standard("ScatterElements", table.shape, table, rows, values, reduction=reduction)


def _is_last_of(rows: Value, spare: int) -> Any:
    turns = iota(rows.size).reshape(rows.shape)
    latest = _scattered(filled((spare + 1,), turns.dtype, 0), rows, turns, "max")
    return _rows_of(latest, rows) == turns


def _is_last(x: Value, *indices: Value, axes: Axes) -> Any:
    table, rows = _as_table(x, indices, axes)
    return _for_whole_rows(_is_last_of(rows, len(table)), table)


def _scatter(how: str, x: Value, values: Value, *indices: Value, axes: Axes) -> Any:
    """`how` is one of ONNX's reductions, or "last", as ONNX gives repeats no order."""
    table, rows = _as_table(_for_arithmetic(x), indices, axes)
    spare = len(table)  # A further row, for the updates that are dropped.
    table = ops.concat([table, filled((1, *table.shape[1:]), table.dtype, 0)])
    if how == "last":
        how, rows = "none", ops.where(_is_last_of(rows, spare), rows, spare)
    written = _scattered(table, rows, values.astype(table.dtype), how)
    if how in ("max", "min") and x.dtype.is_floating:
        ours, theirs = (ops.isnan(each).astype(DType.int32) for each in (table, values))
        written = ops.where(_scattered(ours, rows, theirs, "max") > 0, math.nan, written)
    return written[:-1].reshape(x.shape)


def _update(x: Value, y: Value, *, ranges: Ranges) -> Any:
    def spread(part: Value) -> Any:
        part = ops.expand(part, tuple(map(len, ranges)))
        return concat_pad(part, shape=x.shape, windows=(ranges,))

    return ops.where(spread(filled((), DType.bool_, True)), spread(y.astype(x.dtype)), x)


def _scan(x: Value, *, axis: int, by: str, reverse: bool) -> Any:
    widens = by in ("add", "multiply") and not x.dtype.is_floating
    x = x.astype(DType.int64) if widens else _for_arithmetic(x)
    if by == "add":
        return _standard("CumSum", x.shape, x, axis, reverse=int(reverse))
    combine = {"multiply": ops.mul, "maximum": ops.maximum, "minimum": ops.minimum}[by]
    for level in range(max(x.shape[axis] - 1, 0).bit_length()):  # Each doubles the span covered.
        done, rest = ops.split(x, [2**level], axis)
        x = ops.concat([done, combine(along(x, axis, slice(-(2**level))), rest)], axis)
    return x


def _end_of_scan(x: Value, *, axis: Any, keepdims: bool, by: str) -> Any:
    total = x.astype(DType.int64)
    for each in axis:
        total = along(scan(total, axis=each, by=by), each, slice(-1, None))
    return total if keepdims else ops.squeeze(total, axis)


def _sort(x: Value, *, axis: int, descending: bool, kept: range, **_: Any) -> Any:
    """TopK is stable, but gives NaN no place."""

    def best(keys: Value, count: int) -> Any:
        types = [(resized(x.shape, axis, count), dtype) for dtype in (keys.dtype, DType.int64)]
        settings, k = {"axis": axis, "largest": int(descending)}, filled((1,), DType.int64, count)
        return VERBATIM(keys, k, op_type="TopK", types=types, settings=settings)[1]

    def picked(array: Value, order: Value) -> Any:
        return _standard("GatherElements", order.shape, array, order, axis=axis)

    if not (x.size and kept):
        return [filled(resized(x.shape, axis, len(kept)), x.dtype, 0)] * 2
    if not x.dtype.is_floating:
        order = best(_for_arithmetic(x), kept.stop)
    elif x.dtype is DType.float64:  # NaN is sorted apart first, and then ties with infinity.
        apart = best(ops.isnan(x).astype(DType.int32), x.shape[axis])
        keys = picked(ops.where(ops.isnan(x), math.inf, x), apart)
        order = picked(apart, best(keys, kept.stop))
    else:
        finite = ops.minimum(x.astype(DType.float64), 1e300)
        order = best(ops.where(ops.isnan(x), math.inf, finite), kept.stop)
    order = along(order, axis, slice(kept.start, None))
    return picked(x, order), order


def _position_of_best(op_type: str, x: Value, *, axis: Any, keepdims: bool) -> Any:
    """ONNX gives NaN no place."""
    lines, at = along_one_axis(_for_arithmetic(x), axis)
    shape = resized(lines.shape, at, 1)
    found = _standard(op_type, shape, lines, dtype=DType.int64, axis=at)
    if x.dtype.is_floating:
        is_nan = ops.isnan(lines).astype(DType.int32)
        first_nan = _standard("ArgMax", shape, is_nan, dtype=DType.int64, axis=at)
        found = ops.where(is_nan.max(at, True) > 0, first_nan, found)
    return found.reshape(padded(shape, x.ndim)[: x.ndim] if keepdims else resized(shape, at))


def _moment(which: int, x: Value, *, axis: Any, keepdims: bool) -> Any:
    return in_two_passes(x, axis)[which]


FORMULAS: dict[str, Callable[..., Any]] = {
    "Fmod": _fmod,
    "Mod": _mod,
    "FloorDivide": _floor_divide,
    "LeftShift": functools.partial(_shift, left=True),
    "RightShift": functools.partial(_shift, left=False),
    "Iota": _iota,
    "Index": _take,
    "Fetch": fetched_by_take,
    "Store": functools.partial(_scatter, "none"),
    "Put": functools.partial(_scatter, "last"),
    "AddAt": functools.partial(_scatter, "add"),
    "MultiplyAt": functools.partial(_scatter, "mul"),
    "MaximumAt": functools.partial(_scatter, "max"),
    "MinimumAt": functools.partial(_scatter, "min"),
    "IsLastAt": _is_last,
    "Update": _update,
    "Scan": _scan,
    "ConvolveFilterGradient": filter_gradient_by_convolve,
    "ReduceSum": functools.partial(_end_of_scan, by="add"),
    "ReduceProd": functools.partial(_end_of_scan, by="multiply"),
    "ReduceCentre": functools.partial(_moment, 0),
    "ReduceSquaredDeviations": functools.partial(_moment, 1),
    "SortWithPositions": _sort,
    "ArgMax": functools.partial(_position_of_best, "ArgMax"),
    "ArgMin": functools.partial(_position_of_best, "ArgMin"),
}
