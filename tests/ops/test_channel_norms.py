"""Batch and group norm against torch's, in float64."""

import functools

import numpy as np
import pytest

import oprt
from oprt import ops

torch = pytest.importorskip("torch")
F = torch.nn.functional

NORMS = {
    "batch": (
        functools.partial(ops.batch_norm, training=True),
        lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True),
    ),
    "group": (functools.partial(ops.group_norm, groups=2), lambda x, *v: F.group_norm(x, 2, *v)),
    "instance": (
        lambda x, *vectors: ops.group_norm(x, *vectors, groups=x.shape[1]),
        lambda x, w, b: F.instance_norm(x, weight=w, bias=b),
    ),
}


def operands(shape, device, dtype=torch.float64, *, channels_last=False):
    generator = torch.Generator().manual_seed(0)
    x, *vectors = (torch.randn(s, generator=generator) for s in (shape, shape[1:2], shape[1:2]))
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x
    return [each.to(device, dtype) for each in (x, *vectors)]


def on_host(arrays):
    return [each.cpu().double().contiguous() for each in arrays]


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("name", NORMS)
def test_values_and_gradients_to_the_second_order(name, channels_last, device):
    ours, theirs = NORMS[name]
    arrays = operands((3, 6, 4, 5), device, channels_last=channels_last)

    def derivatives(norm, grad, sin, *arrays):
        first = grad(lambda *xs: sin(norm(*xs)).sum(), (0, 1, 2))
        second = grad(lambda *xs: sum((g * g).sum() for g in first(*xs)), (0, 1, 2))
        return norm(*arrays), *first(*arrays), *second(*arrays)

    def by_autograd(function, _):
        return lambda *xs: torch.autograd.grad(function(*xs), xs, create_graph=True)

    results = oprt.jit(functools.partial(derivatives, ours, oprt.grad, ops.sin))(*arrays)
    leaves = [each.clone().requires_grad_() for each in on_host(arrays)]
    expected = derivatives(theirs, by_autograd, torch.sin, *leaves)
    torch.testing.assert_close(on_host(results), list(expected), rtol=1e-9, atol=1e-9)
    assert results[0].stride() == arrays[0].stride()


def test_running_statistics_move_by_the_unbiased_variance(device):
    x, mean, variance = (torch.tensor(v, device=device) for v in ([[0.0], [4.0]], [0.0], [1.0]))
    y, *moved = ops.batch_norm(x, None, None, mean, variance, training=True, momentum=0.5)
    np.testing.assert_allclose(y.cpu(), [[-0.99999875], [0.99999875]], rtol=3e-7)
    assert [each.item() for each in (*moved, mean, variance)] == [1, 4.5, 0, 1]


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("name", NORMS)
def test_values_near_40000_do_not_cancel(name, channels_last, device):
    ours, theirs = NORMS[name]
    x, *vectors = operands((6, 8, 70, 90), device, torch.float32, channels_last=channels_last)
    arrays = x + 40_000, *vectors
    # float32 holds their mean only to 0.002.
    errors = (ours(*arrays).cpu() - theirs(*on_host(arrays))) / vectors[0].cpu()[:, None, None]
    assert errors.abs().max() < 0.003


@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 4, 0)])
def test_an_empty_batch_changes_nothing(shape, device):
    x, scale, bias = operands(shape, device)
    y, *moved = ops.batch_norm(x, scale, bias, scale, bias, training=True)
    assert y.shape == shape
    torch.testing.assert_close(moved, [scale, bias], rtol=0, atol=0)
    for norm, _ in NORMS.values():
        gradients = oprt.grad(lambda *xs, f=norm: f(*xs).sum(), (0, 1, 2))(x, scale, bias)
        assert not any(each.any() for each in gradients)


@pytest.mark.parametrize(
    ("op", "shapes", "attributes", "message"),
    [
        (ops.batch_norm, [(4,)], {"training": True}, r"needs x \(N, C, ...\), got \(4,\)"),
        (ops.batch_norm, [(2, 4)], {}, "needs both running_mean and running_var"),
        (ops.batch_norm, [(2, 4), 4, 4, 4], {"training": True}, "needs both"),
        (ops.batch_norm, [(1, 4, 1)], {"training": True}, "more than one value for each channel"),
        (ops.batch_norm, [(2, 4), 4, 4, 4, 3], {}, r"4 channels, but running_var has shape \(3,\)"),
        (ops.group_norm, [(2, 5, 4), 4], {"groups": 1}, "The channels are axis 1"),
        (ops.group_norm, [(2, 4, 3)], {"groups": 3}, "cannot split 4 channels into 3 groups"),
        (ops.group_norm, [(2, 4, 3)], {"groups": 0}, "into 0 groups"),
    ],
)
def test_bad_arguments_are_named(op, shapes, attributes, message):
    with pytest.raises(ValueError, match=message):
        op(*map(np.ones, shapes), **attributes)
