"""A linear layer with its cross-entropy, against the three matmuls that it cannot avoid."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import oprt
from oprt import ops

from .cases import Function
from .checking import both_ways
from .timing import Result, checked_race, peak_mebibytes

F = torch.nn.functional


def three_matmuls(x: Any, w: Any) -> Any:
    logits = x @ w.T
    return logits @ w, logits.T @ x


def soft_capped(logits: Any) -> Any:
    return 30 * ops.tanh(logits / 30)


@dataclass(frozen=True)
class LinearLoss:
    rows: int
    width: int
    classes: int
    bar: float | None = 1.12
    is_capped: bool = False

    @property
    def work(self) -> str:
        sizes = f"{self.rows} x {self.width} x {self.classes}"
        return f"Linear + cross-entropy both ways, {sizes}{', soft-capped' * self.is_capped}"

    def __call__(self, compilers: bool, device: str = "cuda") -> Iterator[Result]:
        x = torch.randn(self.rows, self.width, dtype=torch.bfloat16, device=device)
        w = torch.randn(self.classes, self.width, dtype=x.dtype, device=device) / self.width**0.5
        labels = torch.randint(self.classes, (self.rows,), device=device)
        labels[::16] = -100
        loss = partial(ops.linear_cross_entropy, logits=soft_capped if self.is_capped else None)
        jitted = partial(oprt.jit(oprt.value_and_grad(loss, (0, 1))), x, w, labels)
        routes: dict[str, Function] = {
            "jit": lambda: (lambda value, gradients: (value, *gradients))(*jitted()),
            "autograd": partial(both_ways, lambda x, w: loss(x, w, labels), None, x, w),
        }
        expected = self.reference(x.float(), w.float(), labels)
        eager = self.reference(x, w, labels)
        for name, ours in routes.items():
            contenders = {"oprt": ours, "matmuls": partial(three_matmuls, x, w)}
            times = checked_race(contenders, expected, eager=eager, calls=2, rounds=5)
            yield Result(f"{self.work}, {name}", times, "matmuls", self.bar)
        gradients = (x.numel() + w.numel()) * (x.itemsize + 4) / 2**20  # And their float32 sums.
        sizes = {"oprt": peak_mebibytes(routes["jit"]), "1 GiB and gradients": 1024 + gradients}
        yield Result(f"{self.work}, memory", sizes, "1 GiB and gradients", 1, "MiB")

    def reference(self, x: Any, w: Any, labels: Any) -> Any:
        def loss(x: Any, w: Any) -> Any:
            logits = F.linear(x, w).float()
            return F.cross_entropy(30 * (logits / 30).tanh() if self.is_capped else logits, labels)

        return [each.detach() for each in both_ways(loss, None, x, w)]


LINEAR_LOSS = [
    LinearLoss(8192, 4096, 128_256),
    LinearLoss(16384, 2048, 32_000),
    LinearLoss(16384, 768, 50_257, bar=None),
    LinearLoss(4096, 2304, 256_000, bar=None, is_capped=True),
]
