"""The matmul of a few rows. With no GPU, its kernels are planned and compiled for Hopper."""

import numpy as np
import pytest

import oprt
from oprt import ops
from tests.backends.test_hopper_matmul import (
    EPILOGUES,
    assert_right,
    check,
    operands,
    run_in_one_launch,
    specs_of,
)
from tests.support import AMPERE, plan_on_gpu, random, spec, wide

pytestmark = pytest.mark.hopper


def is_thin(step):
    return step.backend == "nvrtc" and "thin_matmul.cuh" in step.kernel.source


@pytest.mark.parametrize("name", EPILOGUES)
def test_any_epilogue_is_one_launch(name, compile_later):
    kinds, function, _ = EPILOGUES[name]
    (step,) = plan_on_gpu(function, *specs_of(operands(kinds, 3, 72, 301, "bfloat16"))).steps
    assert is_thin(step)
    compile_later(step.kernel.source, (9, 0))


def test_a_residual_joins_it_but_a_norms_first_cast_does_not():
    def layer(x, w, b):
        return ops.layer_norm(x + ops.linear(x, w, b), b, b)

    specs = [spec(*shape, dtype="bfloat16") for shape in [(4, 256), (256, 256), (256,)]]
    matmul, _ = plan_on_gpu(layer, *specs).steps
    assert is_thin(matmul)
    assert [node.op.name for node in matmul.nodes] == ["MatMul", "Add", "Add"]


def test_other_matmuls_stay_with_cublaslt():
    def plan(x, w, **card):
        (step,) = plan_on_gpu(ops.linear, x, w, **card).steps
        return step

    def half(*shape, **layout):
        return spec(*shape, dtype="float16", **layout)

    assert is_thin(plan(half(16, 64), half(512, 64)))
    assert is_thin(plan(half(1, 768), half(50257, 768)))
    others = [
        plan(half(1, 4096), half(4096, 4096)),
        plan(half(17, 64), half(512, 64)),
        plan(half(16, 60), half(512, 60)),
        plan(half(16, 64), half(512, 64, strides=(1, 512))),
        plan(half(16, 64), half(512, 64, alignment=2)),
        plan(half(16, 64, alignment=2), half(512, 64)),
        plan(spec(16, 64), spec(512, 64)),
        plan(half(16, 64), half(512, 64), info=AMPERE),
    ]
    assert {step.backend for step in others} == {"cublaslt"}


@pytest.mark.gpu
@pytest.mark.parametrize("name", EPILOGUES)
def test_each_epilogue(name):
    for m, k, n in [(1, 8, 256), (7, 520, 301), (16, 2056, 1000)]:
        check(name, m, k, n, "bfloat16")


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 8, 9, 16])
def test_float16(m):
    check("activation", m, 3072, 769, "float16")


def test_leading_axes_positions_and_float32_sums(device):
    def masked(x, w):
        return ops.where(ops.arange(300) % 3 < ops.arange(2)[:, None, None] + 1, x @ w.T, 0)

    x, w = random(2, 1, 40, dtype="float16"), random(300, 40, dtype="float16")
    exact = wide(x) @ wide(w).T
    is_kept = np.arange(300) % 3 < np.arange(2)[:, None, None] + 1
    assert_right(run_in_one_launch(masked, [x, w]), exact * is_kept, "float16")
    np.testing.assert_allclose(ops.matmul(x, w.T, dtype="float32"), exact, 0, 1e-4)


def test_a_nan_stays_in_its_row_and_column(device):
    x, w = random(3, 40, dtype="float16"), random(257, 40, dtype="float16")
    x[2, 0] = w[256, 39] = np.nan
    rows, columns = np.indices((3, 257))
    np.testing.assert_array_equal(
        np.isnan(oprt.asarray(ops.linear(x, w)).numpy()), (rows == 2) | (columns == 256)
    )
