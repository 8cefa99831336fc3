"""Comparisons, tests, logic and bits."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from oprt import ops
from oprt.dtypes import DType, as_dtype
from oprt.graph.ir import Value
from oprt.torch.aten.promotion import promote_all, promoted
from oprt.torch.aten.table import Call, converts

# fmt: off
promote_all(
    bitwise_and=ops.bitwise_and, bitwise_or=ops.bitwise_or,
    bitwise_xor=ops.bitwise_xor, bitwise_not=ops.bitwise_not,
    bitwise_left_shift=ops.left_shift, __lshift__=ops.left_shift,
    bitwise_right_shift=ops.right_shift, __rshift__=ops.right_shift,
)
# fmt: on
converts("logical_and")(lambda *xs: ops.logical_and(*promoted(DType.bool_, *xs)))
converts("logical_or")(lambda *xs: ops.logical_or(*promoted(DType.bool_, *xs)))
converts("logical_xor")(lambda *xs: ops.logical_xor(*promoted(DType.bool_, *xs)))
converts("logical_not")(lambda x: ~x.astype(DType.bool_))
converts("isnan")(lambda x: ops.isnan(x))
converts("isinf")(lambda x: np.isinf(x))
converts("isfinite")(lambda x: np.isfinite(x))
converts("signbit")(lambda x: np.signbit(x))
converts("isposinf")(lambda x: x == math.inf)
converts("isneginf")(lambda x: x == -math.inf)


def _compares(name: str, op: Callable[..., Any]) -> None:
    @converts(name)
    def _(x: Value, y: Any, *, call: Call) -> Any:
        common = torch.result_type(*call.arguments.values())
        return op(*promoted(as_dtype(common).widened, x, y))


_compares("eq", ops.equal)
_compares("ne", ops.not_equal)
_compares("lt", ops.less)
_compares("le", ops.less_equal)
_compares("gt", ops.greater)
_compares("ge", ops.greater_equal)
