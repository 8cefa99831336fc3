"""Each pointwise function and its slope, written without oprt.

They take a namespace `m` of elementary functions: NumPy's in float64, or mpmath's, which judge
float64 itself. An op is tested on every backend and dtype by being listed here.
"""

from dataclasses import dataclass, field
from types import SimpleNamespace

import mpmath
import numpy as np
import scipy.special

NAMES = ["exp", "expm1", "log", "log1p", "sqrt", "floor", "ceil"]
NAMES += ["sin", "cos", "tan", "atan", "sinh", "cosh", "tanh"]
NUMPY = SimpleNamespace(
    **{name: getattr(np, name) for name in NAMES},
    erf=scipy.special.erf,
    erfc=scipy.special.erfc,
    where=np.where,
    pi=np.pi,
    number=np.float64,
)
MPMATH = SimpleNamespace(
    **{name: getattr(mpmath, name) for name in [*NAMES, "erf", "erfc"]},
    where=lambda condition, a, b: a if condition else b,
    pi=mpmath.pi,
    number=mpmath.mpf,
)


@dataclass(frozen=True)
class Reference:
    op: str
    value: object
    slope: object = None
    attributes: dict = field(default_factory=dict)
    has_limits: bool = True
    positive: bool = False  # Whether it is defined only above 0.

    def __str__(self):
        return "-".join([self.op, *map(str, self.attributes.values())])


def logistic(m, x):
    return 1 / (1 + m.exp(-x))


def softplus(m, x):
    return m.where(x > 0, x, 0) + m.log1p(m.exp(-abs(x)))


def between(m, x, low, high):
    return m.where(x < low, low, m.where(x > high, high, x))


def inside(m, x, low, high):
    return m.where((x > low) & (x < high), 1, 0)


def exponential(op, left, rate=1, right=1, **attributes):
    return Reference(
        op,
        lambda m, x: m.where(x >= 0, right * x, left * m.expm1(x / rate)),
        lambda m, x: m.where(x >= 0, right, left * m.exp(x / rate) / rate),
        attributes,
    )


def logistic_gate(op, inner, inner_slope, **attributes):
    def slope(m, x):
        z = inner(m, x)
        return logistic(m, z) * (1 + x * (inner_slope(m, x) * logistic(m, -z)))

    return Reference(op, lambda m, x: x * logistic(m, inner(m, x)), slope, attributes)


def swish(op, rate, **attributes):
    return logistic_gate(op, lambda m, x: rate * x, lambda m, x: rate, **attributes)


def mish(op, scale, rate, **attributes):
    def slope(m, x):
        inner = softplus(m, rate * x)
        return scale * (m.tanh(inner) + rate * x * logistic(m, rate * x) / m.cosh(inner) ** 2)

    return Reference(op, lambda m, x: scale * x * m.tanh(softplus(m, rate * x)), slope, attributes)


def normal_cdf(m, x):
    return m.erfc(-x / m.sqrt(2)) / 2


def bell(m, x):
    return 2 / m.sqrt(m.pi) * m.exp(-x * x)


def clipped(op, low, high, **attributes):
    return Reference(
        op, lambda m, x: between(m, x, low, high), lambda m, x: inside(m, x, low, high), attributes
    )


SELU_ALPHA, SELU_GAMMA = 1.6732632423543772, 1.0507009873554805

ACTIVATIONS = [
    exponential("Elu", 1),
    exponential("Elu", -2, alpha=-2.0),
    exponential("Selu", SELU_ALPHA * SELU_GAMMA, right=SELU_GAMMA),
    exponential("Celu", 1.5, rate=1.5, alpha=1.5),
    clipped("Relu", 0, np.inf),
    clipped("Clip", 0, 6, min=0, max=6),
    clipped("Clip", -np.inf, -0.5, max=-0.5),
    Reference(
        "LeakyRelu",
        lambda m, x: m.where(x >= 0, x, 0.01 * x),
        lambda m, x: m.where(x >= 0, 1, 0.01),
    ),
    Reference("Sigmoid", logistic, lambda m, x: logistic(m, x) * logistic(m, -x)),
    Reference(
        "HardSigmoid",
        lambda m, x: between(m, x / 5 + 0.5, 0, 1),
        lambda m, x: inside(m, x, -2.5, 2.5) * 0.2,
    ),
    Reference("Tanh", lambda m, x: m.tanh(x), lambda m, x: 1 / m.cosh(x) ** 2),
    Reference("Softplus", softplus, logistic),
    Reference("Softsign", lambda m, x: x / (1 + abs(x)), lambda m, x: 1 / (1 + abs(x)) ** 2),
    swish("Swish", 1),
    swish("Swish", -0.6, beta=-0.6),
    swish("FastGelu", 1.702),
    Reference(
        "HardSwish",
        lambda m, x: x * between(m, x + 3, 0, 6) / 6,
        lambda m, x: m.where(x <= -3, 0, m.where(x >= 3, 1, (2 * x + 3) / 6)),
    ),
    Reference(
        "Gelu",
        lambda m, x: x * normal_cdf(m, x),
        lambda m, x: normal_cdf(m, x) + x * m.exp(-x * x / 2) / m.sqrt(2 * m.pi),
    ),
    logistic_gate(
        "Gelu",
        lambda m, x: m.sqrt(8 / m.pi) * (x + 0.044715 * x**3),
        lambda m, x: m.sqrt(8 / m.pi) * (1 + 3 * 0.044715 * x**2),
        approximate="tanh",
    ),
    mish("Mish", 1, 1),
    mish("PSmish", 1.3, 0.7, alpha=1.3, beta=0.7),
    mish("PSmish", 1.3, 0.7, alpha=1.3, beta=0.7, precision="high"),
]

MATHS = [
    Reference("Exp", lambda m, x: m.exp(x), lambda m, x: m.exp(x)),
    Reference("Expm1", lambda m, x: m.expm1(x), lambda m, x: m.exp(x)),
    Reference("Erf", lambda m, x: m.erf(x), bell),
    Reference("Erfc", lambda m, x: m.erfc(x), lambda m, x: -bell(m, x)),
    Reference("Sinh", lambda m, x: m.sinh(x), lambda m, x: m.cosh(x)),
    Reference("Cosh", lambda m, x: m.cosh(x), lambda m, x: m.sinh(x)),
    Reference("Atan", lambda m, x: m.atan(x), lambda m, x: 1 / (1 + x * x)),
    Reference("Neg", lambda m, x: -x),
    Reference("Abs", lambda m, x: abs(x), lambda m, x: m.where(x > 0, 1, m.where(x < 0, -1, 0))),
    Reference("Floor", lambda m, x: m.floor(x), lambda m, x: 0 * x),
    Reference("Ceil", lambda m, x: m.ceil(x)),
    Reference("Sin", lambda m, x: m.sin(x), lambda m, x: m.cos(x), has_limits=False),
    Reference("Cos", lambda m, x: m.cos(x), lambda m, x: -m.sin(x), has_limits=False),
    Reference("Tan", lambda m, x: m.tan(x), lambda m, x: 1 / m.cos(x) ** 2, has_limits=False),
    Reference("Log", lambda m, x: m.log(x), lambda m, x: 1 / x, has_limits=False, positive=True),
    Reference(
        "Log1p", lambda m, x: m.log1p(x), lambda m, x: 1 / (1 + x), has_limits=False, positive=True
    ),
    Reference("Sqrt", lambda m, x: m.sqrt(x), lambda m, x: 0.5 / m.sqrt(x), positive=True),
    Reference(
        "Rsqrt", lambda m, x: 1 / m.sqrt(x), lambda m, x: -0.5 / m.sqrt(x) ** 3, positive=True
    ),
    Reference("Reciprocal", lambda m, x: 1 / x, lambda m, x: -1 / x / x, positive=True),
]

# The gradient ops that take (y, dy), as functions of y.
FROM_OUTPUT = [
    Reference("EluGradient", lambda m, y: m.where(y >= 0, 1, y + 1.5), attributes={"alpha": 1.5}),
    Reference("ReluGradient", lambda m, y: m.where(y > 0, 1, 0)),
    Reference("SigmoidGradient", lambda m, y: y - y * y),
    Reference("TanhGradient", lambda m, y: 1 - y * y),
]
