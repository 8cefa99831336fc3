"""The checks that MindSpore makes of FastGeLU, with its shapes, scales and tolerance."""

import numpy as np
import pytest

import oprt
from oprt import nn, ops
from tests.support import wide

TOLERANCE = {"rtol": 0.005, "atol": 0.005}
shapes = pytest.mark.parametrize("shape", [(2,), (4, 5), (3, 4, 5, 6)])
dtypes = pytest.mark.parametrize("dtype", ["float32", "float16"])


def uniform(shape, scale, dtype, seed=0):
    return np.random.default_rng(seed).uniform(-scale, scale, shape).astype(dtype)


def gate(x):
    return 1 / (1 + np.exp(-1.702 * wide(x)))


@shapes
@dtypes
def test_forward(shape, dtype, device):
    x = uniform(shape, 100, dtype)
    np.testing.assert_allclose(nn.FastGelu()(x), x * gate(x), **TOLERANCE)


@shapes
@dtypes
def test_grad_operation_gives_the_derivative(shape, dtype, device):
    x, dy = uniform(shape, 1, dtype), uniform(shape, 1, dtype, seed=1)
    (dx,) = oprt.GradOperation(get_all=True, sens_param=True)(nn.FastGelu())(x, dy)
    slope = gate(x) * (1 + 1.702 * x * (1 - gate(x)))
    np.testing.assert_allclose(dx, dy * slope, **TOLERANCE)
    np.testing.assert_allclose(oprt.GradOperation()(ops.fast_gelu)(x), slope, **TOLERANCE)


@shapes
@dtypes
def test_the_legacy_gradient_gives_its_own_formula(shape, dtype, device):
    x, dy = uniform(shape, 1, dtype), uniform(shape, 1, dtype, seed=1)
    z = 1.702 * wide(x)
    expected = dy * (np.exp(-z) * (1 + z) + np.exp(z - abs(z))) / (1 + np.exp(-z)) ** 2
    np.testing.assert_allclose(ops.fast_gelu_grad(dy, x, legacy=True), expected, **TOLERANCE)


@dtypes
@pytest.mark.parametrize(("op", "count"), [(ops.fast_gelu, 1), (ops.fast_gelu_grad, 2)])
def test_vmap_equals_a_compiled_loop_in_one_launch(op, count, dtype, device):
    inputs = [uniform((100, 2), 1, dtype, seed) for seed in range(count)]
    loop = oprt.jit(lambda *xs: ops.stack([op(*(x[at] for x in xs)) for at in range(100)]))
    np.testing.assert_allclose(oprt.vmap(op)(*inputs), loop(*inputs), **TOLERANCE)
    assert len(oprt.explain(oprt.vmap(op), *inputs).steps) == 1
