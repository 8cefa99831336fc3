"""Convolutions, pools and resizing are exported as ATen's own."""

import pytest

torch = pytest.importorskip("torch")

import oprt  # noqa: E402
from oprt import ops  # noqa: E402
from tests.torch_bridge.test_export import Calls, assert_alike_both_ways, in_aten  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


def conv(x, **how):
    return ops.conv(x, x[:, :2, :2, :3], groups=2, **how)


def conv_transpose(x, **how):
    return ops.conv_transpose(x, x[0, :, None, :2, :3], x[0, :2, 0, 0], groups=2, **how)


def gradients(x, **how):
    return oprt.grad(lambda x: ops.sin(conv(x, **how)).sum())(x)


# Each use, and the operator that does it, unless that lacks the arguments for it.
USES = [
    (conv, {"stride": (2, 3), "padding": 1, "dilation": (1, 2)}, "conv2d"),
    (conv, {"padding": "same"}, "conv2d"),
    (conv_transpose, {"stride": 2, "padding": 1, "output_padding": (0, 1)}, "conv_transpose2d"),
    (
        conv_transpose,
        {"stride": 3, "padding": ((2, 0), 1), "output_padding": 2},
        "conv_transpose2d",
    ),
    (gradients, {"stride": (2, 3), "padding": ((0, 1), 2), "dilation": (2, 1)}, "conv_transpose2d"),
    (ops.max_pool, {"kernel": 2, "padding": 1, "dilation": 2, "ceil_mode": True}, "max_pool2d"),
    (ops.max_pool, {"kernel": 3, "padding": 2}, None),
    (ops.avg_pool, {"kernel": 3, "padding": 1, "count_include_pad": False}, "avg_pool2d"),
    (ops.avg_pool, {"kernel": 2, "padding": ((0, 1), 0)}, None),
    (ops.adaptive_avg_pool, {"size": (None, 4)}, "adaptive_avg_pool2d"),
    (ops.resize, {"scale": 1.7}, "upsample_nearest2d"),
    (ops.resize, {"size": 7, "mode": "linear", "align_corners": True}, "upsample_bilinear2d"),
]


@pytest.mark.parametrize(("op", "how", "operator"), USES)
def test_values_gradients_and_operators(op, how, operator):
    function, x = oprt.jit(lambda x: op(x, **how)), torch.randn(2, 4, 5, 6, dtype=torch.float64)
    assert_alike_both_ways(function, lambda x: in_aten(function, x), x)
    assert function(x.detach().to("meta")).shape == function(x).shape
    graph = str(torch.export.export(Calls(function), (x.detach(),)).graph)
    assert f"aten.{operator or 'index'}." in graph


@pytest.mark.parametrize("sizes", [(5,), (4, 2, 5)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int32])
def test_other_ranks_and_dtypes(sizes, dtype):
    def function(x):
        pools = [
            pool(x, k, padding=k // 2) for pool in (ops.max_pool, ops.avg_pool) for k in (2, 3)
        ]
        return *pools, ops.conv(x, x), ops.resize(x, 3), ops.resize(x, scale=2, mode="linear")

    x = torch.randint(1, 9, (2, 3, *sizes)).to(dtype)
    torch.testing.assert_close(in_aten(function, x), oprt.jit(function)(x))


def test_the_batch_stays_dynamic():
    w = torch.randn(4, 3, 3, 3).numpy()
    net = Calls(oprt.jit(lambda x: ops.resize(ops.max_pool(ops.conv(x, w), 2), scale=1.5)))
    x, batch = torch.randn(4, 3, 8, 8), torch.export.Dim("batch")
    exported = torch.export.export(net, (x,), dynamic_shapes=({0: batch},))
    torch.testing.assert_close(exported.module()(x[:3]), net(x[:3]))
