"""Inference in float16 with timm's convolutional networks, unchanged, and with a U-Net."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F  # noqa: N812
from torch import nn

from .cases import Function, Tensors
from .workloads import WHOLE, FirstCall, Workload

NCHW, NHWC = torch.contiguous_format, torch.channels_last


def stock(*, name: str, **config: Any) -> Any:
    import timm

    return timm.create_model(name, **config)


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256), classes: int = 8) -> None:
        super().__init__()
        narrow, wide = widths[-2::-1], widths[:0:-1]
        self.down = nn.ModuleList(map(self._block, (3, *widths), widths))
        self.widen = nn.ModuleList(
            map(partial(nn.ConvTranspose2d, kernel_size=2, stride=2), wide, narrow)
        )
        self.up = nn.ModuleList(map(self._block, wide, narrow))
        self.head = nn.Conv2d(widths[0], classes, 1)

    @staticmethod
    def _block(inputs: int, outputs: int) -> nn.Module:
        layers = []
        for each in inputs, outputs:
            layers += (
                nn.Conv2d(each, outputs, 3, 1, 1, bias=False),
                nn.BatchNorm2d(outputs),
                nn.ReLU(),
            )
        return nn.Sequential(*layers)

    def forward(self, x: Any) -> Any:
        skipped = []
        for block in self.down[:-1]:
            skipped.append(block(x))
            x = F.max_pool2d(skipped[-1], 2)
        x = self.down[-1](x)
        for widen, block in zip(self.widen, self.up, strict=True):
            x = block(torch.cat([skipped.pop(), widen(x)], 1))
        return self.head(x)


def _make(
    build: Function, layout: Any, *, images: tuple[int, ...], **config: Any
) -> tuple[nn.Module, Tensors]:
    """The norms get the statistics of some images, or a deep model's values would die out."""
    model, x = build(**config), torch.randn(images)
    for norm in (each for each in model.modules() if isinstance(each, nn.BatchNorm2d)):
        norm.momentum = 0.9
        nn.init.uniform_(norm.weight, 0.25, 0.75)
    with torch.no_grad():
        model(x[:8])
    return model.eval().to(memory_format=layout), [x.contiguous(memory_format=layout)]


def inference(
    title: str, build: Function, batch: int, layout: Any, bar: float | None = None, **config: Any
) -> Workload:
    work = f"{title}, batch {batch}{', NCHW' * (layout is NCHW)}, inference"
    make = partial(_make, build, layout, images=(batch, 3, 224, 224), **config)
    return Workload(work, make, dtype=torch.float16, peers=(WHOLE,), bar=bar)


INFERENCE = [
    inference("ResNet-50", stock, 128, NHWC, 0.8, name="resnet50"),
    inference("ResNet-50 with Mish", stock, 128, NHWC, 0.8, name="resnet50", act_layer=nn.Mish),
]
FIRST_CALLS = [FirstCall(INFERENCE[0])]
UNTUNED = [
    inference("ResNet-50", stock, 128, NCHW, name="resnet50"),
    inference("MobileNetV3", stock, 128, NHWC, name="mobilenetv3_large_100"),
    inference("U-Net", UNet, 16, NCHW),
]
