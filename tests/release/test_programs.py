"""Programs of 0.1.0 that meet a name or a parameter which oprt has since gained."""

import itertools

import numpy as np
import pytest
import scipy.special

import oprt
from oprt import ops
from tests.support import assert_close_by_norm, random, wide

Q, K, V = (random(2, 5, 4, seed=seed) for seed in range(3))


@pytest.fixture(autouse=True)
def on_the_cpu():
    with oprt.options(device="cpu"):
        yield


def register(op, kernel):
    oprt.register_kernel(op, backend="old", device="cpu")(kernel)


def by_name(query, key, value, mask, out, *, scale, causal):
    out[...] = scale + causal + (mask is None)


def with_an_option_of_its_own(q, k, v, mask, out, scale, causal, dropout=0.25):
    out[...] = scale + causal + 4 * dropout


def with_room_for_more(*arrays, **attributes):
    *_, mask, out = arrays
    out[...] = sum(attributes.values()) + (mask is None and len(arrays) == 5)


OLD_KERNELS = [by_name, with_an_option_of_its_own, with_room_for_more]


@pytest.mark.parametrize("kernel", OLD_KERNELS)
def test_an_attention_kernel_gets_the_arguments_that_it_was_written_for(kernel):
    register("Attention", kernel)
    assert (ops.attention(Q, K, V, scale=0.5, causal=True, backend="old") == 2.5).all()


@pytest.mark.parametrize("kernel", OLD_KERNELS)
@pytest.mark.parametrize(
    "gained",
    [
        {"window": 2},
        {"score": lambda s, b, h, i, j: 2 * s},
        {"lengths": np.array(3)},
        {"starts": np.array([0, 2])},
        {"key": np.int32([1, 2]), "dropout": 0.5},
    ],
    ids="-".join,
)
def test_it_is_not_given_a_call_that_needs_more(kernel, gained):
    expected = ops.attention(Q, K, V, scale=0.5, **gained)
    register("Attention", kernel)
    with pytest.raises(oprt.Unsupported, match=f"its kernel takes no {next(iter(gained))}"):
        ops.attention(Q, K, V, scale=0.5, backend="old", **gained)
    with oprt.prefer("old"):
        np.testing.assert_array_equal(ops.attention(Q, K, V, scale=0.5, **gained), expected)


def test_a_kernel_that_takes_todays_arguments_gets_them():
    def kernel(q, k, v, mask, lengths, starts, key, out, **attributes):
        out[...] = attributes["window"] + lengths

    register("Attention", kernel)
    assert (ops.attention(Q, K, V, lengths=np.array(3), window=2, backend="old") == 5).all()
    register("Attention", lambda *arrays, window, **_: arrays[-1].fill(window + len(arrays)))
    assert (ops.attention(Q, K, V, window=2, backend="old") == 10).all()


def test_a_gained_float_is_looked_at_in_each_call():
    register("SoftmaxCrossEntropy", lambda logits, labels, out: out.fill(7))
    logits, labels = random(2, 3), np.array([2, 0])
    losses = -scipy.special.log_softmax(wide(logits), 1)
    with oprt.prefer("old"):
        for _ in range(2):
            assert ops.softmax_cross_entropy(logits, labels).tolist() == [7, 7]
            smoothed = ops.softmax_cross_entropy(logits, labels, label_smoothing=0.5)
            assert_close_by_norm(smoothed, (losses[[0, 1], labels] + losses.mean(1)) / 2)


def test_a_module_passes_inplace_to_an_op_that_has_that_attribute(torch):
    op = oprt.define_op("Scaled")(lambda x, *, inplace=True: x * (2 if inplace else 3))
    x = torch.ones(1)
    for given, expected in [({}, 2), ({"inplace": True}, 2), ({"inplace": False}, 3)]:
        module = oprt.torch.Activation(op, **given)
        assert (module(x).item(), x.item()) == (expected, 1)
        assert repr(module) == f"Activation(Scaled, inplace={expected == 2})"


def test_rollaxis_is_traced():
    """NumPy wrote it with `transpose`, which traced values always had."""
    x = random(2, 3, 4)
    for axis, start in itertools.product(range(-3, 3), range(-3, 4)):
        rolled = oprt.jit(np.rollaxis)(x, axis, start)
        np.testing.assert_array_equal(rolled, np.rollaxis(x, axis, start), strict=True)
