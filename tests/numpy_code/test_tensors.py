"""Outside a trace, ufuncs run as ops on a tensor, and other functions read it as a NumPy array."""

import numpy as np
import pytest

import oprt
from tests.numpy_code.running import as_function, assert_same
from tests.support import run_python


def with_and_without_tensors(line):
    function, arguments = as_function(line, "float32")
    tensors = {name: oprt.asarray(array.copy()) for name, array in arguments.items()}
    return function(**tensors), function(**arguments)


@pytest.mark.parametrize(
    "line",
    [
        "np.exp(x)",
        "np.logaddexp(x, 0)",
        "special.erf(x)",
        "np.sum(x, axis=0)",
        "np.mean(x)",
        "np.any(m, axis=1)",
        "np.maximum.accumulate(v)",
        "np.multiply.outer(v, w)",
        "np.float64(2) * x / np.float32(3)",
        "np.ones(6, np.float32) - x",
        "(7 % (i | 1)) + (i // 2 << 1)",
        "np.add(x, y, out=x); x",
        "np.negative(x, out=x, where=m); x",
        "np.add.at(v, labels, 1); v",
        "i %= 3; i <<= 2; i",
    ],
)
def test_a_ufunc_runs_as_ops(line, device):
    result, expected = with_and_without_tensors(line)
    assert isinstance(result, oprt.Tensor)
    assert result.device.startswith(device)
    assert_same(result, np.asarray(expected, result.dtype), "float32")


@pytest.mark.parametrize(
    "line",
    [
        "np.std(x, axis=0)",
        "np.reshape(x, -1)",
        "np.clip(x, 0, 1)",
        "np.cumsum(x)",
        "np.concatenate([x, y])",
        "np.unique(i)",
        "np.linalg.inv(square)",
        "z = np.zeros(6); z += v; z",
    ],
)
def test_any_other_function_gives_a_numpy_array(line, device):
    result, expected = with_and_without_tensors(line)
    assert type(result) is np.ndarray
    assert_same(result, expected, "float32")


def test_cupy_leaves_its_operators_to_a_tensor(cupy):
    total = cupy.ones(2, "float32") + oprt.asarray(np.int32([1, 2]))
    assert (type(total), total.dtype, total.tolist()) == (cupy.ndarray, "float32", [2, 3])


def test_a_library_that_asks_the_instance_leaves_its_operators_to_ours():
    class Theirs(np.lib.mixins.NDArrayOperatorsMixin):
        def __array_ufunc__(self, *_, **__):
            return "theirs"

    tensor = oprt.zeros(2)
    assert Theirs().__add__(tensor) is NotImplemented
    with pytest.raises(oprt.OprtError, match="would lose its mask"):
        np.ma.ones(2) + tensor


def test_a_traced_function_cannot_write_to_a_tensor_that_it_closes_over(device):
    total = oprt.zeros(2)
    with pytest.raises(oprt.OprtError, match="untraced Tensor"):
        oprt.jit(lambda x: np.add(total, x, out=total))(np.ones(2, np.float32))
    assert not total.numpy().any()


def test_importing_oprt_loads_no_converter():
    slow = "{'oprt.numpy_dispatch', 'ml_dtypes', 'scipy.special'}"
    assert run_python(f"import sys, oprt; print(sorted({slow} & set(sys.modules)))") == "[]"
