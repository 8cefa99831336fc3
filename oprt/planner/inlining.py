"""Which values are worked out where they are read, though that is at other positions.

In `(x * 2)[1:] + y` the product is not stored: the sum's kernel multiplies `x[1:]`. A value is
inlined like that unless it must be in memory anyway, or that would repeat too much work.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Hashable
from typing import NamedTuple

from oprt.affine import Affine, identity
from oprt.graph.indexing import Gather, Iota, Scatter, Update, is_fetch, positions_read
from oprt.graph.ir import Graph, Node, Scalar, Value
from oprt.graph.op import MAX_OPERANDS, MAX_PRIMITIVES
from oprt.graph.primitives import Concatenation, Pointwise, Reduction, View
from oprt.planner.assembly import assemblies
from oprt.planner.byproducts import epilogue_values, is_sure_to_take, pooled_values
from oprt.planner.totals import is_widely_broadcast, work_on_totals

MAX_COPIES = 17  # Of one value's formula: enough for a 4 x 4 window, and a norm's statistics.
# So many copies are likely to be a window's taps, and to share one kernel. They must leave it some
# operands, and some primitives both for each tap and for what follows.
WINDOW_COPIES, SPARE_OPERANDS, TAP_PRIMITIVES, SPARE_PRIMITIVES = 4, 3, 6, 32
MAX_DEPTH = 96  # Of nodes between a kernel's result and an inlined value.
MAX_BRANCHES = 8  # Parts of a concatenation, or updates in a row, among which a kernel selects.
# In instructions for each element: a load, and the repeated work that a store would be worth.
LOAD_COST, STORE_COST = 8, 40
BRANCHING_COST = 40  # Of a function such as the sine.
LITERAL_DIVISION_COST = 6  # Of integers, which the compiler does by multiplying.


class _Use(NamedTuple):
    """One evaluation of a value's formula, at each of so many points of some kernel."""

    points: int
    depth: int
    place: int  # In the graph, of the node that it is for.


Uses = dict[Hashable, _Use]  # By the path of views and the like from the kernel's own positions.
_DIRECT: Hashable = ()


class Inlining:
    """`inlined` values have no memory. `selected` nodes choose among their parts by position."""

    def __init__(self, graph: Graph, donated: Collection[Value]) -> None:
        self.inlined: set[Value] = set()
        self.selected: set[Node] = set()
        self.positions_read: dict[Node, tuple[Affine, ...]] = {}
        self._producers = graph.producers
        self._read_only = set(graph.inputs).difference(donated)
        self._returned = set(graph.outputs)
        self._in_memory = set(graph.outputs)
        self._places = {node: at for at, node in enumerate(graph.nodes)}
        self._next_write: dict[Value, int] = {}  # Its place, for each array that is written to.
        self._costs: dict[Value, int] = {}  # Of each value that could be inlined.
        self._updates: dict[Value, int] = defaultdict(int)  # How many in a row gave it.
        self._uses: dict[Value, Uses] = defaultdict(dict)
        self._fetches: dict[Value, Node] = {}  # One of the taps that read each value.
        self._assembled = assemblies(graph)
        self._in_memory.update(part for node in self._assembled for part in node.inputs)
        self._on_totals = work_on_totals(graph.nodes, self._base)
        epilogues, pooled = epilogue_values(graph), pooled_values(graph)
        for node in graph.nodes:
            anchor = epilogues.get(node.outputs[0])
            if node.outputs[0] in pooled or not (anchor and is_sure_to_take(anchor, node)):
                self._assess(node)
        for node in reversed(graph.nodes):
            self._decide(node)
        for node in graph.nodes:
            self._settle(node)

    def _base(self, value: Value) -> Value:
        while (node := self._producers.get(value)) and isinstance(node.op, View):
            value = node.inputs[0]
        return value

    def _is_iota(self, value: Value) -> bool:
        """Or a view of one. It is no work of its own that a named backend could be asked for."""
        producer = self._producers.get(self._base(value))
        return producer is not None and isinstance(producer.op, Iota)

    def _assess(self, node: Node) -> None:
        """Give it a cost, if its formula could be evaluated at any position."""
        op, result = node.op, node.outputs[0]
        if not result.size or (node.origin.backend and not self._is_iota(result)):
            return
        if isinstance(op, View):
            x = node.inputs[0]
            if x in self._costs or self._producers.get(x) in self.positions_read:
                axes = positions_read(node)
                is_opaque = (result.shape, axes) == (x.shape, identity(result.shape))
                if axes is not None and not is_opaque:
                    self.positions_read[node] = axes
            return
        if isinstance(op, Update):
            self._updates[result] = self._updates[node.inputs[0]] + 1
        if self._may_select(node):
            self.selected.add(node)
        if node.pointwise or node in self.selected or isinstance(op, Gather | Iota):
            # What is broadcast, such as a row's total, costs little for each element.
            full = {x for x in node.arrays if x.shape == result.shape or not node.pointwise}
            cost = instructions_of(node) + sum(self._costs.get(x, LOAD_COST) for x in full)
            self._costs.update(dict.fromkeys(node.outputs, min(cost, 2**20)))

    def _may_select(self, node: Node) -> bool:
        if isinstance(node.op, Concatenation):
            return len(node.inputs) <= MAX_BRANCHES and node not in self._assembled
        if not isinstance(node.op, Update):
            return False
        x, base = node.inputs[0], self._base(node.inputs[0])
        is_computed_here = base in self._costs or isinstance(base, Scalar)
        is_recent = self._updates[x] < MAX_BRANCHES
        return _covers_most(node) or base in self._read_only or (is_computed_here and is_recent)

    def _decide(self, node: Node) -> None:
        result = node.outputs[0]
        uses = {path: use for y in node.outputs for path, use in self._uses.pop(y, {}).items()}
        if isinstance(node.op, View):
            self._decide_view(node, uses)
            return
        if self._is_worth_inlining(node, uses):
            self.inlined.update(node.outputs)
        else:
            points = node.inputs[0].size if isinstance(node.op, Reduction) else result.size
            uses = self._direct(node, points)
        if result in self._in_memory and is_written_in_one_loop(node):
            self.selected.discard(node)
            uses = self._direct(node, node.inputs[0].size)

        if node in self.selected:
            for at, part in enumerate(node.inputs):
                self._use(part, uses, (node, at))
            return
        operands = node.arrays
        if isinstance(node.op, Gather):
            self._use(node.inputs[0], uses, node)
            operands = operands[1:]
            if is_fetch(node):
                self._fetches[node.inputs[0]] = node
        elif isinstance(node.op, Scatter | Update):
            self._in_memory.add(node.inputs[0])
            self._next_write[self._base(node.inputs[0])] = self._places[node]
            operands = operands[1:]
            uses = self._direct(node, max((x.size for x in operands), default=1))
        elif not (is_loop(node) or is_written_in_one_loop(node)):
            self._in_memory.update(operands)
        for operand in operands:
            self._use(operand, uses)

    def _decide_view(self, node: Node, uses: Uses) -> None:
        (x,), (y,) = node.inputs, node.outputs
        if y in self._in_memory and y in self._returned and y.size < x.size:
            # It would be copied out anyway, at the end.
            uses = {_DIRECT: _Use(y.size, 0, len(self._places))}
        elif y in self._in_memory or node not in self.positions_read:
            source = self._producers.get(x)
            if source in self.positions_read and node not in self.positions_read:
                self._use(x, self._direct(node, x.size))  # A reshape, which may need a copy.
            else:
                self._in_memory.add(x)
            return
        if node in self.positions_read:
            self._use(x, uses, node)
        else:
            self._in_memory.add(x)

    def _direct(self, node: Node, points: int) -> Uses:
        return {_DIRECT: _Use(points, 0, self._places[node])}

    def _use(self, value: Value, uses: Uses, through: Hashable = None) -> None:
        if value not in self._costs and self._producers.get(value) not in self.positions_read:
            return
        known = self._uses[value]
        for path, (points, depth, place) in uses.items():
            path = path if through is None else (through, path)
            use = _Use(points, depth + 1, place)
            known[path] = _Use(*map(max, use, known[path])) if path in known else use

    def _is_worth_inlining(self, node: Node, uses: Uses) -> bool:
        result = node.outputs[0]
        if isinstance(node.op, Iota):
            return bool(result.size)
        if result not in self._costs or not self._in_memory.isdisjoint(node.outputs):
            return False
        if uses.keys() <= {_DIRECT} or len(uses) > MAX_COPIES:
            return False
        most = _Use(*map(max, zip(*uses.values(), strict=True)))
        if result in self._on_totals and is_widely_broadcast(result, most.points):
            return False
        # Moved past a write to what it reads, it would force a copy of that whole array.
        writes = (self._next_write.get(self._base(x), math.inf) for x in node.arrays)
        if self._next_write and min(writes, default=math.inf) < most.place:
            return False
        repeats = sum(use.points for use in uses.values()) - result.size
        is_window, is_pooled = len(uses) >= WINDOW_COPIES, result in self._fetches
        # Taps that overlap take only one array, since a second might lie in another order.
        most_arrays = 1 if repeats > 0 and is_pooled else MAX_OPERANDS
        if is_window and not self._fits(node, len(uses), most_arrays):
            return False
        # Stored, it would still be loaded at each use. A pool's kernel has little time to spare.
        saved = STORE_COST * (result.size // 2 if is_window and is_pooled else most.points)
        allowance = saved + LOAD_COST * repeats
        return self._costs[result] * repeats <= allowance and most.depth <= MAX_DEPTH

    def _fits(self, node: Node, copies: int, most_arrays: int) -> bool:
        """In one kernel, which would otherwise be cut at some tap, and store partial results."""
        tap = self._fetches.get(node.outputs[0])
        if tap and any(self._base(index) not in self._producers for index in tap.inputs[1:]):
            return False  # Its tables leave no operands.
        room = (MAX_PRIMITIVES - SPARE_PRIMITIVES) // copies - TAP_PRIMITIVES
        formula, operands = [node], dict[Value, int]()
        for each in formula:
            if (room := room - each.primitives) < 0:
                return False
            for x in each.arrays if each.pointwise else each.outputs:
                producer = self._producers[x] if x in self._costs else None
                if x.shape[-1:] in ((), (1,)):  # All taps share it.
                    operands[x] = 1
                elif not (producer and producer.pointwise) or x in self._in_memory:
                    operands[x] = 0 if self._is_iota(x) else copies
                elif producer not in formula:
                    formula.append(producer)
        counts = list(operands.values())
        return sum(counts) <= MAX_OPERANDS - SPARE_OPERANDS and counts.count(copies) <= most_arrays

    def _settle(self, node: Node) -> None:
        """What follows from the decisions about its inputs."""
        result = node.outputs[0]
        if node in self.positions_read and node.inputs[0] in self.inlined:
            self.inlined.add(result)
        elif node in self.selected and isinstance(node.op, Update):
            x, base = node.inputs[0], self._base(node.inputs[0])
            is_writable = not (x in self.inlined or base in self._read_only or type(base) is Scalar)
            if is_writable and not _covers_most(node):
                self.selected.remove(node)
                self.inlined.discard(result)


def is_loop(node: Node) -> bool:
    return node.pointwise or isinstance(node.op, Reduction)


def is_written_in_one_loop(node: Node) -> bool:
    """Whether it concatenates a few parts of one shape, which one kernel can compute and write."""
    if not isinstance(node.op, Concatenation):
        return False
    first, count = node.inputs[0], len(node.inputs)
    are_alike = all(part.shape == first.shape for part in node.inputs)
    return are_alike and count <= MAX_OPERANDS // 2 and count * first.size == node.outputs[0].size


def _covers_most(update: Node) -> bool:
    return 2 * math.prod(map(len, update.attributes["ranges"])) > update.outputs[0].size


def instructions_of(node: Node) -> int:
    if node.body:
        return sum(map(instructions_of, node.body.nodes))
    if not isinstance(node.op, Pointwise):
        return 1
    if not node.op.has_branches:
        return node.op.instructions
    is_by_literal = isinstance(last := node.inputs[-1], Scalar) and last.literal
    return (
        LITERAL_DIVISION_COST
        if is_by_literal and node.outputs[0].dtype.kind == "i"
        else BRANCHING_COST
    )
