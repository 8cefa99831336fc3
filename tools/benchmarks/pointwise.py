"""Activations and their gradients, against the time that moving their bytes takes."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F  # noqa: N812

from oprt import define_op, ops, run_op

from .checking import both_ways
from .timing import Result, checked_race, compiled

SIZE = 2**26
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
PSMISH = {"alpha": 1.3, "beta": 0.7}


def psmish(x: torch.Tensor) -> torch.Tensor:
    return 1.3 * x * torch.tanh(F.softplus(0.7 * x))


# Each op's attributes, and the same function in torch.
ACTIVATIONS = {
    "Elu": ({}, F.elu),
    "FastGelu": ({}, lambda x: x * torch.sigmoid(1.702 * x)),
    "PSmish": (PSMISH, psmish),
    "Relu": ({}, F.relu),
    "LeakyRelu": ({}, F.leaky_relu),
    "Selu": ({}, F.selu),
    "Celu": ({}, F.celu),
    "Clip": ({"min": 0.0, "max": 6.0}, F.relu6),
    "Sigmoid": ({}, torch.sigmoid),
    "HardSigmoid": ({"alpha": 1 / 6}, F.hardsigmoid),
    "Tanh": ({}, torch.tanh),
    "Softplus": ({}, F.softplus),
    "Softsign": ({}, F.softsign),
    "Swish": ({}, F.silu),
    "HardSwish": ({}, F.hardswish),
    "Gelu": ({}, F.gelu),
    "Gelu tanh": ({"approximate": "tanh"}, partial(F.gelu, approximate="tanh")),
    "Mish": ({}, F.mish),
}
HEADLINE = ("Elu", "FastGelu", "PSmish")
# The slopes of those whose gradient op takes the activation's output.
FROM_THE_OUTPUT = {
    "Elu": lambda y: y.clamp(max=0) + 1,
    "Relu": lambda y: y > 0,
    "Sigmoid": lambda y: y * (1 - y),
    "Tanh": lambda y: 1 - y * y,
}


def _in_jax(name: str, x: torch.Tensor) -> partial:
    import jax

    function = {
        "Elu": jax.nn.elu,
        "FastGelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
        "PSmish": lambda x: 1.3 * x * jax.numpy.tanh(jax.nn.softplus(0.7 * x)),
    }[name]
    return partial(jax.jit(function), jax.dlpack.from_dlpack(x))


def activations(compilers: bool) -> Iterator[Result]:
    for label, dtype in DTYPES.items():
        x = torch.randn(SIZE, dtype=dtype, device="cuda")
        copy = partial(torch.empty_like(x).copy_, x)
        for name, (attributes, eager) in ACTIVATIONS.items():
            ours = partial(run_op, name.split()[0], x, **attributes)
            contenders = {"oprt": ours, "copy": copy, "torch": partial(eager, x)}
            if name == "Elu":
                contenders["cuDNN"] = partial(ours, backend="cudnn")
            if name in HEADLINE and compilers:
                contenders["torch.compile"] = partial(compiled(lambda x, f=eager: f(x)), x)
                contenders["JAX"] = _in_jax(name, x)
            times = checked_race(contenders, eager(x.float()))
            yield Result(f"{name}, {label}", times, "copy", 1.05 if name in HEADLINE else 1.10)
        if dtype is torch.float32:
            high = partial(ops.psmish, x, precision="high", **PSMISH)
            times = checked_race({"oprt": high, "copy": copy}, psmish(x))
            yield Result(f"PSmish, high precision, {label}", times, "copy", 1.7)


def gradients(compilers: bool) -> Iterator[Result]:
    for label, dtype in DTYPES.items():
        x, dy = torch.randn(2, SIZE, dtype=dtype, device="cuda")
        x[(x == 0) | ((x.abs() - 3).abs() < 1e-4)] = 1  # At a kink, torch may take the other slope.
        add = partial(torch.add, x, dy)
        for name, (attributes, eager) in ACTIVATIONS.items():
            if name in FROM_THE_OUTPUT:
                saved = eager(x)
                expected = FROM_THE_OUTPUT[name](saved.float()) * dy.float()
            else:
                saved, expected = x, both_ways(eager, dy.float(), x.float())[1]
            ours = partial(run_op, f"{name.split()[0]}Gradient", saved, dy, **attributes)
            contenders = {"oprt": ours, "torch.add": add}
            if name == "Elu":
                contenders["cuDNN"] = partial(ours, backend="cudnn")
            yield Result(
                f"{name} gradient, {label}", checked_race(contenders, expected), "torch.add", 1.10
            )
            if name == "FastGelu":
                contenders["oprt"] = partial(ops.fast_gelu_grad, dy, x)
                yield Result(
                    f"FastGeLUGrad, {label}", checked_race(contenders, expected), "torch.add", 1.10
                )


def layouts(compilers: bool) -> Iterator[Result]:
    biased = define_op("BiasedPSmish")(lambda x, bias: ops.psmish(x + bias, **PSMISH))
    for label, dtype in DTYPES.items():
        wide = torch.randn(16384, 6144, dtype=dtype, device="cuda")
        x, bias = wide[:, :4096].contiguous(), wide[0, :4096].clone()
        copy = partial(torch.empty_like(x).copy_, x)
        contenders = {
            "oprt": partial(biased, x, bias),
            "copy": copy,
            "torch": lambda x=x, b=bias: psmish(x + b),
        }
        times = checked_race(contenders, psmish(x.float() + bias))
        yield Result(f"Bias + PSmish, {label}", times, "copy", 1.15)
        odd, odd_bias = x.view(-1)[: 16380 * 4097].view(16380, 4097), wide[0, :4097].clone()
        contenders = {"oprt": partial(biased, odd, odd_bias), "copy": copy}
        times = checked_race(contenders, psmish(odd.float() + odd_bias))
        yield Result(f"Bias + PSmish, rows of 4097, {label}", times, "copy", 1.15)
        for start in (1024, 1):
            columns = wide[:, start : start + 4096]
            contenders = {
                "oprt": partial(ops.elu, columns),
                "copy": copy,
                "torch": partial(F.elu, columns),
            }
            times = checked_race(contenders, F.elu(columns.float()))
            yield Result(f"Elu of columns {start}:{start + 4096}, {label}", times, "copy", 1.15)
