"""Softmax and the norms."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from oprt import ops
from oprt.graph.ir import Value
from oprt.torch.aten.table import Call, converts


def _along(op: Any, x: Value, dim: int, call: Call) -> Any:
    """In the result's dtype, which an argument may have named."""
    return op(x.astype(call.dtype).reshape(x.shape or 1), dim).reshape(x.shape)


@converts("softmax", "_softmax")
def _softmax(x: Value, dim: int, dtype: Any, *, call: Call) -> Any:
    return _along(ops.softmax, x, dim, call)


@converts("log_softmax", "_log_softmax")
def _log_softmax(x: Value, dim: int, dtype: Any, *, call: Call) -> Any:
    return _along(ops.log_softmax, x, dim, call)


@converts("layer_norm")
def _layer_norm(
    x: Value, shape: Sequence[int], weight: Value | None, bias: Value | None, eps: float, _: bool
) -> Any:
    return ops.layer_norm(x, weight, bias, axis=-len(shape), epsilon=eps)


@converts("rms_norm")
def _rms_norm(x: Value, shape: Sequence[int], weight: Value | None, eps: float | None) -> Any:
    eps = float(np.finfo(x.dtype.computed_in.numpy).eps) if eps is None else eps
    return ops.rms_norm(x, weight, axis=-len(shape), epsilon=eps)
