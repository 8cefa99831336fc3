"""GPT-2 and Llama, each written once over a library of functions: oprt's or torch's."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F  # noqa: N812

from oprt import ops

Arrays = dict[str, Any]


class InOprt:
    linear, layer_norm, rms_norm = ops.linear, ops.layer_norm, ops.rms_norm
    silu, rope, rows, split = ops.swish, ops.rope, ops.gather, ops.split

    @staticmethod
    def gelu(x: Any) -> Any:
        return ops.gelu(x, approximate="tanh")

    @staticmethod
    def attention(q: Any, k: Any, v: Any) -> Any:
        return ops.attention(q, k, v, causal=True)

    @staticmethod
    def loss(x: Any, w: Any, labels: Any) -> Any:
        return ops.linear_cross_entropy(x, w, labels)


class InTorch:
    """As a careful user would write it. `like` has the parameters' dtype and device."""

    linear, silu = staticmethod(F.linear), staticmethod(F.silu)

    def __init__(self, model: "Decoder", like: Any) -> None:
        half = model.width // model.heads // 2
        angles = torch.arange(model.length)[:, None] * 10000 ** -(torch.arange(half) / half)
        self.cos, self.sin = angles.cos().to(like), angles.sin().to(like)

    @staticmethod
    def split(x: Any, cuts: list[int], axis: int) -> Any:
        first, second = cuts
        return x.split([first, second - first, x.shape[axis] - second], axis)

    @staticmethod
    def rows(table: Any, ids: Any) -> Any:
        return F.embedding(ids, table)

    @staticmethod
    def layer_norm(x: Any, scale: Any, bias: Any) -> Any:
        return F.layer_norm(x, scale.shape, scale, bias)

    @staticmethod
    def rms_norm(x: Any, scale: Any) -> Any:
        return F.rms_norm(x, scale.shape, scale, 1e-5)

    @staticmethod
    def gelu(x: Any) -> Any:
        return F.gelu(x, approximate="tanh")

    def rope(self, x: Any) -> Any:
        a, b = x.transpose(1, 2).chunk(2, -1)  # In memory's order, so that nothing is transposed.
        cos, sin = self.cos[:, None], self.sin[:, None]
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).transpose(1, 2)

    @staticmethod
    def attention(q: Any, k: Any, v: Any) -> Any:
        is_grouped = q.shape != k.shape
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=is_grouped)

    @staticmethod
    def loss(x: Any, w: Any, labels: Any) -> Any:
        bias = None
        if extra := -len(w) % 64:  # Unaligned matmuls are several times slower.
            bias = F.pad(w.new_zeros(len(w)), (0, extra), value=-math.inf)
            w = F.pad(w, (0, 0, 0, extra))
        return F.cross_entropy(F.linear(x, w, bias).flatten(0, 1).float(), labels.flatten())


@dataclass(frozen=True)
class Decoder:
    """`f` is the library. `layer` is an argument, so that it can be compiled by itself."""

    layers: int
    width: int
    hidden: int
    heads: int
    shared_heads: int  # Of keys and values.
    words: int
    batch: int
    length: int

    def parameters(self) -> Arrays:
        def drawn(shapes: Arrays) -> Arrays:
            return {
                name: torch.randn(shape) * 0.02 + name.endswith("norm")
                for name, shape in shapes.items()
            }

        outer, inner = self.shapes()
        return drawn(outer) | {"layers": [drawn(inner) for _ in range(self.layers)]}

    def shapes(self) -> tuple[Arrays, Arrays]:
        """Of the parameters outside the layers, and of each layer's."""
        raise NotImplementedError

    def attend(self, f: Any, qkv: Any, turn: Callable[[Any], Any]) -> Any:
        batch, length, _ = qkv.shape
        size = self.width // self.heads
        parts = f.split(qkv, [self.width, self.width + self.shared_heads * size], -1)
        q, k, v = (x.reshape(batch, length, -1, size).swapaxes(1, 2) for x in parts)
        y = f.attention(turn(q), turn(k), v)
        return y.swapaxes(1, 2).reshape(batch, length, self.width)


class GPT2(Decoder):
    def shapes(self) -> tuple[Arrays, Arrays]:
        d = self.width
        outer = {"words": (self.words, d), "places": (self.length, d), "norm": d, "norm_b": d}
        inner = {"first_norm": (d,), "qkv": (3 * d, d), "out": (d, d), "second_norm": (d,)}
        inner |= {"up": (self.hidden, d), "down": (d, self.hidden)}
        return outer, inner | {f"{name}_b": shape[0] for name, shape in inner.items()}

    def layer(self, f: Any, p: Arrays, x: Any) -> Any:
        qkv = f.linear(f.layer_norm(x, p["first_norm"], p["first_norm_b"]), p["qkv"], p["qkv_b"])
        x = x + f.linear(self.attend(f, qkv, lambda x: x), p["out"], p["out_b"])
        h = f.linear(f.layer_norm(x, p["second_norm"], p["second_norm_b"]), p["up"], p["up_b"])
        return x + f.linear(f.gelu(h), p["down"], p["down_b"])

    def loss(self, f: Any, layer: Callable[..., Any], p: Arrays, ids: Any, labels: Any) -> Any:
        x = f.rows(p["words"], ids) + p["places"]
        for each in p["layers"]:
            x = layer(f, each, x)
        return f.loss(f.layer_norm(x, p["norm"], p["norm_b"]), p["words"], labels)


class Llama(Decoder):
    def shapes(self) -> tuple[Arrays, Arrays]:
        d, hidden = self.width, self.hidden
        qkv = d + 2 * self.shared_heads * d // self.heads
        inner = {"first_norm": d, "qkv": (qkv, d), "out": (d, d), "second_norm": d}
        inner |= {"gate": (hidden, d), "up": (hidden, d), "down": (d, hidden)}
        return {"words": (self.words, d), "norm": d, "head": (self.words, d)}, inner

    def layer(self, f: Any, p: Arrays, x: Any) -> Any:
        qkv = f.linear(f.rms_norm(x, p["first_norm"]), p["qkv"])
        x = x + f.linear(self.attend(f, qkv, f.rope), p["out"])
        h = f.rms_norm(x, p["second_norm"])
        return x + f.linear(f.silu(f.linear(h, p["gate"])) * f.linear(h, p["up"]), p["down"])

    def loss(self, f: Any, layer: Callable[..., Any], p: Arrays, ids: Any, labels: Any) -> Any:
        x = f.rows(p["words"], ids)
        for each in p["layers"]:
            x = layer(f, each, x)
        return f.loss(f.rms_norm(x, p["norm"]), p["head"], labels)


GPT2_SMALL = GPT2(12, 768, 3072, heads=12, shared_heads=12, words=50257, batch=16, length=1024)
SMALL_LLAMA = Llama(8, 1024, 2816, heads=16, shared_heads=4, words=32000, batch=8, length=2048)
