import copy
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import oprt
from tests.support import FLOATS, random


@pytest.mark.parametrize("dtype", [*FLOATS, "int32", "int64", "bool"])
def test_round_trip(dtype, device):
    x = (9 * random(3, 4)).astype(dtype)
    tensor = oprt.asarray(x)
    assert (tensor.shape, tensor.dtype, tensor.device[:3]) == (x.shape, x.dtype, device[:3])
    for same in (tensor, pickle.loads(pickle.dumps(tensor)), copy.deepcopy(tensor)):
        np.testing.assert_array_equal(same.numpy(), x, strict=True)
    np.testing.assert_array_equal(oprt.zeros((3, 4), dtype).numpy(), np.zeros_like(x), strict=True)


def test_asarray_converts(device):
    assert oprt.asarray([1, 2], "bfloat16").dtype == "bfloat16"
    assert oprt.asarray(np.ones(2, np.uint8)).dtype == np.int32
    assert oprt.asarray(oprt.zeros(2), device="cpu").device == "cpu"


def test_operators(device):
    x, y = abs(random(4, 4)), random(4, 4, seed=1)

    def formula(x, y):
        return (
            (-x * 2 - y / 3) @ abs(y).T + (1 - x) ** 2 + 2**y / x * ((x > y) & ~(y >= 0) | (x == 0))
        )

    np.testing.assert_allclose(
        formula(oprt.asarray(x), oprt.asarray(y)).numpy(), formula(x, y), 1e-5, 1e-5
    )
    assert isinstance(x + oprt.asarray(y), oprt.Tensor)


@given(data=st.data())
def test_basic_indexing(data, device):
    x = np.arange(60, dtype=np.int32).reshape(3, 4, 5)
    index = data.draw(hnp.basic_indices(x.shape, allow_newaxis=True))
    tensor = oprt.asarray(x.copy())
    np.testing.assert_array_equal(tensor[index].numpy(), np.asarray(x[index]), strict=True)
    tensor[index] = x[index] = -1
    np.testing.assert_array_equal(tensor.numpy(), x)


@pytest.mark.parametrize("index", [3, (0, 0), ([0],), 0.5, True, (..., ...), slice(None, None, 0)])
def test_a_bad_index(index):
    with pytest.raises(IndexError):
        oprt.zeros(3, device="cpu")[index]


def test_python_conversions(device):
    x = oprt.asarray([1.5, 0])
    assert (float(x[0]), bool(x[1]), len(x), [each.item() for each in x]) == (
        1.5,
        False,
        2,
        [1.5, 0],
    )
    assert repr(x) == f"Tensor([1.5, 0. ], dtype=float64, device={x.device!r})"
    with pytest.raises(ValueError, match="not one number"):
        bool(x)


@pytest.mark.parametrize("dtype", [*FLOATS, "bool"])
def test_dlpack_export_outlives_the_tensor(dtype, torch, device):
    x = random(3, 4).astype(dtype)
    shared = torch.from_dlpack(oprt.asarray(x.copy()).T)
    backwards = torch.from_dlpack(oprt.asarray(x)[::-1])
    oprt.zeros((3, 4), dtype)
    assert (str(shared.dtype), shared.device.type) == (f"torch.{dtype}", device)
    assert shared.double().tolist() == x.T.astype(float).tolist()
    assert backwards.double().tolist() == x[::-1].astype(float).tolist()


@pytest.mark.gpu
def test_cupy_shares_a_tensors_memory(cupy):
    tensor = oprt.zeros(4)
    cupy.asarray(tensor[::-2])[...] = cupy.array([1, 2])
    assert tensor.numpy().tolist() == [0, 2, 0, 1]


def test_writing_through_views(device):
    x = oprt.zeros((2, 3))
    row = x[0]
    row += 1
    x[1] = np.array([[4, 5, 6]])
    x[:, 1:] = x[:, :2]
    assert x.numpy().tolist() == [[1, 1, 1], [4, 4, 5]]
    with pytest.raises(ValueError, match=r"cannot put shape \(2,\) into shape \(3,\)"):
        x[0] = [1, 2]


def test_a_broadcast_host_array(device):
    x = np.broadcast_to(np.arange(3.0), (4, 3))
    np.testing.assert_array_equal([oprt.ops.neg(x), -oprt.asarray(x).numpy()], [-x, -x])


def test_built_in_ops_pickle_by_name():
    assert pickle.loads(pickle.dumps(oprt.ops.elu)) is oprt.ops.elu


def test_every_in_place_operator_writes_through_a_view(device):
    numbers, flags = oprt.asarray([1.0, 2.0, 3.0]), oprt.asarray([True, True, False])
    some_numbers, some_flags = numbers[1:], flags[1:]
    some_numbers **= 2
    some_flags ^= True
    assert (numbers.numpy().tolist(), flags.numpy().tolist()) == ([1, 4, 9], [True, False, True])
    assert f"{numbers[2]:.1f}" == "9.0"
