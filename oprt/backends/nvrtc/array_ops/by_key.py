"""What the kernels that reduce by key share."""

from typing import Any, NamedTuple, Self

import numpy as np

from oprt.backends.contract import Region
from oprt.backends.nvrtc.array_ops.sequence import LaunchSequence, Pointer
from oprt.errors import Unsupported
from oprt.graph.ir import Value
from oprt.graph.registry import builtins
from oprt.layout import FULL_ALIGNMENT, Strides, alignment_of, broadcast_strides, dense_strides
from oprt.specs import DeviceInfo


class Matrices(NamedTuple):
    base: Pointer
    batch_stride: int
    row_stride: int
    column_stride: int

    def type_for(self, width: int, alignment: int = FULL_ALIGNMENT) -> str:
        """In C++, for threads that take `width` columns each."""
        base, *outer, step = self
        aligned = alignment_of(alignment, *(stride * base.itemsize for stride in outer))
        piece = min(width, aligned // base.itemsize) if step == 1 else 1
        return f"Matrices<{base.type}, {width}, {max(piece, 1)}>"

    def in_groups(self, width: int) -> Self:
        """Each `width` batches, of one column, as the columns of one."""
        stride = self.batch_stride
        return self._replace(batch_stride=stride * width, column_stride=stride)


class KeyedKernel(LaunchSequence):
    """Its operands are the values [batch, count, width], the keys, and the result."""

    def __init__(self, region: Region, device: DeviceInfo, header: str) -> None:
        super().__init__(region, device, header)
        (self.node,) = region.graph.nodes
        self.region, (self.result,) = region, self.node.outputs
        self.values, self.keys = self.node.inputs[:2]
        self.batch, self.count, self.width = self.values.shape
        self.size, self.reduction = map(self.node.argument, ("size", "reduction"))
        dtype = self.result.dtype.computed_in
        reduction: Any = builtins[self.reduction]
        start = np.array(reduction.start(dtype), dtype.numpy)
        self.total = Pointer(dtype, dtype.itemsize)
        self.start_bits = int.from_bytes(start.tobytes(), "little")

    def require_contiguous(self, *values: Value) -> None:
        if awkward := [value for value in self.region.not_contiguous() if value in values]:
            raise Unsupported("it needs row-major arrays", unless_dense=awkward)

    def strides(self, value: Value) -> Strides:
        return broadcast_strides(value.shape, self.region.layouts[value].strides, value.ndim)

    def matrices(self, value: Value) -> Matrices:
        return Matrices(self.pointer_to(value), *self.strides(value))

    def reserve_totals(self, batch: int, rows: int, width: int) -> Matrices:
        base = self.reserve(self.total, batch * rows * width)
        return Matrices(base, *dense_strides((batch, rows, width)))

    def values_type(self, values: Matrices, width: int) -> str:
        return values.type_for(width, self.region.layouts[self.values].alignment)

    def totals_type(self, width: int) -> str:
        return f"Totals<{self.reduction}, {self.total.type}, {width}>"
