"""The pointwise primitives that NumPy lacks, or defines otherwise than the GPU does."""

from typing import Any

import numpy as np

from oprt.dtypes import DType


def erf(x: Any) -> Any:
    import scipy.special  # Slow to import, so only when it is needed.

    return scipy.special.erf(x)


def erfc(x: Any) -> Any:
    import scipy.special

    return scipy.special.erfc(x)


def power(x: Any, y: Any) -> Any:
    if x.dtype.kind == "f":
        return np.power(x, y)
    magnitude = np.power(x, np.where(y < 0, y & 1, y))
    return np.where((y < 0) & (np.abs(x) != 1), 0, magnitude)


def cast(x: Any, *, dtype: DType) -> Any:
    if x.dtype.kind == "f" and dtype in (DType.int32, DType.int64):
        limits = np.iinfo(dtype.numpy)
        bound = -float(limits.min)  # A power of two, so every float type holds it exactly.
        whole = np.where(np.abs(x) < bound, x, 0).astype(dtype.numpy)
        return np.where(x >= bound, limits.max, np.where(x <= -bound, limits.min, whole))
    return x.astype(dtype.numpy).astype(dtype.computed_in.numpy, copy=False)
