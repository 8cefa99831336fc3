"""Arrays that change, over an IR whose values do not: a write makes a new value to stand for."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NoReturn

from oprt.dtypes import DType
from oprt.errors import ArgumentTypeError, ArgumentValueError, OprtError
from oprt.graph.ir import Value, users_line
from oprt.graph.operators import Operators
from oprt.graph.registry import builtins
from oprt.graph.tracer.selection import Step, numpy_order
from oprt.layout import Strides, dense_strides
from oprt.settings import this_thread

_FROM_OUTSIDE = (
    "the array comes from outside this grad, vmap, checkpoint or op, which mutates= does not reach "
    "into. Write to x.copy() and return that."
)


def _in_place(name: str) -> Callable[[Any, Any], Any]:
    return lambda self, other: self._updated(builtins[name](self, other))


def fixed(path: str) -> Any:
    """An attribute of the value. NumPy lets a program set it, which must not pass unnoticed."""

    def refuse(self: Any, new: Any) -> NoReturn:
        name = path.rpartition(".")[2]
        raise ArgumentTypeError(f"cannot set the {name} of {self!r}. Use reshape or astype.")

    return property(operator.attrgetter(path), refuse)


class Writable(Value):
    """Only the trace that it was made in may write it."""

    read_only: str | None = None  # The reason, if it may not be written.
    is_mutated = False  # The caller will see its writes, so `+=` may not rebind.
    _first: Value | None = None  # Its value before any write.
    _refusal: OprtError | None = None  # If `+=` made it where NumPy raises, that error.

    def __init__(self, value: Value) -> None:
        self.value, self._trace = value, this_thread.trace

    shape, dtype, weak = fixed("value.shape"), fixed("value.dtype"), fixed("value.weak")
    ndim, size = Operators.ndim, Operators.size

    __iadd__, __isub__, __imul__ = _in_place("Add"), _in_place("Sub"), _in_place("Mul")
    __itruediv__, __ifloordiv__ = _in_place("Div"), _in_place("FloorDivide")
    __imod__, __ipow__, __imatmul__ = _in_place("Mod"), _in_place("Pow"), _in_place("MatMul")
    __iand__, __ior__ = _in_place("BitwiseAnd"), _in_place("BitwiseOr")
    __ixor__ = _in_place("BitwiseXor")
    __ilshift__, __irshift__ = _in_place("LeftShift"), _in_place("RightShift")

    def _updated(self, result: Writable) -> Writable:
        """What an in-place operator gives: itself or, where it cannot be written, `result`."""
        if not self.shape and self._is_number():
            return result
        obstacle, refusal = self._obstacle(), misfit(self, result)
        if not (obstacle or refusal):
            self._replace(result.value)
            return self
        if self.is_mutated:
            self._require_writable()
            assert refusal
            raise refusal
        result._refusal = refusal
        this_thread.trace.rebound.append((result.value, users_line(), obstacle or str(refusal)))
        return result

    def _is_number(self) -> bool:
        """Whether NumPy would have a scalar in its place, which has no views and never changes."""
        return not (self.shape or self.read_only or self.is_mutated)

    def _obstacle(self) -> str | None:
        """Why it cannot be written."""
        return self.read_only if self._trace is this_thread.trace else _FROM_OUTSIDE

    def _require_writable(self) -> None:
        if obstacle := self._obstacle():
            raise ArgumentValueError(f"cannot write to {self!r}: {obstacle}")

    def _write(self, step: Step, values: Value) -> None:
        self._replace(step.write(self.value, values))

    def _replace(self, value: Value) -> None:
        """It keeps its dtype, unless that is weak."""
        if self._first is None:
            self._first = self.value
        self.value = value if self.weak else value.astype(self.dtype)
        self._trace.writes += 1

    def _strides(self) -> Strides:
        """Those that NumPy's array would have."""
        first = self.value if self._first is None else self._first
        return dense_strides(self.shape, numpy_order(first, self._trace.producers))


def misfit(target: Value, result: Value) -> OprtError | None:
    """NumPy's objection to an in-place operator's result."""
    if result.shape != target.shape:
        return ArgumentValueError(f"a result of shape {result.shape} does not fit in {target!r}.")
    if result.dtype is not target.dtype and _kind(result.dtype) > _kind(target.dtype):
        return ArgumentTypeError(f"a {result.dtype} result does not fit in {target!r}. Cast one.")
    return None


def _kind(dtype: DType) -> int:
    return 2 if dtype.is_floating else int(dtype is not DType.bool_)
