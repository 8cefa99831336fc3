"""A few kernels serve every size, so that a new one seldom compiles anything."""

import itertools
import re

import pytest

import oprt
from oprt import ops
from oprt.backends.nvrtc.cpp import HEADERS
from tests.support import plan_on_gpu, spec

# Every short length, and then each remainder by 8 for each size of team.
LENGTHS = [*range(2, 34), *range(40, 513, 17), 64, 192, 512]


def standardised(x):
    """A user's formula, with the row's length in its numbers."""
    length = x.shape[-1]
    deviation = x - x.sum(-1, keepdims=True) / length
    return deviation * ops.rsqrt((deviation**2).sum(-1, keepdims=True) / (length + 1))


def gradient_of(function):
    return lambda dy, *inputs: oprt.vjp(function, *inputs)[1](dy)


def sources(function, *shapes, dtype="float16"):
    steps = plan_on_gpu(function, *(spec(*shape, dtype=dtype) for shape in shapes)).steps
    return {step.kernel.source for step in steps if step.backend == "nvrtc"}


@pytest.mark.parametrize(
    ("function", "matrices", "vectors", "dtype", "rows"),
    [
        (ops.softmax, 1, 0, "float16", [4096, 1001, 1]),
        (gradient_of(ops.softmax), 2, 0, "bfloat16", [4096, 1001, 1]),
        (ops.layer_norm, 1, 2, "float32", [4096, 1001, 1]),
        (gradient_of(ops.rms_norm), 2, 1, "float16", [4096, 1001, 7]),
        (gradient_of(standardised), 2, 0, "float16", [4096, 1001, 1]),
    ],
)
def test_short_rows_share_sixteen_kernels(function, matrices, vectors, dtype, rows):
    kernels = set()
    for length, count in zip(LENGTHS, itertools.cycle(rows)):
        shapes = [(count, length)] * matrices + [(length,)] * vectors
        kernels |= sources(function, *shapes, dtype=dtype)
    assert 0 < len(kernels) <= 16


def test_long_rows_share_a_few_kernels_for_each_doubling():
    kernels = [sources(ops.softmax, (64, length)) for length in range(2049, 4097, 37)]
    assert 0 < len(set().union(*kernels)) <= 14


def test_a_means_gradient_compiles_once():
    step = oprt.grad(lambda x: (ops.tanh(x) ** 2).mean())
    assert sources(step, (1000, 64)) == sources(step, (1001, 64))


def test_a_new_length_of_an_encoder_compiles_nothing():
    def layer(words, places, w, vector, ids, mask):
        x = ops.gather(words, ids.astype("int32")) + places[: ids.shape[1]]
        x = ops.layer_norm(x, vector, vector)
        heads = ops.linear(x, w, vector).reshape(*ids.shape, 4, -1).transpose(0, 2, 1, 3)
        heard = ops.attention(heads, heads, heads, (mask != 0)[:, None, None])
        return ops.layer_norm(heard.transpose(0, 2, 1, 3).reshape(x.shape) + x, vector, vector)

    weights = [(100, 256), (512, 256), (256, 256), (256,)]
    first, *others = (sources(layer, *weights, (1, n), (1, n)) for n in (17, 37, 64, 130, 511))
    assert first
    assert all(each == first for each in others)


def test_a_team_set_at_launch_still_stores_whole_packs():
    from oprt.cuda.compiler import compile_cubin

    (source,) = sources(ops.softmax, (4096, 64))
    ptx = compile_cubin(source, (99, 0), HEADERS).decode()  # For a card that NVRTC does not know.
    assert set(re.findall(r"\bst\.global\.(\w+)", ptx)) == {"v4"}
