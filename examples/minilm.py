"""Sentence embeddings with all-MiniLM-L6-v2, written in oprt ops.

python examples/minilm.py "A cat sleeps." "A kitten naps." "Stocks fell." [--model NAME_OR_FOLDER]

It needs the packages safetensors, huggingface_hub and tokenizers<1.
"""

import argparse
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import oprt
from oprt import ops

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MAX_TOKENS = 256  # What the model was trained on.


def encoder(
    config: Mapping[str, Any], weights: Mapping[str, Any], dtype: str
) -> Callable[..., Any]:
    """BERT, from token ids and a padding mask, both [batch, length], to the last hidden states."""
    weights = {name: oprt.asarray(array, dtype) for name, array in weights.items()}

    def linear(x: Any, *names: str) -> Any:
        # Joining constants is done once, so several layers on one input become one product.
        w, b = (ops.concat([weights[f"{n}.{part}"] for n in names]) for part in ("weight", "bias"))
        return ops.linear(x, w, b)

    def norm(x: Any, name: str) -> Any:
        w, b = weights[f"{name}.LayerNorm.weight"], weights[f"{name}.LayerNorm.bias"]
        return ops.layer_norm(x, w, b, epsilon=config["layer_norm_eps"])

    def attend(x: Any, mask: Any, name: str) -> Any:
        packed = linear(x, f"{name}.query", f"{name}.key", f"{name}.value")
        heads = packed.reshape(*x.shape[:2], 3, config["num_attention_heads"], -1)
        q, k, v = heads.transpose(2, 0, 3, 1, 4)
        return ops.attention(q, k, v, mask).transpose(0, 2, 1, 3).reshape(x.shape)

    @oprt.jit
    def hidden_states(ids: Any, mask: Any) -> Any:
        words, places, kinds = (
            weights[f"embeddings.{name}_embeddings.weight"]
            for name in ("word", "position", "token_type")
        )
        x = norm(ops.gather(words, ids) + places[: ids.shape[1]] + kinds[0], "embeddings")
        mask = (mask != 0)[:, None, None]
        for number in range(config["num_hidden_layers"]):
            at = f"encoder.layer.{number}"
            heard = attend(x, mask, f"{at}.attention.self")
            x = norm(linear(heard, f"{at}.attention.output.dense") + x, f"{at}.attention.output")
            inner = ops.gelu(linear(x, f"{at}.intermediate.dense"))
            x = norm(linear(inner, f"{at}.output.dense") + x, f"{at}.output")
        return x

    return hidden_states


@oprt.jit
def pooled(states: Any, mask: Any) -> Any:
    """The mean over each sentence's tokens, at length 1."""
    total = (states.astype("float32") * mask[..., None]).sum(1)
    return total * ops.rsqrt((total * total).sum(1, keepdims=True))


def load(model: str, dtype: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """A function from sentences to ids and a mask, and the encoder. `model` may be a folder."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    def path(name: str) -> str:
        return str(Path(model, name)) if Path(model).is_dir() else hf_hub_download(model, name)

    tokenizer = Tokenizer.from_file(path("tokenizer.json"))
    tokenizer.enable_truncation(MAX_TOKENS)
    tokenizer.enable_padding(pad_to_multiple_of=16)  # Each new length is planned anew.

    def tokenize(sentences: list[str]) -> tuple[Any, Any]:
        batch = tokenizer.encode_batch(sentences)
        return np.array([s.ids for s in batch]), np.array([s.attention_mask for s in batch])

    config = json.loads(Path(path("config.json")).read_bytes())
    return tokenize, encoder(config, load_file(path("model.safetensors")), dtype)


def main() -> None:
    parser = argparse.ArgumentParser(description="Print how alike some sentences are.")
    parser.add_argument("sentences", nargs="+")
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--dtype", default="float32", choices=["float16", "bfloat16", "float32"])
    arguments = parser.parse_args()
    tokenize, hidden_states = load(arguments.model, arguments.dtype)
    ids, mask = tokenize(arguments.sentences)
    embeddings = pooled(hidden_states(ids, mask), mask)
    for sentence, row in zip(arguments.sentences, embeddings @ embeddings.T, strict=True):
        print(*(f"{similarity:5.2f}" for similarity in row), "", sentence)


if __name__ == "__main__":
    main()
