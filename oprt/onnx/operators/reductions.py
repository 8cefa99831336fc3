"""Reductions, scans and softmax."""

import math
from collections.abc import Callable
from typing import Any

from oprt import ops
from oprt.graph.ir import Value
from oprt.layout import checked_axes
from oprt.onnx.constants import filled
from oprt.onnx.operators import integers
from oprt.onnx.operators.shapes import along, reversed_along
from oprt.onnx.operators.table import convert_all
from oprt.ops.matmul import as_matrix
from oprt.ops.views import positions

Function = Callable[..., Any]


def _reduction(reduce: Function, of_integers: Function | None = None) -> Function:
    """`reduce(x, axes, keepdims)` as an ONNX op, whose result has the dtype of x."""

    def convert(x: Value, *, keepdims: int, axes: Any = (), noop_with_empty_axes: int = 0) -> Any:
        axes = axes or (() if noop_with_empty_axes else range(x.ndim))
        chosen = of_integers if of_integers and not x.dtype.is_floating else reduce
        return chosen(x, checked_axes(axes, x.ndim), bool(keepdims)).astype(x.dtype)

    return convert


def _wide(x: Value) -> Any:
    return x.astype(x.dtype.computed_in)


def _product(x: Value, axes: tuple[int, ...], keepdims: bool) -> Any:
    """By halves, as there is no primitive for it."""
    x = _wide(x)
    for axis in axes:
        while (size := x.shape[axis]) != 1:
            if size % 2 or not size:
                one = filled((*x.shape[:axis], 1, *x.shape[axis + 1 :]), 1, x.dtype)
                x = ops.concat([x, one], axis)
            else:
                x = along(x, axis, slice(size // 2)) * along(x, axis, slice(size // 2, None))
    return x if keepdims else ops.squeeze(x, axes)


def _log_sum_exp(x: Value, axes: tuple[int, ...], keepdims: bool) -> Any:
    x = _wide(x)
    peak = ops.stop_gradient(x.max(axes, True))
    shift = ops.where(abs(peak) == math.inf, 0, peak)
    result = ops.log(ops.exp(x - shift).sum(axes, True)) + shift
    return result if keepdims else ops.squeeze(result, axes)


def _position_of(extreme: Function) -> Function:
    def convert(x: Value, *, axis: int, keepdims: int, select_last_index: int = 0) -> Any:
        is_best = (x == extreme(x, axis, True)) | ops.isnan(x)
        if not select_last_index:
            return ops.argmax(is_best, axis, bool(keepdims))
        return x.shape[axis] - 1 - ops.argmax(reversed_along(is_best, axis), axis, bool(keepdims))

    return convert


def _scan(combine: Function, start: int) -> Function:
    """In log2(n) steps, each of which doubles the span that an element covers."""

    def convert(x: Value, *, axis: Any, exclusive: int, reverse: int) -> Any:
        (axis,) = checked_axes(axis, x.ndim)

        def shifted(y: Value, distance: int) -> Any:
            front = filled(along(y, axis, slice(distance)).shape, start, y.dtype)
            return ops.concat([front, along(y, axis, slice(-distance))], axis)

        total = _wide(reversed_along(x, axis) if reverse else x)
        total = shifted(total, 1) if exclusive else total
        for step in range(max(x.shape[axis] - 1, 0).bit_length()):
            total = combine(total, shifted(total, 2**step))
        return (reversed_along(total, axis) if reverse else total).astype(x.dtype)

    return convert


def _along_rows(op: Function) -> Function:
    def convert(x: Value, *, axis: int, opset: int) -> Any:
        (axis,) = checked_axes(axis, x.ndim)
        if opset >= 13 or axis == x.ndim - 1:
            return op(x, axis)
        return op(as_matrix(x, axis), 1).reshape(x.shape)

    return convert


def _log_softmax(x: Value, axis: int) -> Any:
    """ONNX wants a result near 0 to keep its digits, so the peak's 1 stays out of the sum."""
    shifted = _wide(x) - ops.stop_gradient(x.max(axis, True))
    is_peak = shifted == 0
    rest = (ops.exp(shifted) - is_peak).sum(axis, True) + (is_peak.sum(axis, True) - 1)
    return (shifted - ops.log1p(rest)).astype(x.dtype)


def _hardmax(x: Value, axis: int) -> Any:
    if not x.size:
        return x
    return (positions(x, axis) == ops.argmax(x, axis, True)).astype(x.dtype)


convert_all(
    ReduceSum=_reduction(ops.reduce_sum),
    ReduceMean=_reduction(ops.reduce_mean, integers.mean),
    ReduceMax=_reduction(ops.reduce_max),
    ReduceMin=_reduction(ops.reduce_min),
    ReduceProd=_reduction(_product),
    ReduceL1=_reduction(lambda x, *how: abs(x).sum(*how)),
    ReduceL2=_reduction(lambda x, *how: ops.sqrt((_wide(x) ** 2).sum(*how)), integers.norm),
    ReduceSumSquare=_reduction(lambda x, *how: (_wide(x) ** 2).sum(*how)),
    ReduceLogSum=_reduction(lambda x, *how: ops.log(integers.real(x).sum(*how))),
    ReduceLogSumExp=_reduction(_log_sum_exp, integers.log_sum_exp),
    ArgMax=_position_of(ops.reduce_max),
    ArgMin=_position_of(ops.reduce_min),
    CumSum=_scan(ops.add, 0),
    CumProd=_scan(ops.mul, 1),
    Softmax=_along_rows(ops.softmax),
    LogSoftmax=_along_rows(_log_softmax),
    Hardmax=_along_rows(_hardmax),
)
