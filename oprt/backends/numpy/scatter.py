"""The kernels for reductions by key."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from oprt.backends.numpy.kernels import Array, ArrayKernel
from oprt.graph.ir import Node, Value
from oprt.graph.registry import builtins


def _reduce_by_key(node: Node, values: Array, keys: Array, result: Array) -> None:
    """A key that is the number of the result's rows is dropped.

    It works in 64 bits, as a running float32 sum of a million terms loses half its digits.
    """
    reduction: Any = builtins[node.argument("reduction")]
    (batch, size, width), dtype = result.shape, node.outputs[0].dtype
    rows = np.arange(batch)[:, None], keys
    # Only the rows that a key names get a total. That of the dropped key is never read.
    is_named = np.zeros((batch, size + 1), bool)
    is_named[rows] = True
    slots = is_named.cumsum().reshape(is_named.shape) - 1
    wide, start = np.float64 if dtype.is_floating else np.int64, reduction.start(dtype)
    totals = np.full((slots[-1, -1] + 1, width), start, wide)
    places = slots[rows][..., None] * width + np.arange(width)
    # It is quick only on flat arrays.
    reduction.ufunc.at(totals.ravel(), places.ravel(), values.astype(wide).ravel())
    result[...] = start
    kept = np.nonzero(is_named[:, :size])
    result[kept] = totals[slots[kept]]


class ReduceByKeyKernel(ArrayKernel):
    def compute(self, arrays: dict[Value, Array], scalars: Sequence[Any]) -> None:
        (node,) = self.region.graph.nodes
        values, keys, result = (arrays[value] for value in node.inputs + node.outputs)
        size = node.argument("size")
        keys = np.where((keys >= -size) & (keys < size), keys % size, size)
        _reduce_by_key(node, values, keys, result)


class ReduceRunsKernel(ArrayKernel):
    def compute(self, arrays: dict[Value, Array], scalars: Sequence[Any]) -> None:
        (node,) = self.region.graph.nodes
        values, keys, positions, result = (arrays[value] for value in node.inputs + node.outputs)
        if node.argument("compact"):
            count = keys.shape[1]
            starts = np.where(np.diff(keys, prepend=-1) > 0, np.arange(count), 0)
            firsts = np.take_along_axis(positions, np.maximum.accumulate(starts, 1), 1)
            keys = np.where(keys < node.argument("size"), firsts, count)
        unsorted = np.empty_like(keys)
        np.put_along_axis(unsorted, positions, keys, 1)
        _reduce_by_key(node, values, unsorted, result)


KERNELS = {"ReduceByKey": ReduceByKeyKernel, "ReduceRuns": ReduceRunsKernel}
