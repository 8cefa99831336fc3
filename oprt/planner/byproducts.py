"""The values that a matmul's or a pool's kernel can work out at no cost, beside its own work."""

import math
from collections import defaultdict

from oprt.graph.indexing import is_fetch
from oprt.graph.ir import Graph, Node, Value
from oprt.graph.primitives import Reduction


def epilogue_values(graph: Graph) -> dict[Value, Node]:
    """Those that a matmul, or the like, could work out and store at no cost, with that node."""
    found: dict[Value, Node] = {}
    reduced: set[Value] = set()
    for node in graph.nodes:
        if node.op.takes_epilogue:
            found.update(dict.fromkeys(node.outputs, node))
        elif isinstance(node.op, Reduction) or (
            node.pointwise and not reduced.isdisjoint(node.arrays)
        ):
            reduced.update(node.outputs)
        elif node.pointwise and (matmul := next(filter(None, map(found.get, node.arrays)), None)):
            found.update(dict.fromkeys(node.outputs, matmul))
    for node in filter(_widens, graph.nodes):
        found.pop(node.outputs[0], None)
    return found


def pooled_values(graph: Graph) -> set[Value]:
    """Those that only windows with no overlap read. Their kernel is as good as an epilogue."""
    if not any(map(is_fetch, graph.nodes)):
        return set()
    reads: dict[Value, float] = defaultdict(float, dict.fromkeys(graph.outputs, math.inf))
    pooled = set[Value]()
    for node in reversed(graph.nodes):
        y = node.outputs[0]
        if is_pooled := node.pointwise and len(node.outputs) == 1 and reads[y] <= y.size:
            pooled.add(y)
        for x in node.arrays:
            reads[x] += y.size if is_fetch(node) else 0 if is_pooled else math.inf
    return pooled


def is_sure_to_take(anchor: Node, node: Node) -> bool:
    """Matmuls of wider factors come from libraries, which take little more than a bias.

    So do many convolutions, and some take nothing.
    """
    if anchor.op.is_convolution:
        return anchor is node
    return anchor is node or anchor.inputs[0].dtype.is_half or anchor.outputs[0] in node.inputs


def _widens(node: Node) -> bool:
    """Whether it is a cast to a wider float, which is better done where it is read."""
    if not (node.op.only_converts and node.pointwise and len(node.arrays) == 1):
        return False
    narrow, wide = node.arrays[0].dtype, node.outputs[0].dtype
    return narrow.is_floating and wide.is_floating and narrow.itemsize < wide.itemsize
