"""An array as the rows that run along one of its axes, which is how sorts and scans see it."""

from __future__ import annotations

from typing import NamedTuple

from oprt.backends.contract import Region
from oprt.backends.nvrtc.array_ops.sequence import LaunchSequence, Pointer
from oprt.backends.nvrtc.integers import Divisor, divisor
from oprt.errors import Unsupported
from oprt.graph.ir import Value
from oprt.layout import Axis, collapse, memory_order


class RowView(NamedTuple):
    """As in rows.cuh. Row r starts at `r // group * outer + r % group * inner`."""

    base: Pointer
    step: int = 1
    outer: int = 0
    inner: int = 0
    group: Divisor = divisor(1)

    @property
    def are_columns(self) -> bool:
        """Whether neighbouring rows are closer than neighbouring elements of one."""
        return 0 < abs(self.inner if self.group.size > 1 else self.outer) < abs(self.step)

    def reversed(self, length: int) -> RowView:
        return self._replace(base=self.base.advanced((length - 1) * self.step), step=-self.step)


def rows_of(kernel: LaunchSequence, region: Region, axis: int) -> list[RowView]:
    """For the input of the region's one node, and then for each result, with rows in one order."""
    (node,) = region.graph.nodes
    (x,) = node.inputs
    order = [each for each in memory_order(x.shape, region.layouts[x].strides) if each != axis]

    def rows(value: Value) -> RowView:
        if value not in region.layouts:
            return RowView(kernel.pointer_to(value))
        strides = region.layouts[value].strides
        loops = collapse(value.shape, [strides], order)
        if len(loops) > 2:
            reason = "its rows must lie along at most two strides"
            raise Unsupported(reason, unless_dense=region.not_contiguous())
        outer, inner, *_ = *loops, Axis(1, (0,)), Axis(1, (0,))
        steps = strides[axis], outer.strides[0], inner.strides[0]
        return RowView(kernel.pointer_to(value), *steps, divisor(inner.size))

    return list(map(rows, (x, *node.outputs)))


def new_rows(kernel: LaunchSequence, like: Pointer, count: int, length: int) -> RowView:
    """Dense rows in the workspace."""
    return RowView(kernel.reserve(like, count * length), outer=length)
