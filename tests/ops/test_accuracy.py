"""The accuracy rule: |y - f(x)| <= c * eps * (|f(x)| + |x f'(x)|) + floor."""

import functools

import ml_dtypes
import mpmath
import numpy as np
import pytest

import oprt
from tests.ops.references import ACTIVATIONS, FROM_OUTPUT, MATHS, MPMATH, NUMPY
from tests.support import FLOATS, eps, wide

FLOOR = {"float16": 6e-8, "bfloat16": 1e-35, "float32": 1e-35, "float64": 1e-300}
FAR = 1e100  # Stands in for infinity in the references.
TAKE_Y = {reference.op for reference in FROM_OUTPUT}
each_dtype = pytest.mark.parametrize("dtype", FLOATS)


@functools.cache
def sweep(dtype):
    """Every 16-bit value; for the wider types, a dense sweep of the middle and of all exponents."""
    if np.dtype(dtype).itemsize == 2:
        return np.arange(2**16, dtype=np.uint16).view(dtype)
    if dtype == "float32":
        spread = np.arange(0, 2**32, 16411, dtype=np.uint32).view(dtype)
        middle = [np.linspace(-130, 130, 50_001), np.linspace(-8, 8, 200_001)]
    else:
        magnitudes = np.logspace(-300, 6, 40)
        spread = np.concatenate([magnitudes, -magnitudes])
        middle = [np.linspace(-1100, 800, 77), np.linspace(-41, 41, 131), np.linspace(-4, 4, 90)]
    ends = [0, np.inf, -np.inf, np.nan]
    return np.concatenate([spread, *(np.asarray(part, dtype) for part in (*middle, ends))])


def value_and_sensitivity(function, x, dtype):
    """f(x), and |x f'(x)| by a central difference, which is rightly huge at a jump."""
    if dtype != "float64":
        step = 1e-7
        at = [function(NUMPY, x * scale) + 0 * x for scale in (1, 1 + step, 1 - step)]
        return at[0], np.abs(at[1] - at[2]) / (2 * step)
    with mpmath.workdps(50):
        step = mpmath.mpf(2) ** -52
        at = [[function(MPMATH, mpmath.mpf(v) * s) for s in (1, 1 + step, 1 - step)] for v in x]
        pairs = [(float(mid), float(abs(up - down) / (2 * step))) for mid, up, down in at]
    return np.array(pairs).T


@np.errstate(all="ignore")
def assert_accurate(x, y, function, reference, excess=lambda x: 0, finite_only=False):
    dtype = x.dtype.name
    assert (y.dtype, y.shape) == (x.dtype, x.shape)
    x, y = wide(x), wide(y)
    if not finite_only:
        assert np.isnan(y[np.isnan(x)]).all()
    for sign in (1,) if reference.positive else (1, -1):
        if reference.has_limits and not finite_only:
            limit = float(function(NUMPY, np.float64(sign * FAR)))
            limit = limit * np.inf if abs(limit) > 1e40 else limit
            np.testing.assert_allclose(y[x == sign * np.inf], limit, rtol=eps(dtype), atol=1e-40)

    defined = np.isfinite(x) & ((x > 0) | (not reference.positive))
    x, y = x[defined], y[defined]
    expected, sensitivity = value_and_sensitivity(function, x, dtype)
    c = 8 if dtype in ("float32", "float64") else 1
    largest = float(ml_dtypes.finfo(dtype).max)
    y, expected = np.clip(y, -largest, largest), np.clip(expected, -largest, largest)
    allowed = c * eps(dtype) * (np.abs(expected) + np.nan_to_num(sensitivity, posinf=0))
    allowed += FLOOR[dtype] + excess(x) * eps("float64" if dtype == "float64" else "float32")
    errors = np.nan_to_num(np.abs(y - expected) / allowed, nan=np.inf)
    worst = errors.argmax()
    assert errors[worst] <= 1, f"at {x[worst]!r}: {y[worst]!r}, not {expected[worst]!r}"


def slope_of(reference, x):
    """Through the op's own gradient op where that takes x, or else through a derived one."""
    name = f"{reference.op}Gradient"
    if name in TAKE_Y or name not in oprt.list_ops():
        op = oprt.get_op(reference.op)
        oprt.define_op("Wrapped")(lambda x: op(x, **reference.attributes))
        return oprt.run_op("WrappedGradient", x, np.ones_like(x))
    return oprt.run_op(name, x, np.ones_like(x), **reference.attributes)


@each_dtype
@pytest.mark.parametrize("reference", ACTIVATIONS + MATHS, ids=str)
def test_value(reference, dtype, device):
    x = sweep(dtype)
    assert_accurate(
        x, oprt.run_op(reference.op, x, **reference.attributes), reference.value, reference
    )


@each_dtype
@pytest.mark.parametrize("reference", [r for r in ACTIVATIONS + MATHS if r.slope], ids=str)
def test_slope(reference, dtype, device):
    x = sweep(dtype)
    assert_accurate(x, slope_of(reference, x), reference.slope, reference)


@each_dtype
@pytest.mark.parametrize("reference", FROM_OUTPUT, ids=str)
def test_slope_from_the_output(reference, dtype, device):
    y = sweep(dtype)
    dx = oprt.run_op(reference.op, y, np.ones_like(y), **reference.attributes)
    assert_accurate(y, dx, reference.value, reference)


def test_high_precision_is_within_half_an_ulp_and_a_bit(device):
    reference = next(r for r in ACTIVATIONS if r.attributes.get("precision"))
    x = sweep("float32")
    x = x[np.abs(x) < 1e38]
    with np.errstate(all="ignore"):
        expected = reference.value(NUMPY, wide(x))
    ulp = wide(np.spacing(np.abs(expected).astype(np.float32)))
    assert (np.abs(oprt.run_op("PSmish", x, **reference.attributes) - expected) <= 0.51 * ulp).all()


CUDNN_FORWARD = [
    r
    for r in ACTIVATIONS
    if r.op in ("Sigmoid", "Relu", "Tanh", "Elu", "Swish") or r.attributes.get("min") == 0
]
CUDNN = [
    *((r.op, r.value, r) for r in CUDNN_FORWARD + FROM_OUTPUT),
    *((f"{r.op}Gradient", r.slope, r) for r in CUDNN_FORWARD if r.op in ("Clip", "Swish")),
]

# Where docs/backends.md says that cuDNN falls short: by how many eps of float32 or float64, and
# the ops that need not pass NaN on or reach their limits.
CUDNN_EXCESS = {"Elu": lambda x, alpha=1: abs(alpha), "SwishGradient": lambda x, beta=1: 2 * abs(x)}
CUDNN_FINITE_ONLY = {"Swish", "SwishGradient", "ReluGradient", "ClipGradient"}


@pytest.mark.gpu
@each_dtype
@pytest.mark.parametrize(
    ("op", "function", "reference"), CUDNN, ids=[f"{op}-{r}" for op, _, r in CUDNN]
)
def test_cudnn_is_as_accurate_as_documented(op, function, reference, dtype):
    x = sweep(dtype)
    inputs = (x, np.ones_like(x)) if op.endswith("Gradient") else (x,)
    y = oprt.run_op(op, *inputs, backend="cudnn", **reference.attributes)
    excess = functools.partial(CUDNN_EXCESS.get(op, lambda x, **_: 0), **reference.attributes)
    assert_accurate(x, y, function, reference, excess, op in CUDNN_FINITE_ONLY)
