"""The short way to a backend: a Python function for one op."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from oprt.arrays.tensor import Tensor
from oprt.backends.contract import Backend, Kernel, Region, Slack
from oprt.backends.registry import backends, register_backend
from oprt.caching import BoundedCache
from oprt.dtypes import DType, as_result_dtype
from oprt.errors import ArgumentTypeError, ArgumentValueError, Unsupported
from oprt.graph.ir import Binding, Node, Scalar
from oprt.graph.op import Op
from oprt.graph.registry import get_op
from oprt.specs import ArraySpec, DeviceInfo, numpy_view

Function = TypeVar("Function", bound=Callable[..., Any])
_NO_CALL = (None, None, None, None)


@dataclass(frozen=True)
class _Entry:
    function: Callable[..., Any]
    contiguous: bool
    tolerance: float


class FunctionBackend(Backend):
    def __init__(
        self, name: str, device_type: str, entries: Mapping[tuple[Op, DType], _Entry]
    ) -> None:
        self.name, self.device_type, self.entries = name, device_type, entries

    def claims(self, node: Node) -> bool:
        return (node.op, node.inputs[0].dtype) in self.entries

    def prepare(self, region: Region, device: DeviceInfo) -> Kernel:
        node, *others = region.graph.nodes
        dtypes = [dtype for op, dtype in self.entries if op is node.op]
        if others:
            raise Unsupported("it runs one op at a time")
        if not dtypes:
            is_stale = any(op.name == node.op.name for op, _ in self.entries)
            raise Unsupported(
                f"it has no kernel for {node.op.name}"
                + ", which was defined again. Register the kernel again too" * is_stale
            )
        tensors = [
            v
            for v, name in zip(node.inputs, node.names, strict=True)
            if name not in node.op.schema.attributes
        ]
        if (
            len(tensors) != len(node.arrays)
            or "" in node.names
            or any(isinstance(v, Scalar) for v in tensors)
        ):
            raise Unsupported("it takes arrays as inputs, and plain numbers as attributes")
        dtype = tensors[0].dtype
        if dtype not in dtypes or any(
            v.dtype.is_floating and v.dtype is not dtype for v in tensors[1:] if dtype.is_floating
        ):
            raise Unsupported(f"it takes inputs that are all {' or all '.join(dtypes)}")
        if node.pointwise and any(value.shape != node.outputs[0].shape for value in tensors):
            raise Unsupported("it does not broadcast")
        if len(region.graph.outputs) != len(node.outputs):
            raise Unsupported("it writes every output, and some are not used")
        entry = self.entries[node.op, dtype]
        if entry.contiguous and (awkward := region.not_contiguous()):
            raise Unsupported("it needs contiguous arrays", unless_dense=awkward)
        return _FunctionKernel(entry.function, region, node)

    def slack(self, op: str, dtype: DType) -> Slack:
        own = [
            e.tolerance
            for (each, kind), e in self.entries.items()
            if (each.name, kind) == (op, dtype)
        ]
        return Slack(absolute=max(own, default=0))


class _Operand(Tensor):
    """A kernel function gets the same one at many calls, and sizes its launch by these at each."""

    @functools.cached_property
    def size(self) -> int:
        return super().size

    @functools.cached_property
    def dtype(self) -> np.dtype[Any]:
        return super().dtype


class _FunctionKernel(Kernel):
    def __init__(self, function: Callable[..., Any], region: Region, node: Node) -> None:
        self._function, self._region = function, region
        operands = region.graph.inputs + region.graph.outputs
        inputs, attributes = node.op.schema.arguments(
            Binding(node.inputs, node.names, dict(node.attributes))
        )
        self._places = [None if v is None else operands.index(v) for v in (*inputs, *node.outputs)]
        floats = {name: value for name, value in attributes.items() if isinstance(value, Scalar)}
        self.scalars, self._float_names = list(floats.values()), list(floats)
        self._static = {name: value for name, value in attributes.items() if name not in floats}
        self._calls: BoundedCache[tuple[int, ...], tuple[Any, ...]] = BoundedCache(16)
        self.source = f"{function.__module__}.{getattr(function, '__qualname__', function)}"

    def load(self, device: str) -> None:
        graph, layouts = self._region.graph, self._region.layouts
        specs = [
            ArraySpec(
                v.shape,
                v.dtype,
                layouts[v].strides,
                device,
                layouts[v].alignment,
                v in graph.outputs,
            )
            for v in graph.inputs + graph.outputs
        ]
        self._arguments = [(at, specs[at]) if at is not None else (0, None) for at in self._places]

    def launch(
        self,
        inputs: Sequence[int],
        outputs: Sequence[int],
        scalars: Sequence[Any],
        workspace: int,
        stream: Any,
    ) -> None:
        addresses = (*inputs, *outputs)
        # A loop takes turns among a few addresses, and building the arguments is much of a call.
        bound, on, arrays, keywords = self._calls.get(addresses, _NO_CALL)
        if scalars is not bound or stream is not on:
            arrays, keywords = self._arguments_at(addresses, scalars, stream)
            self._calls.add(addresses, (scalars, stream, arrays, keywords))
        if (result := self._function(*arrays, **keywords)) is not None:
            _require_no_new_array(result, arrays)

    def _arguments_at(
        self, addresses: Sequence[int], scalars: Sequence[Any], stream: Any
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        keywords = self._static | dict(zip(self._float_names, map(float, scalars), strict=True))
        if stream is None:
            arrays = [spec and numpy_view(addresses[at], *spec[:3]) for at, spec in self._arguments]
            return tuple(arrays), keywords
        tensors = [
            spec and _Operand(addresses[at], spec, None, stream) for at, spec in self._arguments
        ]
        return tuple(tensors), keywords | {"stream": stream}


def _require_no_new_array(result: Any, given: Sequence[Any]) -> None:
    if isinstance(result, Tensor | np.ndarray) and not any(result is each for each in given):
        raise ArgumentTypeError("a kernel must write to the output that it is given.")


def register_kernel(
    op: str | Op,
    *,
    backend: str,
    device: str = "cuda",
    dtypes: Iterable[Any] = ("float16", "bfloat16", "float32", "float64"),
    contiguous: bool = False,
    tolerance: float = 0.0,
) -> Callable[[Function], Function]:
    """Make the decorated function the kernel of `backend` for one op.

    It is called as `function(*inputs, *outputs, stream=stream, **attributes)` with tensors, or on
    the CPU with NumPy arrays and no stream. They are valid only during the call. `contiguous` asks
    for row-major ones, aligned to 16 bytes. `testing.check` allows an error of `tolerance` times
    max(1, |x|).
    """
    target = op if isinstance(op, Op) else get_op(op)
    kinds = list(map(as_result_dtype, [dtypes] if isinstance(dtypes, str) else dtypes))

    def register(function: Function) -> Function:
        known = backends.get(backend)
        if isinstance(known, FunctionBackend) and known.device_type != device:
            raise ArgumentValueError(
                f"the backend {backend!r} is for {known.device_type}. Use another name."
            )
        keywords = [*target.schema.attributes, *["stream"] * (device == "cuda")]
        try:
            inspect.signature(function).bind_partial(
                *target.schema.inputs, "output", **dict.fromkeys(keywords)
            )
        except TypeError as error:
            wanted = [
                *(each.name for each in target.schema.inputs),
                "out",
                *["*"] * bool(keywords),
                *keywords,
            ]
            raise ArgumentTypeError(
                f"a kernel for {target.name} takes ({', '.join(wanted)}): {error}."
            ) from None
        entries = dict(known.entries) if isinstance(known, FunctionBackend) else {}
        entries.update({(target, kind): _Entry(function, contiguous, tolerance) for kind in kinds})
        register_backend(FunctionBackend(backend, device, entries))
        return function

    return register
