"""The pointwise primitives that NumPy lacks, or defines otherwise than the GPU does."""

from typing import Any

import numpy as np

from oprt.dtypes import DType

POSITION_MASKS = {DType.int32: 2**13 - 1, DType.int64: 2**32 - 1}  # As `ranking` in maths.cuh.


def erf(x: Any) -> Any:
    import scipy.special  # Slow to import, so only when it is needed.

    return scipy.special.erf(x)


def erfc(x: Any) -> Any:
    import scipy.special

    return scipy.special.erfc(x)


def erf_gelu(x: Any) -> Any:
    gate = 0.5 * erfc(x * -(0.5**0.5))
    return np.where(gate == 0, 0, x) * gate


def power(x: Any, y: Any) -> Any:
    if x.dtype.kind == "f":
        return np.power(x, y)
    magnitude = np.power(x, np.where(y < 0, y & 1, y))
    return np.where((y < 0) & (np.abs(x) != 1), 0, magnitude)


def ranking(x: Any, position: Any, *, dtype: DType) -> Any:
    if x.dtype.kind == "f":
        bits = np.abs(x).view(np.int32)
        x = np.where(np.isnan(x), 2**31 - 1, np.where(x < 0, ~bits, bits))
    key = x if dtype is DType.int32 else x.astype(np.int64) << 32
    return (key | POSITION_MASKS[dtype]) ^ position


def cast(x: Any, *, dtype: DType) -> Any:
    if x.dtype.kind == "f" and dtype in (DType.int32, DType.int64):
        limits = np.iinfo(dtype.numpy)
        bound = -float(limits.min)  # A power of two, so every float type holds it exactly.
        whole = np.where(np.abs(x) < bound, x, 0).astype(dtype.numpy)
        return np.where(x >= bound, limits.max, np.where(x <= -bound, limits.min, whole))
    return x.astype(dtype.numpy).astype(dtype.computed_in.numpy, copy=False)
