"""Training convolutional networks in bfloat16: a batch norm with Mish, and timm's models."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F  # noqa: N812
from torch import nn

from .cases import Tensors
from .checking import widened
from .conv_models import NCHW, NHWC, stock
from .timing import Result, checked_race, compiled
from .workloads import WHOLE, Workload


@dataclass(frozen=True)
class NormAndMish:
    """Both ways through the backend, with the running statistics, in GPU time."""

    shape: tuple[int, ...]
    layout: Any = NHWC

    @property
    def work(self) -> str:
        return f"Batch norm + Mish, both ways, {self.shape}{', NCHW' * (self.layout is NCHW)}"

    def __call__(self, compilers: bool, device: str = "cuda") -> Iterator[Result]:
        torch.compiler.reset()
        x, dy = (self._draw(device) for _ in range(2))
        layers = {name: self._layers(device) for name in ("oprt", "eager", *[WHOLE] * compilers)}
        contenders = {}
        for name, own in layers.items():
            backend = "inductor" if name == WHOLE else name
            function = own if name == "eager" else compiled(own, backend=backend)
            contenders[name] = partial(_both_ways, function, x, dy)
        expected = _both_ways(self._layers(device).float(), *widened([x, dy]))
        times = checked_race(contenders, expected, eager=contenders["eager"](), calls=10)
        bar = 0.9 if compilers and self.layout is NHWC else None
        yield Result(self.work, times, WHOLE if compilers else "eager", bar)

    def _draw(self, device: str) -> torch.Tensor:
        x = torch.randn(self.shape, dtype=torch.bfloat16, device=device)
        return x.contiguous(memory_format=self.layout)

    def _layers(self, device: str) -> nn.Module:
        norm, ramp = nn.BatchNorm2d(self.shape[1]), torch.linspace(-1, 1, self.shape[1])
        norm.weight.data, norm.bias.data = ramp / 2 + 1, -ramp
        return nn.Sequential(norm, nn.Mish()).to(device, torch.bfloat16)


def _both_ways(layers: Any, x: torch.Tensor, dy: torch.Tensor) -> Any:
    y = layers(x := x.detach().requires_grad_())
    return y.detach(), *torch.autograd.grad(y, [x, *layers.parameters()], dy)


class Classifier(nn.Module):
    """Its loss. Every contender updates the running statistics, which no result depends on."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Any, labels: Any) -> Any:
        return F.cross_entropy(self.model(x).float(), labels)


def _make(*, images: tuple[int, ...], **config: Any) -> tuple[nn.Module, Tensors]:
    model, x = stock(**config), torch.randn(images).contiguous(memory_format=NHWC)
    return Classifier(model).to(memory_format=NHWC), [x, torch.randint(1000, images[:1])]


def training(title: str, batch: int, **config: Any) -> Workload:
    make = partial(_make, images=(batch, 3, 224, 224), **config)
    work = f"{title}, batch {batch}, both ways"
    return Workload(work, make, trains=True, peers=(WHOLE,), bar=1, memory_bar=1.05)


NORMS = [
    NormAndMish((256, 64, 56, 56)),
    NormAndMish((128, 144, 56, 56)),
    NormAndMish((256, 512, 28, 28)),
    NormAndMish((256, 672, 14, 14)),
    NormAndMish((256, 2048, 7, 7)),
    NormAndMish((256, 64, 56, 56), NCHW),
    NormAndMish((256, 1024, 14, 14), NCHW),
]
TRAINING = [
    training("ResNet-50 with Mish", 64, name="resnet50", act_layer=nn.Mish),
    training("EfficientNet-B0", 96, name="efficientnet_b0"),
    training("ConvNeXt-T", 96, name="convnext_tiny"),
]
