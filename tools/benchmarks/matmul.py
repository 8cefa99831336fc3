"""Linear layers in bfloat16, under sustained load."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F  # noqa: N812

from oprt import ops

from .timing import Result, checked_race

SHAPES = [(16384, 768, 3072), (8192, 1024, 4096), (4096, 4096, 16384), (32768, 384, 1536)]


def layer(m: int, k: int, n: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """x [M, K], w [N, K] and b [N], scaled so that the product is about standard normal."""
    normal = partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    return normal(m, k), normal(n, k) / k**0.5, normal(n)


def epilogues(compilers: bool) -> Iterator[Result]:
    for shape in SHAPES:
        x, w, b = layer(*shape)
        contenders = {
            "oprt": partial(ops.fused_linear_activation, x, w, b, False, True, "gelu"),
            "torch": partial(torch._addmm_activation, b, x, w.T, use_gelu=True),
            "linear alone": partial(F.linear, x, w, b),
        }
        expected = F.gelu(F.linear(x, w, b), approximate="tanh")
        times = checked_race(contenders, expected, sustained=True, rounds=11)
        yield Result(f"Linear + tanh GELU, {shape}", times, "torch", 1.03)
