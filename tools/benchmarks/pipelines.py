"""Whole functions: fusion, replay, batching, memory and planning."""

import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F  # noqa: N812

import oprt
from oprt import ops

from .checking import both_ways
from .matmul import layer
from .pointwise import ACTIVATIONS, DTYPES, SIZE
from .timing import Result, checked_race, compiled, wall_time


def ten_ops(x: Any) -> Any:
    return abs(-abs(x * 1.5 + 0.25) * 0.5 + 1) * x - 2 + x


def chains(compilers: bool) -> Iterator[Result]:
    fused = oprt.jit(ten_ops)
    for label, dtype in DTYPES.items():
        x = torch.randn(SIZE, dtype=dtype, device="cuda")
        assert len(oprt.explain(fused, x).steps) == 1
        contenders = {
            "oprt": partial(fused, x),
            "copy": partial(torch.empty_like(x).copy_, x),
            "torch": partial(ten_ops, x),
        }
        yield Result(
            f"Ten pointwise ops, {label}",
            checked_race(contenders, ten_ops(x.float())),
            "copy",
            1.10,
        )


def deep(linear: Any, elu: Any, layers: Any, x: Any) -> Any:
    for w, b in layers:
        x = elu(linear(x, w, b))
    return x


def replays(compilers: bool) -> Iterator[Result]:
    x = layer(16, 256, 256)[0]
    layers = [layer(16, 256, 256)[1:] for _ in range(20)]
    ours, eager = oprt.jit(partial(deep, ops.linear, ops.elu)), partial(deep, F.linear, F.elu)
    tensors = [tuple(map(oprt.asarray, pair)) for pair in layers]
    contenders = {
        "oprt": partial(ours, layers, x),
        "oprt, on Tensors": partial(ours, tensors, oprt.asarray(x)),
        "oprt, weights closed over": partial(
            oprt.jit(lambda x: deep(ops.linear, ops.elu, layers, x)), x
        ),
        "torch": partial(eager, layers, x),
    }
    if compilers:
        for weight in (each for pair in layers for each in pair):
            torch._dynamo.mark_static_address(weight)  # As a module's are, so that none is copied.
        graphed = compiled(lambda x: eager(layers, x), mode="reduce-overhead")
        for _ in range(5):
            graphed(x)
        contenders["torch.compile"] = partial(graphed, x)
    expected = eager([(w.float(), b.float()) for w, b in layers], x.float())
    others = {name: expected for name in contenders if name.startswith("oprt, ")}
    times = checked_race(
        contenders, expected, eager=eager(layers, x), others=others, calls=200, clock=wall_time
    )
    yield Result("20 layers of Linear + Elu, (16, 256, 256)", times, list(contenders)[-1], 0.8)


def batching(compilers: bool) -> Iterator[Result]:
    x = torch.randn(100, 2, device="cuda")
    value, slope = both_ways(ACTIVATIONS["FastGelu"][1], torch.ones_like(x).double(), x.double())
    for name, (function, expected) in {
        "FastGelu": (ops.fast_gelu, value),
        "its gradient": (oprt.grad(lambda x: ops.fast_gelu(x).sum()), slope),
    }.items():
        mapped = oprt.jit(oprt.vmap(function))
        loop = oprt.jit(lambda x, f=function: ops.stack([f(row) for row in x]))
        assert len(oprt.explain(mapped, x).steps) == 1
        contenders = {"oprt": partial(mapped, x), "compiled loop": partial(loop, x)}
        times = checked_race(contenders, expected, calls=500, clock=wall_time)
        yield Result(f"vmap of {name} over (100, 2)", times, "compiled loop", 1.0)


def scale(compilers: bool) -> Iterator[Result]:
    x, w, b = map(oprt.asarray, layer(32768, 1024, 1024))
    forward = oprt.jit(partial(deep, ops.linear, ops.elu))
    oprt.empty_cache()
    before = oprt.memory_stats()["allocated"]
    for _ in range(3):
        forward([(w, b)] * 20, x)
    activation = x.size * 2
    workspace = oprt.explain(forward, [(w, b)] * 20, x).scratch_bytes % activation
    peak = oprt.memory_stats()["peak_allocated"] - before - workspace
    sizes = {
        "oprt": peak / 2**20,
        "one activation": activation / 2**20,
        "workspace": workspace / 2**20,
    }
    yield Result("Peak memory of 20 layers, less workspace", sizes, "one activation", 3, "MiB")

    def plan(nodes: int, x: Any = x[:16]) -> float:
        start = time.perf_counter()
        oprt.explain(partial(deep, ops.linear, ops.elu), [(w, b)] * (nodes // 2), x)
        return (time.perf_counter() - start) * 1e3

    plan(2)
    seconds = {
        "oprt": min(plan(5000) for _ in range(3)),
        "500 nodes": min(plan(500) for _ in range(3)),
    }
    yield Result("Planning 5,000 nodes", seconds, "500 nodes", 12, "ms")
