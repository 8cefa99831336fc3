"""GPT-2 in oprt alone: train a small one on a text file, or write with a trained one.

python examples/gpt.py train book.txt [--save FOLDER]
python examples/gpt.py generate "Once upon a time" [--model NAME_OR_FOLDER] [--top-k 1]

It needs the packages safetensors, huggingface_hub and tokenizers<1.
"""

import argparse
import json
import math
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  With it, NumPy can hold a file's bfloat16.
import numpy as np
from huggingface_hub import hf_hub_download
from rich.progress import Progress
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file
from tokenizers import ByteLevelBPETokenizer, Tokenizer

import oprt
from oprt import nn, ops, optim, random

MODEL = "distilbert/distilgpt2"
SMALL = {"model_type": "gpt2", "n_layer": 4, "n_head": 4, "n_embd": 128, "n_positions": 128}
# The settings that would change the formulas, with the values that this code is written for.
ASSUMED = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


class GPT(nn.Layer):
    """Its configuration and weights have transformers' names."""

    def __init__(self, config: Mapping[str, Any], weights: Mapping[str, Any], dtype: str) -> None:
        self.weights = {name: oprt.asarray(array, dtype) for name, array in weights.items()}
        self.layers, self.heads = config["n_layer"], config["n_head"]
        self.context, self.width = config["n_positions"], config["n_embd"]
        self.epsilon = config.get("layer_norm_epsilon", 1e-5)

    def __call__(self, tokens: Any, positions: Any, caches: Any = None) -> Any:
        """The last hidden states. A layer's cache holds the keys and values of earlier tokens."""
        x = self.weights["wte.weight"][tokens] + self.weights["wpe.weight"][positions]
        for layer, cache in enumerate(caches or [None] * self.layers):
            at = f"h.{layer}"
            heard = self.attend(self.norm(x, f"{at}.ln_1"), f"{at}.attn", positions, cache)
            x = x + self.linear(heard, f"{at}.attn.c_proj")
            inner = self.linear(self.norm(x, f"{at}.ln_2"), f"{at}.mlp.c_fc")
            x = x + self.linear(ops.gelu(inner, approximate="tanh"), f"{at}.mlp.c_proj")
        return self.norm(x, "ln_f")

    def attend(self, x: Any, name: str, positions: Any, cache: Any) -> Any:
        packed = self.linear(x, f"{name}.c_attn").reshape(*x.shape[:2], 3, self.heads, -1)
        qkv = packed.transpose(2, 0, 3, 1, 4)
        if cache is None:
            heard = ops.attention(*qkv, causal=True)
        else:
            cache[:, :, :, positions] = qkv[1:]
            heard = ops.attention(qkv[0], *cache, causal=True, lengths=positions[-1] + 1)
        return heard.transpose(0, 2, 1, 3).reshape(x.shape)

    def linear(self, x: Any, name: str) -> Any:
        return ops.linear(x, self.weights[f"{name}.weight"], self.weights[f"{name}.bias"])

    def norm(self, x: Any, name: str) -> Any:
        w, b = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return ops.layer_norm(x, w, b, epsilon=self.epsilon)


@oprt.jit(mutates="state")
def advance(model: GPT, state: dict[str, Any], count: int, top_k: int | None) -> None:
    """Read the next `count` tokens, and append one. All that changes is in arrays on the device."""
    positions = state["position"] + ops.arange(count, dtype="int32")
    hidden = model(state["tokens"][:, positions], positions, state["caches"])
    logits = ops.linear(hidden[:, -1], model.weights["wte.weight"])
    state["position"] += count
    state["tokens"][:, state["position"]] = sample(
        logits, state["key"], state["temperature"], top_k
    )


def sample(logits: Any, key: Any, temperature: Any, top_k: int | None) -> Any:
    if top_k == 1:
        return ops.argmax(logits, -1)
    key[...], draw = random.split(key)
    if top_k is None:
        return random.categorical(draw, logits / temperature)
    logits, tokens = ops.topk(logits, min(top_k, logits.shape[-1]))
    chosen = random.categorical(draw, logits / temperature)
    return ops.take_along_axis(tokens, chosen[:, None], 1)[:, 0]


def generate(
    model: GPT,
    prompts: Any,
    count: int,
    temperature: float = 1.0,
    top_k: int | None = None,
    seed: int = 0,
) -> Any:
    """`count` more tokens for each row of `prompts`. The host waits only for the last."""
    batch, length = np.shape(prompts)
    if not 0 < length <= model.context - count:
        raise ValueError(
            f"The prompt has {length} tokens. It needs at least 1, and with the {count} new ones "
            f"must fit the model's context of {model.context}."
        )
    if count < 1 or not temperature >= 0 or (top_k is not None and top_k < 1):
        raise ValueError("The count and top-k must be positive, and the temperature not negative.")
    shape = (2, batch, model.heads, length + count, model.width // model.heads)
    dtype = model.weights["wte.weight"].dtype
    state = {
        "tokens": oprt.asarray(np.pad(prompts, [(0, 0), (0, count)]), "int32"),
        "caches": [oprt.empty(shape, dtype) for _ in range(model.layers)],
        "position": oprt.zeros((), "int32"),
        "temperature": oprt.asarray(temperature, "float32"),
        "key": random.key(seed),
    }
    for unread in [length] + [1] * (count - 1):
        advance(model, state, unread, top_k if temperature else 1)
    return state["tokens"].numpy()[:, length:]


def untrained(config: Mapping[str, Any], dtype: str) -> GPT:
    width, rng = config["n_embd"], np.random.default_rng(0)
    rows = {"wte": config["vocab_size"], "wpe": config["n_positions"]}
    weights = {f"{name}.weight": rng.normal(0, 0.02, (n, width)) for name, n in rows.items()}
    layers = [f"h.{layer}" for layer in range(config["n_layer"])]
    for name in ["ln_f", *(f"{at}.ln_{n}" for at in layers for n in (1, 2))]:
        weights |= {f"{name}.weight": np.ones(width), f"{name}.bias": np.zeros(width)}
    widths = {
        "attn.c_attn": (3, 1),
        "attn.c_proj": (1, 1),
        "mlp.c_fc": (4, 1),
        "mlp.c_proj": (1, 4),
    }
    for at in layers:
        for name, (outputs, inputs) in widths.items():
            weights[f"{at}.{name}.weight"] = rng.normal(0, 0.02, (outputs * width, inputs * width))
            weights[f"{at}.{name}.bias"] = np.zeros(outputs * width)
    return GPT(config, weights, dtype)


def train(model: GPT, tokens: Any, steps: int, batch: int = 16) -> Iterator[Any]:
    """Update the model in place, on random passages of the tokens. Yields each step's loss."""
    length = min(model.context, len(tokens) - 1)
    optimizer = optim.AdamW(
        lambda step: 1e-3 * ops.minimum((step + 1) / 20, 1) * (1 + ops.cos(math.pi * step / steps)),
        weight_decay=0.1,
        decays=lambda name, p: p.ndim > 1,
        master_weights=True,
    )

    def loss_of(model: GPT, passages: Any) -> Any:
        hidden = model(passages[:, :-1], slice(length))
        return ops.linear_cross_entropy(hidden, model.weights["wte.weight"], passages[:, 1:])

    @oprt.jit(mutates=("model", "state", "key"))
    def step(model: GPT, state: Any, key: Any, tokens: Any) -> Any:
        key[...], draw = random.split(key)
        starts = (random.uniform(draw, (batch, 1), "float64") * (len(tokens) - length)).astype(int)
        loss, grads = oprt.value_and_grad(loss_of)(model, tokens[starts + ops.arange(length + 1)])
        optimizer.step(model, optim.clip_by_global_norm(grads, 1.0)[0], state)
        return loss

    state, key, tokens = optimizer.init(model), random.key(0), oprt.asarray(tokens, "int32")
    for _ in range(steps):
        yield step(model, state, key, tokens)


def transposed(weights: Mapping[str, Any]) -> dict[str, Any]:
    """GPT-2's files hold each layer's matrix as [inputs, outputs], unlike `ops.linear`."""
    return {name: w.T.copy() if name.startswith("h.") else w for name, w in weights.items()}


def load(model: str, dtype: str) -> tuple[Any, GPT]:
    """The tokenizer and the model, from a folder or else from the hub."""

    def path(name: str) -> Path:
        try:
            file = Path(model, name) if Path(model).is_dir() else Path(hf_hub_download(model, name))
        except (OSError, ValueError) as error:
            raise ValueError(f"{model} is no folder, and the hub gave no {name}: {error}") from None
        return file.resolve(strict=True)

    config = json.loads(path("config.json").read_bytes())
    for name, value in ASSUMED.items():
        if config.get(name, value) != value:
            raise ValueError(f"{model} has {name}={config[name]}, but this code needs {value}.")
    if missing := SMALL.keys() - config.keys() - ASSUMED.keys():
        raise ValueError(f"The config.json of {model} lacks {', '.join(sorted(missing))}.")
    stored = load_file(path("model.safetensors")).items()
    weights = {name.removeprefix("transformer."): w for name, w in stored if w.ndim in (1, 2)}
    tokenizer = Tokenizer.from_buffer(path("tokenizer.json").read_bytes())
    return tokenizer, GPT(config, transposed(weights), dtype)


def read_text(file: Path) -> str:
    try:
        text = file.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 text: see byte {error.start}.") from None
    if len(text.split()) < 2:
        raise ValueError(f"{file} is empty, or too short to learn from.")
    return text


def train_command(file: Path, steps: int, save: Path | None, dtype: str) -> None:
    if steps < 1:
        raise ValueError(f"--steps must be at least 1, got {steps}.")
    text, tokenizer = read_text(file), ByteLevelBPETokenizer()
    if save:
        save.mkdir(parents=True)  # Before the work, and never over another model.
    tokenizer.train_from_iterator([text], vocab_size=1024, show_progress=False)
    tokens, config = tokenizer.encode(text).ids, SMALL | {"vocab_size": tokenizer.get_vocab_size()}
    model = untrained(config, dtype)
    with Progress() as bar:
        task = bar.add_task("compiling", total=steps)
        for done, loss in enumerate(train(model, tokens, steps), 1):
            if done % 10 == 1 or done == steps:  # Reading the loss waits for the device.
                bar.update(task, completed=done, description=f"loss {float(loss):.3f}")
    if save:
        weights = {name: w.numpy().astype("float32") for name, w in model.weights.items()}
        save_file(transposed(weights), save / "model.safetensors")
        (save / "config.json").write_text(json.dumps(config))
        tokenizer.save(str(save / "tokenizer.json"))
    (written,) = generate(model, [tokens[:1]], model.context - 1, 0.8, 40)
    print(tokenizer.decode([tokens[0], *written]))


def generate_command(prompt: str, model: str, dtype: str, **sampling: Any) -> None:
    tokenizer, gpt = load(model, dtype)
    (written,) = generate(gpt, [tokenizer.encode(prompt).ids], **sampling)
    text = tokenizer.decode(written.tolist(), skip_special_tokens=False)
    print(prompt + text.partition("<|endoftext|>")[0])


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small GPT-2, or write with one.")
    commands = parser.add_subparsers(required=True)
    training, writing = commands.add_parser("train"), commands.add_parser("generate")
    training.add_argument("file", type=Path, help="text in UTF-8")
    training.add_argument("--steps", type=int, default=500)
    training.add_argument("--save", type=Path, help="a new folder, for generate's --model")
    writing.add_argument("prompt")
    writing.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    writing.add_argument("--count", type=int, default=64, help="of new tokens")
    writing.add_argument("--temperature", type=float, default=0.8, help="0 takes the likeliest")
    writing.add_argument("--top-k", type=int, default=40)
    writing.add_argument("--seed", type=int, default=0)
    for each, command in [(training, train_command), (writing, generate_command)]:
        each.add_argument("--dtype", default="float32", choices=["bfloat16", "float32"])
        each.set_defaults(command=command)
    arguments = vars(parser.parse_args())
    try:
        arguments.pop("command")(**arguments)
    except (OSError, ValueError, SafetensorError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
