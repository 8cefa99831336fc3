import numpy as np
import pytest

import oprt
from oprt import ops, run_op
from tests.support import random

X = random(2, 3)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: run_op("elu", X), LookupError, r"^Unknown op 'elu'\. Did you mean 'Elu'\?$"),
        (
            lambda: run_op("Elu", X, backend="cudn"),
            LookupError,
            "Unknown backend 'cudn'. Did you mean 'cudnn'",
        ),
        (
            lambda: run_op("Elu", X, alhpa=1.0),
            TypeError,
            "Elu: has no attribute 'alhpa'. Did you mean 'alpha'",
        ),
        (lambda: run_op("Elu", X, name="a"), TypeError, "Elu: has no attribute 'name'"),
        (lambda: run_op("Elu", X, alpha="1"), TypeError, "Elu: alpha must be a number, got '1'"),
        (lambda: run_op("Elu", X, alpha=None), TypeError, "Elu: alpha must be a number"),
        (
            lambda: run_op("Elu", X, X),
            TypeError,
            r"Elu: takes 1 input, got 2. .*\(x, \*, alpha=1.0\)",
        ),
        (lambda: run_op("Elu"), TypeError, "Elu: input x is missing"),
        (lambda: run_op("Add", X, None), TypeError, "Add: input y is missing"),
        (lambda: run_op("Reshape", X), TypeError, "Reshape: attribute shape is missing"),
        (
            lambda: run_op("Gelu", X, approximate="fast"),
            ValueError,
            "must be 'none' or 'tanh', got 'fast'",
        ),
        (lambda: run_op("Celu", X, alpha=0), ValueError, "Celu: alpha must not be 0"),
        (
            lambda: run_op("Add", X, X.T),
            ValueError,
            r"Add: cannot broadcast \(2, 3\) with \(3, 2\)",
        ),
        (lambda: run_op("GeluGradient", X[0], X), ValueError, r"dy has shape \(2, 3\)"),
        (lambda: run_op("Where", X, X, X), TypeError, "Where: takes bool, got float32"),
        (
            lambda: run_op("Elu", X.astype("complex64")),
            TypeError,
            "Elu: unsupported dtype complex64",
        ),
        (lambda: run_op("Elu", X.astype("uint64")), TypeError, "unsupported dtype uint64"),
        (lambda: run_op("Elu", "text"), TypeError, "needs an array of numbers, got 'text'"),
        (lambda: run_op("Elu", [[1], [2, 3]]), ValueError, "cannot read list as an array"),
        (lambda: run_op("Elu", np.ma.masked_less(X, 0)), TypeError, "would lose its mask"),
        (lambda: run_op("Elu", np.ones([1] * 17)), ValueError, "rank 17 is past the limit of 16"),
        (lambda: run_op("Elu", X, device="gpu"), ValueError, "unknown device 'gpu'"),
        (lambda: run_op("Elu", X, device="cuda:99"), RuntimeError, "cannot use cuda:99"),
        (lambda: ops.reshape(X, (4, -1)), ValueError, "Reshape: "),
        (
            lambda: ops.reshape(X, 5),
            ValueError,
            r"cannot reshape \(2, 3\), with 6 elements, to \(5,\)",
        ),
        (lambda: ops.expand(X, (2**20, 2**20, 2, 3)), ValueError, "past the limit"),
        (lambda: ops.transpose(X, (0, 0)), ValueError, "name one axis twice"),
        (lambda: ops.reduce_sum(X, 2), ValueError, "ReduceSum: axis 2 is out of range for rank 2"),
        (lambda: ops.reduce_sum(X, 0.5), TypeError, "axis must be an integer"),
        (lambda: ops.reduce_sum(X, 0, axis=1), TypeError, "got axis twice"),
        (lambda: ops.cast(X, "int8"), TypeError, "Use int32"),
        (lambda: ops.matmul(X, X), ValueError, "inner sizes 3 and 2 differ"),
        (lambda: ops.linear(X, X.T), ValueError, r"did you mean w\.T"),
        (
            lambda: ops.linear(X, X, X[0]),
            ValueError,
            r"Linear: the bias must have shape \(2,\), got \(3,\)",
        ),
        (
            lambda: ops.fused_linear_activation(X, X.T, None, activation="psmish"),
            LookupError,
            "Did you mean 'PSmish'",
        ),
        (lambda: oprt.prefer("torch").__enter__(), LookupError, "Unknown backend 'torch'"),
        (lambda: oprt.options(stream="default"), TypeError, "stream must be a CUDA stream"),
    ],
)
def test_bad_input_is_named(call, kind, message, device):
    with pytest.raises(kind, match=message) as caught:
        call()
    assert isinstance(caught.value, oprt.OprtError)


def test_a_backend_never_moves_an_array():
    x = oprt.asarray(X, device="cpu")
    with pytest.raises(
        oprt.Unsupported,
        match=r"it runs on cuda, and the arrays are on cpu\. Backends that can: numpy",
    ):
        run_op("Elu", x, backend="nvrtc")
    with pytest.raises(ValueError, match="an array is on cpu and runs there"):
        run_op("Elu", x, device="cuda")


@pytest.mark.gpu
def test_mixed_devices():
    on_cpu, on_gpu = (oprt.asarray(X, device=device) for device in ("cpu", "cuda"))
    with pytest.raises(ValueError, match="Add: got arrays on both cuda:0 and cpu"):
        ops.add(on_gpu, on_cpu)
    with pytest.raises(ValueError, match="out is on the cpu"):
        ops.elu(on_gpu, out=X.copy())
    with pytest.raises(oprt.Unsupported, match="it runs on cpu"):
        ops.elu(on_gpu, backend="numpy")
