"""Linear layers in bfloat16, under sustained load."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F  # noqa: N812

from oprt import jit, ops

from .pointwise import PSMISH, psmish
from .timing import Result, checked_race, compiled, mean_of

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


def activations_after(compilers: bool) -> Iterator[Result]:
    ours = jit(lambda x, w, b: ops.psmish(ops.linear(x, w, b), **PSMISH))
    theirs = compiled(lambda x, w, b: psmish(F.linear(x, w, b)))
    results = []
    for shape in SHAPES:
        inputs = layer(*shape)
        contenders = {"oprt": partial(ours, *inputs), "linear alone": partial(F.linear, *inputs)}
        if compilers:
            contenders["torch.compile"] = partial(theirs, *inputs)
        times = checked_race(contenders, psmish(F.linear(*inputs).float()), sustained=True)
        results.append(Result(f"Linear + PSmish, {shape}", times, list(contenders)[-1]))
    yield from results
    yield mean_of("Linear + PSmish", results, 0.78 if compilers else None)
