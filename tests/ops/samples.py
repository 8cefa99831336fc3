"""Calls of the ops that are not plain activations, each with a NumPy reference.

A call is tested for its value, its gradients and its batching by being listed here.
"""

import functools
from typing import NamedTuple

import numpy as np
import scipy.special

from oprt import ops


class Sample(NamedTuple):
    call: object
    reference: object
    shapes: list


def norm(x, axes, centred=True):
    x = x - x.mean(axes, keepdims=True) * centred
    return x / np.sqrt((x**2).mean(axes, keepdims=True) + 1e-5)


def alike(function, *shapes):
    """For code that reads the same on NumPy arrays."""
    return Sample(function, function, shapes)


def by_name(function, *shapes):
    """For code that takes a module, and reads the same with `ops` and with NumPy."""
    return Sample(functools.partial(function, ops), functools.partial(function, np), shapes)


def attended(q, k, v, bias=0, scale=None, causal=False):
    k, v = (x.repeat(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.swapaxes(-1, -2) * (scale or q.shape[-1] ** -0.5) + bias
    scores = np.where(np.tri(*scores.shape[-2:]), scores, -np.inf) if causal else scores
    return scipy.special.softmax(scores, -1) @ v


def turned(x, positions, base=10000.0, interleaved=False):
    """As complex numbers."""
    half = x.shape[-1] // 2
    z = x[..., ::2] + 1j * x[..., 1::2] if interleaved else x[..., :half] + 1j * x[..., half:]
    z = z * np.exp(1j * np.asarray(positions)[..., None] / base ** (np.arange(half) / half))
    return np.stack([z.real, z.imag], -1 if interleaved else -2).reshape(x.shape)


ROWS = np.array([[2, 0], [-1, 2]])
LABELS = np.array([4, 0, 2])

SAMPLES = {
    "sum": alike(lambda x: x.sum((0, 2)), (3, 4, 5)),
    "mean": alike(lambda x: x.mean(1, keepdims=True), (3, 4, 5)),
    "max": alike(lambda x: x.max(-1), (3, 4, 5)),
    "min": alike(lambda x: x.min(0) + x.min(), (3, 4)),
    "views": alike(lambda x: x.T.reshape(2, -1)[::-1, 1:5, None], (3, 4)),
    "pieces of one": alike(lambda x: x[:, :2] * x[:, 2:] + x[1, 1:3] * x[..., ::2], (3, 4)),
    "product": alike(lambda a, b: a @ b, (2, 3, 4), (4, 5)),
    "batched product": alike(lambda a, b: a @ b.transpose(0, 2, 1), (3, 4), (2, 5, 4)),
    "matrix by vector": alike(lambda a, b: a @ b, (3, 4), (4,)),
    "vector product": alike(lambda a, b: a @ b, (4,), (4,)),
    "arithmetic": alike(lambda a, b: (a - b) ** 2 / (1 + abs(b)), (3, 1), (4,)),
    "rows": alike(lambda x: x[ROWS], (3, 4)),
    "gather": Sample(lambda x: ops.gather(x, ROWS, 1), lambda x: x.take(ROWS, 1), [(2, 3, 4)]),
    "expand": Sample(
        lambda x: ops.expand(x, (2, 3, 4)), lambda x: x + np.zeros((2, 3, 4)), [(3, 1)]
    ),
    "squeeze": Sample(
        lambda x: ops.unsqueeze(ops.squeeze(x), (0, -1)), lambda x: x.reshape(1, 3, 1), [(3, 1, 1)]
    ),
    "slice": Sample(
        lambda x: ops.slice(x, [3, 1], [0, 99], [1, 0], [-2, 1]), lambda x: x[1:, 3:0:-2], [(3, 4)]
    ),
    "concat": Sample(
        lambda a, b: ops.concat([a, b, a], 1), lambda a, b: np.hstack([a, b, a]), [(3, 2), (3, 4)]
    ),
    "stack": Sample(
        lambda a, b: ops.stack([a, b * 2], -1), lambda a, b: np.dstack([a, b * 2]), [(3, 2), (3, 2)]
    ),
    "split": Sample(
        lambda x: ops.mul(*ops.split(x, 2, 1)) * ops.split(x, [1], 1)[0],
        lambda x: x[:, :2] * x[:, 2:] * x[:, :1],
        [(3, 4)],
    ),
    "moves": by_name(lambda m, x: m.roll(m.flip(m.pad(x, 1, "reflect"), 0), 2, 1), (3, 4)),
    "copies": by_name(lambda m, x: m.tril(m.tile(x, 2)) + m.triu(m.repeat(x, 2, 1), 1), (3, 4)),
    "along an axis": by_name(lambda m, x: m.take_along_axis(x, ROWS, 1), (2, 4)),
    "scatter": Sample(
        lambda x, y: ops.scatter_add(ops.scatter(x, LABELS, y), LABELS % 4, y),
        lambda x, y: np.stack([2 * y[1] + y[0], x[1], 2 * y[2], x[3], y[0]]),
        [(5, 2), (3, 2)],
    ),
    "sorted sums": by_name(lambda m, x: m.cumsum(m.sort(x), 0), (3, 5)),
    "top": Sample(lambda x: ops.topk(x, 2)[0], lambda x: np.sort(x)[:, :-3:-1], [(3, 5)]),
    "statistics": by_name(lambda m, x: m.var(x, 1) + m.std(x, 1, ddof=1) + m.prod(x, 1), (3, 4)),
    "logsumexp": Sample(
        lambda x: ops.logsumexp(x, 1), lambda x: scipy.special.logsumexp(x, 1), [(3, 5)]
    ),
    "einsum": by_name(lambda m, a, b: m.einsum("bij,kj->kib", a, b), (2, 3, 4), (5, 4)),
    "mod": alike(lambda a, b: a % b, (3, 4), (4,)),
    "max pool": Sample(
        lambda x: ops.max_pool(x, 3, stride=2),
        lambda x: np.stack([x[..., 0:3].max(-1), x[..., 2:5].max(-1)], -1),
        [(2, 2, 5)],
    ),
    "average pools": Sample(
        lambda x: ops.avg_pool(x, 3, stride=2) * ops.adaptive_avg_pool(x, 2),
        lambda x: np.stack([x[..., 0:3].mean(-1), x[..., 2:5].mean(-1)], -1) ** 2,
        [(2, 2, 5)],
    ),
    "resize": Sample(
        lambda x: ops.resize(x, scale=2, mode="linear") * ops.resize(x, 4),
        lambda x: x @ [[1, 0.75, 0.25, 0], [0, 0.25, 0.75, 1]] * x.repeat(2, -1),
        [(2, 3, 2)],
    ),
    "softmax": Sample(ops.softmax, lambda x: scipy.special.softmax(x, -1), [(3, 8)]),
    "softmax of columns": Sample(
        lambda x: ops.softmax(x, 0), lambda x: scipy.special.softmax(x, 0), [(3, 8)]
    ),
    "log softmax": Sample(ops.log_softmax, lambda x: scipy.special.log_softmax(x, -1), [(3, 5)]),
    "layer norm": Sample(
        ops.layer_norm, lambda x, w, b: norm(x, -1) * w + b, [(2, 3, 8), (8,), (8,)]
    ),
    "layer norm of planes": Sample(
        lambda x: ops.layer_norm(x, axis=1), lambda x: norm(x, (1, 2)), [(2, 3, 4)]
    ),
    "rms norm": Sample(ops.rms_norm, lambda x, w: norm(x, -1, False) * w, [(3, 8), (8,)]),
    "batch norm": Sample(
        functools.partial(ops.batch_norm, training=True),
        lambda x, w, b: norm(x, (0, 2)) * w[:, None] + b[:, None],
        [(3, 4, 5), (4,), (4,)],
    ),
    "batch norm by running statistics": Sample(
        lambda x, mean, root: ops.batch_norm(x, None, None, mean, root * root + 1),
        lambda x, mean, root: (x - mean) / np.sqrt(root * root + 1 + 1e-5),
        [(3, 4), (4,), (4,)],
    ),
    "group norm": Sample(
        functools.partial(ops.group_norm, groups=2),
        lambda x, w, b: norm(x.reshape(3, 2, -1), 2).reshape(x.shape) * w[:, None] + b[:, None],
        [(3, 4, 5), (4,), (4,)],
    ),
    "linear cross-entropy": Sample(
        lambda x, w: ops.linear_cross_entropy(x, w, LABELS).astype(x.dtype),
        lambda x, w: -scipy.special.log_softmax(x @ w.T, -1)[range(3), LABELS].mean(),
        [(3, 4), (5, 4)],
    ),
    "rope": Sample(ops.rope, lambda x: turned(x, range(3)), [(2, 3, 8)]),
    "interleaved rope": Sample(
        lambda x: ops.rope(x, LABELS, offset=2, base=50, interleaved=True),
        lambda x: turned(x, LABELS + 2, 50, True),
        [(2, 3, 6)],
    ),
    "cross entropy": Sample(
        lambda x: ops.softmax_cross_entropy(x, LABELS),
        lambda x: -scipy.special.log_softmax(x, -1)[range(3), LABELS],
        [(3, 5)],
    ),
    "soft cross entropy": Sample(
        ops.softmax_cross_entropy,
        lambda x, p: -(p * scipy.special.log_softmax(x, -1)).sum(-1),
        [(3, 5), (3, 5)],
    ),
    "attention": Sample(
        ops.attention, attended, [(2, 4, 3, 8), (2, 2, 5, 8), (2, 2, 5, 8), (3, 5)]
    ),
    "causal attention": Sample(
        lambda q, k, v: ops.attention(q, k, v, scale=0.5, causal=True),
        lambda q, k, v: attended(q, k, v, 0, 0.5, True),
        [(2, 3, 4), (2, 3, 4), (2, 3, 2)],
    ),
    "linear": Sample(
        lambda x, w, b: ops.tanh(ops.linear(x, w, b)),
        lambda x, w, b: np.tanh(x @ w.T + b),
        [(3, 4), (5, 4), (5,)],
    ),
    "learned attributes": Sample(
        lambda x, a, b: ops.psmish(x, alpha=a, beta=b),
        lambda x, a, b: a * x * np.tanh(np.logaddexp(0, b * x)),
        [(3, 4), (), (4,)],
    ),
    "learned limits": Sample(lambda x, high: ops.clip(x, max=high), np.minimum, [(3, 4), (4,)]),
}
