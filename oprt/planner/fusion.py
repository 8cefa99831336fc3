"""Forms the regions of pointwise ops and reductions, in time linear in the graph.

Every group has a position, and reads only from groups at earlier ones. A node only ever moves
down to its consumers, or up to just after its last producer, so no cycle can form.
"""

from __future__ import annotations

import itertools
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable

from oprt.graph.indexing import LOAD, WRITE, Iota, is_elementwise
from oprt.graph.ir import Node, Value
from oprt.graph.op import MAX_OPERANDS, MAX_PRIMITIVES
from oprt.planner.buffers import LARGE, bytes_of
from oprt.planner.dataflow import Dataflow
from oprt.planner.groups import (
    Group,
    can_reduce_together,
    has_rows,
    holds_rows,
    index_space,
    indexes_by_totals,
    size_along_rows,
    terms_of,
    uses_columns,
)
from oprt.planner.inlining import STORE_COST, instructions_of, is_written_in_one_loop
from oprt.planner.totals import is_widely_broadcast, work_on_totals

MAX_COLUMN_SWEPT_TWICE = 32  # So many terms, along any axes, fit in one thread's registers.
MAX_RECOMPUTATIONS = 8
MAX_STAGED = 4  # Inputs that a kernel transposes. More leave each too small a tile.
CHEAP_FORMULA = STORE_COST // 2  # Twice that, and a kernel would wait for it and not for memory.
HIDDEN_FORMULA = 48  # Kernels that only stream two arrays hide this much, and hold no rows.
MAX_LOADS = MAX_OPERANDS  # Each costs as many registers, and as long to compile, as an array.
# A costly value is stored if it would be worked out so often in all, and for each of its elements.
TABLE_POINTS, TABLE_REUSE = 2**21, 16
LIGHTEST_TABLE = 4  # Instructions. Beside more points, a lighter one pays for its launch too.


class Fuser:
    def __init__(self, flow: Dataflow, settled: Iterable[Group]) -> None:
        self._flow = flow
        self._groups_of = {node: {group} for group in settled for node in group.nodes - group.masks}
        self._recomputed: set[Node] = set()
        self._totalled_by = work_on_totals(flow.placement.nodes, flow.root)
        self._last_readers: dict[Hashable, deque[Group]] = defaultdict(lambda: deque(maxlen=4))

    def groups(self) -> list[Group]:
        """All groups, in an order in which they can run."""
        for node in reversed(self._flow.placement.nodes):
            if node not in self._groups_of:
                consumers = self._consumers(node)
                served = {group for group in consumers if node in group.masks}
                is_needed = consumers != served or self._flow.delivered.intersection(node.outputs)
                homes = self._sink(node, consumers - served) if is_needed or not served else set()
                self._groups_of[node] = homes | served
        groups = sorted(set().union(*self._groups_of.values()), key=lambda group: group.position)
        for _ in range(2):  # A merge can give an earlier group the input that a later one shares.
            self._last_readers.clear()
            groups = [group for group in groups if not self._hoist(group)]
        return groups

    def recomputed(self) -> frozenset[Value]:
        """The values that several groups work out, for readers that must agree on them."""
        repeated = (node for node, groups in self._groups_of.items() if len(groups) > 1)
        readers = self._flow.readers
        return frozenset(v for node in repeated for v in node.outputs if len(readers[v]) > 1)

    def _consumers(self, node: Node) -> set[Group]:
        readers, groups_of = self._flow.readers, self._groups_of
        return {group for y in node.outputs for each in readers[y] for group in groups_of[each]}

    def _sink(self, node: Node, consumers: set[Group]) -> set[Group]:
        """Put a pointwise node with its consumers, or else start a new group."""
        flow, shape = self._flow, node.outputs[0].shape
        transposes = bool(node.arrays) and flow.placement.transposing.get(node.arrays[0]) is node
        is_alone = self._would_stage_too_many(node)
        may_move = is_elementwise(node) and consumers and not (transposes or is_alone)
        if may_move and not (
            self._ends_a_reduction(node, consumers) or self._is_a_table(node, consumers)
        ):
            is_private = flow.delivered.isdisjoint(node.outputs)
            is_free = len(consumers) == 1 or self._is_worth_repeating(node, consumers)
            if is_private and is_free and all(self._has_room(group, node) for group in consumers):
                for group in consumers:
                    group.add([node])
                self._recomputed.add(node)
                return consumers
            # A result that is written out must have the kernel's shape, or that of its totals.
            first = min(consumers, key=lambda group: group.position)
            fits = shape in (first.shape, *first.total_shapes) and self._has_room(first, node)
            if fits and not (shape == first.shape and any(map(flow.transposes, first.nodes))):
                first.add([node])
                first.exports += len(node.outputs)
                return {first}
        group = Group([node], flow.position[node], None if is_alone else index_space(node))
        is_in_parts = is_written_in_one_loop(node)
        group.exports = len(node.inputs if is_in_parts else node.outputs)
        group.is_closed = is_in_parts or node.op is WRITE or transposes
        return {group}

    def _would_stage_too_many(self, node: Node) -> bool:
        """Whether it had better transpose its formula's result than the inputs, as a pool's."""
        flow, result = self._flow, node.outputs[0]
        if not flow.transposes(node):
            return False
        sources, _ = flow.formula_of(node.arrays, result.shape, self._groups_of)
        return sum(flow.are_crosswise([x, result]) for x in sources) > MAX_STAGED

    def _ends_a_reduction(self, node: Node, consumers: set[Group]) -> bool:
        """Whether it is work on totals, which another kernel would repeat for each element."""
        result = node.outputs[0]
        if (reduction := self._totalled_by.get(result)) is None:
            return False
        wide = [g for g in consumers if is_widely_broadcast(result, g.points)]
        if not (wide and holds_rows(self._flow, reduction)):
            return bool(wide)
        shape = index_space(reduction)
        return not all(
            g.shape == shape and can_reduce_together(self._flow, g, [reduction]) for g in wide
        )

    def _is_a_table(self, node: Node, consumers: set[Group]) -> bool:
        """Whether it is costly, and broadcast so widely that it had better be stored, as RoPE's."""
        result, flow = node.outputs[0], self._flow
        points = sum([group.points for group in consumers])
        if points < TABLE_POINTS or points < TABLE_REUSE * result.size:
            return False
        if result.size == 1 or all(each.shape == result.shape for each in consumers):
            return False
        formula = [node]
        for each in itertools.islice(formula, MAX_RECOMPUTATIONS):
            producers = filter(None, map(flow.producer.get, each.arrays))
            formula += [x for x in producers if x.pointwise and x.outputs[0].shape == result.shape]
        if (cost := sum(map(instructions_of, formula))) < LIGHTEST_TABLE:
            return False
        row = max(size_along_rows(flow, group, result) for group in consumers)
        if row == 1:  # It is worked out once for each pack.
            return False
        if row == result.size:  # A thread shares a vector among its rows.
            return cost >= STORE_COST
        return cost * points >= STORE_COST * TABLE_POINTS

    def _is_worth_repeating(self, node: Node, consumers: set[Group]) -> bool:
        """Whether each consumer would read no more by starting from the node's input."""
        flow, result = self._flow, node.outputs[0]
        if len(consumers) > MAX_RECOMPUTATIONS:
            return isinstance(node.op, Iota)

        def is_no_more(values: Iterable[Value]) -> bool:
            read = (x for x in values if x.shape == result.shape and x not in flow.from_positions)
            return sum(x.dtype.itemsize for x in read) <= result.dtype.itemsize

        if is_no_more(x for x in set(node.arrays) if not flow.is_an_outer_product(x)):
            return True
        reducing = [group for group in consumers if group.shape and group.reductions]
        if reducing and all(result.shape in group.total_shapes for group in reducing):
            # Stored by one, it would keep the others out.
            return not any(has_rows(flow, group) for group in reducing)
        # A norm's backward passes, which mostly read the same arrays anyway.
        sources, steps = flow.formula_of(node.arrays, result.shape, self._groups_of)
        is_light = not any(has_rows(flow, group) for group in reducing)
        limit = HIDDEN_FORMULA if is_light else CHEAP_FORMULA
        if not reducing or sum(map(instructions_of, [node, *steps])) > limit:
            return False
        others = (x for group in consumers for x in group.inputs if x not in node.outputs)
        read_anyway, _ = flow.formula_of(others, result.shape, self._groups_of)
        return is_no_more(sources - read_anyway)

    def _has_room(self, group: Group, node: Node) -> bool:
        if group.shape is None or group.backend != node.origin.backend:
            return False
        if group.reductions and self._flow.transposes(node):
            return False
        # Past the limit it takes no readers of loads either, or each load would be a kernel.
        may_load = node.op is LOAD or node.outputs[0].shape == group.shape
        if group.loads >= MAX_LOADS and may_load and not isinstance(node.op, Iota):
            return False
        operands = len(group.inputs) + group.exports + len(node.arrays) + len(node.outputs)
        fits = group.primitives + node.primitives <= MAX_PRIMITIVES and operands <= MAX_OPERANDS + 1
        return (
            (fits or isinstance(node.op, Iota))
            and not self._flow.views_any(group.inputs, node.outputs)
            and not (self._flow.overwriter and self._would_read_too_late(group, node))
        )

    def _would_read_too_late(self, group: Group, node: Node) -> bool:
        """For a write to its input to be in place, the node must come first, or be one with it."""
        flow = self._flow
        for x in node.arrays:
            write = flow.overwriter.get(flow.root(x))
            if write is None or not flow.position[node] < flow.position[write] <= group.position:
                continue
            if not (
                write in group.nodes and node.pointwise and flow.placement.is_safe_to_read(x, write)
            ):
                return True
        return False

    def _hoist(self, group: Group) -> bool:
        """Merge a group into its last producer, or into a later group with the same input."""
        if group.shape is None:
            return False
        flow = self._flow
        writers = filter(None, map(flow.producer.get, map(flow.root, group.inputs)))
        producers = {each for node in writers for each in self._groups_of[node]}
        before = producers | self._readers_of_replaced(group) if flow.replaced else producers
        earliest = max([each.position for each in before], default=-1)
        shared = {self._part(value) for value in group.inputs if value.shape == group.shape}
        siblings = {reader for part in shared for reader in self._last_readers[part]}
        candidates = sorted(producers | siblings, key=lambda each: each.position)
        able = (c for c in candidates if c.position >= earliest and self._can_merge(c, group))
        home = next(able, group)
        if home is not group:
            home.revisits_columns |= group.revisits_columns or uses_columns(flow, home, group)
            home.add(group.nodes)
            for node in group.nodes:
                self._groups_of[node] = self._groups_of[node] - {group} | {home}
        for part in shared:
            if home not in self._last_readers[part]:
                self._last_readers[part].append(home)
        return home is not group

    def _part(self, value: Value) -> Hashable:
        """Large slices of an array count apart. Joint readers would only hold more memory."""
        root, _, offset = self._flow.placement.places[value]
        return root, offset // value.size if bytes_of(value) >= LARGE else 0

    def _readers_of_replaced(self, group: Group) -> set[Group]:
        """Those that must stay ahead of it, for its results to take the memory of inputs."""
        flow = self._flow
        replaced = [flow.replaced[y] for y in group.results if y in flow.replaced]
        readers = (self._groups_of[node] for given in replaced for node in flow.readers[given])
        return {each for each in set().union(*readers) if each.position < group.position}

    def _can_merge(self, target: Group, group: Group) -> bool:
        flow, shape = self._flow, target.shape
        if shape is None or target.backend != group.backend:
            return False
        if target.loads + group.loads > MAX_LOADS:
            return False
        if target.is_closed or group.is_closed or indexes_by_totals(target, group):
            return False
        if group.shape == shape:
            fits = can_reduce_together(flow, target, group.reductions)
            if (
                target.revisits_columns
                or group.revisits_columns
                or uses_columns(flow, target, group)
            ):
                is_short = all(
                    terms_of(n) <= MAX_COLUMN_SWEPT_TWICE
                    for n in target.reductions + group.reductions
                )
                fits = is_short and len(target.total_shapes | group.total_shapes) == 1
            at_hand = {shape, *target.total_shapes}
            fits = fits and all(value.shape in at_hand for value in group.inputs & target.results)
        else:
            fits = not group.reductions and group.shape in target.total_shapes
        if not fits or flow.views_any(group.inputs, target.results):
            return False
        nodes = target.nodes | group.nodes
        written = flow.outputs(nodes - self._recomputed, inside=nodes)
        if flow.are_crosswise(y for y in written if y.shape == shape):
            return False
        if (target.reductions or group.reductions) and any(map(flow.transposes, nodes)):
            return False
        operands = len((target.inputs | group.inputs) - target.results) + len(written)
        return sum(node.primitives for node in nodes) <= MAX_PRIMITIVES and operands <= MAX_OPERANDS
