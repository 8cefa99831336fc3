"""The nodes of one kernel, and which reductions such a kernel can do together."""

from __future__ import annotations

import math
from collections.abc import Iterable

from oprt.graph.indexing import LOAD, WRITE, is_elementwise
from oprt.graph.ir import Node, Value
from oprt.graph.primitives import Reduction
from oprt.layout import Shape
from oprt.planner.inlining import is_written_in_one_loop

MAX_ROW_SWEPT_TWICE = 2**18  # A longer row is better split over many blocks, in two kernels.
MAX_ROW_CROSSED = 2**15  # Beside its rows, a kernel can also sum down this many columns.

Axes = tuple[int, ...]


class Group:
    """Nodes for one kernel. `shape` is their index space, or None if nothing may join them.

    It works `masks` out for itself, whether or not another kernel does too.
    """

    def __init__(
        self,
        nodes: list[Node],
        position: int,
        shape: Shape | None = None,
        masks: Iterable[Node] = (),
    ) -> None:
        self.position, self.shape, self.masks = position, shape, set(masks)
        self.nodes: set[Node] = set()
        self.reduced_axes: set[Axes] = set()
        self.inputs: set[Value] = set()
        self.results: set[Value] = set()
        self.primitives = self.exports = self.loads = 0
        self.revisits_columns = False  # It uses the totals of axes that are not the last ones.
        self.is_closed = False  # It ends in a write to part of an array, so only producers join.
        self.add([*nodes, *self.masks])
        self.backend = nodes[0].origin.backend

    def add(self, nodes: Iterable[Node]) -> None:
        for node in set(nodes) - self.nodes:
            self.nodes.add(node)
            self.primitives += node.primitives
            self.loads += node.op is LOAD
            self.results.update(node.outputs)
            self.inputs.difference_update(node.outputs)
            self.inputs.update(value for value in node.arrays if value not in self.results)
            if isinstance(node.op, Reduction):
                self.reduced_axes.add(node.attributes["axis"])

    @property
    def total_shapes(self) -> list[Shape]:
        return [_total_shape(self.shape or (), axes) for axes in self.reduced_axes]


def _total_shape(shape: Shape, axes: Axes) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def reduces_rows(shape: Shape, axes: Axes, longest: int) -> bool:
    """Whether the axes are the last ones, which a block can revisit once it has their totals."""
    length = math.prod(shape[axis] for axis in axes)
    return length == math.prod(shape[axes[0] :]) and length <= longest


def has_rows(group: Group) -> bool:
    shape = group.shape or ()
    return all(reduces_rows(shape, axes, MAX_ROW_SWEPT_TWICE) for axes in group.reduced_axes)


def can_reduce_together(shape: Shape, reduced_axes: set[Axes]) -> bool:
    if len(reduced_axes) != 2:
        return len(reduced_axes) < 2
    columns, rows = sorted(reduced_axes)
    every_axis = tuple(axis for axis, size in enumerate(shape) if size > 1)
    return columns + rows == every_axis and reduces_rows(shape, rows, MAX_ROW_CROSSED)


def uses_columns(target: Group, group: Group) -> bool:
    """Whether the group's sweep needs totals of the target that are not those of rows."""
    shape = target.shape or ()
    columns = [a for a in target.reduced_axes if not reduces_rows(shape, a, MAX_ROW_SWEPT_TWICE)]
    totals = {_total_shape(shape, axes) for axes in columns}
    return group.shape == shape and any(v.shape in totals for v in group.inputs & target.results)


def index_space(node: Node) -> Shape | None:
    if is_elementwise(node):
        return node.outputs[0].shape
    if isinstance(node.op, Reduction) or is_written_in_one_loop(node):
        return node.inputs[0].shape
    return node.attributes["shape"] if node.op is WRITE else None


def indexes_by_totals(target: Group, group: Group) -> bool:
    """A kernel may start all its loads before it reduces."""
    if not target.reduced_axes or not any(node.op is LOAD for node in group.nodes):
        return False
    producers = {value: node for node in target.nodes | group.nodes for value in node.outputs}
    pending = [x for node in group.nodes if node.op is LOAD for x in node.inputs]
    while pending:
        if node := producers.pop(pending.pop(), None):
            if isinstance(node.op, Reduction):
                return True
            pending += node.inputs
    return False
