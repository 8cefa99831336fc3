"""Matrix products through NumPy's BLAS."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from oprt.backends.contract import Region
from oprt.backends.numpy.arrays import Array, ArrayKernel
from oprt.errors import Unsupported
from oprt.graph.ir import Value


class MatMulKernel(ArrayKernel):
    """A product and one addition, so that a 16-bit result is rounded once, after its bias."""

    def __init__(self, region: Region) -> None:
        super().__init__(region)
        self._product, *tail = region.graph.nodes
        self._addends = [
            v for node in tail for v in node.inputs if v is not self._product.outputs[0]
        ]
        is_bias = [node.builtin for node in tail] == ["Add"] and len(tail[0].arrays) == 2
        if tail and not (is_bias and len(self._addends) == len(region.graph.outputs) == 1):
            raise Unsupported("NumPy fuses only a bias into a product")

    def compute(self, arrays: dict[Value, Array], scalars: Sequence[Any]) -> None:
        (output,) = self.region.graph.outputs
        dtype = self._product.outputs[0].dtype.computed_in.numpy
        a, b = (np.asarray(arrays[value], dtype) for value in self._product.inputs)
        result = np.matmul(a, b, out=arrays[output] if arrays[output].dtype == dtype else None)
        for addend in self._addends:
            sum_dtype = output.dtype.computed_in.numpy
            result = result.astype(sum_dtype, copy=False)
            result += np.asarray(arrays[addend], sum_dtype)
        if result is not arrays[output]:
            arrays[output][...] = result
