"""A caller may rely on how a result lies, as torch's `view` does."""

import numpy as np
import pytest

import oprt
from oprt import ops
from oprt.layout import dense_strides

ORDERS = [(0, 2, 3, 1), (0, 1, 3, 2), (3, 2, 1, 0)]
ROWS = np.array([1, 0])


@oprt.define_op("TwiceJoined")
def twice_joined(x):
    return 2 * ops.concat([x, x], 1)


ROW_MAJOR = {
    "a short sum": (lambda x: ops.reduce_sum(x, 0), lambda x: x.sum(0)),
    "a long mean": (lambda x: ops.reduce_mean(x, 2, True), lambda x: x.mean(2, keepdims=True)),
    "argmax": (lambda x: ops.argmax(x, 0), lambda x: x.argmax(0)),
    "concat": (lambda x: ops.concat([x, x], 1), lambda x: np.concatenate([x, x], 1)),
    "stack": (lambda x: ops.stack([x, x], 0), lambda x: np.stack([x, x])),
    "gather": (lambda x: ops.gather(x, ROWS, 1), lambda x: x[:, ROWS]),
    "what follows one": (lambda x: -ops.reduce_max(x, 0)[None], lambda x: -x.max(0)[None]),
    "a slice of a result": (lambda x: (x + 1)[:, 1:3], lambda x: x[:, 1:3] + 1),
    "a user's op": (twice_joined, lambda x: 2 * np.concatenate([x, x], 1)),
}
AS_THE_INPUT = {
    "elu": ops.elu,
    "softmax": ops.softmax,
    "what follows a slice": lambda x: x[:, 1:3] + 1,
    "pad": lambda x: ops.pad(x, 1),
    "a reflecting pad": lambda x: ops.pad(x, 1, "reflect"),
    "max_pool": lambda x: ops.max_pool(x, 2),
    "a wide avg_pool": lambda x: ops.avg_pool(x, 9),
    "adaptive_avg_pool": lambda x: ops.adaptive_avg_pool(x, 4),
    "resize": lambda x: ops.resize(x, (30, 30), mode="linear"),
    "group_norm": lambda x: ops.group_norm(x, groups=2),
    "batch_norm": lambda x: ops.batch_norm(x, training=True),
    "a concat of convolutions": lambda x: ops.concat([ops.conv(x, x[..., :1, :1]), x], 1),
}


def images(order, device, torch):
    x = torch.randn(3, 6, 20, 18, generator=torch.Generator().manual_seed(0)).to(device)
    return x.permute(order).contiguous().permute(*np.argsort(order))


@pytest.mark.parametrize("name", ROW_MAJOR)
def test_reductions_concatenations_and_gathers_are_row_major(name, device, torch):
    ours, numpys = ROW_MAJOR[name]
    for order in ORDERS:
        y = oprt.jit(ours)(x := images(order, device, torch))
        assert y.is_contiguous()
        np.testing.assert_allclose(y.cpu(), numpys(x.cpu().numpy()), atol=1e-5)


@pytest.mark.parametrize("name", AS_THE_INPUT)
def test_pointwise_ops_and_those_of_images_keep_channels_last(name, device, torch):
    y = oprt.jit(AS_THE_INPUT[name])(images(ORDERS[0], device, torch))
    assert y.stride() == dense_strides(tuple(y.shape), ORDERS[0])


def test_images_that_a_function_views_as_channels_last_give_that_order(device, torch):
    x, w = torch.ones(2, 6, 5, 8, device=device), torch.ones(8, 8, 3, 3, device=device)
    y = oprt.jit(lambda x, w: ops.swish(ops.conv(x.transpose(0, 3, 1, 2), w)))(x, w)
    assert y.is_contiguous(memory_format=torch.channels_last)
