"""Masks that are only causal, or hide nothing, and heads that are copies."""

import math
import tracemalloc

import numpy as np
import pytest

import oprt
from oprt import ops
from oprt.planner.plan import Plan
from tests.patterns.support import (
    as_torch,
    assert_agrees,
    attention_nodes,
    backward_of,
    form_of,
    lower_triangle,
    specs_of,
)
from tests.support import plan_on_gpu, random, spec

B, H, L, D = 2, 4, 24, 16
LOWEST = -65504.0
Q, K, V = (random(B, H, L, D, dtype="float16", seed=seed) for seed in range(3))
PADDING = np.arange(L) >= np.array([[0], [5]])  # On the left, so that some queries have no key.


def as_transformers_does(batch, length, padding=None):
    ids = ops.expand(ops.arange(length)[None], (batch, length))
    steps = np.diff(ids, prepend=ids[:, :1] - 1)
    document = ops.cumsum(steps != 1, -1)
    b, at = ops.arange(batch)[:, None, None, None], ops.arange(length)
    i, j = at[None, None, :, None], at[None, None, None, :]
    mask = ops.full((), True) & (j <= i) & (document[b, i] == document[b, j])
    return ops.expand(mask if padding is None else mask & padding[b, j], (batch, 1, length, length))


def bias(visible, fill):
    return ops.where(visible, 0.0, fill).astype("float16")


def past():
    return lower_triangle(L, L)


def within(window):
    return past() & ~ops.tril(past(), -window)


def keys(padding):
    return padding[:, None, None]


CAUSAL, NOTHING, SQUARE, FULL = (True, None), (False, None), (1, 1, L, L), (B, 1, L, L)
MASKS = {
    "transformers": (lambda p: as_transformers_does(B, L), CAUSAL),
    "tril": (lambda p: ops.tril(ops.full((L, L), True)), CAUSAL),
    "triu of -inf": (lambda p: ops.triu(ops.full((L, L), -math.inf, "float16"), 1), CAUSAL),
    "lowest": (lambda p: bias(past(), LOWEST), CAUSAL),
    "all true": (lambda p: ops.expand(ops.arange(L)[:, None] >= 0, FULL), NOTHING),
    "zeros": (lambda p: ops.full(FULL, 0, "float16"), NOTHING),
    "padding": (lambda p: (ops.arange(L)[:, None] >= 0) & keys(p), (False, (B, 1, 1, L))),
    "causal and padding": (lambda p: as_transformers_does(B, L, p), (True, (B, 1, 1, L))),
    "then a new axis": (lambda p: (past() & p[:, None])[:, None], (True, (B, 1, 1, L))),
    "as -inf": (lambda p: bias(past() & keys(p), -math.inf), (True, (B, 1, 1, L))),
    "negated": (lambda p: ~(~past() | ~keys(p)), (True, (B, 1, 1, L))),
    "window": (lambda p: within(4), CAUSAL),
    "window of lowest": (lambda p: bias(within(4), LOWEST), CAUSAL),
    "window and padding": (lambda p: keys(p) & within(4), (True, (B, 1, 1, L))),
    # Near misses.
    "window and a sink": (lambda p: within(4) | past() & (ops.arange(L) < 1), (True, SQUARE)),
    "window both ways": (lambda p: within(4) | within(4).T, (False, SQUARE)),
    "lowest, window and padding": (lambda p: bias(within(4) & keys(p), LOWEST), (False, FULL)),
    "chunks": (
        lambda p: past() & (ops.arange(L) // 8 == ops.arange(L)[:, None] // 8),
        (True, SQUARE),
    ),
    "lowest and padding": (lambda p: bias(past() & keys(p), LOWEST), (False, FULL)),
    "one more diagonal": (lambda p: ops.tril(ops.full((L, L), True), 1), (False, SQUARE)),
    "no diagonal": (lambda p: ops.tril(ops.full((L, L), True), -1), (True, SQUARE)),
    "transposed": (lambda p: past().T, (False, SQUARE)),
    "mild": (lambda p: bias(past(), -3.0), (False, SQUARE)),
    "a prefix": (lambda p: past() | (ops.arange(L) < 3), (False, SQUARE)),
    "or padding": (lambda p: past() | ~keys(p), (False, FULL)),
    "twice the pace": (lambda p: ops.arange(L) <= 2 * ops.arange(L)[:, None], (False, SQUARE)),
}
WINDOWS = {"window": 4, "window of lowest": 4, "window and padding": 4, "chunks": 8}


def by_hand(q, k, v, mask):
    """A query with no key gives zeros."""
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    if mask.is_floating_point():
        scores, mask = scores + mask.nan_to_num(neginf=0), mask > -math.inf
    return (scores.masked_fill(~mask, -1e300).softmax(-1) * mask.any(-1, keepdim=True)) @ v


@pytest.mark.parametrize("name", MASKS)
def test_what_is_known_of_a_mask_leaves_it(name):
    make, form = MASKS[name]

    def attend(q, k, v, padding):
        return ops.attention(q, k, v, make(padding))

    (node,) = attention_nodes(attend, *specs_of([Q, K, V, PADDING]))
    assert form_of(node)[:2] == form
    assert node.attributes["window"] == WINDOWS.get(name)
    specs = specs_of([Q, Q, K, V, PADDING])
    (node,) = attention_nodes(backward_of(attend), *specs, name="SDPABackward")
    assert (node.attributes["causal"], "bias" in node.names) == (form[0], form[1] is not None)


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_keeps_its_meaning(name, device):
    make, _ = MASKS[name]
    mask = as_torch(np.asarray(oprt.jit(make)(PADDING)))
    assert_agrees(
        lambda q, k, v, padding: ops.attention(q, k, v, make(padding)),
        lambda q, k, v, _: by_hand(q, k, v, mask),
        *(Q, K, V, PADDING),
        gradients="padding" in name or name == "transformers",
    )


@pytest.mark.parametrize(("offset", "form"), [(0, CAUSAL), (8, (False, (1, 1, L - 8, L)))])
def test_with_fewer_queries_only_the_top_left_triangle_is_causal(offset, form):
    def attend(q, k, v):
        return ops.attention(q[:, :, 8:], k, v, ops.tril(ops.full((L - 8, L), True), offset))

    assert form_of(*attention_nodes(attend, *specs_of([Q, K, V])))[:2] == form


@pytest.mark.parametrize(("batch", "length"), [(8, 2048), (2, 32768)])
def test_a_long_mask_costs_its_length_and_no_launch(batch, length):
    def model(x):
        mask = as_transformers_does(batch, length)
        for _ in range(3):
            x = ops.attention(x, x, x, mask)
        return x

    tracemalloc.start()
    try:
        steps = plan_on_gpu(model, spec(batch, 2, length, 64, dtype="float16")).steps
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert [form_of(*step.nodes)[:2] for step in steps] == [CAUSAL] * 3
    assert peak < 2000 * length


@pytest.mark.parametrize("flaw", [False, True])
@pytest.mark.parametrize("transform", [lambda f: f, lambda f: oprt.grad(lambda *x: f(*x).sum())])
def test_an_array_that_is_closed_over_is_known(flaw, transform, monkeypatch):
    mask = np.tile(np.triu(np.full((L, L), -np.inf, "float16"), 1), (B, 1, 1, 1))
    mask[1, 0, 3, 7] = 0 if flaw else -np.inf
    seen, plan = [], Plan.__init__

    def spy(self, *args):
        plan(self, *args)
        seen.extend(node.op.name for step in self.steps for node in step.nodes)

    monkeypatch.setattr(Plan, "__init__", spy)
    oprt.jit(transform(lambda q, k, v: ops.attention(q, k, v, mask)))(Q, K, V)
    assert ("Iota" in seen) != flaw  # The causal formula has positions, and the other has none.


def test_a_checkpoint_knows_a_mask_that_was_made_outside():
    def loss(q, k, v):
        return oprt.checkpoint(ops.attention)(q, k, v, as_transformers_does(B, L)).sum()

    nodes = attention_nodes(oprt.grad(loss), *specs_of([Q, K, V]), name="SDPABackward")
    assert [form_of(node)[:2] for node in nodes] == [CAUSAL]


def repeat_kv(x):
    return ops.expand(x[:, :, None], (B, 2, 2, L, D)).reshape(B, H, L, D)


def before_the_transpose(x):
    return ops.repeat(x.transpose(0, 2, 1, 3), 2, 2).transpose(0, 2, 1, 3)


COPIES = {
    "expand": (repeat_kv, [0, 0, 1, 1], 2),
    "repeat": (lambda x: ops.repeat(x, 2, 1), [0, 0, 1, 1], 2),
    "tile": (lambda x: ops.tile(x[:, :, None], (1, 1, 2, 1, 1)).reshape(Q.shape), [0, 0, 1, 1], 2),
    "cast": (lambda x: repeat_kv(x.astype("float32")).astype("float16"), [0, 0, 1, 1], 2),
    "transposed": (before_the_transpose, [0, 0, 1, 1], 2),
    "one head": (lambda x: ops.expand(x[:, :1], Q.shape), [0, 0, 0, 0], 1),
    "in turns": (lambda x: ops.tile(x, (1, 2, 1, 1)), [0, 1, 0, 1], 4),
}


@pytest.mark.parametrize("name", COPIES)
def test_neighbouring_copies_of_a_head_are_one(name, device):
    copy, heads, left = COPIES[name]

    def attend(q, k, v):
        return ops.attention(q, copy(k), copy(v))

    def reference(q, k, v):
        return (q @ k[:, heads].mT / math.sqrt(D)).softmax(-1) @ v[:, heads]

    arrays = Q, K[:, :2].copy(), V[:, :2].copy()
    assert form_of(*attention_nodes(attend, *specs_of(arrays)))[2] == left
    assert_agrees(attend, reference, *arrays, gradients=name in ("expand", "transposed"))


def test_keys_and_values_must_be_repeated_alike():
    specs = specs_of([Q, K[:, :2], V])
    (node,) = attention_nodes(lambda q, k, v: ops.attention(q, repeat_kv(k), v), *specs)
    assert form_of(node)[2] == H


def test_an_empty_cache_costs_no_copy():
    def attend(q, k, v):
        k, v = (repeat_kv(ops.concat([ops.full((B, 2, 0, D), 0, "float16"), x], 2)) for x in (k, v))
        return ops.attention(q, k, v)

    assert len(plan_on_gpu(attend, *specs_of([Q, K[:, :2], V[:, :2]])).steps) == 1


def drawn_mask(seed, arange, padding, queries):
    """A random formula, which runs on NumPy's arrays and on traced ones."""
    rng, i, j = np.random.default_rng(seed), arange(queries)[:, None], arange(L)
    terms = [j <= i, i >= j, j > i, j < i + 2, i - j < 5, i >= 0, j < 0, keys(padding), j < 20]

    def condition(depth):
        if not depth or rng.random() < 0.2:
            return terms[rng.integers(len(terms))]
        x, y = condition(depth - 1), condition(depth - 1)
        wider = np.broadcast_to(x, (B, 1, queries, L))
        return [x & y, x & terms[0], x | y, ~x, wider, x == y, x.reshape(-1).reshape(x.shape)][
            rng.integers(7)
        ]

    def biased():
        return np.where(condition(2), 0.0, float(rng.choice([-math.inf, -1e30, -2]))).astype("f4")

    return [lambda: condition(3), biased, lambda: biased() + biased()][rng.integers(3)]()


@pytest.mark.parametrize("seed", range(30, 60))
def test_a_random_mask_keeps_its_meaning(seed):
    queries, causal = (L, L - 7, 1)[seed % 3], seed % 5 == 0
    q, k, v = (x.astype("float32") for x in (Q[:, :, :queries], K, V))

    def attend(q, k, v, padding):
        return ops.attention(q, k, v, drawn_mask(seed, ops.arange, padding, queries), causal=causal)

    mask = drawn_mask(seed, np.arange, PADDING, queries)
    mask = np.where(mask, 0, -np.inf) if mask.dtype == bool else mask
    mask = np.where(np.tri(queries, L, dtype=bool) | (not causal), mask, -np.inf)
    with oprt.options(device="cpu"):
        result = oprt.jit(attend)(q, k, v, PADDING)
    np.testing.assert_allclose(result, by_hand(*map(as_torch, (q, k, v, mask))), atol=1e-4)
