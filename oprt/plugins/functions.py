"""The short way to a backend: a Python function for one op."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from oprt.arrays.tensor import Tensor
from oprt.backends.contract import Backend, Kernel, Region, Slack
from oprt.backends.registry import REFERENCE, backends, register_backend
from oprt.caching import BoundedCache
from oprt.dtypes import DType, as_result_dtype
from oprt.errors import ArgumentTypeError, ArgumentValueError, Unsupported
from oprt.graph.ir import Binding, Node, Scalar, Value
from oprt.graph.op import Op
from oprt.graph.registry import get_op, visible
from oprt.layout import FULL_ALIGNMENT, Layout, dense_strides, rounded_up
from oprt.plugins.gained import lacked_by, require_unused
from oprt.specs import DeviceInfo

Function = TypeVar("Function", bound=Callable[..., Any])
_NO_CALL = (None, None, None, None)


class _Acceptance:
    """An author's `accepts`, which is given the inputs and those attributes that it names."""

    def __init__(self, op: Op, accepts: Callable[..., Any]) -> None:
        try:
            signature = inspect.signature(accepts)
            takes_all = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
            self.names = [n for n in op.schema.attributes if takes_all or n in signature.parameters]
            signature.bind(*op.schema.inputs, **dict.fromkeys(self.names))
        except TypeError as error:
            raise ArgumentTypeError(
                f"accepts= is a function of the inputs of {op.name}{op.schema}, and of any of its "
                f"attributes: {error}."
            ) from None
        self._accepts = accepts

    def require(self, inputs: Sequence[Value | None], attributes: Mapping[str, Any]) -> None:
        named = {name: attributes[name] for name in self.names}
        verdict = self._accepts(*inputs, **named)
        if not isinstance(verdict, bool | np.bool_ | str):
            raise ArgumentTypeError(f"accepts= returns True, False or a reason, got {verdict!r}.")
        if isinstance(verdict, str) or not verdict:
            call = [*map(repr, inputs), *(f"{name}={value!r}" for name, value in named.items())]
            raise Unsupported(str(verdict or f"its accepts= declines ({', '.join(call)})"))


@dataclass(frozen=True)
class _Entry:
    function: Callable[..., Any]
    contiguous: bool
    tolerance: float
    acceptance: _Acceptance | None
    lacked: Mapping[str, Any]  # Parameters that the function is not given, and their defaults.


class FunctionBackend(Backend):
    def __init__(
        self, name: str, device_type: str, entries: Mapping[tuple[Op, DType], _Entry]
    ) -> None:
        self.name, self.device_type, self.entries = name, device_type, entries

    def claims(self, node: Node) -> bool:
        return (node.op, self._dtype_of(node)) in self.entries

    def _dtype_of(self, node: Node) -> DType:
        """The first input's, unless that is a mask or indices and the kernel is for floats."""
        first = node.inputs[0].dtype
        is_promoted = node.builtin and first is not DType.bool_  # No built-in has indices first.
        if is_promoted or (node.op, first) in self.entries:
            return first
        return next((value.dtype for value in node.arrays if value.dtype.is_floating), first)

    def _dtypes_for(self, op: Op | None) -> list[DType]:
        return [dtype for each, dtype in self.entries if each is op]

    def prepare(self, region: Region, device: DeviceInfo) -> Kernel:
        node, *others = region.graph.nodes
        dtypes = self._dtypes_for(node.op)
        if others:
            raise Unsupported("it runs one op at a time")
        if not dtypes:
            # A composite that it was asked to run is decomposed only for its dtype.
            if node.origin.backend == self.name and (
                own := self._dtypes_for(visible.get(node.origin.name))
            ):
                raise _other_dtype(own)
            is_stale = any(op.name == node.op.name for op, _ in self.entries)
            raise Unsupported(
                f"it has no kernel for {node.op.name}"
                + ", which was defined again. Register the kernel again too" * is_stale
            )
        inputs, attributes = _arguments_of(node)
        tensors = [value for value in inputs if value is not None]
        if (
            any(isinstance(value, Scalar) for value in tensors)
            or any(isinstance(v, Value) and not isinstance(v, Scalar) for v in attributes.values())
            or ("" in node.names and not node.builtin)  # A built-in closes over mere positions.
        ):
            raise Unsupported("it takes arrays as inputs, and plain numbers as attributes")
        dtype = self._dtype_of(node)
        is_mixed = any(v.dtype.is_floating and v.dtype is not dtype for v in tensors)
        if dtype not in dtypes or (is_mixed and dtype.is_floating and self.name != REFERENCE):
            raise _other_dtype(dtypes)
        if node.pointwise and any(value.shape != node.outputs[0].shape for value in tensors):
            raise Unsupported("it does not broadcast")
        entry = self.entries[node.op, dtype]
        if len(node.outputs) > 1:  # How many there are was not known when it was registered.
            outputs = [f"out{at}" for at in range(len(node.outputs))]
            _require_signature(entry.function, node.op, self.device_type, outputs)
        uses_all = len(region.graph.outputs) == len(node.outputs)
        kernel = (_FunctionKernel if uses_all else _KernelWithUnusedOutputs)(entry, region, node)
        if entry.contiguous and (awkward := region.not_contiguous()):
            raise Unsupported("it needs contiguous arrays", unless_dense=awkward)
        return kernel

    def slack(self, op: str, dtype: DType) -> Slack:
        own = [
            e.tolerance
            for (each, kind), e in self.entries.items()
            if (each.name, kind) == (op, dtype)
        ]
        return Slack(absolute=max(own, default=0))


def _other_dtype(dtypes: Sequence[DType]) -> Unsupported:
    return Unsupported(f"it takes inputs that are all {' or all '.join(dtypes)}")


def _arguments_of(node: Node) -> tuple[list[Any], dict[str, Any]]:
    return node.op.schema.arguments(Binding(node.inputs, node.names, dict(node.attributes)))


class _FunctionKernel(Kernel):
    def __init__(self, entry: _Entry, region: Region, node: Node) -> None:
        self._function = function = entry.function
        self._region, self._outputs = region, node.outputs
        self._inputs, attributes = _arguments_of(node)
        self._lacked = lacked = entry.lacked
        self._taken = len(self._inputs) - len(lacked.keys() & node.op.schema.input_names)
        require_unused(lacked, dict(zip(node.op.schema.input_names, self._inputs, strict=False)))
        floats = {name: value for name, value in attributes.items() if isinstance(value, Scalar)}
        self.scalars, self._float_names = list(floats.values()), list(floats)
        self._static = {name: value for name, value in attributes.items() if name not in floats}
        require_unused(lacked, self._static)
        self._calls: BoundedCache[tuple[int, ...], tuple[Any, ...]] = BoundedCache(16)
        self.source = f"{function.__module__}.{getattr(function, '__qualname__', function)}"
        self._acceptance = entry.acceptance
        # A float's value is not known before the call, so one that asks for it waits for `check`.
        if entry.acceptance and floats.keys().isdisjoint(entry.acceptance.names):
            entry.acceptance.require(self._inputs, self._static)
            self._acceptance = None

    def _attributes(self, scalars: Sequence[Any]) -> dict[str, Any]:
        return self._static | dict(zip(self._float_names, map(float, scalars), strict=True))

    def check(self, scalars: Sequence[Any]) -> None:
        if self._lacked:
            require_unused(self._lacked, self._attributes(scalars))
        if self._acceptance:
            self._acceptance.require(self._inputs, self._attributes(scalars))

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
            by_value: Mapping[Any, Any] = self._region.arrays(inputs, outputs, stream)
            arrays = tuple(map(by_value.get, (*self._inputs[: self._taken], *self._outputs)))
            keywords = self._attributes(scalars) | ({"stream": stream} if stream else {})
            for name in self._lacked:
                keywords.pop(name, None)
            self._calls.add(addresses, (scalars, stream, arrays, keywords))
        if (result := self._function(*arrays, **keywords)) is not None:
            _require_no_new_array(result, arrays)


class _KernelWithUnusedOutputs(_FunctionKernel):
    """The function writes every output, so those that nothing reads go to the workspace."""

    def __init__(self, entry: _Entry, region: Region, node: Node) -> None:
        unused = {
            v: Layout(dense_strides(v.shape)) for v in node.outputs if v not in region.layouts
        }
        graph = replace(region.graph, outputs=(*region.graph.outputs, *unused))
        super().__init__(
            entry, replace(region, graph=graph, layouts={**region.layouts, **unused}), node
        )
        self._offsets = []
        for value in unused:
            self._offsets.append(self.workspace_bytes)
            size = value.size * value.dtype.itemsize
            self.workspace_bytes += rounded_up(size, FULL_ALIGNMENT)

    def launch(
        self,
        inputs: Sequence[int],
        outputs: Sequence[int],
        scalars: Sequence[Any],
        workspace: int,
        stream: Any,
    ) -> None:
        unused = [workspace + offset for offset in self._offsets]
        super().launch(inputs, (*outputs, *unused), scalars, workspace, stream)


def _require_signature(
    function: Callable[..., Any], op: Op, device: str, outputs: Sequence[str]
) -> None:
    arrays = [*(each.name for each in op.schema.inputs), *outputs]
    keywords = [*op.schema.attributes, *["stream"] * (device == "cuda")]
    try:
        inspect.signature(function).bind_partial(*arrays, **dict.fromkeys(keywords))
    except TypeError as error:
        wanted = ", ".join([*arrays, *["*"] * bool(keywords), *keywords])
        raise ArgumentTypeError(f"a kernel for {op.name} takes ({wanted}): {error}.") from None


def _require_no_new_array(result: Any, given: Sequence[Any]) -> None:
    for array in result if isinstance(result, tuple) else [result]:
        if isinstance(array, Tensor | np.ndarray) and not any(array is each for each in given):
            raise ArgumentTypeError("a kernel must write to the output that it is given.")


def register_kernel(
    op: str | Op,
    *,
    backend: str,
    device: str = "cuda",
    dtypes: Iterable[Any] = ("float16", "bfloat16", "float32", "float64"),
    contiguous: bool = False,
    tolerance: float = 0.0,
    accepts: Callable[..., bool | str] | None = None,
) -> Callable[[Function], Function]:
    """Make the decorated function the kernel of `backend` for one op.

    It is called as `function(*inputs, *outputs, stream=stream, **attributes)` with tensors, or on
    the CPU with NumPy arrays and no stream. They are valid only during the call. `contiguous` asks
    for row-major ones, aligned to 16 bytes. `testing.check` allows an error of `tolerance` times
    max(1, |x|).

    `accepts(*inputs, **attributes)` sees the inputs' shapes and dtypes, and the attributes that it
    names. It returns True or, to leave the call to another backend, False or a reason.
    """
    target = op if isinstance(op, Op) else get_op(op)
    kinds = list(map(as_result_dtype, [dtypes] if isinstance(dtypes, str) else dtypes))
    acceptance = None if accepts is None else _Acceptance(target, accepts)

    def register(function: Function) -> Function:
        known = backends.get(backend)
        if isinstance(known, FunctionBackend) and known.device_type != device:
            raise ArgumentValueError(
                f"the backend {backend!r} is for {known.device_type}. Use another name."
            )
        if not (lacked := lacked_by(function, target, ["stream"] * (device == "cuda"))):
            _require_signature(function, target, device, ["out"])
        entries = dict(known.entries) if isinstance(known, FunctionBackend) else {}
        entry = _Entry(function, contiguous, tolerance, acceptance, lacked)
        entries.update({(target, kind): entry for kind in kinds})
        register_backend(FunctionBackend(backend, device, entries))
        return function

    return register
