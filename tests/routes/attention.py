"""Attention on awkward shapes and data, against float64 in torch."""

import copy
import math
import random
from typing import NamedTuple
from unittest import mock

import torch

import oprt
from oprt import ops
from oprt.backends.cudnn.attention import AttentionKernel
from tests.routes.scores import SCORES

QUERIES = [1, 1, 2, 3, 17, 64, 65, 128, 130, 256, 300]
KEYS = [1, 2, 7, 63, 64, 65, 128, 128, 129, 192, 200, 256, 320, 391]
WIDTHS = [8, 24, 32, 40, 64, 64, 72, 96, 128, 128, 136, 160, 192, 200, 256]
MASKS = [None, None, None, "bool", "bool row", "additive", "additive row", "float32"]
RESULTS = ("alone", "y", "dq", "dk", "dv")
RATE = 0.25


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
    window: int | None = None
    score: str | None = None
    lengths: tuple[int, ...] | None = None  # The first is `keys`.
    starts: tuple[tuple[int, ...], ...] | None = None
    dropout: bool = False


def drawn(seed):
    """An odd seed also draws a score formula, masks with no array, and dropout."""
    pick = random.Random(seed).choice
    width = pick(WIDTHS)
    case = Case(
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
    if seed % 2 == 0:
        return case
    window, score = pick([None, None, None, 1, 20, 130]), pick([None] * 6 + list(SCORES))
    causal, keys = case.causal or bool(window) or score == "undefined_ahead", case.keys
    case = case._replace(window=window, score=score, causal=causal, mask=pick([None, case.mask]))

    def places(count):
        return tuple(
            min(pick([0, 1, 64, 128, keys, *range(0, keys, 37)]), keys) for _ in range(count)
        )

    documents = pick([1, 2, 5])
    starts = tuple(tuple(sorted(places(documents))) for _ in range(case.batch))
    packed = {"starts": starts, "queries": keys, "mask": None}
    spans = pick([{}, {"lengths": (keys, *places(case.batch - 1))}, packed])
    return case._replace(dropout=pick([False, False, False, True]), **spans)


def score_of(case, xp, device):
    def table(*shape, integers=False):
        numbers = torch.rand(shape, generator=torch.Generator().manual_seed(0)).to(device) + 0.5
        return (3 * numbers).int() if integers else numbers

    return case.score and SCORES[case.score](xp, table)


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
    inputs = {
        "q": in_heads(case.heads, case.queries, case.width),
        "k": in_heads(case.groups, case.keys, case.width),
        "v": in_heads(case.groups, case.keys, case.value_width),
        "mask": mask,
        "dy": in_heads(case.heads, case.queries, case.value_width),
    }
    for item, length in enumerate(case.lengths or ()):
        inputs["k"][item, :, length:] = inputs["v"][item, :, length:] = math.nan
    return inputs


def scores_near(level):
    def change(q, k, **_):
        size = math.sqrt(abs(level) * math.sqrt(q.shape[-1]))
        q[..., 0], k[..., 0] = size, math.copysign(size, level)

    return change


def peaked(q, k, **_):
    q *= 30
    k *= 30


def nan_in(name, row):
    def change(**inputs):
        inputs[name][0, 0, row, 0] = math.nan

    return change


def masked(index, number):
    """`number` is for an additive mask. None stands for the lowest that it can hold."""

    def change(mask, **_):
        lowest = False if mask.dtype is torch.bool else torch.finfo(mask.dtype).min
        mask[index] = lowest if number is None or not lowest else number

    return change


def data_for(case):
    """Ways to change the inputs, by name."""
    data = {"plain": lambda **_: None}
    if case.dropout:  # Its mask is found from the weights, so none may underflow.
        return data
    data |= {"peaked": peaked}
    data |= {f"scores near {level}": scores_near(level) for level in (-128, 128, -3000)}
    if case.score in (None, "soft_cap", "alibi"):  # The others can hide one.
        row = -1 if case.lengths and case.causal else 0
        data |= {f"NaN in {name}": nan_in(name, row) for name in ("q", "k", "v", "dy")}
    places = {"a row": (0, 0, -1), "a head": (0, 0), "early keys": (..., slice(case.keys // 2))}
    numbers = [-math.inf] if case.mask else []
    if case.mask and not case.mask.startswith("bool"):
        numbers += [-1e4, None] + [-1e7, -1e9, -1e12] * (
            case.mask == "float32" or case.dtype == "bfloat16"
        )
    for number in numbers:
        data |= {f"{name} at {number or 'min'}": masked(at, number) for name, at in places.items()}
    return data


def positions_of(case, device):
    """b, h, i and j as a score formula gets them, and whether the query sees the key."""
    sizes = case.batch, case.heads, case.queries, case.keys
    b, h, i, j = torch.meshgrid(*(torch.arange(n, device=device) for n in sizes), indexing="ij")
    seen = j >= 0
    if case.lengths:
        lengths = torch.tensor(case.lengths, device=device)[b]
        seen, i = j < lengths, i + (lengths - case.queries) * case.causal
    if case.starts:
        starts = torch.tensor(case.starts, device=device)[b]
        own, other = ((starts * (starts <= x[..., None])).amax(-1) for x in (i, j))
        seen, i, j = own == other, i - own, j - other
    if case.causal:
        seen = seen & (j <= i) & (i - j < (case.window or math.inf))
    return b, h, i, j, seen


def reference(case, q, k, v, mask, dy, gains=1):
    """Each result, the size of its elements' terms, and the largest score that float32 rounds."""
    q, k, v, dy = (x.to(torch.float64, copy=True) for x in (q, k, v, dy))
    for item, length in enumerate(case.lengths or ()):
        k[item, :, length:] = v[item, :, length:] = 0
    k, v = (x.repeat_interleave(case.heads // case.groups, 1) for x in (k, v))
    scores, slope = q @ k.mT / math.sqrt(case.width), torch.ones(())
    *indices, seen = positions_of(case, q.device)
    if case.score:
        new = score_of(case, torch, q.device)(scores.requires_grad_(), *indices)
        scores, slope = new.detach(), torch.autograd.grad(new.sum(), scores)[0].where(seen, 0)
    if mask is not None:
        bias = mask.double().log() if mask.dtype is torch.bool else mask.double()
        counts = (bias > -1e8) | (scores == -math.inf)  # In float32, such a mask absorbs a score.
        scores = scores * counts + bias
    scores = scores.where(seen, -math.inf)
    p = scores.softmax(-1).masked_fill((scores == -math.inf).all(-1, keepdim=True), 0)

    def chained(q, k, v, dy, slope, sign):
        y = (p * gains) @ v
        ds = p * (dy @ v.mT * gains + sign * (dy * y).sum(-1, keepdim=True))
        ds = ds * slope / math.sqrt(case.width)
        dk, dv = ds.mT @ q, (p * gains).mT @ dy
        return y, y, ds @ k, *(x.unflatten(1, (case.groups, -1)).sum(2) for x in (dk, dv))

    sizes = chained(q.abs(), k.abs(), v.abs(), dy.abs(), slope.abs().clamp(min=1), 1)
    peak = scores.amax(-1).abs().nan_to_num(0, 0)
    # Past 1e6 a row's offset is taken out first, but for one row under the causal mask.
    is_blurred = case.causal and case.mask and case.mask.endswith("row")
    peak = peak.masked_fill(peak > (1e8 if is_blurred else 1e6), 0).max()
    return [(*pair, peak) for pair in zip(chained(q, k, v, dy, slope, -1), sizes, strict=True)]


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


def gains_of(attend, v, **others):
    """Dropout's factors. With columns of the identity as v, the result is the weights."""
    keys, width = v.shape[2:]
    columns = torch.eye(keys, keys + width).split(width, 1)[: math.ceil(keys / width)]
    weights = [attend(v=torch.empty_like(v).copy_(each), **others) for each in columns]
    return (torch.cat(weights, 3)[..., :keys] != 0) / (1 - RATE)


def launch_on_nan(
    kernel, inputs, outputs, scalars, workspace, stream, launch=AttentionKernel.launch
):
    """So that it shows if cuDNN reads a tile of its workspace that it has skipped."""
    from cuda.bindings import driver

    driver.cuMemsetD8Async(workspace, 0xFF, kernel.workspace_bytes, stream.handle)
    launch(kernel, inputs, outputs, scalars, workspace, stream)


@mock.patch.object(AttentionKernel, "launch", launch_on_nan)
def swept(case, device="cuda"):
    """The passes that cuDNN ran, and a line for each fault."""

    how = {"causal": case.causal, "window": case.window, "score": score_of(case, ops, device)}
    for name in ("lengths", "starts"):
        how[name] = getattr(case, name) and torch.tensor(getattr(case, name), device=device)
    if case.dropout:
        how |= {"dropout": RATE, "key": oprt.random.key(torch.tensor(1, device=device))}

    def attend(q, k, v, mask, dy=None):
        return ops.attention(q, k, v, mask, **how)

    @oprt.jit
    def both_ways(q, k, v, mask, dy):
        y, pullback = oprt.vjp(lambda *qkv: attend(*qkv, mask), q, k, v)
        return y, *pullback(dy)

    forward, plain, faults = oprt.jit(attend), inputs_of(case, device), []
    with oprt.options(deterministic=case.deterministic):
        for name, change in data_for(case).items():
            change(**(inputs := copy.deepcopy(plain)))
            results = forward(**inputs), *both_ways(**inputs)
            gains = gains_of(forward, **inputs) if case.dropout else 1
            expected = reference(case, **inputs, gains=gains)
            for label, result, right in zip(RESULTS, results, expected, strict=True):
                if fault := fault_in(result, *right):
                    faults.append(f"{name}: {label}: {fault}")
            if name == "plain" and case.deterministic:
                again = [both_ways(**inputs) for _ in range(3)]
                if not all(all(map(torch.equal, results[1:], each)) for each in again):
                    faults.append("other bits at another call")
        steps = oprt.explain(both_ways, **inputs).steps
    return [step.source.split(", ")[1] for step in steps if step.backend == "cudnn"], faults
