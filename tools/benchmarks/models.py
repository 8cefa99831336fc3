"""Attention, and a whole model."""

import os
import runpy
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F  # noqa: N812

import oprt
from oprt import ops

from .timing import Result, checked_race, compiled, wall_time

MINILM_L6 = {
    "hidden_size": 384,
    "intermediate_size": 1536,
    "num_attention_heads": 12,
    "num_hidden_layers": 6,
}


def attention(compilers: bool) -> Iterator[Result]:
    for shape, is_masked in [((256, 12, 128, 32), True), ((8, 16, 4096, 128), False)]:
        q, k, v = torch.randn(3, *shape, dtype=torch.float16, device="cuda")
        mask = torch.randn_like(q[:, :1, None, :, 0]).contiguous() if is_masked else None
        contenders = {
            "oprt": partial(ops.attention, q, k, v, mask),
            "torch": partial(F.scaled_dot_product_attention, q, k, v, mask),
        }
        times = checked_race(contenders, contenders["torch"](), sustained=True, rounds=11)
        yield Result(f"Attention{' with a mask' * is_masked}, {shape}", times, "torch", 1)


@torch.no_grad()
def minilm(compilers: bool) -> Iterator[Result]:
    """With seeded weights. Its first call counts as cold only in a process that has run nothing."""
    from transformers import BertConfig, BertModel

    config = BertConfig(**MINILM_L6)
    model = BertModel(config, add_pooling_layer=False).half().cuda().eval()
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/minilm.py"))
    ours = example["encoder"](config.to_dict(), model.state_dict(), "float16")

    def eager(ids: Any, mask: Any) -> Any:
        return model(ids, mask).last_hidden_state

    for batch, bar in [(1, 0.7), (256, 0.8)]:
        ids = torch.randint(config.vocab_size, (batch, 128), device="cuda")
        mask = (torch.arange(128) < torch.randint(64, 128, (batch, 1))).long().cuda()
        contenders = {"oprt": partial(ours, ids, mask), "eager": partial(eager, ids, mask)}
        if compilers:
            contenders["torch.compile"] = partial(
                compiled(eager, mode="reduce-overhead"), ids, mask
            )
        if compilers and batch == 1:
            seconds = {name: _first_call(contenders[name]) for name in ("oprt", "torch.compile")}
            yield Result("MiniLM's first call", seconds, "torch.compile", 0.5, "s")
        times = checked_race(contenders, eager(ids, mask), calls=30, rounds=5, clock=wall_time)
        yield Result(f"MiniLM, batch {batch}", times, list(times)[-1], bar if compilers else None)
    peaks = {name: peak_mebibytes(contenders[name]) for name in ("oprt", "eager")}
    yield Result("MiniLM's peak memory, batch 256", peaks, "eager", 1, "MiB")


def _first_call(contender: Callable[[], Any]) -> float:
    with (
        tempfile.TemporaryDirectory() as empty,
        mock.patch.dict(
            os.environ, OPRT_CACHE_DIR=empty, TORCHINDUCTOR_CACHE_DIR=empty, TRITON_CACHE_DIR=empty
        ),
    ):
        return wall_time(contender, 1) / 1e6


def peak_mebibytes(contender: Callable[[], Any]) -> float:
    """What one call adds to torch's pool and to oprt's."""
    oprt.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated() + oprt.memory_stats()["allocated"]
    contender()
    ours = max(oprt.memory_stats()[name] for name in ("peak_allocated", "allocated"))
    return (torch.cuda.max_memory_allocated() + ours - before) / 2**20
