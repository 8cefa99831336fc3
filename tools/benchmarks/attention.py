"""Attention, forward and backward. Shapes are (batch, heads, length, width)."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F  # noqa: N812
from torch.nn.attention import SDPBackend, sdpa_kernel

import oprt
from oprt import ops

from .checking import both_ways, widened
from .timing import Result, checked_race, peak_mebibytes, quickest

# The queries' shape, and how many heads the keys and values have.
BACKWARD_SHAPES = [((4, 16, 4096, 128), 16), ((1, 16, 8192, 64), 16), ((2, 32, 2048, 128), 8)]
FORWARD_SHAPES = [((256, 12, 128, 32), True), ((8, 16, 4096, 128), False)]


def attention(compilers: bool) -> Iterator[Result]:
    for shape, is_masked in FORWARD_SHAPES:
        q, k, v = torch.randn(3, *shape, dtype=torch.float16, device="cuda")
        masks = [torch.randn_like(q[:, :1, None, :, 0]).contiguous()] if is_masked else []
        inputs = [q, k, v, *masks]
        contenders = {
            "oprt": partial(ops.attention, *inputs),
            "torch": partial(F.scaled_dot_product_attention, *inputs),
        }
        expected, eager = F.scaled_dot_product_attention(*widened(inputs)), contenders["torch"]()
        times = checked_race(contenders, expected, eager=eager, sustained=True, rounds=11)
        yield Result(f"Attention{' with a mask' * is_masked}, {shape}", times, "torch", 1)


def attention_backward(compilers: bool) -> Iterator[Result]:
    """Times are the GPU's alone, so entering a context costs neither side anything."""

    @oprt.jit
    def ours(dy: Any, *inputs: Any) -> Any:
        y, pullback = oprt.vjp(lambda q, k, v: ops.attention(q, k, v, causal=True), *inputs)
        return y, *pullback(dy)

    for shape, key_heads in BACKWARD_SHAPES:
        batch, heads, *rest = shape
        normal = partial(torch.randn, dtype=torch.bfloat16, device="cuda")
        inputs = [normal(batch, count, *rest) for count in (heads, heads, key_heads, key_heads)]
        grouped = key_heads != heads
        theirs = partial(
            both_ways, partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=grouped)
        )
        contenders = {
            "oprt": partial(_within, partial(oprt.options, deterministic=False), ours, *inputs),
            "oprt, deterministic": partial(ours, *inputs),
            "torch": partial(theirs, *inputs),
            "torch's cuDNN": partial(
                _within, partial(sdpa_kernel, SDPBackend.CUDNN_ATTENTION), theirs, *inputs
            ),
        }
        expected = theirs(*widened(inputs))
        others = {"oprt, deterministic": expected}
        times = checked_race(contenders, expected, eager=theirs(*inputs), others=others, calls=10)
        peaks = {name: peak_mebibytes(contender) for name, contender in contenders.items()}

        peer = quickest(times)
        work = f"Causal attention, forward and backward, {shape}"
        work += f" with {key_heads} key heads" * grouped
        for figures, what, bar, unit in [
            (times, "GPU time", 1.05, "µs"),
            (peaks, "peak memory", 1.5, "MiB"),
        ]:
            default = figures.pop("oprt, deterministic")
            yield Result(f"{work}, deterministic=False, {what}", figures, peer, bar, unit)
            yield Result(f"{work}, default, {what}", figures | {"oprt": default}, peer, None, unit)


def _within(context: Callable[[], Any], function: Callable[..., Any], *inputs: Any) -> Any:
    with context():
        return function(*inputs)
