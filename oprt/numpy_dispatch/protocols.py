"""NumPy's `__array_ufunc__` and `__array_function__`: finding the converter, and `out=`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from oprt import ops
from oprt.api.jit import jit
from oprt.dtypes import DType, as_dtype
from oprt.errors import ArgumentValueError, prefix_errors
from oprt.graph.ir import Value
from oprt.graph.op import Op
from oprt.layout import broadcasts_to
from oprt.numpy_dispatch.refusals import refusal
from oprt.numpy_dispatch.table import CONVERTERS, convert
from oprt.numpy_dispatch.writes import require_castable, require_writable, write
from oprt.settings import this_thread

_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
_convert_and_run = jit(convert)


def array_function(function: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
    name = f"{function.__module__}.{function.__name__}".removeprefix("numpy.")
    return call(name, args, kwargs)


def call(name: str, args: Sequence[Any], kwargs: Any) -> Any:
    """Record or run the NumPy function of this name, such as "linalg.norm"."""
    if name not in CONVERTERS:
        raise refusal(name, _shown(name))
    with prefix_errors(_shown(name)):
        kwargs = dict(kwargs)
        out = kwargs.pop("out", None)
        result = _evaluate(name, args, kwargs)
        if out is None:
            return result
        require_writable(out)
        if out.shape != result.shape:
            raise ArgumentValueError(f"out has shape {out.shape}, not {result.shape}.")
        return write(out, result)


def array_ufunc(ufunc: np.ufunc, method: str, inputs: Sequence[Any], kwargs: Any) -> Any:
    name, outs = _name_of(ufunc), kwargs.pop("out", ())
    if method == "at":
        with prefix_errors(_shown(f"{name}.at")):
            require_writable(inputs[0])
        inputs[0][...] = call(f"{name}.at", inputs, kwargs)
        return None
    if method not in ("__call__", "outer"):
        if name.startswith("logical") and kwargs.get("dtype") is bool:  # As np.any passes it.
            del kwargs["dtype"]
        kwargs = {"axis": 0, **kwargs, "out": outs[0] if outs else None}
        return call(f"{name}.{method}", inputs, kwargs)
    if name not in CONVERTERS:
        raise refusal(name, _shown(name))
    if name in _COMPARISONS and type(inputs[0]) is np.ndarray and not inputs[0].ndim:
        inputs = inputs[0][()], inputs[1]  # A NumPy scalar's `<` makes an array of it.
    if method == "outer":
        a, b = (x if hasattr(x, "reshape") else np.asarray(x) for x in inputs)
        inputs = a.reshape(a.shape + (1,) * b.ndim), b
    with prefix_errors(_shown(name)):
        return _apply_ufunc(name, inputs, outs, **kwargs)


def _name_of(ufunc: np.ufunc) -> str:
    """By identity, since anyone can make a ufunc that is called "add"."""
    name = ufunc.__name__
    if getattr(np, name, None) is ufunc:
        return name
    is_scipys = getattr(sys.modules.get("scipy.special"), name, None) is ufunc
    return f"scipy.special.{name}" if is_scipys else repr(ufunc)


def _shown(name: str) -> str:
    return name if name.startswith(("scipy.", "<")) else f"np.{name}"


def _evaluate(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if this_thread.trace is not None:
        return convert(name, *args, **kwargs)
    is_one_op = isinstance(CONVERTERS[name], Op) and not kwargs
    return CONVERTERS[name](*args) if is_one_op else _convert_and_run(name, *args, **kwargs)


def _may_have_a_gradient(x: Any) -> bool:
    return isinstance(x, Value) and x.dtype.is_floating and not x.weak


def _apply_ufunc(
    name: str,
    inputs: Sequence[Any],
    outs: Sequence[Any],
    *,
    where: Any = True,
    dtype: Any = None,
    casting: str = "same_kind",
    **others: Any,
) -> Any:
    if dtype is not None and as_dtype(dtype) is not DType.bool_:  # That is a comparison's result.
        for x in inputs:
            require_castable(x, dtype, casting)
        inputs = [ops.cast(x, dtype=dtype) if hasattr(x, "astype") else x for x in inputs]
    if where is not True and outs:  # What is left out must put no NaN in a gradient.
        inputs = [ops.where(where, x, 1) if _may_have_a_gradient(x) else x for x in inputs]
    result = _evaluate(name, inputs, others)
    if not outs:
        return result  # Where `where` is false, NumPy leaves the result undefined.
    results = result if isinstance(result, tuple) else (result,)
    pairs = list(zip(outs, results, strict=True))
    for out, each in pairs:  # All are checked before any is written.
        if out is not None:
            require_writable(out)
            require_castable(each, out.dtype, casting)
            if not broadcasts_to(each.shape, out.shape):
                raise ArgumentValueError(f"out has shape {out.shape}, not {each.shape}.")
    results = tuple(each if out is None else write(out, each, where) for out, each in pairs)
    return results if len(results) > 1 else results[0]
