"""Functions that write into an argument. Each is an assignment, and has its rules."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from oprt import ops
from oprt.dtypes import as_dtype
from oprt.errors import ArgumentTypeError, ArgumentValueError
from oprt.graph.ir import Value
from oprt.numpy_dispatch.table import (
    CONVERTERS,
    Array,
    as_bool,
    converts,
    fresh,
    one_axis,
    require_one_of,
)
from oprt.ops.views import positions
from oprt.settings import this_thread


def require_writable(target: Any) -> None:
    if this_thread.trace is not None and not isinstance(target, Value):
        raise ArgumentTypeError(
            f"cannot write a traced value into an untraced {type(target).__name__}. Make the "
            "target with np.zeros_like(x, shape=...) or np.zeros(..., like=x), where x is traced, "
            "or write a = a + x for a += x."
        )


def require_castable(source: Any, dtype: Any, casting: str) -> None:
    given = as_dtype(source.dtype if hasattr(source, "dtype") else np.asarray(source).dtype)
    wanted = as_dtype(dtype)
    # NumPy does not count bfloat16 among the floats.
    old, new = (
        (each.computed_in if casting == "same_kind" else each).numpy for each in (given, wanted)
    )
    if not np.can_cast(old, new, casting):  # type: ignore[arg-type]
        raise ArgumentTypeError(
            f"cannot cast {given} to {wanted} with casting={casting!r}. Use astype first."
        )


def write(target: Any, value: Any, where: Any = True) -> Any:
    if where is not True:
        value = ops.where(where, ops.cast(value, dtype=target.dtype), target)
    target[...] = value
    return target


@converts("copyto")
def _copyto(dst: Any, src: Array, casting: str = "same_kind", where: Any = True) -> None:
    require_writable(dst)
    require_castable(src, dst.dtype, casting)
    write(dst, src, where)


@converts("putmask")
def _putmask(a: Any, mask: Array, values: Array) -> None:
    require_writable(a)
    write(a, np.resize(values, a.shape), as_bool(mask).reshape(a.shape))


@converts("put")
def _put(a: Any, ind: Any, v: Array, mode: str = "raise") -> None:
    require_writable(a)
    require_one_of("mode", mode, "raise")
    flat = a.flatten()
    flat[ind] = np.resize(v, np.shape(ind))
    write(a, flat.reshape(a.shape))


@converts("put_along_axis")
def _put_along_axis(arr: Any, indices: Any, values: Array, axis: int) -> None:
    require_writable(arr)
    if indices.ndim != arr.ndim:
        raise ArgumentValueError(f"indices {indices.shape} need the rank of arr {arr.shape}.")
    index = [positions(arr, at) for at in range(arr.ndim)]
    index[one_axis(axis, arr.ndim)] = indices
    arr[tuple(index)] = values


@converts("fill_diagonal")
def _fill_diagonal(a: Any, val: Array) -> None:
    require_writable(a)
    if a.ndim != 2:
        raise ArgumentValueError(f"needs a matrix, got shape {a.shape}.")
    values = val.reshape(()) if val.size == 1 else np.resize(val, (len(a), 1))
    write(a, values, positions(a, 0) == positions(a, 1))  # It fuses, as a mask.


def _at(op: str, prepared: Callable[[Array], Array] = lambda b: b) -> Callable[..., Array]:
    """A ufunc's `at`, which gives the array's new contents."""

    def converter(a: Array, indices: Any, b: Array) -> Array:
        if op in ("Add", "Mul"):  # NumPy would truncate after each step.
            require_castable(b, a.dtype, "same_kind")
        result = fresh(a)
        result._combine_at(op, indices, prepared(b))
        return result

    return converter


CONVERTERS.update(
    {
        "add.at": _at("Add"),
        "subtract.at": _at("Add", lambda b: -1 * b),
        "multiply.at": _at("Mul"),
        "maximum.at": _at("Maximum"),
        "minimum.at": _at("Minimum"),
    }
)
