"""What a deep model keeps between its two passes."""

import numpy as np
import pytest

import oprt
from oprt import ops
from oprt.planner import compaction, epilogue_regions
from tests.support import assert_close_by_norm, halves, plan_on_gpu, random, spec, wide

MIB = 2**20


def test_attention_keeps_v_without_the_unrotated_q_and_k():
    def loss(weights, x):
        for w in weights:
            heads = ops.linear(x, w).reshape(8, 2048, 24, 64).swapaxes(1, 2)
            q, k, v = ops.split(heads, [16, 20], 1)
            x = ops.attention(ops.rope(q), ops.rope(k), v).swapaxes(1, 2).reshape(x.shape)
        return x.sum()

    def arena(layers):
        specs = halves((8, 2048, 1024), *[(1536, 1024)] * layers)
        return plan_on_gpu(lambda x, *weights: oprt.grad(loss)(weights, x), *specs).arena_bytes

    assert arena(9) - arena(8) <= (32 + 8 + 8 + 32 + 1) * MIB  # q, k, v, the result, logsumexp.


def test_a_tied_embedding_keeps_no_logits():
    def loss(table, weights, ids):
        x = ops.gather(table, ids)
        for w in weights:
            x = ops.linear(x, w)
        return ops.linear_cross_entropy(x, table, ids)

    def gradients(ids, table, *weights):
        return oprt.grad(loss, (0, 1))(table, weights, ids)

    specs = spec(4096, dtype="int32"), *halves((32000, 256), *[(256, 256)] * 8)
    steps = plan_on_gpu(gradients, *specs).steps
    users = [at for at, step in enumerate(steps) if any(x.size > 10**8 for x in step.buffers)]
    assert users[-1] - users[0] < 8  # The layers take 16 more.


@pytest.mark.parametrize("part", [np.s_[:, 8:16], np.s_[::-1, 1::4]])
def test_values(device, monkeypatch, part):
    for module in compaction, epilogue_regions:
        monkeypatch.setattr(module, "LARGE", 0)

    def function(x, w, turn):
        wide_layer = x @ w
        early, y = (wide_layer + 1) @ w.T, wide_layer[:, :8]
        for _ in range(epilogue_regions.LONG_WAIT + 1):
            y = y @ turn
        return early + y, wide_layer[part].T @ y

    arrays = random(16, 8), random(8, 32), np.linalg.qr(random(8, 8))[0]
    steps = plan_on_gpu(function, *(spec(*x.shape) for x in arrays)).steps
    assert ["Identity"] in ([node.op.name for node in step.nodes] for step in steps[:6])
    for y, exact in zip(oprt.jit(function)(*arrays), function(*map(wide, arrays)), strict=True):
        assert_close_by_norm(y, exact, "float32", 16)
