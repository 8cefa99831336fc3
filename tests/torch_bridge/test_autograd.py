"""Ops and jitted functions under torch's autograd, autocast and vmap."""

import gc
import weakref
from functools import partial

import numpy as np
import pytest

import oprt
from oprt import ops

torch = pytest.importorskip("torch")
F = torch.nn.functional


def leaves(device, *shapes, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(s, generator=generator).to(device, dtype).requires_grad_() for s in shapes]


def psmish(x, alpha=1.3, beta=0.7):
    return alpha * x * torch.tanh(F.softplus(beta * x))


@oprt.jit
def block(p, x, scale):
    hidden = ops.mish(ops.linear(x, p["w"], p["b"])) * scale
    return {"y": ops.layer_norm(hidden), "best": ops.argmax(hidden, -1), "scale": scale}


def block_in_torch(x, w, b):
    return F.layer_norm(F.mish(F.linear(x, w, b)) * 0.5, w.shape[:1])


CALLS = {
    "an op": (partial(ops.psmish, alpha=1.3, beta=0.7), psmish, [(3, 5)]),
    "by name": (partial(oprt.run_op, "Elu", alpha=0.5), partial(F.elu, alpha=0.5), [(3, 5)]),
    "learned attributes": (
        lambda x, a, b: ops.psmish(x, alpha=a, beta=b),
        psmish,
        [(3, 5), (), (5,)],
    ),
    "one of two outputs": (lambda x: ops.split(x, 2, 1)[1], lambda x: x[:, 2:], [(3, 4)]),
    "one input twice": (lambda x: ops.matmul(x, x), lambda x: x @ x, [(3, 3)]),
    "attention": (
        partial(ops.attention, causal=True),
        partial(F.scaled_dot_product_attention, is_causal=True),
        [(1, 2, 3, 4)] * 3,
    ),
    "jitted": (
        lambda x, w, b: block({"w": w, "b": b}, x, 0.5)["y"],
        block_in_torch,
        [(3, 4), (5, 4), (5,)],
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_values_and_two_orders_of_gradients(device, name):
    ours, theirs, shapes = CALLS[name]
    inputs = leaves(device, *shapes)
    torch.testing.assert_close(ours(*inputs), theirs(*inputs))
    assert torch.autograd.gradcheck(ours, inputs, fast_mode=True, check_batched_grad=False)
    assert torch.autograd.gradgradcheck(ours, inputs, fast_mode=True)


@pytest.mark.parametrize("name", CALLS)
def test_vmap_and_func_grad(device, name):
    *functions, shapes = CALLS[name]
    first, *rest = leaves(device, (*shapes[0], 6), *shapes[1:])
    axes = (-1, *[None] * len(rest))

    def results(function):
        y = torch.vmap(function, axes)(first, *rest)
        each = torch.vmap(torch.func.grad(lambda *xs: function(*xs).sin().sum()), axes)(
            first, *rest
        )
        return y, each, torch.autograd.grad(y.sin().sum(), [first, *rest])

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        torch.testing.assert_close(*map(results, functions))


def test_one_kernel_each_way_and_only_the_input_saved(device):
    (x,), saved = leaves(device, (64, 33), dtype=torch.bfloat16), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = ops.psmish(x, alpha=1.3, beta=0.7)
    assert [each.data_ptr() for each in saved] == [x.data_ptr()]
    y.sum().backward()  # Its gradient has strides of 0.
    exact = x.detach().double().requires_grad_()
    psmish(exact).sum().backward()
    torch.testing.assert_close(x.grad, exact.grad.bfloat16())
    plans = [plan for _, plan in oprt.runtime.caches.plans.values()][-2:]
    assert [len(plan.steps) for plan in plans] == [1, 1]


def test_autograds_own_batching_is_refused_for_what_works(device):
    x = torch.randn(3, device=device)
    with pytest.raises(ValueError, match=r"vectorize .* torch\.func\.jacrev"):
        torch.autograd.functional.jacobian(ops.tanh, x, vectorize=True)
    torch.testing.assert_close(torch.func.jacrev(ops.tanh)(x), torch.diag(1 - x.tanh() ** 2))


def test_no_grad_and_inference_mode(device):
    (x,) = leaves(device, (4,))
    for mode in (torch.no_grad, torch.enable_grad, torch.inference_mode) * 2:
        with mode():
            assert ops.elu(x).requires_grad == (mode is torch.enable_grad)
    assert len(oprt.explain("Elu", x).steps) == 1


def test_results_that_have_no_gradient(device):
    x, w, b = leaves(device, (3, 4), (5, 4), (5,))
    results = block({"w": w, "b": b.detach()}, x, 0.5)
    assert (results["scale"], results["best"].requires_grad) == (0.5, False)


def test_the_backward_pass_is_of_the_function_that_ran(device):
    (x,), factors = leaves(device, (2,)), [2]
    y = oprt.jit(lambda x: x * factors[0])(x)
    factors[0] = 3
    oprt.graph.registry.announce_change()
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [2, 2]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_what_would_lose_a_gradient_or_a_kernel_is_refused(device):
    from torch.fx.experimental.proxy_tensor import make_fx

    x = torch.ones(3, device=device)
    frozen = torch.nn.Parameter(x, requires_grad=False)
    for call, message in [
        (lambda: oprt.jit(lambda x: x * frozen)(x), "Pass the tensor as an argument"),
        (lambda: make_fx(lambda x: ops.tanh(x))(x), "Use torch.compile"),
        (lambda: torch.jit.trace(lambda x: ops.tanh(x), x), "Use torch.compile"),
        (lambda: torch.func.hessian(lambda x: ops.tanh(x).sum())(x), "Use jacrev"),
    ]:
        ops.tanh(x), ops.tanh(x)
        with pytest.raises(oprt.OprtError, match=message):
            call()


def test_channels_last_is_kept_both_ways(device):
    x = (
        torch.randn(2, 8, 5, 5, device=device)
        .to(memory_format=torch.channels_last)
        .requires_grad_()
    )
    y = ops.mish(x)
    assert y.stride() == torch.autograd.grad(y.sum(), x)[0].stride() == x.stride()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_with_float32_parameters(device, dtype):
    x, w, b, beta = leaves(device, (32, 16), (24, 16), (24,), (), dtype=torch.float32)
    ours = oprt.jit(lambda x, w, b, beta: ops.psmish(ops.linear(x, w, b), alpha=1.3, beta=beta))
    for _ in range(2):
        with torch.no_grad():
            assert ours(x, w, b, beta).dtype == ops.linear(x, w).dtype == torch.float32
            with torch.autocast(device, torch.float16):
                assert ops.linear(x, w).dtype == torch.float16
            with torch.autocast(device, dtype):
                assert ours(x, w, b, beta).dtype == ops.linear(x, w).dtype == dtype
                assert ops.elu(x).dtype == torch.float32
    with torch.autocast(device, dtype):
        y = ours(x, w, b, beta)
    found = torch.autograd.grad(y.float().square().sum(), [x, w, b, beta])
    exact = torch.autograd.grad(
        psmish(F.linear(x, w, b), beta=beta).square().sum(), [x, w, b, beta]
    )
    for result, right in zip(found, exact, strict=True):
        assert result.dtype == torch.float32
        assert torch.dist(result, right) < 4 * torch.finfo(dtype).eps * right.norm()


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing(device, is_reentrant):
    from torch.utils.checkpoint import checkpoint

    ours, theirs, shapes = CALLS["jitted"]
    inputs = leaves(device, *shapes)
    checkpoint(ours, *inputs, use_reentrant=is_reentrant).sin().sum().backward()
    expected = torch.autograd.grad(theirs(*inputs).sin().sum(), inputs)
    torch.testing.assert_close([x.grad for x in inputs], list(expected))


def test_a_changed_input_is_noticed_and_other_arrays_are_copied(device):
    (x,), factor = leaves(device, (3,)), np.array([1.0, 2, 3])
    y = ops.mul(x, factor)
    factor[:] = 0
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [1, 2, 3]
    hidden = x * 1
    y = ops.mish(hidden)
    hidden += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_function_lives_as_long_as_its_backward_pass_needs_it(device):
    (x,), table = leaves(device, (3,)), np.array([1.0, 2, 3])
    function = oprt.jit(lambda x: x * x * table)
    y, watched = function(x), weakref.ref(function)
    del function
    gc.collect()
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * x * x.new_tensor(table))
    del y
    gc.collect()
    assert watched() is None


def test_a_users_gradient_rule_and_the_callers_options_hold_going_back(device):
    @oprt.define_op("Backwards")
    def backwards(x):
        return x * 2

    backwards.define_gradient(lambda x, dy: dy * ops.sqrt(x))
    x = torch.tensor([4.0, -1], device=device, requires_grad=True)
    assert torch.autograd.grad(backwards(x).sum(), x)[0][0] == 2
    with oprt.options(debug=True):
        y = backwards(x)
    with pytest.raises(FloatingPointError, match="BackwardsGradient"):
        y.sum().backward()


@pytest.mark.gpu
def test_a_training_step_in_torchs_cuda_graph():
    ours, theirs, _ = CALLS["jitted"]
    inputs = leaves("cuda", (32, 64), (48, 64), (48,), dtype=torch.float32)

    def step(function):
        return torch.autograd.grad(function(*inputs).sin().sum(), inputs)

    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        step(ours)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = step(ours)
    inputs[0].data.normal_()
    graph.replay()
    torch.testing.assert_close(found, step(theirs), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("read", [ops.stop_gradient, lambda x: (x > 0).astype(x.dtype)])
def test_an_input_that_is_read_with_no_slope_gets_zeros_and_not_none(read):
    x, w = (torch.ones(4, 4, requires_grad=True) for _ in "xw")
    y = oprt.jit(lambda x, w: ops.gelu(read(x) @ w))(x, w)
    dx, dw = torch.autograd.grad(y.sum(), (x, w))
    assert not dx.any()
    assert dw.all()
