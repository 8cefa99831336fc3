"""A convolution with its bias and PSmish, against torch's convolution alone."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

import oprt
from oprt import ops

from .checking import widened
from .pointwise import PSMISH, psmish
from .timing import Result, checked_race, mean_of

F = torch.nn.functional


class Layer(NamedTuple):
    batch: int
    size: int
    channels: int
    filters: int
    kernel: int
    stride: int


@dataclass(frozen=True)
class ConvPsmish:
    layers: Sequence[Layer]
    work = "Conv + bias + PSmish"

    def __call__(self, compilers: bool, device: str = "cuda") -> Iterator[Result]:
        results = []
        for layer in self.layers:
            results.append(self.race(layer, device))
            yield results[-1]
        yield mean_of(self.work, results, 1.1)

    def race(self, layer: Layer, device: str) -> Result:
        def channels_last(count: int, size: int) -> torch.Tensor:
            shape = count, size, size, layer.channels
            return torch.randn(shape, dtype=torch.bfloat16, device=device).permute(0, 3, 1, 2)

        def fused(x: Any, w: Any, b: Any) -> Any:
            return ops.psmish(ops.conv(x, w, b, **how), alpha=PSMISH["alpha"], beta=PSMISH["beta"])

        x, w = channels_last(layer.batch, layer.size), channels_last(layer.filters, layer.kernel)
        w /= math.sqrt(w[0].numel())
        b = torch.randn(layer.filters, dtype=x.dtype, device=device)
        how: dict[str, Any] = {"stride": layer.stride, "padding": layer.kernel // 2}
        contenders = {
            "oprt": partial(oprt.jit(fused), x, w, b),
            "conv alone": partial(F.conv2d, x, w, **how),
        }
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            expected = psmish(F.conv2d(*widened([x, w, b]), **how))
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            times = checked_race(contenders, expected)
        return Result(f"{self.work}, {tuple(layer)}", times, "conv alone")


CONV_PSMISH = [
    ConvPsmish(
        [
            Layer(256, 56, 64, 64, 3, 1),
            Layer(256, 28, 128, 128, 3, 1),
            Layer(256, 14, 256, 256, 3, 1),
            Layer(256, 7, 512, 512, 3, 1),
            Layer(256, 56, 64, 256, 1, 1),
            Layer(256, 56, 128, 128, 3, 2),
            Layer(32, 76, 128, 256, 3, 1),
        ]
    )
]
