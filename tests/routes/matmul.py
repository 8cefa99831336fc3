"""Matmuls with each of cuBLASLt's epilogues, on awkward shapes and data, against float64."""

import math
import random
from typing import NamedTuple

import torch
import torch.nn.functional as F  # noqa: N812

import oprt
from oprt import ops

SIZES = [1, 1, 2, 3, 4, 7, 8, 16, 33, 64, 72, 100, 128, 256, 257, 1000, 2048]
DTYPES = ["float16", "bfloat16", "float16", "bfloat16", "float32", "float64"]


def gelu(z):
    return F.gelu(z, approximate="tanh")


def gelu_slope(z):
    return torch.ops.aten.gelu_backward(torch.ones_like(z), z, approximate="tanh")


def our_gelu(z):
    return ops.gelu(z, approximate="tanh")


def our_dgelu(z, dy):
    return ops.gelu_gradient(z, dy, approximate="tanh")


def program(relu, gelu, dgelu):
    """Functions of a [M, K], b [K, N], a bias [N] and c [M, N]."""
    return {
        "DEFAULT": lambda a, b, bias, c: [a @ b],
        "DEFAULT + matrix": lambda a, b, bias, c: [a @ b + c],
        "BIAS": lambda a, b, bias, c: [a @ b + bias],
        "BIAS + matrix": lambda a, b, bias, c: [a @ b + bias + c],
        "RELU": lambda a, b, bias, c: [relu(a @ b)],
        "RELU_BIAS": lambda a, b, bias, c: [relu(a @ b + bias)],
        "RELU_BIAS + matrix": lambda a, b, bias, c: [relu(a @ b + bias + c)],
        "GELU": lambda a, b, bias, c: [gelu(a @ b)],
        "GELU_BIAS": lambda a, b, bias, c: [gelu(a @ b + bias)],
        "GELU_BIAS + matrix": lambda a, b, bias, c: [gelu(a @ b + bias + c)],
        "GELU_AUX": lambda a, b, bias, c: [z := a @ b, gelu(z)],
        "GELU_AUX_BIAS": lambda a, b, bias, c: [z := a @ b + bias, gelu(z)],
        "GELU_AUX_BIAS + matrix": lambda a, b, bias, c: [z := a @ b + bias + c, gelu(z)],
        "DGELU": lambda a, b, bias, c: [dgelu(c, a @ b)],
        "BGRADA": lambda a, b, bias, c: [a @ b, b.sum(-2)],
        "BGRADB": lambda a, b, bias, c: [a @ b, a.sum(-1)],
    }


OURS = program(ops.relu, our_gelu, our_dgelu)
THEIRS = program(torch.relu, gelu, lambda z, dy: dy * gelu_slope(z))
SIZES_OF_TERMS = program(abs, abs, lambda z, dy: dy)


class Case(NamedTuple):
    epilogue: str
    m: int
    k: int
    n: int
    dtype: str = "float16"
    transposed: str = ""  # Those of "a" and "b" that lie column by column.
    shifted: str = ""  # The operand that starts one element past an aligned address.
    batch: tuple = ()


def drawn(seed):
    pick = random.Random(seed).choice
    return Case(
        list(OURS)[seed % len(OURS)],
        pick(SIZES),
        pick([*SIZES, 8192]),
        pick(SIZES),
        pick(DTYPES),
        pick(["", "a", "b", "ab"]),
        pick(["", "", "", "", "", "", "a", "b", "bias", "c"]),
        pick([(), (), (), (), (), (3,)]),
    )


def inputs_of(case, device):
    generator = torch.Generator(device).manual_seed(0)

    def normal(name, *shape, scale=1):
        skip, flip = case.shifted == name, name in list(case.transposed)
        flat = torch.randn(skip + math.prod(shape), generator=generator, device=device) * scale
        flat = flat.to(getattr(torch, case.dtype))[int(skip) :]
        return flat.view(*shape[:-2], shape[-1], shape[-2]).mT if flip else flat.view(shape)

    return {
        "a": normal("a", *case.batch, case.m, case.k),
        "b": normal("b", *case.batch, case.k, case.n, scale=case.k**-0.5),
        "bias": normal("bias", case.n),
        "c": normal("c", *case.batch, case.m, case.n),
    }


def nan_in(name):
    def change(inputs):
        for corner in (0, -1):
            inputs[name][(corner,) * inputs[name].ndim] = math.nan

    return change


def scaled(names, factor):
    def change(inputs):
        for name in names:
            inputs[name] *= factor(inputs[name].dtype)

    return change


DATA = {
    "plain": lambda inputs: None,
    "ones": lambda inputs: [each.fill_(1) for each in inputs.values()],
    "huge": scaled(["bias", "c"], lambda dtype: min(torch.finfo(dtype).max, 1e38) / 32),
    **{f"NaN in {name}": nan_in(name) for name in ("a", "b", "bias", "c")},
}


def fault_in(result, expected, size, addends, case):
    """What is wrong with a result, if anything is."""
    if not torch.equal(result.isnan(), expected.isnan()):
        return "lost a NaN" if (expected.isnan() & ~result.isnan()).any() else "made a NaN"
    # Sums are in float32 or float64, and cuBLASLt's GELU is off by up to 2e-5.
    summing = torch.finfo(torch.promote_types(result.dtype, torch.float32)).eps * (case.k**0.5 + 4)
    summing += 2e-5 * ("GELU" in case.epilogue and case.dtype != "float64")
    rounding = 2 * torch.finfo(result.dtype).eps * (expected.abs() + addends + size / case.k**0.5)
    error = (result - expected).abs() / (rounding + summing * (size + 1))
    excess = error.nan_to_num(0, math.inf).max()
    return f"{excess:.1f} times the error allowed" if excess > 1 else None


def swept(case, device="cuda"):
    """The epilogues that cuBLASLt ran, and a line for each fault."""
    ours, faults = oprt.jit(OURS[case.epilogue]), []
    for name, change in DATA.items():
        change(inputs := inputs_of(case, device))
        exact = [each.double() for each in inputs.values()]
        expected = THEIRS[case.epilogue](*exact)
        sizes = SIZES_OF_TERMS[case.epilogue](*map(abs, exact))
        addends = SIZES_OF_TERMS[case.epilogue](exact[0] * 0, *map(abs, exact[1:]))
        for at, results in enumerate(zip(ours(**inputs), expected, sizes, addends, strict=True)):
            if fault := fault_in(*results, case):
                faults.append(f"{name}: result {at}: {fault}")
    steps = oprt.explain(ours, **inputs).steps
    return [step.source.split()[-1] for step in steps if step.backend == "cublaslt"], faults
