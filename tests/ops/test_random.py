"""Random numbers: Philox's published answers, the layout of its stream, and the distributions."""

import math
import pickle

import numpy as np
import pytest
import scipy.special
import scipy.stats

import oprt
from oprt import ops
from oprt.backends.nvrtc.cpp import HEADERS
from oprt.ops.random import philox
from oprt.random import bernoulli, categorical, key, normal, split, uniform
from tests.support import FLOATS, assert_close, plan_on_gpu, random, spec, wide

# The counter, the key and the result, from tests/kat_vectors in Random123.
KNOWN_ANSWERS = [
    [int(word, 16) for word in line.split()]
    for line in [
        "00000000 00000000 00000000 00000000 00000000 00000000 6627e8d5 e169c58d bc57ac4c 9b00dbd8",
        "ffffffff ffffffff ffffffff ffffffff ffffffff ffffffff 408f276d 41c83b0e a20bc7c6 6d5451fd",
        "243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0 d16cfe09 94fdcceb 5001e420 24126ea1",
    ]
]
SEED = 0xF99F31D0_A4093822  # Both of its words are negative as int32.
DRAWS = 100_000
UNLIKELY = 1e-4


def reference_philox(counter, key):
    (a, b, c, d), (first, second) = counter, key
    for step in range(10):
        high_a, low_a = divmod(a * 0xD2511F53, 2**32)
        high_c, low_c = divmod(c * 0xCD9E8D57, 2**32)
        a = high_c ^ b ^ (first + step * 0x9E3779B9) % 2**32
        c = high_a ^ d ^ (second + step * 0xBB67AE85) % 2**32
        b, d = low_c, low_a
    return [a, b, c, d]


def stream(seed, count, width, number=0):
    """The results for the counters 0, 1, 2 and so on, cut into integers of `width` bits."""
    counters = [(at, 0, number, 0) for at in range(math.ceil(count * width / 128))]
    words = [reference_philox(counter, divmod(seed, 2**32)[::-1]) for counter in counters]
    return np.array(words, "<u4").ravel().view(f"<u{width // 8}")[:count]


@pytest.mark.parametrize("function", [lambda c, k: philox(c, *k), reference_philox])
@pytest.mark.parametrize("words", KNOWN_ANSWERS)
def test_philox_gives_its_known_answers(function, words):
    assert function(words[:4], words[4:6]) == words[6:]


def test_the_header_gives_the_known_answers():
    pytest.importorskip("cuda.bindings")
    from tests.support import assert_compiles

    checks = "".join(
        "{{ constexpr Words y = philox({{{}u, {}u, {}u, {}u}}, {}u, {}u);"
        "static_assert(y.w0 == {}u && y.w1 == {}u && y.w2 == {}u && y.w3 == {}u); }}".format(*words)
        for words in KNOWN_ANSWERS
    )
    source = f'#include "philox.cuh"\nusing namespace oprt;\n__global__ void check() {{{checks}}}'
    assert_compiles(source, (9, 0))


@pytest.mark.parametrize("shape", [(), (0, 3), (5, 207)])
@pytest.mark.parametrize(
    ("dtype", "width", "bits"),
    [("bfloat16", 16, 8), ("float16", 16, 11), ("float32", 32, 24), ("float64", 64, 53)],
)
def test_uniform_is_the_top_bits_of_the_stream(shape, dtype, width, bits, device):
    expected = (stream(SEED, math.prod(shape), width) >> (width - bits)) / 2**bits
    result = uniform(key(SEED), shape, dtype)
    assert result.dtype == dtype
    np.testing.assert_array_equal(wide(result), expected.reshape(shape), strict=True)


def test_limits_give_the_same_bits_on_each_device(device):
    unit = np.asarray(uniform(key(1), (500, 2)))
    low, high = np.float32([0.1, -3]), np.float32(0.7)
    result = uniform(key(1), (500, 2), minval=low, maxval=np.asarray(high))
    np.testing.assert_array_equal(result, unit * (high - low) + low)


def test_split_has_a_stream_of_its_own(device):
    keys = split(key(SEED), 5)
    np.testing.assert_array_equal(np.asarray(keys).view("u4").ravel(), stream(SEED, 10, 32, 1))
    first, second = split(key(SEED))
    assert abs(np.corrcoef(uniform(first, DRAWS), uniform(second, DRAWS))[0, 1]) < 0.015


@pytest.mark.parametrize("seed", [0, 7, -1, 2**40 + 3, -(2**63)])
def test_a_seed_may_be_a_number_or_an_array(seed, device):
    expected = np.array([seed], "<i8").view("<i4")
    for result in (key(seed), key(np.array(seed)), oprt.jit(lambda: key(seed))()):
        np.testing.assert_array_equal(result, expected, strict=True)


def test_unsigned_and_strided_keys_are_the_same_key(device):
    words, expected = np.array(divmod(SEED, 2**32), np.uint32)[::-1], uniform(key(SEED), 9)
    for same in (words, words.tolist(), words.astype(">u4")):
        np.testing.assert_array_equal(uniform(same, 9), expected)


SAMPLERS = {
    "uniform": lambda key: uniform(key, (3, 37)),
    "normal": lambda key: normal(key, (3, 37)),
    "bernoulli": lambda key: bernoulli(key, 0.3, (3, 37)),
    "categorical": lambda key: categorical(key, np.zeros(5, "float32"), shape=(3, 37)),
    "dropout": lambda key: ops.dropout(np.ones((3, 37), "float16"), key, rate=0.3),
    "split": lambda key: split(key, 37),
}


@pytest.mark.parametrize("sample", SAMPLERS.values(), ids=SAMPLERS)
def test_jit_replay_and_vmap_give_the_eager_numbers(sample, device):
    keys, jitted = split(key(3), 6), oprt.jit(sample)
    expected = np.stack([np.asarray(sample(each)) for each in keys])
    assert len({each.tobytes() for each in expected}) == len(keys)
    np.testing.assert_array_equal([np.asarray(jitted(each)) for each in keys], expected)
    np.testing.assert_array_equal(oprt.vmap(sample)(keys), expected)


def test_a_key_threaded_through_a_replayed_step_moves_on(device):
    def step(key, w):
        key, own = split(key)
        return key, uniform(own, (8, 8)) @ w

    w, jitted = oprt.asarray(np.eye(8, dtype="float32")), oprt.jit(step)
    ours = theirs = key(0)
    for _ in range(8):
        (ours, result), (theirs, expected) = jitted(ours, w), step(theirs, w)
        np.testing.assert_array_equal(result, expected)


def test_views_of_a_sample_keep_its_numbers(device):
    whole = np.asarray(uniform(key(4), (40, 24)))
    result = oprt.jit(lambda key: uniform(key, (40, 24)).T[1::3, ::-1] * 2)(key(4))
    np.testing.assert_array_equal(result, whole.T[1::3, ::-1] * 2)


@pytest.mark.parametrize("dtype", FLOATS)
def test_normal_is_the_quantile_of_the_stream(dtype, device):
    width, bits = (64, 52) if dtype == "float64" else (32, 23)
    p = ((stream(SEED, 1000, width) >> (width - bits)) + 0.5) / 2**bits
    assert_close(normal(key(SEED), 1000, dtype), scipy.stats.norm.ppf(p), dtype)


@pytest.mark.parametrize(("sample", "name"), [(uniform, "uniform"), (normal, "norm")])
def test_continuous_distributions(sample, name, device):
    x = wide(sample(key(5), DRAWS))
    assert scipy.stats.kstest(x, name).pvalue > UNLIKELY
    assert all(abs(np.corrcoef(x[lag:], x[:-lag])[0, 1]) < 0.015 for lag in (1, 2, 4, 8))


def test_bernoulli_takes_a_chance_for_each_column(device):
    p = np.float32([0, 0.001, 0.3, 1])
    hits = np.asarray(bernoulli(key(6), p, (DRAWS, 4)))
    assert hits.dtype == bool
    assert all(abs(hits.mean(0) - p) <= 4 * np.sqrt(p * (1 - p) / DRAWS))
    np.testing.assert_array_equal(bernoulli(key(6), p.tolist()), hits[0])


@pytest.mark.parametrize("axis", [0, -1])
def test_categorical_follows_the_softmax(axis, device):
    logits = np.float32([[0, 1, -2, -np.inf], [500, 500, 501, -np.inf]])
    drawn = np.asarray(categorical(key(7), logits if axis else logits.T, axis, (DRAWS // 4, 2)))
    for column, row in zip(drawn.T, wide(logits), strict=True):
        *counts, impossible = np.bincount(column, minlength=4)
        expected = len(column) * scipy.special.softmax(row[:3])
        assert not impossible
        assert scipy.stats.chisquare(counts, expected).pvalue > UNLIKELY
    assert categorical(key(7), logits, axis).shape == ((2,) if axis else (4,))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("rate", [0, 0.1, 1])
def test_dropout_follows_the_stream(dtype, rate, device):
    x = random(13, 79, dtype=dtype)
    is_kept = stream(SEED, x.size, 16).reshape(x.shape).astype(int) >= round(rate * 2**16)
    expected = is_kept * wide(x) / (1 - rate or 1)
    result = ops.dropout(x, key(SEED), rate=rate)
    assert_close(result, expected, dtype)
    np.testing.assert_array_equal(np.asarray(result) != 0, expected != 0)


def test_the_mask_goes_by_position_and_not_by_memory(device):
    x = random(24, 40)
    expected = ops.dropout(x, key(8), rate=0.5)
    np.testing.assert_array_equal(ops.dropout(np.asfortranarray(x), key(8), rate=0.5), expected)
    mapped = oprt.vmap(lambda row, key: ops.dropout(row, key, rate=0.5), (0, None))(x, key(8))
    assert (np.asarray(mapped) != 0).tolist() == [(np.asarray(expected)[0] != 0).tolist()] * 24


def both_ways(x, key):
    y, pullback = oprt.vjp(lambda x: ops.dropout(x, key, rate=0.5), x)
    return y, *pullback(x)


@pytest.mark.parametrize("function", [both_ways, oprt.jit(both_ways)], ids=["vjp", "jit"])
def test_the_backward_pass_has_the_same_mask_and_a_new_key_another(function, device):
    x, masks = oprt.asarray(np.ones(4096, "float32")), []
    for each in split(key(9), 6):
        y, dx = map(np.asarray, function(x, each))
        np.testing.assert_array_equal(dx, y)
        assert set(y) == {0, 2}
        masks.append(y)
    assert all(0.46 < np.mean(masks[-1] != other) < 0.54 for other in masks[:-1])


def test_torchs_backward_pass_recomputes_the_mask(device, torch):
    x, saved = torch.ones(4096, device=device, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = ops.dropout(x, key(10), rate=0.5)
    assert all(each.numel() <= 2 or each.data_ptr() == x.data_ptr() for each in saved)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
    assert 0.9 < y.mean() < 1.1


def test_bias_activation_and_dropout_are_one_kernel_each_way():
    def layer(x, bias, key):
        return ops.dropout(ops.gelu(x + bias), key, rate=0.1)

    def backward(x, bias, key, dy):
        return oprt.vjp(lambda x: layer(x, bias, key), x)[1](dy)

    x = spec(4096, 1024, dtype="bfloat16")
    inputs = x, spec(1024, dtype="bfloat16"), spec(2, dtype="int32")
    for plan in (plan_on_gpu(layer, *inputs), plan_on_gpu(backward, *inputs, x)):
        assert (len(plan.steps), plan.arena_bytes) == (1, 0)


@pytest.mark.parametrize(("dtype", "packs"), [("bfloat16", 2), ("float32", 1)])
def test_the_lanes_of_a_pack_share_one_call_of_philox(dtype, packs):
    pytest.importorskip("cuda.bindings")
    from oprt.cuda.compiler import compile_cubin

    inputs = spec(16384, 4096, dtype=dtype), spec(2, dtype="int32")
    (step,) = plan_on_gpu(lambda x, key: ops.dropout(x, key, rate=0.1), *inputs).steps
    uses = compile_cubin(step.kernel.source, (9, 0), HEADERS).count(b"\x53\x1f\x51\xd2")
    # A call uses that multiplier about ten times. One more call is for the array's last elements.
    assert 8 <= uses <= 12 * (packs + 1)


def test_no_mask_is_stored_between_the_passes():
    def loss(x, w, key):
        return ops.tanh(ops.dropout(x, key, rate=0.1) @ w).sum()

    plan = plan_on_gpu(oprt.grad(loss), spec(512, 256), spec(256, 256), spec(2, dtype="int32"))
    assert sum("random_bits" in (step.kernel.source or "") for step in plan.steps) == 2


def test_the_functions_pickle_by_their_public_names():
    assert pickle.loads(pickle.dumps([uniform, ops.dropout])) == [uniform, ops.dropout]


def test_export_is_refused(tmp_path):
    pytest.importorskip("onnx")
    with pytest.raises(oprt.Unsupported, match="ONNX has no random numbers with a key"):
        oprt.onnx.save(lambda key: normal(key, 3), tmp_path / "model.onnx", np.zeros(2, "int32"))


ONES = np.ones(3, "float32")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda k: key(1.5), TypeError, "a seed is one integer"),
        (lambda k: key(ONES), TypeError, "a seed is one integer"),
        (lambda k: key(2**64), ValueError, "at most 64 bits"),
        (lambda k: uniform(7, 3), TypeError, r"oprt.random.key\(seed\)"),
        (lambda k: uniform(split(k), 3), TypeError, "vmap over them"),
        (lambda k: uniform(k, -1), ValueError, "negative"),
        (lambda k: uniform(k, 3, "int32"), TypeError, "floating"),
        (lambda k: uniform(k, 3, minval=2), ValueError, "minval must not exceed maxval"),
        (lambda k: uniform(k, 3, minval=-3e38, maxval=3e38), ValueError, "overflows"),
        (lambda k: uniform(k, 2, maxval=ONES), ValueError, "maxval of shape"),
        (lambda k: bernoulli(k, 1.5), ValueError, r"p must be in \[0, 1\]"),
        (lambda k: categorical(k, ONES, 1), ValueError, "axis"),
        (lambda k: categorical(k, ONES[:0]), ValueError, "no classes"),
        (lambda k: ops.dropout(ONES, k, rate=-0.1), ValueError, r"rate must be in \[0, 1\]"),
        (lambda k: ops.dropout(ONES, k, rate=math.nan), ValueError, r"rate must be in \[0, 1\]"),
        (lambda k: ops.dropout(ONES[:1], k, rate=ONES), ValueError, "rate of shape"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(key(0))
