"""Reductions."""

from __future__ import annotations

from typing import Any

from oprt import ops
from oprt.graph.ir import Value
from oprt.torch.aten.table import Call, converts


def _axes(x: Value, dim: Any) -> Any:
    return None if not x.ndim or dim in (None, [], ()) else dim


@converts("sum")
def _sum(x: Value, dim: Any = None, keepdim: bool = False, *, call: Call, dtype: Any = None) -> Any:
    return ops.reduce_sum(x.astype(call.dtype), _axes(x, dim), keepdim)


@converts("mean")
def _mean(
    x: Value, dim: Any = None, keepdim: bool = False, *, call: Call, dtype: Any = None
) -> Any:
    return ops.reduce_mean(x.astype(call.dtype), _axes(x, dim), keepdim)


@converts("cumsum")
def _cumsum(x: Value, dim: int, *, call: Call, dtype: Any = None) -> Any:
    return ops.cumsum(x.astype(call.dtype), dim).reshape(x.shape)
