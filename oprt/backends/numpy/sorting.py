"""Sorts and scans on NumPy arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from oprt.backends.numpy.kernels import Array, ArrayKernel
from oprt.graph.ir import Value


class SortKernel(ArrayKernel):
    def compute(self, arrays: dict[Value, Array], scalars: Sequence[Any]) -> None:
        (node,) = self.region.graph.nodes
        (x,), (values, positions) = node.inputs, node.outputs
        axis, kept, key_bits = map(node.argument, ("axis", "kept", "key_bits"))
        rows = arrays[x].swapaxes(axis, -1)
        is_narrow = key_bits is not None and key_bits <= 16  # NumPy then uses a radix sort.
        keys = np.asarray(rows, np.uint16 if is_narrow else x.dtype.computed_in.numpy)
        if node.argument("descending"):  # Reversed twice, ties keep their order.
            order = x.shape[axis] - 1 - np.argsort(keys[..., ::-1], kind="stable")[..., ::-1]
        else:
            order = np.argsort(keys, kind="stable")
        order = order[..., kept.start : kept.stop]
        if values in arrays:
            arrays[values].swapaxes(axis, -1)[...] = np.take_along_axis(rows, order, -1)
        if positions in arrays:
            arrays[positions].swapaxes(axis, -1)[...] = order


class ScanKernel(ArrayKernel):
    def compute(self, arrays: dict[Value, Array], scalars: Sequence[Any]) -> None:
        (node,) = self.region.graph.nodes
        axis, by, reverse = map(node.argument, ("axis", "by", "reverse"))
        flipped, dtype = (axis,) * reverse, node.outputs[0].dtype.computed_in
        x, y = (np.flip(arrays[value], flipped) for value in node.inputs + node.outputs)
        # NumPy adds one term at a time, so a float32 sum of ones would stop at 2**24.
        wide = np.float64 if by == "add" and dtype.is_floating else dtype.numpy
        y[...] = getattr(np, by).accumulate(np.asarray(x, wide), axis, wide)


KERNELS: dict[str, Any] = {"SortWithPositions": SortKernel, "Scan": ScanKernel}
