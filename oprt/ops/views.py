"""Ops that rearrange elements. Inside a plan they are views, and launch nothing."""

from typing import Any

from oprt import layout
from oprt.affine import Affine
from oprt.dtypes import index_dtype
from oprt.errors import ArgumentValueError
from oprt.graph.indexing import Iota
from oprt.graph.ir import Scalar, Value
from oprt.graph.op import Composite, Inferred
from oprt.graph.primitives import Broadcast, Reshaping, View
from oprt.graph.tracer import wrap
from oprt.layout import Shape, Strides
from oprt.ops.define import builtin, internal
from oprt.sliding import channels_last_order
from oprt.transforms.batching import aligned


@builtin(Reshaping, "Reshape", by_position=True)
def reshape(x: Value, *, shape: Any) -> Inferred | Value:
    """The same elements, in row-major order, in another shape. One size may be -1."""
    shape = layout.resolved_shape(x.shape, shape)
    return x if shape == x.shape else Inferred(shape, x.dtype, {"shape": shape})


@reshape.define_strides
def _(x: Value, strides: Strides, *, shape: Any) -> tuple[Strides, int] | None:
    reshaped = layout.reshaped_strides(x.shape, strides, shape)
    return None if reshaped is None else (reshaped, 0)


reshape.define_gradient(lambda x, dy, *, shape: reshape(dy, x.shape))
reshape.define_batching(lambda batched, x, *, shape: reshape(x, (len(x), *shape)))


@builtin(View, "Transpose", by_position=True)
def transpose(x: Value, *, axes: Any = None) -> Inferred | Value:
    """x with its axes in the given order, or reversed."""
    axes = layout.checked_permutation(axes, x.ndim)
    if axes == tuple(range(x.ndim)):
        return x
    return Inferred(tuple(x.shape[axis] for axis in axes), x.dtype, {"axes": axes})


@transpose.define_strides
def _(x: Value, strides: Strides, *, axes: Any) -> tuple[Strides, int]:
    return tuple(strides[axis] for axis in axes), 0


@transpose.define_gradient
def _(x: Value, dy: Value, *, axes: Any) -> Any:
    return transpose(dy, [axes.index(axis) for axis in range(x.ndim)])


@transpose.define_batching
def _(batched: Any, x: Value, *, axes: Any) -> Any:
    return transpose(x, (0, *(axis + 1 for axis in axes)))


@builtin(Broadcast, "Expand", by_position=True)
def expand(x: Value, *, shape: Any) -> Inferred | Value:
    """x, broadcast with `shape`."""
    shape = layout.broadcast_shapes(x.shape, layout.checked_shape(shape))
    return x if shape == x.shape else Inferred(shape, x.dtype, {"shape": shape})


@expand.define_strides
def _(x: Value, strides: Strides, *, shape: Any) -> tuple[Strides, int]:
    return layout.broadcast_strides(x.shape, strides, len(shape)), 0


@expand.define_gradient
def _(x: Value, dy: Value, *, shape: Any) -> Any:
    return dy  # Autodiff sums every gradient over the axes that its value lacks.


@expand.define_batching
def _(batched: Any, x: Value, *, shape: Any) -> Any:
    return expand(*aligned([x], batched, len(shape)), (len(x), *shape))


@builtin(Composite, "Squeeze", by_position=True)
def squeeze(x: Value, *, axis: Any = None) -> Any:
    """x without the given axes of size 1, or without all of them."""
    single = [at for at, size in enumerate(x.shape) if size == 1]
    axes = single if axis is None else layout.checked_axes(axis, x.ndim)
    if not set(axes) <= set(single):
        raise ArgumentValueError(f"axis {axis} of shape {x.shape} does not have size 1.")
    return reshape(x, [size for at, size in enumerate(x.shape) if at not in axes])


@builtin(Composite, "Unsqueeze", by_position=True)
def unsqueeze(x: Value, *, axis: Any) -> Any:
    """x with new axes of size 1, at the given places of the result."""
    rank = x.ndim + len(layout.as_integers(axis, "axis"))
    axes, sizes = layout.checked_axes(axis, rank), iter(x.shape)
    return reshape(x, [1 if at in axes else next(sizes) for at in range(rank)])


@internal(View, "Alias")
def _alias(x: Value, *, number: int) -> Inferred:
    """x as a value of its own, which has its own gradient. Planning removes it."""
    return Inferred(x.shape, x.dtype)


_alias.simplification_rule = lambda node, x: x
_alias.define_strides(lambda x, strides, *, number: (strides, 0))
_alias.define_gradient(lambda x, dy, *, number: dy)
_alias.define_batching(lambda batched, x, *, number: _alias(x, number=number))


@internal(View, "Afresh")
def afresh(x: Value) -> Inferred | Value:
    """x from memory, such that work on it is not shared with equal work on x."""
    return x if isinstance(x, Scalar) else Inferred(x.shape, x.dtype)


afresh.define_strides(lambda x, strides: (strides, 0))
afresh.define_gradient(lambda x, dy: dy)
afresh.define_batching(lambda batched, x: afresh(x))


@internal(Iota, "Iota")
def _iota(*, function: Any, shape: Any, dtype: Any) -> Inferred:
    return Inferred(shape, dtype)


def iota(count: int) -> Any:
    """0, 1, 2 and so on. Kernels work them out, and never store them."""
    return _iota(function=Affine.along(0, (count,)), shape=(count,), dtype=index_dtype(count))


def affine_iota(function: Affine, space: Shape) -> Any:
    """As an index, it lets a gather be strides, where a sum of two `iota`s would not."""
    shape = function.varying_shape(space)
    return _iota(function=function, shape=shape, dtype=function.dtype_over(space))


def size_at_launch(size: int) -> Any:
    """`Scalar.of_size`, for a formula."""
    return wrap(Scalar.of_size(size))


def positions(x: Value, axis: int) -> Any:
    """`iota` along one axis of x."""
    size, trailing = x.shape[axis], x.ndim - 1 - axis % x.ndim
    return iota(size).reshape(size, *[1] * trailing)


def channels_last(x: Value) -> Any:
    return x.transpose(channels_last_order(x.ndim))


def channels_first(x: Value) -> Any:
    return x.transpose(0, x.ndim - 1, *range(1, x.ndim - 1))
