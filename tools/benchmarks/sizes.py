"""What a new size costs, and many sizes in turn."""

import contextlib
import itertools
import os
import random
import statistics
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F  # noqa: N812
from cuda.bindings import nvrtc

import oprt
from oprt import ops
from oprt.cuda.compiler import load_module

from .checking import assert_right
from .timing import Result, wall_time

LAYERS, WIDTH, HEADS, WORDS, LONGEST = 6, 768, 12, 30522, 512
FIRST_FEW, NEW_LENGTHS, KNOWN_LENGTHS = 5, 9, 200
SETTLING_CYCLES, TIMED_CYCLES = 4, 9
LEVEL = 1.001  # Memory counts as level within this ratio, a few MiB.

IN_TORCH = SimpleNamespace(
    gather=lambda table, ids: F.embedding(ids, table),
    linear=F.linear,
    gelu=F.gelu,
    layer_norm=lambda x, w, b: F.layer_norm(x, w.shape, w, b),
    attention=F.scaled_dot_product_attention,
    transpose=torch.permute,
)


def sizes(compilers: bool) -> Iterator[Result]:
    yield _softmax_kernels()
    weights = _weights(lambda tensor: tensor.half())
    exact = _weights(lambda tensor: tensor.half().float())
    jitted, reference = oprt.jit(partial(encoder, ops)), partial(encoder, IN_TORCH, exact)
    eager, with_arguments = partial(encoder, IN_TORCH, weights), partial(jitted, weights)
    # No length comes twice, since torch and oprt each keep what they have made for it.
    lengths = iter(random.Random(0).sample(range(8, LONGEST + 1), LONGEST - 7))
    for name, is_padded in {"no mask": False, "a padding mask": True}.items():
        new = [_sentence(n, is_padded) for n in itertools.islice(lengths, FIRST_FEW + NEW_LENGTHS)]
        yield from _new_lengths(f"Encoder, {name}", with_arguments, eager, reference, new)

    known = [_sentence(length, True) for length in itertools.islice(lengths, KNOWN_LENGTHS)]
    closed_over = oprt.jit(partial(encoder, ops, weights))
    for name, ours in {"as arguments": with_arguments, "closed over": closed_over}.items():
        yield from _cycling(f"Encoder, weights {name}, {len(known)} lengths", ours, known)
        for sentence in known:
            # cuDNN would take longer to plan all these for torch than the rest of the suite does.
            with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.EFFICIENT_ATTENTION):
                assert_right(ours(*sentence), reference(*sentence), eager(*sentence))


def encoder(library: Any, weights: Any, ids: Any, mask: Any = None) -> Any:
    """BERT, in the ops of oprt or of torch."""
    words, places, norm, layers = weights
    x = library.layer_norm(library.gather(words, ids) + places[: ids.shape[1]], *norm)
    mask = None if mask is None else (mask != 0)[:, None, None]
    for packed, merge, first_norm, up, down, second_norm in layers:
        heads = library.linear(x, *packed).reshape(*ids.shape, 3, HEADS, -1)
        heard = library.attention(*library.transpose(heads, (2, 0, 3, 1, 4)), mask)
        heard = library.transpose(heard, (0, 2, 1, 3)).reshape(x.shape)
        x = library.layer_norm(library.linear(heard, *merge) + x, *first_norm)
        inner = library.gelu(library.linear(x, *up))
        x = library.layer_norm(library.linear(inner, *down) + x, *second_norm)
    return x


def _weights(cast: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    draw = partial(torch.randn, generator=torch.Generator("cuda").manual_seed(0), device="cuda")

    def linear(inputs: int, outputs: int) -> Any:
        return cast(draw(outputs, inputs) / inputs**0.5), cast(draw(outputs) / 8)

    def norm() -> Any:
        return cast(1 + draw(WIDTH) / 8), cast(draw(WIDTH) / 8)

    def layer() -> Any:
        attention = linear(WIDTH, 3 * WIDTH), linear(WIDTH, WIDTH), norm()
        return *attention, linear(WIDTH, 4 * WIDTH), linear(4 * WIDTH, WIDTH), norm()

    tables = cast(draw(WORDS, WIDTH)), cast(draw(LONGEST, WIDTH))
    return *tables, norm(), [layer() for _ in range(LAYERS)]


def _sentence(length: int, is_padded: bool) -> list[torch.Tensor]:
    ids = torch.randint(WORDS, (1, length), device="cuda")
    mask = (torch.arange(length, device="cuda") < 0.8 * length).long()[None]
    return [ids, mask] if is_padded else [ids]


@contextlib.contextmanager
def _compilations() -> Iterator[mock.Mock]:
    """Its `call_count` is how often NVRTC has run, with no kernel in memory or on disk at first."""
    load_module.cache_clear()
    with (
        tempfile.TemporaryDirectory() as empty,
        mock.patch.dict(os.environ, OPRT_CACHE_DIR=empty),
        mock.patch.object(nvrtc, "nvrtcCompileProgram", wraps=nvrtc.nvrtcCompileProgram) as spy,
    ):
        yield spy


def _softmax_kernels() -> Result:
    with _compilations() as spy:
        for length, rows in zip(range(2, LONGEST + 1), itertools.cycle([1, 12, 1001, 4096, 7])):
            x = torch.randn(rows, length, dtype=torch.float16, device="cuda")
            assert_right(ops.softmax(x), x.float().softmax(-1))
    counts = {"oprt": spy.call_count, "the limit": 16}
    return Result(f"Softmax over lengths 2 to {LONGEST}", counts, "the limit", 1, "kernels")


def _new_lengths(
    work: str, ours: Any, eager: Any, reference: Any, sentences: list[Any]
) -> Iterator[Result]:
    times: dict[str, list[float]] = {"oprt": [], "eager": []}
    for turn, sentence in enumerate(sentences):
        # Both use cuDNN, so either might gain by coming second.
        for name, function in [("oprt", ours), ("eager", eager)][:: (-1) ** turn]:
            times[name].append(wall_time(partial(function, *sentence), 1) / 1e3)
        assert_right(ours(*sentence), reference(*sentence), eager(*sentence))
    for label, summary, bar in [("median", statistics.median, 1.2), ("slowest", max, None)]:
        figures = {name: summary(each[FIRST_FEW:]) for name, each in times.items()}
        yield Result(f"{work}, a new length, {label}", figures, "eager", bar, "ms")


def _cycling(work: str, ours: Any, sentences: list[Any]) -> Iterator[Result]:
    def cycle() -> None:
        for sentence in sentences:
            ours(*sentence)

    wall_time(cycle, SETTLING_CYCLES)
    before = _mebibytes()
    in_turn = statistics.median(wall_time(cycle, 1) for _ in range(TIMED_CYCLES)) / len(sentences)
    after = _mebibytes()
    steady = statistics.mean(_steady_time(partial(ours, *sentence)) for sentence in sentences)
    yield Result(f"{work} in turn", {"oprt": in_turn, "steady": steady}, "steady", 1.5)
    for place in before:
        figures = {"oprt": after[place], "before": before[place]}
        label = f"{work}, {place} memory after {TIMED_CYCLES} more cycles"
        yield Result(label, figures, "before", LEVEL, "MiB")


def _steady_time(contender: Callable[[], Any]) -> float:
    wall_time(contender, 4)
    return wall_time(contender, 12)


def _mebibytes() -> dict[str, float]:
    free, total = torch.cuda.mem_get_info()
    resident = int(Path("/proc/self/statm").read_bytes().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return {"device": (total - free) / 2**20, "host": resident / 2**20}
