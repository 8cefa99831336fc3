"""What formulas and traced functions hold in place of arrays and numbers."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, NoReturn

import numpy as np

from oprt.errors import ArgumentTypeError, ArgumentValueError, IndexingError, OprtError
from oprt.graph import seam
from oprt.graph.ir import Scalar, Value, users_line
from oprt.graph.operators import Operators
from oprt.graph.registry import builtins
from oprt.graph.tracer.ndarray_methods import NdarrayMethods
from oprt.graph.tracer.selection import Reshaped, Selection, Step, fitted
from oprt.graph.tracer.subscripts import Mask, Subscript, parse
from oprt.graph.tracer.writable import Writable, fixed, misfit
from oprt.layout import Shape, Strides, checked_permutation, dense_strides
from oprt.settings import this_thread

_AN_ARGUMENT = (
    "the array is an argument. The caller's changes only if jit(fn, mutates=...) names its "
    "parameter, and never from inside grad, vmap or an op. Or write to x.copy(), and return that."
)


class Tracer(Writable, NdarrayMethods):
    """It stands for a value of the IR, and behaves as an array: `==` compares elements."""

    __eq__, __ne__, __hash__ = Operators.__eq__, Operators.__ne__, object.__hash__

    def _op(self, name: str) -> Any:
        return builtins[name]

    def astype(self, dtype: Any, **options: Any) -> Any:
        if options:  # Such as copy=False.
            return seam.numpy_dispatch().call("astype", (self, dtype), options)
        is_same = dtype is self.dtype and not self.weak
        return wrap(self.value) if is_same else Operators.astype(self, dtype)

    def copy(self, order: str = "C") -> Any:
        """It costs nothing. The Alias, which planning removes, tells `numpy_order` of it."""
        value = self.value
        is_reordered = order == "C" and value.ndim > 1 and not value.weak
        return wrap(self._recorded("Alias", number=0) if is_reordered else value)

    def __copy__(self) -> Any:
        return wrap(self.value)

    def __deepcopy__(self, memo: Any) -> Any:
        return wrap(self.value)

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, list | np.ndarray) and self._is_past_the_rows(_index_item(index)):
            return builtins["Gather"](self, index)  # It gives NaN, on which programs may rely.
        selection, is_view, mask = self._subscript(index)
        value = selection.read(self.value)
        if mask:
            return MaskedTracer(mask.guarded(value), mask)
        return self._view(value, selection) if is_view else wrap(value)

    def _is_past_the_rows(self, index: Any) -> bool:
        is_known = isinstance(index, np.ndarray) and index.dtype.kind in "iu" and self.ndim
        return bool(is_known and ((index < -len(self)) | (index >= len(self))).any())

    def _reshaped(self, shape: Any) -> Any:
        value = self._recorded("Reshape", shape=shape)
        return self._view(value, Reshaped(self.shape, value.shape))

    def _contiguous(self, shape: Shape) -> Any:
        """A reshape that is a view only of an array that NumPy would have in row-major order."""
        value = self._recorded("Reshape", shape=shape)
        return self._view(value, Reshaped(self.shape, value.shape, is_contiguous=True))

    def _transposed(self, axes: Any) -> Any:
        value, order = self._recorded("Transpose", axes=axes), checked_permutation(axes, self.ndim)
        return self._view(value, Selection.transposing(self.shape, order))

    def _view(self, value: Value, step: Step) -> Any:
        return wrap(value) if self._is_number() else ViewTracer(value, self, step)

    def _recorded(self, op: str, /, **attributes: Any) -> Value:
        self._require_a_trace()
        try:
            value: Value = builtins[op].emit(self.value, **attributes)
        except OprtError as error:
            error.within(op)
            raise
        return value

    def _subscript(self, index: Any) -> Subscript:
        self._require_a_trace()
        items = index if isinstance(index, tuple) else (index,)
        return parse(self.shape, list(map(_index_item, items)))

    def _require_a_trace(self) -> None:
        if this_thread.trace is None:
            raise ArgumentTypeError(
                f"the traced value {self!r} was used after its function returned."
            )

    def __setitem__(self, index: Any, values: Any) -> None:
        selection, _, mask = self._subscript(index)
        self._require_writable()
        if isinstance(values, Tracer) and values._refusal:  # As in `integers[1:] += 0.5`.
            raise values._refusal
        if mask:
            chosen = fitted(self._as_elements(beside_mask(values, mask)), selection.shape)
            others = selection.read(self.value)
            self._write(selection, builtins["Where"].emit(mask.value, chosen, others))
        # `x[1:] += 1` has written through a view, which Python then assigns to those elements.
        elif not (type(values) is ViewTracer and values.is_view_of(self, selection)):
            self._write(selection, fitted(self._as_elements(values), selection.shape))

    def _combine_at(self, op: str, index: Any, values: Any) -> None:
        """`ufunc.at`, where `op` is "Add", "Mul", "Maximum" or "Minimum"."""
        selection, _, mask = self._subscript(index)
        if mask or not selection.may_repeat:
            self[index] = builtins[op](self[index], values)
        else:
            self._require_writable()
            values = fitted(self._as_elements(values), selection.shape)
            scatter = "MultiplyAt" if op == "Mul" else f"{op}At"
            self._replace(selection.scatter(scatter, self.value, values))

    def _as_elements(self, values: Any) -> Value:
        """Assignment converts any dtype, but refuses a number that does not fit."""
        if type(values) in (int, float) and self.dtype.kind == "i":
            limits = np.iinfo(self.dtype.numpy)
            if not limits.min <= values <= limits.max:
                raise ArgumentValueError(f"the number {values} does not fit in {self.dtype}.")
        return unwrap(builtins["Cast"](_stacked(values), dtype=self.dtype))


class ViewTracer(Tracer):
    """Elements of another tracer. A write goes on to that one, and a read sees its writes."""

    def __init__(self, value: Value, parent: Tracer, step: Step) -> None:
        self._value, self._parent, self._step, self._source = value, parent, step, parent.value
        self._trace = recording = this_thread.trace
        self._writes, self.is_mutated = recording.writes, parent.is_mutated

    shape = fixed("_value.shape")  # No write changes it.

    @property
    def value(self) -> Value:  # type: ignore[override]
        if self._writes != self._trace.writes:
            self._catch_up()
        return self._value

    def _catch_up(self) -> None:
        stale, view = [], self
        while type(view) is ViewTracer and view._writes != view._trace.writes:
            stale.append(view)
            view = view._parent  # type: ignore[assignment]
        for view in reversed(stale):
            source, view._writes = view._parent.value, view._trace.writes
            if source is not view._source and view._shares_memory:
                with view._trace.resumed():
                    view._value, view._source = view._step.read(source), source

    @functools.cached_property
    def _shares_memory(self) -> bool:
        """A reshape may have been a copy. Few programs can tell, so it is found out late."""
        step = self._step
        return type(step) is not Reshaped or step.strides(self._parent._strides()) is not None

    def is_view_of(self, parent: Tracer, selection: Selection) -> bool:
        return self._parent is parent and self._step == selection

    def _is_number(self) -> bool:
        return False

    def _obstacle(self) -> str | None:
        return super()._obstacle() or (self._parent._obstacle() if self._shares_memory else None)

    def _write(self, step: Step, values: Value) -> None:
        own = self._step
        if type(own) is Selection and type(step) is Selection and (both := own.then(step)):
            self._parent._write(both, values)
        else:
            super()._write(step, values)

    def _replace(self, value: Value) -> None:
        if self._shares_memory:
            self._parent._write(self._step, value.astype(self.dtype))
        else:
            self._value = value.astype(self.dtype)
            self._trace.writes += 1

    def _strides(self) -> Strides:
        return self._step.strides(self._parent._strides()) or dense_strides(self.shape)


class ScalarTracer(Tracer, Scalar):
    def __init__(self, value: Scalar) -> None:
        super().__init__(value)
        self.literal, self.varies = value.literal, value.varies
        self.evaluate = value.evaluate  # type: ignore[method-assign]

    def __repr__(self) -> str:
        return repr(self.value)

    def _obstacle(self) -> str:
        return "it is a number, not an array."


class MaskedError(IndexingError):
    def __init__(self) -> None:
        super().__init__(
            f"x[mask] at {users_line()} cannot be traced, since its size depends on the data. It "
            "can only be worked on element by element and assigned under the same mask, as in "
            "x[mask] = f(x[mask]). Otherwise keep the shape: np.where(mask, x, 0)."
        )

    def __reduce__(self) -> Any:
        return IndexingError, self.args


class MaskedTracer(Tracer):
    """`x[mask]`, for a traced mask. It holds all the elements, and can only be assigned back."""

    def __init__(self, elements: Value, mask: Mask) -> None:
        self.elements, self.mask = elements, mask

    dtype, weak = fixed("elements.dtype"), False

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise MaskedError

    value = shape = property(_refuse)
    __array__ = __bool__ = _refuse

    def __repr__(self) -> str:
        return f"{self.elements!r}[mask]"

    def _updated(self, result: Any) -> Tracer:
        if refusal := misfit(self.elements, result.elements):
            raise refusal
        self.elements = result.elements.astype(self.dtype)
        return self


def beside_mask(operand: Any, mask: Mask) -> Any:
    """An operand that meets `x[mask]`, as it meets all of x. It may not span the masked axes."""
    if isinstance(operand, MaskedTracer) and operand.mask == mask:
        return wrap(operand.elements)
    operand = _stacked(operand)
    shape = operand.shape if hasattr(operand, "shape") else np.shape(operand)
    if set(shape[: max(len(shape) - mask.trailing, 0)]) - {1}:
        raise MaskedError
    return operand


def _stacked(item: Any) -> Any:
    """A list or a tuple, which may hold tracers, as one array."""
    if not isinstance(item, list | tuple):
        return item
    try:
        return np.array(item)
    except ArgumentTypeError:  # A tracer has no contents.
        return builtins["Stack"](*map(_stacked, item))
    except ValueError as error:
        raise ArgumentValueError(f"cannot read {item!r:.60} as an array: {error}") from None


def _index_item(item: Any) -> Any:
    """In the form that `subscripts.parse` takes."""
    if type(item) is int or item is None or item is ...:
        return item
    if type(item) is slice:
        return slice(*map(_index_item, (item.start, item.stop, item.step)))
    if isinstance(item, list | tuple | range):
        item = _stacked(list(item)) if item else np.empty(0, int)
    if isinstance(item, np.generic | np.ndarray):
        return item if item.ndim else item.item()
    if isinstance(item, Value):
        return unwrap(item)
    return this_thread.trace.capture(item) if hasattr(item, "shape") else item


def wrap(item: Any) -> Any:
    """A value of the IR as a tracer. Anything else stays as it is."""
    kind = type(item)
    return Tracer(item) if kind is Value else ScalarTracer(item) if kind is Scalar else item


def wrap_all(items: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(map(wrap, items))


def as_arguments(items: Iterable[Any]) -> tuple[Any, ...]:
    """As `wrap_all`, for a function whose writes its caller would not see."""
    return tuple([_argument(Tracer(x)) if type(x) is Value else wrap(x) for x in items])


def as_shared_argument(item: Tracer) -> Tracer:
    """An argument that may yet be allowed to write to `item`, and that sees the writes to it."""
    if isinstance(item, Scalar) and item.weak:  # A Python number.
        return item
    return _argument(
        ViewTracer(item.value, item, Selection.transposing(item.shape, tuple(range(item.ndim))))
    )


def _argument(tracer: Tracer) -> Tracer:
    tracer.read_only, tracer.is_mutated = _AN_ARGUMENT, False
    return tracer


def unwrap(value: Value) -> Value:
    return value.value if isinstance(value, Tracer) else value
