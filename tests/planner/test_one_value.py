"""All readers of a value agree on it, and no approximation reaches a step function."""

import numpy as np
import pytest

import oprt
from oprt import ops
from tests.support import FLOATS, plan_on_gpu, random, spec, wide

HALVES = ["float16", "bfloat16"]
# One is cheap enough for each kernel to work out again, and the other is stored.
MAKERS = {"recomputed": lambda x, y: x * 3000.3, "stored": lambda x, y: x * y * 1000.3}


def test_a_softmax_of_huge_columns(device):
    x = np.array([[3.015625, 1], [1, 2]], "bfloat16")
    assert oprt.jit(lambda x: ops.softmax(x * 30000.0, 0))(x).tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_softmax_of_wholly_masked_columns(dtype, device):
    x, mask = random(2, 4, 3, dtype=dtype), np.array([True, False])[:, None, None]
    y = oprt.jit(lambda x, mask: ops.softmax(ops.where(mask, x, -1e9), -2))(x, mask)
    assert (wide(y[1]) == 0.25).all()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("maker", MAKERS)
def test_every_reader_agrees_with_a_maximum(maker, axis, dtype, device):
    @oprt.jit
    def readers(x, y):
        h = MAKERS[maker](x, y)
        peak = h.max(axis, keepdims=True)
        return h - peak, h.astype("float64") - peak, h >= peak, h < peak, peak

    less, wider, reaches, is_below, _ = readers(*random(2, 37, 41, dtype=dtype))
    assert (wide(less).max(axis) == 0).all()
    np.testing.assert_array_equal(wider == 0, wide(less) == 0)
    np.testing.assert_array_equal(reaches, wide(less) == 0)
    np.testing.assert_array_equal(is_below, ~reaches)


def stored_and_read(x, y):
    h = x * y
    return h, h - y, ops.relu(h) - h, h > y


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("is_one_op", [False, True])
def test_a_result_is_what_its_readers_saw(is_one_op, dtype, device):
    function = (oprt.define_op("Readers") if is_one_op else oprt.jit)(stored_and_read)
    x, y = random(2, 4096, dtype=dtype)
    h, less, negative_part, is_above = function(x, y)
    np.testing.assert_array_equal(wide(less), wide(h - y))
    np.testing.assert_array_equal(wide(negative_part), np.maximum(-wide(h), 0))
    np.testing.assert_array_equal(is_above, h > y)


def test_an_epilogue_reads_what_it_stores(device):
    x, w = random(2, 256, 256, dtype="bfloat16")
    z, rest = oprt.jit(lambda x, w: (z := x @ w, z - ops.round(z)))(x, w)
    np.testing.assert_array_equal(wide(rest), wide(z) - np.rint(wide(z)))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("is_one_op", [False, True])
def test_exact_quotients_stay_exact(is_one_op, dtype, device):
    def steps(a, b, k):
        q, bounded = a / b, a / ops.minimum(ops.maximum(b, 1), 256)
        return ops.floor(q), ops.ceil(bounded), (a / b * 1).astype("int32"), ops.sign(q - k) + k

    pairs = [(b * k, b, k) for b in range(1, 256) for k in range(1, 256 // b + 1)]
    a, b, k = np.array(pairs).T.astype(dtype)
    for result in (oprt.define_op("Steps") if is_one_op else oprt.jit)(steps)(a, b, k):
        np.testing.assert_array_equal(wide(result), wide(k))


@pytest.mark.parametrize("dtype", HALVES)
def test_a_step_sees_what_numpy_would(dtype, device):
    a, b = abs(random(2, 50_000, dtype=dtype)) + np.array(0.1, dtype)
    results = oprt.jit(lambda a, b: (ops.floor(a / b), ops.sqrt(a) > b, a / 10 == 0.1))(a, b)
    tenth = np.array(0.1, dtype)
    expected = np.floor(a / b), np.sqrt(a) > b, a / np.array(10, dtype) == tenth
    for result, right in zip(results, expected, strict=True):
        np.testing.assert_array_equal(wide(result), wide(right))


def test_a_step_after_a_sum_a_gradient_or_constants(device):
    n = np.arange(1, 257).astype("float16")
    total = oprt.jit(lambda a, b: ops.floor((a / b).astype("float32").sum()))
    assert total(n, n) == 256
    slope = oprt.grad(lambda a, b: ops.relu(1 - a / b).sum())
    assert not slope(n, n).any()
    assert oprt.jit(lambda x: x == ops.div(n, n))(np.ones_like(n)).all()


def test_equal_products_are_equal(device):
    a, b = random(2, 4096)
    assert oprt.jit(lambda a, b, c, d: a * b - c * d == 0)(a, b, b, a).all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_whole_powers_are_whole(dtype, device):
    most = 2 ** (np.finfo(dtype).nmant + 1)
    powers = [(b, e, b**e) for b in range(-99, 100) for e in range(40) if abs(b) ** e <= most]
    base, exponent, expected = np.array(powers).T.astype(dtype)
    np.testing.assert_array_equal(ops.pow(base, exponent), expected)


@pytest.mark.parametrize(
    ("function", "is_approximate"),
    [
        (lambda x: ops.elu(ops.tanh(x)), True),
        (lambda x: ops.psmish_gradient(x, x), True),
        (lambda x: ops.floor(ops.exp(x) @ x), True),
        (lambda x: ops.sigmoid(x) > 0.5, False),
        (lambda x: ops.argmax(ops.softmax(x, 0), 1), False),
        (lambda x: ops.round(ops.concat([ops.exp(x), x])[::2].sum(0)), False),
    ],
)
def test_only_what_leads_to_a_step_goes_without_approximations(function, is_approximate):
    steps = plan_on_gpu(function, spec(64, 64, dtype="bfloat16")).steps
    assert any("quick::" in step.kernel.source for step in steps) == is_approximate


def test_a_chain_keeps_float32_between_its_ops(device):
    x = np.float16([300, 1000])
    assert oprt.jit(lambda x: x * x / x)(x).tolist() == [300, 1000]


def test_a_short_sum_keeps_float32_between_its_ops(device):
    lengths = oprt.jit(lambda x: ops.sqrt((x * x).sum(-1)))(np.float16([[300, 400], [600, 800]]))
    assert lengths.tolist() == [500, 1000]


KINKS = {
    "maximum": lambda x: ops.sqrt(ops.maximum(x * x, 1e-4)).sum(),
    "minimum": lambda x: ops.sqrt(-ops.minimum(-x * x, 0)).sum(),
    "abs": lambda x: ops.sqrt(abs(x * x)).sum(),
}


@pytest.mark.parametrize("kink", KINKS)
def test_a_gradients_comparison_rounds_nothing(kink, device):
    value, slope = oprt.value_and_grad(KINKS[kink])(np.float16([300, 400]))
    assert (float(value), slope.tolist()) == (700, [1, 1])


def test_the_gradient_of_a_peak_rounds_nothing(device):
    value, slope = oprt.value_and_grad(lambda x: ops.sqrt((x * x).max()))(np.float16([300, 400]))
    assert (float(value), slope.tolist()) == (400, [0, 1])


def test_a_step_sees_through_a_widening_cast(device):
    x = np.array([3.015625], "bfloat16")
    assert oprt.jit(lambda x: ops.floor((x * 3000.3).astype("float32")))(x).tolist() == [9024]


def test_a_step_sees_the_nearest_logarithm(device):
    x = np.arange(1, 4097, dtype="float32")
    nearest = np.log(x.astype("float64")).astype("float32")
    assert oprt.jit(lambda x, y: ops.log(x) == y)(x, nearest).all()


def test_whole_roots_and_powers_stay_whole_for_a_step(device):
    n = np.arange(1, 256, dtype="float32")
    roots = oprt.jit(lambda s: (ops.floor(s**0.5), ops.floor(ops.sqrt(s))))(n * n)
    np.testing.assert_array_equal(roots, [n, n])
    np.testing.assert_array_equal(oprt.jit(lambda n, e: ops.floor(n**e))(n, n * 0 + 3), n**3)
