"""Gather and its gradient."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from oprt.backends.numpy.arrays import Array, ArrayKernel
from oprt.graph.ir import Value


class IndexingKernel(ArrayKernel):
    def compute(self, arrays: dict[Value, Array], scalars: Sequence[Any]) -> None:
        (node,) = self.region.graph.nodes
        source, indices, result = (arrays[value] for value in node.inputs + node.outputs)
        size = (source if node.builtin == "Take" else result).shape[2]
        batch, at = np.nonzero((indices >= -size) & (indices < size))
        in_table: Any = (batch, slice(None), indices[batch, at])
        in_rows = (batch, slice(None), at)
        if node.builtin == "Take":
            result[...] = np.nan if node.outputs[0].dtype.is_floating else 0
            result[in_rows] = source[in_table]
        else:
            sums = np.zeros(result.shape, node.outputs[0].dtype.computed_in.numpy)
            np.add.at(sums, in_table, source[in_rows].astype(sums.dtype))
            result[...] = sums
