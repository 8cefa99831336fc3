"""The addresses that a kernel is launched on, seen as arrays."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from oprt.arrays.tensor import Tensor
from oprt.caching import BoundedCache
from oprt.graph.ir import Graph, Value
from oprt.layout import Layout
from oprt.specs import ArraySpec, numpy_view


class _Operand(Tensor):
    """A plugin gets the same one at many calls, and sizes its launch by these at each."""

    @functools.cached_property
    def size(self) -> int:
        return super().size

    @functools.cached_property
    def dtype(self) -> np.dtype[Any]:
        return super().dtype


class OperandViews:
    def __init__(self, graph: Graph, layouts: Mapping[Value, Layout]) -> None:
        self._operands = [
            (value, layouts[value], at >= len(graph.inputs))
            for at, value in enumerate(graph.inputs + graph.outputs)
        ]
        # A loop takes turns among a few addresses. Given the same tensors again, a CudaKernel
        # repeats a launch that it has already checked and packed.
        self._recent: BoundedCache[Any, dict[Value, Any]] = BoundedCache(16)

    def at(self, addresses: tuple[int, ...], stream: Any) -> dict[Value, Any]:
        key = (addresses, stream)
        return self._recent.get(key) or self._recent.add(key, self._views(addresses, stream))

    def _views(self, addresses: tuple[int, ...], stream: Any) -> dict[Value, Any]:
        views: dict[Value, Any] = {}
        for address, (value, layout, is_output) in zip(addresses, self._operands, strict=True):
            form = value.shape, value.dtype, layout.strides
            if stream is None:
                views[value] = numpy_view(address, ArraySpec(*form, "cpu"))
            else:
                spec = ArraySpec(*form, stream.gpu.name, layout.alignment, is_output)
                views[value] = _Operand(address, spec, None, stream)
        return views
