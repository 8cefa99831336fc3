"""A convolution of NCHW images, and then pointwise ops, pools, norms and reductions.

They are in the style of KernelBench's level 2. In float32 both sides use TF32, by torch's default.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F  # noqa: N812
from torch import bfloat16, float16, float32, nn
from torch.nn import Conv2d, Conv3d, ConvTranspose2d, ConvTranspose3d

from .cases import Function, Tensors
from .small_modules import groups
from .workloads import WHOLE, Workload


class Module(nn.Module):
    """`rest` takes this module, for its norm and its vectors, and the convolution's result."""

    def __init__(self, conv: Any, rest: Function, norm: Function) -> None:
        super().__init__()
        self.conv, self.rest, self.norm = conv, rest, norm(conv.out_channels)
        shape = conv.out_channels, *[1] * len(conv.stride)
        self.scale, self.shift = (nn.Parameter(torch.randn(shape)) for _ in range(2))

    def forward(self, x: Any) -> Any:
        return self.rest(self, self.conv(x))


def _make(
    kind: Any, layer: tuple[int, ...], *parts: Function, images: tuple[int, ...]
) -> tuple[nn.Module, Tensors]:
    """The factors are exact in TF32, which one contender may use where another does not."""
    conv = kind(images[1], *layer).bfloat16().float()
    return Module(conv, *parts), [torch.randn(images).bfloat16().float()]


def module(
    name: str,
    images: tuple[int, ...],
    kind: Any,
    layer: tuple[int, ...],
    dtype: torch.dtype,
    rest: Function,
    norm: Any = nn.Identity,
) -> Workload:
    """`layer` is the number of filters, their size, and any stride and padding."""
    work = f"{kind.__name__}{layer}, {name}, {images} {str(dtype).removeprefix('torch.')}"
    make = partial(_make, kind, layer, rest, norm, images=images)
    return Workload(work, make, dtype=dtype, peers=(WHOLE,), calls=10, bar=1.15)


def frozen_batch_norm(channels: int) -> nn.Module:
    norm = nn.BatchNorm2d(channels).eval()
    norm.running_mean.normal_(), norm.running_var.uniform_(0.5, 2)
    return norm


# fmt: off
MODULES = [
    module("ReLU, shift", (32, 64, 64, 64), Conv2d, (128, 3), float32,
           lambda m, y: F.relu(y) + m.shift),
    module("Mish twice", (32, 64, 96, 96), Conv2d, (128, 3), bfloat16,
           lambda m, y: F.mish(F.mish(y))),
    module("divide, LeakyReLU", (64, 8, 96, 96), Conv2d, (64, 3), float16,
           lambda m, y: F.leaky_relu(y / 2.0, 0.01)),
    module("Hardswish, MaxPool, Mish", (32, 64, 96, 96), Conv2d, (128, 3, 1, 1), float16,
           lambda m, y: F.mish(F.max_pool2d(F.hardswish(y - 0.5), 2))),
    module("minimum, tanh", (64, 16, 96, 96), Conv2d, (64, 3), bfloat16,
           lambda m, y: torch.tanh(y.min(1, keepdim=True).values)),
    module("GELU, global mean", (64, 3, 128, 128), Conv2d, (32, 5), float32,
           lambda m, y: F.adaptive_avg_pool2d(F.gelu(y), 1).flatten(1)),
    module("GroupNorm, scale, MaxPool, clamp", (64, 32, 66, 66), Conv2d, (64, 3), bfloat16,
           lambda m, y: F.max_pool2d(m.norm(y) * m.scale, 4).clamp(0, 1), groups(16)),
    module("InstanceNorm, divide", (32, 64, 64, 64), Conv2d, (128, 3), float32,
           lambda m, y: m.norm(y) / 2.0, nn.InstanceNorm2d),
    module("Mish, BatchNorm", (64, 64, 56, 56), Conv2d, (128, 3, 1, 1), bfloat16,
           lambda m, y: m.norm(y * torch.tanh(F.softplus(y))), nn.BatchNorm2d),
    module("frozen BatchNorm, SiLU", (128, 96, 28, 28), Conv2d, (384, 1), float16,
           lambda m, y: F.silu(m.norm(y)), frozen_batch_norm),
    module("shift, tanh", (32, 64, 48, 48), ConvTranspose2d, (64, 4, 2, 1), bfloat16,
           lambda m, y: torch.tanh(y - m.shift)),
    module("softmax, shift, sigmoid", (32, 64, 32, 32), ConvTranspose2d, (128, 4, 2, 1), float32,
           lambda m, y: torch.sigmoid((F.softmax(y, 1) + m.shift) * 2.0)),
    module("GELU, GroupNorm", (32, 64, 64, 64), ConvTranspose2d, (64, 3), float16,
           lambda m, y: m.norm(F.gelu(y)), groups(8)),
    module("MaxPool, Hardtanh, mean", (64, 64, 64, 64), ConvTranspose2d, (64, 3, 1, 1), bfloat16,
           lambda m, y: torch.tanh(F.hardtanh(F.max_pool2d(y, 2)).mean((2, 3), keepdim=True))),
    module("ReLU, GELU, sigmoid, shift", (16, 32, 16, 48, 48), Conv3d, (64, 3), float16,
           lambda m, y: torch.sigmoid(F.gelu(F.relu(y))) + m.shift),
    module("softmax, MaxPool", (64, 3, 16, 32, 32), Conv3d, (16, 3), float32,
           lambda m, y: F.max_pool3d(F.softmax(y, 1), 2)),
    module("GroupNorm, mean", (32, 8, 20, 32, 32), Conv3d, (24, 3), bfloat16,
           lambda m, y: F.relu(m.norm(y)).mean((1, 2, 3, 4)), groups(8)),
    module("BatchNorm, AvgPool", (8, 16, 16, 24, 24), ConvTranspose3d, (32, 3, 2, 1), float32,
           lambda m, y: F.avg_pool3d(m.norm(y), 2), nn.BatchNorm3d),
    module("LayerNorm, GELU", (8, 32, 8, 32, 32), ConvTranspose3d, (64, 4, 2, 1), bfloat16,
           lambda m, y: F.gelu(F.layer_norm(y, y.shape[-1:]))),
    module("logsumexp, Hardswish", (16, 16, 16, 32, 32), ConvTranspose3d, (16, 3, 2, 1), float16,
           lambda m, y: F.hardswish(torch.logsumexp(y, 1, keepdim=True))),
]
# fmt: on
