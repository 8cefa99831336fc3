"""Which of a forward pass's values to keep for the backward pass, and which to work out again.

Each choice has a price in bytes, moved or kept, and a minimum cut finds the cheapest set. So a norm
keeps its input and its rows' statistics, and a matmul its operands, but nothing keeps a mask.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Collection, Hashable, Iterable, Sequence

from oprt.graph.indexing import Gather, Iota
from oprt.graph.ir import Graph, Node, Value
from oprt.graph.primitives import Concatenation, Reduction, Reshaping, View
from oprt.graph.tracing import Environment, Values
from oprt.transforms.min_cut import source_side

# For each byte of a value. The backward pass reads it. It may also have to be kept, and written.
AT_HAND, KEPT, WRITTEN_AND_KEPT = 1, 2, 3
# For each byte of a value that is recomputed into memory: its operand is read, and it is written
# and read.
STORED_AGAIN = 3


def worth_saving(
    forward: Graph,
    read: Collection[Value],
    from_memory: Collection[Value],
    at_hand: Collection[Value],
) -> Values:
    """The values from which the backward pass gets those that it has to `read`.

    Kernels that fuse with nothing read some `from_memory`. Those `at_hand` take no further memory.
    """
    prices, sink = _Prices(forward, from_memory, at_hand), object()
    makers: dict[Value, Hashable] = dict.fromkeys(forward.inputs, sink)
    makers.update(forward.producers)
    capacities: dict[tuple[Hashable, Hashable], float] = {
        (value, maker): prices.of_saving(value) for value, maker in makers.items()
    }
    for node in forward.nodes:
        capacities[node, sink] = prices.of_recomputing(node)
        capacities.update({(node, value): math.inf for value in node.arrays})
    needed = source_side(capacities, filter(read.__contains__, makers), sink)
    return tuple(x for x, maker in makers.items() if x in needed and maker not in needed)


def is_costly(node: Node) -> bool:
    """Whether it is never recomputed."""
    inside = node.body.nodes if node.body and not node.pointwise else ()
    return node.op.is_worth_saving or any(map(is_costly, inside))


def read_from_memory(nodes: Sequence[Node]) -> set[Value]:
    """What the nodes that fuse with nothing read, and what that is a view of."""
    found: set[Value] = set()
    for node in reversed(nodes):
        if not _fuses(node) or (isinstance(node.op, View) and node.outputs[0] in found):
            found.update(node.arrays)
    return found


def _written_anyway(nodes: Sequence[Node]) -> set[Value]:
    """What the nodes that fuse with nothing write: a matmul, before or after a bias or a skip."""
    found: set[Value] = set()
    for node in nodes:
        is_added = node.builtin == "Add" or isinstance(node.op, Reshaping)
        if not _fuses(node) or (is_added and not found.isdisjoint(node.arrays)):
            found.update(node.outputs)
    return found


def _fuses(node: Node) -> bool:
    return node.pointwise or isinstance(node.op, View | Reduction | Iota | Gather | Concatenation)


def _bytes(values: Iterable[Value]) -> int:
    return sum(max(value.size, 1) * value.dtype.itemsize for value in values)


class _Prices:
    def __init__(
        self, forward: Graph, from_memory: Collection[Value], at_hand: Collection[Value]
    ) -> None:
        self._at_hand, self._bases = at_hand, Environment()
        self._free: set[Value] = set()  # To work out again, and so never saved.
        for node in forward.nodes:
            if isinstance(node.op, View):
                self._bases[node.outputs[0]] = self._bases[node.inputs[0]]
            if self._reads_next_to_nothing(node):
                self._free.update(node.outputs)
        skipping = self._skipping_a_kernel(forward.nodes)
        self._stored_again = skipping.union(self._bases.of(from_memory))
        self._stored = skipping | read_from_memory(forward.nodes) | _written_anyway(forward.nodes)
        # The memory of an input or an output is not the forward pass's to keep.
        self._stored.difference_update(self._bases.of((*forward.inputs, *forward.outputs)))

    def of_saving(self, value: Value) -> float:
        base = self._bases[value]
        if value in self._at_hand:
            return AT_HAND * _bytes([value])
        if value in self._free or base in self._at_hand:
            return math.inf
        is_stored = base in self._stored and value.size == base.size
        return (KEPT if is_stored else WRITTEN_AND_KEPT) * _bytes([value])

    def of_recomputing(self, node: Node) -> float:
        """Beyond having its operands."""
        if is_costly(node):
            return math.inf
        if node.outputs[0] in self._free:
            return 0
        stored = [y for y in node.outputs if y in self._stored_again or not _fuses(node)]
        swept = node.arrays if isinstance(node.op, Reduction) else ()
        return STORED_AGAIN * _bytes(stored) + _bytes(swept)

    def _reads_next_to_nothing(self, node: Node) -> bool:
        """As for a mask, which comes from positions, a key or smaller arrays."""
        if not (node.pointwise or isinstance(node.op, View | Iota)):
            return False
        size = node.outputs[0].size
        # A weak value would come back as an ordinary array, which promotes otherwise.
        return node.outputs[0].weak or all(x in self._free or x.size < size for x in node.arrays)

    def _skipping_a_kernel(self, nodes: Sequence[Node]) -> set[Value]:
        """The values that are read both before and after a matmul, as a residual stream is.

        Recomputing one would reach back through all earlier layers. That leaves out a formula of
        one layer's result, such as the activation that squeeze-and-excite pools and then scales.
        """
        depths: dict[Value, int] = collections.defaultdict(int)
        read_at: dict[Value, set[int]] = collections.defaultdict(set)
        layers: dict[Value, Value] = {}  # The result that each such formula starts from.
        for node in nodes:
            depth = max((depths[x] for x in node.arrays), default=0)
            depths.update(dict.fromkeys(node.outputs, depth + (not _fuses(node))))
            for x in () if isinstance(node.op, View) else node.arrays:
                read_at[self._bases[x]].add(depth)
            result = node.outputs[0]
            if not _fuses(node):
                layers[result] = result
            elif node.pointwise:
                full = {layers.get(x) for x in node.arrays if x.size == result.size}
                if len(full) == 1 and (layer := full.pop()) is not None:
                    layers[result] = layer
        return {x for x, found in read_at.items() if len(found) > 1 and layers.get(x, x) is x}
