"""Arrays as users have them give the same result as clean ones."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import oprt
from oprt import ops
from tests.support import random


def unaligned(x):
    raw = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    raw[...] = x
    return raw


def in_a_record(x):
    records = np.zeros(x.shape, [("value", x.dtype), ("flag", "u1")])
    records["value"] = x
    return records["value"]


def read_only(x):
    return np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)


@pytest.mark.parametrize(
    "disguise",
    [
        np.ndarray.tolist,
        lambda x: x.astype(">f8"),
        np.asfortranarray,
        unaligned,
        in_a_record,
        read_only,
        memoryview,
    ],
)
def test_host_arrays_in_disguise(disguise, device):
    x = random(6, 10, dtype="float64")
    np.testing.assert_array_equal(ops.psmish(disguise(x)), ops.psmish(x), strict=True)


def test_a_memory_mapped_array(tmp_path, device):
    np.save(tmp_path / "x.npy", random(6, 10))
    np.testing.assert_array_equal(
        ops.elu(np.load(tmp_path / "x.npy", mmap_mode="r")), ops.elu(random(6, 10))
    )


def test_scalars_come_back_as_numpy(device):
    assert ops.relu(-1.0).shape == ops.relu(np.float16(2)).shape == ()
    assert (ops.add(1, 2), ops.elu(np.float32(2), alpha=np.float64(3)).dtype) == (3, np.float32)


@pytest.mark.parametrize("shape", [(0,), (2, 0, 3), ()])
def test_empty_and_single_elements(shape, device):
    x = np.full(shape, -2, np.float32)
    np.testing.assert_array_equal(ops.abs(x), abs(x), strict=True)
    assert len(oprt.explain("Elu", x).steps) == x.size


def test_a_pointwise_result_keeps_the_memory_order(device):
    x = random(2, 3, 4, 5).transpose(0, 3, 1, 2)
    assert ops.add(random(4), x).strides == x.strides


@given(data=st.data())
def test_any_two_views(data, device):
    shapes = data.draw(hnp.mutually_broadcastable_shapes(num_shapes=2, max_dims=4, max_side=8))
    arrays, tensors = [], []
    for shape in shapes.input_shapes:
        order = data.draw(st.permutations(range(len(shape))))
        steps = [data.draw(st.sampled_from([1, 1, -1, 2])) for _ in shape]
        start = data.draw(st.sampled_from([0, 1]))
        stored = [shape[axis] * abs(steps[axis]) for axis in order]
        flat = random(int(np.prod(stored)) + start, dtype="float16")
        for source, views in ((flat, arrays), (oprt.asarray(flat), tensors)):
            whole = source[start:].reshape(stored).transpose(np.argsort(order).tolist())
            views.append(whole[(*(slice(None, None, step) for step in steps), ...)])
    np.testing.assert_array_equal(ops.sub(*tensors).numpy(), arrays[0] - arrays[1], strict=True)


@pytest.mark.parametrize("size", [1, 7, 8, 9, 1023, 1024, 1025, 70_001])
@pytest.mark.parametrize("start", [0, 1])
def test_nothing_is_written_outside_the_output(size, start, device):
    x, buffer = random(size, dtype="float16"), oprt.zeros(size + 32, "float16")
    ops.add(oprt.asarray(x), 9, out=buffer[16 + start :][:size])
    np.testing.assert_array_equal(buffer.numpy(), np.pad(x + 9, (16 + start, 16 - start)))


@pytest.mark.gpu
@pytest.mark.big
@pytest.mark.parametrize("transposed", [False, True])
def test_more_than_2_to_the_31_elements(transposed):
    x = oprt.zeros((65537, 32768), "float16")
    x[-1] = -1
    view = x.T if transposed else x

    def last_row(y):
        return np.unique((y.T if transposed else y)[-1].numpy()).tolist()

    for backend in ("nvrtc", "cudnn"):
        assert last_row(ops.elu(view, backend=backend)) == [np.float16(-0.6321205588)]
    assert last_row(ops.add(view, oprt.zeros(view.shape[-1], "float16"))) == [-1]
    assert last_row(ops.reduce_sum(view, int(not transposed), keepdims=True)) == [-32768]
    ones = np.ones((8, 32768), np.float16)
    assert last_row(ops.matmul(ones, view) if transposed else ops.linear(view, ones)) == [-32768]
