"""A Linear, and then pointwise ops, reductions and norms, in the style of KernelBench's level 2."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F  # noqa: N812
from torch import bfloat16, float32, nn

from .cases import Function, Tensors
from .workloads import WHOLE, Workload


class Module(nn.Module):
    """`rest` takes this module, for its norm and its vectors, and the Linear's result."""

    def __init__(self, inputs: int, outputs: int, rest: Function, norm: Function) -> None:
        super().__init__()
        self.linear, self.rest, self.norm = nn.Linear(inputs, outputs), rest, norm(outputs)
        self.scale, self.shift = (nn.Parameter(torch.randn(outputs)) for _ in range(2))

    def forward(self, x: Any) -> Any:
        return self.rest(self, self.linear(x))


def _make(*parts: Function, shape: tuple[int, ...], outputs: int) -> tuple[nn.Module, Tensors]:
    return Module(shape[-1], outputs, *parts), [torch.randn(shape)]


def module(
    name: str, sizes: tuple[int, ...], dtype: torch.dtype, rest: Function, norm: Any = nn.Identity
) -> Workload:
    """`sizes` is the input's shape, and then the Linear's number of outputs."""
    work = f"Linear, {name}, {sizes} {str(dtype).removeprefix('torch.')}"
    make = partial(_make, rest, norm, shape=sizes[:-1], outputs=sizes[-1])
    return Workload(work, make, dtype=dtype, peers=(WHOLE,), calls=20, bar=1.05)


def groups(count: int) -> Callable[[int], nn.Module]:
    return partial(nn.GroupNorm, count)


def frozen_batch_norm(width: int) -> nn.Module:
    norm = nn.BatchNorm1d(width).eval()
    norm.running_mean.normal_(), norm.running_var.uniform_(0.5, 2)
    return norm


# fmt: off
MODULES = [
    module("scale, LeakyReLU", (1024, 4096, 4096), float32,
           lambda m, y: F.leaky_relu(y * 2.0, 0.1)),
    module("Swish, divide, clamp, tanh", (8192, 1024, 4096), bfloat16,
           lambda m, y: torch.tanh(torch.clamp(y * torch.sigmoid(y) / 2.0, -1.0, 1.0))),
    module("Mish twice", (4096, 2048, 2048), bfloat16,
           lambda m, y: F.mish(F.mish(y))),
    module("sigmoid, scale, residual", (128, 1024, 512), float32,
           lambda m, y: torch.sigmoid(y) * m.scale + y),
    module("shift, Hardtanh, GELU", (3000, 768, 1000), bfloat16,
           lambda m, y: F.gelu(F.hardtanh(y + m.shift, -2.0, 2.0))),
    module("sigmoid, sum", (2048, 2048, 8192), bfloat16,
           lambda m, y: torch.sigmoid(y).sum(1, keepdim=True)),
    module("scale, clamp, logsumexp, Mish", (1024, 1024, 4096), float32,
           lambda m, y: F.mish(torch.logsumexp(torch.clamp(y * 4.0, -10, 10), 1, keepdim=True))),
    module("GELU, softmax", (4096, 1024, 8192), bfloat16,
           lambda m, y: F.softmax(F.gelu(y), 1)),
    module("subtract the maximum, ELU", (16384, 256, 1000), float32,
           lambda m, y: F.elu(y - y.max(1, keepdim=True).values)),
    module("subtract the mean of each column, ReLU", (8192, 512, 2048), bfloat16,
           lambda m, y: F.relu(y - y.mean(0)) * m.scale),
    module("GroupNorm, Hardtanh", (1024, 2048, 8192), float32,
           lambda m, y: F.hardtanh(m.norm(y), -2.0, 2.0), groups(16)),
    module("GroupNorm, Swish, scale, Swish", (8192, 1024, 4096), bfloat16,
           lambda m, y: F.silu(F.silu(m.norm(y)) * m.scale), groups(256)),
    module("GroupNorm, minimum", (2048, 512, 1536), float32,
           lambda m, y: m.norm(y).min(1, keepdim=True).values, groups(32)),
    module("Swish, shift, GroupNorm", (32768, 512, 1024), bfloat16,
           lambda m, y: m.norm(y * torch.sigmoid(y) + m.shift), groups(64)),
    module("scale, BatchNorm", (4096, 1024, 2048), float32,
           lambda m, y: m.norm(y * m.scale), nn.BatchNorm1d),
    module("BatchNorm, GELU, ReLU", (16384, 2048, 2048), bfloat16,
           lambda m, y: F.relu(F.gelu(m.norm(y))), nn.BatchNorm1d),
    module("BatchNorm, scale, softmax", (512, 1024, 3000), float32,
           lambda m, y: F.softmax(m.norm(y) * m.scale, 1), nn.BatchNorm1d),
    module("frozen BatchNorm, divide, Swish", (8192, 2048, 1024), bfloat16,
           lambda m, y: F.silu(m.norm(y) / 1.5), frozen_batch_norm),
    module("InstanceNorm, residual, multiply", (16, 128, 1024, 2048), float32,
           lambda m, y: (F.instance_norm(y) + y) * y),
    module("InstanceNorm over time, LeakyReLU, mean", (32, 1000, 512, 768), bfloat16,
           lambda m, y: F.leaky_relu(m.norm(y.transpose(1, 2))).mean(2),
           partial(nn.InstanceNorm1d, affine=True)),
]
# fmt: on
