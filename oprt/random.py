"""Random numbers from explicit keys, in the manner of `jax.random`.

A key is an array of two int32. The same key gives the same numbers, so use each once, and `split`
it for more. Uniform bits are the same on every device.
"""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from oprt.api.arrays import asarray
from oprt.errors import ArgumentTypeError, ArgumentValueError
from oprt.graph.tracer import wrap
from oprt.graph.tracing import current_trace
from oprt.ops import random as _ops
from oprt.settings import this_thread

__all__ = ["bernoulli", "categorical", "key", "normal", "split", "uniform"]


def key(seed: Any) -> Any:
    """The key for an integer of up to 64 bits, which may be an array of shape ()."""
    if not isinstance(seed, numbers.Integral):
        if not hasattr(seed, "shape"):
            raise ArgumentTypeError(f"a seed is one integer, got {seed!r}.")
        return _ops.seeded_key(seed)
    if not -(2**63) <= (number := int(seed)) < 2**64:
        raise ArgumentValueError(f"a seed has at most 64 bits, got {seed}.")
    words = np.array([number % 2**32, (number >> 32) % 2**32], np.uint32).view(np.int32)
    if this_thread.trace is None:
        return asarray(words)
    return wrap(current_trace().capture(words, ("key", number)))


def split(key: Any, n: int = 2) -> Any:
    """`n` new keys, as the rows of an array. They are independent of `key`'s own samples."""
    return _ops.split_key(key, n=n)


def uniform(
    key: Any, shape: Any = (), dtype: Any = "float32", minval: Any = 0.0, maxval: Any = 1.0
) -> Any:
    """Uniform in [0, 1), or scaled to other limits, where rounding may reach `maxval`."""
    minval, maxval = _from_list(minval), _from_list(maxval)
    return _ops.sample_uniform(key, shape=shape, dtype=dtype, minval=minval, maxval=maxval)


def normal(key: Any, shape: Any = (), dtype: Any = "float32") -> Any:
    """Standard normal. Samples reach 5.3 standard deviations, or 8.2 in float64."""
    return _ops.sample_normal(key, shape=shape, dtype=dtype)


def bernoulli(key: Any, p: Any = 0.5, shape: Any = None) -> Any:
    """True with probability `p`, rounded up to a multiple of 2**-24. `shape` defaults to p's."""
    return _ops.sample_bernoulli(key, p=_from_list(p), shape=shape)


def categorical(key: Any, logits: Any, axis: int = -1, shape: Any = None) -> Any:
    """Positions along `axis`, with the probabilities softmax(logits, axis).

    `shape` defaults to that of the other axes, which must broadcast to it.
    """
    return _ops.sample_categorical(key, logits, axis=axis, shape=shape)


def _from_list(parameter: Any) -> Any:
    """An op's float attribute may be a number or an array, but not a list."""
    return np.array(parameter) if isinstance(parameter, list | tuple) else parameter
