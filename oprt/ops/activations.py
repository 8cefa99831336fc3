"""The activations. `@_activation` makes a formula an op, with a gradient op and layers."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

from oprt.dtypes import DType
from oprt.graph.ir import Scalar, Value
from oprt.graph.op import Composite, Op, marked
from oprt.graph.primitives import Pointwise, Typing
from oprt.graph.registry import builtins
from oprt.graph.tracing import require
from oprt.ops import on_host
from oprt.ops.define import Function, builtin, derive_gradient, internal
from oprt.ops.pointwise import (
    erfc,
    exp,
    expm1,
    log1p,
    maximum,
    minimum,
    pass_nan,
    pick_slope,
    reciprocal,
    tanh,
    where,
)
from oprt.ops.widening import computed, floating_dtype

FAST_GELU_SCALE = 1.702
SATURATED = 800.0  # exp(-800) is zero in every dtype.
MISH_OPEN = 21  # There its gate is 1 even in float64, and its terms still fit float32.
ACTIVATIONS: list[Op] = [tanh]  # Each is a layer in oprt.nn and in oprt.torch.


def _on_floats(formula: Function) -> Function:
    @functools.wraps(formula)
    def converted(*inputs: Value, **attributes: Any) -> Any:
        dtype = floating_dtype(*inputs)
        floats = [x if isinstance(x, Scalar) and x.weak else x.astype(dtype) for x in inputs]
        result = formula(*floats, **attributes)
        # An attribute that is a float32 array, as a learned one is, does not widen the result.
        return result if isinstance(result, Scalar) else result.astype(dtype)

    return converted


def _floating_op(name: str, *aliases: str, **how: bool) -> Callable[[Function], Composite]:
    return lambda formula: builtin(Composite, name, *aliases, **how)(_on_floats(formula))


def _activation(name: str, *aliases: str, **how: bool) -> Callable[[Function], Composite]:
    def declare(formula: Function) -> Composite:
        op = marked("is_continuous")(_floating_op(name, *aliases, **how)(formula))
        derive_gradient(op)
        ACTIVATIONS.append(op)
        return op

    return declare


@marked("is_continuous")
@internal(Composite, "IsGateZero")
def _is_gate_zero(gate: Value) -> Any:
    """An op of its own, so that it is no step in the gradients' formulas either."""
    return gate == 0


def _gated(x: Value, gate: Value) -> Any:
    """x * gate, where a gate of zero beats an infinite x.

    Clip the gate's argument where it is fully open, so that an infinite x leaves its slope finite.
    """
    return where(_is_gate_zero(gate), 0, x) * gate


def _slope_of_gated(near: Value, gate: Value, gate_slope: Value) -> Any:
    """From the gate's argument, clipped as above. The derived gradient's guards would double it."""
    return gate + clip(near, min=-SATURATED) * gate_slope


@_activation("Clip", by_position=True)
def clip(x: Value, *, min: float | None = None, max: float | None = None) -> Any:
    """x, limited to [min, max]. The slope at a limit is 0."""
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


@clip.define_gradient
def _(x: Value, dy: Value, *, min: float | None, max: float | None) -> Any:
    dx, x = pass_nan(x, dy), computed(x)  # The limits are not rounded to 16 bits.
    dx = dx if min is None else where(pick_slope(x, min, by="LessOrEqual"), 0, dx)
    return dx if max is None else where(pick_slope(max, x, by="LessOrEqual"), 0, dx)


@marked("slope_is_same_at_result")
@_activation("Relu")
def relu(x: Value) -> Any:
    """max(x, 0)."""
    return clip(x, min=0)


@_activation("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Any:
    """x where x >= 0, else alpha * x."""
    # The clip carries a NaN into the slope.
    return where(x >= 0, x, alpha * clip(x, max=0))


@_activation("Elu")
def elu(x: Value, *, alpha: float = 1.0) -> Any:
    """x where x >= 0, else alpha * (exp(x) - 1)."""
    # Clipped so that the branch not taken cannot overflow into a gradient.
    return where(x >= 0, x, alpha * expm1(clip(x, max=0)))


@_activation("Selu")
def selu(x: Value, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Any:
    """gamma * Elu(x, alpha)."""
    return gamma * elu(x, alpha=alpha)


@_activation("Celu")
def celu(x: Value, *, alpha: float = 1.0) -> Any:
    """x where x >= 0, else alpha * (exp(x / alpha) - 1)."""
    require(alpha != 0, "alpha must not be 0.")
    return where(x >= 0, x, alpha * expm1(clip(x, max=0) * (1 / alpha)))


@_activation("Sigmoid")
def sigmoid(x: Value) -> Any:
    """1 / (1 + exp(-x))."""
    decay = exp(-abs(x))
    return where(x >= 0, 1, decay) * reciprocal(1 + decay)


def _sigmoid_slope(x: Value) -> Any:
    decay = exp(-abs(x))
    return decay * reciprocal(1 + decay) ** 2


sigmoid.define_gradient(lambda x, dy: dy * _sigmoid_slope(x))


@_activation("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Any:
    """alpha * x + beta, limited to [0, 1]."""
    return clip(alpha * x + beta, min=0, max=1)


@_activation("Softplus")
def softplus(x: Value) -> Any:
    """log(1 + exp(x))."""
    return relu(x) + log1p(exp(-abs(x)))


@softplus.define_gradient
def _(x: Value, dy: Value) -> Any:
    return dy * sigmoid(x)


@_activation("Softsign")
def softsign(x: Value) -> Any:
    """x / (1 + |x|)."""
    x = clip(x, min=-1e18, max=1e18)
    return x / (1 + abs(x))


@softsign.define_gradient
def _(x: Value, dy: Value) -> Any:
    return dy * reciprocal(1 + abs(x)) ** 2


@marked("is_continuous")
@internal(Composite, "GatedBySigmoid")
def _gated_by_sigmoid(x: Value, beta: Value) -> Any:
    return _gated(x, sigmoid(clip(beta * x, max=SATURATED)))


@_gated_by_sigmoid.define_gradient
def _(x: Value, beta: Value, dy: Value) -> Any:
    near = clip(beta * x, max=SATURATED)
    slope = _sigmoid_slope(near)
    return dy * _slope_of_gated(near, sigmoid(near), slope), dy * _gated(x, _gated(x, slope))


@_activation("Swish")
def swish(x: Value, *, beta: float = 1.0) -> Any:
    """x * sigmoid(beta * x). With beta = 1 it is also called SiLU."""
    return _gated_by_sigmoid(x, beta)


@_activation("HardSwish")
def hard_swish(x: Value) -> Any:
    """x * Clip(x / 6 + 1 / 2, 0, 1)."""
    return _gated(x, (clip(x, min=-3, max=3) + 3) * (1 / 6))


def _normal_cdf(x: Value) -> Any:
    return 0.5 * erfc(x * -math.sqrt(0.5))


def _erf_gelu_gradient(x: Value, dy: Value) -> Any:
    near = clip(x, min=-40, max=40)
    density = exp(near * near * -0.5) * (1 / math.sqrt(2 * math.pi))
    return dy * (_normal_cdf(near) + near * density)


# A primitive, since a 16-bit result then takes half the instructions that the formula would.
_erf_gelu = Pointwise(
    "ErfGelu",
    lambda x: Typing((x.dtype,), x.dtype),
    on_host.erf_gelu,
    "x * Phi(x).",
    gradient_rule=_erf_gelu_gradient,
    cuda="erf_gelu({})",
    quick_cuda="quick::erf_gelu({})",
    instructions=10,
    onnx=lambda x: _gated(x, _normal_cdf(x)),
)


@_activation("Gelu")
def gelu(x: Value, *, approximate: Literal["none", "tanh"] = "none") -> Any:
    """x * Phi(x), with the normal distribution's Phi, or its approximation by tanh."""
    if approximate == "none":
        return _erf_gelu(x)
    near = clip(x, min=-40, max=40)
    # (1 + tanh(u)) / 2 is sigmoid(2 u), which does not cancel in the tail.
    scale = 2 * math.sqrt(2 / math.pi)
    return _gated(x, sigmoid(near * (scale + scale * 0.044715 * (near * near))))


@_activation("FastGelu", "FastGeLU")
def fast_gelu(x: Value) -> Any:
    """x * sigmoid(1.702 * x). ONNX Runtime calls this QuickGelu."""
    return swish(x, beta=FAST_GELU_SCALE)


def _tanh_of_softplus(x: Value) -> Any:
    grown = exp(x)
    numerator = grown * (grown + 2)
    return numerator / (numerator + 2)


_mish_gate = Composite("MishGate", _tanh_of_softplus)


def _mish_gate_slope(x: Value) -> Any:
    """The quotient rule would cancel as the gate opens."""
    grown = exp(x)
    numerator = grown * (grown + 2)
    return 4 * (numerator - grown) * reciprocal(numerator + 2) ** 2


_mish_gate.define_gradient(lambda x, dy: dy * _mish_gate_slope(x))


@_activation("PSmish")
def psmish(
    x: Value,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    precision: Literal["default", "high"] = "default",
) -> Any:
    """alpha * x * tanh(log(1 + exp(beta * x))). `precision="high"` computes it in float64."""
    if precision == "high":
        return psmish(x.astype(DType.float64), alpha=alpha, beta=beta).astype(x.dtype)
    return alpha * _gated(x, _mish_gate(clip(beta * x, max=MISH_OPEN)))


@marked("is_continuous")
@internal(Composite, "PlainMish")
def _plain_mish(x: Value) -> Any:
    return _gated(x, _mish_gate(clip(x, max=MISH_OPEN)))


@_plain_mish.define_gradient
def _(x: Value, dy: Value) -> Any:
    near = clip(x, max=MISH_OPEN)
    return dy * _slope_of_gated(near, _mish_gate(near), _mish_gate_slope(near))


@_activation("Mish")
def mish(x: Value) -> Any:
    """x * tanh(log(1 + exp(x)))."""
    return _plain_mish(x)


# These four take the output y, as in Caffe2 and cuDNN. They replace the derived ones.
@_floating_op("EluGradient")
def elu_gradient(y: Value, dy: Value, *, alpha: float = 1.0) -> Any:
    """Elu's gradient from its output y. It needs alpha > 0."""
    message = "y cannot tell the branch unless alpha > 0, got {}. Use oprt.grad, which reads x."
    require(alpha > 0, message, alpha)
    return where(y >= 0, dy, dy * (y + alpha))


@_floating_op("ReluGradient")
def relu_gradient(y: Value, dy: Value) -> Any:
    """Relu's gradient from its output y."""
    return where(y <= 0, 0, pass_nan(y, dy))


@_floating_op("SigmoidGradient")
def sigmoid_gradient(y: Value, dy: Value) -> Any:
    """Sigmoid's gradient from its output y."""
    return dy * (y * (1 - y))


@_floating_op("TanhGradient")
def tanh_gradient(y: Value, dy: Value) -> Any:
    """Tanh's gradient from its output y."""
    return dy * ((1 - y) * (1 + y))


@_floating_op("FastGeLUGrad")
def fast_gelu_grad(dy: Value, x: Value, *, legacy: bool = False) -> Any:
    """FastGelu's gradient, with dy first.

    `legacy=True` gives the formula of one MindSpore test, which for x < 0 is not the derivative.
    """
    if not legacy:
        return builtins["FastGeluGradient"](x, dy)
    # (e + z e + exp(z - |z|)) / (1 + e)**2 with e = exp(-z), in terms that cannot overflow.
    z = clip(FAST_GELU_SCALE * x, min=-SATURATED, max=SATURATED)
    return dy * ((1 + z) * _sigmoid_slope(z) + exp(z - abs(z)) * sigmoid(z) ** 2)
