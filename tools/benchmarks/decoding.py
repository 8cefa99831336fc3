"""Decoding with examples/gpt.py, against transformers' GPT-2 with a static cache."""

import copy
import runpy
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch._inductor.config

from oprt.planner.plan import Plan

from .timing import Contender, Result, compiled, unchecked_race, wall_time

PROMPT = 8  # Tokens.


@dataclass(frozen=True)
class Decoding:
    """Greedy, with seeded weights in bfloat16. `sizes` replace those of GPT-2 small."""

    batch: int
    count: int = 512
    sizes: dict[str, int] = field(default_factory=dict)

    @property
    def work(self) -> str:
        return f"Decoding GPT-2 small, batch {self.batch}, {self.count} tokens"

    @torch.no_grad()
    def __call__(self, compilers: bool, device: str = "cuda") -> Iterator[Result]:
        model, prompts = self.built(device)
        peer = "torch.compile" if compilers else "eager"
        contenders = {
            "oprt": self.ours(model, prompts),
            peer: self.theirs(model, prompts, compilers),
        }
        # Without its CUDA graphs, the peer would be too easy to beat.
        with torch._inductor.config.patch({"triton.cudagraph_or_error": True}):
            for contender in contenders.values():
                _assert_greedy(model, prompts, contender())
        with mock.patch.object(Plan, "__init__", autospec=True, side_effect=Plan.__init__) as spy:
            times = unchecked_race(contenders, calls=1, rounds=5, clock=wall_time)
            _assert_greedy(model, prompts, contenders["oprt"]())
        each = {name: time / self.count for name, time in times.items()}
        yield Result(f"{self.work}, a step", each, peer, 0.7 if compilers else None)
        plans = {"oprt": spy.call_count, "steps": self.count}
        yield Result(f"{self.work}, later plans", plans, "steps", 0, "plans")

    def built(self, device: str) -> tuple[Any, torch.Tensor]:
        from transformers import GPT2Config, GPT2LMHeadModel

        torch.manual_seed(0)
        with torch.device(device):
            model = GPT2LMHeadModel(GPT2Config(**self.sizes)).eval()
            prompts = torch.randint(model.config.vocab_size, (self.batch, PROMPT))
        for vector in (each.data for each in model.parameters() if each.ndim == 1):
            vector += torch.randn_like(vector) / 16  # Zeros and ones would hide a missing op.
        return model.bfloat16(), prompts

    def ours(self, model: Any, prompts: torch.Tensor) -> Contender:
        example = runpy.run_path(str(Path(__file__).parents[2] / "examples/gpt.py"))
        stored = {
            name: w.float().cpu().numpy() for name, w in model.transformer.state_dict().items()
        }
        gpt = example["GPT"](model.config.to_dict(), example["transposed"](stored), "bfloat16")
        return partial(example["generate"], gpt, prompts.cpu().numpy(), self.count, top_k=1)

    def theirs(self, model: Any, prompts: torch.Tensor, compiles: bool) -> Contender:
        """Without `generate`, which waits at each token. The whole step is one CUDA graph."""
        from transformers import StaticCache

        cache = StaticCache(model.config, max_cache_len=PROMPT + self.count)
        tokens = torch.nn.functional.pad(prompts, (0, self.count))
        position = prompts.new_zeros(1)
        for each in (tokens, position):
            torch._dynamo.mark_static_address(each)

        def advance(unread: int) -> None:
            positions = position + torch.arange(unread, device=position.device)
            inputs = {"input_ids": tokens[:, positions], "position_ids": positions[None]}
            logits = model(**inputs, past_key_values=cache, logits_to_keep=1).logits
            tokens.index_copy_(1, position.add_(unread), logits.argmax(-1))

        step = compiled(advance, mode="reduce-overhead", fullgraph=True) if compiles else advance

        @torch.no_grad()
        def generate() -> Any:
            cache.reset()
            position.zero_()
            advance(PROMPT)
            for _ in range(self.count - 1):
                torch.compiler.cudagraph_mark_step_begin()
                step(1)
            return tokens[:, PROMPT:].cpu().numpy()

        return generate


def _assert_greedy(model: Any, prompts: torch.Tensor, written: Any) -> None:
    """Rounding may break a near tie, so each token is judged in float32, after its own past."""
    written = torch.from_numpy(np.array(written)).to(prompts)
    text = torch.cat([prompts, written], 1)[:, :-1]
    logits = copy.deepcopy(model).float()(text, logits_to_keep=written.shape[1]).logits
    shortfall = logits.amax(-1) - logits.gather(-1, written[..., None])[..., 0]
    if not (worst := shortfall.max() / logits.std()) < 0.2:
        raise AssertionError(f"a token's logit is {worst:.2f} deviations short of the greatest")


DECODING = [Decoding(1), Decoding(16)]
