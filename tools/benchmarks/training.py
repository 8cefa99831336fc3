"""Inside PyTorch's autograd."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F  # noqa: N812

import oprt
from oprt import ops

from .checking import both_ways, ops_run_by, widened
from .pointwise import PSMISH, psmish
from .timing import Contender, Result, checked_race, compiled, peak_mebibytes, quickest, wall_time

GPU_TIME_SIZE, WALL_TIME_SIZE = 2**26, 5 * 10**7


def autograd(compilers: bool) -> Iterator[Result]:
    functions = {"oprt": partial(ops.psmish, **PSMISH), "eager": psmish}
    if compilers:
        functions["torch.compile"] = compiled(psmish)
    work = "PSmish forward and backward"

    contenders, expected = _on_random_data(functions, GPU_TIME_SIZE)
    times, bar = checked_race(contenders, expected, calls=10), 0.6 if compilers else None
    yield Result(f"{work}, 2**26 bfloat16, GPU time alone", times, quickest(times), bar)
    peaks = {name: peak_mebibytes(contenders[name]) for name in ("oprt", "eager")}
    yield Result(f"{work}, peak memory", peaks, "eager", 0.5, "MiB")

    times = checked_race(*_on_random_data(functions, WALL_TIME_SIZE), calls=30, clock=wall_time)
    peer = "torch.compile" if compilers else "eager"
    yield Result(f"{work}, 5 * 10**7 bfloat16, wall time", times, peer, bar)

    mishes = {"oprt": ops.mish, "eager": F.mish}
    times = checked_race(*_on_random_data(mishes, 1024), calls=200, rounds=21, clock=wall_time)
    yield Result("Mish forward and backward, 1024 bfloat16, wall time", times, "eager", 2.0)


def recomputation(compilers: bool) -> Iterator[Result]:
    """What the backward pass would run again, if the forward pass saved no residuals."""

    @oprt.jit
    def layers(x: Any, *parameters: Any) -> Any:
        for weight, bias in zip(parameters[::2], parameters[1::2], strict=True):
            x = ops.gelu(ops.linear(x, weight, bias))
        return x

    draw = partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    x, q = draw(512, 256), draw(2, 4, 128, 64)
    parameters = [each / 16 for _ in range(12) for each in (draw(256, 256), draw(256))]
    cases = {
        "12 Linear + Gelu layers": (layers, [x, x, *parameters], "MatMul", 36),
        "Attention": (ops.attention, [q, q, q, q], "SDPA", 1),
    }
    for work, (function, inputs, op, fewest) in cases.items():
        routes = {"autograd": function} | (
            {"torch.compile": compiled(function)} if compilers else {}
        )
        for name, route in routes.items():
            count = ops_run_by(partial(both_ways, route, *inputs))[op]
            counts = {"oprt": count, "the fewest": fewest}
            yield Result(f"{work} both ways, under {name}", counts, "the fewest", 1, f"x {op}")


def _on_random_data(
    functions: Mapping[str, Callable[[Any], Any]], size: int
) -> tuple[dict[str, Contender], Any]:
    """A forward and backward pass of each function, and what "eager" gives in float32."""
    x, dy = torch.randn(2, size, dtype=torch.bfloat16, device="cuda")
    expected = both_ways(functions["eager"], *widened([dy, x]))
    x.requires_grad_()
    return {name: partial(both_ways, f, dy, x) for name, f in functions.items()}, expected
