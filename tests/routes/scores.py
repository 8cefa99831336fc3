"""Formulas over attention's scores. `xp` is torch or oprt.ops, and `table` makes its arrays."""

import math


def soft_cap(xp, table):
    return lambda s, b, h, i, j: 5 * xp.tanh(s / 5)


def alibi(xp, table):
    slopes = table(16) / 8
    return lambda s, b, h, i, j: s + slopes[h] * (j - i)


def blocks(xp, table):
    return lambda s, b, h, i, j: xp.where((i // 12 == j // 12) | (j % 7 == 3), s, -math.inf)


def waves(xp, table):
    return lambda s, b, h, i, j: 1 - s / 2 - xp.log1p(abs(i - j)) + xp.cos(3 * (i - j))


def undefined_ahead(xp, table):
    """It needs the causal mask."""
    return lambda s, b, h, i, j: s * xp.rsqrt(i - j + 1)


def distances(xp, table):
    bias = table(16, 32)
    return lambda s, b, h, i, j: 0.5 * s + bias[h, abs(i - j) % 32]


def by_key(xp, table):
    temperatures = table(8, 512)
    return lambda s, b, h, i, j: s / temperatures[b, j]


def by_query(xp, table):
    """Its array holds -inf, which hides nothing."""
    floors = table(8, 512)
    floors[:, ::3] = -math.inf
    return lambda s, b, h, i, j: xp.maximum(s, floors[b, i] - 1)


def by_item(xp, table):
    gains, slopes = table(8), table(8, 16) / 8
    return lambda s, b, h, i, j: s * gains[b] - slopes[b, h] * abs(i - j)


def documents(xp, table):
    ids = table(8, 512, integers=True)
    return lambda s, b, h, i, j: xp.where(ids[b, i] == ids[b, j], s, -math.inf)


def local_heads(xp, table):
    return lambda s, b, h, i, j: xp.where((h % 2 == 0) | (abs(i - j) < 20), s, -math.inf)


def branches(xp, table):
    """Its first test is a causal mask's, but hides nothing."""
    return lambda s, b, h, i, j: xp.where(i >= j, s, 0.5) + xp.relu(s) + xp.sigmoid(s)


def raised(xp, table):
    return lambda s, b, h, i, j: abs(s) + 150


SCORES = {
    each.__name__: each
    for each in [
        *(soft_cap, alibi, blocks, waves, undefined_ahead),
        *(distances, by_key, by_query, by_item, documents, local_heads, branches, raised),
    ]
}
