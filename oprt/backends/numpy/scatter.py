"""The kernels for indices that may repeat."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from oprt.backends.numpy.kernels import Array, ArrayKernel
from oprt.graph.ir import Value


class SumByKeyKernel(ArrayKernel):
    """It sums in 64 bits, as a running float32 sum of a million terms loses half its digits."""

    def compute(self, arrays: dict[Value, Array], scalars: Sequence[Any]) -> None:
        (node,) = self.region.graph.nodes
        values, keys, result = (arrays[value] for value in node.inputs + node.outputs)
        batch, size, width = result.shape
        rows = np.arange(batch)[:, None], keys
        # Only the rows that a key names get a sum. That of the dropped key is never read.
        is_named = np.zeros((batch, size + 1), bool)
        is_named[rows] = True
        slots = is_named.cumsum().reshape(is_named.shape) - 1
        dtype = np.float64 if node.outputs[0].dtype.is_floating else np.int64
        sums = np.zeros((slots[-1, -1] + 1, width), dtype)
        places = slots[rows][..., None] * width + np.arange(width)
        np.add.at(sums.ravel(), places.ravel(), values.astype(dtype).ravel())  # Quick only if flat.
        result[...] = 0
        kept = np.nonzero(is_named[:, :size])
        result[kept] = sums[slots[kept]]


KERNELS = {"SumByKey": SumByKeyKernel}
