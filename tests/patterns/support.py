"""Runs one function of arrays through oprt, and in float64 through torch."""

import numpy as np
import pytest

import oprt
from oprt import ops
from tests.support import plan_on_gpu, spec, wide


def specs_of(arrays):
    return [spec(*x.shape, dtype=str(x.dtype)) for x in arrays]


def attention_nodes(function, *specs, name="SDPA"):
    """Those that cuDNN would run."""
    steps = plan_on_gpu(function, *specs).steps
    return [n for s in steps if s.backend == "cudnn" for n in s.nodes if n.op.name == name]


def form_of(node):
    """Whether it is causal, its bias's shape, and how many heads its keys have."""
    bias = node.argument("bias")
    return (
        node.attributes["causal"],
        None if bias is None else bias.shape,
        node.argument("k").shape[1],
    )


def backward_of(function):
    """For q, k and v, from the cotangent that comes first."""
    return lambda dy, q, k, v, *rest: oprt.vjp(lambda *own: function(*own, *rest), q, k, v)[1](dy)


def as_torch(x):
    torch = pytest.importorskip("torch")
    return torch.from_numpy(x.copy() if x.dtype.kind in "bi" else wide(x))


def assert_near(result, expected):
    """As a few 16-bit roundings allow, with NaN in the same places."""
    result, expected = wide(result), wide(expected.detach())
    np.testing.assert_array_equal(np.isnan(result), np.isnan(expected))
    error = np.linalg.norm(np.nan_to_num(result - expected))
    assert error <= 0.02 * np.linalg.norm(np.nan_to_num(expected))


def assert_agrees(function, reference, *arrays, gradients=True):
    """The first three arrays are q, k and v."""
    torch = pytest.importorskip("torch")
    tensors = [as_torch(x).requires_grad_(at < 3) for at, x in enumerate(arrays)]
    expected, result = reference(*tensors), np.asarray(oprt.jit(function)(*arrays))
    assert_near(result, expected)
    if gradients:
        dy = np.random.default_rng(9).standard_normal(result.shape).astype(result.dtype)
        exact = torch.autograd.grad(expected, tensors[:3], as_torch(dy))
        for ours, theirs in zip(oprt.jit(backward_of(function))(dy, *arrays), exact, strict=True):
            assert_near(ours, theirs)


def lower_triangle(queries, keys):
    return ops.arange(keys)[None, :] <= ops.arange(queries)[:, None]
