"""Kernels on NumPy arrays: their base class, and those that are one call of NumPy."""

import abc
from collections.abc import Sequence
from typing import Any

import numpy as np

from oprt.backends.contract import Kernel, Region
from oprt.errors import Unsupported
from oprt.graph.ir import Value

Array = np.ndarray[Any, Any]


class ArrayKernel(Kernel):
    def __init__(self, region: Region) -> None:
        self.region = region

    def launch(
        self,
        inputs: Sequence[int],
        outputs: Sequence[int],
        scalars: Sequence[Any],
        workspace: int,
        stream: Any,
    ) -> None:
        arrays = dict(self.region.arrays(inputs, outputs, stream))
        with np.errstate(all="ignore"):  # Infinities and NaN are results here, as on a GPU.
            self.compute(arrays, scalars)

    @abc.abstractmethod
    def compute(self, arrays: dict[Value, Array], scalars: Sequence[Any]) -> None: ...


class MatMulKernel(ArrayKernel):
    """A matmul and one addition, so that a 16-bit result is rounded once, after its bias."""

    def __init__(self, region: Region) -> None:
        super().__init__(region)
        self._matmul, *epilogue = region.graph.nodes
        self._addends = [
            v for node in epilogue for v in node.inputs if v is not self._matmul.outputs[0]
        ]
        is_bias = [node.builtin for node in epilogue] == ["Add"] and len(epilogue[0].arrays) == 2
        if epilogue and not (is_bias and len(self._addends) == len(region.graph.outputs) == 1):
            raise Unsupported("NumPy fuses only a bias into a matmul")

    def compute(self, arrays: dict[Value, Array], scalars: Sequence[Any]) -> None:
        (output,) = self.region.graph.outputs
        dtype = self._matmul.outputs[0].dtype.computed_in.numpy
        a, b = (np.asarray(arrays[value], dtype) for value in self._matmul.inputs)
        result = np.matmul(a, b, out=arrays[output] if arrays[output].dtype == dtype else None)
        for addend in self._addends:
            sum_dtype = output.dtype.computed_in.numpy
            result = result.astype(sum_dtype, copy=False)
            result += np.asarray(arrays[addend], sum_dtype)
        if result is not arrays[output]:
            arrays[output][...] = result
