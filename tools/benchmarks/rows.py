"""Softmax, norms and sums."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch._functorch.config
import torch.nn.functional as F  # noqa: N812

import oprt
from oprt import ops

from .checking import widened
from .timing import Result, checked_race, compiled

SHAPES = [(65536, 384), (16384, 4096), (2048, 32768)]


def users_rms_norm(rsqrt: Any, x: Any, w: Any) -> Any:
    return x * rsqrt((x * x).mean(-1)[:, None] + 1e-6) * w


# Each in oprt and in torch, and how many vectors it takes.
NORMS = {
    "Softmax": (ops.softmax, lambda x: F.softmax(x, -1), 0),
    "LayerNorm": (ops.layer_norm, lambda x, w, b: F.layer_norm(x, w.shape, w, b), 2),
    "A user's RMS norm": (
        partial(users_rms_norm, ops.rsqrt),
        partial(users_rms_norm, torch.rsqrt),
        1,
    ),
}


def _backward(function: Any, inputs: list[torch.Tensor], dy: torch.Tensor) -> partial:
    """torch's backward pass alone, from what its forward pass has saved."""
    leaves = [each.detach().requires_grad_() for each in inputs]
    return partial(torch.autograd.grad, function(*leaves), leaves, dy, retain_graph=True)


def norms(compilers: bool) -> Iterator[Result]:
    torch._functorch.config.donated_buffer = False  # Or the backward pass could run only once.
    for name, (ours, eager, vectors) in NORMS.items():
        forward, theirs = oprt.jit(ours), compiled(lambda *xs, f=eager: f(*xs))
        backward = oprt.jit(lambda dy, *xs, f=ours: oprt.vjp(f, *xs)[1](dy))
        for shape in SHAPES:
            x, dy = torch.randn(2, *shape, dtype=torch.bfloat16, device="cuda")
            inputs = [x, *torch.randn(vectors, shape[1], dtype=x.dtype, device="cuda")]
            wide = widened(inputs)
            assert len(oprt.explain(forward, *inputs).steps) == 1
            contenders = {
                "oprt": partial(forward, *inputs),
                "copy": partial(torch.empty_like(x).copy_, x),
                "torch": partial(eager, *inputs),
            }
            if compilers:
                contenders["torch.compile"] = partial(theirs, *inputs)
            yield Result(f"{name}, {shape}", checked_race(contenders, eager(*wide)), "copy", 1.2)

            contenders = {
                "oprt": partial(backward, dy, *inputs),
                "torch.add": partial(torch.add, x, dy),
                "torch": _backward(eager, inputs, dy),
            }
            if compilers:
                contenders["torch.compile"] = _backward(theirs, inputs, dy)
            expected = _backward(eager, wide, dy.float())()
            times = checked_race(contenders, expected, eager=contenders["torch"](), calls=10)
            yield Result(f"{name} backward, {shape}", times, list(contenders)[-1], 1.0)


def sums(compilers: bool) -> Iterator[Result]:
    theirs = compiled(lambda x, axis: x.sum(axis))
    for label, dtype in {"float32": torch.float32, "bfloat16": torch.bfloat16}.items():
        for shape in SHAPES:
            x = torch.rand(shape, dtype=dtype, device="cuda")
            for name, axis in {"all": None, "the first axis": 0, "the last axis": -1}.items():
                contenders = {
                    "oprt": partial(ops.reduce_sum, x, axis),
                    "torch": partial(x.sum, axis),
                }
                if compilers:
                    contenders["torch.compile"] = partial(theirs, x, axis)
                times = checked_race(contenders, x.double().sum(axis))
                yield Result(f"Sum over {name}, {shape}, {label}", times, "torch", 1.0)
