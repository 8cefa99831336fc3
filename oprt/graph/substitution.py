"""Letting a function index the arrays that it closes over by traced values, as in `slopes[h]`.

NumPy gives an index no say in a subscript. So a copy of the function is called, which finds a
tracer in place of each array. Only what leads to an array is copied, and it keeps its class, so
the copy takes the same branches as the function.
"""

from __future__ import annotations

import contextlib
import copy
import enum
import functools
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from oprt.dtypes import as_dtype
from oprt.errors import ArgumentTypeError
from oprt.graph.ir import Value
from oprt.graph.tracer import wrap
from oprt.graph.tracing import as_value

MAX_DEPTH = 16  # Of names, attributes and items, on the way to an array.
_PLAIN = (str, int, float, types.NoneType, np.generic, Value, type, types.ModuleType, enum.Enum)
_LIBRARIES = ("oprt", "numpy", "scipy")


class Substitution:
    def __init__(self) -> None:
        # By their stand-ins. Most are never read, so none is captured here.
        self.arrays: dict[Value, Any] = {}
        self._seen: dict[int, tuple[Any, Any]] = {}  # Each item, which keeps its id, and its copy.

    def __call__(self, item: Any, depth: int = MAX_DEPTH) -> Any:
        if isinstance(item, _PLAIN) or not depth:
            return item
        if id(item) not in self._seen:
            self._seen[id(item)] = item, item  # For a cycle that leads back to it.
            self._seen[id(item)] = item, self._copy_of(item, depth - 1)
        return self._seen[id(item)][1]

    def _copy_of(self, item: Any, depth: int) -> Any:
        if hasattr(type(item), "__dlpack__"):
            return self._stand_in(item)
        if type(item) in _TABLES and item and all(isinstance(x, int | float) for x in item):
            return _TABLES[type(item)](item)
        parts = _parts(item)
        changed = {at: new for at, x in parts.items() if (new := self(x, depth)) is not x}
        return _rebuilt(item, {**parts, **changed}) if changed else item

    def _stand_in(self, array: Any) -> Any:
        try:
            value = Value(tuple(array.shape), as_dtype(array.dtype))
        except (AttributeError, ArgumentTypeError):  # Of strings, say.
            return array
        self.arrays[value] = array
        return wrap(value.astype(value.dtype.widened))


def _table(kind: Any) -> type:
    def item_at(self: Any, index: Any) -> Any:
        is_traced = isinstance(index, Value)
        return wrap(as_value(np.array(self)))[index] if is_traced else kind.__getitem__(self, index)

    return type(kind.__name__, (kind,), {"__getitem__": item_at})


_TABLES = {kind: _table(kind) for kind in (list, tuple)}  # Of numbers, which take a traced index.


def _parts(item: Any) -> Mapping[Any, Any]:
    if isinstance(item, dict):
        return item
    if isinstance(item, list | tuple):
        return dict(enumerate(item))
    if isinstance(item, types.CellType):
        with contextlib.suppress(ValueError):  # Its variable is not set yet.
            return {"contents": item.cell_contents}
    if isinstance(item, functools.partial):
        return {"func": item.func, "args": item.args, "keywords": item.keywords}
    if isinstance(item, types.MethodType):
        return {"function": item.__func__, "instance": item.__self__}
    is_function = isinstance(item, types.FunctionType)
    if str((item if is_function else type(item)).__module__).split(".")[0] in _LIBRARIES:
        return {}
    if not is_function:
        return getattr(item, "__dict__", {})
    named = {x: item.__globals__[x] for x in _names_in(item.__code__) if x in item.__globals__}
    own = {"closure": item.__closure__, "argdefs": item.__defaults__, "named": item.__kwdefaults__}
    return {"globals": named, **own}


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names_in(inner)


def _rebuilt(item: Any, parts: dict[Any, Any]) -> Any:
    if isinstance(item, tuple):
        return tuple.__new__(type(item), parts.values())
    if isinstance(item, types.CellType | types.MethodType):
        return type(item)(*parts.values())
    if isinstance(item, functools.partial):
        return functools.partial(parts["func"], *parts["args"], **parts["keywords"])
    if isinstance(item, types.FunctionType):
        named, parts["globals"] = parts.pop("named"), item.__globals__ | parts["globals"]
        function = types.FunctionType(item.__code__, **parts)
        function.__kwdefaults__ = named
        return function
    if isinstance(item, dict | list):
        container = copy.copy(item)
        for at, part in parts.items():
            container[at] = part
        return container
    base: Any = types.SimpleNamespace if isinstance(item, types.SimpleNamespace) else object
    try:
        instance = base.__new__(type(item))  # Its own way to copy itself may share its attributes.
    except TypeError:  # It has state in C.
        return item
    vars(instance).update(parts)
    return instance
