"""How often the norms and the loss read and write their large arrays."""

import math

import numpy as np
import pytest

import oprt
from oprt import ops
from oprt.ops.channel_norms import norm_with_moments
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
        ((1024, 8, 128), (1, 8, 128), (), (2,), 2, 5),
    ],
    ids=["batch of rows", "batch", "instance", "group", "group, channels last", "group of rows"],
)
def test_a_norm_takes_few_passes(shape, vector, axes, group, forward, backward):
    def norm(x, scale, bias):
        return ops.relu(norm_with_moments(x, scale, bias, 1e-5, axes, group)[0])

    def gradients(x, scale, bias, dy):
        return oprt.vjp(norm, x, scale, bias)[1](dy)

    x, w = spec(*shape, dtype="bfloat16"), spec(*vector, dtype="bfloat16")
    assert round(traffic(norm, x, w, w)) == forward
    assert round(traffic(gradients, x, w, w, x)) <= backward + 1  # It finds the moments again.


def batch_norm(x, scale, bias, axis=0):
    return norm_with_moments(x, scale, bias, 1e-5, (axis,))[0]


@pytest.mark.parametrize("transposed", [False, True])
def test_statistics_are_finished_in_their_own_kernel(transposed):
    def pooled(x, w):
        y = ops.relu(batch_norm(x, w, w, axis=1))
        return y.transpose(0, 2, 1).sum(2) if transposed else y.sum(1)

    *_, statistics, last = plan_on_gpu(pooled, spec(8, 1000, 256), spec(1, 1, 256)).steps
    assert "Rsqrt" in [node.op.name for node in statistics.nodes]
    assert not {"Rsqrt", "Div"} & {node.op.name for node in last.nodes}


def test_a_small_batch_takes_two_launches():
    steps = plan_on_gpu(batch_norm, spec(128, 1024), spec(1, 1024), spec(1, 1024)).steps
    assert len(steps) == 2


def test_a_float32_layer_stores_nothing_for_its_norm():
    def scaled(x, w, scale):
        return batch_norm((x @ w + scale) * scale, scale, scale)

    steps = plan_on_gpu(scaled, spec(4096, 64), spec(64, 256), spec(1, 256)).steps
    assert sum(y.size == 4096 * 256 for step in steps for y in step.region.graph.outputs) == 2


def test_a_transposed_softmax_is_one_kernel(device):
    def softmax(x):
        return ops.softmax(x.transpose(0, 2, 1), axis=1)

    assert len(plan_on_gpu(softmax, spec(3, 50, 200)).steps) == 1
    x = np.random.default_rng(0).normal(size=(3, 50, 200)).astype("float32")
    expected = (np.exp(x) / np.exp(x).sum(2, keepdims=True)).swapaxes(1, 2)
    np.testing.assert_allclose(np.asarray(oprt.jit(softmax)(x)), expected, rtol=1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float16", 2e-3)])
def test_vectors_are_shared_by_bands_of_rows(device, dtype, tolerance):
    random = np.random.default_rng(0)
    x = random.normal(size=(3, 1001, 352)).astype(dtype)
    scale, bias = random.normal(size=(2, 1, 1, 352)).astype(dtype)
    result = oprt.jit(lambda *arrays: batch_norm(*arrays, axis=1))(x, scale, bias)
    x = x.astype("float64")
    expected = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(np.asarray(result), expected * scale + bias, tolerance, tolerance)


@pytest.mark.parametrize("length", [100, 3000])
def test_a_costly_formula_is_kept_between_sweeps(device, length):
    def softmax(x, scale):
        return ops.softmax(ops.tanh(x) * scale)

    (step,) = plan_on_gpu(softmax, spec(5, length), spec(length)).steps
    assert step.kernel.source.count("tanh") == 1
    x, scale = np.split(np.random.default_rng(0).normal(size=(6, length)).astype("float32"), [5])
    grown = np.exp(np.tanh(x) * scale)
    result = np.asarray(oprt.jit(softmax)(x, scale))
    np.testing.assert_allclose(result, grown / grown.sum(1, keepdims=True), rtol=1e-5)


def test_a_loss_stores_no_widened_logits():
    def loss(logits, labels):
        return ops.softmax_cross_entropy(logits.astype("float32").reshape(-1, 4000), labels).sum()

    plan = plan_on_gpu(loss, spec(4, 64, 4000, dtype="bfloat16"), spec(256, dtype="int64"))
    assert max(value.size for step in plan.steps for value in step.region.graph.outputs) == 256


def test_a_reduction_may_update_what_it_reads(device):
    def track(running, x):
        running[...] = 0.9 * running + 0.1 * x.mean(0)

    def centre(running, x):

        running[...] = (x - running).mean(0)

    x = np.random.default_rng(0).normal(size=(3000, 40)).astype("float32")
    for update, expected in (track, 0.9 + 0.1 * x.mean(0)), (centre, x.mean(0) - 1):
        running = oprt.asarray(np.ones(40, "float32"))
        oprt.jit(update, mutates="running")(running, x)
        np.testing.assert_allclose(np.asarray(running), expected, rtol=1e-5)
