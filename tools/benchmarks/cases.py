"""Races that are rows of a table: the inputs, oprt's function and its peer's."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import torch

import oprt

from .checking import widened
from .timing import Contender, Result, checked_race, compiled, wall_time

Function = Callable[..., Any]
Tensors = Sequence[torch.Tensor]
SAMPLE_MICROSECONDS = 2000


@dataclass(frozen=True)
class Array:
    """An input to be drawn: standard normal, or integers from 0 to `bound` - 1."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    bound: int | None = None
    then: Function = lambda x: x

    def draw(self, device: str) -> torch.Tensor:
        if self.bound is None:
            return self.then(torch.randn(self.shape, dtype=self.dtype, device=device))
        return self.then(torch.randint(self.bound, self.shape, device=device)).to(self.dtype)


def bf16(*shape: int, **how: Any) -> Array:
    return Array(shape, torch.bfloat16, **how)


def f32(*shape: int, **how: Any) -> Array:
    return Array(shape, torch.float32, **how)


def i32(*shape: int, **how: Any) -> Array:
    return Array(shape, torch.int32, **how)


def i64(*shape: int, **how: Any) -> Array:
    return Array(shape, torch.int64, **how)


@dataclass(frozen=True)
class Case:
    """`ours` under `oprt.jit`, against the GPU time of `theirs` in eager torch."""

    work: str
    inputs: Sequence[Array]
    ours: Function
    theirs: Function | None = None  # By default, the same code.
    _: KW_ONLY
    bar: float = 1.2
    launches: int | None = None
    reference: Function | None = None  # Where `theirs` may rightly give another result.

    peer = "torch"

    def __call__(self, compilers: bool, device: str = "cuda") -> Iterator[Result]:
        inputs, ours = [each.draw(device) for each in self.inputs], oprt.jit(self.ours)
        if self.launches:
            counts = {"oprt": len(oprt.explain(ours, *inputs).steps), "the fewest": self.launches}
            yield Result(f"{self.work}, launches", counts, "the fewest", 1, "x")
        contenders = {"oprt": partial(ours, *inputs), **self.peers(inputs, compilers)}
        times = self.race(contenders, inputs)
        peer, bar = (self.peer, self.bar) if self.peer in times else ("torch", None)
        yield Result(self.work, times, peer, bar)

    def peers(self, inputs: Tensors, compilers: bool) -> dict[str, Contender]:
        return {"torch": partial(self.theirs or self.ours, *inputs)}

    def race(self, contenders: dict[str, Contender], inputs: Tensors) -> dict[str, float]:
        reference = self.reference or self.theirs or self.ours
        expected, eager = widened(reference(*widened(inputs))), reference(*inputs)
        slowest = max(min(wall_time(each, 1) for _ in range(2)) for each in contenders.values())
        calls = min(math.ceil(SAMPLE_MICROSECONDS / slowest) + 1, 20)
        return checked_race(contenders, expected, eager=eager, calls=calls, rounds=5)


class AgainstCopy(Case):
    """Against a copy of its result's bytes."""

    peer = "copy"

    def peers(self, inputs: Tensors, compilers: bool) -> dict[str, Contender]:
        eager = super().peers(inputs, compilers)
        source = eager["torch"]()
        return {"copy": partial(torch.empty_like(source).copy_, source), **eager}


class AgainstCompile(Case):
    """A loss and its gradient. `theirs` gives the loss alone, and torch's autograd the rest."""

    peer = "torch.compile"

    def peers(self, inputs: Tensors, compilers: bool) -> dict[str, Contender]:
        assert self.theirs
        losses = {"torch": self.theirs} | ({self.peer: compiled(self.theirs)} if compilers else {})
        return {name: partial(loss_and_gradient, loss, *inputs) for name, loss in losses.items()}


def loss_and_gradient(loss: Function, x: torch.Tensor, *others: torch.Tensor) -> Tensors:
    value = loss(x := x.detach().requires_grad_(), *others)
    return value.detach(), *torch.autograd.grad(value, x)
