"""The generated matmul as a convolution. With no GPU, its kernels are planned and compiled."""

import math
from typing import NamedTuple

import numpy as np
import pytest

import oprt
from oprt import ops
from oprt.backends.nvrtc import matmul
from oprt.backends.nvrtc.matmul.convolution_tilings import PLAIN, TILINGS
from oprt.layout import dense_strides
from tests.backends.test_hopper_matmul import assert_right, mish, mish_slope, specs_of
from tests.support import AMPERE, HOPPER, channels_last, plan_on_gpu, random, spec, wide

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.hopper


class Layer(NamedTuple):
    images: tuple
    filters: int
    kernel: tuple
    stride: object = 1
    padding: object = 0
    dilation: object = 1
    is_transposed: bool = False

    @property
    def weights(self):
        channels = self.images[1], self.filters
        return (*(channels if self.is_transposed else channels[::-1]), *self.kernel)

    def __call__(self, x, w):
        op = ops.conv_transpose if self.is_transposed else ops.conv
        return op(x, w, stride=self.stride, padding=self.padding, dilation=self.dilation)

    def reference(self, x, w):
        x, w, rank = torch.from_numpy(wide(x)), torch.from_numpy(wide(w)), len(self.kernel)
        pairs = [(self.padding,) * 2] * rank if isinstance(self.padding, int) else self.padding
        widths, functions = [each for pair in pairs[::-1] for each in pair], torch.nn.functional
        how = {"stride": self.stride, "dilation": self.dilation}
        if self.is_transposed:
            y = getattr(functions, f"conv_transpose{rank}d")(x, w, **how)
            return functions.pad(y, [-each for each in widths]).numpy()
        return getattr(functions, f"conv{rank}d")(functions.pad(x, widths), w, **how).numpy()


LAYERS = {
    "3 x 3": Layer((5, 64, 14, 11), 128, (3, 3), padding=1),
    "ragged channels": Layer((3, 72, 9, 13), 200, (3, 2), padding=1),
    "few channels": Layer((2, 8, 20, 17), 24, (5, 3)),
    "few channels, padded": Layer((2, 8, 20, 17), 24, (5, 3), padding=1),
    "rows as channels": Layer((3, 24, 9, 23), 72, (3, 4), (1, 3), ((1, 2), (0, 0)), (2, 1)),
    "one window in a row": Layer((3, 16, 6, 5), 64, (1, 5)),
    "one pixel": Layer((1, 136, 3, 3), 8, (3, 3)),
    "one row": Layer((7, 16, 1, 30), 64, (3, 3), padding=1),
    "strided": Layer((4, 64, 15, 22), 64, (3, 3), (2, 3), 1),
    "uneven": Layer((3, 40, 12, 19), 72, (2, 4), (1, 2), ((0, 3), (2, 1)), (3, 2)),
    "patches": Layer((3, 32, 35, 40), 96, (8, 8), 8),
    "widest reach": Layer((1, 8, 9, 130), 16, (2, 2), 1, ((127, 0), (0, 0)), (128, 128)),
    "1 x 1": Layer((3, 72, 9, 13), 136, (1, 1)),
    "1 x 1, strided": Layer((3, 128, 9, 14), 256, (1, 1), 2),
    "1 x 1, padded": Layer((3, 64, 5, 4), 64, (1, 1), padding=2),
    "signal": Layer((3, 80, 700), 128, (3,), 2, 300, 400),
    "signal, unpadded": Layer((1, 16, 700), 128, (7,)),
    "volume, unpadded": Layer((2, 16, 5, 9, 8), 40, (3, 3, 3)),
    "volume": Layer(
        (2, 24, 5, 9, 8), 40, (2, 3, 4), (1, 2, 1), ((1, 0), (1, 1), (2, 3)), (2, 1, 1)
    ),
    "volume, widest reach": Layer((1, 8, 17, 3, 4), 8, (2, 2, 2), 1, 15, (31, 16, 20)),
    "gradient": Layer((5, 128, 14, 11), 64, (3, 3), padding=1, is_transposed=True),
    "gradient, uneven": Layer((3, 72, 12, 9), 200, (2, 4), 1, ((0, 4), (2, 1)), (3, 2), True),
    "gradient, 1 x 1": Layer((3, 72, 9, 13), 136, (1, 1), is_transposed=True),
    "gradient, signal": Layer((3, 80, 300), 24, (5,), is_transposed=True),
    "gradient, volume": Layer((2, 24, 5, 9, 8), 40, (2, 3, 4), 1, 1, is_transposed=True),
}

# Their further operands: for each channel, for each image's channel, for each image, or whole.
EPILOGUES = {
    "activation": ("c", lambda y, b: ops.mish(y + b), lambda y, b: mish(y + b)),
    "norm and residual": (
        "ccm",
        lambda y, s, b, r: ops.mish(y * s + b + r),
        lambda y, s, b, r: mish(y * s + b + r),
    ),
    "second output": (
        "c",
        lambda y, b: (z := y + b, ops.mish(z)),
        lambda y, b: (z := y + b, mish(z)),
    ),
    "derivative": ("m", lambda y, z: ops.mish_gradient(z, y), lambda y, z: mish_slope(z) * y),
    "scales for each image": ("ei", lambda y, e, i: y * e + i, lambda y, e, i: y * e + i),
}


def operands(layer, kinds, dtype):
    x, w = random(*layer.images), random(*layer.weights)
    w /= (w.size / layer.filters) ** 0.5
    shape = layer.reference(x[:1], w).shape[1:]
    ones = (1,) * len(layer.kernel)
    shapes = {"c": (1, shape[0], *ones), "e": (len(x), shape[0], *ones), "i": (len(x), 1, *ones)}
    others = [
        random(*shapes.get(kind, (len(x), *shape)), seed=seed) for seed, kind in enumerate(kinds)
    ]
    return [channels_last(each.astype(dtype)) for each in (x, w, *others)]


def case(layer, epilogue, dtype="bfloat16"):
    kinds, formula, reference = EPILOGUES[epilogue]
    x, w, *others = arrays = operands(layer, kinds, dtype)
    expected = reference(layer.reference(x, w), *map(wide, others))
    return lambda x, w, *others: formula(layer(x, w), *others), arrays, expected


def run_in_one_launch(function, arrays):
    jitted = oprt.jit(lambda *xs: function(*xs))
    with oprt.prefer("nvrtc"):
        (step,) = oprt.explain(jitted, *arrays).steps
        assert "convolution.cuh" in step.source
        return jitted(*arrays)


def use(tiling, monkeypatch):
    monkeypatch.setattr(matmul, "convolution_tilings", lambda *_: [tiling])


@pytest.fixture(params=[False, True], ids=["own tile", "shared images"])
def either_tile(request, monkeypatch):
    if request.param:
        use(PLAIN._replace(blocks=2, shares_a=True), monkeypatch)


@pytest.mark.parametrize(
    ("layer", "epilogue"),
    [(name, "activation") for name in LAYERS] + [("3 x 3", name) for name in EPILOGUES],
)
def test_compiles_for_hopper(layer, epilogue, compile_later):
    pytest.importorskip("cuda.bindings")
    function, arrays, _ = case(LAYERS[layer], epilogue)
    (step,) = plan_on_gpu(function, *specs_of(arrays), prefer=("nvrtc",)).steps
    problem = matmul.read_convolution(step.region)
    assert (problem.im2col is None) == layer.endswith(("1 x 1", "in a row"))
    for tiling in TILINGS if epilogue == "activation" and layer[0] in "13" else [PLAIN]:
        compile_later(matmul.MatmulKernel(problem, [tiling], HOPPER).source, (9, 0))


@pytest.mark.gpu
@pytest.mark.parametrize("layer", LAYERS)
def test_every_geometry(layer, either_tile):
    function, arrays, expected = case(LAYERS[layer], "activation", "float16")
    assert_right(run_in_one_launch(function, arrays), expected, "float16")


@pytest.mark.gpu
@pytest.mark.parametrize("epilogue", EPILOGUES)
@pytest.mark.parametrize("layer", ["ragged channels", "gradient"])
def test_every_epilogue(layer, epilogue, either_tile):
    function, arrays, expected = case(LAYERS[layer], epilogue)
    assert_right(run_in_one_launch(function, arrays), expected, "bfloat16")


@pytest.mark.gpu
@pytest.mark.parametrize(("kernel", "is_transposed"), [(1, True), (2, False)])
def test_every_tiling_gives_the_same_bits_over_many_waves(kernel, is_transposed, monkeypatch):
    layer = Layer((13, 72, 41, 39), 328, (kernel, kernel), is_transposed=is_transposed)
    (function, arrays, expected), results = case(layer, "activation"), []
    for tiling in TILINGS:
        use(tiling, monkeypatch)
        results.append(np.asarray(run_in_one_launch(function, arrays)))
        np.testing.assert_array_equal(results[-1].view("uint16"), results[0].view("uint16"))
    assert_right(results[0], expected, "bfloat16")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["ragged channels", "gradient, uneven"])
def test_nan_and_infinity_reach_only_their_own_results(name):
    layer = LAYERS[name]._replace(padding=0)
    x, w = operands(layer, "", "bfloat16")
    x[1, 0, 4, 4] = np.nan
    if not layer.is_transposed:  # Padding, which a gradient has, makes NaN of an infinite weight.
        w[5, 0, 1, 1] = np.inf
    result, expected = wide(run_in_one_launch(layer, [x, w])), layer.reference(x, w)
    np.testing.assert_allclose(result, expected, 0.01, 1e-3)


@pytest.mark.gpu
def test_a_named_backend_takes_any_layout():
    layer = LAYERS["3 x 3"]
    x, w = map(np.ascontiguousarray, operands(layer, "", "float16"))
    assert_right(ops.conv(x, w, padding=1, backend="nvrtc"), layer.reference(x, w), "float16")


@pytest.mark.gpu
def test_an_nchw_residual():
    function, (*arrays, residual), expected = case(LAYERS["ragged channels"], "norm and residual")
    arrays = [*arrays, np.ascontiguousarray(residual)]
    assert_right(run_in_one_launch(function, arrays), expected, "bfloat16")


@pytest.mark.gpu
def test_more_than_two_billion_elements():
    if torch.cuda.mem_get_info()[0] < 8 << 30:
        pytest.skip("needs 8 GiB of GPU memory")
    x = torch.zeros(2100, 128, 128, 64, dtype=torch.float16, device="cuda").permute(0, 3, 1, 2)
    layer = Layer((1, 64, 128, 128), 8, (3, 3), padding=1)
    image, w = operands(layer, "", "float16")
    x[-1:] = torch.from_numpy(image)
    y = run_in_one_launch(layer, [x, torch.from_numpy(w).cuda()])
    assert_right(y[-1:].cpu().numpy(), layer.reference(image, w), "float16")
    assert not y[:-1].any()


def last(*shape, dtype="bfloat16"):
    return spec(*shape, dtype=dtype, strides=dense_strides(shape, (0, *range(2, len(shape)), 1)))


@pytest.mark.parametrize(
    ("layer", "dtype", "info", "reason"),
    [
        (LAYERS["3 x 3"], "bfloat16", AMPERE, "needs a Hopper GPU"),
        (LAYERS["3 x 3"], "float32", HOPPER, "takes float16 and bfloat16"),
        (Layer((4, 12, 9, 9), 64, (3, 3)), "float16", HOPPER, "multiples of 8"),
        (Layer((4, 64, 40, 40), 64, (9, 9), 9), "float16", HOPPER, "strides of at most 8"),
        (Layer((4, 64, 9, 9), 64, (3, 3), 2, 0, 1, True), "float16", HOPPER, "at most 1"),
        (Layer((1, 8, 9, 9, 9), 8, (3, 3, 3), 1, 17), "float16", HOPPER, "less than 16"),
    ],
)
def test_explain_says_why_the_library_runs_it(layer, dtype, info, reason):
    specs = last(*layer.images, dtype=dtype), last(*layer.weights, dtype=dtype)
    plan = plan_on_gpu(lambda x, w: ops.mish(layer(x, w)), *specs, info=info, prefer=("nvrtc",))
    assert [step.backend for step in plan.steps] == ["cudnn", "nvrtc"]
    assert reason in plan.steps[0].declined["nvrtc"]


def backends_for(formula, images, filters, kernel):
    layer = Layer(images, filters, (kernel, kernel), padding=kernel // 2)
    shapes = images, layer.weights, (1, filters, 1, 1), (images[0], filters, *images[2:])
    specs = [last(*shape) for shape in shapes]
    plan = plan_on_gpu(lambda x, w, b, r: formula(layer(x, w), b, r), *specs)
    return [step.backend for step in plan.steps]


@pytest.mark.parametrize(
    ("images", "filters", "kernel", "backends"),
    [
        ((96, 128, 40, 40), 256, 3, ["nvrtc"]),
        ((1, 256, 20, 20), 256, 3, ["nvrtc"]),
        ((64, 24, 60, 60), 144, 1, ["nvrtc"]),
        ((32, 16, 100, 100), 32, 5, ["cudnn", "nvrtc"]),  # Three quarters of its loads are zeros.
    ],
)
def test_an_activation_joins_where_that_is_quicker(images, filters, kernel, backends):
    assert backends_for(lambda y, b, r: ops.mish(y + b), images, filters, kernel) == backends


@pytest.mark.parametrize(
    ("formula", "backend"),
    [
        (lambda y, b, r: y, "cudnn"),
        (lambda y, b, r: ops.relu(y + b), "cudnn"),
        (lambda y, b, r: ops.relu(y + b + r), "nvrtc"),
        (lambda y, b, r: ops.relu(y * b), "nvrtc"),
        (lambda y, b, r: ops.relu(y) + b, "nvrtc"),
    ],
)
def test_the_library_keeps_what_it_does_as_quickly(formula, backend):
    assert backends_for(formula, (128, 64, 60, 60), 256, 1) == [backend]


@pytest.mark.parametrize(
    ("channels", "filters", "backend"), [(64, 64, "nvrtc"), (16, 64, "cudnn"), (256, 256, "cudnn")]
)
def test_it_takes_a_bare_convolution_only_if_that_is_narrow(channels, filters, backend):
    assert backends_for(lambda y, b, r: y, (32, channels, 48, 48), filters, 3) == [backend]


def test_many_operands_leave_a_tiling_with_room_for_them(compile_later):
    pytest.importorskip("cuda.bindings")
    layer, whole, vector = Layer((64, 64, 30, 30), 256, (1, 1)), (64, 256, 30, 30), (1, 256, 1, 1)
    for shapes in ([whole] * 3, [whole] * 6, [vector] * 7, [whole, whole, vector, vector]):
        specs = [last(*shape) for shape in (layer.images, layer.weights, *shapes)]
        (step,) = plan_on_gpu(
            lambda x, w, *others: math.prod(others, start=layer(x, w)), *specs, prefer=("nvrtc",)
        ).steps
        problem = matmul.read_convolution(step.region)
        for tiling in matmul.convolution_tilings(problem, HOPPER):
            compile_later(matmul.MatmulKernel(problem, [tiling], HOPPER).source, (9, 0))
