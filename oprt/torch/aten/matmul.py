"""Matmuls, each on its own ranks, so that no reshape comes between one and its epilogue."""

from typing import Any

from oprt import ops
from oprt.dtypes import DType
from oprt.graph.ir import Value
from oprt.torch.aten.pointwise import scaled
from oprt.torch.aten.promotion import promoted
from oprt.torch.aten.table import converts


@converts("matmul", "mm", "bmm", "mv", "dot", "vdot")
def _matmul(a: Value, b: Value, out_dtype: DType | None = None) -> Any:
    return ops.matmul(a, b, dtype=out_dtype)


@converts("linear")
def _linear(x: Value, weight: Value, bias: Value | None) -> Any:
    if weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1]):
        return ops.linear(x, weight, bias)
    return x @ weight.T if bias is None else x @ weight.T + bias


@converts("addmm", "baddbmm", "addmv")
def _addmm(
    bias: Value, a: Value, b: Value, out_dtype: DType | None = None, *, beta: float, alpha: float
) -> Any:
    alpha, beta = promoted(a.dtype, alpha, beta)
    if alpha != 1 and a.dtype is DType.float16:  # Unscaled, the sums may overflow.
        out_dtype = DType.float32
    product = scaled(ops.matmul(a, b, dtype=out_dtype), alpha)
    if beta == 0:  # A NaN in the bias does not spread, and its gradient is zero, not None.
        return product + ops.where(False, bias, 0) if bias.dtype.is_floating else product
    return product + scaled(bias, beta)
