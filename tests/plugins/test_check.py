"""The checker passes what is right, and catches what is planted."""

import json
import re
from typing import Literal

import numpy as np
import pytest

import oprt
from oprt import CudaKernel, register_kernel
from oprt.cli import main
from oprt.testing import check, checking
from tests.support import ROOT, random

gpu = pytest.mark.gpu


@pytest.fixture(autouse=True)
def shorten_the_large_case_on_the_cpu(request, monkeypatch):
    """Its size is there to pass the limit of a grid. A few of NumPy's blocks will do."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(checking, "LARGE", 100_000)


def failed(report):
    assert not report.ok
    return {failure.case: failure.problem for failure in report.failures}


def on_cpu(op, formula, **attributes):
    register_kernel(op, backend="planted", device="cpu")(
        lambda *a, **k: np.copyto(a[-1], formula(*(x.astype(float) for x in a[:-1])), "unsafe")
    )
    return check(op, backend="planted", dtypes="float32", **attributes)


@pytest.mark.parametrize(
    ("backend", "op"),
    [
        *(("numpy", op) for op in ("Mish", "Linear", "Softmax", "Log", "ArgMax", "SeluGradient")),
        *(
            pytest.param("nvrtc", op, marks=gpu)
            for op in ("PSmish", "GeluGradient", "Div", "LayerNormalization")
        ),
        *(pytest.param("cudnn", op, marks=gpu) for op in ("Elu", "SwishGradient")),
        *(pytest.param("cublaslt", op, marks=gpu) for op in ("MatMul", "Linear")),
    ],
)
def test_built_in_backends_pass(backend, op):
    assert check(op, backend=backend)


def test_zeros_are_caught_and_the_reproducer_repeats_it():
    report = on_cpu("Softmax", np.zeros_like)
    assert "plain" in failed(report)
    assert failed(eval(report.failures[0].reproducer, {"oprt": oprt})) == {
        "plain": failed(report)["plain"]
    }


def test_the_wrong_gelu_is_caught():
    assert "plain" in failed(
        on_cpu("Gelu", lambda x: x / (1 + np.exp(-np.sqrt(8 / np.pi) * (x + 0.044715 * x**3))))
    )


def test_cancellation_and_lost_nan_are_caught():
    assert "tails" in failed(
        on_cpu("Elu", lambda x: np.where(x >= 0, x, np.exp(x).astype("float32") - 1))
    )
    assert set(failed(on_cpu("Relu", lambda x: np.where(x > 0, x, 0)))) == {"infinities and NaN"}


def test_the_legacy_gradient_is_caught_as_a_kernel_and_as_a_rule():
    assert "plain" in failed(
        on_cpu(
            "FastGeLUGrad", lambda dy, x: oprt.ops.fast_gelu_grad(dy, x, legacy=True, device="cpu")
        )
    )
    op = oprt.define_op("Legacy")(lambda x: oprt.ops.fast_gelu(x))
    op.define_gradient(lambda x, dy: oprt.ops.fast_gelu_grad(dy, x, legacy=True))
    assert set(failed(check(op, backend="numpy", dtypes="float32"))) == {"gradient"}


def softmax(x, columns=None):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers[..., :columns].sum(-1, keepdims=True)


@pytest.mark.parametrize(
    ("op", "formula", "case"),
    [
        ("Elu", lambda x: np.where(x >= 0, x, np.expm1(x)), "other attributes"),
        ("Add", lambda a, b: a + b.clip(-12, 12), "tails"),
        ("Softmax", lambda x: softmax(x, 256), "long rows"),
        ("Softmax", lambda x: (e := np.exp(x.astype("f4"))) / e.sum(-1, keepdims=True), "offset"),
    ],
)
def test_faults_that_plain_inputs_hide_are_caught(op, formula, case):
    assert on_cpu(op, formula, only="plain")
    assert case in failed(on_cpu(op, formula, only=case))


def test_a_kernel_that_fails_in_place_is_caught():
    @register_kernel("Neg", backend="planted", device="cpu")
    def neg(x, y):
        y[...] = 0
        y -= x

    assert set(failed(check("Neg", backend="planted", dtypes="float32"))) == {"in place"}


def test_a_declared_op_is_judged_by_its_reference_alone():
    oprt.declare_op("Cube", reference=lambda x: x**3)(lambda x: x)
    assert "tails" in failed(on_cpu("Cube", lambda x: x.clip(-12, 12) ** 3, only="tails"))
    oprt.declare_op("Unknown")(lambda x: x)
    with pytest.raises(ValueError, match="give declare_op a reference"):
        on_cpu("Unknown", np.zeros_like)


def test_checking_nothing_is_an_error():
    oprt.declare_op("Cube", reference=lambda x: x**3)(lambda x: x)
    assert main(["check", "Cube"]) == 2
    with pytest.raises(ValueError, match="no case 'tail'"):
        check("Elu", backend="numpy", only="tail")
    with pytest.raises(ValueError, match="floating dtypes, got int32"):
        check("Neg", backend="numpy", dtypes="int32")


def test_a_backend_that_declines_everything_has_not_passed():
    register_kernel("Neg", backend="other", device="cpu")(lambda x, y: None)
    assert not check("Elu", backend="other", dtypes="float32")


def planted_psmish(
    body="if (at < n)", blocks=lambda n: -(-n // 256), stream_of=lambda stream: stream
):
    kernel = CudaKernel(
        f"""__global__ void psmish(const float* x, float* y, long long n, double a, double b) {{
          const long long at = blockIdx.x * 256ll + threadIdx.x;
          {body} {{
            const double v = x[at];
            y[at] = b * v < -700 ? 0 : a * v * tanh(log1p(exp(b * v)));
          }}
        }}""",
        "psmish",
    )

    @register_kernel("PSmish", backend="planted", dtypes="float32", contiguous=True)
    def launch(x, y, *, stream, alpha, beta, precision):
        kernel(blocks(x.size), 256, x, y, x.size, alpha, beta, stream=stream_of(stream))

    return check("PSmish", backend="planted")


@gpu
def test_the_kernel_that_faults_are_planted_in_passes():
    assert planted_psmish()


@gpu
def test_a_capped_grid_is_caught():
    problems = failed(planted_psmish(blocks=lambda n: min(-(-n // 256), 65535)))
    assert list(problems) == ["large"]
    assert "never written" in problems["large"]


@gpu
def test_a_write_past_the_end_is_caught():
    assert "wrote outside output 0" in failed(planted_psmish(body="if (at <= n)"))["one element"]


@gpu
def test_the_wrong_stream_is_caught():
    problems = failed(planted_psmish(stream_of=lambda stream: stream.gpu.default_stream))
    assert set(problems) == {"side stream", "graph capture"}


@gpu
@pytest.mark.hopper
def test_tuning_races_backends_and_algorithms_once(monkeypatch, tmp_path):
    monkeypatch.setenv("OPRT_CACHE_DIR", str(tmp_path))
    x, w = (oprt.asarray(random(*shape), "bfloat16") for shape in [(2048, 512), (512, 512)])
    function = oprt.jit(
        lambda x, w: oprt.ops.elu(oprt.ops.gelu_gradient(x, x @ w, approximate="tanh") @ w) @ w
    )
    untuned = function(x, w).numpy().astype(float)
    with oprt.options(tune=True):
        first = oprt.explain(function, x, w)
        assert np.linalg.norm(
            function(x, w).numpy().astype(float) - untuned
        ) < 0.01 * np.linalg.norm(untuned)
        oprt.graph.registry.announce_change()
        assert (
            oprt.explain(function, x, w) == first
        )  # The times themselves, so none was measured again.
        assert set(oprt.explain("Elu", x).steps[0].timings) == {"nvrtc", "cudnn"}
    assert all(word in str(first) for word in ("cublaslt 2", "two kernels"))


def test_the_command_line(capsys, tmp_path):
    (plugin := tmp_path / "zero.py").write_text(
        "import oprt\n"
        "oprt.register_kernel('Neg', backend='zero', device='cpu')(lambda x, y: y.fill(0))"
    )
    assert (
        main(["check", "Elu", "--backend", "numpy", "--dtype", "float16", "--set", "alpha=2"]) == 0
    )
    assert main(["check", "Neg", "--plugin", str(plugin), "--dtype", "float32"]) == 1
    assert main(["info"]) == main(["ops"]) == main(["ops", "Elu"]) == 0
    assert main(["ops", "elu"]) == main(["check", "Neg", "--plugin", "missing.py"]) == 2
    output, errors = capsys.readouterr()
    for line in (
        "Neg on zero: FAILED",
        "Backend numpy: ran Elu",
        r"\n Elu +yes +yes +yes",
        r"Elu\(x, \*, alpha=1.0\)",
    ):
        assert re.search(line, output)
    assert "Did you mean 'Elu'" in errors


def test_the_cache_command(capsys, monkeypatch, tmp_path):
    pytest.importorskip("cuda.core")
    monkeypatch.setenv("OPRT_CACHE_DIR", str(tmp_path))
    CudaKernel("__global__ void none() {}", "none").compile()
    assert main(["cache"]) == main(["cache", "--clear"]) == 0
    assert re.findall(r": (\d) kernels", capsys.readouterr().out) == ["1", "0"]


@gpu
def test_checking_and_racing_the_example(tmp_path):
    plugin = ["--plugin", str(ROOT / "examples/elu_plugin.py")]
    assert main(["check", "Elu", "--backend", "mine", *plugin]) == 0
    assert main(["bench", "Elu", "Linear", *plugin, "--json", str(tmp_path / "races.json")]) == 0
    elu, linear = json.loads((tmp_path / "races.json").read_text())
    assert {timing["backend"] for timing in elu["timings"]} == {"nvrtc", "cudnn", "mine"}
    assert (linear["floor"], list(elu["declined"])) == ("the matmul alone", ["cublaslt"])


def test_an_overrun_that_copies_the_inputs_guard_band_is_caught():
    def one_too_many(x, y):
        longer = (np.lib.stride_tricks.as_strided(each, (each.size + 1,), (4,)) for each in (y, x))
        np.copyto(*longer)

    register_kernel("Identity", backend="planted", device="cpu")(one_too_many)
    report = check("Identity", backend="planted", dtypes="float32", only="plain")
    assert "wrote outside output 0" in failed(report)["plain"]


def test_a_softmax_that_ignores_its_axis_is_caught_unless_it_declines():
    def by_rows(x, y, *, axis):
        y[...] = softmax(x.astype(float))

    register_kernel("Softmax", backend="planted", device="cpu")(by_rows)
    report = check("Softmax", backend="planted", dtypes="float32")
    assert set(failed(report)) == {"axis=0", "three axes with axis=0", "three axes with axis=1"}
    assert not eval(report.failures[0].reproducer, {"oprt": oprt})
    register_kernel(
        "Softmax",
        backend="planted",
        device="cpu",
        accepts=lambda x, *, axis: axis in (-1, x.ndim - 1),
    )(by_rows)
    report = check("Softmax", backend="planted", dtypes="float32")
    assert report.ok
    assert "axis=0, float32" in report.declined


def test_each_kind_of_attribute_is_varied():
    def rule(
        x,
        *,
        flip=False,
        mode: Literal["a", "b"] = "a",
        shift=1,
        pads=(0, 0),
        cap: float | None = None,
        unused=3,
    ):
        return x

    def reference(x, *, flip, mode, shift, pads, cap, unused):
        return x + flip + (mode == "b") + shift + sum(pads) + (cap or 0)

    oprt.declare_op("Many", reference=reference)(rule)
    expected = {"flip=True", "mode='b'", "shift=2", "pads=(1, 1)", "cap=0.75"}
    assert set(failed(on_cpu("Many", lambda x: x + 1))) == expected
    assert on_cpu("Many", lambda x: x + 1, flip=False, mode="a", shift=1, pads=(0, 0), cap=None)


def test_a_gradient_rule_that_ignores_an_attribute_is_caught():
    op = oprt.define_op("Centred")(lambda x, *, axis=-1: x - x.mean(axis, keepdims=True))
    op.define_gradient(lambda x, dy, *, axis: dy - dy.mean(-1, keepdims=True))
    assert set(failed(check(op, backend="numpy", dtypes="float32"))) == {"gradient with axis=0"}


def test_masks_and_indices_are_guessed():
    assert on_cpu("Where", np.where)
    assert "plain" in failed(on_cpu("Where", lambda mask, x, y: x))
    oprt.declare_op("Rows", reference=lambda table, ids: table[ids])(
        lambda table, ids: ((*ids.shape, table.shape[1]), table.dtype)
    )
    assert on_cpu("Rows", lambda table, ids: table[ids.astype(int)])
    assert "plain" in failed(on_cpu("Rows", lambda table, ids: table[np.sort(ids).astype(int)]))


@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        ("Gather", None),
        ("And", None),
        ("Gather", [(9, 4), ((2, 3), "int32")]),
        ("Gather", [(9, 4), np.int32([8, -1, 0])]),
        ("SoftmaxCrossEntropy", [(6, 5), (6, "int64")]),
        ("Attention", [(2, 5, 8), (2, 7, 8), (2, 7, 8), ((5, 7), "bool")]),
    ],
)
def test_built_in_ops_pass_with_masks_and_indices(op, shapes, device):
    backend = "numpy" if device == "cpu" else "cudnn" if op == "Attention" else "nvrtc"
    report = check(op, backend=backend, shapes=shapes, dtypes="bfloat16")
    assert report, report


@pytest.mark.parametrize("error", [0, 1])
def test_an_index_that_is_off_by_one_is_caught_in_16_bits(error):
    register_kernel("ArgMax", backend="planted", device="cpu")(
        lambda x, y, **_: y.fill(x.argmax() + error)
    )
    assert check("ArgMax", backend="planted", dtypes="bfloat16", only="plain").ok == (not error)


def test_a_plugins_traceback_is_shown(tmp_path, capsys):
    (plugin := tmp_path / "faulty.py").write_text(
        "import oprt\n"
        "def look_up(): return {}['tile']\n"
        "oprt.register_kernel('Neg', backend='faulty', device='cpu')(lambda x, y: look_up())\n"
        "oprt.register_kernel('Abs', backend='faulty', device='cpu', accepts=lambda x: look_up())"
        "(lambda x, y: None)\n"
        "oprt.declare_op('Odd', reference=lambda x: look_up())(lambda x: x)"
    )
    for op, status in [("Neg", 1), ("Abs", 1), ("Odd", 2)]:
        assert main(["check", op, "--backend", "faulty", "--plugin", str(plugin)]) == status
        shown = "".join(capsys.readouterr())
        assert shown.count('faulty.py", line 2, in look_up') == 1
        assert "KeyError: 'tile'" in shown
        assert "plan.py" not in shown


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_running_sum_passes_in_16_bits_unless_it_adds_in_them(dtype):
    oprt.declare_op("RunningSum", reference=lambda x: x.cumsum(-1))(lambda x: (x.shape, x.dtype))
    assert check("RunningSum", backend="reference", dtypes=dtype)
    register_kernel("RunningSum", backend="planted", device="cpu")(
        lambda x, y: np.copyto(y, x.cumsum(-1))
    )
    assert not check("RunningSum", backend="planted", dtypes=dtype)


@pytest.mark.parametrize("width", [2, 16])
def test_sizes_that_the_op_refuses_are_skipped(width):
    def reference(x):
        return x.reshape(len(x), x.shape[1] // width, width).sum(-1)

    @oprt.declare_op("Pool", reference=reference)
    def pool(x):
        if x.shape[1] % width:
            raise ValueError("the windows must fill a row")
        return (x.shape[0], x.shape[1] // width), x.dtype

    pool.define_gradient(lambda x, dy: (dy[..., None] * np.ones(width)).reshape(x.shape))
    report = on_cpu("Pool", reference)
    assert report, report
    assert "one element, float32" in report.declined
    assert not check("Pool", backend="numpy", dtypes="float32")  # A skip is no pass.


def test_a_middle_axis_that_is_taken_for_the_last_is_caught():
    @register_kernel("Softmax", backend="planted", device="cpu")
    def first_or_last(x, y, *, axis):
        y[...] = softmax(x.T.astype(float)).T if axis == 0 else softmax(x.astype(float))

    report = check("Softmax", backend="planted", dtypes="float32")
    assert set(failed(report)) == {"three axes with axis=1"}


@pytest.mark.parametrize(("low", "high"), [(-50, 49), (0, 49), (-50, 7)])
def test_indices_span_the_range_that_the_op_takes(low, high):
    report = on_cpu(
        "Gather",
        lambda x, at: x[at.astype(int).clip(low, high)],
        shapes=[(50, 8), ((4, 3), "int32")],
        axis=0,
    )
    assert [each.case for each in report.failures] == ["index range"] * (high - low < 99)


def test_guessed_indices_are_in_range_along_each_axis():
    register_kernel("Gather", backend="planted", device="cpu")(
        lambda x, at, y, *, axis: np.copyto(y, x.take(at, axis))
    )
    assert check("Gather", backend="planted", dtypes="float32")


def test_a_kernel_gets_no_index_that_the_reference_refuses():
    def rows(table, ids):
        assert (ids >= 0).all()
        return table[ids.astype(int)]

    oprt.declare_op("Rows", reference=rows)(lambda table, ids: ((ids.size, 50), table.dtype))
    assert on_cpu("Rows", rows, shapes=[(8, 50), (20, "int32")], only="index range")


def test_a_reference_that_only_broadcasts_runs_but_judges_nothing():
    op = oprt.declare_op("First", reference=lambda x: x[0])(lambda x: x)
    assert op(np.eye(2), device="cpu").tolist() == [[1, 0], [1, 0]]
    with pytest.raises(oprt.OprtError, match=r"gives \(48, 64\), and the reference \(64,\)"):
        check(op, backend="reference")
