"""The table of converters, and what they share.

A converter has NumPy's parameters under NumPy's names, as far as it supports them, except `out`.
One that is annotated `Array` arrives as a tracer, whatever was passed. So does each parameter of a
lambda that has no default.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import numpy as np

from oprt import ops
from oprt.errors import ArgumentTypeError, ArgumentValueError
from oprt.graph.ir import Value
from oprt.graph.op import Op
from oprt.graph.tracer import wrap
from oprt.graph.tracing import as_value
from oprt.layout import checked_axes
from oprt.ops.widening import floating

Array: TypeAlias = Any
Converter = TypeVar("Converter", bound=Callable[..., Any])

CONVERTERS: dict[str, Callable[..., Any]] = {}  # By names such as "linalg.norm" and "add.reduce".
# With these values, or None, a keyword changes no result, and no converter need take it.
_IDLE = {
    "order": ("C", "K"),
    "casting": ("unsafe",),
    "subok": (False, True),
    "overwrite_input": (False, True),
}
_LEFT_OUT = getattr(np, "_NoValue", object())  # A default of NumPy's, which wrappers hand on.


def converts(*names: str) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(names, converter))
        return converter

    return register


def convert_all(**converters: Callable[..., Any]) -> None:
    CONVERTERS.update(converters)


def convert(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Record a call of the NumPy function `name`."""
    converter = CONVERTERS[name]
    signature, arrays = _parameters(converter)
    kwargs = {key: value for key, value in kwargs.items() if value is not _LEFT_OUT}
    for keyword in kwargs.keys() - signature.parameters.keys():
        value = kwargs.pop(keyword)
        if value is not None and not (keyword in _IDLE and value in _IDLE[keyword]):
            raise ArgumentTypeError(
                f"{keyword}={value!r:.40} is not supported on traced values. Leave it out, or "
                "call the function outside jit."
            )
    try:
        call = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise ArgumentTypeError(f"{error}. Pass options by name.") from None
    for parameter in arrays & call.arguments.keys():
        if call.arguments[parameter] is not None:
            call.arguments[parameter] = as_array(call.arguments[parameter])
    return converter(*call.args, **call.kwargs)


@functools.cache
def _parameters(converter: Callable[..., Any]) -> tuple[inspect.Signature, set[str]]:
    """Its signature, and the parameters that are arrays."""
    if isinstance(converter, Op):
        names = converter.schema.input_names
        inputs = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in names]
        return inspect.Signature(inputs), set(names)
    signature = inspect.signature(converter)
    return signature, {
        name
        for name, each in signature.parameters.items()
        if each.annotation == "Array" or each.annotation is each.default is each.empty
    }


def as_array(x: Any) -> Array:
    """A number, an array, or nested lists of them, as a tracer."""
    if isinstance(x, list | tuple | range):
        return ops.stack(list(map(as_array, x))) if is_traced(x) else as_array(np.asarray(x))
    return x if isinstance(x, Value) else wrap(as_value(x))


def is_traced(x: Any) -> bool:
    return any(map(is_traced, x)) if isinstance(x, list | tuple) else isinstance(x, Value)


def fresh(x: Array) -> Array:
    """A copy of x, which costs nothing: writes to either do not reach the other."""
    return wrap(as_value(x))


def as_bool(x: Array) -> Array:
    return x.astype(bool)


def as_floating(x: Array) -> Array:
    return x if x.dtype.is_floating else floating(x)


def cast(x: Array, dtype: Any) -> Array:
    return x if dtype is None else x.astype(dtype)


def one_axis(axis: Any, rank: int) -> int:
    if len(axes := checked_axes(axis, rank)) != 1:
        raise ArgumentTypeError(f"axis must be one integer, got {axis!r}.")
    return axes[0]


def require_one_of(name: str, value: Any, *choices: Any) -> None:
    if is_traced(value) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ArgumentValueError(f"on traced values, {name} is one of {listed}, got {value!r}.")


def require_vectors(**arrays: Array) -> None:
    for name, x in arrays.items():
        if x.ndim != 1:
            raise ArgumentValueError(f"{name} must have one axis, got shape {x.shape}.")
