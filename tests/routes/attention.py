"""Attention on awkward shapes and data, against float64 in torch."""

import copy
import math
import random
from typing import NamedTuple

import torch

import oprt
from oprt import ops

QUERIES = [1, 1, 2, 3, 17, 64, 65, 128, 130, 256, 300]
KEYS = [1, 2, 7, 63, 64, 65, 128, 128, 129, 192, 200, 256, 320, 391]
WIDTHS = [8, 24, 32, 40, 64, 64, 72, 96, 128, 128, 136, 160, 192, 200, 256]
MASKS = [None, None, None, "bool", "bool row", "additive", "additive row", "float32"]
RESULTS = ("alone", "y", "dq", "dk", "dv")


class Case(NamedTuple):
    batch: int
    heads: int
    groups: int
    queries: int
    keys: int
    width: int
    value_width: int
    dtype: str = "bfloat16"
    mask: str | None = None
    causal: bool = False
    deterministic: bool = True
    heads_inside: bool = False  # Whether the arrays lie as [batch, length, heads, width].


def drawn(seed):
    pick = random.Random(seed).choice
    width = pick(WIDTHS)
    return Case(
        pick([1, 1, 2, 3]),
        *pick([(1, 1), (2, 2), (3, 3), (4, 2), (4, 1)]),
        pick(QUERIES),
        pick(KEYS),
        width,
        pick([width, width, pick(WIDTHS)]),
        pick(["float16", "bfloat16"]),
        pick(MASKS),
        *(pick([False, True]) for _ in range(3)),
    )


def inputs_of(case, device):
    generator = torch.Generator().manual_seed(0)

    def normal(*shape, dtype=case.dtype):
        return torch.randn(shape, generator=generator).to(device, getattr(torch, dtype))

    def in_heads(heads, length, width):
        if case.heads_inside:
            return normal(case.batch, length, heads, width).transpose(1, 2)
        return normal(case.batch, heads, length, width)

    mask = None
    if case.mask:
        rows = (1, 1) if case.mask.endswith("row") else (case.heads, case.queries)
        dtype = case.mask if case.mask == "float32" else case.dtype
        mask = normal(case.batch, *rows, case.keys, dtype=dtype)
        mask[..., 0] = 0
        mask = mask > -0.5 if case.mask.startswith("bool") else mask
    return {
        "q": in_heads(case.heads, case.queries, case.width),
        "k": in_heads(case.groups, case.keys, case.width),
        "v": in_heads(case.groups, case.keys, case.value_width),
        "mask": mask,
        "dy": in_heads(case.heads, case.queries, case.value_width),
    }


def scores_near(level):
    def change(q, k, **_):
        size = math.sqrt(abs(level) * math.sqrt(q.shape[-1]))
        q[..., 0], k[..., 0] = size, math.copysign(size, level)

    return change


def peaked(q, k, **_):
    q *= 30
    k *= 30


def nan_in(name):
    def change(**inputs):
        inputs[name][0, 0, 0, 0] = math.nan

    return change


def masked(index, number):
    """`number` is for an additive mask. None stands for the lowest that it can hold."""

    def change(mask, **_):
        lowest = False if mask.dtype is torch.bool else torch.finfo(mask.dtype).min
        mask[index] = lowest if number is None or not lowest else number

    return change


def data_for(case):
    """Ways to change the inputs, by name."""
    data = {"plain": lambda **_: None, "peaked": peaked}
    data |= {f"scores near {level}": scores_near(level) for level in (-128, 128, -3000)}
    data |= {f"NaN in {name}": nan_in(name) for name in ("q", "k", "v", "dy")}
    places = {"a row": (0, 0, -1), "a head": (0, 0), "early keys": (..., slice(case.keys // 2))}
    numbers = [-math.inf] if case.mask else []
    if case.mask and not case.mask.startswith("bool"):
        numbers += [-1e4, None] + [-1e7, -1e9] * (
            case.mask == "float32" or case.dtype == "bfloat16"
        )
    for number in numbers:
        data |= {f"{name} at {number or 'min'}": masked(at, number) for name, at in places.items()}
    return data


def reference(case, q, k, v, mask, dy):
    """Each result, the size of its elements' terms, and the largest score that float32 rounds."""
    q, k, v, dy = (x.double() for x in (q, k, v, dy))
    k, v = (x.repeat_interleave(case.heads // case.groups, 1) for x in (k, v))
    scores = q @ k.mT / math.sqrt(case.width)
    if mask is not None:
        bias = mask.double().log() if mask.dtype is torch.bool else mask.double()
        scores = scores * (bias > -1e8) + bias  # In float32, such a mask absorbs the scores.
    if case.causal:
        scores = scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -math.inf)
    p = scores.softmax(-1).masked_fill((scores == -math.inf).all(-1, keepdim=True), 0)

    def chained(q, k, v, dy, sign):
        y = p @ v
        ds = p * (dy @ v.mT + sign * (dy * y).sum(-1, keepdim=True)) / math.sqrt(case.width)
        dk, dv = (x.unflatten(1, (case.groups, -1)).sum(2) for x in (ds.mT @ q, p.mT @ dy))
        return y, y, ds @ k, dk, dv

    sizes = chained(q.abs(), k.abs(), v.abs(), dy.abs(), 1)
    peak = scores.amax(-1).abs().nan_to_num(0, 0)
    # Past 1e6 a row's offset is taken out first, but for one row under the causal mask.
    is_blurred = case.causal and case.mask and case.mask.endswith("row")
    peak = peak.masked_fill(peak > (1e8 if is_blurred else 1e6), 0).max()
    return [(*pair, peak) for pair in zip(chained(q, k, v, dy, -1), sizes, strict=True)]


def fault_in(result, expected, size, peak):
    """What is wrong with a result, if anything is."""
    precision, result = torch.finfo(result.dtype), result.double()
    tainted = expected.isnan().any((2, 3), keepdim=True)  # A NaN may reach all of its own head.
    if (tainted & ~result.isnan().any((2, 3), keepdim=True)).any():
        return "lost a NaN"
    result, expected, size = (x.masked_fill(tainted, 0) for x in (result, expected, size))
    if not result.isfinite().all():
        return "not finite"
    allowed = (2 * precision.eps + 2**-22 * peak) * (size + size.mean()) + 1e-6
    excess = ((result - expected).abs() / allowed).max()
    return f"{excess:.1f} times the error allowed" if excess > 1 else None


def swept(case, device="cuda"):
    """The passes that cuDNN ran, and a line for each fault."""

    def attend(q, k, v, mask, dy=None):
        return ops.attention(q, k, v, mask, causal=case.causal)

    @oprt.jit
    def both_ways(q, k, v, mask, dy):
        y, pullback = oprt.vjp(lambda *qkv: attend(*qkv, mask), q, k, v)
        return y, *pullback(dy)

    forward, plain, faults = oprt.jit(attend), inputs_of(case, device), []
    with oprt.options(deterministic=case.deterministic):
        for name, change in data_for(case).items():
            change(**(inputs := copy.deepcopy(plain)))
            results = forward(**inputs), *both_ways(**inputs)
            for label, result, right in zip(
                RESULTS, results, reference(case, **inputs), strict=True
            ):
                if fault := fault_in(result, *right):
                    faults.append(f"{name}: {label}: {fault}")
            if name == "plain" and case.deterministic:
                again = [both_ways(**inputs) for _ in range(3)]
                if not all(all(map(torch.equal, results[1:], each)) for each in again):
                    faults.append("other bits at another call")
        steps = oprt.explain(both_ways, **inputs).steps
    return [step.source.split(", ")[1] for step in steps if step.backend == "cudnn"], faults
