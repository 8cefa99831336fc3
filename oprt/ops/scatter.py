"""Writing and accumulating at indices that may repeat. `indexing.take` says what `axes` means.

No backend sees these ops: planning lowers them, once it can see where their operands come from.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from oprt.dtypes import DType
from oprt.errors import ArgumentValueError
from oprt.graph.indexing import indexed_shape
from oprt.graph.ir import Node, Scalar, Value
from oprt.graph.op import Composite, Inferred, Primitive, marked
from oprt.graph.primitives import filled, read_as
from oprt.graph.registry import builtins
from oprt.graph.tracer import unwrap, wrap_all
from oprt.layout import broadcasts_to, checked_axes, resized
from oprt.ops import pointwise
from oprt.ops.define import builtin, internal
from oprt.ops.indexing import (
    Axes,
    elements_along,
    require_integers,
    slices_at,
    take,
    take_or_zero,
    write_batch,
)
from oprt.ops.keyed import Keyed
from oprt.ops.pointwise import is_tie, where
from oprt.ops.reductions import reduce_max, reduce_min, reduce_sum
from oprt.ops.scatter_lowering import is_at_end, lowered_put, lowered_reduction
from oprt.ops.statistics import reduce_prod
from oprt.ops.views import expand


def _scattering(name: str, lowered: Callable[..., Any], gradients: Callable[..., Any]) -> Primitive:
    """`gradients(x, values, dy, indices, axes)` gives those for x and for the values."""

    @internal(Primitive, name)
    def op(x: Value, values: Value, *indices: Value, axes: Any) -> Any:
        """A negative index counts from the end, and one out of range is dropped."""
        axes = tuple(axes)
        if not broadcasts_to(values.shape, shape := indexed_shape(x, indices, axes)):
            raise ArgumentValueError(
                f"cannot broadcast values of shape {values.shape} to {shape}, the shape of the "
                "indexed elements."
            )
        if not (x.size and math.prod(shape)):
            return x
        if isinstance(values, Scalar) and (values.dtype, x.dtype) == (DType.int64, DType.int32):
            values = read_as(values, x.dtype)  # A cast would wrap a number that does not fit.
            return op(x, values, *indices, axes=axes)
        if values.dtype is not x.dtype or values.weak:
            return op(x, values.astype(x.dtype), *indices, axes=axes)
        if x.dtype is DType.bool_ and name != "Put":  # Kernels keep no totals of one byte.
            counts = op(x.astype(DType.int32), values, *indices, axes=axes)
            return counts.astype(DType.bool_)
        return Inferred(x.shape, x.dtype, {"axes": axes})

    @op.define_gradient
    def _(x: Value, values: Value, *indices_and_dy: Value, axes: Axes) -> Any:
        *indices, dy = indices_and_dy
        return *gradients(x, values, dy, indices, axes), *[None] * len(indices)

    def lower(node: Node, x: Value, values: Value, *indices: Value) -> Value:
        return unwrap(lowered(Keyed(x, indices, node.argument("axes")), *wrap_all((x, values))))

    op.simplification_rule = lower
    op.define_batching(functools.partial(write_batch, op))
    return op


@internal(Primitive, "IsLastAt")
def _is_last(x: Value, *indices: Value, axes: Any) -> Inferred:
    """Whether no later update goes to the same element. Only the shape of x counts."""
    return Inferred(indexed_shape(x, indices, axes), DType.bool_)


def _lowered_is_last(node: Node, x: Value, *indices: Value) -> Value:
    keyed = Keyed(x, indices, node.argument("axes"))
    return unwrap(expand(is_at_end(keyed, last=True), keyed.updates_shape))


_is_last.simplification_rule = _lowered_is_last
_is_last.define_batching(functools.partial(write_batch, _is_last))


def _put_gradients(x: Value, values: Value, dy: Value, at: Sequence[Value], axes: Axes) -> Any:
    written = where(_is_last(dy, *at, axes=axes), take_or_zero(dy, *at, axes=axes), 0)
    return put(dy, 0, *at, axes=axes), written


def _add_gradients(x: Value, values: Value, dy: Value, at: Sequence[Value], axes: Axes) -> Any:
    return dy, take_or_zero(dy, *at, axes=axes)


def _multiply_gradients(x: Value, values: Value, dy: Value, at: Sequence[Value], axes: Axes) -> Any:
    """A factor's slope is the product of the others, so zeros are counted and not divided by."""
    is_zero = is_tie(values, 0)
    factors = where(is_zero, 1, values)
    products = multiply_at(x, factors, *at, axes=axes)
    zeros = add_at(filled(x.shape, DType.int32, 0), is_zero, *at, axes=axes)
    other_zeros = take(zeros, *at, axes=axes) - is_zero.astype(DType.int32)
    dvalues = where(other_zeros > 0, 0, take_or_zero(dy * products, *at, axes=axes) / factors)
    return multiply_at(dy, values, *at, axes=axes), dvalues


def _extreme_gradients(
    name: str, x: Value, values: Value, dy: Value, at: Sequence[Value], axes: Axes
) -> Any:
    """Ties share the gradient."""
    y = builtins[name](x, values, *at, axes=axes)
    is_kept, is_chosen = is_tie(x, y), is_tie(values, take(y, *at, axes=axes))
    share = dy / add_at(is_kept.astype(DType.int32), is_chosen, *at, axes=axes)
    return where(is_kept, share, 0), where(is_chosen, take(share, *at, axes=axes), 0)


def _reducing(name: str, reduction: Any, combine: Any, gradients: Any = None) -> Primitive:
    lowered = functools.partial(lowered_reduction, reduction=reduction, combine=combine)
    op = _scattering(name, lowered, gradients or functools.partial(_extreme_gradients, name))
    return marked("is_worth_saving")(op)


# x after `x[indices] = values`, where the last of an element's updates wins.
put = _scattering("Put", lowered_put, _put_gradients)
# x after `numpy.add.at(x, indices, values)`, and so on.
add_at = _reducing("AddAt", reduce_sum, pointwise.add, _add_gradients)
multiply_at = _reducing("MultiplyAt", reduce_prod, pointwise.mul, _multiply_gradients)
maximum_at = _reducing("MaximumAt", reduce_max, pointwise.maximum)
minimum_at = _reducing("MinimumAt", reduce_min, pointwise.minimum)


def _along_axis(op: Primitive, x: Value, indices: Value, values: Value, axis: int) -> Any:
    require_integers(indices)
    (axis,) = checked_axes(axis, x.ndim)
    if indices.ndim == x.ndim:
        pairs = zip(resized(x.shape, axis), resized(indices.shape, axis), strict=True)
        if values.ndim > x.ndim or any(size not in (1, full) for full, size in pairs):
            raise ArgumentValueError(
                f"indices {indices.shape} have the rank of x {x.shape}, so they name single "
                f"elements, and they and the values must broadcast to x on every axis but {axis}. "
                "To index whole slices, flatten the indices."
            )
        return op(x, values, indices, axes=elements_along(axis, x.ndim))
    index, axes = slices_at(x, indices, axis)
    return op(x, values, index, axes=axes)


@builtin(Composite, "Scatter", by_position=True)
def scatter(x: Value, indices: Value, values: Value, *, axis: int = 0) -> Any:
    """x with `values` written at `indices` along an axis. Where an index repeats, the last wins.

    Indices of x's rank name single elements, as in `take_along_axis` and `torch.scatter`. Any
    others name whole slices, as in `gather` and `x[indices] = values`. The values are broadcast,
    and cast to x's dtype. A negative index counts from the end, and one out of range is dropped.
    """
    return _along_axis(put, x, indices, values, axis)


@builtin(Composite, "ScatterAdd", by_position=True)
def scatter_add(x: Value, indices: Value, values: Value, *, axis: int = 0) -> Any:
    """x with `values` added at `indices`, which may repeat, as by `numpy.add.at`.

    The arguments are those of `scatter`. Sums have at least 32 bits, and the same bits in each run.
    """
    return _along_axis(add_at, x, indices, values, axis)
