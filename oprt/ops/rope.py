"""Rotary position embedding."""

from typing import Any

from oprt.dtypes import DType
from oprt.errors import ArgumentValueError
from oprt.graph.ir import Value
from oprt.graph.op import Composite
from oprt.graph.tracing import as_value, require
from oprt.layout import broadcasts_to, checked_axes
from oprt.ops.define import builtin
from oprt.ops.pointwise import cos, exp, log, sin
from oprt.ops.views import iota
from oprt.ops.widening import floating_dtype, wide


@builtin(Composite, "RoPE")
def rope(
    x: Value,
    positions: Value | None = None,
    *,
    offset: float = 0.0,
    base: float = 10000.0,
    interleaved: bool = False,
    axis: int = -2,
) -> Any:
    """Rotates pair i of the D features on x's last axis by position * base ** (-2 i / D).

    Positions count along `axis` from `offset`, a number or one for each item of x's first axis.
    Or else `positions` gives them, as [L] or [batch, L]. Pair i is features i and i + D / 2, or if
    `interleaved`, 2 i and 2 i + 1. Angles are float32 at least.
    """
    if x.ndim < 2 or x.shape[-1] % 2:
        raise ArgumentValueError(f"needs x [..., L, D] with an even D, got {x.shape}.")
    require(base > 0, "base must be positive, got {}.", base)
    half, dtype = x.shape[-1] // 2, floating_dtype(x)
    decay = log(as_value(base).astype(DType.float64)) / -max(half, 1)
    # Rounded once: a frequency's error is multiplied by the position.
    frequencies = exp(iota(half).astype(DType.float64) * decay).astype(dtype.computed_in)
    angles = _positions(x, positions, as_value(offset), axis) * frequencies
    signs = iota(2).astype(dtype.computed_in) * 2 - 1
    x = wide(x)  # Once, so that the gradient's two terms are added before they are rounded.
    if interleaved:  # With the signs in the angles, their tables have the pairs' own shape.
        pairs, angles = x.reshape(*x.shape[:-1], half, 2), angles[..., None] * signs
        partners = pairs[..., ::-1]
    else:
        pairs, angles = x.reshape(*x.shape[:-1], 2, half), angles[..., None, :]
        partners = pairs[..., ::-1, :] * signs[:, None]
    return (pairs * cos(angles) + partners * sin(angles)).astype(dtype).reshape(x.shape)


def _positions(x: Value, positions: Value | None, offset: Value, axis: int) -> Any:
    """Shaped to broadcast against x."""
    (axis,), dtype = checked_axes(axis, x.ndim), floating_dtype(x).computed_in
    if axis == x.ndim - 1:
        raise ArgumentValueError("the last axis holds the features, so it cannot be `axis`.")
    batch, length = x.shape[:1] if axis else (), x.shape[axis]
    positions = iota(length) if positions is None else positions
    for name, given, shape in ("positions", positions, (*batch, length)), ("offset", offset, batch):
        if not broadcasts_to(given.shape, shape):
            raise ArgumentValueError(
                f"for x {x.shape} and axis {axis}, {name} must broadcast to {shape}, "
                f"got {given.shape}."
            )
    offset = offset.reshape(*offset.shape, 1) if offset.shape else offset
    where = positions.astype(dtype) + offset.astype(dtype)
    sizes = dict(zip((axis, 0), reversed(where.shape), strict=False))
    return where.reshape([sizes.get(each, 1) for each in range(x.ndim)])
