"""A short sweep of cuDNN's convolutions and the generated depthwise ones, and their limits."""

import pytest

pytest.importorskip("torch")

import torch

import oprt
from oprt import ops
from tests.routes import convolution
from tests.routes.convolution import Case, drawn, swept
from tests.support import AMPERE, assert_compiles, plan_on_gpu, spec

gpu = pytest.mark.gpu
SAME = ((1, 1), (1, 1))


def depthwise(channels, sizes, kernel, padding, stride=(1,), **how):
    return Case(3, 1, 1, sizes, kernel, padding, stride, groups=channels, prefer=(), **how)


DEPTHWISE = [
    depthwise(24, (9, 14), (3, 3), SAME, epilogue="residual"),
    depthwise(6, (12, 11), (5, 5), ((1, 2), (2, 2)), (2,), dtype="float16", epilogue="relu"),
    depthwise(34, (7, 8), (7, 7), ((3, 3), (3, 3)), layouts=("rows", "rows")),
    depthwise(5, (6, 9), (1, 2), ((3, 0), (0, 3)), (2, 1), layouts=("shifted", "gaps")),
    depthwise(8, (70,), (31,), ((30, 0),), (2,), dtype="float32", epilogue="bias"),
    depthwise(4, (5, 4, 6), (3, 2, 3), ((1, 1), (0, 0), (1, 1)), (2, 1, 2), dtype="float32"),
]
FAULTS = [
    Case(8, 8, 72, (2, 7), (3, 3), SAME, (1, 2), dtype="float16"),
    Case(2, 12, 128, (8, 8), (1, 1), ((0, 0), (0, 0)), (2,), dtype="float16", epilogue="bias"),
    Case(
        8, 24, 128, (14, 14), (3, 3), ((0, 1), (0, 1)), (3,), dtype="float32", deterministic=False
    ),
    Case(2, 8, 12, (7,), (4,), ((2, 0),), dtype="float64", engine=5),
    Case(3, 8, 12, (17, 17), (1, 1), ((0, 0), (0, 0)), (3,)),
    Case(1, 3, 3, (9, 9, 9), (2, 2, 2), ((1, 1),) * 3, (2, 2, 2), (2, 2, 2), engine=1),
    Case(1, 8, 2, (17, 17), (3, 3), SAME, (1, 2), dtype="float16", engine=2),
    Case(3, 16, 12, (17, 17), (3, 3), SAME, (3,), groups=2, engine=1),
    Case(8, 1, 1, (8, 14), (1, 1), ((2, 0), (2, 0)), (2,), groups=8, dtype="float16", engine=3),
    *(Case(8, 16, 2, (33, 33), (1, 1), ((0, 0), (0, 0)), (3,), engine=n) for n in range(6)),
    *(Case(1, 16, 33, (14, 14), (5, 5), ((2, 2), (2, 2)), (3,), engine=n) for n in range(6)),
    Case(3, 1, 16, (8, 8), (5, 7), ((0, 1), (0, 1)), (1,), (2, 1), dtype="float16", engine=5),
    Case(3, 128, 128, (17, 17), (3, 3), SAME, dtype="float32"),
    Case(32, 20, 50, (12, 12), (5, 5), ((2, 2), (2, 2)), dtype="float32"),
]


@gpu
@pytest.mark.parametrize("case", FAULTS, ids=str)
def test_a_convolution_that_some_engine_gets_wrong(case):
    assert swept(case)[1] == []


@gpu
@pytest.mark.parametrize("seed", range(12))
def test_cudnn(seed):
    routes, faults = swept(drawn(seed))
    assert routes
    assert faults == []


@gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
def test_cudnn_runs_all_three_and_a_residual_block(dtype):
    routes, faults = swept(
        Case(4, 32, 64, (14, 14), (3, 3), SAME, dtype=dtype, epilogue="residual")
    )
    works = sorted(route.partition(", on")[0] for route in routes)
    assert (works, faults) == (["conv_dgrad", "conv_fprop, bias, residual, relu", "conv_wgrad"], [])


@gpu
@pytest.mark.parametrize("case", DEPTHWISE, ids=str)
def test_generated_depthwise_kernels(case):
    assert swept(case) == (["depthwise"] * 3, [])


@gpu
def test_tuning_races_cudnns_engines():
    x = torch.randn(8, 14, 14, 64, dtype=torch.float16, device="cuda").movedim(-1, 1)
    w = torch.randn(64, 64, 3, 3, dtype=x.dtype, device="cuda")
    with oprt.options(tune=True):
        steps, y = oprt.explain(ops.conv, x, w).steps, ops.conv(x, w)
    assert any({"cudnn", "cudnn 2", "cudnn 3"} <= set(step.timings) for step in steps)
    expected = torch.nn.functional.conv2d(x.double(), w.double())
    torch.testing.assert_close(y.double(), expected, rtol=1e-3, atol=1e-3)


def test_the_sweep_passes_on_the_cpu_and_sees_a_lost_nan(monkeypatch):
    case = Case(2, 3, 4, (5, 6), (3, 3), SAME, epilogue="relu", layouts=("gaps", "shifted"))
    assert swept(case, "cpu") == ([], [])
    monkeypatch.setattr(convolution.ops, "relu", lambda y: ops.where(y > 0, y, 0))
    assert "nan in b: y: lost a NaN" in swept(case, "cpu")[1]


def steps_of(function, *shapes, dtype="bfloat16"):
    return plan_on_gpu(function, *(spec(*s, dtype=dtype) for s in shapes), info=AMPERE).steps


@pytest.mark.parametrize(
    ("epilogue", "taken"),
    [
        (lambda y, b: ops.relu(y + b), ", bias, relu"),
        (lambda y, b: ops.mish(y + b), ", bias"),
        (lambda y, b: ops.relu(y + b) + b, ", bias, relu"),
        (lambda y, b: (y + b, ops.relu(y + b)), ", bias"),
        (lambda y, b: ops.relu(y * b), ""),
        (lambda y, b: y + b.reshape(8), ""),
    ],
)
def test_cudnn_takes_only_prebuilt_epilogues(epilogue, taken):
    x = spec(2, 8, 10, 10, dtype="bfloat16", strides=(800, 1, 80, 8))
    w, b = (spec(*shape, dtype="bfloat16") for shape in [(8, 8, 3, 3), (8, 1, 1)])
    steps = plan_on_gpu(lambda x, w, b: epilogue(ops.conv(x, w), b), x, w, b, info=AMPERE).steps
    sources = [step.kernel.source for step in steps if step.backend == "cudnn"]
    assert sources == [f"cuDNN graph, conv_fprop{taken}"]


def test_a_pointwise_convolution_of_row_major_arrays_needs_no_copy():
    steps = steps_of(ops.conv, (2, 32, 8, 8), (64, 32, 1, 1))
    assert [step.backend for step in steps] == ["cudnn"]


@pytest.mark.parametrize(
    ("dtype", "backends"),
    [("float64", ["cublaslt"] * 3), ("float32", ["cudnn", "cudnn", "cublaslt"])],
)
def test_large_convolutions_without_tensor_cores_may_be_matmuls(dtype, backends):
    x = (16, 64, 28, 28)
    steps = steps_of(gradients_too, x, (64, 64, 3, 3), x, dtype=dtype)
    assert [step.backend for step in steps if step.backend != "nvrtc"] == backends


def test_cudnn_is_spared_a_window_that_fits_only_by_uneven_padding():
    def conv(x, w):
        return ops.conv(x, w, padding=((0, 1), (0, 1)), dilation=2)

    assert "cudnn" in {step.backend for step in steps_of(conv, (3, 8, 5, 5), (8, 8, 3, 3))}
    assert "cudnn" not in {step.backend for step in steps_of(conv, (3, 8, 4, 5), (8, 8, 3, 3))}


@pytest.mark.parametrize(("channels", "backend"), [(3, "cublaslt"), (8, "cudnn")])
def test_a_strided_transpose_to_few_channels_is_one_matmul(channels, backend):
    def widened(x, w):
        return ops.conv_transpose(x, w, stride=2, padding=1)

    steps = steps_of(widened, (128, 64, 32, 32), (64, channels, 4, 4))
    assert [step.backend for step in steps if step.backend != "nvrtc"] == [backend]


@gpu
def test_that_matmul():
    routes, faults = swept(Case(32, 3, 64, (64, 64), (5, 5), ((2, 2), (2, 2)), (2,)))
    assert (sum("dgrad" in route for route in routes), faults) == (0, [])


@gpu
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_convolutions_as_matmuls(dtype):
    routes, faults = swept(Case(16, 64, 128, (28, 28), (3, 3), SAME, (2,), dtype=dtype))
    assert (len(routes), faults) == (dtype == "float32", [])


def test_a_depthwise_kernel_takes_any_epilogue_and_compiles():
    def layer(x, w, b):
        return ops.mish(ops.conv(x, w, b, stride=2, groups=8))

    gradient = oprt.grad(lambda *xs: layer(*xs).sum(), (0, 1))
    steps = steps_of(gradient, (2, 8, 9, 9), (8, 1, 3, 3), (8,))
    sources = [step.kernel.source for step in steps if "depthwise.cuh" in step.kernel.source]
    assert len(sources) == 3
    for source in sources:
        assert_compiles(source, AMPERE.capability)


def gradients_too(x, w, dy):
    y, pullback = oprt.vjp(lambda x, w: ops.conv(x, w, padding=1), x, w)
    return y, *pullback(dy)


def test_cudnn_takes_a_huge_batch_in_pieces():
    x = (700, 64, 256, 256)
    steps = [s for s in steps_of(gradients_too, x, (64, 64, 3, 3), x) if s.backend == "cudnn"]
    assert len(steps) == 6
    assert max(value.size for step in steps for value in step.region.layouts) < 2**31


@gpu
@pytest.mark.parametrize("groups", [1, 8])
def test_images_past_two_billion_elements(groups):
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GiB")
    x = torch.zeros(4100, 256, 256, 8, dtype=torch.bfloat16, device="cuda").movedim(-1, 1)
    w = torch.randint(-2, 3, (8, 8 // groups, 2, 2), device="cuda").bfloat16()
    x[::4099, :, :4, :4] = torch.randint(-1, 2, (2, 8, 4, 4), device="cuda")

    def both_ways(conv, vjp, x, w):
        y, pullback = vjp(lambda x, w: conv(x, w, stride=2, groups=groups), x, w)
        return y, *pullback(y)

    y, dx, dw = oprt.jit(lambda x, w: both_ways(ops.conv, oprt.vjp, x, w))(x, w)
    expected = both_ways(torch.conv2d, torch.func.vjp, x[::4099].double(), w.double())
    for result, exact in zip((y[::4099], dx[::4099], dw), expected, strict=True):
        torch.testing.assert_close(result.double(), exact, rtol=2**-7, atol=1)


@pytest.mark.parametrize("stride", [1, 2])
def test_the_formula_stores_the_patches_of_a_few_images_at_once(stride, monkeypatch):
    monkeypatch.setattr("oprt.ops.convolve.MOST_PATCHES", 2 * 4 * 16 * 16 * 9)
    assert swept(Case(5, 4, 4, (16, 16), (3, 3), SAME, (stride,)), "cpu") == ([], [])
    x, w = torch.ones(40, 4, 16, 16), torch.ones(4, 4, 3, 3)
    assert oprt.explain(gradients_too, x, w, x).scratch_bytes < 4 * x.nbytes
