"""torch's activations, as oprt's whole ops where there is one."""

from __future__ import annotations

from typing import Any

from oprt import ops
from oprt.dtypes import DType
from oprt.errors import Unsupported
from oprt.graph.ir import Value
from oprt.ops.rearranging import along
from oprt.ops.widening import computed
from oprt.torch.aten import kinks
from oprt.torch.aten.pointwise import scaled
from oprt.torch.aten.promotion import promote_all, promotes
from oprt.torch.aten.table import converts

LINEAR_FROM = 20  # From here on, softplus(x) rounds to x in float32.

promote_all(
    gelu=ops.gelu,
    silu=ops.swish,
    mish=ops.mish,
    sigmoid=ops.sigmoid,
    hardswish=ops.hard_swish,
    hardsigmoid=lambda x: kinks.hardsigmoid(x, alpha=1 / 6, beta=0.5),
    log_sigmoid=lambda x: -ops.softplus(-x),
    celu=lambda x, alpha: ops.celu(x, alpha=alpha),
    leaky_relu=lambda x, slope: kinks.leaky_relu(x, alpha=slope),
    _prelu_kernel=lambda x, slopes: kinks.leaky_relu(x, alpha=slopes),
    threshold=lambda x, threshold, value: ops.where(x <= threshold, value, x),
    hardshrink=lambda x, limit: ops.where(abs(x) <= limit, 0, x),
    softshrink=lambda x, limit: x - kinks.clamp_max(kinks.clamp_min(x, -limit), limit),
)


@converts("relu")
def _relu(x: Value) -> Any:
    return kinks.relu(x) if x.dtype.is_floating else ops.maximum(x, 0)


@promotes("hardtanh")
def _hardtanh(x: Value, low: float, high: float) -> Any:
    if x.dtype.is_floating:
        return kinks.hardtanh(x, low, high)
    return ops.minimum(ops.maximum(x, low), high)


@converts("elu")
def _elu(x: Value, alpha: float, scale: float, input_scale: float) -> Any:
    if input_scale != 1:
        raise Unsupported("it scales its input")
    return scaled(kinks.elu(x, alpha=alpha), scale)


@converts("softplus")
def _softplus(x: Value, beta: float, threshold: float) -> Any:
    if beta == 1 and threshold >= LINEAR_FROM and x.dtype is not DType.float64:
        return ops.softplus(x)
    steep = scaled(computed(x), beta)
    return ops.where(steep > threshold, x, ops.softplus(steep) / beta)


@converts("glu")
def _glu(x: Value, dim: int) -> Any:
    axis, half = dim % x.ndim, x.shape[dim] // 2
    return along(x, axis, slice(half)) * ops.sigmoid(along(x, axis, slice(half, None)))
