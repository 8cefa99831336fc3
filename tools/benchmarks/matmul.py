"""Linear layers in bfloat16, under sustained load."""

import math
import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F  # noqa: N812

from oprt import define_op, explain, jit, ops, vjp

from .checking import assert_right, both_ways, widened
from .pointwise import PSMISH, psmish
from .timing import Result, checked_race, compiled, mean_of, quickest, wall_time

SHAPES = [(16384, 768, 3072), (8192, 1024, 4096), (4096, 4096, 16384), (32768, 384, 1536)]
OTHER_SHAPES = [
    (1, 4096, 4096), (7, 768, 3072), (64, 8192, 1024), (128, 384, 1536), (333, 1000, 1000),
    (512, 4096, 11008), (1000, 2048, 2048), (1024, 768, 3072), (2048, 1024, 1024),
    (2049, 512, 4104), (3000, 1536, 384), (4096, 128, 512), (4097, 4096, 1024), (5000, 264, 1000),
    (8192, 8192, 256), (12345, 776, 2056), (16384, 64, 64), (20000, 3072, 768),
    (65535, 256, 136), (65536, 512, 2048),
]  # fmt: skip
# A transformer's first MLP layer: the tokens in a batch, and (K, N) from MiniLM to a 7B Llama.
TOKENS = [1, 16, 128, 512, 2048, 8192, 32768]
MLP_WIDTHS = [
    (384, 1536), (768, 3072), (1024, 4096), (1280, 5120), (2048, 8192), (4096, 11008),
    (4096, 14336),
]  # fmt: skip

library_linear = partial(ops.linear, backend="cublaslt")  # Naming it keeps the epilogue apart.
linear_psmish = jit(lambda x, w, b: ops.psmish(ops.linear(x, w, b), **PSMISH))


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
        expected = F.gelu(F.linear(*widened([x, w, b])), approximate="tanh")
        times = checked_race(contenders, expected, sustained=True, rounds=11)
        yield Result(f"Linear + tanh GELU, {shape}", times, "torch", 1.03)


def any_activation(compilers: bool) -> Iterator[Result]:
    works: dict[str, tuple[Callable[..., Any], Callable[..., Any], float]] = {
        "PSmish": (partial(ops.psmish, **PSMISH), psmish, 1.05),
        "FastGelu": (ops.fast_gelu, lambda z: z * torch.sigmoid(1.702 * z), 1.05),
        "Elu": (ops.elu, F.elu, 1.05),
        "erf Gelu": (ops.gelu, F.gelu, 1.15),
    }
    for name, (ours, theirs, bar) in works.items():
        fused = jit(lambda x, w, b, ours=ours: ours(ops.linear(x, w, b)))
        yield from _beside_linear(f"Linear + {name}", fused, theirs, bar)
    yield from _beside_linear(
        "Linear on our kernel", partial(ops.linear, backend="nvrtc"), lambda z: z, 0.95
    )


def _beside_linear(work: str, ours: Any, reference: Any, bar: float) -> Iterator[Result]:
    results = []
    for shape in SHAPES:
        inputs = layer(*shape)
        contenders = {"oprt": partial(ours, *inputs), "linear alone": partial(F.linear, *inputs)}
        times = checked_race(contenders, reference(F.linear(*widened(inputs))), sustained=True)
        results.append(Result(f"{work}, {shape}", times, "linear alone"))
    yield from results
    yield mean_of(work, results, bar)


def formulas(compilers: bool) -> Iterator[Result]:
    """Each is held to the quicker of its peers, at every shape."""
    serf = define_op("Serf")(lambda x: x * ops.erf(ops.softplus(x)))
    works: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
        "Linear + a user's Serf": (
            lambda linear, x, w, b: serf(linear(x, w, b)),
            lambda x, w, b: (z := F.linear(x, w, b)) * torch.erf(F.softplus(z)),
        ),
        "SwiGLU": (
            lambda linear, x, w, v: ops.swish(linear(x, w)) * linear(x, v),
            lambda x, w, v: F.silu(F.linear(x, w)) * F.linear(x, v),
        ),
    }
    for work, (ours, theirs) in works.items():
        for shape in SHAPES:
            x, w, b = layer(*shape)
            inputs = x, w, layer(*shape)[1] if work == "SwiGLU" else b
            contenders = {
                "oprt": partial(jit(partial(ours, ops.linear)), *inputs),
                "two kernels": partial(jit(partial(ours, library_linear)), *inputs),
            }
            if compilers:
                contenders["torch.compile"] = partial(compiled(theirs), *inputs)
            expected = theirs(*widened(inputs))
            times = checked_race(contenders, expected, sustained=True, rounds=5)
            yield Result(f"{work}, {shape}", times, quickest(times), 1)


def training(compilers: bool) -> Iterator[Result]:
    m, k, n = SHAPES[0]
    (x, w1, b1), (_, w2, b2) = layer(m, k, n), layer(1, n, k)
    inputs = x, w1, b1, w2, b2

    def step(activation: Any, dy: Any, *inputs: Any) -> Any:
        def mlp(x: Any, w1: Any, b1: Any, w2: Any, b2: Any) -> Any:
            return ops.linear(activation(ops.linear(x, w1, b1)), w2, b2)

        y, pullback = vjp(mlp, *inputs)
        return y, *pullback(dy)

    def in_torch(x: Any, w1: Any, b1: Any, w2: Any, b2: Any) -> Any:
        return F.linear(psmish(F.linear(x, w1, b1)), w2, b2)

    dy = torch.randn_like(x)
    expected = both_ways(in_torch, *widened([dy, *inputs]))
    eager = both_ways(in_torch, dy, *inputs)
    contenders = {
        "oprt": partial(jit(partial(step, partial(ops.psmish, **PSMISH))), dy, *inputs),
        "no activation": partial(jit(partial(step, lambda z: z)), dy, *inputs),
    }
    times = checked_race(contenders, expected, eager=eager, sustained=True, rounds=11)
    yield Result(f"PSmish MLP, forward and backward, {SHAPES[0]}", times, "no activation", 1.15)


def other_shapes(compilers: bool) -> Iterator[Result]:
    """A small one would wait for the host under sustained load, so its GPU time is taken alone."""
    apart = jit(lambda x, w, b: ops.psmish(library_linear(x, w, b), **PSMISH))
    for shape in OTHER_SHAPES:
        inputs = layer(*shape)
        contenders = {
            "oprt": partial(linear_psmish, *inputs),
            "two kernels": partial(apart, *inputs),
        }
        expected, is_large = psmish(F.linear(*widened(inputs))), math.prod(shape) > 3e10
        times = checked_race(contenders, expected, sustained=is_large)
        launches = len(explain(linear_psmish, *inputs).steps)
        yield Result(f"Linear + PSmish in {launches}, {shape}", times, "two kernels", 1.05)


def fused_shapes(compilers: bool) -> Iterator[Result]:
    """How many common shapes are one launch, untuned. Here more is better."""
    launches = []
    for k, n in MLP_WIDTHS:
        x, w, b = layer(max(TOKENS), k, n)
        launches += [len(explain(linear_psmish, x[:m], w, b).steps) for m in TOKENS]
    counts = {"oprt": launches.count(1), "all": len(launches)}
    yield Result(
        "Transformer shapes whose Linear + PSmish is one launch", counts, "all", None, "shapes"
    )


def new_epilogue(compilers: bool) -> Iterator[Result]:
    inputs, scale = layer(*SHAPES[0]), random.random()  # A literal, which no cache has seen.
    fresh = define_op("Fresh")(lambda x: ops.psmish(x) * scale)
    ours = partial(jit(lambda *xs: fresh(ops.linear(*xs))), *inputs)
    seconds = wall_time(ours, 1) / 1e6
    assert_right(ours(), F.mish(F.linear(*widened(inputs))) * scale)
    yield Result("First call of a new epilogue", {"oprt": seconds, "limit": 2}, "limit", 1, "s")
