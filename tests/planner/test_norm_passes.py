"""How often the norms and the loss read and write their large arrays."""

import math

import pytest

import oprt
from oprt import ops
from oprt.ops.norms import norm_with_moments
from tests.support import plan_on_gpu, spec


def traffic(function, x, *others):
    """In units of x's bytes."""
    steps = plan_on_gpu(function, x, *others).steps
    arrays = [value for step in steps for value in step.region.layouts]
    return sum(value.size * value.dtype.itemsize for value in arrays) / (2 * math.prod(x.shape))


@pytest.mark.parametrize(
    ("shape", "vector", "axes", "group", "forward", "backward"),
    [
        ((4096, 256), (1, 256), (0,), (), 3, 5),
        ((64, 32, 784), (1, 32, 1), (0, 2), (), 3, 5),
        ((64, 32, 784), (1, 32, 1), (2,), (), 2, 3),
        ((64, 8, 4, 784), (1, 8, 4, 1), (3,), (2,), 2, 5),
        ((64, 784, 8, 4), (1, 1, 8, 4), (1,), (3,), 3, 5),
    ],
    ids=["batch of rows", "batch", "instance", "group", "group, channels last"],
)
def test_a_norm_takes_few_passes(shape, vector, axes, group, forward, backward):
    def norm(x, scale, bias):
        return norm_with_moments(x, scale, bias, 1e-5, axes, group)[0]

    def gradients(x, scale, bias, dy):
        return oprt.vjp(norm, x, scale, bias)[1](dy)

    x, w = spec(*shape, dtype="bfloat16"), spec(*vector, dtype="bfloat16")
    assert round(traffic(norm, x, w, w)) == forward
    assert round(traffic(gradients, x, w, w, x)) <= backward + 1  # It finds the moments again.


def test_a_loss_stores_no_widened_logits():
    def loss(logits, labels):
        return ops.softmax_cross_entropy(logits.astype("float32").reshape(-1, 4000), labels).sum()

    plan = plan_on_gpu(loss, spec(4, 64, 4000, dtype="bfloat16"), spec(256, dtype="int64"))
    assert max(value.size for step in plan.steps for value in step.region.graph.outputs) == 256
