"""How often the norms and the loss read and write their large arrays."""

import functools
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


BATCH = functools.partial(ops.batch_norm, training=True)


@pytest.mark.parametrize(
    ("norm", "shape", "is_channels_last", "forward", "backward"),
    [
        (BATCH, (4096, 256), False, 3, 5),
        (BATCH, (64, 32, 28, 28), False, 3, 5),
        (BATCH, (64, 32, 28, 28), True, 3, 5),
        (functools.partial(ops.group_norm, groups=32), (64, 32, 28, 28), False, 2, 3),
        (functools.partial(ops.group_norm, groups=32), (64, 32, 28, 28), True, 3, 5),
        (functools.partial(ops.group_norm, groups=8), (64, 32, 28, 28), False, 2, 6),
        (functools.partial(ops.group_norm, groups=8), (64, 32, 28, 28), True, 3, 5),
        (functools.partial(ops.group_norm, groups=8), (1024, 1024), False, 2, 6),
    ],
)
def test_a_norm_takes_few_passes(norm, shape, is_channels_last, forward, backward):
    def activated(x, scale, bias):
        if is_channels_last:
            return ops.mish(norm(x.transpose(0, 3, 1, 2), scale, bias)).transpose(0, 2, 3, 1)
        return ops.mish(norm(x, scale, bias))

    def gradients(x, scale, bias, dy):
        return oprt.vjp(activated, x, scale, bias)[1](dy)

    in_memory = (shape[0], *shape[2:], shape[1]) if is_channels_last else shape
    x, w = spec(*in_memory, dtype="bfloat16"), spec(shape[1], dtype="bfloat16")
    assert round(traffic(activated, x, w, w)) == forward
    assert round(traffic(gradients, x, w, w, x)) <= backward + 1  # It finds the moments again.


def test_a_norm_over_channels_that_lie_together_is_one_kernel():
    def norm(x):
        deviations = (x := x.transpose(0, 3, 1, 2)) - x.mean(1, keepdims=True)
        return deviations * ops.rsqrt((deviations**2).mean(1, keepdims=True))

    assert len(plan_on_gpu(norm, spec(8, 28, 28, 96)).steps) == 1
    assert len(plan_on_gpu(lambda x: norm(x.transpose(0, 2, 3, 1)), spec(8, 96, 28, 28)).steps) == 3


def test_sums_along_both_axes_of_a_small_transposed_array(device):
    def totals(x):
        return (centred := x - x.mean(0)), (centred * x).sum(1)

    x = np.random.default_rng(0).normal(size=(50, 40)).T
    for result, expected in zip(oprt.jit(totals)(x), totals(x), strict=True):
        np.testing.assert_allclose(np.asarray(result), expected, rtol=1e-12, atol=1e-12)


def test_a_batch_norm_finishes_all_its_statistics_in_one_step():
    def train(x, *vectors):
        return BATCH(x.transpose(0, 3, 1, 2), *vectors)

    statistics, _ = plan_on_gpu(train, spec(64, 28, 28, 96), *[spec(96)] * 4).steps
    assert len(statistics.kernel.launches) == 2


def test_no_norm_is_stored_for_a_data_gradients_epilogue():
    def layer(x, scale, w):
        y = ops.swish(BATCH(x.transpose(0, 3, 1, 2), scale, scale))
        return ops.conv(y, w, padding=1, groups=96).transpose(0, 2, 3, 1)

    def gradient(x, scale, w, dy):
        return oprt.vjp(lambda x: layer(x, scale, w), x)[1](dy)

    x, scale, w = (spec(*s, dtype="bfloat16") for s in ((8, 56, 56, 96), (96,), (96, 1, 3, 3)))
    assert round(traffic(gradient, x, scale, w, x)) == 1 + 2 + 5


def test_a_bias_gradient_is_summed_before_a_transpose(device):
    def gradients(dy, scale):
        return (dx := dy * scale), dx.transpose(0, 3, 1, 2).sum((0, 2, 3))

    assert len(plan_on_gpu(gradients, spec(4, 5, 6, 7), spec(7)).steps) == 1
    dy, scale = np.random.default_rng(0).normal(size=(4, 5, 6, 7)), np.arange(7.0)
    result = oprt.jit(gradients)(dy, scale)[1]
    np.testing.assert_allclose(np.asarray(result), gradients(dy, scale)[1], rtol=1e-12)


def test_squeeze_and_excite_stores_only_its_result():
    def block(x, scale, w):
        y = ops.swish(BATCH(x.transpose(0, 3, 1, 2), scale, scale))
        return y * ops.sigmoid(y.mean((2, 3)) @ w)[..., None, None]

    x, scale, w = (spec(*s, dtype="bfloat16") for s in ((64, 56, 56, 96), (96,), (96, 96)))
    assert round(traffic(block, x, scale, w)) == 4
    assert "Sigmoid" not in plan_on_gpu(block, x, scale, w).steps[-1].ops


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
    assert [len(step.kernel.launches) for step in steps] == [1, 1]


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
