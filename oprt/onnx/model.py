"""A loaded model: a jitted function that checks its inputs and walks the graph."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np
from onnx import TypeProto

from oprt.api.jit import Jitted
from oprt.arrays.lookup import library_of
from oprt.dtypes import DType, as_dtype
from oprt.errors import ArgumentTypeError, ArgumentValueError, UnknownNameError, Unsupported, hint
from oprt.graph import tracing
from oprt.graph.ir import Scalar, Value
from oprt.graph.tracer import unwrap, wrap_all
from oprt.onnx import importing
from oprt.onnx.constants import SMALL, UnknownContents, constant, weight
from oprt.onnx.reading import Source
from oprt.onnx.tensors import Array, dtype_of
from oprt.pickling import portable
from oprt.planner.explanation import Explanation


@dataclass(frozen=True, slots=True)
class _Contents:
    """An input that decides shapes. It is hashable, so `jit` traces again for each new one."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    data: bytes

    @classmethod
    def of(cls, name: str, array: Any) -> _Contents:
        if isinstance(array, Value):
            raise ArgumentTypeError(
                f"the input {name!r} decides a shape, so its contents must be known while tracing. "
                "Close over it instead of passing it to the traced function."
            )
        host = library_of(array).view(array).numpy()
        return cls(host.dtype, host.shape, host.tobytes())

    def as_value(self) -> Any:
        return constant(np.frombuffer(self.data, self.dtype).reshape(self.shape))


class _NeedsContents(Unsupported):
    def __init__(self, names: set[str]) -> None:
        super().__init__(f"needs the contents of {sorted(names)}.")
        self.names = names


class _Cloudpickled(dict[str, Any]):
    """Supplied ops are often lambdas, which pickle refuses."""

    def __reduce__(self) -> tuple[Any, ...]:
        return cloudpickle.loads, (cloudpickle.dumps(dict(self)),)


@portable
class Model(Jitted):
    """A function from named inputs to a dict of outputs, which traces once for each shape."""

    def __init__(self, source: Source) -> None:
        graph = source.model.graph
        self._source = source
        self._declared = {each.name: each.type.tensor_type for each in graph.input}
        self._deciding_shapes: frozenset[str] = frozenset()
        self.input_names = tuple(name for name in self._declared if name not in source.weights)
        self.output_names = tuple(each.name for each in graph.output)
        function = functools.partial(_record, source, self._declared)
        function.__name__ = graph.name  # type: ignore[attr-defined]
        super().__init__(function)

    @property
    def weights(self) -> dict[str, Array]:
        """The floating initializers, read-only. An input of the same name replaces one."""
        stored = self._source.weights.items()
        return {name: each.numpy() for name, each in stored if as_dtype(each.dtype).is_floating}

    def __getstate__(self) -> tuple[Any, ...]:
        return (*self._source._replace(supplied=_Cloudpickled(self._source.supplied)),)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        Model.__init__(self, Source(*state))

    def __repr__(self) -> str:
        return f"<ONNX model ({', '.join(self.input_names)}) -> {', '.join(self.output_names)}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._attempt(super().__call__, args, kwargs)

    def _explain(self, args: Any, kwargs: Any) -> Explanation:
        explain = super()._explain
        explanation: Explanation = self._attempt(lambda feeds: explain((feeds,), {}), args, kwargs)
        return explanation

    def _attempt(self, run: Callable[[Any], Any], args: Any, kwargs: Any) -> Any:
        """Tracing finds which inputs decide shapes. From then on they are passed by contents."""
        if len(args) > 1 or (args and not isinstance(args[0], Mapping)):
            raise ArgumentTypeError(
                f"an ONNX model takes its inputs {self.input_names} by keyword, or in one mapping."
            )
        feeds = {**args[0], **kwargs} if args else kwargs
        while True:
            try:
                return run({name: self._operand(name, feed) for name, feed in feeds.items()})
            except _NeedsContents as needed:
                self._deciding_shapes |= needed.names

    def _operand(self, name: str, feed: Any) -> Any:
        if name not in self._declared:
            way_out = hint(name, self._declared, otherwise=f"It takes {self.input_names}.")
            raise UnknownNameError(f"the model has no input {name!r}. {way_out}")
        dtype = dtype_of(self._declared[name].elem_type)
        if isinstance(feed, Scalar) and feed.weak and dtype.is_floating:
            feed = feed.astype(dtype)
        elif not hasattr(feed, "shape"):
            feed = _as_array(name, feed, dtype)
        elif isinstance(feed, np.generic):
            feed = np.asarray(feed)
        return _Contents.of(name, feed) if name in self._deciding_shapes else feed


def _as_array(name: str, numbers: Any, dtype: DType) -> Array:
    """Python numbers and lists take the declared dtype, but floats never become integers."""
    with contextlib.suppress(ValueError, OverflowError):
        kind = np.float64 if dtype.is_floating else dtype.numpy
        if np.can_cast(np.asarray(numbers).dtype, kind, "same_kind"):
            return np.asarray(numbers, dtype.numpy)
    raise ArgumentTypeError(f"the input {name!r} must be {dtype}, got {numbers!r:.80}.")


def _record(
    source: Source, declared: Mapping[str, TypeProto.Tensor], feeds: Mapping[str, Any]
) -> dict[str, Value]:
    if missing := [name for name in declared if name not in feeds and name not in source.weights]:
        raise ArgumentTypeError(f"missing the input {', '.join(map(repr, missing))}.")
    traced = {name: feed for name, feed in feeds.items() if isinstance(feed, Value)}

    def formula(*operands: Value) -> list[Value]:
        inputs = dict(zip(traced, operands, strict=True))
        given = {n: inputs[n] if n in inputs else feed.as_value() for n, feed in feeds.items()}
        for name, value in given.items():
            _require_declared(name, value, declared[name])
        weights = {name: weight(tensor) for name, tensor in source.weights.items()}
        try:
            return importing.record(source.model, weights | given, source.supplied)
        except UnknownContents as unknown:
            sources = set(unknown.sources)
            names = {name for name, value in inputs.items() if unwrap(value) in sources}
            if names and all(inputs[name].size <= SMALL for name in names):
                raise _NeedsContents(names) from None
            raise

    # As a formula, in which the model's numbers are literals and nothing outside is constant.
    operands = tuple(map(unwrap, traced.values()))
    outputs = wrap_all(tracing.inline(tracing.trace_formula(formula, operands), operands))
    return {each.name: y for each, y in zip(source.model.graph.output, outputs, strict=True)}


def _require_declared(name: str, value: Value, declared: TypeProto.Tensor) -> None:
    if value.dtype is not (dtype := dtype_of(declared.elem_type)):
        raise ArgumentTypeError(f"the input {name!r} must be {dtype}, got {value.dtype}. Cast it.")
    sizes = [
        size.dim_value if size.HasField("dim_value") and size.dim_value >= 0 else size.dim_param
        for size in declared.shape.dim
    ]
    fits = len(sizes) == value.ndim and all(
        isinstance(size, str) or size == got for size, got in zip(sizes, value.shape, strict=True)
    )
    if declared.HasField("shape") and not fits:
        shape = ", ".join(str(size) or "?" for size in sizes)
        raise ArgumentValueError(
            f"the input {name!r} must have shape [{shape}], got {list(value.shape)}."
        )
