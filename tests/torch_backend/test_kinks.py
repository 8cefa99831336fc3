"""Zeros, bounds, ties, huge numbers, infinities and NaN: torch's values and gradients at each."""

import itertools
from math import inf, nan

import pytest
import torch
from torch.nn import functional as nn

from tests.torch_backend.against_eager import Call, in_eager, in_oprt

SPECIAL = [0.0, -0.0, 1, -1, 0.5, -0.5, 2.5, 3, -3, 6, 25, -25, 1e30, -1e30, inf, -inf, nan]
FEW = [0.0, -0.0, 1, -1, 2.5, -3, inf, -inf, nan]
ROWS = list(itertools.product([0.0, 2, -2, inf, -inf, nan], repeat=3))


def named(module, names, *args, **kwargs):
    """Each function, with these further arguments."""
    suffix = "".join(f" {each}" for each in (*args, *kwargs.items()))

    def bound(function):
        return lambda *xs: function(*xs, *args, **kwargs)

    return {name + suffix: bound(getattr(module, name)) for name in names.split()}


UNARY = {
    "maths": named(torch, "neg abs reciprocal sqrt rsqrt exp exp2 expm1 log log2 log10 log1p")
    | named(torch, "erf erfc sinh cosh tanh asin acos atan asinh acosh atanh deg2rad rad2deg")
    | named(torch, "sin cos tan"),
    "steps": named(torch, "floor ceil trunc round frac sign nan_to_num logical_not")
    | named(torch, "isnan isinf isfinite isposinf isneginf signbit")
    | named(torch, "round", decimals=1)
    | named(torch, "clamp", -1, 3)
    | named(torch, "clamp", 3, -1)
    | named(torch, "clamp_min clamp_max", 0),
    "powers": {
        name: function
        for exponent in (0, 1, 2, 3, 5, 0.5, -0.5, -1, -2, 1.5)
        for name, function in named(torch, "pow", exponent).items()
    }
    | {"2 **": lambda x: 2**x, "0 **": lambda x: 0**x},
    "activations": named(nn, "relu relu6 gelu silu mish sigmoid softplus elu selu celu logsigmoid")
    | named(nn, "hardswish hardsigmoid hardtanh leaky_relu hardshrink softshrink softsign")
    | named(nn, "gelu", approximate="tanh")
    | named(nn, "elu celu", 0.5)
    | named(nn, "softplus threshold", 2.5, 1),
}
BINARY = {
    "arithmetic": named(torch, "add sub mul div pow remainder fmod copysign hypot atan2 xlogy")
    | named(torch, "logaddexp logaddexp2")
    | named(torch, "add rsub", alpha=2)
    | named(torch, "div", rounding_mode="floor")
    | named(torch, "div", rounding_mode="trunc")
    | named(torch, "lerp", 0.75),
    "choices": named(torch, "maximum minimum fmax fmin clamp_min clamp_max eq ne lt le gt ge")
    | named(torch, "logical_and logical_or logical_xor")
    | {
        "where": lambda x, y: torch.where(x > 0, x, y),
        "masked_fill": lambda x, y: x.masked_fill(y > 0, -inf),
        "prelu": lambda x, y: nn.prelu(x[None], y.nan_to_num(0, 2, -2))[0],
        "glu": lambda x, y: nn.glu(torch.cat([x, y])),
    },
}
OF_ROWS = {
    "sums": named(torch, "sum nansum mean prod logsumexp cumsum cumprod count_nonzero any all", 1)
    | named(torch, "var std", 1),
    "extremes": named(torch, "amax amin max min argmax argmin", 1)
    | named(torch, "sort", stable=True, descending=True)
    | named(torch, "max min"),
    "norms": {
        name: function
        for order in (2, 1, 0, 3, 0.5, -1, inf, -inf)
        for name, function in named(torch.linalg, "vector_norm", order, 1).items()
    },
}
GROUPS = {name: (group, [SPECIAL]) for name, group in UNARY.items()}
GROUPS |= {
    name: (group, list(zip(*itertools.product(FEW, FEW), strict=True)))
    for name, group in BINARY.items()
}
GROUPS |= {name: (group, [ROWS]) for name, group in OF_ROWS.items()}


# Where a function has no derivative, torch's gradient is an accident of its formula.
NO_GRADIENT_AT = {
    "acosh": lambda x: x < 1,
    "pow -0.5": lambda x: x <= 0,
    "0 **": lambda x: x < 0,
    "pow": lambda x, y: (x == 0) & (y < 0),
    "fmod": lambda x, y: x.isinf() | (y == 0),
    "xlogy": lambda x, y: (x == 0) & y.isinf(),
    **dict.fromkeys(["celu", "celu 0.5", "hardswish"], torch.isnan),
    **dict.fromkeys(["cumprod 1", "var 1"], lambda x: ~x.isfinite().all(1, keepdim=True)),
}
GATED = ("gelu", "silu", "mish", "hardswish")  # At an infinity, torch may give NaN for the limit.
# Their zeros may have either sign.
ANY_ZERO = (*GATED, "relu", "prelu", "clamp", "max", "min", "logsigmoid", "softshrink")
ANY_ZERO += ("amax", "amin", "fmax", "fmin", "remainder", "xlogy")


def is_right(name, part, actual, expected, xs):
    right = torch.isclose(actual, expected, rtol=2e-5, atol=1e-6, equal_nan=True)
    if part.startswith("gradient"):
        return right | expected.isnan() | NO_GRADIENT_AT.get(name, lambda *_: False)(*xs)
    if name.startswith(GATED):
        right |= xs[0].isinf() & expected.isnan() & (actual == xs[0].relu())
    if not name.startswith(ANY_ZERO):
        right &= (expected != 0) | (actual.signbit() == expected.signbit())
    return right


@pytest.mark.parametrize("group", GROUPS)
def test_special_values_and_their_gradients_are_torchs(device, group):
    functions, operands = GROUPS[group]
    xs = tuple(torch.tensor(x, device=device, requires_grad=True) for x in operands)
    outcomes, left = in_oprt([Call(function, xs, {}) for function in functions.values()])
    assert not left
    # With gaps, so that torch runs its plain loops. Its vector ones differ by processor at NaN.
    xs = tuple(
        torch.tensor(x).repeat_interleave(2, -1)[..., ::2].requires_grad_() for x in operands
    )
    faults = []
    for (name, function), outcome in zip(functions.items(), outcomes, strict=True):
        for part, expected in in_eager(Call(function, xs, {})).items():
            actual = outcome[part].cpu()
            if (wrong := ~is_right(name, part, actual, expected, xs)).any():
                at = wrong.nonzero()[0].tolist()
                given = [x[*at[:1]].tolist() for x in xs]
                faults.append(f"{name} of {given}: {part} is {actual[*at]}, not {expected[*at]}")
    assert not faults, "\n".join(faults)
