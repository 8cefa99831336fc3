"""Attention with all its options, in float64 NumPy, a document at a time."""

import itertools

import numpy as np

from tests.support import wide


def _documents(b, queries, keys, lengths, starts):
    """Each one's queries and keys."""
    if starts is None:
        used = keys if lengths is None else np.clip(lengths[b], 0, keys)
        return [(slice(0, queries), slice(0, used))]
    own = np.atleast_2d(starts)[b % len(np.atleast_2d(starts))]
    edges = sorted({0, keys, *np.clip(own, 0, keys)})
    return [(slice(*pair),) * 2 for pair in itertools.pairwise(edges)]


def attended(q, k, v, dy, bias=0, causal=False, window=None, score=None, lengths=None, starts=None):
    """The result, and the gradients of q, k, v and the scores. `score` takes arrays."""
    q, k, v, dy = map(wide, (q, k, v, dy))
    (batch, heads, queries, width), (_, groups, keys, _) = q.shape, k.shape
    bias = np.broadcast_to(bias, (batch, heads, queries, keys))
    y, dq, dk, dv, dbias = (np.zeros(x.shape) for x in (dy, q, k, v, bias))
    score = score or (lambda s, *_: s)
    for b, h in np.ndindex(batch, heads):
        for rows, columns in _documents(b, queries, keys, lengths, starts):
            own, shared = (b, h, rows), (b, h * groups // heads, columns)
            s = q[own] @ k[shared].T / width**0.5
            i, j = np.indices(s.shape)
            if causal or window:
                i = i + (0 if lengths is None else s.shape[1] - queries)
            seen = (j <= i) & (j > i - (window or np.inf)) if causal or window else j >= 0
            with np.errstate(all="ignore"):
                new, above, below = (score(s + step, b, h, i, j) for step in (0, 1e-6, -1e-6))
                slope = np.nan_to_num(np.where(seen, (above - below) / 2e-6, 0))
            new = np.where(seen, new + bias[*own, columns], -np.inf)
            weights = np.exp(new - new.max(1, keepdims=True, initial=-1e300))
            weights /= np.maximum(weights.sum(1, keepdims=True), 1e-300)
            along = dy[own] @ v[shared].T
            dbias[*own, columns] = ds = weights * (along - (weights * along).sum(1, keepdims=True))
            y[own], dq[own] = weights @ v[shared], ds * slope @ k[shared] / width**0.5
            dk[shared] += (ds * slope).T @ q[own] / width**0.5
            dv[shared] += weights.T @ dy[own]
    return y, dq, dk, dv, dbias
