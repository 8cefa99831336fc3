"""Other libraries' odd arrays and streams."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import oprt
from oprt import ops
from oprt.backends.nvrtc.launches import MAX_GRID
from tests.runtime.test_replay import W, deep, expected
from tests.support import plan_on_gpu, random, run_python, spec

gpu = pytest.mark.gpu


@pytest.mark.parametrize("offset", [0, 4])
@pytest.mark.parametrize("needs_gradient", [False, True])
def test_a_wrapper_subclass_is_refused_by_name(offset, needs_gradient, torch, device):
    class Sharded(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *_, **__):
            raise NotImplementedError

    for _ in range(3):  # So that a call on a tensor just like it is cached.
        ops.elu(torch.ones(4, device=device))
    wrapper = torch.Tensor._make_wrapper_subclass(
        Sharded, (4,), (1,), offset, device=device, requires_grad=needs_gradient
    )
    for use in (ops.elu, oprt.jit(ops.elu)):
        with pytest.raises(TypeError, match="this Sharded has none"):
            use(wrapper)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_nested_tensor_is_refused(torch):
    with pytest.raises(TypeError, match="only dense torch tensors"):
        ops.elu(torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]))


def test_a_view_of_freed_storage_is_refused(torch, device):
    view = torch.ones(8, device=device)[4:]
    for _ in range(3):
        assert ops.neg(view).tolist() == [-1] * 4
    view.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="with their own storage"):
        ops.neg(view)


def test_a_subclass_with_plain_storage_works(torch, device):
    class Tagged(torch.Tensor):
        pass

    x = torch.ones(4, device=device).as_subclass(Tagged)
    assert [ops.neg(x).tolist() for _ in range(3)] == [[-1] * 4] * 3


@pytest.mark.parametrize(
    "write",
    [
        lambda view: ops.neg(view, out=view),
        lambda view: ops.neg(np.ones(2, "float32"), out=view[1:3]),
        lambda view: view.__setitem__(0, 5),
        lambda view: view.T.__imul__(2),
    ],
)
def test_autograd_sees_a_write_through_our_view(write, torch, device):
    h = torch.ones(4, device=device, requires_grad=True).exp()
    write(oprt.asarray(h.detach()))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        h.sum().backward()


@pytest.mark.parametrize("shape", [(0, 6), (1, 6), (3, 1)])
def test_a_reversed_result_has_no_negative_stride(shape, torch, device):
    x = torch.rand(shape, device=device)
    assert torch.equal(oprt.jit(lambda a: (a * 2)[::-1, ::-1])(x), (x * 2).flip(0, 1))


def test_a_loss_is_float32_under_autocast(torch, device):
    logits = torch.randn(4, 1000, device=device).mul(5).bfloat16().requires_grad_()
    labels = torch.arange(4, device=device)
    with torch.autocast(device, torch.bfloat16):
        loss = ops.softmax_cross_entropy(logits, labels)
    right = torch.nn.functional.cross_entropy(logits.float(), labels, reduction="none")
    torch.testing.assert_close(loss, right)
    assert torch.autograd.grad(loss.sum(), logits)[0].dtype is torch.bfloat16


def test_a_replaced_op_is_let_go(device):
    op = oprt.define_op("Replaced")(lambda x: x * 2)
    oprt.grad(lambda x, op=op: op(x).sum())(op(random(4)))
    gone = weakref.ref(op), weakref.ref(op.function)
    del op
    oprt.define_op("Replaced")(lambda x: x)
    gc.collect()
    assert [each() for each in gone] == [None, None]


@gpu
@pytest.mark.parametrize("kind", ["cupy", "oprt"])
def test_each_thread_has_its_own_default_stream(kind, cupy):
    function, w = oprt.jit(deep), cupy.asarray(W) if kind == "cupy" else oprt.asarray(W)

    def work(seed):
        with cupy.cuda.Stream.ptds, oprt.options(stream=2 if kind == "oprt" else None):
            x = (cupy if kind == "cupy" else oprt).asarray(random(512, 32, seed=seed))
            return [oprt.asarray(function(x, w)[-1] + 0) for _ in range(300)]

    with ThreadPoolExecutor(4) as pool:
        for seed, results in enumerate(pool.map(work, range(4))):
            right = expected(random(512, 32, seed=seed))[-1]
            np.testing.assert_allclose([y.numpy() for y in results], [right] * 300, 1e-3, 1e-5)


@gpu
@pytest.mark.parametrize("kind", ["cupy", "oprt"])
def test_finished_streams_are_let_go(kind, cupy):
    function, streams = oprt.jit(lambda x: deep(x, W)), []
    for _ in range(40):
        stream = cupy.cuda.Stream(non_blocking=True)
        streams.append(weakref.ref(stream))
        with stream, oprt.options(stream=stream if kind == "oprt" else None):
            x = (cupy if kind == "cupy" else oprt).asarray(random(8, 32))
            totals = [float(function(x).sum()) for _ in range(4)]
        assert totals == pytest.approx([expected(random(8, 32)).sum()] * 4, 1e-3)
    del stream, x
    gc.collect()
    assert sum(each() is not None for each in streams) <= 6
    oprt.empty_cache()
    gc.collect()
    assert not any(each() for each in streams)


def test_a_stream_of_an_older_torch_is_read():
    class Stream:
        cuda_stream, stream_id = 1234, 3

    with oprt.options(stream=Stream()):
        assert oprt.settings.this_thread.options.stream.handle == 1234


def gather_gradient(table, indices, dy):
    return oprt.vjp(lambda table: table[indices], table)[1](dy)[0]


def test_no_grid_is_past_cudas_limit():
    specs = spec(2**33 + 8), spec(2, dtype="int64"), spec(2)
    steps = plan_on_gpu(gather_gradient, *specs).steps
    assert {step.backend for step in steps} == {"nvrtc"}
    assert 2**20 < max(launch.blocks for launch in steps[-1].kernel._launches) <= MAX_GRID[0]


@gpu
@pytest.mark.big
def test_the_gradient_of_a_table_of_more_than_a_grid(torch):
    size, dy = 2**33 + 8, torch.tensor([3, 5], dtype=torch.bfloat16, device="cuda")
    indices = torch.tensor([1, size - 1], device="cuda")
    gradient = oprt.jit(gather_gradient)(dy[0].expand(size), indices, dy)
    assert gradient[indices].tolist() == [3, 5]
    assert gradient.sum(dtype=torch.bfloat16) == 8
    del gradient
    torch.cuda.empty_cache()


@gpu
def test_streams_that_were_closed_or_only_wrapped_are_left_alone(cupy):
    run_python("""
        import cupy, oprt
        from cuda import core
        x, real = cupy.ones(4), cupy.cuda.Stream(non_blocking=True)
        core.Device(0).set_current()
        own, wrapper = core.Device(0).create_stream(), core.Stream.from_handle(real.ptr)
        for stream in (own, wrapper):
            with oprt.options(stream=stream):
                y = oprt.ops.neg(x)
        own.close()
        del real
        oprt.synchronize()
        oprt.empty_cache()
        assert y.sum() == -4
    """)


@gpu
def test_constants_outlast_the_work_on_an_external_stream(torch):
    w, real = np.full(1 << 22, 3, "float32"), torch.cuda.Stream()
    function = oprt.jit(lambda x: x * w)
    with torch.cuda.stream(torch.cuda.ExternalStream(real.cuda_stream)):
        function(x := torch.ones(1 << 22, device="cuda"))
        torch.cuda._sleep(2_000_000_000)
        y = function(x)
    oprt.define_op("Unrelated")(lambda x: x)
    gc.collect()
    litter = [oprt.zeros(1 << 22) for _ in range(4)]
    real.synchronize()
    assert (y == 3).all()
    assert not any(each.numpy().any() for each in litter)
