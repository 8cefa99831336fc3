import os
import subprocess
import sys

import numpy as np
import pytest

import oprt
from oprt import ops, register_kernel
from tests.support import ROOT, random, run_python


def spy(op, **options):
    """Registers a kernel that writes sevens, and returns the calls that it gets."""
    calls = []

    @register_kernel(op, backend="spy", device="cpu", **options)
    def kernel(*arrays, **attributes):
        calls.append((arrays[0].flags.c_contiguous, attributes))
        arrays[-1][...] = 7

    return calls


@pytest.fixture(autouse=True)
def on_the_cpu():
    with oprt.options(device="cpu"):
        yield


def test_a_plugin_runs_when_asked_and_changes_no_default():
    calls, x = spy("Elu", dtypes="float32", contiguous=True), random(4, 6)
    assert (ops.elu(x[:, ::2], alpha=2, backend="spy") == 7).all()
    assert ops.elu(x[:0], backend="spy").shape == (0, 6)
    assert calls == [(True, {"alpha": 2.0})]
    assert ops.elu(x).max() < 7
    with oprt.prefer("spy"):
        assert (ops.elu(x).max(), ops.elu(x.astype(float)).max()) == (7, x.max())
    with pytest.raises(oprt.Unsupported, match=r"all float32\. Backends that can: numpy"):
        ops.elu(x.astype(float), backend="spy")


def test_it_inherits_the_gradient_and_vmap():
    spy("Elu")
    value, slope = oprt.value_and_grad(
        lambda x: oprt.vmap(lambda row: ops.elu(row, backend="spy"))(x).sum()
    )(np.ones((2, 3)))
    assert (value, slope.tolist()) == (42, [[1] * 3] * 2)


def test_a_composite_stays_whole_for_it_or_is_opened():
    spy("LayerNormalization")
    x = random(4, 6)
    assert (oprt.jit(lambda x: ops.layer_norm(x * 2, None, x[0], backend="spy") + 1)(x) == 8).all()
    with oprt.prefer("spy"):
        assert (ops.layer_norm(x) == 7).all()
        assert ops.layer_norm(x, x[0].astype(float)).max() < 7  # Declined, for its mixed dtypes.


def test_accepts_declines_shapes_and_attributes_with_a_reason():
    spy("Softmax", accepts=lambda x, *, axis: "it takes rows" if axis != -1 else x.shape[-1] < 5)
    x = random(4, 6)
    with oprt.prefer("spy"):
        assert (ops.softmax(x.T) == 7).all()
        np.testing.assert_allclose(ops.softmax(x.T, 0).sum(0), 1, 1e-6)
        assert "not spy: it takes rows" in str(oprt.explain("Softmax", x.T, axis=0))
    with pytest.raises(oprt.Unsupported, match=r"accepts= declines \(float32\[4, 6\], axis=-1\)"):
        ops.softmax(x, backend="spy")


def test_one_refusal_does_not_stand_for_other_attributes():
    spy("Softmax", accepts=lambda x, *, axis: axis == -1)
    with oprt.prefer("spy"):
        columns, rows = oprt.jit(lambda x: (ops.softmax(x, 0), ops.softmax(x)))(random(4, 6))
    assert (columns.max() < 1, rows.min()) == (True, 7)


@pytest.mark.parametrize("op", ["Elu", "LayerNormalization"])
def test_accepts_sees_each_new_float(op):
    name = {"Elu": "alpha", "LayerNormalization": "epsilon"}[op]
    spy(op, accepts=lambda *inputs, **attributes: attributes[name] <= 1 or "it is past 1")
    x = random(4, 6)
    with oprt.prefer("spy"):
        ran = [(oprt.run_op(op, x, **{name: number}) == 7).all() for number in (1, 2.0, 0.5, 2.0)]
        assert ran == [True, False, True, False]
        assert "not spy: it is past 1" in str(oprt.explain(op, x, **{name: 2.0}))
    with pytest.raises(oprt.Unsupported, match="cannot run on 'spy': it is past 1"):
        oprt.run_op(op, x, backend="spy", **{name: 2.0})


def test_accepts_gets_none_for_an_input_that_is_left_out():
    spy("LayerNormalization", accepts=lambda x, scale, bias: scale is None)
    x = random(4, 6)
    with oprt.prefer("spy"):
        assert (ops.layer_norm(x, None, x[0]).max(), ops.layer_norm(x, x[0]).max() == 7) == (
            7,
            False,
        )


def test_a_mistaken_accepts_is_named():
    with pytest.raises(TypeError, match=r"a function of the inputs of Elu\(x, \*, alpha=1.0\)"):
        spy("Elu", accepts=lambda x, *, beta: True)
    spy("Elu", accepts=lambda x: None)
    with pytest.raises(TypeError, match="returns True, False or a reason, got None"):
        ops.elu([1.0], backend="spy")


def test_a_mask_may_come_before_the_floats():
    spy("Where", dtypes="float32")
    x = random(4)
    assert (ops.where(x > 0, x, -x, backend="spy") == 7).all()
    spy("Linear")
    with pytest.raises(oprt.Unsupported, match="Linear cannot run on 'spy'"):
        ops.linear(np.int32([[1]]), np.float32([[1]]), backend="spy")


def test_registering_again_drops_the_old_plan():
    for number in (1, 2):
        register_kernel("Neg", backend="mine", device="cpu")(
            lambda x, y, number=number: y.fill(number)
        )
        assert ops.neg([0.0], backend="mine") == number


def test_each_call_gets_its_own_arrays_and_numbers():
    register_kernel("Elu", backend="mine", device="cpu")(
        lambda x, y, *, alpha: np.multiply(x, alpha, out=y)
    )
    inputs, out = [np.ones(3), np.full(3, 5.0)], np.empty(3)
    for alpha in (2.0, 2.0, 3.0):
        for x in inputs:
            assert (ops.elu(x, alpha=alpha, backend="mine", out=out) == alpha * x).all()


def test_authors_mistakes_are_named():
    register_kernel("Neg", backend="mine", device="cpu")(lambda x, y: -x)
    with pytest.raises(oprt.OprtError, match="must write to the output"):
        ops.neg([1.0], backend="mine")
    register_kernel("Neg", backend="mine", device="cpu")(lambda x, y: {}[0])
    with pytest.raises(oprt.OprtError, match=r"Neg failed on mine: KeyError\(0\)"):
        ops.neg([1.0], backend="mine")
    register_kernel(oprt.define_op("Mine")(lambda x: x * 2), backend="mine", device="cpu")(np.abs)
    with pytest.raises(oprt.Unsupported, match="defined again"):
        oprt.declare_op("Mine")(lambda x: x)([1.0], backend="mine")


def test_an_op_with_no_formula():
    running = oprt.declare_op("Running", reference=lambda x: x.cumsum(-1), batches=True)(
        lambda x: x
    )
    running.define_gradient(lambda x, dy: running(dy[..., ::-1])[..., ::-1])
    assert (
        oprt.vmap(oprt.grad(lambda x: running(x).sum()))(np.ones((2, 3))).tolist()
        == [[3, 2, 1]] * 2
    )
    assert oprt.testing.check("Running", backend="reference", dtypes="float32")
    shift = oprt.declare_op("Shift", reference=lambda x, a, b, *, by: x + by * b, batches=True)(
        lambda x, a=None, b=None, *, by=1.0: x
    )
    assert oprt.vmap(lambda x: shift(x, None, np.ones(1), by=2.0))(np.ones((1, 1))) == 3
    oprt.declare_op("Count")(lambda x: ((), "int64"))
    with pytest.raises(oprt.Unsupported, match="No backend can run Count"):
        oprt.run_op("Count", [1.0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: register_kernel("Elu", backend="b")(lambda x, y: 0),
            r"takes \(x, out, \*, alpha, stream\)",
        ),
        (
            lambda: register_kernel("Neg", backend="numpy", device="cpu")(lambda x, y: 0),
            "no built-in one's",
        ),
        (lambda: register_kernel("Neg", backend="b", device="tpu")(lambda x, y: 0), "got 'tpu'"),
        (lambda: oprt.register_backend(oprt.backends.Backend), "needs an instance"),
    ],
)
def test_bad_registrations(call, message):
    with pytest.raises(oprt.OprtError, match=message):
        call()


PLUGINS = {
    "broken": "raise RuntimeError('no licence')",
    "future": "OPRT_API = 99",
    "greedy": "import oprt\nOPRT_API = 1\n"
    "def register(): oprt.define_op('Half')(lambda x: x), oprt.define_op('Elu')(lambda x: x)",
    **{
        name: "import oprt\nOPRT_API = 1\n"
        f"def register(): oprt.declare_op('{name}', reference=abs)(lambda x: x)"
        for name in ("one", "other")
    },
    "sound": "import oprt\nOPRT_API = 1\ndef register(): oprt.define_op('Twice')(lambda x: 2 * x)",
}


def test_a_bad_plugin_is_reported_and_stops_nothing(tmp_path):
    (info := tmp_path / "plugins-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: plugins\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "\n".join(["[oprt.plugins]", *(f"{n} = {n}" for n in PLUGINS)])
    )
    for name, source in PLUGINS.items():
        (tmp_path / f"{name}.py").write_text(source)
    output = run_python(
        """
        import warnings, oprt
        with warnings.catch_warnings(record=True) as caught:
            twice = oprt.run_op("Twice", [2.0])
        print(twice, oprt.get_op("Elu").builtin, "Half" in oprt.list_ops())
        print(*(each.message for each in caught), sep="\\n")
        """,
        PYTHONPATH=os.pathsep.join([str(tmp_path), *sys.path]),
    ).splitlines()
    assert output[0] == "[4.] True False"
    assert [line.rpartition(": ")[2] for line in output[1:]] == [
        "no licence",
        "its OPRT_API is 99, and this oprt knows up to 2.",
        "the name 'Elu' is already in use.",
    ]


def test_an_installed_package_is_found_through_its_entry_point(tmp_path):
    pytest.importorskip("hatchling")
    install = [
        "pip",
        "install",
        "-q",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
        "--target",
        tmp_path,
    ]
    subprocess.run([sys.executable, "-m", *install, ROOT / "examples/triton_plugin"], check=True)
    code = "import oprt; print(oprt.list_backends()[-1])"
    assert run_python(code, PYTHONPATH=os.pathsep.join([str(tmp_path), *sys.path])) == "triton"


@pytest.mark.gpu
def test_the_triton_example(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.syspath_prepend(ROOT / "examples/triton_plugin")
    __import__("oprt_triton").register()
    assert oprt.testing.check("Sigmoid", backend="triton", dtypes=["bfloat16", "float32"])
