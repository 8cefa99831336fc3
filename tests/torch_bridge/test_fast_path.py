"""A call that is like an earlier one is recognised, and one that differs in any way is not."""

import gc
import itertools
import math
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import oprt
from oprt import ops
from oprt.runtime import dispatch
from tests.torch_bridge.test_autograd import leaves

torch = pytest.importorskip("torch")
F = torch.nn.functional


def descriptions_made_by(function):
    with mock.patch.object(dispatch, "_described", wraps=dispatch._described) as spy:
        function()
    return spy.call_count


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_known_sizes_in_turn_are_not_described_again(device, mode):
    jitted = oprt.jit(lambda x, w, scale: ops.linear(x, w) * scale)
    w, *batches = leaves(device, (5, 4), (2, 4), (3, 4), (4, 4))

    def cycle():
        for x in batches:
            y = jitted(x, w, len(x) / 2)
            torch.testing.assert_close(y, F.linear(x, w) * len(x) / 2)
            if y.requires_grad:
                y.backward(torch.ones_like(y))

    with torch.no_grad():
        cycle()
    with mode():
        cycle()
        assert descriptions_made_by(cycle) == 0


def test_operands_of_the_same_shapes_may_differ_in_all_else(device):
    x, y = torch.randn(2, 4, 4, device=device)
    shifted = torch.randn(17, device=device)[1:].view(4, 4)
    for other in [y, y.T, y.double(), shifted, x, y.clone().requires_grad_(), 2, 2.5, True] * 2:
        for _ in range(2):
            result, expected = ops.mul(x, other), x * other
            torch.testing.assert_close(result, expected)
            assert result.requires_grad == expected.requires_grad


def test_one_of_many_operands_may_be_misaligned_or_freed(device):
    jitted, xs = oprt.jit(sum), [torch.randn(64, device=device) for _ in range(12)]
    shifted, freed = torch.randn(65, device=device)[1:], torch.randn(64, device=device)
    for last in (xs[-1], xs[-1], shifted, xs[-1]):
        torch.testing.assert_close(jitted([*xs[:-1], last]), sum([*xs[:-1], last]))
    assert descriptions_made_by(lambda: jitted(xs)) == 0
    assert descriptions_made_by(lambda: jitted([*xs[:-1], shifted])) > 0
    jitted(xs), freed.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="their own storage"):
        jitted([*xs[:-1], freed])


def test_each_tensors_need_of_a_gradient_is_followed(device):
    x, y = leaves(device, (3,), (3,))
    for a, b in [(x, y), (x, y.detach()), (x.detach(), y)] * 2:
        for _ in range(2):
            found, expected = (
                torch.autograd.grad(mul(a, b).sum(), [x, y], allow_unused=True)
                for mul in (ops.mul, torch.mul)
            )
            torch.testing.assert_close(found, expected)


def test_a_transform_that_wraps_no_operand(device):
    (w,), xs = leaves(device, (3,)), torch.ones(2, 3, device=device)
    ops.tanh(w), ops.tanh(w)
    y = torch.vmap(lambda x: x * ops.tanh(w))(xs)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), w)[0], 2 - 2 * w.tanh() ** 2)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_tangent_is_never_dropped(device):
    (x,), forward_ad = leaves(device, (3,)), torch.autograd.forward_ad
    for each in (x, x.detach()):
        ops.tanh(each), ops.tanh(each)
        with forward_ad.dual_level(), pytest.raises(ValueError, match="no forward-mode"):
            ops.tanh(forward_ad.make_dual(each, torch.ones_like(x)))


def test_a_number_as_the_input_of_a_learned_attribute(device):
    (alpha,) = leaves(device, ())
    for _ in range(2):
        (found,) = torch.autograd.grad(ops.elu(-1.0, alpha=alpha), alpha)
        assert found.item() == pytest.approx(math.expm1(-1))


def test_floats_that_change_at_each_call(device):
    x = torch.linspace(-3, 3, 64, device=device)
    for alpha in (0.5, 0.1, 0.0, -0.0, 1e300, math.nan, 2, 0.1):
        single = torch.tensor(alpha, dtype=torch.float64, device=device).float()
        expected = torch.where(x < 0, x * single, x)
        result = ops.leaky_relu(x, alpha=alpha)
        torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)
        assert math.isnan(alpha) or result.signbit().equal(expected.signbit())
    for a, b in [(0.5, 2.0), (1.5, 0.25), (3.0, 1.0)]:
        torch.testing.assert_close(ops.psmish(x, beta=b), F.mish(b * x) / b)
        torch.testing.assert_close(ops.psmish(x, beta=b, alpha=a), a * F.mish(b * x) / b)
        torch.testing.assert_close(ops.celu(x, alpha=a), F.celu(x, a))
    with pytest.raises(ValueError, match="alpha must not be 0"):
        ops.celu(x, alpha=0.0)


def test_each_way_to_write_an_attribute_after_each_other(device):
    x, axes = torch.randn(3, 3, device=device), [0]
    calls = [
        (lambda: ops.softmax(x), x.softmax(-1)),
        (lambda: ops.softmax(x, 0), x.softmax(0)),
        (lambda: ops.softmax(x, 1), x.softmax(1)),
        (lambda: ops.softmax(x, axis=0), x.softmax(0)),
        (lambda: ops.softmax(x=x, axis=1), x.softmax(1)),
        (lambda: ops.selu(x, alpha=2.0), 1.0507009873554805 * F.elu(x, 2.0)),
        (lambda: ops.selu(x, gamma=2.0), 2 * F.elu(x, 1.6732632423543772)),
        (lambda: ops.selu(x, gamma=2.0, alpha=3.0), 2 * F.elu(x, 3.0)),
        (lambda: ops.selu(x, alpha=2.0, gamma=3.0), 3 * F.elu(x, 2.0)),
    ]
    for pair in itertools.product(calls, repeat=2):
        for call, expected in pair:
            torch.testing.assert_close(call(), expected)
    for axes[0] in (0, 1):
        torch.testing.assert_close(ops.reduce_sum(x, axes), x.sum(axes))
    torch.testing.assert_close(ops.reduce_sum(x[1:], [0]), x[1:].sum(0))  # It is traced again.
    ops.softmax(x, axis=1)
    with pytest.raises(TypeError, match="axis"):
        ops.softmax(x, axis=1.0)
    with pytest.raises(oprt.OprtError, match="nowhere"):
        ops.softmax(x, axis=1, backend="nowhere")


def test_threads_share_a_call_that_needs_gradients(device):
    def is_right(step):
        (x,) = leaves(device, (2 + step % 3,))
        found, expected = (
            torch.autograd.grad(elu(x, alpha=step / 8).sum(), x)[0] for elu in (ops.elu, F.elu)
        )
        return torch.allclose(found, expected)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, range(60)))


def test_no_tensor_waits_for_the_garbage_collector(device):
    jitted = oprt.jit(lambda x, w: ops.tanh(x @ w))
    for _ in range(2):
        watched, (x, w) = [], leaves(device, (3, 4), (4, 4))

        def watch(tensor, watched=watched):
            watched.append(weakref.ref(tensor))
            return tensor

        gc.collect(0)
        with torch.autograd.graph.saved_tensors_hooks(watch, lambda saved: saved):
            y = watch(jitted(x, w))
        assert len(watched) == 4
        del x, w, y
        assert [each() for each in watched] == [None] * 4


@pytest.mark.gpu
def test_gradients_on_one_stream_after_another():
    (x,), streams = leaves("cuda", (1024,)), [torch.cuda.Stream(), torch.cuda.Stream()]
    torch.cuda.synchronize()
    for step, stream in enumerate(streams * 3):
        with torch.cuda.stream(stream):
            late = x.detach().clone().requires_grad_()
            torch.cuda._sleep(10**7)
            late.detach().add_(step)
            found, expected = (
                torch.autograd.grad(mish(late), late, x.detach()) for mish in (ops.mish, F.mish)
            )
            torch.testing.assert_close(found, expected)
