"""Reductions, scans and softmax."""

from collections.abc import Callable
from typing import Any

from oprt import ops
from oprt.graph.ir import Value
from oprt.layout import checked_axes
from oprt.onnx.operators import integers
from oprt.onnx.operators.table import convert_all, converts
from oprt.onnx.tensors import Array
from oprt.ops.matmul import as_matrix
from oprt.ops.rearranging import along
from oprt.ops.scans import scan
from oprt.ops.views import positions
from oprt.ops.widening import computed, real

Function = Callable[..., Any]


def _reduction(reduce: Function, of_integers: Function | None = None) -> Function:
    """`reduce(x, axes, keepdims)` as an ONNX op, whose result has the dtype of x."""

    def convert(x: Value, *, keepdims: int, axes: Any = (), noop_with_empty_axes: int = 0) -> Any:
        axes = axes or (() if noop_with_empty_axes else range(x.ndim))
        chosen = of_integers if of_integers and not x.dtype.is_floating else reduce
        return chosen(x, checked_axes(axes, x.ndim), bool(keepdims)).astype(x.dtype)

    return convert


def _position_of(best: Function) -> Function:
    def convert(x: Value, *, axis: int, keepdims: int, select_last_index: int = 0) -> Any:
        if not select_last_index:
            return best(x, axis, bool(keepdims))
        return x.shape[axis] - 1 - best(ops.flip(x, axis), axis, bool(keepdims))

    return convert


def _scan(by: str, start: int) -> Function:
    def convert(x: Value, *, axis: Any, exclusive: int, reverse: int) -> Any:
        (axis,) = checked_axes(axis, x.ndim)
        terms = ops.flip(x, axis) if reverse else x
        if exclusive:
            widths = [(int(at == axis), 0) for at in range(x.ndim)]
            terms = along(ops.pad(terms, widths, constant_values=start), axis, slice(-1))
        total = scan(terms, axis=axis, by=by).astype(x.dtype)
        return ops.flip(total, axis) if reverse else total

    return convert


@converts("TopK", ignoring=["sorted"])
def _top_k(x: Value, *, K: Array, axis: int, largest: int) -> Any:  # noqa: N803
    return ops.topk(x, K.item(), axis, bool(largest))


def _along_rows(op: Function) -> Function:
    def convert(x: Value, *, axis: int, opset: int) -> Any:
        (axis,) = checked_axes(axis, x.ndim)
        if opset >= 13 or axis == x.ndim - 1:
            return op(x, axis)
        return op(as_matrix(x, axis), 1).reshape(x.shape)

    return convert


def _log_softmax(x: Value, axis: int) -> Any:
    """ONNX wants a result near 0 to keep its digits, so the peak's 1 stays out of the sum."""
    shifted = computed(x) - ops.stop_gradient(x.max(axis, True))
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
    ReduceProd=_reduction(lambda x, axes, keepdims: ops.prod(x, axes, keepdims=keepdims)),
    ReduceL1=_reduction(lambda x, *how: abs(x).sum(*how)),
    ReduceL2=_reduction(lambda x, *how: ops.sqrt((computed(x) ** 2).sum(*how)), integers.norm),
    ReduceSumSquare=_reduction(lambda x, *how: (computed(x) ** 2).sum(*how)),
    ReduceLogSum=_reduction(lambda x, *how: ops.log(real(x).sum(*how))),
    ReduceLogSumExp=_reduction(ops.logsumexp, integers.log_sum_exp),
    ArgMax=_position_of(ops.argmax),
    ArgMin=_position_of(ops.argmin),
    CumSum=_scan("add", 0),
    CumProd=_scan("multiply", 1),
    Softmax=_along_rows(ops.softmax),
    LogSoftmax=_along_rows(_log_softmax),
    Hardmax=_along_rows(_hardmax),
)
