"""Seeded random pipelines: fused, against the same ops run one at a time."""

import random as seeded

import numpy as np
import pytest

import oprt
from oprt import ops
from tests.support import random

Pair = oprt.graph.op.Composite("Pair", lambda a, b: (a * 2, ops.tanh(a) + b))


def _axis(rng, x):
    return rng.randrange(x.ndim)


# Each takes the generator and two earlier values. One that cannot apply raises, and is skipped.
MOVES = [
    lambda rng, x, y: ops.elu(x),
    lambda rng, x, y: ops.psmish(x, beta=0.7),
    lambda rng, x, y: x * 0.5 + 1,
    lambda rng, x, y: x + y,
    lambda rng, x, y: x * ops.tanh(y),
    lambda rng, x, y: x - y,
    lambda rng, x, y: Pair(x, y)[rng.randrange(2)],
    lambda rng, x, y: x.mean(_axis(rng, x), keepdims=rng.random() < 0.7) if x.size else x,
    lambda rng, x, y: x.sum(tuple(range(x.ndim - 1))) / 8,
    lambda rng, x, y: x.max(-1, keepdims=True) if x.size else x,
    lambda rng, x, y: ops.softmax(x, _axis(rng, x)),
    lambda rng, x, y: ops.layer_norm(x, y, epsilon=0.1),
    lambda rng, x, y: x @ y / 4,
    lambda rng, x, y: ops.relu(ops.linear(x, y)),
    lambda rng, x, y: x.transpose(rng.sample(range(x.ndim), x.ndim)),
    lambda rng, x, y: x.reshape(y.shape),
    lambda rng, x, y: x.reshape(-1, x.shape[-1]),
    lambda rng, x, y: ops.expand(x, y.shape),
    lambda rng, x, y: x[..., ::-1],
    lambda rng, x, y: x[rng.randrange(2) :: rng.choice([1, 2])],
    lambda rng, x, y: x[None],
    lambda rng, x, y: ops.concat([x, y], _axis(rng, x)),
    lambda rng, x, y: ops.gather(x, [0, -1, 0], _axis(rng, x)),
]


def pipeline(seed, *inputs):
    rng, values = seeded.Random(seed), list(inputs)
    for _ in range(rng.randrange(5, 40)):
        x, y = values[-min(rng.choice([1, 1, 2, 4]), len(values))], rng.choice(values)
        try:
            result = rng.choice(MOVES)(rng, x, y)
        except (ValueError, IndexError):
            continue
        if result.size <= 100_000 and result.ndim <= 5:
            values.append(result)
    return [values[-1], *rng.sample(values, rng.randrange(3))]


def inputs_for(seed):
    rng = seeded.Random(seed)
    m, n = rng.choice([0, 1, 3, 8, 8, 40, 300]), rng.choice([1, 5, 8, 16, 72])
    shapes = [(n,), (n, n), (m, 1), (2, m, n), (m, n), (m, n)]
    return [random(*shape, dtype="float64", seed=seed + at) for at, shape in enumerate(shapes)]


@pytest.mark.parametrize("seed", range(60))
def test_fused_equals_unfused(seed, device):
    inputs = inputs_for(seed)
    one_at_a_time = pipeline(seed, *(oprt.asarray(x, device="cpu") for x in inputs))
    for fused, expected in zip(oprt.jit(pipeline)(seed, *inputs), one_at_a_time, strict=True):
        np.testing.assert_allclose(fused, expected.numpy(), 1e-9, 1e-9, strict=True)


@pytest.mark.parametrize("seed", range(100, 130))
def test_fused_gradients_equal_finite_differences(seed, device):
    inputs = inputs_for(seed)
    directions = [random(*x.shape, dtype="float64", seed=999 + at) for at, x in enumerate(inputs)]

    def loss(inputs):
        return sum(ops.sin(y).sum() for y in pipeline(seed, *inputs))

    def loss_at(step):
        return float(
            loss(
                [
                    oprt.asarray(x + step * d, device="cpu")
                    for x, d in zip(inputs, directions, strict=True)
                ]
            )
        )

    slope = sum(
        (g * d).sum() for g, d in zip(oprt.jit(oprt.grad(loss))(inputs), directions, strict=True)
    )
    assert slope == pytest.approx((loss_at(1e-7) - loss_at(-1e-7)) / 2e-7, rel=1e-4, abs=1e-3)
