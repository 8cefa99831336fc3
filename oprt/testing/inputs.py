"""Random inputs: floats, masks and indices."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from oprt.dtypes import DType, as_result_dtype
from oprt.layout import Shape, checked_shape

Array = np.ndarray[Any, Any]
DTypes = Sequence[DType | None]

# The inputs of common layers, as axes of the sizes m, k and n.
LAYERS = ["mk kn n", "mk nk n", "mk nk mn", "mk k k", "mk " * 8]
PLAIN_SIZES = 48, 64, 32
_AXES = {DType.int64: "m", DType.bool_: "mk"}


class Input(NamedTuple):
    shape: Shape
    dtype: DType | None = None  # None stands for the floating one that is being checked.
    contents: Array | None = None

    @classmethod
    def of(cls, given: Any) -> Input:
        """From a shape, a `(shape, dtype)` or an array."""
        if hasattr(given, "dtype"):
            array = np.asarray(given)
            dtype = as_result_dtype(array.dtype)
            return cls(array.shape, None if dtype.is_floating else dtype, array)
        match given:
            case (shape, dtype) if not isinstance(dtype, numbers.Integral):
                return cls(checked_shape(shape), as_result_dtype(dtype))
        return cls(checked_shape(given))


def likely_dtypes(count: int) -> Iterator[DTypes]:
    """All floating, then with indices or a mask in each place, then all masks."""
    yield [None] * count
    for dtype in _AXES:
        yield from (
            [dtype if at == place else None for at in range(count)] for place in range(count)
        )
    yield [DType.bool_] * count


def as_layer(layer: str, dtypes: DTypes, count: int, m: int, k: int, n: int) -> list[Input]:
    """`count` inputs, of which those past `dtypes` are floating."""
    sizes = {"m": m, "k": k, "n": n}
    return [
        Input(tuple(sizes[axis] for axis in (_AXES[dtype] if dtype else axes)), dtype)
        for axes, dtype in zip(layer.split()[:count], [*dtypes, *[None] * count], strict=False)
    ]


def drawn(inputs: Sequence[Input], floating: DType, period: int | None = None) -> list[Array]:
    """Integers are valid indices along any axis of the floating inputs, but for those of one."""
    indexed = [each for each in inputs if (each.dtype or floating).is_floating] or inputs
    limit = min((size for each in indexed for size in each.shape if size > 1), default=1)
    arrays = []
    for seed, (shape, own_dtype, contents) in enumerate(inputs):
        dtype, count = own_dtype or floating, period or math.prod(shape)
        if contents is None and dtype.is_floating:
            contents = noise((count,), dtype, seed)
        elif contents is None:
            high = 2 if dtype is DType.bool_ else limit
            contents = np.random.default_rng(seed).integers(high, size=count)
        arrays.append(np.resize(contents.astype(dtype.numpy), shape))
    return arrays


def is_floating(array: Array) -> bool:
    return array.dtype.kind not in "biu"


def noise(shape: Shape, dtype: DType, seed: int) -> Array:
    return np.asarray(np.random.default_rng(seed).standard_normal(shape) * 2).astype(dtype.numpy)


def tails(dtype: DType) -> Array:
    magnitudes = np.concatenate(
        [[0], np.logspace(-8, 0, 200), np.linspace(1, 30, 400), np.logspace(1.5, 4.5, 100)]
    )
    return np.concatenate([magnitudes, -magnitudes]).astype(dtype.numpy)
