"""torch.nn's layers through the backend, against eager torch."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch import nn

from tests.torch_backend.judging import assert_like_eager, shaken, skip_unless_wanted
from tests.torch_backend.layers import LAYERS, MIXED, Function
from tests.torch_backend.support import compiled, left_to_torch

EVERY = MIXED | {name: ([], *case) for name, case in LAYERS.items()}
QUICK = sorted(EVERY)[::4]
NARROW = [name for name in LAYERS if any(word in name for word in ("norm", "attention", "layer"))]


def check(name, dtype, device):
    left, layer, *args = EVERY[name]
    torch.manual_seed(0)
    module = shaken(copy.deepcopy(layer)) if isinstance(layer, nn.Module) else Function(layer)
    report = assert_like_eager(module, args, {}, dtype, device)
    assert [step.name for step in report.left_to_torch] == left


@pytest.mark.parametrize("name", EVERY)
def test_a_layer_has_eagers_results_gradients_and_buffers(name, device):
    skip_unless_wanted(device, is_quick=name in QUICK)
    check(name, torch.float32, device)


@pytest.mark.parametrize("name", [*NARROW, "cross entropy", "embedding with padding", "baddbmm"])
def test_a_bfloat16_layer_is_as_close_to_float64_as_eagers(name, device):
    skip_unless_wanted(device, is_quick=name == "group norm")
    check(name, torch.bfloat16, device)


def test_batch_norm_tracks_the_unbiased_variance(device):
    norm = nn.BatchNorm1d(1, momentum=0.5, device=device)
    y = compiled(norm)(torch.tensor([[0.0], [4.0]], device=device))
    assert y.flatten().tolist() == pytest.approx([-0.99999875, 0.99999875], abs=2e-7)
    assert [x.item() for x in norm.buffers()] == [1, 4.5, 1]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_large_mean_does_not_cancel_the_variance(layout, device):
    def norms(x):
        return F.batch_norm(x, None, None, training=True), F.group_norm(x, 2)

    torch.manual_seed(0)
    x = (40_000 + torch.randn(8, 4, 9, 9, device=device)).contiguous(memory_format=layout)
    for ours, exact in zip(compiled(norms)(x), norms(x.double()), strict=True):
        torch.testing.assert_close(ours.double(), exact, atol=2**-8, rtol=0)  # The mean's spacing.


def test_binary_cross_entropy_is_finite_at_certainty(device):
    p = torch.tensor([0.0, 1.0, 0.0, 1.0], device=device, requires_grad=True)
    target = torch.tensor([0.0, 1.0, 1.0, 0.0], device=device)
    loss = compiled(nn.BCELoss(reduction="none"))(p, target)
    assert loss.tolist() == [0, 0, 100, 100]
    assert torch.autograd.grad(loss.sum(), p)[0].tolist() == pytest.approx([0, 0, -1e12, 1e12])


def test_each_write_to_a_repeated_index_gets_the_gradient(device):
    values = torch.tensor([1.0, 2.0, 3.0], device=device, requires_grad=True)
    index = torch.tensor([1, 1, 0], device=device)
    y = compiled(lambda v, i: v.new_zeros(3).scatter(0, i, v))(values, index)
    assert y.tolist() in ([3, 1, 0], [3, 2, 0])
    assert torch.autograd.grad(y, values, values.detach())[0].tolist() == [2, 2, 1]


@pytest.mark.parametrize(("kind", "shared"), [(nn.Dropout, 1), (nn.Dropout2d, 16)])
def test_dropout_follows_the_seed_in_both_passes(kind, shared, device):
    layer = compiled(kind(0.75))
    x = torch.ones(64, 64, 4, 4, device=device, requires_grad=True)
    torch.manual_seed(1)
    first, second = layer(x), layer(x)
    torch.manual_seed(1)
    assert torch.equal(layer(x), first)
    assert not torch.equal(second, first)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)
    assert first.unique().tolist() == [0, 4]
    assert first.mean().item() == pytest.approx(1, abs=0.15)
    assert first.view(-1, shared).unique(dim=0).shape == (2, shared)


def test_attentions_dropout_drops_the_same_weights_in_both_passes(device):
    q = torch.zeros(8, 4, 16, 16, device=device)
    v = torch.eye(16, device=device).repeat(8, 4, 1, 1).requires_grad_()
    weights = compiled(lambda q, v: F.scaled_dot_product_attention(q, q, v, dropout_p=0.5))(q, v)
    assert weights.unique().tolist() == [0, 1 / 8]
    assert torch.equal(torch.autograd.grad(weights, v, v.detach())[0], weights.mT)


SAMPLERS = {  # With the mean and the variance.
    "rand": (lambda x: torch.rand(x.shape, device=x.device), 1 / 2, 1 / 12),
    "uniform_": (lambda x: torch.empty_like(x).uniform_(-1, 5), 2, 3),
    "randn_like": (torch.randn_like, 0, 1),
    "normal_": (lambda x: torch.empty_like(x).normal_(3, 2), 3, 4),
    "bernoulli": (lambda x: torch.bernoulli(x.sigmoid()), 1 / 2, 1 / 4),
    "bernoulli_": (lambda x: torch.empty_like(x).bernoulli_(0.2), 0.2, 0.16),
    "alpha dropout": (nn.AlphaDropout(0.3), 0, 1),
    "feature alpha dropout": (nn.FeatureAlphaDropout(0.3), 0, 1),
}


def test_samples_have_their_moments_and_are_independent(device):
    def draw(x):
        return torch.stack([sample(x) for sample, *_ in [*SAMPLERS.values(), SAMPLERS["rand"]]])

    torch.manual_seed(0)
    x = torch.randn(128, 128, 2, device=device)
    assert left_to_torch(draw, x) == []
    samples = compiled(draw)(x).flatten(1)
    for (name, (_, mean, variance)), drawn in zip(SAMPLERS.items(), samples, strict=False):
        assert drawn.mean().item() == pytest.approx(mean, abs=0.05 * math.sqrt(variance)), name
        assert drawn.var().item() == pytest.approx(variance, rel=0.05), name
    assert samples[[0, 1, 2, 3, 5, -1]].corrcoef().triu(1).abs().max() < 0.05
