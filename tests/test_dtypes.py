"""The table of dtypes, held against the libraries whose names it gives."""

import pickle
import struct

import ml_dtypes  # noqa: F401  It teaches NumPy bfloat16.
import numpy as np
import pytest

import oprt
from oprt.backends.cublaslt.binding import DataType
from oprt.backends.cudnn.binding import Data
from oprt.dtypes import DType

each_dtype = pytest.mark.parametrize("dtype", DType)


@each_dtype
def test_a_row_agrees_with_numpy(dtype):
    theirs = np.dtype(dtype.value)
    assert (dtype.itemsize, dtype.is_in_numpy) == (theirs.itemsize, theirs.isbuiltin == 1)
    assert np.can_cast(theirs, dtype.computed_in.value)
    if dtype.is_in_numpy:
        assert struct.pack(dtype.letter, 1) == np.ones(1, theirs).tobytes()


@pytest.mark.parametrize("dtype", [each for each in DType if each.onnx])
def test_a_row_agrees_with_onnx(dtype):
    onnx = pytest.importorskip("onnx")
    assert (
        onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, dtype.onnx)) == dtype.value
    )


def test_the_rows_give_the_codes_of_nvidias_headers():
    codes = {each: (DataType[each.cublaslt], Data[each.cudnn]) for each in DType if each.cudnn}
    assert codes == {"float32": (0, 0), "float64": (1, 1), "float16": (2, 2), "bfloat16": (14, 9)}


def test_each_cpp_type_has_the_size_of_its_dtype():
    pytest.importorskip("cuda.bindings")
    checks = "".join(f"static_assert(sizeof({each.cpp}) == {each.itemsize});" for each in DType)
    kernel = oprt.CudaKernel(checks + "__global__ void f(__half*, unsigned) {}", "f")
    assert kernel.compile() == ["__half*", "unsigned"]


@each_dtype
def test_a_dtype_is_its_name(dtype):
    assert str(dtype) == repr(dtype) == dtype.value == dtype
    assert pickle.loads(pickle.dumps(dtype)) is DType(dtype.value) is dtype
