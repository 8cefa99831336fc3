"""Each library's arrays run where they live, on its stream, and come back in kind."""

import numpy as np
import pytest

import oprt
from oprt import ops
from tests.support import FLOATS, assert_close_by_norm, assert_rounded_once, random, wide

ELU_OF_MINUS_ONE = pytest.approx(-0.6321205588)
A_WHILE = 200_000_000  # Clock cycles.


def elu(x):
    return np.where(x > 0, x, np.expm1(x))


@pytest.mark.parametrize("dtype", FLOATS)
def test_torch(dtype, torch, device):
    x = torch.randn(6, 16, dtype=getattr(torch, dtype), device=device)
    for view in (x, x.T, x[1:, 3::2], x[:1].expand(4, 16), x[:0], x[0, 0]):
        for _ in range(2):
            y = ops.elu(view)
            assert (type(y), y.device) == (torch.Tensor, x.device)
            torch.testing.assert_close(y, torch.nn.functional.elu(view))


def test_torch_keeps_channels_last(torch, device):
    x = torch.randn(2, 3, 4, 5, device=device).to(memory_format=torch.channels_last)
    assert ops.elu(x).stride() == x.stride()


def test_a_tensor_that_needs_gradients_is_never_detached(torch, device):
    x = torch.nn.Parameter(torch.ones(3, device=device))
    with torch.no_grad():
        assert ops.neg(x).tolist() == [-1] * 3
    for call in (
        lambda: ops.neg(x, out=x.detach()),
        lambda: ops.neg(x.detach(), out=x),
        lambda: oprt.asarray(x),
    ):
        with pytest.raises(ValueError, match="needs gradients"):
            call()


def test_autograd_notices_a_write_through_out(torch):
    weight, x = torch.ones(3, requires_grad=True), torch.ones(3)
    loss = (weight * x).sum()
    ops.neg(x, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_torch_tensors_without_plain_storage_are_refused(torch):
    ops.neg(torch.ones(3))
    lazily_negated = torch.ones(3, dtype=torch.complex64).conj().imag
    for x in (torch.ones(3).to_sparse(), lazily_negated):
        with pytest.raises(oprt.OprtError, match="Neg: "):
            ops.neg(x)


def test_the_first_device_array_decides_the_kind(torch, device):
    x, ours, theirs = random(3), oprt.asarray(random(3)), torch.tensor(random(3), device=device)
    for operands, kind in [
        ((x, theirs), torch.Tensor),
        ((ours, theirs), oprt.Tensor),
        ((theirs, ours), torch.Tensor),
    ]:
        result = ops.add(*operands)
        assert type(result) is kind
        np.testing.assert_array_equal(oprt.asarray(result).numpy(), x + x)


def test_narrow_integers_are_widened_on_the_device(torch, device):
    assert ops.add(torch.tensor([255], dtype=torch.uint8, device=device), 1).tolist() == [256]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_jax(dtype, jax, device):
    place = jax.devices(device)[0]
    x = jax.device_put(random(4, 6, dtype=dtype), place)
    y = ops.elu(x)
    assert isinstance(y, jax.Array)
    assert y.devices() == {place}
    assert_rounded_once(np.asarray(y), elu(wide(x)), dtype)
    assert ops.elu(x[:0]).shape == (0, 6)
    with pytest.raises(ValueError, match="read-only"):
        ops.elu(x, out=y)
    with pytest.raises(TypeError, match="JAX tracer"):
        jax.jit(lambda x: ops.elu(x))(x)


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OnlyCudaInterface:
    def __init__(self, array):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__


def test_a_dlpack_producer_on_the_cpu():
    assert ops.neg(OnlyDLPack(np.arange(3.0)[::-1])).numpy().tolist() == [-2, -1, 0]


@pytest.mark.gpu
@pytest.mark.parametrize("wrap", [lambda x: x, OnlyDLPack, OnlyCudaInterface])
def test_cupy_and_the_protocols(wrap, cupy):
    x = random(6, 16)
    on_gpu = cupy.asarray(x)
    for view in (
        lambda x: x,
        lambda x: x.T,
        lambda x: x[::-1, ::-3],
        lambda x: x[:0],
        lambda x: x[:1, :1],
    ):
        y = ops.elu(wrap(view(on_gpu)))
        assert type(y) is (cupy.ndarray if wrap(on_gpu) is on_gpu else oprt.Tensor)
        assert_close_by_norm(oprt.asarray(y).numpy(), elu(wide(view(x))))
    ops.neg(wrap(cupy.broadcast_to(on_gpu[0], (5, 16))), out=wrap(on_gpu[1:]))
    np.testing.assert_array_equal(on_gpu.get()[1:], [-x[0]] * 5)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["nvrtc", "cudnn"])
def test_work_follows_torchs_side_stream(backend, torch, cupy):
    x = torch.zeros(1 << 20, device="cuda")
    ops.elu(x, backend=backend)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        ops.elu(x, backend=backend)
        torch.cuda._sleep(A_WHILE)
        y = ops.elu(x.fill_(-1), backend=backend)
        assert float(cupy.from_dlpack(y)[-1]) == ELU_OF_MINUS_ONE


@pytest.mark.gpu
@pytest.mark.parametrize("wrap", [lambda x: x, OnlyDLPack, OnlyCudaInterface])
def test_work_follows_cupys_side_stream(wrap, torch, cupy):
    x, stream = cupy.zeros(1 << 20, "float32"), cupy.cuda.Stream(non_blocking=True)
    x.fill(0)
    ops.elu(wrap(x))
    oprt.synchronize()
    with stream:
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            torch.cuda._sleep(A_WHILE)
        x.fill(-1)
        assert torch.from_dlpack(ops.elu(wrap(x)))[-1].item() == ELU_OF_MINUS_ONE


@pytest.mark.gpu
def test_a_tensor_from_a_side_stream_is_never_stale(torch):
    side, x = torch.cuda.Stream(), oprt.zeros(1 << 20)
    for sleep, value in ((0, 0.0), (A_WHILE, -1.0)):
        with torch.cuda.stream(side), oprt.options(stream=side):
            torch.cuda._sleep(sleep)
            y = ops.elu(x + value)
        doubled, shared = y * 2, torch.from_dlpack(y)
    assert doubled[-1].item() / 2 == shared[-1].item() == ELU_OF_MINUS_ONE


@pytest.mark.gpu
def test_torch_can_capture_a_call(torch):
    x, w = torch.zeros(64, 64, device="cuda"), torch.eye(64, device="cuda")
    ops.fused_linear_activation(x, w, w[0] * 0, activation="Elu")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = ops.fused_linear_activation(x, w, w[0] * 0, activation="Elu")
    x.fill_(-1)
    graph.replay()
    assert y[-1, -1].item() == ELU_OF_MINUS_ONE


def test_jax_results_are_never_narrowed(jax):
    with pytest.raises(TypeError, match="jax_enable_x64"):
        ops.reduce_sum(jax.numpy.array([2**30] * 4))


def test_tangents_and_closed_over_parameters_are_refused(torch):
    x, weight = torch.ones(3), torch.ones(3, requires_grad=True)
    ops.neg(x)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(ValueError, match="forward-mode"):
        ops.neg(torch.autograd.forward_ad.make_dual(x, x))
    with torch.no_grad(), pytest.raises(ValueError, match="needs gradients"):
        oprt.define_op("Weighted")(lambda x: x * weight)(x)


def test_a_call_that_resembles_the_last_is_told_apart(torch, device):
    base = torch.randn(9, 8, device=device)
    square = base[:8]
    others = [
        square.T,
        base.view(-1)[1:65].view(8, 8),
        square.double(),
        square[:4],
        square.cpu(),
        square[:1].expand(8, 8),
    ]
    for other in others:
        for x in (square, square, other):
            torch.testing.assert_close(ops.mul(x, 2.0), x * 2)
            torch.testing.assert_close(ops.sub(x, x), x * 0)
    assert ops.mul(square > 9, 2).dtype != ops.mul(square > 9, 2.0).dtype
    ops.neg(square), ops.neg(square)
    torch.testing.assert_close(ops.neg(square.cpu().numpy()), -square.cpu().numpy())
    ops.neg(square)
    assert ops.neg(square.clone().requires_grad_()).requires_grad
    ops.neg(square)
    with pytest.raises(ValueError, match="Neg: a torch tensor"):
        ops.neg(torch._neg_view(square))
