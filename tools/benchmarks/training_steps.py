"""Training in oprt alone, against torch with its fused AdamW."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import oprt
from oprt.api.trees import flatten_quickly

from .checking import assert_right, widened
from .decoders import GPT2_SMALL, SMALL_LLAMA, Arrays, InOprt, InTorch
from .timing import (
    Contender,
    Result,
    compiled,
    device_time,
    peak_mebibytes,
    quickest,
    unchecked_race,
    wall_time,
)
from .workloads import LAYERS, WHOLE

RATE = 1e-4
UNORDERED = "oprt, deterministic=False"  # As torch is.


def leaves(tree: Any) -> list[Any]:
    return flatten_quickly(tree)[0]


def _drawn(model: Any, dtype: torch.dtype, device: str) -> Arrays:
    torch.manual_seed(0)
    with torch.device(device):
        drawn: Arrays = oprt.tree_map(lambda p: p.to(dtype), model.parameters())
    return drawn


def _unordered(step: Contender) -> Contender:
    def run() -> Any:
        with oprt.options(deterministic=False):
            return step()

    return run


@dataclass(frozen=True)
class Update:
    """The optimizer alone, with a rate that changes at every step."""

    work: str
    model: Any
    dtype: torch.dtype

    def __call__(self, compilers: bool, device: str = "cuda") -> Iterator[Result]:
        params = leaves(_drawn(self.model, self.dtype, device))
        grads, optimizer = list(map(torch.randn_like, params)), oprt.optim.AdamW()
        state, rates = optimizer.init(params), (1e-2 * 0.999**at for at in range(10**9))
        exact, theirs = widened(params), list(map(torch.clone, params))
        contenders = {
            "oprt": lambda: optimizer.step(params, grads, state, lr=next(rates)),
            "fused": self._in_torch(theirs, grads, fused=True),
        }
        reference = self._in_torch(exact, widened(grads), fused=False)
        for step in (*contenders.values(), reference) * 3:
            step()
        assert_right(params, exact, theirs)
        for kind, clock in {"wall time": wall_time, "GPU time alone": device_time}.items():
            times = unchecked_race(contenders, calls=10, clock=clock)
            yield Result(f"{self.work}, {kind}", times, "fused", 1.05)
        size = sum(p.nbytes for p in params) / 2**20
        sizes = {"oprt": peak_mebibytes(contenders["oprt"]), "the parameters": size}
        yield Result(f"{self.work}, further memory", sizes, "the parameters", 0.01, "MiB")

    @staticmethod
    def _in_torch(params: list[Any], grads: list[Any], fused: bool) -> Contender:
        optimizer = torch.optim.AdamW(params, 1e-2 / 0.999, fused=fused)
        for p, g in zip(params, grads, strict=True):
            p.grad = g

        def step() -> None:
            optimizer.param_groups[0]["lr"] *= 0.999
            optimizer.step()

        return step


@dataclass(frozen=True)
class Step:
    """The loss, its gradients and AdamW, all in bfloat16. Each contender has its own parameters."""

    work: str
    model: Any
    peers: tuple[str, ...] = (WHOLE, LAYERS)

    def __call__(self, compilers: bool, device: str = "cuda") -> Iterator[Result]:
        model, start = self.model, _drawn(self.model, torch.bfloat16, device)
        batch = list(torch.randint(model.words, (2, model.batch, model.length), device=device))
        ours, state = self.in_oprt(start, batch)
        contenders = {"oprt": ours, UNORDERED: _unordered(self.in_oprt(start, batch)[0])}
        for name in (*self.peers * compilers, "eager"):
            contenders[name] = self.in_torch(name, start, batch)
        expected = self._gradients(start, batch, torch.float32, rows=1)
        eager = self._gradients(start, batch, torch.bfloat16, rows=model.batch)
        first, *_ = (step() for step in contenders.values())
        # After one step, the first moment is a tenth of the gradient.
        means = list(state["exp_avg"].values())
        assert_right([torch.from_dlpack(first).bfloat16(), *means], expected, eager)
        del expected, eager, means

        times = unchecked_race(contenders, calls=3, rounds=5, clock=wall_time)
        falls = {name: float(first) - float(step()) for name, step in contenders.items()}
        if not abs(falls["oprt"] - falls["eager"]) < 0.1 * falls["eager"]:
            raise AssertionError(f"the losses fell by different amounts: {falls}")
        peer = quickest(times)
        yield Result(self.work, times, peer, 0.88 if compilers else None)
        kept = 3 * sum(p.nbytes for p in leaves(start)) / 2**20  # The parameters and two moments.
        peaks = {name: kept + peak_mebibytes(step) for name, step in contenders.items()}
        yield Result(f"{self.work}, peak memory", peaks, peer, 0.8 if compilers else None, "MiB")

    def jitted(self, optimizer: Any) -> Callable[..., Any]:
        def step(params: Arrays, state: Arrays, ids: Any, labels: Any) -> Any:
            loss_of = partial(self.model.loss, InOprt, self.model.layer)
            loss, grads = oprt.value_and_grad(loss_of)(params, ids, labels)
            optimizer.step(params, grads, state)
            return loss

        jitted: Callable[..., Any] = oprt.jit(step, mutates=("params", "state"))
        return jitted

    def in_oprt(self, start: Arrays, batch: list[Any]) -> tuple[Contender, Arrays]:
        params = oprt.tree_map(lambda p: oprt.asarray(p.clone()), start)
        state = (optimizer := oprt.optim.AdamW(RATE)).init(params)
        return partial(self.jitted(optimizer), params, state, *map(oprt.asarray, batch)), state

    def in_torch(self, name: str, start: Arrays, batch: list[Any]) -> Contender:
        params = oprt.tree_map(lambda p: p.clone().requires_grad_(), start)
        optimizer = torch.optim.AdamW(leaves(params), RATE, fused=True)
        layer = compiled(self.model.layer) if name == LAYERS else self.model.layer
        loss_of = compiled(self.model.loss) if name == WHOLE else self.model.loss
        library = InTorch(self.model, start["words"])

        def step() -> Any:
            (loss := loss_of(library, layer, params, *batch)).backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return step

    def _gradients(self, start: Arrays, batch: list[Any], dtype: Any, rows: int) -> list[Any]:
        """The loss, and a tenth of each gradient. A few rows at a time take less memory."""
        params = oprt.tree_map(lambda p: p.to(dtype, copy=True).requires_grad_(), start)
        library = InTorch(self.model, params["words"])
        total: Any = 0
        for part in zip(*(x.split(rows) for x in batch), strict=True):
            loss = self.model.loss(library, self.model.layer, params, *part)
            (loss * rows / self.model.batch).backward()
            total += loss.detach() * rows / self.model.batch
        return [total, *(p.grad / 10 for p in leaves(params))]


OPTIMIZERS = [
    Update("AdamW over GPT-2's 148 arrays, float32", GPT2_SMALL, torch.float32),
    Update("AdamW over GPT-2's 148 arrays, bfloat16", GPT2_SMALL, torch.bfloat16),
]
STEPS = [
    Step("Llama step in oprt alone, 8 x 2048 tokens", SMALL_LLAMA),
    Step("GPT-2 small step in oprt alone, 16 x 1024 tokens", GPT2_SMALL),
]
