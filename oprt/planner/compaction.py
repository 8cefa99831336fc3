"""A small view that would long keep a large buffer alive is copied out of it.

Attention's gradient needs v, which is a slice of the layer that gave q and k too. Where RoPE has
replaced those two, that slice is all that the backward pass reads of it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container
from dataclasses import replace

from oprt.graph.ir import Node, Value
from oprt.graph.primitives import copy_node
from oprt.planner.buffers import LARGE, bytes_of
from oprt.planner.dataflow import Dataflow
from oprt.planner.epilogue_regions import anchors_of_a_long_wait

LEAST_SHRINKAGE = 3  # Then it frees at least as many bytes as it moves.


def compact_views(flow: Dataflow, anchors: Container[Node]) -> bool:
    """Whether it has changed the placement's nodes."""
    placement, replaced = flow.placement, dict[Node, Node]()
    copies_before: dict[Node, list[Node]] = defaultdict(list)
    for root, readers in flow.readers.items():
        is_ours = root in flow.producer and root not in flow.delivered
        if len(readers) < 2 or not is_ours or bytes_of(root) < LARGE:
            continue
        *_, previous, last = readers
        view, *others = {x for x in last.arrays if flow.root(x) is root}
        if others or last.pointwise or not 0 < LEAST_SHRINKAGE * view.size <= root.size:
            continue
        if wait := anchors_of_a_long_wait(previous, last, flow, anchors):
            copy, reader = placement.twin_of(view), replaced.get(last, last)
            # Just before an anchor, it cuts no epilogue short.
            copies_before[wait[0]].append(copy_node(view, copy, last.origin))
            replaced[last] = _reading(reader, view, copy)
    if replaced:
        placement.nodes = [
            each
            for node in placement.nodes
            for each in (*copies_before.get(node, ()), replaced.get(node, node))
        ]
    return bool(replaced)


def _reading(node: Node, old: Value, new: Value) -> Node:
    return replace(node, inputs=tuple(new if x is old else x for x in node.inputs))
