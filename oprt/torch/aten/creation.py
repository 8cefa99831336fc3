"""Tensors made from numbers. torch's own result gives the shape and the dtype."""

from __future__ import annotations

from typing import Any

from oprt import ops
from oprt.dtypes import DType
from oprt.errors import Unsupported
from oprt.graph.ir import Value
from oprt.torch.aten.promotion import promoted
from oprt.torch.aten.table import Call, converts


def _filled(value: Any, call: Call) -> Any:
    return ops.expand(ops.cast(*promoted(call.dtype, value), dtype=call.dtype), call.shape)


@converts("zeros", "zeros_like", "new_zeros", "zero")
@converts("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided")
def _zeros(*_: Any, call: Call, dtype: Any = None) -> Any:
    return _filled(0, call)


@converts("ones", "ones_like", "new_ones")
def _ones(*_: Any, call: Call, dtype: Any = None) -> Any:
    return _filled(1, call)


@converts("full", "full_like", "new_full", "scalar_tensor", "fill")
def _full(*arguments: Any, call: Call, dtype: Any = None) -> Any:
    return _filled(arguments[-1], call)


@converts("arange")
def _arange(*bounds: Any, call: Call, dtype: Any = None) -> Any:
    if not call.dtype.is_floating and any(each % 1 for each in bounds):
        raise Unsupported("it counts integers in fractions")
    return ops.arange(*bounds, dtype=call.dtype)


@converts("linspace")
def _linspace(start: Any, end: Any, count: int, *, call: Call, dtype: Any = None) -> Any:
    if isinstance(start, Value) or isinstance(end, Value) or not call.dtype.is_floating:
        raise Unsupported("it is not from one number to another, in floats")
    fraction = ops.arange(count, dtype=DType.float64) / max(count - 1, 1)
    return start * (1 - fraction) + end * fraction


@converts("eye")
def _eye(*_: int, call: Call, dtype: Any = None) -> Any:
    rows, columns = map(ops.arange, call.shape)
    return rows[:, None] == columns
