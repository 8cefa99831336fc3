"""Python's operators, shared by traced values and tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from oprt.errors import ArgumentTypeError
from oprt.graph import seam
from oprt.graph.registry import builtins
from oprt.layout import Shape, parse_index


def _unary(name: str) -> Callable[[Any], Any]:
    return lambda self: self._op(name)(self)


def _binary(name: str) -> Callable[[Any, Any], Any]:
    return lambda self, other: self._op(name)(self, other)


def _reflected(name: str) -> Callable[[Any, Any], Any]:
    return lambda self, other: self._op(name)(other, self)


def _equality(name: str) -> Callable[[Any, Any], Any]:
    def compare(self: Any, other: Any) -> Any:
        unrelated = other is None or isinstance(other, str)
        return NotImplemented if unrelated else self._op(name)(self, other)

    return compare


def _reduction(name: str, in_numpy: str) -> Callable[..., Any]:
    def reduce(self: Any, axis: Any = None, keepdims: bool = False, **options: Any) -> Any:
        if options:  # Such as dtype=, out= and where=.
            return seam.numpy_dispatch().call(
                in_numpy, (self, axis), {"keepdims": keepdims, **options}
            )
        return self._op(name)(self, axis=axis, keepdims=keepdims)

    return reduce


class ArrayUfunc:
    """`__array_ufunc__`, which is None on an instance.

    NumPy looks it up on the type, and hands over its ufuncs. CuPy and masked arrays look at the
    instance, and so leave `theirs + ours` to our operator, with its dtypes and its stream.
    """

    def __get__(self, instance: Any, owner: type) -> Any:
        return _array_ufunc if instance is None else None


def _array_ufunc(self: Any, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
    return seam.numpy_dispatch().array_ufunc(ufunc, method, inputs, kwargs)


class Operators:
    """Each operator calls the built-in op of the same meaning."""

    __slots__ = ()
    __array_ufunc__ = None  # Makes `numpy_array + self` come here.
    _op: Callable[[str], Any] = staticmethod(builtins.__getitem__)

    if TYPE_CHECKING:

        @property
        def shape(self) -> Shape: ...

    __neg__, __abs__, __invert__ = _unary("Neg"), _unary("Abs"), _unary("BitwiseNot")
    __pos__ = _unary("Identity")
    __add__, __radd__ = _binary("Add"), _reflected("Add")
    __sub__, __rsub__ = _binary("Sub"), _reflected("Sub")
    __mul__, __rmul__ = _binary("Mul"), _reflected("Mul")
    __truediv__, __rtruediv__ = _binary("Div"), _reflected("Div")
    __floordiv__, __rfloordiv__ = _binary("FloorDivide"), _reflected("FloorDivide")
    __mod__, __rmod__ = _binary("Mod"), _reflected("Mod")
    __pow__, __rpow__ = _binary("Pow"), _reflected("Pow")
    __matmul__, __rmatmul__ = _binary("MatMul"), _reflected("MatMul")
    __and__, __rand__ = _binary("BitwiseAnd"), _reflected("BitwiseAnd")
    __or__, __ror__ = _binary("BitwiseOr"), _reflected("BitwiseOr")
    __xor__, __rxor__ = _binary("BitwiseXor"), _reflected("BitwiseXor")
    __lshift__, __rlshift__ = _binary("LeftShift"), _reflected("LeftShift")
    __rshift__, __rrshift__ = _binary("RightShift"), _reflected("RightShift")
    __lt__, __le__ = _binary("Less"), _binary("LessOrEqual")
    __gt__, __ge__ = _binary("Greater"), _binary("GreaterOrEqual")
    __eq__, __ne__ = _equality("Equal"), _equality("NotEqual")
    __hash__ = object.__hash__

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return self.__rfloordiv__(other), self.__rmod__(other)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> Any:  # noqa: N802
        return self.transpose()

    def __len__(self) -> int:
        if not self.shape:
            raise ArgumentTypeError("an array of shape () has no length.")
        return self.shape[0]

    def astype(self, dtype: Any) -> Any:
        return self._op("Cast")(self, dtype=dtype)

    sum, mean = _reduction("ReduceSum", "sum"), _reduction("ReduceMean", "mean")
    max, min = _reduction("ReduceMax", "max"), _reduction("ReduceMin", "min")

    def __getitem__(self, index: Any) -> Any:
        """A basic index, or an array of positions along the first axis."""
        if getattr(index, "ndim", 0) or isinstance(index, list | Operators):
            return self._op("Gather")(self, index)
        ranges, shape = parse_index(self.shape, index)
        return self._windowed(ranges)._reshaped(shape)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def _windowed(self, ranges: tuple[range, ...]) -> Any:
        return self._op("Window")(self, ranges=ranges)

    def reshape(self, *shape: Any) -> Any:
        return self._reshaped(shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Any:
        return self._transposed(axes[0] if len(axes) == 1 else axes or None)

    def _reshaped(self, shape: Any) -> Any:
        return self._op("Reshape")(self, shape=shape)

    def _transposed(self, axes: Any) -> Any:
        return self._op("Transpose")(self, axes=axes)
