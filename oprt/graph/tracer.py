"""What formulas and traced functions hold in place of arrays and numbers."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from oprt.graph.ir import Scalar, Value
from oprt.graph.ndarray_methods import NdarrayMethods
from oprt.graph.operators import Operators
from oprt.graph.registry import builtins


class Tracer(NdarrayMethods):
    """It stands for a value of the IR, and behaves as an array: `==` compares elements."""

    __eq__, __ne__, __hash__ = Operators.__eq__, Operators.__ne__, object.__hash__

    def _op(self, name: str) -> Any:
        return builtins[name]

    def __init__(self, value: Value) -> None:
        self.value = value
        self.shape, self.dtype, self.weak = value.shape, value.dtype, value.weak

    def astype(self, dtype: Any) -> Any:
        is_same = dtype is self.dtype and not self.weak
        return wrap(self.value) if is_same else Operators.astype(self, dtype)

    def __repr__(self) -> str:
        return repr(self.value)


class ScalarTracer(Tracer, Scalar):
    def __init__(self, value: Scalar) -> None:
        super().__init__(value)
        self.literal, self.varies = value.literal, value.varies
        self.evaluate = value.evaluate  # type: ignore[method-assign]


def wrap(item: Any) -> Any:
    """A value of the IR as a tracer. Anything else stays as it is."""
    kind = type(item)
    return Tracer(item) if kind is Value else ScalarTracer(item) if kind is Scalar else item


def wrap_all(items: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(map(wrap, items))


def unwrap(value: Value) -> Value:
    return value.value if isinstance(value, Tracer) else value
