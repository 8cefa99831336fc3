"""Images are channels-last between convolutions, and a frozen batch norm costs no pass."""

import numpy as np
import pytest

import oprt
from oprt import ops
from oprt.api.trees import traced_results
from oprt.backends.registry import get_backend
from oprt.graph.closure import Closure
from oprt.graph.tracer import wrap_all
from oprt.layout import dense_strides
from oprt.planner.plan import Plan
from oprt.planner.steps import Target
from oprt.runtime.program import record_on
from oprt.settings import Leeway
from tests.support import HOPPER, plan_on_gpu, spec

NHWC = 0, 2, 3, 1
SHAPE = 32, 64, 56, 56


def array(*shape, dtype="bfloat16", order=None):
    return spec(*shape, dtype=dtype, strides=dense_strides(shape, order))


X, W = array(*SHAPE), array(64, 64, 3, 3)


def conv(x, w):
    return ops.conv(x, w, padding=1)


def transposing(plan):
    """The steps whose whole images do not all lie alike."""

    def orders(step):
        return {at.strides[-1] == 1 for shape, at in step.operands if np.prod(shape) >= 2**20}

    return [step for step in plan.steps if len(orders(step)) > 1]


def network(x, v, w):
    h = ops.relu(conv(x, v) + x)
    coarse = ops.group_norm(conv(ops.max_pool(h, 3, stride=2, padding=1), w), groups=8)
    joined = ops.concat(ops.resize(coarse, (56, 56))[:, :32], h[:, 32:], axis=1)
    return ops.mish(conv(joined, w))


def test_a_network_is_transposed_only_at_its_edges():
    plan = plan_on_gpu(network, X, W, W)
    assert [step.ops[-1] for step in transposing(plan)] == ["Convolution", "Mish"]
    assert plan.outputs[0][1] == X.strides


def test_its_gradients_are_too():
    gradients = oprt.grad(lambda *xs: network(*xs).sum(), (0, 1, 2))
    plan = plan_on_gpu(gradients, X, W, W)
    assert len(transposing(plan)) == 2
    assert [strides for _, strides in plan.outputs] == [X.strides, W.strides, W.strides]


def test_a_channels_last_network_is_never_transposed():
    x = array(*SHAPE, order=NHWC)
    plan = plan_on_gpu(network, x, W, W)
    assert (transposing(plan), plan.outputs[0][1]) == ([], x.strides)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), NHWC])
def test_a_result_lies_as_the_images_do(order, dtype, device):
    x = np.ones([(2, 8, 6, 5)[axis] for axis in order], dtype).transpose(np.argsort(order))
    w = np.ones((8, 8, 3, 3), dtype)
    for op in ops.conv, ops.conv_transpose:
        y = np.asarray(op(x, w, device=device))
        assert y.transpose(order).flags.c_contiguous


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: ops.softmax(conv(x, w), 1),
        lambda x, w: ops.group_norm(conv(x, w), groups=8),
        lambda x, w: conv(ops.group_norm(x, groups=8), w).sum(),
        lambda x, w: (conv(ops.tanh(x), w) * x).sum((0, 2, 3)),
    ],
)
def test_no_reduction_reads_or_writes_crosswise(function):
    plan = plan_on_gpu(function, X, W)
    reducing = [step for step in plan.steps if "reduce.cuh" in step.kernel.source]
    assert reducing
    assert set(reducing).isdisjoint(transposing(plan))


def test_a_pixel_shuffle_between_convolutions_is_one_copy():
    def upscale(x, v, w):
        shuffled = conv(x, v).reshape(32, 16, 2, 2, 56, 56).transpose(0, 1, 4, 2, 5, 3)
        return conv(shuffled.reshape(32, 16, 112, 112), w)

    shapes = SHAPE, W.shape, (16, 16, 3, 3)
    assert len(plan_on_gpu(upscale, *(array(*each, order=NHWC) for each in shapes)).steps) == 3


def test_a_wide_pool_transposes_its_result_and_not_its_windows():
    plan = plan_on_gpu(lambda x, w: ops.relu(ops.max_pool(conv(x, w), 3)), X, W)
    assert [step.ops for step in plan.steps[-2:]] == [("MaxPooling",), ("Relu",)]


def test_cudnn_is_not_left_to_transpose_a_result():
    specs = array(*SHAPE, dtype="float32", order=NHWC), array(8, 64, 3, 3, dtype="float32")

    def head(x, w):
        return ops.conv(x, w, w[:, 0, 0, 0].copy()).reshape(len(x), -1)

    (convolution,) = (s for s in plan_on_gpu(head, *specs).steps if s.backend == "cudnn")
    assert convolution.outputs[0].strides[1] == 1


def test_no_kernel_writes_in_two_orders():
    plan = plan_on_gpu(lambda x, w: (h := ops.tanh(x), conv(h, w).sum()), X, W)
    assert all(len({place.strides for place in step.outputs}) == 1 for step in plan.steps)


@pytest.mark.parametrize("allow_tf32", [False, True])
def test_float32_is_channels_last_for_the_tensor_cores_alone(allow_tf32):
    specs = array(*SHAPE, dtype="float32"), array(64, 64, 3, 3, dtype="float32")
    graph, _ = record_on(specs, lambda *xs: traced_results(conv(*wrap_all(xs)))[0], Closure())
    target = Target(HOPPER, convolutions=Leeway(allow_tf32, deterministic=True))
    steps = Plan(graph, [each.layout for each in specs], None, target).steps
    assert len(steps) == (4 if allow_tf32 else 1)
    assert [s.region.allow_tf32 for s in steps if s.backend == "cudnn"] == [allow_tf32]


def blocks(x, *parameters, activation=ops.relu):
    for at in range(0, len(parameters), 5):
        w, *vectors = parameters[at : at + 5]
        x = activation(ops.batch_norm(conv(x, w), *vectors) + x)
    return x


@pytest.mark.parametrize(
    ("dtype", "activation", "backend"),
    [("float16", ops.mish, "nvrtc"), ("float32", ops.relu, "cudnn")],
)
def test_a_block_is_one_launch_after_two_for_all_the_weights(dtype, activation, backend):
    x = array(*SHAPE, dtype=dtype, order=NHWC)
    layer = array(64, 64, 3, 3, dtype=dtype), *[array(64, dtype=dtype)] * 4
    plan = plan_on_gpu(lambda *xs: blocks(*xs, activation=activation), x, *layer * 5)
    assert [len(step.members) for step in plan.steps] == [5, 5, 0, 0, 0, 0, 0]
    assert {step.backend for step in plan.steps[2:]} == {backend}


def test_the_filters_gradients_are_transposed_together():
    def loss(x, *filters):
        for w in filters:
            x = ops.relu(conv(x, w))
        return x.sum()

    plan = plan_on_gpu(oprt.grad(loss, (1, 2, 3, 4, 5)), X, *[W] * 5)
    assert [len(step.members) for step in plan.steps if step.members] == [5, 5]


@pytest.mark.gpu
def test_constant_filters_are_transposed_once():
    x, w = (
        np.ones((2, 9, 9, 16), "float16").transpose(0, 3, 1, 2),
        np.ones((16, 16, 3, 3), "float16"),
    )
    function = oprt.jit(lambda x: ops.conv(ops.conv(x, w), ops.mul(w, 1 / 16)))
    with oprt.options(device="cuda"):
        assert len(oprt.explain(function, x).steps) == 2
        assert (np.asarray(function(x)) == 144 * 9).all()


def test_so_is_any_constant_that_a_backend_wants_in_another_order(monkeypatch):
    def by_columns(node):
        return {node.inputs[1]: (1, 0)} if node.op is ops.matmul else {}

    monkeypatch.setattr(get_backend("numpy"), "layouts", by_columns)
    x, w = np.arange(8.0).reshape(2, 4), np.arange(16.0).reshape(4, 4)
    function = oprt.jit(lambda x: x @ w @ ops.mul(w, 2))
    with oprt.options(device="cpu"):
        assert len(oprt.explain(function, x).steps) == 2
        np.testing.assert_array_equal(function(x), x @ w @ w * 2)


def test_a_strided_out_gets_the_result_and_nothing_else(device, torch):
    x, w = (torch.ones(shape, device=device).half() for shape in [(2, 8, 6, 5), (8, 8, 3, 3)])
    whole = torch.zeros(2, 4, 6, 8, device=device).half().permute(0, 3, 1, 2)
    ops.conv(x, w, out=whole[..., ::2])
    assert whole.unique(dim=0).flatten().tolist() == [72, 0] * 96


def test_a_gradient_that_lies_both_ways_is_not_copied():
    gradient = oprt.grad(lambda w, x: (ops.conv(ops.tanh(x), w) ** 2).sum())
    assert plan_on_gpu(gradient, array(64, 64, 1, 1), X).steps[-1].nodes[0].op.is_convolution


def convolved_by_hand(x, w, stride=1):
    windows = np.lib.stride_tricks.sliding_window_view(x, w.shape[2:], (2, 3))
    return np.einsum("nchwij,kcij->nkhw", windows[:, :, ::stride, ::stride], w, optimize=True)


@pytest.mark.parametrize("are_constants", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_folded_norms_keep_their_values(dtype, are_constants, device):
    random = np.random.default_rng(0)
    x, layers = random.normal(size=(2, 24, 9, 9)).astype(dtype), []
    for _ in range(4):
        w, vectors = random.normal(size=(24, 24, 3, 3)) / 16, random.uniform(0.5, 2, (5, 24))
        layers.append([each.astype(dtype) for each in (w, *vectors)])

    def model(x, layers):
        for w, b, *vectors in layers:
            x = ops.relu(ops.batch_norm(ops.conv(x, w, b, padding=1), *vectors, epsilon=0.25) + x)
        return x

    expected = x.astype(float)
    for w, *vectors in layers:
        b, scale, bias, mean, variance = np.float64(vectors)[..., None, None]
        y = convolved_by_hand(np.pad(expected, [(0, 0), (0, 0), (1, 1), (1, 1)]), np.float64(w))
        y = (y + b - mean) / np.sqrt(variance + 0.25) * scale + bias
        expected = np.maximum(y + expected, 0)
    with oprt.options(device=device):
        y = oprt.jit(lambda x: model(x, layers))(x) if are_constants else oprt.jit(model)(x, layers)
    np.testing.assert_allclose(y, expected, atol=8 * np.finfo(dtype).eps * expected.max())


def test_filters_that_the_user_rounds_stay_rounded(device):
    def model(x, w, mean, variance):
        y = ops.conv(x, w.astype("float16"))
        return ops.batch_norm(y, None, None, mean, variance, epsilon=0.0)

    x, w = np.ones((1, 1, 2, 2), "f"), np.full((1, 1, 1, 1), 2049, "f")
    with oprt.options(device=device):
        y = oprt.jit(model)(x, w, np.zeros(1, "f"), np.ones(1, "f"))
    np.testing.assert_allclose(y, 2048 * x, rtol=1e-6)


def test_half_filters_are_not_rounded_again(device):
    """Scaled and rounded, an edge detector's would no longer cancel on a bright, flat image."""
    x, w = np.full((1, 8, 3, 3), 200, "float16"), np.zeros((8, 8, 1, 3), "float16")
    w[:] = 1, 2, -3
    vectors = np.float16([[0.7] * 8, [0] * 8, [0] * 8, [1] * 8])
    function = oprt.jit(lambda x, w, *vectors: ops.batch_norm(ops.conv(x, w), *vectors))
    with oprt.options(device=device):
        assert not np.asarray(function(x, w, *vectors)).any()


@pytest.mark.gpu
def test_a_replayed_training_step_keeps_its_bits():
    def loss(x, filters):
        for w in filters:
            x = ops.mish(conv(x, w))
        return (x * x).sum()

    random = np.random.default_rng(0)
    shapes = [(4, 64, 20, 20), *[(64, 64, 3, 3)] * 4]
    x, *filters = (
        oprt.asarray(random.normal(size=n) / 16, "bfloat16", device="cuda") for n in shapes
    )
    step, runs = oprt.jit(oprt.grad(loss, 1)), []
    for replay in False, True:
        with oprt.options(replay=replay):
            runs += [[dw.astype("float32").numpy() for dw in step(x, filters)] for _ in range(4)]
    np.testing.assert_array_equal(runs, runs[:1] * 8)
    wide = [each.astype("float32") for each in (x, *filters)]
    exact = np.stack([dw.numpy() for dw in oprt.grad(loss, 1)(wide[0], wide[1:])])
    np.testing.assert_allclose(runs[0], exact, atol=0.03 * abs(exact).max())


def test_a_patch_embedding_is_a_copy_and_a_matmul():
    def embed(x, w):
        return ops.conv(x, w, stride=16).reshape(len(x), len(w), -1).transpose(0, 2, 1)

    _, layer = plan_on_gpu(embed, array(32, 3, 224, 224), array(768, 3, 16, 16)).steps
    assert [x.shape for x in layer.region.graph.inputs] == [(32, 768, 14, 14), (768, 768, 1, 1)]


def test_patches_leave_out_what_no_window_covers(device):
    random = np.random.default_rng(0)
    x, w = random.normal(size=(2, 3, 9, 14)), random.normal(size=(5, 3, 4, 4))
    x[..., 8:, :] = x[..., 12:] = np.nan
    y = ops.conv(x, w, stride=4, device=device)
    np.testing.assert_allclose(y, convolved_by_hand(x, w, 4), atol=1e-12)


STEMS = [
    ((3, 4, 150, 151), (3, 3), {"padding": 1}),
    ((4, 3, 150, 150), (7, 7), {"stride": 2, "padding": 3}),
    ((9, 1, 171, 173), (3, 5), {"padding": (0, 4), "dilation": (2, 1)}),
    ((2, 2, 6, 105, 106), (3, 2, 9), {"stride": (1, 3, 4), "padding": 1}),
]


@pytest.mark.parametrize(("shape", "kernel", "how"), STEMS)
def test_a_stems_rows_become_channels(shape, kernel, how, device, monkeypatch, torch):
    def both_ways(x, w, dy):
        y, pullback = oprt.vjp(lambda w: ops.conv(x, w, **how), w)
        return y, *pullback(dy)

    def convolutions(plan):
        return [n for step in plan.steps for n in step.nodes if n.op.is_convolution]

    torch.manual_seed(0)
    x, w = (
        torch.randint(-2, 3, shape).double(),
        torch.randint(-2, 3, (8, shape[1], *kernel)).double(),
    )
    convolve = getattr(torch, f"conv{len(kernel)}d")
    dy = (torch.rand_like(convolve(x, w, **how)) < 0.01).double()
    specs = [array(*each.shape) for each in (x, w, dy)]
    channels = [node.inputs[0].shape[1] for node in convolutions(plan_on_gpu(both_ways, *specs))]
    assert channels == {3: [32, 32], 1: [16, 1], 2: [32, 32], 4: [16, 4]}[shape[1]]

    monkeypatch.setattr(get_backend("numpy"), "claims", lambda node: node.op.is_convolution)
    function = oprt.jit(both_ways)
    y, dw = function(*(each.to(device, torch.float16) for each in (x, w, dy)))
    expected = convolve(x, w.requires_grad_(), **how)
    assert torch.equal(y.double().cpu(), expected)
    assert torch.equal(dw.double().cpu(), *torch.autograd.grad(expected, w, dy))
    x[0, 0, ..., 50, 50] = torch.nan
    y, _ = function(*(each.detach().to(device, torch.float16) for each in (x, w, dy)))
    assert torch.equal(y.isnan().cpu(), convolve(x.isnan().double(), w.abs() + 1, **how) > 0)
