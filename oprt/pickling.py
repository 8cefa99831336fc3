"""Pickling objects that a decorator has put in the place of a function."""

import contextvars
import importlib
import sys
import types
from typing import Any

_is_inside_cloudpickle = contextvars.ContextVar("inside cloudpickle", default=False)


def reduced(holder: object, function: Any, parts: Any) -> Any:
    """What `holder.__reduce__` gives. `parts` is what it would give if `function` could be pickled.

    It cannot: pickle would look its name up, and find the holder.
    """
    if not isinstance(function, types.FunctionType):
        return parts
    module, name = function.__module__, function.__qualname__
    if (
        module not in ("__main__", "__mp_main__")
        and getattr(sys.modules.get(module), name, None) is holder
    ):
        return _imported, (module, name)
    if _is_inside_cloudpickle.get():
        return parts
    import cloudpickle

    outer = _is_inside_cloudpickle.set(True)
    try:
        return cloudpickle.loads, (cloudpickle.dumps(holder),)
    finally:
        _is_inside_cloudpickle.reset(outer)


def _imported(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)
