"""Linear layers: our own, Caffe2's FC, and Paddle's matmul with an epilogue."""

import math
from typing import Any

from oprt.dtypes import DType
from oprt.errors import ArgumentValueError
from oprt.graph.ir import Value, common_dtype
from oprt.graph.op import Composite, marked
from oprt.graph.primitives import filled
from oprt.graph.registry import get_op
from oprt.graph.tracing import trace_formula
from oprt.layout import checked_axes
from oprt.ops.activations import gelu, relu, relu_gradient
from oprt.ops.define import builtin
from oprt.ops.matmul import as_matrix, matmul, require_inner_sizes, swapped
from oprt.transforms.autodiff import pull_back

NO_ACTIVATION = (None, "none")


def _affine(x: Value, y: Value, bias: Value | None) -> Any:
    """x @ y + bias."""
    if bias is None:
        return x @ y
    if bias.shape != y.shape[-1:]:
        raise ArgumentValueError(f"the bias must have shape {y.shape[-1:]}, got {bias.shape}.")
    dtype = common_dtype(x, y, bias)
    if dtype is not common_dtype(x, y).computed_in or not dtype.is_floating:
        x, y = x.astype(dtype), y.astype(dtype)
    return matmul(x, y, dtype=dtype) + bias.astype(dtype)


@marked("is_matmul")
@builtin(Composite, "Linear")
def linear(x: Value, w: Value, b: Value | None = None) -> Any:
    """x @ w.T + b, with w as [N, K]: a matmul whose epilogue adds the bias."""
    if not x.ndim or w.ndim != 2:
        raise ArgumentValueError(f"needs x [..., K] and w [N, K], got {x.shape} and {w.shape}.")
    way_out = "w must be [N, K]: did you mean w.T?" if len(w) == x.shape[-1] else ""
    require_inner_sizes("x", x, x.shape[-1], "w", w, w.shape[1], way_out)
    if x.ndim == 1:
        return _affine(as_matrix(x, 0), w.T, b).reshape(len(w))
    return _affine(x, w.T, b)


@marked("is_matmul")
@builtin(Composite, "FC")
def fc(x: Value, w: Value, b: Value, *, axis: int = 1, axis_w: int = 1) -> Any:
    """Caffe2's fully connected layer: x and w are flattened at their axes, then x @ w.T + b."""
    (axis,), (axis_w,) = checked_axes(axis, x.ndim), checked_axes(axis_w, w.ndim)
    rows, weights = as_matrix(x, axis), as_matrix(w, axis_w)
    require_inner_sizes("x", x, rows.shape[1], "w", w, weights.shape[1])
    return _affine(rows, weights.T, b).reshape(*x.shape[:axis], len(weights))


@builtin(Composite, "FCGradient")
def fc_gradient(x: Value, w: Value, dy: Value, *, axis: int = 1, axis_w: int = 1) -> Any:
    """FC's gradients, as (dw, db, dx)."""
    features = math.prod(w.shape[:axis_w])
    dx, dw, db = _gradients(lambda *xs: fc(*xs, axis=axis, axis_w=axis_w), x, w, features, dy)
    return dw, db, dx


def _gradients(layer: Any, x: Value, w: Value, features: int, dy: Value) -> Any:
    """Of `layer(x, w, b)`. None depends on b, so zeros stand in for it."""
    b = filled((features,), common_dtype(x, w), 0)
    inputs = [v if v.dtype.is_floating else v.astype(DType.float32) for v in (x, w, b)]
    return pull_back(layer, tuple(inputs), dy)


def _gemm(x: Value, y: Value, bias: Value | None, trans_x: bool, trans_y: bool) -> Any:
    if x.ndim < 2 or y.ndim != 2:
        raise ArgumentValueError(
            f"needs x of rank 2 or more and y of rank 2, got {x.shape} and {y.shape}."
        )
    inner = x.shape[0 if trans_x else -1]
    rows, columns = y.shape[::-1] if trans_y else y.shape
    way_out = f"Did you mean trans_y={not trans_y}?" if columns == inner else ""
    require_inner_sizes("x", x, inner, "y", y, rows, way_out)
    x = x.transpose(*range(1, x.ndim), 0) if trans_x else x
    return _affine(x, y.T if trans_y else y, bias)


def _activate(x: Value, activation: str | None) -> Any:
    if activation in NO_ACTIVATION:
        return x
    if activation in ("relu", "gelu"):
        return relu(x) if activation == "relu" else gelu(x, approximate="tanh")
    op = get_op(str(activation))
    probe = trace_formula(lambda value: [op(value)], [x])
    if not all(node.pointwise and len(node.outputs) == 1 for node in probe.nodes):
        raise ArgumentValueError(f"the activation must be a pointwise op, and {op.name} is not.")
    return op(x)


@marked("is_matmul")
@builtin(Composite, "FusedGemmEpilogue", by_position=True)
def fused_gemm_epilogue(
    x: Value,
    y: Value,
    bias: Value | None = None,
    *,
    trans_x: bool = False,
    trans_y: bool = False,
    activation: str | None = None,
    reserve_space: bool = False,
) -> Any:
    """activation(x @ y + bias): a matmul (GEMM), with the bias and activation as its epilogue.

    `trans_x` contracts the first axis of x. `activation` is "none", "relu", "gelu" (the tanh form)
    or the name of a pointwise op with one input. `reserve_space` adds a second output, for
    FusedGemmEpilogueGradient.
    """
    before = _gemm(x, y, bias, trans_x, trans_y)
    after = _activate(before, activation)
    if not reserve_space:
        return after
    if activation in NO_ACTIVATION:
        return after, filled((0,), after.dtype, 0)
    return after, after if activation == "relu" else before


@builtin(Composite, "FusedGemmEpilogueGradient", by_position=True)
def fused_gemm_epilogue_gradient(
    x: Value,
    y: Value,
    reserve_space: Value,
    dout: Value,
    *,
    trans_x: bool = False,
    trans_y: bool = False,
    activation: str | None = None,
) -> Any:
    """FusedGemmEpilogue's gradients, as (dx, dy, dbias). Pass the forward call's attributes."""
    shape = _gemm(x, y, None, trans_x, trans_y).shape
    if activation not in NO_ACTIVATION and reserve_space.shape != shape:
        raise ArgumentValueError(
            f"reserve_space must have shape {shape}, got {reserve_space.shape}. Pass the "
            "second output of a forward call with the same activation."
        )
    if activation == "relu":
        dout = relu_gradient(reserve_space, dout)
    elif activation not in NO_ACTIVATION:
        (dout,) = pull_back(lambda z: _activate(z, activation), (reserve_space,), dout)
    return _gradients(lambda x, y, b: _gemm(x, y, b, trans_x, trans_y), x, y, shape[-1], dout)


def fused_matmul_bias(
    x: Any,
    y: Any,
    bias: Any = None,
    transpose_x: bool = False,
    transpose_y: bool = False,
    name: str | None = None,
) -> Any:
    """Paddle's x @ y + bias. With no bias it is an ordinary matmul. `name` is ignored."""
    if bias is None:
        return _transposing_matmul(x, y, transpose_x=transpose_x, transpose_y=transpose_y)
    return fused_gemm_epilogue(x, y, bias, transpose_x, transpose_y)


def _matmul_of_transposes(x: Value, y: Value, *, transpose_x: bool, transpose_y: bool) -> Any:
    x = swapped(x) if transpose_x and x.ndim > 1 else x
    return x @ (swapped(y) if transpose_y and y.ndim > 1 else y)


_transposing_matmul = Composite("fused_matmul_bias", _matmul_of_transposes)


def fused_linear(
    x: Any, weight: Any, bias: Any = None, transpose_weight: bool = False, name: str | None = None
) -> Any:
    """Paddle's linear layer, with the weight as [K, N] unless it is transposed."""
    return fused_matmul_bias(x, weight, bias, False, transpose_weight, name)


def fused_linear_activation(
    x: Any,
    y: Any,
    bias: Any,
    trans_x: bool = False,
    trans_y: bool = False,
    activation: str | None = None,
) -> Any:
    """Paddle's activation(x @ y + bias). See FusedGemmEpilogue for the activations."""
    return fused_gemm_epilogue(x, y, bias, trans_x, trans_y, activation)
