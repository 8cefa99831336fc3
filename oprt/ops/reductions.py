"""Ops that fold axes."""

from typing import Any

import numpy as np

from oprt.dtypes import DType
from oprt.graph.ir import Value
from oprt.graph.op import Inferred
from oprt.graph.primitives import Reduction
from oprt.layout import checked_axes
from oprt.ops.define import builtin
from oprt.ops.shapes import expand


def _reduced(x: Value, axis: Any, keepdims: bool, dtype: DType) -> Inferred:
    axes = tuple(sorted(range(x.ndim) if axis is None else checked_axes(axis, x.ndim)))
    kept = [
        1 if at in axes else size for at, size in enumerate(x.shape) if keepdims or at not in axes
    ]
    return Inferred(tuple(kept), dtype, {"axis": axes})


def _with_kept_axes(dy: Value, x: Value, axis: tuple[int, ...]) -> Any:
    return dy.reshape(_reduced(x, axis, True, x.dtype).shape)


@builtin(Reduction, "ReduceSum", by_position=True)
def reduce_sum(x: Value, *, axis: Any = None, keepdims: bool = False) -> Inferred:
    """The sum over the given axes, or all. Integers and bool give int64."""
    return _reduced(x, axis, keepdims, x.dtype if x.dtype.is_floating else DType.int64)


reduce_sum.ufunc, reduce_sum.start = np.add, lambda dtype: 0


@reduce_sum.define_gradient
def _(x: Value, dy: Value, *, axis: Any, keepdims: bool) -> Any:
    return expand(_with_kept_axes(dy, x, axis), x.shape)
