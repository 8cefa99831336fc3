"""The positions of the largest and the smallest elements."""

import functools
import math
from typing import Any

from oprt.dtypes import DType
from oprt.errors import ArgumentValueError
from oprt.graph.ir import Value
from oprt.graph.op import Composite
from oprt.graph.primitives import Pointwise, Typing, filled
from oprt.ops import on_host
from oprt.ops.define import builtin
from oprt.ops.pointwise import isnan, where
from oprt.ops.reductions import count_of_terms, reduce_max, reduce_min, reduced_axes, reduced_shape
from oprt.ops.views import iota, size_at_launch


def _keyed(x: Value, position: Value, *, dtype: Any) -> Typing:
    return Typing((x.dtype, DType.int32), dtype)


_ranking = Pointwise(
    "Ranking",
    _keyed,
    on_host.ranking,
    "An integer key that orders by x, with NaN greatest, and then by earliest position.",
    cuda="ranking<{dtype}>({}, {})",
    instructions=4,
    is_step=True,
)


def position_of_best(x: Value, axis: Any, keepdims: bool, *, largest: bool) -> Any:
    """One maximum, over keys that hold both an element and its position."""
    axes = reduced_axes(x, axis)
    if not (count := count_of_terms(x, axes)):
        subject = "shape" if axis is None else f"axis {axes[0]} of shape"
        raise ArgumentValueError(f"{subject} {x.shape} has no elements.")
    if count == 1:
        return filled(reduced_shape(x, axes, keepdims), DType.int64, 0)
    # x is not flattened, so that it is read in the order of its memory.
    position = iota(count).reshape([n if at in axes else 1 for at, n in enumerate(x.shape)])
    if position.dtype is DType.int64 or x.dtype.itemsize == 8:  # No key has room for both.
        is_best = (x == (reduce_max if largest else reduce_min)(x, axes, True)) | isnan(x)
        candidates = where(is_best, position, size_at_launch(count))
        return reduce_min(candidates, axes, keepdims).astype(DType.int64)
    if not x.dtype.is_floating:
        x = x.astype(DType.int32)
    if not largest:
        x = -x if x.dtype.is_floating else ~x
    is_small = x.dtype.is_half and count <= on_host.POSITION_MASKS[DType.int32] + 1
    dtype = DType.int32 if is_small else DType.int64
    best = reduce_max(_ranking(x, position, dtype=dtype), axes, keepdims)
    return (~best & on_host.POSITION_MASKS[dtype]).astype(DType.int64)


@builtin(Composite, "ArgMax", by_position=True)
def argmax(x: Value, *, axis: int | None = None, keepdims: bool = False) -> Any:
    """The position of the first largest element, or first NaN. With no axis, x is flattened."""
    return position_of_best(x, axis, keepdims, largest=True)


@builtin(Composite, "ArgMin", by_position=True)
def argmin(x: Value, *, axis: int | None = None, keepdims: bool = False) -> Any:
    """The position of the first smallest element, or first NaN. With no axis, x is flattened."""
    return position_of_best(x, axis, keepdims, largest=False)


def _of_batch(op: Composite, batched: Any, x: Value, *, axis: int | None, keepdims: bool) -> Any:
    """The op stays whole, as ONNX has no spelling for its keys."""
    if axis is not None:
        return op(x, axis + (axis >= 0), keepdims)
    found = op(x.reshape(len(x), math.prod(x.shape[1:])), 1)
    return found.reshape(len(x), *[1] * (x.ndim - 1) * keepdims)


argmax.batching_rule = functools.partial(_of_batch, argmax)
argmin.batching_rule = functools.partial(_of_batch, argmin)
