"""Prints the milliseconds that whichever oprt is on the path takes to plan some models."""

import itertools
import json
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import oprt
from oprt import ops

WIDTH, HEADS = 256, 4


def array(*shape: int) -> oprt.Tensor:
    return oprt.empty(shape, "bfloat16")


def linear(inputs: int, outputs: int) -> tuple[oprt.Tensor, oprt.Tensor]:
    return array(outputs, inputs), array(outputs)


def mlp(layers: Any, x: Any) -> Any:
    for layer in layers:
        x = ops.elu(ops.linear(x, *layer))
    return x


def transformer_loss(layers: Any, x: Any) -> Any:
    for first_norm, packed, merge, second_norm, up, down in layers:
        heads = ops.linear(ops.layer_norm(x, *first_norm), *packed)
        heads = heads.reshape(*x.shape[:2], 3, HEADS, -1).transpose(2, 0, 3, 1, 4)
        heard = ops.attention(*heads, causal=True).transpose(0, 2, 1, 3).reshape(x.shape)
        x = x + ops.linear(heard, *merge)
        x = x + ops.linear(ops.gelu(ops.linear(ops.layer_norm(x, *second_norm), *up)), *down)
    return (x.astype("float32") ** 2).mean()


def milliseconds(function: Callable[..., Any], *args: Any) -> float:
    """The first of these compiles the kernels. Each has a new function, so no plan is reused."""
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        oprt.explain(partial(function), *args)
        seconds.append(time.perf_counter() - start)
    return min(seconds) * 1e3


if __name__ == "__main__":
    norm, square, rows = (array(WIDTH), array(WIDTH)), linear(WIDTH, WIDTH), array(16, WIDTH)
    up, down = linear(WIDTH, 4 * WIDTH), linear(4 * WIDTH, WIDTH)
    block = norm, linear(WIDTH, 3 * WIDTH), square, norm, up, down
    widening = itertools.starmap(linear, itertools.pairwise(range(WIDTH, WIDTH + 41 * 8, 8)))
    times = [
        milliseconds(mlp, [square] * 250, rows),
        milliseconds(oprt.value_and_grad(transformer_loss), [block] * 12, array(4, 128, WIDTH)),
        milliseconds(mlp, list(widening), rows),
        milliseconds(mlp, [square], rows),
    ]
    print(json.dumps(times))
