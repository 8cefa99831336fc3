"""Letting a function index the arrays that it closes over by traced values, as in `slopes[h]`.

NumPy and torch give an index no say in a subscript. So a copy of the function is called, which
sees a tracer in place of each array that it reaches by names, attributes and items.
"""

from __future__ import annotations

import enum
import functools
import types
from typing import Any

import numpy as np

from oprt.graph.ir import Value
from oprt.graph.tracer import wrap
from oprt.graph.tracing import current_trace

_PLAIN = (Value, np.generic, type, types.ModuleType, enum.Enum)
_LIBRARIES = ("oprt", "numpy", "scipy")


def with_arrays_traced(item: Any) -> Any:
    if isinstance(item, _PLAIN):
        return item
    if hasattr(type(item), "__dlpack__"):
        return wrap(current_trace().capture(item))
    if type(item) is tuple:
        return tuple(map(with_arrays_traced, item))
    may_hold_arrays = isinstance(item, dict | list | tuple) or hasattr(item, "__dict__")
    is_ours = callable(item) and str(getattr(item, "__module__", "")).split(".")[0] in _LIBRARIES
    return _Proxy(item) if may_hold_arrays and not is_ours else item


class _Proxy:
    def __init__(self, item: Any) -> None:
        self.__item = item

    def __getattr__(self, name: str) -> Any:
        return with_arrays_traced(getattr(self.__item, name))

    def __len__(self) -> int:
        return len(self.__item)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, Value):
            return with_arrays_traced(np.asarray(self.__item))[index]
        return with_arrays_traced(self.__item[index])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        item = self.__item
        if isinstance(item, types.FunctionType):
            return _copy_of(item)(*args, **kwargs)
        if isinstance(item, functools.partial):
            return self.func(*self.args, *args, **{**self.keywords, **kwargs})
        if isinstance(item, types.MethodType):
            return self.__func__(self.__self__, *args, **kwargs)
        return with_arrays_traced(item.__call__)(*args, **kwargs)

    def keys(self) -> Any:
        return self.__item.keys()


class _Globals(dict[str, Any]):
    def __init__(self, original: dict[str, Any]) -> None:
        super().__init__({name: x for name, x in original.items() if name.startswith("__")})
        self._original = original

    def __missing__(self, name: str) -> Any:
        return with_arrays_traced(self._original[name])


def _copy_of(function: types.FunctionType) -> types.FunctionType:
    cells = [with_arrays_traced(cell.cell_contents) for cell in function.__closure__ or ()]
    copy = types.FunctionType(
        function.__code__,
        _Globals(function.__globals__),
        argdefs=with_arrays_traced(function.__defaults__),
        closure=tuple(map(types.CellType, cells)),
    )
    named = function.__kwdefaults__ or {}
    copy.__kwdefaults__ = {name: with_arrays_traced(x) for name, x in named.items()}
    return copy
