"""Tensors made from numbers. torch's own result gives the shape and the dtype."""

from __future__ import annotations

from typing import Any

from oprt import ops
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
    return ops.arange(*bounds, dtype=call.dtype)
