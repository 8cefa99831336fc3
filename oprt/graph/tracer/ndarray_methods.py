"""What makes a tracer pass for a NumPy array: NumPy's protocols, and the methods of `ndarray`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from oprt.errors import ArgumentTypeError
from oprt.graph import seam
from oprt.graph.ir import Value, users_line
from oprt.graph.operators import ArrayUfunc


def _method(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: seam.numpy_dispatch().call(name, (self, *args), kwargs)


def _in_place(name: str) -> Callable[..., None]:
    return lambda self, *args, **kwargs: self.fill(_method(name)(self, *args, **kwargs))


class _Flat:
    """`x.flat`, as in `a.flat[:: n + 1] += 1`."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def __len__(self) -> int:
        return int(self._array.size)

    def __getitem__(self, index: Any) -> Any:
        return +self._array.ravel()[index]  # A copy.

    def __setitem__(self, index: Any, values: Any) -> None:
        flat = self._array.flatten()
        flat[index] = values
        self._array[...] = flat.reshape(self._array.shape)


class NdarrayMethods(Value):
    """Each method is the NumPy function of its name."""

    __array_ufunc__ = ArrayUfunc()

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return seam.numpy_dispatch().array_function(function, args, kwargs)

    all, any, prod = _method("all"), _method("any"), _method("prod")
    std, var = _method("std"), _method("var")
    argmax, argmin, argsort = _method("argmax"), _method("argmin"), _method("argsort")
    argpartition, searchsorted = _method("argpartition"), _method("searchsorted")
    cumsum, cumprod = _method("cumsum"), _method("cumprod")
    clip, round, choose = _method("clip"), _method("round"), _method("choose")
    dot, trace, diagonal = _method("dot"), _method("trace"), _method("diagonal")
    ravel, squeeze = _method("ravel"), _method("squeeze")
    swapaxes, repeat, take = _method("swapaxes"), _method("repeat"), _method("take")
    put, nonzero, compress = _method("put"), _method("nonzero"), _method("compress")
    conj = conjugate = _method("real")
    sort, partition = _in_place("sort"), _in_place("partition")
    real, imag = property(_method("real")), property(_method("imag"))
    flat = property(_Flat, lambda self, values: self.put(range(self.size), values))
    mT = property(_method("matrix_transpose"))  # noqa: N815
    itemsize = property(lambda self: self.dtype.itemsize)
    nbytes = property(lambda self: self.dtype.itemsize * self.size)

    def reshape(self, *shape: Any, **options: Any) -> Any:
        if options:
            return seam.numpy_dispatch().call(
                "reshape", (self, shape[0] if len(shape) == 1 else shape), options
            )
        return super().reshape(*shape)

    def flatten(self, order: str = "C") -> Any:
        return self.ravel(order).copy()

    def fill(self: Any, value: Any) -> None:
        self[...] = value

    def __round__(self, digits: int | None = None) -> Any:
        return self.round().astype(int) if digits is None else self.round(digits)

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise ArgumentTypeError(
            f"NumPy asked for the contents of {self!r} at {users_line()}, but they are not known "
            "while tracing. Where x is traced:\n"
            "  np.asarray(x), np.array([x, y]), np.full(n, x): add like=x\n"
            "  np.sum([x, y]), np.c_[x, y]: join them first, with np.stack or np.column_stack\n"
            "  a[i] = x, a[x], a.dot(x): make a traced too, as by np.zeros(n, like=x) or "
            "np.asarray(a, like=x)\n"
            "  np.float32(x): write x.astype(np.float32)\n"
            "  np.arange(x): a size cannot be traced, so pass it to the function as an int\n"
            "  SciPy: use the ufuncs of scipy.special, such as ndtr(x) for stats.norm.cdf(x)"
        )

    def item(self, *_: Any) -> NoReturn:
        self._has_no_contents()

    tolist = item

    def __format__(self, spec: str) -> str:
        return self.item() if spec else repr(self)

    if not TYPE_CHECKING:  # Or a type checker would allow any attribute.

        def __getattr__(self, name: str) -> NoReturn:
            if name.startswith("_") or not hasattr(np.ndarray, name):
                raise AttributeError(f"a traced array has no attribute {name!r}.")
            raise AttributeError(
                f"a traced array has no memory yet, and so no {name}. Use subscripts, reshape or "
                "astype, or do this outside jit."
            )
