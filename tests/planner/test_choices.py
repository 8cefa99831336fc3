"""Which backend takes what. Planning needs no GPU."""

import numpy as np
import pytest

import oprt
from oprt import ops
from tests.support import explain_on_gpu, random, spec

X, Y, BIAS, Z = (spec(*shape, dtype="bfloat16") for shape in [(64, 32), (32, 16), (16,), (64, 16)])


def launches(explanation):
    return [
        s.source.split()[-1] if s.backend == "cublaslt" else s.backend for s in explanation.steps
    ]


def test_generated_kernels_are_the_default_for_activations():
    assert launches(explain_on_gpu("Elu", X)) == ["nvrtc"]
    assert launches(explain_on_gpu("Elu", X, prefer=("cudnn",))) == ["cudnn"]


def test_a_preferred_backend_passes_on_what_it_lacks():
    (step,) = explain_on_gpu("PSmish", X, prefer=("cudnn",)).steps
    assert (step.backend, step.ops) == ("nvrtc", ("PSmish",))
    assert step.declined["cudnn"] == "cuDNN has no such activation"


def test_a_named_backend_runs_it_or_raises():
    message = (
        r"^PSmish cannot run on 'cudnn': cuDNN has no such activation\. Backends that can: nvrtc\.$"
    )
    with pytest.raises(oprt.Unsupported, match=message):
        explain_on_gpu("PSmish", X, backend="cudnn")
    with pytest.raises(oprt.Unsupported, match="only copies or casts"):
        explain_on_gpu("Transpose", X, backend="cudnn")
    with pytest.raises(oprt.Unsupported, match="can run its PSmish: nvrtc"):
        explain_on_gpu("FusedGemmEpilogue", X, Y, BIAS, activation="PSmish", backend="cublaslt")


def test_a_named_backend_gets_dense_copies_of_views():
    stepped = spec(64, 32, dtype="bfloat16", strides=(128, 2))
    assert launches(explain_on_gpu("Elu", stepped, backend="cudnn")) == ["nvrtc", "cudnn"]
    assert launches(explain_on_gpu("MatMul", stepped, Y, backend="cublaslt")) == [
        "nvrtc",
        "DEFAULT",
    ]


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({}, ["BIAS"]),
        ({"activation": "relu"}, ["RELU_BIAS"]),
        ({"activation": "gelu"}, ["GELU_BIAS"]),
        ({"activation": "gelu", "reserve_space": True}, ["GELU_AUX_BIAS"]),
        ({"activation": "Gelu"}, ["nvrtc"]),
        ({"activation": "PSmish", "reserve_space": True}, ["nvrtc"]),
    ],
)
def test_epilogues(attributes, expected):
    assert launches(explain_on_gpu("FusedGemmEpilogue", X, Y, BIAS, **attributes)) == expected


def test_explain_says_why_an_epilogue_was_not_used():
    text = str(explain_on_gpu("FusedGemmEpilogue", X, Y, BIAS, activation="Gelu"))
    assert "1 launch on cuda:0" in text
    assert "not cublaslt: its GELU is the tanh form, and this is the erf form" in text


def test_transposes_and_batches_need_no_copy():
    assert launches(
        explain_on_gpu(
            "FusedGemmEpilogue", spec(32, 4, 8), spec(16, 32), spec(16), trans_x=True, trans_y=True
        )
    ) == ["BIAS"]
    assert launches(explain_on_gpu("MatMul", spec(2, 1, 4, 8), spec(3, 8, 5))) == ["DEFAULT"]


def test_backward_epilogues():
    assert launches(explain_on_gpu("FusedGemmEpilogueGradient", X, Y, Z, Z)) == [
        "DEFAULT",
        "BGRADA",
    ]
    backward = oprt.define_op("Backward")(
        lambda x, y, z: ops.gelu_gradient(z, x @ y, approximate="tanh")
    )
    halves = [spec(*each.shape, dtype="float16") for each in (X, Y, Z)]
    assert launches(explain_on_gpu(backward, *halves)) == ["DGELU"]


def test_sizes_stay_out_of_the_source():
    def source(*shapes):
        return explain_on_gpu("Add", *(spec(*shape) for shape in shapes)).steps[0].source

    assert len({source((n,), (n,)) for n in (1, 7, 1024, 2**33)}) == 1
    assert len({source((m, n), (n,)) for m, n in [(1, 8), (5, 7), (1000, 4099)]}) == 1


@pytest.mark.gpu
def test_a_backends_check_of_a_float_runs_at_every_call():
    x = random(99)
    for low in (0.0, -1.0, 0.0):
        with oprt.prefer("cudnn"):
            (step,) = oprt.explain("Clip", x, min=low, max=0.5).steps
            assert (ops.clip(x, low, 0.5) == x.clip(low, 0.5)).all()
        assert step.backend == ("nvrtc" if low else "cudnn")
    with pytest.raises(oprt.Unsupported, match="clips only from 0"):
        ops.clip(x, -1.0, 0.5, backend="cudnn")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_the_library_has_an_algorithm_for_each_forward_epilogue(dtype):
    x, y, bias = (random(*each.shape, dtype=dtype) for each in (X, Y, BIAS))
    for activation, reserve, expected in [
        ("relu", False, "RELU_BIAS"),
        ("gelu", True, "GELU_AUX_BIAS"),
    ]:
        explanation = oprt.explain(
            "FusedGemmEpilogue", x, y, bias, activation=activation, reserve_space=reserve
        )
        assert launches(explanation) == [expected]


def test_one_declined_float_does_not_decline_another():
    @oprt.register_kernel(
        "RMSNormalization",
        backend="picky",
        device="cpu",
        accepts=lambda x, s, *, epsilon: epsilon < 0.01,
    )
    def _(x, scale, y, *, axis, epsilon):
        y[...] = 7

    def both(x):
        return oprt.ops.rms_norm(x, epsilon=3.0), oprt.ops.rms_norm(x + 1, epsilon=1e-5)

    with oprt.prefer("picky"):
        assert [y.item() for y in oprt.jit(both)(np.ones(1, "f"))] == [0.5, 7]
