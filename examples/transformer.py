"""A small PyTorch transformer with an activation of our own, trained beside its plain twin.

python examples/transformer.py
"""

import copy
from typing import Any

import torch
import torch.nn.functional as F  # noqa: N812
from torch import nn

import oprt
import oprt.torch
from oprt import ops

SYMBOLS, LENGTH, WIDTH, HEADS = 16, 12, 64, 4


@oprt.define_op("Serf")
def serf(x: oprt.Value) -> Any:
    return x * ops.erf(ops.softplus(x))


class PlainSerfLinear(nn.Linear):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        z = super().forward(x)
        return z * torch.erf(F.softplus(z))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2))
        self.attention = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)
        self.up: nn.Linear = PlainSerfLinear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.attention(*[self.norms[0](x)] * 3, need_weights=False)[0]
        return x + self.down(self.up(self.norms[1](x)))


class Reverser(nn.Module):
    """Learns to give a string of symbols backwards."""

    def __init__(self) -> None:
        super().__init__()
        self.symbols = nn.Embedding(SYMBOLS, WIDTH)
        self.places = nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, SYMBOLS)

    def forward(self, strings: torch.Tensor) -> torch.Tensor:
        return self.head(self.blocks(self.symbols(strings) + self.places))


def with_oprt(plain: Reverser) -> Reverser:
    model = copy.deepcopy(plain)
    for block in model.blocks:
        block.up = oprt.torch.FusedLinear(WIDTH, 4 * WIDTH, activation=serf)
    model.load_state_dict(plain.state_dict())
    return model


def train(model: nn.Module, steps: int, device: str) -> list[float]:
    optimizer = torch.optim.AdamW(model.to(device).parameters(), 2e-3)
    data, losses = torch.Generator().manual_seed(1), []
    for _ in range(steps):
        strings = torch.randint(SYMBOLS, (32, LENGTH), generator=data).to(device)
        loss = F.cross_entropy(model(strings).mT, strings.flip(1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def compare(steps: int, device: str) -> tuple[list[float], list[float]]:
    torch.manual_seed(0)
    plain = Reverser()
    return train(with_oprt(plain), steps, device), train(plain, steps, device)


if __name__ == "__main__":
    ours, theirs = compare(100, "cuda" if torch.cuda.is_available() else "cpu")
    for step in range(0, 100, 10):
        print(f"step {step:3}: loss {ours[step]:.4f} with oprt, {theirs[step]:.4f} without")
