"""Runs a node on fake tensors, and records the ATen operators that it reaches as oprt's ops.

The fake tensors say what dtype, strides and memory each result has in torch.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from oprt import ops
from oprt.arrays import torch_internals as internals
from oprt.arrays.tensor import from_numpy
from oprt.caching import enrolled
from oprt.dtypes import DType, as_dtype
from oprt.errors import ArgumentTypeError, OprtError, Unsupported
from oprt.graph.ir import Scalar, Value
from oprt.graph.tracer import unwrap, wrap
from oprt.graph.tracing import as_value, current_trace
from oprt.layout import dense_strides, memory_order
from oprt.torch import aten, dynamo
from oprt.torch.aten.views import VIEWS, Step
from oprt.torch.backend.contents import Contents
from oprt.torch.backend.nodes import (
    Form,
    arguments_of,
    example,
    function_of,
    leaves,
    mapped,
    tensors_in,
)
from oprt.torch.backend.state import DEVICE_TYPES, State
from oprt.transforms.autocast import autocast

ARITHMETIC = frozenset({"add", "sub", "rsub", "mul", "div"})  # They take a float at launch.


class ConversionError(OprtError, RuntimeError):
    """A fault of ours. It is no TypeError, which torch's operators would take for a refusal."""


@contextlib.contextmanager
def _as_our_fault(operator: Any) -> Iterator[None]:
    """Any other error would pass for one of torch's, and leave the node to torch."""
    try:
        yield
    except Unsupported:
        raise
    except Exception as error:
        raise ConversionError(f"oprt failed to convert {operator}: {error}") from error


class Recorder(internals.TorchDispatchMode):  # type: ignore[misc]
    """It runs in inference mode, where a composite operator such as `linear` arrives whole."""

    def __init__(
        self, node: Node, state: State, floats: Mapping[float, Value], *, meets_gradients: bool
    ) -> None:
        super().__init__()
        self._node, self._state, self._floats = node, state, floats
        self._meets_gradients, self._fake_mode = meets_gradients, internals.FakeTensorMode()
        self._contents: dict[int, tuple[Any, Contents]] = {}  # By the tensor's id.
        self._newest, self._autocast = None, dict(zip(DEVICE_TYPES, state.autocast, strict=True))
        self.keys: list[Value] = []
        self.written: set[Contents] = set()

    def holding(self, form: Form, contents: Contents) -> Any:
        with torch.inference_mode(), self._fake_mode:
            return self._bind(form.empty(), contents)

    def contents(self, tensor: Any) -> Contents:
        if id(tensor) not in self._contents:
            raise Unsupported("it reads a tensor that is not in the graph")
        return self._contents[id(tensor)][1]

    def run(self, arguments: list[Any]) -> Any:
        node = self._node
        args, kwargs = arguments_of(node, dict(zip(node.all_input_nodes, arguments, strict=True)))
        if node.target is dynamo.tensors_of_call:
            return self._oprt_call(*args)
        with torch.inference_mode(), self._state.entered(), self._fake_mode, self:
            return function_of(node)(*args, **kwargs)

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, operator.__name__
        family, _, overload = name.partition(".")
        if operator.namespace == "prim":  # A fake tensor's device, and the like.
            return operator(*args, **kwargs)
        if operator.namespace != "aten":
            raise Unsupported(f"{operator} is another library's")
        if family == "lift_fresh":
            self._newest = self._bind(operator(*args), self._constant(*args))
            return self._newest
        if family in ("detach", "detach_") and args[0] is self._newest:
            # That is how a factory, such as zeros, hands its result over.
            value = self.contents(args[0]).value
            value = ops.stop_gradient(value) if self._meets_gradients else value
            return self._bind(operator(*args), Contents(value))
        if family in VIEWS and overload not in ("dtype", "Dimname"):
            return self._view(operator, args, kwargs)
        if family.endswith("dropout") and not (args[1] and args[2]):
            return args[0]  # As in eager mode. A fake tensor's would be a copy.
        is_in_place = family.endswith("_") and not family.endswith("__")
        if is_in_place and not aten.has_converter(name):
            name = f"{family[:-1]}.{overload}"
        if aten.has_converter(name):
            result = operator(*args, **kwargs)
            if is_in_place or not share_memory(tensors_in(result), tensors_in(args)):
                self._convert(name, operator, args, kwargs, result, is_in_place)
                return result
        with self, self._autocast_within(operator):
            result = internals.decomposed(operator, args, kwargs)
        if result is NotImplemented:
            raise Unsupported(f"aten.{family} has no converter")
        return result

    @contextlib.contextmanager
    def _autocast_within(self, operator: Any) -> Iterator[None]:
        """It is off by now. In eager mode it meets a formula's parts, unless it took the whole."""
        outer = self._autocast
        self._autocast = {
            kind: dtype
            for kind, dtype in outer.items()
            if dtype and not internals.has_autocast_rule(operator, kind)
        }
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, self, "_autocast", outer)
            for kind, dtype in self._autocast.items():
                stack.enter_context(torch.autocast(kind, dtype))
            yield

    def _bind(self, tensor: Any, contents: Contents) -> Any:
        self._contents[id(tensor)] = tensor, contents
        return tensor

    @property
    def _hides_gradients(self) -> bool:
        return self._meets_gradients and not torch.is_grad_enabled()

    def _constant(self, tensor: Any) -> Contents:
        dtype = _usable(tensor.dtype)
        with internals.without_dispatch_modes():
            if not tensor.ndim:
                return Contents(Scalar.of(tensor.item()).astype(dtype))
            array = np.array(tensor.tolist(), dtype.numpy).reshape(tensor.shape)
        key = dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
        return Contents(current_trace().capture(from_numpy(array, dtype), key))

    def _view(self, operator: Any, args: Any, kwargs: Any) -> Any:
        result = operator(*args, **kwargs)
        (x, *others), _, _ = _with_defaults(operator, args, kwargs)
        parent, views = self.contents(x), tensors_in(result)
        if self._hides_gradients:
            parent = parent.view([Step(ops.stop_gradient)])
        view = VIEWS[operator.__name__.partition(".")[0]]
        with _as_our_fault(operator):
            steps = view(tuple(x.shape), [tuple(y.shape) for y in views], *others)
            for tensor, step in zip(views, steps, strict=True):
                self._bind(tensor, parent.view([step]))
        return result

    def _convert(
        self, name: str, operator: Any, args: Any, kwargs: Any, result: Any, is_in_place: bool
    ) -> None:
        family = name.partition(".")[0]
        args, kwargs, named = _with_defaults(operator, args, kwargs)
        if tensors_in(kwargs) and any(each.is_out for each in internals.parameters_of(operator)):
            raise Unsupported("it has out=")
        if kwargs.get("pin_memory") or kwargs.get("layout") not in (None, torch.strided):
            raise Unsupported("its result is pinned or sparse")
        for tensor in tensors_in(result if family == "_to_copy" else (args, kwargs, result)):
            _usable(tensor.dtype)

        def operand(x: Any) -> Any:
            if isinstance(x, list | tuple):
                return list(map(operand, x))
            if isinstance(x, torch.Tensor):
                return wrap(self.contents(x).value)
            if isinstance(x, complex):
                raise Unsupported("oprt has no complex numbers")
            if isinstance(x, float) and family in ARITHMETIC and x in self._floats:
                return wrap(self._floats[x])
            return _usable(x) if isinstance(x, torch.dtype) else x

        call = aten.Call(named, result, self._new_key, lambda at, y: self._write(named[at], y))
        operands = operand(args), {key: operand(x) for key, x in kwargs.items()}
        with _as_our_fault(operator):
            found = aten.convert(name, *operands, call)
            if is_in_place:
                self._write(args[0], found)
                return
            found = found if isinstance(result, tuple | list) else [found]
            for tensor, value in zip(tensors_in(result), found, strict=True):
                self._newest = self._bind(tensor, Contents(self._as_result(tensor, value)))

    def _as_result(self, tensor: Any, value: Any) -> Value:
        value = ops.expand(as_value(value).astype(as_dtype(tensor.dtype)), tuple(tensor.shape))
        assert value.shape == tensor.shape, f"got {value!r} for {tuple(tensor.shape)}"
        return unwrap(ops.stop_gradient(value) if self._hides_gradients else value)

    def _write(self, tensor: Any, value: Any) -> None:
        if not (contents := self.contents(tensor)).is_writable:
            raise Unsupported("it writes through a view that oprt cannot follow")
        if self._state.follows_gradients and self._hides_gradients:
            raise Unsupported("it hides a write from autograd")
        contents.write(self._as_result(tensor, value))
        self.written.add(contents.base)

    def _new_key(self) -> Any:
        self.keys.append(Value((2,), DType.int32))
        return wrap(self.keys[-1])

    def _oprt_call(self, token: str, *arguments: Any) -> list[Any]:
        """An op or a jitted function in the model joins the trace, as under `jit`."""
        device, closure = tensors_in(arguments)[0].device, current_trace().closure
        args, kwargs = mapped(lambda x: wrap(self.contents(x).value), arguments)
        if dtype := self._autocast.get(device.type):
            closure.convert = functools.partial(autocast, as_dtype(dtype))
        try:
            values = leaves(enrolled[token](*args, **kwargs), Value)
        finally:
            closure.convert = None
        results = []
        for value, like in zip(values, example(self._node), strict=True):
            strides = dense_strides(value.shape, memory_order(*Form.of(like)[:2]))
            value = value.astype(value.dtype)
            if self._meets_gradients and not self._state.follows_gradients:
                value = ops.stop_gradient(value)
            form = Form(value.shape, strides, like.dtype, device)
            results.append(self.holding(form, Contents(value)))
        return results


def share_memory(some: list[Any], others: list[Any]) -> bool:
    return any(x.untyped_storage() is y.untyped_storage() for x in some for y in others)


def readable(dtype: Any) -> DType:
    try:
        return as_dtype(dtype).widened
    except ArgumentTypeError:
        raise Unsupported(f"oprt does not compute in {dtype}") from None


def _usable(dtype: Any) -> DType:
    if (ours := readable(dtype)) is not as_dtype(dtype):
        raise Unsupported(f"oprt does not compute in {dtype}")
    return ours


def _with_defaults(operator: Any, args: Any, kwargs: Any) -> tuple[Any, Any, dict[str, Any]]:
    """Its positional arguments, its keywords, and both by name."""
    parameters = internals.parameters_of(operator)
    named = {each.name: kwargs.get(each.name, each.default_value) for each in parameters}
    named.update(zip(named, args, strict=False))
    keywords = {each.name: named[each.name] for each in parameters if each.kwarg_only}
    return [x for name, x in named.items() if name not in keywords], keywords, named
