"""Ops that rearrange elements. Inside a plan they are views, and launch nothing."""

from typing import Any

from oprt import layout
from oprt.graph.ir import Value
from oprt.graph.op import Inferred
from oprt.graph.primitives import View
from oprt.layout import Strides
from oprt.ops.define import builtin


@builtin(View, "Reshape", by_position=True)
def reshape(x: Value, *, shape: Any) -> Inferred | Value:
    """The same elements, in row-major order, in another shape. One size may be -1."""
    shape = layout.resolved_shape(x.shape, shape)
    return x if shape == x.shape else Inferred(shape, x.dtype, {"shape": shape})


@reshape.define_strides
def _(x: Value, strides: Strides, *, shape: Any) -> tuple[Strides, int] | None:
    reshaped = layout.reshaped_strides(x.shape, strides, shape)
    return None if reshaped is None else (reshaped, 0)


@reshape.define_gradient
def _(x: Value, dy: Value, *, shape: Any) -> Any:
    return reshape(dy, x.shape)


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


@builtin(View, "Expand", by_position=True)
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
