"""Known values, from mpmath, at inputs that have broken other runtimes."""

import numpy as np
import pytest

import oprt
from oprt import ops, run_op
from tests.support import FLOATS, random, wide

inf, nan = np.inf, np.nan
GATED = [
    ("Gelu", {}),
    ("Gelu", {"approximate": "tanh"}),
    ("FastGelu", {}),
    ("Mish", {}),
    ("PSmish", {}),
]


def f32(*values):
    return np.array(values, np.float32)


@pytest.mark.parametrize(
    ("op", "x", "expected", "tolerance"),
    [
        ("Elu", [-1e-8, -1e-4], [-9.999999889e-9, -9.999499764e-5], 1e-6),
        ("Softplus", [-20, 100], [2.06115362e-9, 100], 2e-6),
        ("Mish", [-20, 100], [-4.122307241e-8, 100], 2e-6),
        ("Gelu", [-6, -10], [-5.91952587e-9, -7.619853024e-23], 5e-5),
        ("Relu", [nan, -1], [nan, 0], 0),
    ],
)
def test_tails(op, x, expected, tolerance, device):
    np.testing.assert_allclose(run_op(op, f32(*x)), expected, rtol=tolerance)


@pytest.mark.parametrize("op", ["SoftplusGradient", "MishGradient"])
def test_slope_is_one_far_to_the_right(op, device):
    assert run_op(op, f32(100), f32(1)) == 1


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("op", "attributes"), GATED)
def test_infinities_give_the_limit(op, attributes, dtype, device):
    x = np.tile([inf, -inf, nan], 33).astype(dtype)
    np.testing.assert_array_equal(wide(run_op(op, x, **attributes)), np.tile([inf, 0, nan], 33))
    slopes = run_op(f"{op}Gradient", x, np.ones_like(x), **attributes)
    np.testing.assert_array_equal(wide(slopes), np.tile([1, 0, nan], 33))


def test_tanh_gelu_does_not_overflow_float16(device):
    x = np.array([300, 40000, -300], np.float16)
    assert ops.gelu(x, approximate="tanh").tolist() == [300, 40000, 0]
    assert ops.gelu_gradient(x, np.ones_like(x), approximate="tanh").tolist() == [1, 1, 0]


@pytest.mark.parametrize(
    ("alpha", "x", "expected"),
    [
        (2, [100, 0, -1], [1, 1, 0.7357588823]),
        (-2, [-3, 1.5], [-0.09957413674, 1]),
        (1, [-20], [2.061153622e-9]),
    ],
)
def test_elus_derived_slope_reads_the_input(alpha, x, expected, device):
    oprt.define_op("MyElu")(lambda x, *, alpha=1.0: ops.elu(x, alpha=alpha))
    np.testing.assert_allclose(
        run_op("MyEluGradient", f32(*x), 1, alpha=alpha), expected, rtol=1e-6
    )


def test_elu_gradient_checks_alpha_at_every_call(device):
    y = f32(-0.5, 0, 2)
    assert ops.elu_gradient(y, y, alpha=1.0).tolist() == [-0.25, 0, 2]
    for _ in range(2):
        with pytest.raises(ValueError, match=r"EluGradient: .*alpha > 0, got -1.0\. Use oprt.grad"):
            ops.elu_gradient(y, y, alpha=-1.0)


def test_psmish_writes_past_a_capped_grid(device):
    y = ops.psmish(np.ones((4096, 4096), np.float32))
    np.testing.assert_allclose(y[-1, -256:], 0.8650983882673103, rtol=1e-6)


def test_fast_gelu_has_two_spellings():
    assert oprt.get_op("FastGeLU") is oprt.get_op("FastGelu") is ops.fast_gelu


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("shape", [(2,), (4, 5), (3, 4, 5, 6)])
def test_fast_gelu_grad_takes_dy_first(shape, dtype, device):
    dy, x = random(*shape, dtype=dtype, seed=1), random(*shape, dtype=dtype)
    z = 1.702 * wide(x)
    s, e = 1 / (1 + np.exp(-z)), np.exp(-z)
    true = wide(dy) * (s + z * s * (1 - s))
    legacy = wide(dy) * (e + z * e + np.exp(z - abs(z))) / (1 + e) ** 2
    tolerance = 1e-3 if dtype == "float16" else 1e-6
    np.testing.assert_allclose(run_op("FastGeLUGrad", dy, x), true, tolerance, tolerance)
    np.testing.assert_allclose(
        run_op("FastGeLUGrad", dy, x, legacy=True), legacy, tolerance, tolerance
    )


def test_legacy_gradient_reaches_its_limits(device):
    x = f32(inf, -inf, -100, nan)
    np.testing.assert_array_equal(
        ops.fast_gelu_grad(np.ones_like(x), x, legacy=True), [1, 0, 0, nan]
    )


@pytest.mark.parametrize("op", ["Relu", "Elu", "Tanh", "Clip", "PSmish"])
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64", "bool"])
def test_an_activation_of_integers_is_float32(op, dtype, device):
    y = run_op(op, np.array([0, 1], dtype))
    assert y.dtype == np.float32
    np.testing.assert_array_equal(y, run_op(op, f32(0, 1)))
