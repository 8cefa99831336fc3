"""The generated matmul. With no GPU, its kernels are planned and compiled for sm_90a."""

import numpy as np
import pytest

import oprt
from oprt import ops
from oprt.backends.nvrtc import matmul
from oprt.backends.nvrtc.matmul.tilings import tilings_for
from tests.support import AMPERE, HOPPER, assert_close_by_norm, eps, plan_on_gpu, random, spec, wide

pytestmark = pytest.mark.hopper

HALVES = ["float16", "bfloat16"]


def mish(z):
    return z * np.tanh(np.logaddexp(0, z))


def mish_slope(z):
    gate = np.tanh(np.logaddexp(0, z))
    return gate + z * (1 - gate**2) / (1 + np.exp(-z))


def silu(z):
    return z / (1 + np.exp(-z))


# The operands after x and w: a row, a column, a full matrix, a float32 one, or a second weight.
EPILOGUES = {
    "nothing": ("", lambda x, w: x @ w, lambda x, w: x @ w),
    "activation": (
        "r",
        lambda x, w, b: ops.psmish(x @ w + b, alpha=1.3, beta=0.7),
        lambda x, w, b: 1.3 / 0.7 * mish(0.7 * (x @ w + b)),
    ),
    "second output": (
        "r",
        lambda x, w, b: (z := x @ w + b, ops.mish(z)),
        lambda x, w, b: (z := x @ w + b, mish(z)),
    ),
    "product kept": ("", lambda x, w: (x @ w, abs(x @ w)), lambda x, w: (x @ w, abs(x @ w))),
    "vectors and a residual": (
        "rcm",
        lambda x, w, r, c, m: ops.tanh(x @ w * r) * c + m,
        lambda x, w, r, c, m: np.tanh(x @ w * r) * c + m,
    ),
    "float32 residual": ("f", lambda x, w, f: abs(x @ w) + f, lambda x, w, f: abs(x @ w) + f),
    "derivative": (
        "m",
        lambda x, w, z: ops.mish_gradient(z, x @ w),
        lambda x, w, z: mish_slope(z) * (x @ w),
    ),
    "gated": (
        "wrr",
        lambda x, w, v, b, c: ops.swish(x @ w + b) * (x @ v + c),
        lambda x, w, v, b, c: silu(x @ w + b) * (x @ v + c),
    ),
    "gated, both kept": (
        "w",
        lambda x, w, v: (x @ w, x @ v, ops.swish(x @ w) * (x @ v)),
        lambda x, w, v: (x @ w, x @ v, silu(x @ w) * (x @ v)),
    ),
    "more than shared memory holds": (
        "mmmmrr",
        lambda x, w, a, b, c, d, e, f: ((x @ w * a + b) * c + d) * e + f,
        lambda x, w, a, b, c, d, e, f: ((x @ w * a + b) * c + d) * e + f,
    ),
    "shared memory full of inputs": (
        "mmmm",
        lambda x, w, a, b, c, d: ((x @ w * a + b) * c + d).astype("float32"),
        lambda x, w, a, b, c, d: (x @ w * a + b) * c + d,
    ),
}


@pytest.fixture(params=["small tile", "large tile"])
def either_tile(request, monkeypatch):
    """Each is tried on the other's shapes too, as tuning may choose it there."""

    def reordered(*arguments):
        return sorted(tilings_for(*arguments)[:2], reverse=request.param == "large tile")

    monkeypatch.setattr(matmul, "tilings_for", reordered)
    monkeypatch.setattr(matmul, "is_thin", lambda *_: False)


def operands(kinds, m, k, n, dtype, order="CF"):
    def weight(seed):
        values = random(k, n, seed=seed) / k**0.5
        return np.asarray(values.astype(dtype), order=order[1])

    shapes = {"r": (n,), "c": (m, 1), "m": (m, n), "f": (m, n)}
    others = [
        weight(seed)
        if kind == "w"
        else random(*shapes[kind], dtype="float32" if kind == "f" else dtype, seed=seed)
        for seed, kind in enumerate(kinds, 2)
    ]
    return [np.asarray(random(m, k, dtype=dtype), order=order[0]), weight(1), *others]


def run_in_one_launch(function, arrays):
    jitted = oprt.jit(function)
    with oprt.prefer("nvrtc"):
        explained = oprt.explain(jitted, *arrays)
        if explained.device != "cpu":
            assert [step.backend for step in explained.steps] == ["nvrtc"]
            assert not explained.scratch_bytes
        return jitted(*arrays)


def assert_right(results, expected, dtype):
    """By norm, and then by element, which a single misplaced one would fail."""
    if not isinstance(results, tuple):
        results, expected = [results], [expected]
    for result, exact in zip(results, expected, strict=True):
        assert np.linalg.norm(wide(result) - exact) <= 2 * eps(dtype) * np.linalg.norm(exact)
        np.testing.assert_allclose(wide(result), exact, 4 * eps(dtype), 2e-4)


def check(name, m, k, n, dtype, order="CF"):
    kinds, function, reference = EPILOGUES[name]
    arrays = operands(kinds, m, k, n, dtype, order)
    assert_right(run_in_one_launch(function, arrays), reference(*map(wide, arrays)), dtype)


def specs_of(arrays):
    return [
        spec(*x.shape, dtype=x.dtype.name, strides=tuple(s // x.itemsize for s in x.strides))
        for x in arrays
    ]


@pytest.mark.parametrize("name", EPILOGUES)
@pytest.mark.parametrize(("dtype", "order"), [("bfloat16", "CF"), ("float16", "FC")])
def test_compiles_for_hopper(name, dtype, order, compile_later):
    pytest.importorskip("cuda.bindings")
    kinds, function, _ = EPILOGUES[name]
    specs = specs_of(operands(kinds, 256, 64, 128, dtype, order))
    (step,) = plan_on_gpu(function, *specs, prefer=("nvrtc",)).steps
    problem = matmul.read_problem(step.region)
    for tiling in tilings_for(problem, HOPPER):
        compile_later(matmul.MatmulKernel(problem, [tiling], HOPPER).source, (9, 0))


@pytest.mark.gpu
@pytest.mark.parametrize("name", EPILOGUES)
@pytest.mark.parametrize("dtype", HALVES)
def test_random_shapes(name, dtype, either_tile):
    rng = np.random.default_rng(list(EPILOGUES).index(name))
    sizes = [(1, 8, 8), (13, 1096, 136), (63, 72, 64), (257, 72, 264), (5000, 200, 1608)]
    sizes += [(rng.integers(1, 700), *(8 * rng.integers(1, 90, 2))) for _ in range(5)]
    for m, k, n in sizes:
        check(name, int(m), int(k), int(n), dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["activation", "gated", "derivative"])
@pytest.mark.parametrize("order", ["CC", "FC", "FF"])
def test_either_factor_may_be_transposed(name, order, either_tile):
    check(name, 520, 328, 392, "bfloat16", order)


@pytest.mark.gpu
@pytest.mark.parametrize("order", ["CF", "FF"])
def test_few_rows_ignore_what_the_last_kernel_left_in_shared_memory(order):
    kinds, function, _ = EPILOGUES["activation"]
    run_in_one_launch(function, [x * np.nan for x in operands(kinds, 512, 1024, 2048, "float16")])
    check("activation", 24, 1024, 2048, "float16", order)


@pytest.mark.gpu
@pytest.mark.parametrize("n", [1, 7, 250, 1001])
def test_any_number_of_columns_with_weights_as_n_by_k(n, either_tile):
    check("vectors and a residual", 300, 136, n, "float16")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["second output", "gated"])
def test_every_tiling_gives_the_same_bits(name, monkeypatch):
    kinds, function, reference = EPILOGUES[name]
    arrays = operands(kinds, 9000, 328, 1672, "bfloat16")
    (step,) = plan_on_gpu(function, *specs_of(arrays), prefer=("nvrtc",)).steps
    results = []
    for tiling in tilings_for(matmul.read_problem(step.region), HOPPER):
        monkeypatch.setattr(matmul, "tilings_for", lambda *_, tiling=tiling: [tiling])
        results.append(run_in_one_launch(lambda *xs: function(*xs), arrays))
        assert_right(results[-1], reference(*map(wide, arrays)), "bfloat16")
        np.testing.assert_array_equal(wide(results[-1]), wide(results[0]))
    assert len(results) > 2


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [100, 3000])
def test_windows_of_larger_arrays(rows):
    x, w, b, out = (
        oprt.asarray(random(*shape, dtype="float16"))
        for shape in [(3, rows, 160), (256, 200), (500,), (3, rows, 256)]
    )
    expected = wide(out)
    x, w, b = x[..., 16:91], w[8:211, 8:83], b[1:407:2]  # Ragged, but their rows are aligned.
    expected[..., 8:211] = wide(x) @ wide(w).T + wide(b)
    ops.linear(x, w, b, backend="nvrtc", out=out[..., 8:211])
    np.testing.assert_allclose(wide(out), expected, 2 * eps("float16"), 1e-3)


@pytest.mark.gpu
def test_nan_and_infinity_stay_in_their_row_and_column(either_tile):
    x, w, b = operands("r", 300, 72, 264, "bfloat16")
    x[7, 71], x[299, 0], w[3, 263], b[5] = np.nan, np.inf, np.nan, -np.inf
    result = wide(run_in_one_launch(lambda x, w, b: ops.elu(x @ w + b), [x, w, b]))
    with np.errstate(all="ignore"):
        z = (wide(x)[:, :, None] * wide(w)).sum(1) + wide(b)
        np.testing.assert_allclose(result, np.where(z < 0, np.expm1(z), z), 0.01, 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["activation", "derivative", "gated"])
def test_a_thousand_runs_give_the_same_bits(name, either_tile):
    kinds, function, _ = EPILOGUES[name]
    arrays = [oprt.asarray(x) for x in operands(kinds, 6000, 200, 1400, "bfloat16")]
    jitted, first = oprt.jit(function), run_in_one_launch(function, arrays)
    with oprt.prefer("nvrtc"):
        differences = sum((jitted(*arrays) != first).sum() for _ in range(1000))
    assert differences.item() == 0


@pytest.mark.gpu
def test_each_layer_waits_for_the_one_before(either_tile):
    x, w, b = operands("r", 4000, 256, 256, "float16")
    expected = wide(x)
    for _ in range(12):
        expected = wide(np.sin(expected @ wide(w) + wide(b)).astype("float16"))

    @oprt.jit
    def deep(x, w, b):
        for _ in range(12):
            x = ops.sin(x @ w + b)
        return x

    arrays = [oprt.asarray(each) for each in (x, w, b)]
    with oprt.prefer("nvrtc"):
        for _ in range(8):  # The later calls replay a CUDA graph.
            assert_close_by_norm(deep(*arrays), expected, "float16")


def test_a_new_m_compiles_nothing():
    kinds, function, _ = EPILOGUES["vectors and a residual"]
    plans = [
        plan_on_gpu(function, *specs_of(operands(kinds, m, 64, 256, "float16")), prefer=("nvrtc",))
        for m in (17, 18, 1000, 65536)
    ]
    assert len({plan.steps[0].kernel.source for plan in plans}) == 1
    assert [plan.steps[0].kernel.tiling.rows for plan in plans] == [64, 64, 64, 128]


@pytest.mark.parametrize(
    ("name", "m", "k", "n"),
    [("activation", 1, 768, 3072), ("activation", 128, 384, 1536), ("gated", 16, 4096, 4096)],
)
def test_a_small_layer_is_one_launch_without_being_asked(name, m, k, n):
    kinds, function, _ = EPILOGUES[name]
    (step,) = plan_on_gpu(function, *specs_of(operands(kinds, m, k, n, "float16"))).steps
    assert step.backend == "nvrtc"


@pytest.mark.parametrize(
    ("m", "k", "dtype", "info", "reason"),
    [
        (16384, 768, "bfloat16", AMPERE, "needs a Hopper GPU"),
        (16384, 768, "float32", HOPPER, "takes float16 and bfloat16"),
        (64, 770, "bfloat16", HOPPER, "multiples of 16 bytes"),
        (24, 8192, "bfloat16", HOPPER, "likely to be slower"),
        (72, 2048, "bfloat16", HOPPER, "too few or too empty"),
        (640, 2048, "bfloat16", HOPPER, "likely to be slower"),
    ],
)
def test_explain_says_why_two_kernels_run(m, k, dtype, info, reason):
    specs = [spec(*shape, dtype=dtype) for shape in [(m, k), (3072, k), (3072,)]]
    steps = plan_on_gpu(lambda *xs: ops.psmish(ops.linear(*xs)), *specs, info=info).steps
    assert [step.backend for step in steps] == ["cublaslt", "nvrtc"]
    assert any(reason in why for why in steps[0].declined.values())
