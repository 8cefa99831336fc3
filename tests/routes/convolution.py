"""Convolutions on awkward shapes, layouts and data, against float64 in torch."""

import math
import random
from typing import NamedTuple
from unittest import mock

import torch

import oprt
from oprt import ops
from oprt.backends.cudnn.conv import ConvolutionKernel

F = torch.nn.functional

CHANNELS = [1, 2, 3, 4, 8, 12, 16, 24, 33, 64, 72, 128]
SIZES = {1: [1, 7, 64, 129, 1000], 2: [1, 2, 7, 8, 14, 17, 33], 3: [1, 3, 8, 9]}
KERNELS = {1: [1, 3, 4, 10, 31], 2: [1, 1, 2, 3, 3, 3, 5, 7], 3: [1, 2, 3, 3]}
LAYOUTS = ["rows", "rows", "channels", "channels", "channels", "shifted", "gaps"]
EPILOGUES = {
    "none": lambda xp, y, b, z: y,
    "bias": lambda xp, y, b, z: y + b,
    "relu": lambda xp, y, b, z: xp.relu(y + b),
    "residual": lambda xp, y, b, z: xp.relu(y + b + z),
}
RESULTS = ("y", "dx", "dw")


class Case(NamedTuple):
    batch: int
    channels: int  # Of a group, as `filters` are.
    filters: int
    sizes: tuple[int, ...]
    kernel: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    stride: tuple[int, ...] = (1,)
    dilation: tuple[int, ...] = (1,)
    groups: int = 1
    dtype: str = "bfloat16"
    epilogue: str = "none"
    layouts: tuple[str, str] = ("channels", "channels")  # Of the images, and of the filters.
    deterministic: bool = True
    allow_tf32: bool = False
    prefer: tuple[str, ...] = ("cudnn",)
    engine: int = 0  # Which of the engines that tuning could choose, counted round and round.


def drawn(seed):
    pick = random.Random(seed).choice
    rank = pick([1, 2, 2, 2, 3])

    def several(choices):
        return pick([(pick(choices),) * rank] * 2 + [tuple(pick(choices) for _ in range(rank))])

    kernel, dilation = several(KERNELS[rank]), several([1, 1, 1, 1, 2])
    extents = [(k - 1) * apart + 1 for k, apart in zip(kernel, dilation, strict=True)]
    usual = tuple(((n - 1) // 2, n // 2) for n in extents)
    padding = pick([usual, usual, several([(0, 0), (0, 1), (2, 0), (3, 3)])])
    sizes = zip(several(SIZES[rank]), extents, padding, strict=True)
    dense, depthwise = (pick(CHANNELS), pick(CHANNELS), 1), (1, pick([1, 1, 2]), pick(CHANNELS))
    grouped = pick(CHANNELS[:7]), pick(CHANNELS[:7]), pick([2, 3, 8])
    channels, filters, groups = pick([dense, dense, dense, depthwise, grouped])
    return Case(
        pick([1, 2, 3, 8]),
        channels,
        filters,
        tuple(max(size, extent - sum(pads)) for size, extent, pads in sizes),
        kernel,
        padding,
        several([1, 1, 1, 2, 2, 3]),
        dilation,
        groups,
        pick(["float16", "bfloat16", "float32"] * 2 + ["float64"]),
        pick(list(EPILOGUES)),
        (pick(LAYOUTS), pick(LAYOUTS)),
        pick([True, True, False]),
        pick([False, False, True]),
        engine=pick([0, 0, 1, 2, 3, 4, 5]),
    )


def laid_out(x, layout):
    if layout == "rows":
        return x.clone()
    last = x.movedim(1, -1)
    if layout == "gaps":
        memory = x.new_full((*last.shape[:-1], last.shape[-1] + 8), math.nan)[..., :-8]
    else:
        start = int(layout == "shifted")
        memory = x.new_full((start + x.numel(),), math.nan)[start:].view(last.shape)
    return memory.copy_(last).movedim(-1, 1)


def convolved(case, x, w):
    x = F.pad(x, [pad for pads in case.padding[::-1] for pad in pads])
    conv = getattr(F, f"conv{len(case.sizes)}d")
    return conv(x, w, None, case.stride, 0, case.dilation, case.groups)


def inputs_of(case, device):
    generator, filters = torch.Generator().manual_seed(0), case.groups * case.filters
    x = torch.randn(case.batch, case.groups * case.channels, *case.sizes, generator=generator)
    w = torch.randn(filters, case.channels, *case.kernel, generator=generator)
    b = torch.randn(1, filters, *[1] * len(case.sizes), generator=generator)
    z, dy = torch.randn(2, *convolved(case, x, w).shape, generator=generator)
    inputs = {"x": x, "w": w / math.sqrt(w[0].numel()), "b": b, "z": z, "dy": dy}
    return {name: each.to(device, getattr(torch, case.dtype)) for name, each in inputs.items()}


def data_for(plain):
    """The inputs, as they are and with one element changed, by name."""
    changes = [("x", math.nan), ("dy", math.nan), ("b", math.nan), ("z", math.inf)]
    changes += [("x", math.inf), ("dy", math.inf), ("x", 4096), ("dy", 1024)]
    yield "plain", plain
    for name, number in changes:
        changed = plain[name].clone()
        changed[(0, 0, *(size // 2 for size in changed.shape[2:]))] = number
        yield f"{number} in {name}", plain | {name: changed}


def reference(case, **inputs):
    """For each result: itself, the size of its elements' terms, and where a NaN must and may be.

    It must where an input's own terms reach. Whether it meets the padding's zeros is left open.
    """

    def both_ways(change, epilogue=case.epilogue):
        x, w, b, z, dy = (change(each.to(torch.float64, copy=True)) for each in inputs.values())
        with torch.backends.cudnn.flags(enabled=False):
            y = convolved(case, x.requires_grad_(), w.requires_grad_())
            gradients = torch.autograd.grad(y, (x, w), dy)
        return EPILOGUES[epilogue](torch, y.detach(), b, z), *gradients

    sizes = both_ways(lambda x: x.abs().nan_to_num(0, 0))
    reached = (y > 1e100 for y in both_ways(lambda x: x.abs().nan_to_num(1e200, 1e200)))
    tainted = [~y.isfinite() for y in both_ways(lambda x: x, "none")]
    if case.groups > 1:  # cuDNN joins groups into one product, with zeros between their filters.
        tainted = [y.any((0, 1), keepdim=True) for y in tainted]
    # Where a tile overhangs dy, its zeros meet x.
    tainted[2] = tainted[2].flatten(2).any(2).view(*tainted[2].shape[:2], *[1] * len(case.sizes))
    return zip(both_ways(lambda x: x), sizes, reached, tainted, strict=True)


def fault_in(case, result, expected, size, is_reached, is_tainted):
    """What is wrong with a result, if anything is. A sum of 16-bit terms is taken in float32."""
    rounding, terms = torch.finfo(result.dtype).eps, case.channels * math.prod(case.kernel)
    terms = max(terms, case.filters * math.prod(case.kernel), case.batch * math.prod(case.sizes))
    # Each term after a large one is rounded to that one's precision.
    summing = (8 + math.sqrt(terms)) * min(rounding, torch.finfo(torch.float32).eps)
    if case.allow_tf32 and case.dtype == "float32":
        summing = 2**-9
    if case.epilogue != "none" and result.itemsize == 2:  # It may round between its steps.
        summing = rounding
    smallest = torch.finfo(result.dtype).tiny * rounding
    is_finite, result = expected.to(result.dtype).isfinite(), result.double()
    if (is_reached & expected.isnan() & ~result.isnan()).any():
        return "lost a NaN"
    if (is_reached & expected.isinf() & (result != expected) & ~result.isnan()).any():
        return "lost an infinity"
    if (is_finite & result.isnan() & ~is_tainted).any():
        return "spread a NaN"
    excess = (result - expected).abs() / (rounding * expected.abs() + summing * size + smallest)
    worst = excess.where(is_finite & ~result.isnan(), 0).max()
    return f"{worst:.1f} times the error allowed" if worst > 1 else None


def with_engine(number, load=ConvolutionKernel.load):
    def load_that(kernel, device):
        load(kernel, device)
        if number:
            kernels = {each.source.partition("_k")[0]: each for each in kernel.alternatives()[::-1]}
            kernels = [*kernels.values()] or [kernel]
            vars(kernel).update(vars(kernels[number % len(kernels)]))

    return mock.patch.object(ConvolutionKernel, "load", load_that)


def launch_on_nan(
    kernel, inputs, outputs, scalars, workspace, stream, launch=ConvolutionKernel.launch
):
    """So that it shows if cuDNN reads workspace that it has not written."""
    from cuda.bindings import driver

    driver.cuMemsetD8Async(workspace, 0xFF, kernel.workspace_bytes, stream.handle)
    launch(kernel, inputs, outputs, scalars, workspace, stream)


@mock.patch.object(ConvolutionKernel, "launch", launch_on_nan)
def swept(case, device="cuda"):
    """The cuDNN engines and generated convolutions that ran, and a line for each fault."""
    how = {name: getattr(case, name) for name in ("stride", "padding", "dilation", "groups")}

    @oprt.jit
    def both_ways(x, w, b, z, dy):
        y, pullback = oprt.vjp(lambda x, w: ops.conv(x, w, **how), x, w)
        return EPILOGUES[case.epilogue](ops, y, b, z), *pullback(dy)

    faults = []
    options = oprt.options(deterministic=case.deterministic, allow_tf32=case.allow_tf32)
    with options, oprt.prefer(*case.prefer), with_engine(case.engine):
        for name, data in data_for(inputs_of(case, device)):
            inputs = {key: laid_out(x, case.layouts[key == "w"]) for key, x in data.items()}
            results = both_ways(**inputs)
            for label, result, right in zip(RESULTS, results, reference(case, **data), strict=True):
                if fault := fault_in(case, result, *right):
                    faults.append(f"{name}: {label}: {fault}")
            if name == "plain" and case.deterministic:
                again = [both_ways(**inputs) for _ in range(3)]
                if not all(all(map(torch.equal, results, each)) for each in again):
                    faults.append("other bits at another call")
        steps = oprt.explain(both_ways, **inputs).steps
    return [route for step in steps if (route := route_of(step))], faults


def route_of(step):
    """Such as "conv_fprop, bias, on eng41"."""
    if step.backend == "cudnn":
        return step.source.removeprefix("cuDNN graph, ").partition("_k")[0]
    return "depthwise" if "depthwise.cuh" in (step.source or "") else None
