"""Ordinary ops, one at a time or in the smallest idioms, against eager torch's GPU time."""

from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F  # noqa: N812

import oprt
from oprt import ops

from .arrays import cross_entropy_case, embedding_case, table_gradient
from .cases import Array, Case, Function, bf16, f32, i32, i64


def case(name: str, inputs: list[Array], ours: Function, theirs: Function | None = None) -> Case:
    shapes = " ".join(dict.fromkeys(str(each.shape) for each in inputs))
    work = f"{name}, {shapes}, {str(inputs[0].dtype).removeprefix('torch.')}"
    return Case(work, inputs, ours, theirs)


def along(name: str, x: Array, axis: Any, theirs: str | None = None) -> Case:
    """A method that NumPy and torch both have."""

    def by(method: str) -> Function:
        return lambda x: getattr(x, method)(axis)

    return case(f"{name} over {axis}", [x], by(name), by(theirs or name))


def concat(name: str, parts: list[Array], axis: int) -> Case:
    functions = lambda *xs: ops.concat(xs, axis), lambda *xs: torch.cat(xs, axis)
    return Case(f"Concat of {name}", parts, *functions)


def gradient(function: Function) -> Function:
    return lambda x, dy: oprt.vjp(function, x)[1](dy)[0]


def every_other(x: Any, dy: Any) -> Any:
    return torch.ops.aten.slice_backward(dy, x.shape, 1, 0, x.shape[1], 2)


def pooled(x: Any) -> Any:
    return x.reshape(*x.shape[:2], x.shape[2] // 2, 2, -1, 2).max((3, 5))


def group_norm(x: Any) -> Any:
    return ops.layer_norm(x.reshape(len(x), 8, -1)).reshape(x.shape)


def with_assignment(copy: Function, index: Function) -> Function:
    def assigned(x: Any) -> Any:
        y = copy(x)
        y[index(x)] = 0
        return y

    return assigned


def assignment(name: str, x: Array, index: Function) -> Case:
    return case(name, [x], *(with_assignment(copy, index) for copy in (np.copy, torch.clone)))


SQUARE, WIDE, ODD, FLAT = bf16(8192, 8192), f32(4096, 8192), bf16(8191, 4099), f32(2**25)
IMAGES, LATE_IMAGES, HEADS = bf16(128, 64, 56, 56), bf16(256, 512, 7, 7), bf16(16, 2048, 16, 128)
INTEGERS, FLAGS = i32(2**25, bound=10**6), Array((8192, 8192), torch.bool, 2)
POSITIVE = f32(2**25, then=torch.exp)

# fmt: off
# Shapes on which a simple kernel does badly: long or short axes, odd sizes, and repeated indices.
AWKWARD = [
    embedding_case(2**20, 64, 65536, "uniform", bar=1.2),
    embedding_case(2, 768, 65536, "uniform", bar=1.2),
    embedding_case(50257, 768, 65536, "uniform", bar=1.2),
    embedding_case(50257, 768, 65536, "half alike", bar=1.2),
    case("Gather's gradient along 1", [f32(1024, 32768), i64(8192, bound=32768), f32(1024, 8192)],
         partial(table_gradient, axis=1),
         lambda x, i, dy: torch.zeros_like(x).index_add_(1, i, dy)),
    case("Gather", [bf16(16, 2**22), i64(4, bound=16)], ops.gather,
         lambda x, i: x.index_select(0, i)),
    case("Gather from a slice", [bf16(65536, 2048), i64(64, bound=65536)],
         lambda x, i: x[:, 1:][i]),
    case("Matmul", [bf16(64, 1, 32, 32), bf16(1, 64, 32, 32)], lambda a, b: a @ b),
    *(case("q k^T over strided heads", [bf16(*shape)] * 2,
           lambda q, k: q.transpose(0, 2, 1, 3) @ k.transpose(0, 2, 3, 1),
           lambda q, k: q.permute(0, 2, 1, 3) @ k.permute(0, 2, 3, 1))
      for shape in [(32, 128, 12, 64), (16, 512, 16, 64)]),
    case("A dot product", [bf16(2**24, then=abs)] * 2, lambda a, b: a @ b),
    cross_entropy_case(4096, 50257, i64, Case, bar=1.2),
    cross_entropy_case(4096, 128256, i64, Case, bar=1.2),
    concat("100 unequal parts", [bf16(4096, 37 + at) for at in range(100)], 1),
    concat("columns 1001 + 1003", [bf16(32768, 1001), bf16(32768, 1003)], 1),
    along("sum", bf16(3, 2**23), 0),
    along("sum", bf16(2**23, 3, then=abs), 0),
    along("sum", bf16(64, 512, 1024), 1),
    along("sum", LATE_IMAGES, (0, 2, 3)),
    along("argmax", bf16(2**26), None),
    along("argmax", bf16(16, 21, 512, 512), 1),
    case("A channel bias", [LATE_IMAGES, bf16(512, 1, 1)], lambda x, b: x + b),
    case("The gradient of x[:, ::2]", [SQUARE, bf16(8192, 4096)],
         gradient(lambda x: x[:, ::2]), every_other),
    case("Softmax", [bf16(4096, 50257)], ops.softmax, lambda x: x.softmax(-1)),
]

SWEEP = [
    # Pointwise.
    case("x + y", [SQUARE] * 2, lambda x, y: x + y),
    case("x / y", [FLAT, POSITIVE], lambda x, y: x / y),
    case("x + y of two dtypes", [WIDE, bf16(4096, 8192)], lambda x, y: x + y),
    case("x > y", [WIDE] * 2, lambda x, y: x > y),
    case("x & y", [FLAGS] * 2, lambda x, y: x & y),
    case("where", [FLAGS, SQUARE, SQUARE], np.where, torch.where),
    case("clip", [SQUARE], lambda x: x.clip(-1, 1)),
    case("exp", [FLAT], np.exp, torch.exp),
    case("log", [POSITIVE], np.log, torch.log),
    case("sin", [FLAT], np.sin, torch.sin),
    case("tanh", [Array((2**24,), torch.float64)], np.tanh, torch.tanh),
    case("arctan2", [FLAT] * 2, np.arctan2, torch.atan2),
    case("x ** 1.7", [POSITIVE], lambda x: x**1.7),
    case("x % 0.75", [FLAT], lambda x: x % 0.75),
    case("x // 7", [INTEGERS], lambda x: x // 7),
    case("x % y", [i64(2**24, bound=10**9), i64(2**24, bound=999, then=lambda y: y + 1)],
         lambda x, y: x % y),
    case("x ^ x >> 3", [INTEGERS], lambda x: x ^ x >> 3),
    case("A cast to bfloat16", [WIDE], lambda x: x.astype("bfloat16"), lambda x: x.bfloat16()),
    case("ones_like", [SQUARE], np.ones_like, torch.ones_like),
    # Broadcasts.
    case("A row's bias", [ODD, bf16(4099)], lambda x, b: x + b),
    case("A column's scale", [SQUARE, bf16(8192, 1)], lambda x, s: x * s),
    case("An outer sum", [f32(8192, 1), f32(4096)], lambda x, y: x + y),
    case("A channel's scale", [IMAGES, bf16(64, 1, 1)], lambda x, s: x * s),
    case("A bias on three columns", [f32(2**23, 3), f32(3)], lambda x, b: x + b),
    case("A padding mask", [bf16(16, 16, 512, 512), bf16(16, 1, 1, 512)], lambda x, m: x + m),
    # Views.
    case("x + x.T", [SQUARE], lambda x: x + x.T),
    case("diff", [WIDE], lambda x: np.diff(x), torch.diff),
    case("Every other column", [SQUARE], lambda x: x[:, ::2] * 2),
    case("Every other pixel", [IMAGES], lambda x: x[..., ::2, ::2] * 2),
    case("One column of three", [f32(2**23, 3)], lambda x: x[:, 1] * 2),
    case("Splitting heads", [HEADS], lambda x: x.swapaxes(1, 2),
         lambda x: x.swapaxes(1, 2).contiguous()),
    case("A gate of two halves", [SQUARE], lambda x: x[:, : len(x.T) // 2] * x[:, len(x.T) // 2 :]),
    case("Pixel shuffle", [bf16(32, 64, 2, 2, 64, 64)], lambda x: x.transpose(0, 1, 4, 2, 5, 3),
         lambda x: x.permute(0, 1, 4, 2, 5, 3).contiguous()),
    case("flip of rows", [SQUARE], lambda x: x[::-1], lambda x: x.flip(0)),
    case("flip of columns", [SQUARE], lambda x: x[:, ::-1], lambda x: x.flip(1)),
    case("roll", [WIDE], lambda x: np.roll(x, 3, 1), lambda x: x.roll(3, 1)),
    case("pad", [IMAGES], lambda x: np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]),
         lambda x: F.pad(x, [1] * 4)),
    case("pad by reflecting", [WIDE], lambda x: np.pad(x, [(0, 0), (3, 3)], "reflect"),
         lambda x: F.pad(x, [3, 3], "reflect")),
    case("tile", [bf16(2048, 4096)], lambda x: np.tile(x, (2, 3)), lambda x: x.tile(2, 3)),
    case("repeat", [bf16(16, 4, 2048, 128)], lambda x: np.repeat(x, 4, 1),
         lambda x: x.repeat_interleave(4, 1)),
    case("tril", [SQUARE], np.tril, torch.tril),
    concat("two blocks of rows", [ODD] * 2, 0),
    concat("a cache and one step", [bf16(32, 8, 2047, 128), bf16(32, 8, 1, 128)], 2),
    concat("eight sets of channels", [bf16(128, 32, 28, 28)] * 8, 1),
    case("stack on the last axis", [f32(2**23)] * 3, lambda *xs: np.stack(xs, -1),
         lambda *xs: torch.stack(xs, -1)),
    assignment("Zeroing a border", WIDE, lambda x: np.s_[:, :3]),
    assignment("Zeroing by a mask", WIDE, lambda x: x < 0),
    # Gathers and scatters.
    case("Embedding", [bf16(50257, 768), i64(32, 2048, bound=50257)],
         ops.gather, lambda table, ids: F.embedding(ids, table)),
    case("Gather of elements", [FLAT, i64(2**23, bound=2**25)], lambda x, i: x[i]),
    case("Gather of columns", [WIDE, i64(4096, bound=8192)], lambda x, i: x[:, i]),
    case("Gather of short rows", [f32(2**22, 3), i64(2**22, bound=2**22)], lambda x, i: x[i]),
    case("x[rows, columns]", [WIDE, i64(2**22, bound=4096), i64(2**22, bound=8192)],
         lambda x, i, j: x[i, j]),
    case("take_along_axis", [WIDE, i64(4096, 2048, bound=8192)],
         lambda x, i: np.take_along_axis(x, i, 1), lambda x, i: x.gather(1, i)),
    case("One-hot", [i64(2**18, bound=128), f32(128)],
         lambda i, x: (i[:, None] == np.arange(len(x))).astype("float32"),
         lambda i, x: F.one_hot(i, len(x)).float()),
    # Reductions.
    along("sum", POSITIVE, None),
    along("sum", ODD, 0),
    along("sum", ODD, 1),
    along("sum", f32(2**23, 4), 1),
    along("sum", f32(8, 2**22, then=abs), 1),
    along("sum", bf16(4096, 8, 2048), 1),
    along("sum", FLAGS, 1),
    along("sum", INTEGERS, None),
    along("mean", LATE_IMAGES, (2, 3)),
    along("mean", IMAGES, (0, 2, 3)),
    along("mean", IMAGES, 1),
    along("max", SQUARE, 0, "amax"),
    along("max", bf16(2**20, 50), 1, "amax"),
    along("min", WIDE, (0, 1), "amin"),
    along("argmax", bf16(256, 128256), 1),
    along("argmax", WIDE, 0),
    along("argmin", f32(2**20, 32), 1),
    along("any", FLAGS, 0),
    along("all", FLAGS, 1),
    along("prod", f32(2**22, 8), 1),
    along("cumsum", WIDE, 0),
    along("cumsum", i32(4096, 4096, bound=100), 1),
    case("var of rows", [WIDE], lambda x: x.var(1), lambda x: x.var(1, correction=0)),
    case("std of columns", [WIDE], lambda x: x.std(0), lambda x: x.std(0, correction=0)),
    case("norm of rows", [f32(2**18, 128)], lambda x: np.linalg.norm(x, axis=1),
         lambda x: torch.linalg.norm(x, dim=1)),
    case("logsumexp", [bf16(2048, 32000)], lambda x: ops.logsumexp(x, 1), lambda x: x.logsumexp(1)),
    case("Mean squared error", [WIDE] * 2, lambda x, y: ((x - y) ** 2).mean(), F.mse_loss),
    case("Max pooling by a reshape", [IMAGES], pooled, lambda x: F.max_pool2d(x, 2)),
    # Norms.
    *(case(f"Softmax over {axis}", [x],
           partial(ops.softmax, axis=axis), partial(F.softmax, dim=axis))
      for x, axis in [(f32(2**21, 10), 1), (bf16(64, 12, 197, 197), 3), (bf16(16, 21, 256, 256), 1),
                      (WIDE, 0)]),
    case("LogSoftmax", [bf16(2048, 32000)], ops.log_softmax, lambda x: x.log_softmax(-1)),
    *(case("LayerNorm", [x], ops.layer_norm, lambda x: F.layer_norm(x, x.shape[1:]))
      for x in (bf16(2**19, 96), ODD)),
    case("RMSNorm", [bf16(16384, 4096), bf16(4096)], ops.rms_norm,
         lambda x, w: F.rms_norm(x, w.shape, w, 1e-5)),
    case("Group norm by a reshape", [bf16(512, 64, 28, 28)], group_norm,
         lambda x: F.group_norm(x, 8)),
    # Products.
    *(case("Matmul", [a, b], lambda a, b: a @ b) for a, b in [
        (SQUARE, bf16(8192)), (bf16(8192), SQUARE), (bf16(4099, 1001), bf16(1001, 2049)),
        (f32(2**20, 3), f32(3, 3)), (f32(65536, 4, 4), f32(65536, 4, 4)),
        (bf16(256, 512, 64), bf16(256, 64, 512)),
    ]),
    case("A Gram matrix", [f32(2**18, 64)], lambda x: x.T @ x),
    *(case(f"einsum {formula}", inputs, partial(np.einsum, formula), partial(torch.einsum, formula))
      for formula, inputs in [("ij,ij->i", [WIDE] * 2),
                              ("bshd,hde->bse", [bf16(16, 512, 16, 64), bf16(16, 64, 1024)])]),
]
# fmt: on
