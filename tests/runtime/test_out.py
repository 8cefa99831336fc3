import numpy as np
import pytest

import oprt
from oprt import ops
from tests.support import random


@pytest.fixture(params=["numpy", "tensor"])
def make(request, device):
    return np.array if request.param == "numpy" else lambda x: oprt.asarray(np.array(x))


def test_out_is_written_and_returned(make):
    x = random(4, 6)
    for out in (make(0 * x), make(0 * x.T).T, make(np.zeros((4, 12), np.float32))[::-1, 1::2]):
        assert ops.neg(make(x), out=out) is out
        np.testing.assert_array_equal(np.asarray(out), -x)


def test_a_pointwise_op_runs_in_place(make):
    x, dy = make(random(1001)), make(random(1001, seed=1))
    y, dx = ops.elu(x), ops.elu_gradient(ops.elu(x), dy)
    ops.elu_gradient(ops.elu(x, out=x), dy, out=dy)
    np.testing.assert_array_equal([np.asarray(x), np.asarray(dy)], [np.asarray(y), np.asarray(dx)])


def test_interleaved_views_do_not_overlap(make):
    x = make(np.ones((4, 8), np.float32))
    ops.neg(x[:, :4], out=x[:, 4:])
    assert np.asarray(x).tolist() == [[1] * 4 + [-1] * 4] * 4


def test_out_for_results_that_are_views_or_products(make):
    x, out = random(4, 4), make(np.zeros((4, 4), np.float32))
    np.testing.assert_array_equal(np.asarray(ops.transpose(make(x), out=out)), x.T)
    np.testing.assert_allclose(np.asarray(ops.matmul(make(x), x, out=out.T)), x @ x, 1e-5)
    np.testing.assert_allclose(
        np.asarray(ops.reduce_sum(make(x), 0, out=out[:, 1])), x.sum(0), 1e-5
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.neg(x[:-1], out=x[1:]), "overlaps an input"),
        (lambda x: ops.neg(x, out=x.T), "overlaps an input"),
        (lambda x: ops.add(x, x[0], out=x), "overlaps an input"),
        (lambda x: ops.matmul(x, x, out=x), "overlaps an input"),
        (lambda x: ops.transpose(x, out=x), "overlaps an input"),
        (lambda x: ops.neg(x[0], out=x[1:]), r"out has shape \(3, 4\), but the result has \(4,\)"),
        (lambda x: ops.less(x, 0, out=x), "out has dtype float32, but the result has bool"),
        (lambda x: ops.neg(x, out=(x, x)), "gives 1 results, but out has 2"),
        (lambda x: ops.neg(x, out=[0.0]), "out must be an array, got list"),
        (lambda x: ops.neg(x, out=0.0), "out must be an array, got float"),
    ],
)
def test_a_bad_out_is_refused_with_nothing_written(call, message, make):
    x = make(random(4, 4))
    with pytest.raises(oprt.OprtError, match=message):
        call(x)
    np.testing.assert_array_equal(np.asarray(x), random(4, 4))


def test_overlap_is_checked_on_a_cached_call(make):
    x = make(random(64))
    ops.neg(x[:16], out=x[16:32])
    with pytest.raises(ValueError, match="overlaps"):
        ops.neg(x[:16], out=x[8:24])


def test_read_only_and_self_overlapping_outs(device):
    x = random(4)
    x.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        ops.neg(x, out=x)
    with pytest.raises(ValueError, match="share memory"):
        ops.neg(x, out=np.lib.stride_tricks.as_strided(random(1), (4,), (0,)))


def test_an_out_in_another_byte_order(device):
    out = np.zeros(3, ">f4")
    assert ops.neg(np.ones(3, np.float32), out=out).tolist() == [-1] * 3
