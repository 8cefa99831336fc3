"""A whole model."""

import copy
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

from .timing import Result, checked_race, compiled, peak_mebibytes, quickest, wall_time

MINILM_L6 = {
    "hidden_size": 384,
    "intermediate_size": 1536,
    "num_attention_heads": 12,
    "num_hidden_layers": 6,
}
OURS = "MiniLM, hand-written with packed weights"


@torch.no_grad()
def minilm(compilers: bool) -> Iterator[Result]:
    """With seeded weights. Its first call counts as cold only in a process that has run nothing."""
    from transformers import BertConfig, BertModel

    config = BertConfig(**MINILM_L6)
    model = BertModel(config, add_pooling_layer=False).half().cuda().eval()
    exact, packed = copy.deepcopy(model).float(), _packed_in_torch(model)
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/minilm.py"))
    ours = example["encoder"](config.to_dict(), model.state_dict(), "float16")

    def stock(ids: Any, mask: Any) -> Any:
        return model(ids, mask).last_hidden_state

    for batch, bar in [(1, 0.7), (256, 0.8)]:
        ids = torch.randint(config.vocab_size, (batch, 128), device="cuda")
        mask = (torch.arange(128) < torch.randint(64, 128, (batch, 1))).long().cuda()
        functions = {"oprt": ours, "eager": stock, "packed eager": packed}
        if compilers:
            functions["torch.compile"] = compiled(stock, mode="reduce-overhead")
            functions["packed torch.compile"] = compiled(packed, mode="reduce-overhead")
        contenders = {name: partial(function, ids, mask) for name, function in functions.items()}
        if compilers and batch == 1:
            seconds = {name: _first_call(contenders[name]) for name in ("oprt", "torch.compile")}
            work = f"{OURS}, against the stock model, first call"
            yield Result(work, seconds, "torch.compile", 0.5, "s")
        expected = exact(ids, mask).last_hidden_state
        times = checked_race(
            contenders,
            expected,
            eager=stock(ids, mask),
            others={"packed eager": expected},
            calls=30,
            rounds=5,
            clock=wall_time,
        )
        unpacked = {name: time for name, time in times.items() if not name.startswith("packed")}
        work = f"{OURS}, against the stock model, batch {batch}"
        yield Result(work, unpacked, quickest(unpacked), bar if compilers else None)
        yield Result(f"{OURS}, against the same in torch, batch {batch}", times, quickest(times))
    peaks = {name: peak_mebibytes(contenders[name]) for name in ("oprt", "eager", "packed eager")}
    yield Result(f"{OURS}, against the stock model, peak memory", peaks, "eager", 1, "MiB")


def _packed_in_torch(model: Any) -> Callable[[Any, Any], Any]:
    """The model as examples/minilm.py writes it, with one matmul for queries, keys and values."""
    embeddings, layers, packs = model.embeddings, list(model.encoder.layer), []
    heads = model.config.num_attention_heads
    for layer in layers:
        parts = [getattr(layer.attention.self, name) for name in ("query", "key", "value")]
        pack = [torch.cat([getattr(part, name) for part in parts]) for name in ("weight", "bias")]
        # CUDA graphs read a parameter in place, and would copy any other tensor at every call.
        packs.append([torch.nn.Parameter(each) for each in pack])

    def hidden_states(ids: Any, mask: Any) -> Any:
        x = embeddings.word_embeddings(ids) + embeddings.position_embeddings.weight[: ids.shape[1]]
        x = embeddings.LayerNorm(x + embeddings.token_type_embeddings.weight[0])
        mask = (mask != 0)[:, None, None]
        for layer, (w, b) in zip(layers, packs, strict=True):
            q, k, v = F.linear(x, w, b).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
            heard = F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)
            x = layer.attention.output.LayerNorm(layer.attention.output.dense(heard) + x)
            inner = F.gelu(layer.intermediate.dense(x))
            x = layer.output.LayerNorm(layer.output.dense(inner) + x)
        return x

    return hidden_states


def _first_call(contender: Callable[[], Any]) -> float:
    with (
        tempfile.TemporaryDirectory() as empty,
        mock.patch.dict(
            os.environ, OPRT_CACHE_DIR=empty, TORCHINDUCTOR_CACHE_DIR=empty, TRITON_CACHE_DIR=empty
        ),
    ):
        return wall_time(contender, 1) / 1e6
