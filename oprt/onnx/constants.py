"""Traced values whose contents are known, such as shapes and the arithmetic on them.

They are recorded like any others, and evaluated on the CPU only when they are needed. So no op
has a second implementation for the host.
"""

from __future__ import annotations

import contextlib
import hashlib
from typing import Any

import numpy as np

from oprt import ops
from oprt.arrays.devices import CPU
from oprt.arrays.tensor import Tensor, from_numpy
from oprt.dtypes import DType, as_dtype
from oprt.errors import Unsupported
from oprt.graph.ir import Graph, Scalar, Value
from oprt.graph.tracer import unwrap, wrap
from oprt.graph.tracing import current_trace, recording_into
from oprt.onnx.tensors import Array
from oprt.runtime import caches, dispatch
from oprt.runtime.program import GraphProgram, Traced

SMALL = 1024  # Elements. Larger constants are left for the device to evaluate.


class UnknownContents(Unsupported):
    """A shape depends on the contents of `sources`, which are inputs of the trace."""

    def __init__(self, sources: list[Value]) -> None:
        super().__init__(
            "oprt does not support a shape, an axis or a branch that depends on the contents of "
            f"an input of more than {SMALL} elements."
        )
        self.sources = sources


def splat(shape: Any, number: Any, dtype: DType) -> Any:
    """One number, which goes into the kernels' source and takes no memory."""
    number = float(number) if dtype.is_floating else int(number)
    return ops.expand(Scalar.of(number).astype(dtype), shape)


def constant(contents: Any, dtype: Any = None) -> Any:
    array = np.array(contents, dtype, order="C")
    data, dtype = array.tobytes(), as_dtype(array.dtype)
    if array.size and data == data[: array.itemsize] * array.size:
        return splat(array.shape, array.flat[0], dtype)
    key = (dtype, array.shape, hashlib.sha256(data).digest())
    return wrap(current_trace().capture(from_numpy(array, dtype), key))


def weight(tensor: Tensor) -> Any:
    """Every trace is given the same tensor, so all plans share one copy on the device."""
    if tensor.size == 1:
        return constant(tensor.numpy())
    return wrap(current_trace().capture(tensor, tensor))


class Folder:
    """Tells which values are constant, and evaluates them."""

    def __init__(self) -> None:
        self._is_constant: dict[Value, bool] = {}
        self._contents: dict[Value, Array] = {}

    def is_constant(self, value: Value) -> bool:
        """Ask as values are made, which keeps the recursion shallow."""
        if isinstance(value, Scalar):
            return not value.varies
        if (value := unwrap(value)) not in self._is_constant:
            node = current_trace().producers.get(value)
            self._is_constant[value] = (
                all(map(self.is_constant, node.inputs)) if node else value in _captured()
            )
        return self._is_constant[value]

    def folded(self, value: Value) -> Any:
        """`value` with no work left to do, if it is a small constant."""
        is_computed = unwrap(value) in current_trace().producers
        if is_computed and value.size <= SMALL and self.is_constant(value):
            with contextlib.suppress(Unsupported):  # A plugin's op may run only on the GPU.
                return constant(self.contents(value))
        return value

    def contents(self, value: Value) -> Array:
        if (value := unwrap(value)) not in self._contents:
            self._contents[value] = self._evaluate(value)
        return self._contents[value]

    def _evaluate(self, value: Value) -> Array:
        if isinstance(value, Scalar) and not value.varies:
            with np.errstate(all="ignore"):
                return np.asarray(value.evaluate(())).astype(value.dtype.numpy)
        captured = _captured()
        if value in captured:
            return captured[value].numpy()
        graph = Graph((), tuple(current_trace().nodes.values()), (value,)).pruned()
        sources = graph.free_values()
        if not self.is_constant(value):
            raise UnknownContents([source for source in sources if source not in captured])
        graph = Graph(tuple(sources), graph.nodes, graph.outputs)
        program = GraphProgram("constant", Traced(graph, []))
        with recording_into(None):
            (result,) = dispatch.run(program, [captured[source] for source in sources], CPU, ())
        caches.forget_programs([program])
        return np.asarray(result)


def _captured() -> dict[Value, Tensor]:
    return {each.value: each.array for each in current_trace().closure.arrays.values()}
