"""Attention's `score`, `window`, `lengths` and `starts`, on cuDNN and by the formula in blocks."""

import numpy as np
import pytest

import oprt
from oprt import ops
from oprt.ops import sdpa_formula
from oprt.runtime import caches
from tests.ops.attention_reference import attended
from tests.support import assert_close_by_norm, plan_on_gpu, random, spec, wide

SLOPES = 0.5 ** np.arange(1, 5)
TABLE = random(4, 300, seed=7)
ITEMS = np.array([0.5, 2.0], "float32")


def capped(s, b, h, i, j):
    return 1.5 * np.tanh(s / 1.5)


def alibi(s, b, h, i, j):
    return s + SLOPES[h] * (j - i)


def by_position(s, b, h, i, j):
    return s * ITEMS[b] + TABLE[h, j] * np.cos(i)


# Queries, keys, and the options. There are two items, with four heads in two groups.
CASES = {
    "capped": (72, 136, {"score": capped}),
    "alibi": (136, 136, {"score": alibi, "causal": True}),
    "by the key": (72, 72, {"score": lambda s, b, h, i, j: TABLE[h, j] + s, "window": 30}),
    "relative": (72, 72, {"score": lambda s, b, h, i, j: s + TABLE[h][i - j]}),
    "NaN where masked": (72, 72, {"score": lambda s, b, h, i, j: s / (i - j + 1), "causal": True}),
    "a mask in the score": (72, 72, {"score": lambda s, b, h, i, j: np.where(j < i, s, -np.inf)}),
    "window": (136, 136, {"window": 40, "score": capped}),
    "window, few keys": (136, 40, {"window": 9}),
    "window, few queries": (40, 136, {"window": 9}),
    "lengths": (72, 136, {"lengths": [0, 77], "score": by_position}),
    "lengths, causal": (72, 136, {"lengths": [500, 50], "causal": True, "score": alibi}),
    "lengths, window": (72, 136, {"lengths": [99, 136], "window": 20, "score": by_position}),
    "decoding": (1, 136, {"lengths": [1, 77], "causal": True, "score": alibi}),
    "starts": (136, 136, {"starts": [0, 30, 31, 100], "causal": True}),
    "starts in any order": (136, 136, {"starts": [[90, 7, -1], [0, 136, 200]], "score": alibi}),
    "starts, window": (136, 136, {"starts": [0, 50], "window": 20, "score": by_position}),
}
# By cuDNN, in either pass.
DECLINED = ["window, few keys", "decoding", "starts, window"]


def arrays(queries, keys, dtype, lengths=None):
    q, dy = (random(2, 4, queries, 32, dtype=dtype, seed=seed) for seed in (0, 1))
    k, v = (random(2, 2, keys, 32, dtype=dtype, seed=seed) for seed in (2, 3))
    for b, used in enumerate(lengths or ()):
        k[b, :, used:] = v[b, :, used:] = np.nan
    return q, k, v, dy


def both_passes(**options):
    def both(q, k, v, dy, *mask):
        y, pullback = oprt.vjp(lambda *xs: ops.attention(*xs, **options), q, k, v, *mask)
        return y, *pullback(dy)

    return both


def assert_all_close(results, expected, dtype):
    for result, right in zip(results, expected, strict=False):
        assert_close_by_norm(result, right, dtype)


def has_both_passes_on_cudnn(steps):
    matmuls = [step for step in steps if step.backend == "cublaslt"]
    return not matmuls and [step.backend for step in steps].count("cudnn") >= 2


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(sdpa_formula, "BLOCK_SCORES", 2**14)
    monkeypatch.setattr(sdpa_formula, "MAX_BLOCKS", 2)
    monkeypatch.setattr(sdpa_formula, "FEW_KEYS", 0)
    yield
    caches.forget_all()


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(device, name):
    queries, keys, options = CASES[name]
    dtype = "bfloat16" if device == "cuda" else "float32"
    given = arrays(queries, keys, dtype, options.get("lengths"))
    expected = attended(*given, **options)
    assert_all_close((both := oprt.jit(both_passes(**options)))(*given), expected, dtype)
    if device == "cuda" and name not in DECLINED:
        explained = oprt.explain(both, *given)
        assert has_both_passes_on_cudnn(explained.steps), explained


@pytest.mark.parametrize(
    "name", ["relative", "window, few keys", "lengths, window", "starts, window"]
)
def test_in_blocks(device, name, small_blocks):
    queries, keys, options = CASES[name]
    given = arrays(queries, keys, "float32", options.get("lengths"))
    assert_all_close(
        oprt.jit(both_passes(**options))(*given), attended(*given, **options), "float32"
    )


def test_the_gradients_of_a_mask_and_of_what_a_score_closes_over(device, small_blocks):
    dtype = "bfloat16" if device == "cuda" else "float32"
    given, bias = arrays(72, 72, dtype), random(4, 1, 72, dtype=dtype)
    learned = [SLOPES.astype("float32"), np.float32([2.0])]

    def score_of(slopes, cap):
        return lambda s, b, h, i, j: cap[0] * np.tanh(s / cap[0]) - slopes[h] * np.sqrt(i - j + 0.5)

    def loss(bias, slopes, cap):
        y = ops.attention(*given[:3], bias, window=30, score=score_of(slopes, cap))
        return (y.astype("float32") * given[3]).sum()

    def exact(at, step):
        moved = np.concatenate(learned) + step * (np.arange(5) == at)
        y = attended(*given, wide(bias), window=30, score=score_of(moved[:4], moved[4:]))[0]
        return (y * wide(given[3])).sum()

    dbias, *others = oprt.jit(oprt.grad(loss, (0, 1, 2)))(bias, *learned)
    dscores = attended(*given, wide(bias), window=30, score=score_of(*learned))[4]
    assert_close_by_norm(dbias, dscores.sum((0, 2))[:, None], dtype)
    slopes = [(exact(at, 1e-5) - exact(at, -1e-5)) / 2e-5 for at in range(5)]
    np.testing.assert_allclose(np.concatenate(others), slopes, 0, 0.02 * np.abs(slopes).max())


def test_a_window_that_holds_only_padding(device):
    """Its scores are absorbed, so that it attends to its keys alike."""
    q, k, v, dy = arrays(136, 136, "bfloat16")
    mask = np.where(np.arange(136) < 60, 0, -1e9).astype("bfloat16")
    y, _, _, dv, _ = oprt.jit(both_passes(window=16))(q, k, v, dy, mask)
    q[:, :, 75:] = 0
    expected = attended(q, k, v, dy, wide(mask), window=16)
    assert_all_close([y, dv], [expected[0], expected[3]], "bfloat16")


def test_a_table_may_end_where_the_window_does(device):
    given, table = arrays(72, 72, dtype := "bfloat16" if device == "cuda" else "float32"), TABLE[0]

    def reading(table):
        return {"window": 9, "score": lambda s, b, h, i, j: s * table[i - j] + table[i - j]}

    results = oprt.jit(both_passes(**reading(table[:9] / 2)))(*given)
    assert_all_close(results, attended(*given, **reading(table / 2)), dtype)


MASKS_IN_A_SCORE = {
    "added": lambda hide: lambda s, b, h, i, j: s + hide[b, j],
    "after a cap": lambda hide: lambda s, b, h, i, j: 9 * np.tanh(s / 9) + 0.3 * hide[b, j],
    "for an item": lambda hide: lambda s, b, h, i, j: s + hide[b, 0],
}


@pytest.mark.parametrize("name", MASKS_IN_A_SCORE)
def test_a_row_that_a_scores_array_masks(device, name):
    """From -1e9 on, float32 absorbs its scores, so that it attends to its keys alike."""
    score_of = MASKS_IN_A_SCORE[name]
    both = oprt.jit(lambda hide, *given: both_passes(causal=True, score=score_of(hide))(*given))
    for level in -1e5, -1e9, -1e12, np.finfo("float32").min:
        q, k, v, dy = arrays(72, 72, "bfloat16")
        hide = np.float32([[0], [level]]).repeat(72, 1)
        y, _, _, dv = both(hide, q, k, v, dy)
        q[1] *= level > -1e9
        expected = attended(q, k, v, dy, causal=True, score=score_of(0 * hide))
        assert_all_close([y, dv], [expected[0], expected[3]], "bfloat16")
    if device == "cuda":
        assert has_both_passes_on_cudnn(oprt.explain(both, hide, q, k, v, dy).steps)


def test_the_second_derivative(device):
    q, k, v, dy = arrays(9, 12, "float64")
    options = {"lengths": [12, 10], "window": 4, "score": capped}
    direction = random(*q.shape, dtype="float64", seed=5)

    def slope(q):
        return (both_passes(**options)(q, k, v, dy)[1] * direction).sum()

    above, below = (attended(q + h * direction, k, v, dy, **options)[1] for h in (1e-3, -1e-3))
    np.testing.assert_allclose(oprt.grad(slope)(q), (above - below) / 2e-3, atol=1e-4)


def test_vmap_keeps_each_items_own_indices(device):
    dtype = "bfloat16" if device == "cuda" else "float32"
    q, k, v, dy = arrays(40, 72, dtype)
    qs, lengths, gains = np.stack([q, -q, 2 * q]), [[50, 72], [72, 41], [60, 60]], random(3, 2)

    def options(lengths, gains):
        score = lambda s, b, h, i, j: s * gains[b] + 0.1 * b * (j - i)  # noqa: E731
        return {"lengths": lengths, "causal": True, "score": score}

    mapped = oprt.vmap(lambda q, *rest: both_passes(**options(*rest))(q, k, v, dy))
    results = mapped(qs, np.array(lengths), gains)
    for at in range(3):
        expected = attended(qs[at], k, v, dy, **options(lengths[at], gains[at]))
        assert_all_close([x[at] for x in results], expected, dtype)


@pytest.mark.parametrize("options", [{"window": 30}, {"lengths": [9, 72]}, {"starts": [20, 33]}])
def test_vmap_with_dropout_is_like_a_loop(device, options):
    *given, dy = arrays(72, 72, "bfloat16")
    keys = np.asarray(oprt.random.split(oprt.random.key(1), 3))
    both = oprt.jit(lambda key, dy: both_passes(dropout=0.3, key=key, **options)(*given, dy))
    results = oprt.vmap(lambda key: both(key, dy))(keys)
    for at, key in enumerate(keys):
        assert_all_close([x[at] for x in results], map(wide, both(key, dy)), "bfloat16")
    # With only the gradient mapped, it must still drop what the one forward pass did.
    results = oprt.vmap(lambda dy: both(keys[0], dy))(np.stack([-dy, dy]))
    assert_all_close([x[1] for x in results], map(wide, both(keys[0], dy)), "bfloat16")


def test_blocks_drop_what_the_whole_would(device, request):
    given, key = arrays(72, 72, "float32"), np.array([1, 2])
    whole = oprt.jit(both_passes(dropout=0.3, key=key, causal=True))(*given)
    request.getfixturevalue("small_blocks")
    caches.forget_all()
    blocks = oprt.jit(both_passes(dropout=0.3, key=key, causal=True))(*given)
    assert_all_close(blocks, map(wide, whole), "float32")
    assert not np.allclose(whole[0], attended(*given, causal=True)[0], atol=0.1)


def test_most_cases_reach_cudnn_both_ways():
    fading = {"score": lambda s, b, h, i, j: s - SLOPES[h] * np.log1p(0.5 * abs(i - j))}
    declined = []
    for name, (queries, keys, options) in (CASES | {"float64": (72, 72, fading)}).items():
        specs = [spec(*x.shape, dtype="bfloat16") for x in arrays(queries, keys, "bfloat16")]
        steps = plan_on_gpu(both_passes(**options), *specs).steps
        declined += [name] * (not has_both_passes_on_cudnn(steps))
    assert declined == DECLINED


def test_vmap_reaches_cudnn():
    q = spec(3, 2, 4, 256, 64, dtype="bfloat16")
    for options in {}, {"dropout": 0.1, "key": np.array([1, 2])}:
        steps = plan_on_gpu(oprt.vmap(both_passes(causal=True, **options)), q, q, q, q).steps
        assert [step.backend for step in steps].count("cudnn") == 2


def test_the_formula_keeps_one_block_and_skips_what_is_masked():
    def plan(length, **options):
        q = spec(1, 16, length, 64)
        planned = plan_on_gpu(both_passes(**options), q, q, q, q)
        products = [n for step in planned.steps for n in step.nodes if n.op.name == "MatMul"]
        assert "float16 and bfloat16" in str([step.declined for step in planned.steps])
        return planned.arena_bytes, sum(n.outputs[0].size * n.inputs[0].shape[-1] for n in products)

    (memory, work), (longer, more) = plan(4096), plan(6144, causal=True)
    assert max(memory, longer) < 5 * 2**28 < 16 * 6144**2 * 4
    assert more < 0.65 * 1.5**2 * work
    assert plan(4096, window=128)[1] < 0.3 * work


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 0}, "window must be at least 1"),
        ({"window": 2.5}, "window must be of type int"),
        ({"lengths": [1.0, 2.0]}, "lengths must hold integers"),
        ({"lengths": [1, 2, 3]}, r"lengths \(3,\) does not broadcast to \(2,\)"),
        ({"starts": 0}, "an axis for the documents"),
        ({"starts": [[0]] * 3}, r"starts \(3, 1\) does not broadcast to \(2, 1\)"),
        ({"dropout": 0.1}, "dropout needs a key"),
        ({"dropout": 1.5, "key": [1, 2]}, r"dropout must be in \[0, 1\], got 1.5"),
        ({"dropout": 0.5, "key": 3}, "a key is two integers"),
        ({"score": 3}, "score must be a function, got 3"),
        ({"score": lambda s: s}, r"score must be a function of \(s, b, h, i, j\)"),
        ({"score": lambda s, *_: s + SLOPES}, "must return one, got float64.4"),
        ({"score": lambda s, *_: None}, "must return one, got None"),
        ({"score": lambda s, *_: (s * SLOPES).sum()}, "must be pointwise in s"),
        ({"score": lambda s, b, h, i, j: s if i > j else 0}, "instead of `if`"),
    ],
)
def test_errors(options, message):
    with pytest.raises(oprt.OprtError, match=message):
        ops.attention(*arrays(8, 8, "float32")[:3], **options)


def test_starts_needs_a_square():
    with pytest.raises(oprt.OprtError, match="as many queries as keys, got 8 and 9"):
        ops.attention(*arrays(8, 9, "float32")[:3], starts=[0])
