"""torch.nn's attention and encoder layers, which take other paths at inference."""

import pytest
import torch
from torch import nn

from tests.torch_backend.support import compiled, left_to_torch


def masks(kinds, device):
    padding = torch.arange(5, device=device) >= torch.tensor([[5], [3]], device=device)
    future = torch.ones(5, 5, dtype=torch.bool, device=device).triu(1)
    return (future if "future" in kinds else None), (padding if "padding" in kinds else None)


def check(layer, *args, **kwargs):
    with torch.no_grad():
        for parameter in layer.eval().parameters():
            parameter.normal_(std=0.3)
        found, expected = (each(*args, **kwargs) for each in (compiled(layer), layer))
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)
        assert left_to_torch(layer, *args, **kwargs) == []


@pytest.mark.parametrize(
    ("activation", "norm_first", "kinds"),
    [("relu", False, ""), ("gelu", True, "padding"), ("relu", True, "future, padding")],
)
def test_an_encoder_layer(device, activation, norm_first, kinds):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(16, 2, 24, 0.1, activation, 1e-5, True, norm_first)
    check(layer.to(device), torch.randn(2, 5, 16, device=device), *masks(kinds, device))


@pytest.mark.parametrize(
    ("needs_weights", "averages", "kinds"),
    [(False, True, ""), (True, True, "padding"), (True, False, "future")],
)
def test_self_attention(device, needs_weights, averages, kinds):
    torch.manual_seed(0)
    layer = nn.MultiheadAttention(16, 2, batch_first=True, device=device)
    x, (future, padding) = torch.randn(2, 5, 16, device=device), masks(kinds, device)
    check(layer, x, x, x, padding, needs_weights, future, averages)
