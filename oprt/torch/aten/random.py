"""Random numbers. They follow `torch.manual_seed`, but are not those that eager torch draws."""

import math
from collections.abc import Sequence
from typing import Any

from oprt import ops
from oprt.errors import Unsupported
from oprt.graph.ir import Value
from oprt.ops.random import sample_bernoulli, sample_normal, sample_uniform
from oprt.torch.aten.table import Call, converts

SELU_FLOOR = -1.7580993408473766  # Where SELU saturates, and what alpha dropout drops to.


def _key(call: Call) -> Any:
    if call.arguments.get("generator") is not None:
        raise Unsupported("it has a generator of its own")
    return call.new_key()


def _per_channel(x: Value) -> tuple[int, ...]:
    return (*x.shape[:2], *[1] * (x.ndim - 2))


@converts("dropout")
def _dropout(x: Value, p: float, train: bool, *, call: Call) -> Any:
    return ops.dropout(x, _key(call), rate=p) if train and p else x


@converts("feature_dropout")
def _feature_dropout(x: Value, p: float, train: bool, *, call: Call) -> Any:
    if not (train and p):
        return x
    ones = ops.full(_per_channel(x), 1, x.dtype.computed_in)
    return x * ops.dropout(ones, _key(call), rate=p)


def _alpha_dropped(x: Value, p: float, shape: Sequence[int], call: Call) -> Any:
    """It keeps a mean of 0 and a variance of 1."""
    if p == 1:
        return x * 0
    kept = ops.where(sample_bernoulli(_key(call), p=p, shape=shape), SELU_FLOOR, x)
    return (kept - SELU_FLOOR * p) / math.sqrt((SELU_FLOOR**2 * p + 1) * (1 - p))


@converts("alpha_dropout")
def _alpha_dropout(x: Value, p: float, train: bool, *, call: Call) -> Any:
    return _alpha_dropped(x, p, x.shape, call) if train and p else x


@converts("feature_alpha_dropout")
def _feature_alpha_dropout(x: Value, p: float, train: bool, *, call: Call) -> Any:
    return _alpha_dropped(x, p, _per_channel(x), call) if train and p else x


@converts("bernoulli")
def _bernoulli(x: Value, p: Any = None, *, generator: Any, call: Call) -> Any:
    return sample_bernoulli(_key(call), p=x if p is None else p, shape=call.shape)


@converts("uniform", "rand", "rand_like")
def _uniform(_: Any, low: float = 0.0, high: float = 1.0, *, call: Call, **__: Any) -> Any:
    return sample_uniform(_key(call), shape=call.shape, dtype=call.dtype, minval=low, maxval=high)


@converts("randn", "randn_like")
def _randn(_: Any, *, call: Call, **__: Any) -> Any:
    return sample_normal(_key(call), shape=call.shape, dtype=call.dtype.computed_in)


@converts("normal")
def _normal(*_: Any, call: Call, **__: Any) -> Any:
    if any(hasattr(call.arguments[name], "shape") for name in ("mean", "std")):
        raise Unsupported("its mean or deviation is a tensor")
    return _randn(None, call=call) * call.arguments["std"] + call.arguments["mean"]
