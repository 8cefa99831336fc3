"""What a GPU would launch for a pipeline. Planning needs no GPU."""

import functools
import sys

import numpy as np
import pytest

import oprt
from oprt import ops
from oprt.dtypes import DType
from tests.support import AMPERE, HOPPER, plan_on_gpu, random, spec

X, ROW, SQUARE = (spec(*shape, dtype="bfloat16") for shape in [(1024, 384), (384,), (384, 384)])
TALL = spec(65536, 384, dtype="bfloat16")
FULL = 1024 * 384 * 2


def launches(function, *specs):
    steps = plan_on_gpu(function, *specs).steps
    return [s.kernel.source.split()[-1] if s.backend == "cublaslt" else s.backend for s in steps]


def backward_of(function):
    return lambda *arguments: oprt.vjp(function, *arguments[:-1])[1](arguments[-1])


def users_rms_norm(x, w):
    return x * ops.rsqrt((x * x).mean(-1)[:, None] + 1e-6) * w


def chain(x):
    for _ in range(5):
        x = abs(x) - 0.5
    return x


@pytest.mark.parametrize(
    ("function", "specs"),
    [
        (chain, [X]),
        (lambda x: (h := ops.elu(x), h * 2, ops.tanh(h), x + 1), [X]),
        (lambda x: ops.elu(x.T[::2].reshape(192, 32, 32)), [X]),
        (ops.softmax, [X]),
        (lambda x, y, w, b: ops.gelu(ops.layer_norm(x + y, w, b)), [X, X, ROW, ROW]),
        (users_rms_norm, [X, ROW]),
        (lambda x: (ops.sqrt(x.sum(1)) + x.max(1), ops.argmax(x, 1)), [X]),
        (ops.softmax_cross_entropy, [X, spec(1024, dtype="int64")]),
        (backward_of(ops.softmax), [X, X]),
        (backward_of(ops.layer_norm), [X, ROW, ROW, X]),
        (backward_of(users_rms_norm), [X, ROW, X]),
        (backward_of(lambda x, a: ops.psmish(x, beta=a)), [X, ROW, X]),
        (oprt.grad(lambda x: ops.mish(x).sum()), [X]),
        (lambda x: ops.concat([x, x], 1), [X]),
        (lambda x, y: (ops.exp(x @ y), x + 1)[1], [X, SQUARE]),
    ],
)
def test_one_kernel_and_no_intermediate(function, specs):
    plan = plan_on_gpu(function, *specs)
    assert [step.backend for step in plan.steps] == ["nvrtc"]
    assert plan.arena_bytes < plan.steps[0].kernel.workspace_bytes + 256


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, w, b: ops.relu(x @ w.T + b), ["RELU_BIAS"]),
        (lambda x, w, b: ops.relu(ops.fc(x.reshape(4, 256, 384), w, b, axis=2)), ["RELU_BIAS"]),
        (lambda x, w, b: oprt.vmap(lambda row: ops.relu(w @ row + b))(x), ["RELU_BIAS"]),
        (lambda x, w, b: ops.linear(x, w, b) + ops.linear(x, w, b) * 2, ["nvrtc"]),
        (lambda x, w, b: ops.layer_norm(ops.linear(x, w, b) + x), ["BIAS", "nvrtc"]),
        (lambda x, w, b: ops.psmish(ops.linear(x, w, b)) * 2, ["nvrtc"]),
    ],
)
def test_matmuls_take_their_epilogues(function, expected):
    assert launches(function, X, SQUARE, ROW) == expected


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, w, b: ops.psmish(ops.linear(x, w, b)) * 2 + x, ["nvrtc"]),
        (lambda x, w, b: ops.fused_linear_activation(x, w, b, activation="PSmish"), ["nvrtc"]),
        (lambda x, w, b: ops.gelu(x @ w[:, :192]) * (x @ w[:, 192:]), ["nvrtc"]),
        (lambda x, w, b: ops.mish(ops.linear(x, w, b, backend="nvrtc")), ["nvrtc"]),
        (lambda x, w, b: ops.mish((x @ w).reshape(8, -1, 384)), ["nvrtc"]),
        (lambda x, w, b: ops.relu(ops.linear(x, w, b)), ["RELU_BIAS"]),
        (lambda x, w, b: ops.linear(x, w, b) + x, ["BIAS"]),
        (lambda x, w, b: ops.softmax(ops.elu(ops.linear(x, w, b))), ["BIAS", "nvrtc"]),
        (lambda x, w, b: (ops.elu(x @ w), ops.elu(x @ w.T)), ["nvrtc", "nvrtc"]),
        (lambda x, w, b: ops.elu(ops.linear(x, w, b, backend="cublaslt")), ["BIAS", "nvrtc"]),
    ],
)
def test_large_matmuls_take_any_epilogue_that_saves_a_launch(function, expected):
    assert launches(function, TALL, SQUARE, ROW) == expected


def test_training_has_no_separate_activation_pass():
    def step(w1, b1, w2, x, dy):
        y, pullback = oprt.vjp(lambda *p: ops.psmish(ops.linear(x, *p[:2])) @ p[2], w1, b1, w2)
        return y, pullback(dy)

    steps = plan_on_gpu(step, SQUARE, ROW, SQUARE, TALL, TALL).steps
    assert sorted(step.nodes[0].builtin for step in steps) == ["MatMul"] * 5 + ["ReduceSum"]


def test_a_gated_layers_gradient_is_in_its_products():
    def layer(x, v, w, down):
        return (ops.swish(x @ v) * (x @ w)) @ down

    steps = plan_on_gpu(backward_of(layer), TALL, SQUARE, SQUARE, SQUARE, TALL).steps
    assert all(step.nodes[0].builtin == "MatMul" for step in steps)


def test_an_inline_formula_keeps_no_more_for_training_than_without_the_generated_matmul():
    def layer(x, w, down):
        z = x @ w
        return 0.5 * z * (1 + ops.tanh(0.79 * (z + 0.044 * z * z * z))) @ down

    specs = TALL, SQUARE, SQUARE, TALL
    ours, plain = (plan_on_gpu(backward_of(layer), *specs, info=gpu) for gpu in (HOPPER, AMPERE))
    assert ours.arena_bytes <= plain.arena_bytes


def test_training_uses_the_backward_epilogues():
    def mlp(w1, b1, w2, x):
        return ops.gelu(ops.linear(x, w1, b1), approximate="tanh") @ w2

    def step(w1, b1, w2, x, dy):
        y, pullback = oprt.vjp(functools.partial(mlp, x=x), w1, b1, w2)
        return y, pullback(dy)

    halves = [each._replace(dtype=DType.float16) for each in (SQUARE, ROW, SQUARE, X, X)]
    assert sorted(launches(step, *halves)) == [
        "BGRADB",
        "DEFAULT",
        "DEFAULT",
        "DGELU",
        "GELU_AUX_BIAS",
    ]


@pytest.mark.parametrize("middle", [ops.psmish, ops.softmax, ops.layer_norm])
def test_backward_keeps_only_the_input(middle):
    def loss(x, w):
        return (middle(x @ w) @ w).sum()

    steps = plan_on_gpu(oprt.value_and_grad(loss), X, SQUARE).steps
    assert sum(place.root.size == 1024 * 384 for place in steps[1].outputs) == 1


def test_a_long_forward_pass_needs_two_buffers_besides_its_result():
    def deep(x, w, b):
        for _ in range(20):
            x = ops.elu(ops.linear(x, w, b))
        return x

    assert plan_on_gpu(deep, X, SQUARE, ROW).arena_bytes == 2 * FULL


def test_depth_needs_no_recursion():
    def deep(x, w):
        for _ in range(sys.getrecursionlimit() // 2):
            x = ops.tanh(x @ w + 1)
        return x.sum()

    assert len(plan_on_gpu(oprt.grad(deep), X, SQUARE).steps) >= sys.getrecursionlimit()


def test_constants_are_folded(device):
    table = oprt.asarray(random(8, 8))
    function, x = oprt.jit(lambda x: x * ops.softmax(table @ table)[0]), random(8)
    assert [step.ops for step in oprt.explain(function, x).steps] == [("Mul",)]
    np.testing.assert_allclose(function(x), x * ops.softmax(table @ table)[0].numpy(), 1e-5)


@pytest.mark.parametrize(
    ("function", "at_once"),
    [
        (lambda x, r, w, b: ops.layer_norm(x, w, b), True),
        (lambda x, r, w, b: ops.layer_norm(x + r, w, b), False),
        (lambda x, r, w, b: ops.layer_norm(ops.layer_norm(x, w, b), w[::-1], b[::-1]), False),
    ],
)
def test_vectors_are_loaded_with_the_row_only_where_registers_are_spare(function, at_once):
    (step,) = plan_on_gpu(function, X, X, ROW, ROW).steps
    assert (step.kernel.source.count("walk.read(") == 1) == at_once


def test_only_kernels_with_few_or_busy_blocks_get_a_dependent_launch():
    specs = spec(1024), spec(2**26, dtype="bfloat16"), spec(2**26)
    kernels = [plan_on_gpu(ops.elu, each).steps[0].kernel for each in specs]
    assert [kernel.is_dependent for kernel in kernels] == [True, True, False]
    assert kernels[0].source == kernels[2].source
    tables = [(spec(1000, 64), spec(count, dtype="int64")) for count in (128, 2**20)]
    gathers = [plan_on_gpu(ops.gather, *each).steps[0].kernel for each in tables]
    assert [kernel.is_dependent for kernel in gathers] == [True, False]


@pytest.mark.parametrize(
    "function",
    [
        lambda u: u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2],
        lambda u: u + ops.roll(u, 1, 0) + ops.roll(u, 1, 1),
    ],
)
def test_reading_one_array_many_times_makes_no_block_busy(function):
    (step,) = plan_on_gpu(function, spec(8192, 8192)).steps
    assert not step.kernel.is_dependent
