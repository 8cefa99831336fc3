"""Each sample against NumPy, against finite differences, and against a loop."""

import itertools

import numpy as np
import pytest

import oprt
from oprt import ops
from tests.ops.references import ACTIVATIONS, MATHS, NUMPY, normal_cdf
from tests.ops.samples import SAMPLES, Sample
from tests.support import FLOATS, assert_close, assert_close_by_norm, random, wide


def pointwise(reference):
    prepare = (lambda x: x * x + 0.5) if reference.positive else (lambda x: x)
    return Sample(
        lambda x: oprt.run_op(reference.op, prepare(x), **reference.attributes),
        lambda x: reference.value(NUMPY, prepare(x)),
        [(3, 4)],
    )


ALL = SAMPLES | {str(reference): pointwise(reference) for reference in ACTIVATIONS + MATHS}
every_sample = pytest.mark.parametrize("sample", ALL.values(), ids=ALL)


def inputs_of(sample, dtype="float64", seed=0, batch=()):
    return [
        random(*batch, *shape, dtype=dtype, seed=seed + at)
        for at, shape in enumerate(sample.shapes)
    ]


def along(function, inputs, directions, step):
    """The central difference of a function along one direction."""
    ahead, behind = (
        function(*(x + s * d for x, d in zip(inputs, directions, strict=True)))
        for s in (step, -step)
    )
    return (ahead - behind) / (2 * step)


def dot(first, second):
    return sum((a * b).sum() for a, b in zip(first, second, strict=True))


def assert_value(sample, dtype):
    inputs = inputs_of(sample, dtype)
    result = oprt.jit(sample.call)(*inputs)
    expected = np.asarray(sample.reference(*map(wide, inputs)))
    assert_close(result, expected, dtype)
    assert_close_by_norm(result, expected, dtype, 8)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("sample", SAMPLES.values(), ids=SAMPLES)
def test_value(sample, dtype, device):
    assert_value(sample, dtype)


@pytest.mark.parametrize("dtype", FLOATS)
def test_fast_gelu_does_not_pass_for_gelu(dtype, device):
    gelu = Sample(ops.gelu, lambda x: x * normal_cdf(NUMPY, x), [(8, 16)])
    assert_value(gelu, dtype)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        assert_value(gelu._replace(call=ops.fast_gelu), dtype)


@every_sample
def test_first_and_second_derivatives(sample, device):
    inputs, u, v = (inputs_of(sample, seed=seed) for seed in (0, 10, 20))
    weights = random(*np.shape(sample.reference(*inputs)), dtype="float64", seed=30)
    everything = tuple(range(len(inputs)))
    gradient = oprt.grad(lambda *xs: (sample.call(*xs) * weights).sum(), everything)
    slope = along(lambda *xs: (sample.reference(*xs) * weights).sum(), inputs, u, 1e-6)
    assert dot(gradient(*inputs), u) == pytest.approx(slope, rel=1e-6, abs=1e-7)

    curvature = oprt.grad(lambda *xs: dot(gradient(*xs), u), everything)(*inputs)
    expected = along(lambda *xs: dot(gradient(*xs), u), inputs, v, 1e-6)
    assert dot(curvature, v) == pytest.approx(expected, rel=1e-5, abs=1e-6)


@every_sample
def test_vmap_equals_a_loop(sample, device):
    single, batch = inputs_of(sample), inputs_of(sample, batch=(2,))
    for axes in itertools.islice(
        itertools.product([0, None], repeat=len(single)), 2 ** len(single) - 1
    ):
        inputs = [
            one if axis is None else many
            for one, many, axis in zip(single, batch, axes, strict=True)
        ]
        loop = [
            sample.reference(
                *(x if axis is None else x[at] for x, axis in zip(inputs, axes, strict=True))
            )
            for at in range(2)
        ]
        np.testing.assert_allclose(oprt.vmap(sample.call, axes)(*inputs), loop, 1e-10, 1e-12)


@pytest.mark.parametrize("sample", SAMPLES.values(), ids=SAMPLES)
def test_vmap_and_grad_commute(sample, device):
    batch = inputs_of(sample, batch=(2,))

    def loss(*inputs):
        return ops.sin(sample.call(*inputs)).sum()

    loop = [oprt.grad(loss)(*(np.asarray(x[at]) for x in batch)) for at in range(2)]
    np.testing.assert_allclose(oprt.jit(oprt.vmap(oprt.grad(loss)))(*batch), loop, 1e-10, 1e-12)
    np.testing.assert_allclose(
        oprt.grad(lambda *xs: oprt.vmap(oprt.jit(loss))(*xs).sum())(*batch), loop, 1e-10, 1e-12
    )
