"""Formulas between attention's product and its softmax."""

import math

import numpy as np
import pytest

from oprt import ops
from oprt.dtypes import as_dtype
from oprt.graph import tracing
from oprt.graph.ir import Value
from oprt.transforms.recognition import recognised
from tests.patterns.support import assert_agrees
from tests.support import random

B, H, L, D = 2, 4, 24, 16
Q, K, V = (random(B, H, L, D, dtype="bfloat16", seed=seed) for seed in range(3))
SLOPES = (0.5 ** np.arange(1, H + 1, dtype="float32"))[:, None, None]
PADDING = (np.arange(L) >= np.array([[0], [5]]))[:, None, None]
ARRAYS = Q, K, V, SLOPES, PADDING


def causal(xp, s, fill=-math.inf, padding=True):
    return xp.where((xp.arange(L) <= xp.arange(L)[:, None]) & padding, s, fill)


def distances(xp):
    return xp.arange(L) - xp.arange(L)[:, None]


def capped(xp, s):
    return xp.tanh(s / 2) * 2


def between_time_stamps(xp, s, slopes, p):
    seconds = p.cumsum(-1) + 1_700_000_000
    return s - slopes * abs(seconds - seconds.mT)


def in_three_axes(xp, s, slopes, p):
    bias = (slopes[:, 0] * p[:, 0].cumsum(-1)).reshape(B * H, 1, L)
    return causal(xp, (s.reshape(B * H, L, L) + bias).reshape(B, H, L, L))


# Each runs on oprt's values and on torch's. Then whether it has a `score`, and a mask's array.
SPELLINGS = {
    "capped": (lambda xp, s, m, p: causal(xp, capped(xp, s)), (True, False)),
    "two scales": (lambda xp, s, m, p: s * xp.tanh(1.7 * s), (True, False)),
    "alibi": (lambda xp, s, m, p: causal(xp, s + m * distances(xp)), (True, False)),
    "both ways": (lambda xp, s, m, p: capped(xp, s) - abs(distances(xp)) * m, (True, False)),
    "by the key": (lambda xp, s, m, p: causal(xp, m * xp.arange(1 - L, 1) + s), (True, False)),
    "three axes": (in_three_axes, (True, False)),
    "filled": (lambda xp, s, m, p: causal(xp, s + m * distances(xp), -1e9, p), (True, True)),
    "capped, filled": (lambda xp, s, m, p: xp.where(p, capped(xp, s), -1e9), (True, True)),
    # Near misses.
    "a mask for each head": (lambda xp, s, m, p: s - m * ~p * 1e9, (False, True)),
    "time stamps": (between_time_stamps, (False, True)),
    "a capped mask": (lambda xp, s, m, p: capped(xp, causal(xp, s)), None),
    "a step": (lambda xp, s, m, p: s * (s > -100), None),
}


def written(xp, modify):
    def attend(q, k, v, slopes, padding):
        s = modify(xp, q @ k.mT / 4, slopes, padding)
        return (ops.softmax(s).astype(v.dtype) if xp is ops else s.softmax(-1)) @ v

    return attend


def attention_in(function, *differentiated):
    inputs = [Value(x.shape, as_dtype(x.dtype)) for x in ARRAYS]
    graph = tracing.trace_formula(lambda *own: [function(*own)], inputs)
    graph = recognised(graph, differentiated=[graph.inputs[at] for at in differentiated])
    return [node for node in graph.nodes if node.op.name.endswith("Attention")]


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling(name, device):
    modify, form = SPELLINGS[name]
    found = attention_in(written(ops, modify))
    forms = [(bool(node.attributes["score"]), "mask" in node.names) for node in found]
    assert forms == ([form] if form else [])
    if form:
        reference = written(pytest.importorskip("torch"), modify)
        assert_agrees(written(ops, modify), reference, *ARRAYS, gradients="filled" in name)


def test_slopes_that_are_learned_stay_written_out():
    assert not attention_in(written(ops, SPELLINGS["alibi"][0]), 0, 3)
