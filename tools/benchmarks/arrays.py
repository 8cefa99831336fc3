"""Index arithmetic, gathers, losses, dropout and sorting, each with a bar of its own."""

import time
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F  # noqa: N812

import oprt
from oprt import ops
from oprt.planner.plan import Plan

from .cases import AgainstCompile, AgainstCopy, Case, bf16, f32, i32, i64, loss_and_gradient
from .timing import Result, checked_race, peak_mebibytes


def rope(concat: Any, x: Any, cos: Any, sin: Any) -> Any:
    half = x.shape[-1] // 2
    a, b = x[..., :half], x[..., half:]
    return concat([a * cos - b * sin, b * cos + a * sin], -1)


def rope_by_rotating(concat: Any, x: Any, cos: Any, sin: Any) -> Any:
    half = x.shape[-1] // 2
    return x * cos + concat([-x[..., half:], x[..., :half]], -1) * sin


def stencil(copy: Any, u: Any) -> Any:
    v = copy(u)
    v[1:-1, 1:-1] = 0.2 * (u[1:-1, 1:-1] + u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])
    return v


def table_gradient(table: Any, ids: Any, dy: Any, axis: int = 0) -> Any:
    return oprt.vjp(lambda table: ops.gather(table, ids, axis), table)[1](dy)[0]


def embedding_backward(table: Any, ids: Any, dy: Any) -> Any:
    """What torch's autograd runs for `F.embedding`."""
    return torch.ops.aten.embedding_dense_backward(dy, ids, len(table), -1, False)


def zipf(ids: torch.Tensor) -> torch.Tensor:
    """From uniform indices, ones whose chance falls as 1 / (index + 1)."""
    count = ids.max() + 1.0
    return (count ** (ids / count)).long() - 1


def half_alike(ids: torch.Tensor) -> torch.Tensor:
    return ids * (torch.rand(ids.shape, device=ids.device) < 0.5)


def embedding_case(rows: int, width: int, count: int, name: str, bar: float) -> Case:
    skew = {"uniform": torch.clone, "Zipf": zipf, "half alike": half_alike}[name]
    inputs = [bf16(rows, width), i64(count, bound=rows, then=skew), bf16(count, width)]
    work = f"Gather's gradient, {rows} x {width}, {count} indices, {name}"
    return Case(work, inputs, table_gradient, embedding_backward, bar=bar)


def cross_entropy_case(rows: int, classes: int, labels: Any, kind: type[Case], bar: float) -> Case:
    def theirs(logits: Any, labels: Any) -> Any:
        return F.cross_entropy(logits, labels.long())

    both_ways = partial(loss_and_gradient, theirs)
    return kind(
        f"Cross-entropy both ways, {rows} x {classes}, {labels.__name__} labels",
        [bf16(rows, classes), labels(rows, bound=classes)],
        oprt.value_and_grad(lambda *xs: ops.softmax_cross_entropy(*xs).mean()),
        theirs if kind is AgainstCompile else both_ways,
        bar=bar,
        reference=both_ways,
    )


def dropout_case(ours: Any, theirs: Any) -> Case:
    return AgainstCopy(
        f"Bias + {ours.name} + dropout, bfloat16",
        [bf16(16384, 4096), bf16(4096), i32(2, bound=2**31)],
        lambda x, bias, key: ops.dropout(ours(x + bias), key, rate=0.1),
        lambda x, bias, key: F.dropout(theirs(x + bias), 0.1),
        launches=1,
        reference=lambda x, bias, key: (
            theirs(x + bias) / 0.9 * (ops.dropout(torch.ones_like(x), key, rate=0.1) != 0)
        ),
    )


def topk_case(x: Any, k: int) -> Case:
    return Case(
        f"topk, {k} of {x.shape}, {x.dtype}",
        [x],
        lambda x: ops.topk(x, k),
        lambda x: x.topk(k),
        bar=1.3,
        reference=lambda x: [each[..., :k] for each in x.sort(descending=True, stable=True)],
    )


_fused = partial(AgainstCopy, bar=1.15, launches=1)
# fmt: off
FUSED_INDEXING = [
    _fused("RoPE, a concat of two halves", [bf16(8, 2048, 32, 128), *[bf16(2048, 1, 64)] * 2],
           partial(rope, ops.concat), partial(rope, torch.cat)),
    _fused("RoPE, by rotating half", [bf16(8, 32, 2048, 128), *[bf16(2048, 128)] * 2],
           partial(rope_by_rotating, ops.concat), partial(rope_by_rotating, torch.cat)),
    _fused("Embedding + LayerNorm",
           [bf16(128256, 1024), i64(32, 2048, bound=128256), bf16(1024), bf16(1024)],
           lambda table, ids, w, b: ops.layer_norm(table[ids], w, b),
           lambda table, ids, w, b: F.layer_norm(F.embedding(ids, table), w.shape, w, b)),
    *(_fused(f"A 5-point stencil with assignment, {size} x {size}", [f32(size, size)],
             partial(stencil, np.copy), partial(stencil, torch.clone)) for size in (8192, 6001)),
]
TRANSPOSES = [
    AgainstCopy(f"{name}, {shape}, {array.__name__}", [array(*shape)],
                lambda x, axes=axes: x.transpose(axes),
                lambda x, axes=axes: x.permute(axes).contiguous(), bar=1.25)
    for name, shape, axes in [
        ("A transposing copy", (8192, 8192), (1, 0)),
        ("A transposing copy", (8191, 6001), (1, 0)),
        ("NCHW to NHWC", (256, 64, 56, 56), (0, 2, 3, 1)),
        ("NHWC to NCHW", (256, 56, 56, 64), (0, 3, 1, 2)),
        ("NCHW to NHWC", (1024, 256, 14, 14), (0, 2, 3, 1)),
        ("NHWC to NCHW", (256, 224, 224, 3), (0, 3, 1, 2)),
    ]
    for array in (bf16, f32)
]
GATHER_GRADIENTS = [
    embedding_case(*sizes, skew, bar=1.0)
    for sizes in [(50257, 768, 16384), (2**20, 64, 65536), (32000, 4096, 8192)]
    for skew in ("uniform", "Zipf", "half alike")
]
CROSS_ENTROPY = [
    cross_entropy_case(*row, AgainstCompile, bar=0.9)
    for row in [(8192, 32000, i64), (8192, 50257, i64), (4096, 128256, i32), (2048, 149999, i64)]
]
DROPOUT = [dropout_case(ops.gelu, F.gelu), dropout_case(ops.relu, F.relu)]
SORTING = [
    *(Case(f"{name}, {x.shape}, {x.dtype}", [x], ours, theirs, bar=1.3)
      for x in (f32(2**18, 64), f32(16384, 1000), bf16(4096, 4096), f32(2**24))
      for name, ours, theirs in [
          ("sort", ops.sort, lambda x: x.sort().values),
          ("argsort", ops.argsort, lambda x: x.argsort(stable=True)),
      ]),
    *(topk_case(x, k) for x, k in [
        (f32(2**18, 64), 8), (f32(16384, 1000), 10), (bf16(256, 128256), 20), (f32(2**24), 32),
    ]),
    *(Case(f"cumsum, {x.shape}, axis {axis}", [x], lambda x, axis=axis: ops.cumsum(x, axis),
           lambda x, axis=axis: x.cumsum(axis), bar=1.3)
      for x, axis in [(f32(2**19, 64), 1), (f32(32768, 1000), 1), (f32(2**26), 0)]),
]
# fmt: on


def traced_write(compilers: bool, device: str = "cuda", rows: int = 4096) -> Iterator[Result]:
    @partial(oprt.jit, mutates=("cache",))
    def write(cache: Any, position: Any, row: Any) -> None:
        cache[position] = row

    cache, row = f32(rows, 16384).draw(device), f32(16384).draw(device)
    work, expected = f"Writing 64 KiB into {cache.nbytes >> 20} MiB", cache.clone()
    expected[::7] = row
    positions = [torch.tensor(at, device=device) for at in range(0, rows, 7)]
    with mock.patch.object(Plan, "__init__", autospec=True, side_effect=Plan.__init__) as spy:
        for position in positions:
            write(cache, position, row)
    yield Result(
        f"{work}, at many positions", {"oprt": spy.call_count, "one": 1}, "one", 1, "plans"
    )

    def ours() -> torch.Tensor:
        write(cache, positions[-1], row)
        return cache

    copy = partial(torch.empty_like(cache).copy_, cache)
    yield Result(work, checked_race({"oprt": ours, "copy": copy}, expected), "copy", 0.1)
    sizes = {"oprt": peak_mebibytes(ours), "the array": cache.nbytes / 2**20}
    yield Result(f"{work}, peak memory", sizes, "the array", 0.01, "MiB")


def many_slices(compilers: bool, device: str = "cuda", count: int = 1000) -> Iterator[Result]:
    def plan(slices: int) -> float:
        x = oprt.empty((slices, 256), device=device)
        start = time.perf_counter()
        oprt.explain(oprt.grad(lambda x: sum(ops.tanh(row) for row in x).sum()), x)
        return (time.perf_counter() - start) * 1e3

    times = {
        name: min(plan(slices) for _ in range(3))  # The first compiles the kernels.
        for name, slices in {"a tenth as many": count // 10, "oprt": count}.items()
    }
    yield Result(
        f"Planning the gradient through {count} slices", times, "a tenth as many", 12, "ms"
    )
