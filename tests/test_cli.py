"""The command line reads shapes, dtypes and attributes as people write them."""

import math
from unittest import mock

import pytest

import oprt
from oprt.cli import main


@pytest.fixture
def passed_on(monkeypatch):
    """The keywords that `oprt check` gives to `oprt.testing.check`."""
    check = mock.Mock()
    check.return_value.ok = True
    monkeypatch.setattr(oprt.testing, "check", check)

    def run(*arguments):
        assert main(["check", *arguments, "--backend", "numpy"]) == 0
        return check.call_args.kwargs

    return run


@pytest.mark.parametrize(
    ("shape", "texts"),
    [
        ((64, 32), ["64,32", "64, 32", "64x32", "64X32", "64 x 32", "64*32", "64 32", " 64  32 "]),
        ((64, 32), ["(64, 32)", "[64,32]", "( 64, 32, )", "torch.Size([64, 32])", "64\u00d732"]),
        ((64,), ["64", "64,", "(64,)", "[64]"]),
        ((0, 10, 1000), ["0x10x1_000"]),
        ((), ["()", "[]"]),
        (((64, 32), "bool"), ["64x32:bool", "(64, 32): bool"]),
    ],
)
def test_shapes(shape, texts, passed_on):
    for text in texts:
        assert passed_on("Elu", "--shape", text)["shapes"] == [shape], text


@pytest.mark.parametrize(
    ("dtype", "texts"),
    [
        ("float16", "float16 fp16 FP16 f16 half Half torch.float16 torch.half np.float16 f2"),
        ("bfloat16", "bfloat16 bf16 BF16 BFloat16 torch.bfloat16 jnp.bfloat16"),
        ("float32", "float32 fp32 f32 single torch.float numpy.float32"),
        ("float64", "float64 fp64 F64 double torch.double float"),
    ],
)
def test_dtypes(dtype, texts, passed_on):
    for text in texts.split():
        assert passed_on("Elu", "--dtype", text)["dtypes"] == [dtype], text


def test_options_add_up(passed_on):
    given = passed_on(
        *("PSmish", "--dtype", "fp16, bf16", "--dtype", "f32"),
        *("--set", "alpha = 2, beta=3", "--set", "precision=high"),
    )
    assert given["dtypes"] == ["float16", "bfloat16", "float32"]
    assert (given["alpha"], given["beta"], given["precision"]) == (2, 3, "high")


@pytest.mark.parametrize(
    ("op", "name", "value", "texts"),
    [
        ("Attention", "causal", True, "True true TRUE 1 yes on"),
        ("Attention", "causal", False, "False false 0 no OFF"),
        ("Clip", "max", None, "None none null"),
        ("Clip", "min", -math.inf, "-inf -Infinity"),
        ("Elu", "alpha", 0.5, "0.5 .5 5e-1"),
        ("Gelu", "approximate", "none", "none None 'none'"),
        ("Gelu", "approximate", "tanh", "tanh TANH"),
        ("ReduceSum", "axis", 1, "1"),
        ("ReduceSum", "axis", (0, 1), "0,1 (0,1)"),
        ("ReduceSum", "axis", None, "none"),
        ("FusedGemmEpilogue", "activation", "Gelu", "Gelu"),
    ],
)
def test_attributes(op, name, value, texts, passed_on):
    for text in texts.split():
        assert repr(passed_on(op, "--set", f"{name}={text}")[name]) == repr(value), text


@pytest.mark.parametrize(
    ("option", "texts", "message"),
    [
        ("--shape", ["", ",", "64,,64", "64x", "MxN", "6.4", "64,-1", "(6),(6)"], "as in 64,64"),
        ("--shape", ["64:", "64:mask"], "as in 64x64:bool"),
        ("--dtype", ["", "fp8", "bf32", "tf32", "fp16,", "complex64", "(2"], "such as fp16"),
        ("--set", ["", "alpha", "=2"], "write NAME=VALUE"),
    ],
)
def test_what_cannot_be_read_is_shown_beside_a_good_form(option, texts, message, capsys):
    for text in texts:
        with pytest.raises(SystemExit, match="2"):
            main(["check", "Elu", option, text])
        error = capsys.readouterr().err
        assert message in error
        assert f"got {text!r}" in error


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("check Elu --set alfa=2", "Elu: has no attribute 'alfa'. Its parameters are"),
        ("check Elu --set backend=numpy", "Elu: has no attribute 'backend'"),
        ("check Elu --set alpha=big", "Elu: alpha must be a number, got 'big'"),
        ("check Attention --set causal=maybe", "causal must be of type bool, got 'maybe'"),
        ("bench MatMul --set dtype=float32", "MatMul: bench cannot set dtype"),
    ],
)
def test_an_attribute_that_does_not_fit_names_its_op(command, message, capsys):
    assert main(command.split()) == 2
    assert message in capsys.readouterr().err


def test_a_check_runs_from_end_to_end(capsys):
    command = "check Linear --backend numpy --shape 4x8 --shape [2,8] --dtype bf16"
    assert main(command.split()) == 0
    assert "Linear" in capsys.readouterr().out
