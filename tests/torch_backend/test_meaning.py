"""A compiled function does as in eager mode: its results, aliases, writes and gradients."""

import pytest
import torch
from torch.nn import functional as F  # noqa: N812

from tests.torch_backend.support import assert_as_eager, compiled, left_to_torch, report

CASES = {}


def case(programs=1):
    """A function of x and y, both (4, 6), and the number of oprt programs that it must take."""

    def add(function):
        CASES[function.__name__] = function, programs
        return function

    return add


def in_torch(x):
    return x.cummax(0).values


@case()
def views_of_inputs_and_of_results(x, y):
    z = x * y
    return x[1:].t(), z, z[:, ::2], z.view(2, 12)[1], z.detach(), x, x.clone()


@case()
def one_value_twice(x, y):
    return x + y, x + y


@case()
def strides(x, y):
    image = x.view(2, 3, 2, 2).contiguous(memory_format=torch.channels_last)
    return image.relu(), x.t() + 1, (x.t() * y.t()).contiguous(), x[:1].t() * 2


@case()
def promotion(x, y):
    x, y = x.detach(), y.detach()
    return x.bfloat16() / y.sum().float(), x.long() * 0.5, (x > 0) + 1, x.half() + y.bfloat16()


@case()
def writes_through_views(x, y):
    z = x * 2
    row, column = z[1], z.t()[2]
    row += y[0]
    column.mul_(3)
    z[2:, :2] = y[:2, 4:]
    z.view(-1)[::5].zero_()
    first = z[:, :3]
    z[:, 2:].sub_(1)
    return z, first * row[:3]


@case()
def a_constant_that_is_written(x, y):
    mask = torch.zeros(4, 6, device=x.device, dtype=x.dtype)
    before = mask + x
    mask[1:3] = y[:2]
    return before, mask * x


@case()
def a_write_to_torchs_result(x, y):
    z = in_torch(x)
    view = z[1:]
    z.relu_()
    return view, z * y


@case(programs=2)
def torch_writes_our_result(x, y):
    z = (x * y).tanh() + 1
    w = z + 2
    z.as_strided((2, 2), (1, 2)).mul_(3)
    return z * y, w


@case(programs=2)
def a_write_in_a_later_program(x, y):
    z = x + y
    view = z[:2]
    z += in_torch(view * 2).sum(0)
    return view, z


@case(programs=2)
def branches_share_their_programs(x, y):
    first = in_torch(x.sin()).cos()
    second = in_torch(y.exp()).tanh()
    return first + second


@case()
def helpers_split_nothing(x, y):
    steps = torch.arange(6, device=x.device)
    mask = (steps[None] <= steps[:4, None]).to(x.dtype)
    shift = torch.tensor([1.0, 2, 3, 4, 5, 6], device=x.device)
    z = in_torch(x) * mask + torch.full((6,), 2.0, device=x.device)
    return (
        z * torch.tensor(0.5)
        + shift * torch.tensor(2, device=x.device, dtype=x.dtype)
        + y * in_torch(mask)
    )


@case()
def no_grad_inside(x, y):
    with torch.no_grad():
        scale, view, theirs = (x * y).sum(), y[0], in_torch(y)
    return x * scale + view + theirs, scale


@case()
def a_gradient_that_stays_none(x, y):
    return x * y.detach(), y > 0


@case()
def steps_have_a_gradient_of_zero(x, y):
    return x.floor() + x.ceil() + x.trunc() + x.round(), y.sign() + y.div(
        0.3, rounding_mode="floor"
    )


@case()
def enable_grad_inside(x, y):
    with torch.no_grad():
        z = x * 2
        with torch.enable_grad():
            return z * y, z


@case(programs=2)
def a_write_that_autograd_does_not_see(x, y):
    z = x + y
    with torch.no_grad():
        z.clamp_(-1, 1)
    return z * y


@case(programs=2)
def a_write_through_detach(x, y):
    z = x + y
    z.detach().mul_(2)
    return z * y


@torch.library.custom_op("oprt_tests::increment", mutates_args=["x"])
def increment(x: torch.Tensor) -> None:
    x.add_(1)


@case()
def later_writes_under_other_names(x, y):
    first, second, third = x * 2, y.detach() * 2, y.detach() * 3
    z = (first + 1).sin() + (x + second).sin() + (x + third).sin()
    first.diagonal().mul_(2)
    second.data.mul_(2)
    increment(third)
    return z, first, second, third


@case(programs=2)
def a_tensor_that_needs_gradients_only_later(x, y):
    z = y.detach() * 2
    theirs = z.diagonal().lgamma()
    z[0, :4] = x[0, :4] * theirs
    return z


@case(programs=2)
def a_write_under_a_view_of_torchs(x, y):
    z = x * 2
    diagonal = z.diagonal()
    z += y
    return diagonal * 3


@case(programs=2)
def a_write_to_an_expanded_tensor(x, y):
    z = x.detach()[0].clone().as_strided((4, 6), (0, 1))
    z[::2].zero_()
    return z + 1


@case(programs=2)
def one_of_several_results_is_watched_or_reformed(x, y):
    largest, (first, _) = x.max(0)[0], y.chunk(2)
    before = largest * 2
    if x.requires_grad:
        largest.register_hook(lambda dy: dy * 5)
    return before + largest, x.detach().min(0)[0].unsqueeze_(0) * first


@case()
def sizes_that_change_under_another_name(x, y):
    z = x + y
    before = in_torch(z * 2) + z
    return before, z.contiguous().t_().sin().cos()


@case(programs=2)
def sizes_that_change_in_place(x, y):
    z = x.sin() + y
    z.t_()
    z.unsqueeze_(0)
    return (z * 2).cos()


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.round()

    @staticmethod
    def backward(context, dy):
        return 3 * dy


@case(programs=2)
def an_autograd_function(x, y):
    return StraightThrough.apply(x * 4) * y


@case(programs=2)
def vmap_inside(x, y):
    weights = y.sin()
    return torch.vmap(lambda row: row * weights[0].exp())(x) + 1


@case(programs=2)
def a_graph_break(x, y):
    z = x * y
    if z.sum() > -1e9:
        z = z.sin()
    return z


@case(programs=2)
def other_dtypes(x, y):
    small = (x.abs() * 20).to(torch.uint8)
    return torch.view_as_real(torch.complex(x, y) ** 2).sum(-1) + small.t().float().t()


@case()
def nothing(x, y):
    return x[:0] * y[:0], x[:, :0].sum(1)


@case()
def dropout_that_is_off(x, y):
    return F.dropout(x, 0.5, training=False), F.dropout(y, 0.0) + 1


@pytest.mark.parametrize("needs_gradients", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_as_in_eager_mode(device, name, needs_gradients):
    function, programs = CASES[name]
    torch.manual_seed(0)
    inputs = [torch.randn(4, 6, device=device, requires_grad=needs_gradients) for _ in "xy"]
    assert_as_eager(function, *inputs)
    if needs_gradients:
        assert len(report(function, *inputs).programs) == programs


def shift_and_scale(cache, step, x):
    cache[1:].mul_(2)
    old = cache + x
    cache[0] = x[0]
    step += 1
    return old * step, cache[0]


def test_changed_inputs(device):
    cache, x = torch.randn(4, 6, device=device), torch.randn(4, 6, device=device)
    inputs = cache.t().contiguous().t(), torch.tensor(3, device=device), x
    assert_as_eager(shift_and_scale, *inputs)
    assert left_to_torch(shift_and_scale, *inputs) == []


def test_a_changed_input_that_autograd_follows(device):
    def outer(inner, x, y):
        z = x + 1
        return inner(z, y), z

    def inner(z, y):
        w = (z + y).sin()
        z[1].add_(y[0])
        return w

    x, y = (torch.randn(4, 6, device=device, requires_grad=True) for _ in "xy")
    found, expected = (
        [*(results := outer(each, x, y)), *torch.autograd.grad(sum(results).square().sum(), (x, y))]
        for each in (compiled(inner), inner)
    )
    torch.testing.assert_close(found, expected)


def test_inputs_that_come_to_share_memory(device):
    def function(x, y):
        x.add_(1)
        return y * 2

    fast, whole = compiled(function), torch.zeros(4, device=device)
    assert fast(whole[:2], whole[2:]).tolist() == [0, 0]
    with pytest.warns(UserWarning, match="shares memory"):
        assert fast(whole[:2], whole[1:3]).tolist() == [4, 0]
    assert whole.tolist() == [2, 2, 0, 0]


def test_autograd_notices_a_write(device):
    x = torch.ones(3, device=device)
    y = torch.ones(3, device=device, requires_grad=True) * x
    compiled(lambda x: x.add_(1))(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_buffers_change_once_for_each_call_before_one_backward_pass(device):
    def run(wrap):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(6, 5), torch.nn.BatchNorm1d(5)).to(device)
        function, x = wrap(model), torch.randn(2, 8, 6, device=device)
        (function(x[0]).sin() + function(x[1]).cos()).sum().backward()
        return model.state_dict(), [each.grad for each in model.parameters()]

    torch.testing.assert_close(run(compiled), run(lambda model: model), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("is_outside", [False, True])
def test_autocast(device, is_outside):
    def function(x, w):
        with torch.autocast(device, torch.bfloat16, enabled=True):
            y = F.linear(x, w)
            with torch.autocast(device, enabled=False):
                wide = x @ w.t()
            convolved = F.conv1d(x[None], w[:, :4, None], w[:, 0])
            theirs = torch.addbmm(x[:, :4], x[None], w.t()[None])
            formula = torch.inner(x, w)
        return y, wide, convolved, theirs, formula, x @ x.t() * 2, F.mse_loss(y.float(), wide)

    x, w = (torch.randn(4, 6, device=device).round().requires_grad_() for _ in "xw")
    with torch.autocast(device, torch.bfloat16, enabled=is_outside):
        assert_as_eager(function, x, w, atol=0.05, rtol=0.02)


def test_state_that_a_graph_leaves_changed(device):
    def function(x):
        y = x * 2
        torch.set_grad_enabled(False)
        return y, x * 3

    with torch.enable_grad():
        results = compiled(function)(torch.ones(2, device=device, requires_grad=True))
        assert ([y.requires_grad for y in results], torch.is_grad_enabled()) == (
            [True, False],
            False,
        )


@pytest.mark.parametrize("is_outside", [False, True])
def test_inference_mode(device, is_outside):
    @torch.inference_mode()
    def function(x, w):
        return in_torch(x @ w).relu_()

    x, w = (torch.randn(4, 4, device=device, requires_grad=True) for _ in "xw")
    with torch.inference_mode(is_outside):
        assert_as_eager(function, x, w)


def test_a_second_derivative_is_refused(device):
    x = torch.ones(3, device=device, requires_grad=True)
    with pytest.raises(ValueError, match="no second derivative"):
        torch.autograd.grad(compiled(lambda x: x.sin())(x).sum(), x, create_graph=True)


def test_backward_twice_and_from_some_results(device):
    x, y = (torch.full((3,), 2.0, device=device, requires_grad=True) for _ in "xy")
    first, second = compiled(lambda x, y: ((x @ y).square(), y.square()))(x, y)
    second.sum().backward(retain_graph=True)
    assert (x.grad, y.grad.tolist()) == (None, [4] * 3)
    for _ in range(2):
        first.backward(retain_graph=True)
    assert x.grad.tolist() == [96] * 3


@pytest.mark.parametrize(
    "after",
    [
        torch.sgn,
        lambda y: (torch.complex(y.detach(), y).conj() * 3j).real,
        lambda y: F.embedding(torch.tensor([1, 1], device=y.device), y, sparse=True),
    ],
    ids=["zero", "negated", "sparse"],
)
def test_a_cotangent_that_is_not_in_plain_memory(device, after):
    x = torch.randn(4, 6, device=device, requires_grad=True)
    results = [after(each(x)).sum() for each in (compiled(lambda x: x * 2), lambda x: x * 2)]
    torch.testing.assert_close(*(torch.autograd.grad(y, x)[0].to_dense() for y in results))


def test_an_input_from_inference_mode(device):
    with torch.inference_mode():
        shift = torch.ones(3, device=device)
    x = torch.zeros(3, device=device, requires_grad=True)
    compiled(lambda x: (x + shift).sin())(x).sum().backward()
    torch.testing.assert_close(x.grad, shift.cos())


def test_a_gradient_lies_as_its_parameter(device):
    w = torch.randn(6, 4, device=device).t().requires_grad_()
    loss = compiled(lambda w: (w.contiguous() ** 2).sum())(w)
    assert torch.autograd.grad(loss, w)[0].stride() == w.stride()
