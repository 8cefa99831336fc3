"""Rotary position embedding. Its gradients and batching are tested from samples.py."""

from functools import partial

import numpy as np
import pytest

import oprt
from oprt import ops
from tests.ops.samples import turned
from tests.support import plan_on_gpu, spec

X = np.random.default_rng(0).normal(size=(2, 3, 5, 8)).astype("float32")
STARTS = np.array([7, 100])
POSITIONS = STARTS[:, None] + np.arange(5)


@pytest.mark.parametrize("interleaved", [False, True])
def test_each_item_has_its_own_positions_along_any_axis(device, interleaved):
    rope = partial(ops.rope, interleaved=interleaved)
    expected = turned(X, POSITIONS[:, None], interleaved=interleaved)
    across = rope(X.swapaxes(1, 2), POSITIONS, axis=1).swapaxes(1, 2)
    for y in rope(X, POSITIONS), rope(X, offset=STARTS), across:
        np.testing.assert_allclose(y, expected, atol=2e-5)


def test_a_traced_offset_continues_a_sequence(device):
    last = oprt.jit(lambda x, offset: ops.rope(x, offset=offset))
    for at, offset in (2, np.array(2, "int32")), (4, np.array(4, "int32")), (3, 3.0):
        expected = turned(X, range(5))[:, :, at : at + 1]
        np.testing.assert_allclose(last(X[:, :, at : at + 1], offset), expected, atol=1e-6)


@pytest.mark.parametrize("autocasts", [False, True])
def test_angles_stay_in_float32(device, torch, autocasts):
    x = torch.tensor([[1, 0], [1, 0]], dtype=torch.bfloat16, device=device)
    with torch.autocast(device, torch.bfloat16, enabled=autocasts):
        results = ops.rope(x, offset=4096), ops.rope(x, torch.tensor([4096, 4097], device=device))
    for y in results:
        assert y.dtype == torch.bfloat16
        np.testing.assert_allclose(y.float().cpu(), [[0.804, -0.595], [0.935, 0.355]], atol=3e-3)


@pytest.mark.parametrize("interleaved", [False, True])
def test_it_is_one_launch_with_its_neighbours(interleaved):
    def function(x, bias, offset):
        return ops.rope(x + bias, offset=offset, interleaved=interleaved) * 0.125

    specs = spec(4, 8, 16, 64, dtype="bfloat16"), spec(64, dtype="bfloat16"), spec(dtype="int32")
    assert len(plan_on_gpu(function, *specs).steps) == 1


def test_a_deep_models_kernels_read_whole_packs():
    specs = [spec(8, 2048, 6, 64, dtype="bfloat16")] * 10
    plan = plan_on_gpu(lambda *xs: [ops.rope(x[:, :, :4], axis=1) for x in xs], *specs)
    assert not any("StridedInput" in step.kernel.source for step in plan.steps)


def test_the_gradient_is_rounded_once(device):
    dy = X.astype("bfloat16")
    (dx,) = oprt.vjp(ops.rope, dy)[1](dy)
    exact = turned(dy.astype("float64"), -np.arange(5))
    np.testing.assert_allclose(dx.astype("float64"), exact, rtol=2**-8, atol=1e-6)


@pytest.mark.parametrize(
    ("x", "arguments", "message"),
    [
        (X[..., :7], {}, "an even D"),
        (X, {"axis": -1}, "the last axis holds the features"),
        (X, {"base": 0}, "base must be positive"),
        (X, {"positions": np.arange(4)}, r"positions must broadcast to \(2, 5\), got \(4,\)"),
        (X, {"offset": np.arange(5)}, r"offset must broadcast to \(2,\), got \(5,\)"),
    ],
)
def test_bad_arguments_are_refused(x, arguments, message):
    with pytest.raises(oprt.OprtError, match=message):
        ops.rope(x, **arguments)
