"""The nodes of one kernel, and which reductions such a kernel can do together."""

from __future__ import annotations

import math
from collections.abc import Iterable

from oprt.graph.indexing import LOAD, WRITE, is_elementwise
from oprt.graph.ir import Node, Value
from oprt.graph.primitives import Moment, Reduction
from oprt.layout import Shape, memory_order, padded
from oprt.planner.dataflow import Dataflow
from oprt.planner.inlining import is_written_in_one_loop

MAX_ROW_SWEPT_TWICE = 2**18  # A longer row is better split over many blocks, in two kernels.
MAX_ROW_CROSSED = 2**15  # Beside its rows, a kernel can also sum down this many columns.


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
        self.points = math.prod(shape or ())
        self.nodes: set[Node] = set()
        self.reductions: list[Node] = []
        self.total_shapes: set[Shape] = set()
        self.inputs: set[Value] = set()
        self.results: set[Value] = set()
        self.primitives = self.exports = self.loads = 0
        self.revisits_columns = False  # It uses totals that are not those of rows.
        self.is_closed = False  # It ends in a write to part of an array, so only producers join.
        self.add([*nodes, *self.masks])
        self.backend = nodes[0].origin.backend

    def add(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node in self.nodes:
                continue
            self.nodes.add(node)
            self.primitives += node.primitives
            self.loads += node.op is LOAD
            self.results.update(node.outputs)
            self.inputs.update(node.arrays)
            if isinstance(node.op, Reduction):
                self.reductions.append(node)
                self.total_shapes.add(node.outputs[0].shape)
        self.inputs -= self.results


def terms_of(reduction: Node) -> int:
    return reduction.inputs[0].size // reduction.outputs[0].size


def holds_rows(flow: Dataflow, reduction: Node, longest: int = MAX_ROW_SWEPT_TWICE) -> bool:
    """Whether a block can revisit the terms once it has their total."""
    return terms_of(reduction) <= longest and flow.reduces_rows(reduction)


def has_rows(flow: Dataflow, group: Group) -> bool:
    return all(holds_rows(flow, node) for node in group.reductions)


def can_reduce_together(flow: Dataflow, group: Group, others: list[Node]) -> bool:
    """Over the same axes, or along rows and down the columns that cross them."""
    reductions = group.reductions + others
    if len(axes := {node.attributes["axis"] for node in reductions}) != 2:
        return len(axes) < 2
    columns, rows = sorted(axes)
    every_axis = [axis for axis, size in enumerate(group.shape or ()) if size > 1]
    return sorted(columns + rows) == every_axis and all(
        not isinstance(node.op, Moment)
        and (
            holds_rows(flow, node, MAX_ROW_CROSSED)
            if node.attributes["axis"] == rows
            else not flow.reduces_rows(node)
        )
        for node in reductions
    )


def uses_columns(flow: Dataflow, target: Group, group: Group) -> bool:
    """Whether the group's sweep needs totals of the target that are not those of rows."""
    totals = {n.outputs[0].shape for n in target.reductions if not holds_rows(flow, n)}
    return group.shape == target.shape and any(
        v.shape in totals for v in group.inputs & target.results
    )


def size_along_rows(flow: Dataflow, group: Group, operand: Value) -> int:
    """Along the axis that is innermost in the group's arrays."""
    shape = group.shape or ()
    if not shape or operand.ndim > len(shape):
        return 1
    full = (flow.placement.places[x].strides for x in group.inputs if x.shape == shape)
    order = memory_order(shape, max(full, default=(0,) * len(shape)))
    return padded(operand.shape, len(shape))[order[-1]]


def index_space(node: Node) -> Shape | None:
    if is_elementwise(node):
        return node.outputs[0].shape
    if isinstance(node.op, Reduction) or is_written_in_one_loop(node):
        return node.inputs[0].shape
    return node.attributes["shape"] if node.op is WRITE else None


def indexes_by_totals(target: Group, group: Group) -> bool:
    """A kernel may start all its loads before it reduces."""
    if not target.reductions or not any(node.op is LOAD for node in group.nodes):
        return False
    producers = {value: node for node in target.nodes | group.nodes for value in node.outputs}
    pending = [x for node in group.nodes if node.op is LOAD for x in node.inputs]
    while pending:
        if node := producers.pop(pending.pop(), None):
            if isinstance(node.op, Reduction):
                return True
            pending += node.inputs
    return False
