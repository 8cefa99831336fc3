"""Causal attention with a score formula or a mask with no array, against FlexAttention."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

import oprt
from oprt import ops

from .checking import both_ways, widened
from .timing import Contender, Result, checked_race, compiled

SHAPE = (4, 16, 4096, 128)  # (batch, heads, length, width)


class Variant(NamedTuple):
    options: dict[str, Any]  # For `ops.attention`.
    score: Callable[..., Any] = lambda s, *_: s  # These two are in torch.
    sees: Callable[..., Any] = lambda b, h, i, j: j <= i


def variant(name: str, shape: tuple[int, ...], device: str) -> Variant:
    batch, heads, length, _ = shape
    if name == "soft-capped":
        options = {"score": lambda s, *_: 30 * ops.tanh(s / 30)}
        return Variant(options, lambda s, *_: 30 * torch.tanh(s / 30))
    if name == "with a window":
        window = length // 4
        return Variant({"window": window}, sees=lambda b, h, i, j: (j <= i) & (i - j < window))
    if name == "with ALiBi":
        slopes = torch.exp2(-8 * torch.arange(1, heads + 1, device=device) / heads)

        def alibi(s: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
            return s + slopes[h] * (j - i)

        return Variant({"score": alibi}, alibi)
    starts = torch.randint(length, (batch, 8), generator=torch.Generator().manual_seed(0))
    starts = (starts * (torch.arange(8) > 0)).sort().values.to(device)
    ids = (starts[..., None] <= torch.arange(length, device=device)).sum(1)
    return Variant({"starts": starts}, sees=lambda b, h, i, j: (j <= i) & (ids[b, i] == ids[b, j]))


def ours(how: Variant, inputs: list[Any], *, deterministic: bool = False) -> Contender:
    @oprt.jit
    def step(dy: Any, *qkv: Any) -> Any:
        y, pullback = oprt.vjp(lambda *own: ops.attention(*own, causal=True, **how.options), *qkv)
        return y, *pullback(dy)

    def run() -> Any:
        with oprt.options(deterministic=deterministic):
            return step(*inputs)

    return run


def flex(how: Variant, inputs: list[Any]) -> Contender:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    batch, _, length, _ = inputs[0].shape
    blocks = create_block_mask(how.sees, batch, None, length, length)
    attend = partial(compiled(flex_attention), score_mod=how.score, block_mask=blocks)
    return partial(both_ways, attend, *inputs)


def written_out(how: Variant, inputs: list[Any]) -> list[Any]:
    """In float32, an item at a time."""
    b, h, i = (torch.arange(size, device=inputs[0].device) for size in inputs[0].shape[:3])
    others = h[:, None, None], i[:, None], i

    def attend(item: Any, q: Any, k: Any, v: Any) -> Any:
        scores = how.score(q @ k.mT / math.sqrt(q.shape[-1]), item, *others)
        return scores.where(how.sees(item, *others), -math.inf).softmax(-1) @ v

    items = [both_ways(partial(attend, item), *widened([x[item] for x in inputs])) for item in b]
    return [torch.stack(parts).detach() for parts in zip(*items, strict=True)]


@dataclass(frozen=True)
class Race:
    name: str
    bar: float

    @property
    def work(self) -> str:
        return f"Causal attention {self.name}, forward and backward"

    def __call__(self, compilers: bool) -> Iterator[Result]:
        if not compilers:
            return
        inputs = list(torch.randn(4, *SHAPE, dtype=torch.bfloat16, device="cuda"))
        how = variant(self.name, SHAPE, "cuda")
        contenders = {
            "oprt": ours(how, inputs),
            "oprt, deterministic": ours(how, inputs, deterministic=True),
            "FlexAttention": flex(how, inputs),
        }
        expected, eager = written_out(how, inputs), contenders["FlexAttention"]()
        others = {"oprt, deterministic": expected}
        times = checked_race(contenders, expected, eager=eager, others=others, calls=10)
        default = times.pop("oprt, deterministic")
        yield Result(f"{self.work}, deterministic=False", times, "FlexAttention", self.bar)
        yield Result(f"{self.work}, default", times | {"oprt": default}, "FlexAttention")


VARIANTS = [
    Race("soft-capped", 0.5),
    Race("with a window", 0.85),
    Race("with ALiBi", 0.9),
    Race("in 8 documents", 1.0),
]
