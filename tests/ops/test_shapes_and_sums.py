import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import oprt
from oprt import ops
from tests.support import FLOATS, assert_close_by_norm, assert_rounded_once, random, wide


def test_rearranging(device):
    x = random(2, 3, 4)
    np.testing.assert_array_equal(ops.reshape(x, (4, -1)), x.reshape(4, 6))
    np.testing.assert_array_equal(ops.reshape(x.T, -1), x.T.ravel())
    np.testing.assert_array_equal(ops.transpose(x), x.T)
    np.testing.assert_array_equal(ops.transpose(x, (1, -1, 0)), x.transpose(1, 2, 0))
    np.testing.assert_array_equal(
        ops.expand(x[:, :1], (5, 1, 3, 4)), np.broadcast_to(x[:, :1], (5, 2, 3, 4))
    )


@pytest.mark.parametrize(
    ("op", "argument"),
    [("Reshape", (6,)), ("Reshape", (2, 3)), ("Transpose", None), ("Cast", "float32")],
)
def test_a_result_never_shares_memory_with_an_input(op, argument, device):
    x = oprt.zeros((2, 3))
    y = oprt.run_op(op, x, argument)
    x[...] = 1
    assert not y.numpy().any()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((1 << 20,), None),
        ((300_001,), 0),
        ((70_000, 4), 1),
        ((70_000, 4), 0),
        ((33, 384), -1),
        ((3, 100_000), 1),
        ((5000, 264), 0),
        ((7, 129, 5), 1),
        ((9, 40, 64), (0, 2)),
        ((4, 1, 3), 1),
    ],
)
def test_sums(shape, axis, dtype, device):
    x = (random(*shape) / 16 + 1 / 64).astype(dtype)
    assert_rounded_once(ops.reduce_sum(x, axis), wide(x).sum(axis), dtype)


@given(data=st.data())
def test_sums_of_any_view(data, device):
    shape = data.draw(hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=9))
    x = np.arange(np.prod(shape, dtype=int), dtype=np.int32).reshape(shape)
    axes = data.draw(st.permutations(range(x.ndim)))
    index = tuple(data.draw(st.sampled_from([slice(None), slice(None, None, -2)])) for _ in shape)
    axis, keepdims = data.draw(hnp.valid_tuple_axes(x.ndim)), data.draw(st.booleans())
    result = ops.reduce_sum(oprt.asarray(x)[index].transpose(axes), axis, keepdims)
    expected = np.asarray(x[index].transpose(axes).sum(axis, np.int64, keepdims=keepdims))
    np.testing.assert_array_equal(result.numpy(), expected, strict=True)


def test_16_bit_sums_are_kept_in_float32(device):
    assert ops.reduce_sum(np.ones((4096, 3), "bfloat16"), 0).tolist() == [4096] * 3


def test_a_sum_gives_the_same_bits_each_time(device):
    x = oprt.asarray(random(1 << 20))
    assert len({ops.reduce_sum(x).item() for _ in range(10)}) == 1


@pytest.mark.parametrize("shape", [(5, 7), (300, 384), (3, 4096), (2, 50_000), (2, 200_000)])
def test_a_formula_may_use_its_own_sums(shape, device):
    @oprt.define_op("Standardised")
    def standardised(x, gain):
        centred = x - ops.reduce_sum(x, -1, keepdims=True) / x.shape[-1]
        spread = ops.sqrt(ops.reduce_sum(centred**2, -1, keepdims=True))
        return gain * centred / spread, spread

    x, gain = random(*shape), random(shape[-1])
    centred = wide(x) - wide(x).mean(-1, keepdims=True)
    spread = np.linalg.norm(centred, axis=-1, keepdims=True)
    for result, expected in zip(
        standardised(x, gain), (gain * centred / spread, spread), strict=True
    ):
        assert_close_by_norm(result, expected, "float32")


def test_gradients_undo_each_rearrangement(device):
    @oprt.define_op("Shuffled")
    def shuffled(x):
        return ops.reduce_sum(ops.expand(x.transpose(2, 0, 1).reshape(4, 1, 6), (4, 5, 6)), 1)

    dy = random(4, 6)
    dx = oprt.run_op("ShuffledGradient", random(2, 3, 4), dy)
    assert_close_by_norm(dx, 5 * wide(dy).reshape(4, 2, 3).transpose(1, 2, 0), "float32")


def test_two_sums_that_are_split_over_blocks(device):
    ratio = oprt.define_op("Ratio")(lambda x: ops.reduce_sum(x, 0) / ops.reduce_sum(x * x, 0))
    x = random(100_000, 64) + 1
    assert_close_by_norm(ratio(x), wide(x).sum(0) / (wide(x) ** 2).sum(0), "float32")
