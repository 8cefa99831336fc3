"""Inside PyTorch's autograd."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from oprt import ops

from .models import peak_mebibytes
from .pointwise import PSMISH, psmish
from .timing import Result, checked_race, compiled, race, wall_time


def autograd(compilers: bool) -> Iterator[Result]:
    def both_ways(function: Callable[[Any], Any], x: Any, dy: Any) -> Any:
        return torch.autograd.grad(function(x), x, dy)[0]

    def contenders_on(size: int) -> dict[str, Callable[[], Any]]:
        x, dy = torch.randn(2, size, dtype=torch.bfloat16, device="cuda")
        return {
            name: partial(both_ways, f, x.requires_grad_(), dy) for name, f in functions.items()
        }

    functions = {"oprt": partial(ops.psmish, **PSMISH), "eager": psmish}
    if compilers:
        functions["torch.compile"] = compiled(psmish)
    contenders = contenders_on(2**26)
    times = checked_race(contenders, contenders["eager"](), calls=10)
    work = "PSmish forward and backward"
    yield Result(f"{work}, 2**26 bfloat16", times, list(times)[-1], 0.6 if compilers else None)
    peaks = {name: peak_mebibytes(contenders[name]) for name in ("oprt", "eager")}
    yield Result(f"{work}, peak memory", peaks, "eager", 0.5, "MiB")
    times = race(contenders_on(1024), calls=200, clock=wall_time)
    yield Result(f"{work}, 1024 elements", times, "eager")
