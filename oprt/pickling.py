"""What pickles say. They name public paths, so that files can move and old pickles still load."""

import contextvars
import copyreg
import importlib
import sys
import types
from collections.abc import Iterable
from typing import Any, TypeVar

Class = TypeVar("Class", bound=type)

_is_inside_cloudpickle = contextvars.ContextVar("inside cloudpickle", default=False)
_portable: dict[str, Any] = {}


def publish(module: str) -> None:
    """Make a module's exported functions pickle as its own. `inspect` finds them by their code."""
    namespace = vars(sys.modules[module])
    for name in namespace["__all__"]:
        if isinstance(namespace.get(name), types.FunctionType):
            namespace[name].__module__ = module


def portable(cls: Class) -> Class:
    """Its instances pickle as `oprt._new` and the class's bare name, which must then never change.

    A class cannot be published as a function is: `inspect` finds its source by its `__module__`.
    """
    _portable[cls.__name__] = cls
    setattr(cls, "__reduce__", _reduced_by_name)  # noqa: B010
    return cls


def _reduced_by_name(instance: Any) -> Any:
    cls, items = type(instance), instance if isinstance(instance, tuple) else ()
    if _portable.get(cls.__name__) is cls:
        return _new, (cls.__name__, *items), instance.__getstate__()
    return copyreg.__newobj__, (cls, *items), instance.__getstate__()  # type: ignore[attr-defined]


def _new(name: str, *items: Any) -> Any:
    if name == "Model":  # It needs the onnx package, so nothing has imported it.
        importlib.import_module("oprt.onnx.model")
    return _portable[name].__new__(_portable[name], *items)


_new.__module__ = "oprt"


def reduced(holder: Any, function: Any, parts: Any) -> Any:
    """`__reduce__` for an object that a decorator may have put in the place of a function.

    `parts` is what it would give if `function` could be pickled. It cannot: pickle would look its
    name up, and find the holder.
    """
    if not isinstance(function, types.FunctionType):
        return parts
    module, name = function.__module__, function.__qualname__
    if (
        module not in ("__main__", "__mp_main__")
        and getattr(sys.modules.get(module), name, None) is holder
    ):
        holder.__module__ = module  # Where pickle looks for the name.
        return name
    if _is_inside_cloudpickle.get():
        return parts
    import cloudpickle

    outer = _is_inside_cloudpickle.set(True)
    try:
        return cloudpickle.loads, (cloudpickle.dumps(holder),)
    finally:
        _is_inside_cloudpickle.reset(outer)


def with_lambdas(holder: Any, settings: Iterable[Any], parts: Any) -> Any:
    """`__reduce__` for an object whose `settings` may be functions that pickle cannot look up."""
    functions = (each for each in settings if isinstance(each, types.FunctionType))
    return reduced(holder, next((f for f in functions if "<" in f.__qualname__), None), parts)
