"""An inline activation is worked out again for its gradient, and its intermediates are not kept.

Where both passes are one graph, the gradient reads values from the middle of the formula. The
forward matmul's epilogue would have to store them all, and the backward one to load them.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

from oprt.graph.ir import Node, Value
from oprt.planner.dataflow import Dataflow

MAX_FORMULA = 32  # Nodes.


def rematerialize(flow: Dataflow, anchors: Container[Node]) -> dict[Value, Value]:
    """Changes the placement's nodes, and gives each value that is repeated, with its copy."""
    placement, nodes = flow.placement, list[Node]()
    lengths: dict[Value, int] = {}  # Of the formula so far, for each pre-activation.
    sources: dict[Value, Value] = {}  # The pre-activation that each value depends on alone.
    gates: dict[Value, list[Value]] = {}  # For a product such as act(h) * u, the pre-activations.
    consumed: set[Value] = set()  # Those whose activation has gone into the next anchor.
    copies: dict[Value, Value] = {}

    def again(value: Value) -> Value:
        if value in sources and value not in copies:
            node, copy = flow.producer[value], placement.twin_of(value)
            nodes.append(replace(node, inputs=tuple(map(again, node.inputs)), outputs=(copy,)))
            copies[value] = copy
        return copies.get(value, value)

    def is_late(value: Value) -> bool:
        return sources.get(value) in consumed and not flow.is_stored_anyway(value)

    for node in placement.nodes:
        result = node.outputs[0]
        if node in anchors:
            for x in map(flow.root, node.arrays):
                consumed.update([sources[x]] if x in sources else gates.get(x, ()))
            lengths[result] = 0
        elif node.pointwise and not node.origin.backend:
            if consumed and any(map(is_late, node.arrays)):
                node = replace(
                    node, inputs=tuple(again(x) if is_late(x) else x for x in node.inputs)
                )
            elif (
                len(read := {sources.get(x, x) for x in node.arrays if x.size == result.size}) == 1
            ):
                (source,) = read
                is_open = lengths.get(source, MAX_FORMULA) < MAX_FORMULA and source not in consumed
                if is_open and len(node.outputs) == 1 and source not in flow.overwriter:
                    if flow.readers[source] == [node]:  # As a bias is.
                        lengths[result] = 0
                    else:
                        sources[result] = source
                        lengths[source] += 1
            else:
                gates[result] = [sources[x] for x in node.arrays if x in sources]
        nodes.append(node)
    placement.nodes = nodes
    if copies:
        placement.drop_unread()
    return copies
