"""Finds the work that costs nothing at the end of a reduction's kernel, such as a mean's division.

Moved to a kernel that broadcasts its result, it would be done again for each element.
"""

from collections.abc import Callable, Iterable

from oprt.graph.ir import Node, Value
from oprt.graph.primitives import Reduction

WIDE_BROADCAST = 16
FEW_POINTS = 2**16  # A kernel of fewer takes no longer for the work that it repeats.


def work_on_totals(nodes: Iterable[Node], base: Callable[[Value], Value]) -> dict[Value, Node]:
    """Each such value, with the reduction that is the last thing it waits for."""
    found: dict[Value, Node] = {}
    waits_for: dict[Value, int] = {}  # The place of a node that is not pointwise.
    for at, node in enumerate(nodes):
        last, result = at, node.outputs[0]
        if isinstance(node.op, Reduction):
            found[result] = node
        elif not found:
            continue
        elif node.pointwise:
            last = max([-1] + [waits_for.get(base(x), -1) for x in node.arrays])
            for x in node.arrays:
                if x in found and waits_for[x] == last and x.shape == result.shape:
                    found.update(dict.fromkeys(node.outputs, found[x]))
        for y in node.outputs:
            waits_for[y] = last
    return found


def is_widely_broadcast(value: Value, points: int) -> bool:
    return points >= max(WIDE_BROADCAST * value.size, FEW_POINTS)
