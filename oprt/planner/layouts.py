"""Decides where each value lies. Views disappear here, and copies appear where one cannot do."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import replace

from oprt.graph.indexing import LOAD, WRITE, is_elementwise
from oprt.graph.ir import Graph, Node, Origin, Scalar, Value
from oprt.graph.primitives import (
    View,
    copy_node,
    wants_aligned_rows,
)
from oprt.layout import (
    FULL_ALIGNMENT,
    Layout,
    Strides,
    dense_strides,
    is_dense,
    memory_order,
    same_strides,
    sliced,
)
from oprt.planner.assembly import assemblies, strides_beneath
from oprt.planner.places import Place, Places, has_aligned_rows
from oprt.planner.preferences import WORTH_A_LAUNCH, Preferences
from oprt.planner.wishes import Order, Orders, Wishes


class Placement(Places):
    """`nodes` are those that run. Each of `outputs` fills memory that nothing else shares.

    `replacements` has those outputs that must end up in the memory of an input, with that input.
    `outs` has a dense layout for each output that must lie so, and None for any other.
    `transposing` has the copies that must stay kernels of their own, by what they copy.
    `assembled` are the concatenations whose parts are computed in their windows.
    """

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Layout],
        outs: Sequence[Layout | None] | None,
        orders_wanted: Callable[[Node, Container[Value]], Orders],
        in_place: Mapping[int, int],
    ) -> None:
        super().__init__()
        self.inputs = graph.inputs
        self._reordered: dict[tuple[Value, Strides], Value] = {}
        self.nodes: list[Node] = []
        self._origins = {value: node.origin for node in graph.nodes for value in node.outputs}
        wanted = {at: out for at, out in enumerate(outs or ()) if out}
        for at, given in in_place.items():
            if is_dense(graph.inputs[given].shape, inputs[given].strides):
                wanted[at] = inputs[given]
        self._imposed = {graph.outputs[at]: layout for at, layout in wanted.items()}
        self._returned = set(graph.outputs)
        laid = zip(graph.inputs, inputs, strict=True) if graph.convolves else ()
        rows = {x for x, own in laid if same_strides(x.shape, own.strides, dense_strides(x.shape))}
        self._wishes = Wishes(graph.nodes, lambda node: orders_wanted(node, rows), self._imposed)
        self._computed: set[Value] = set()
        self._assemblies, self.assembled = assemblies(graph), list[Node]()
        self._views = {n.outputs[0]: n for n in graph.nodes if isinstance(n.op, View)}
        factors = _operands_of_large_matmuls(graph.nodes)
        self._factors = {*map(self._whole_of, factors)} - {*map(self._whole_of, graph.outputs)}
        self._of_matmuls = {y for node in graph.nodes if node.op.is_matmul for y in node.outputs}
        self._preferred = Preferences(graph.nodes, self.places, self._wishes)
        self.transposing: dict[Value, Node] = {}
        self._aligned: dict[Value, Value] = {}
        for value, layout in zip(graph.inputs, inputs, strict=True):
            self._own(value, layout)
        for node in graph.nodes:
            self._place(node)
        self.outputs = [self._deliver(y, wanted.get(at)) for at, y in enumerate(graph.outputs)]
        self.replacements = {self.outputs[at]: self.inputs[given] for at, given in in_place.items()}
        self.drop_unread()

    def drop_unread(self) -> None:
        """An empty result needs no node, and so may leave the nodes before it with no reader."""
        live, kept = {self.places[value].root for value in self.outputs}, []
        for node in reversed(self.nodes):
            if any(value.size and value in live for value in node.outputs):
                kept.append(node)
                live.update(self.places[value].root for value in node.arrays)
        self.nodes = kept[::-1]

    def _place(self, node: Node) -> None:
        result = node.outputs[0]
        if isinstance(node.op, View) and isinstance(node.inputs[0], Scalar):
            self._run(copy_node(node.inputs[0], result, node.origin))
        elif isinstance(node.op, View):
            self._place_view(node, node.op, node.inputs[0])
        elif node.op is WRITE:
            self._place_write(node)
        elif orders := self._wishes.asked.get(node):
            self._place_as_wanted(node, orders)
        elif node.op is LOAD and (order := self._wishes.for_image(node)):
            self._run(self._loading_in_order(node, order))
        elif wants_aligned_rows(node):
            factors = (self._with_aligned_rows(x, node.origin) for x in node.inputs)
            self._run(replace(node, inputs=tuple(factors)))
        else:
            self._run(self._reading_rows(node))
            if node in self._assemblies:
                self._assemble(node)
            elif self._reordered and node.pointwise:
                self.nodes[-1] = self._reading_copies(self.nodes[-1])

    def _loading_in_order(self, load: Node, order: Order) -> Node:
        """From a copy if need be, since a load cannot transpose through tiles."""
        x, *indices = load.inputs
        moving = [axis for axis in order if x.shape[axis] > 1]
        if load.outputs[0].size < WORTH_A_LAUNCH or not moving:
            return load
        if self.innermost(x) in (moving[-1], None):
            return load
        if x not in self.transposing:
            self._copy(x, load.origin, Layout(dense_strides(x.shape, order)))
            self.transposing[x] = self.nodes[-1]
        return replace(load, inputs=(*self.transposing[x].outputs, *indices))

    def _reading_copies(self, node: Node) -> Node:
        """Where a backend has had an operand copied to the result's order, as a residual may be."""
        strides = self.places[node.outputs[0]].strides
        inputs = tuple(self._reordered.get((x, strides), x) for x in node.inputs)
        return node if inputs == node.inputs else replace(node, inputs=inputs)

    def _reading_rows(self, node: Node) -> Node:
        """With a row-major copy in place of a transposed array that a norm would read."""
        for x in node.arrays:
            is_strided = x.shape and self.places[x].strides[-1] > 1
            if is_strided and x in self._preferred.normalised and node not in self._assemblies:
                if x not in self.transposing:
                    self._copy(x, node.origin)
                    self.transposing[x] = self.nodes[-1]
                (copy,) = self.transposing[x].outputs
                node = replace(node, inputs=tuple(copy if v is x else v for v in node.inputs))
        return node

    def _whole_of(self, value: Value) -> Value:
        """The value that it is a transposed or reshaped view of."""
        while (view := self._views.get(value)) and view.inputs[0].size == value.size:
            value = view.inputs[0]
        return value

    def _with_aligned_rows(self, x: Value, origin: Origin) -> Value:
        """x or a copy, which the other views of its array share, as both gradients of dy do."""
        if has_aligned_rows(x, *self.layout(self.places[x])):
            return x
        if x not in self._aligned:
            self._aligned[x] = copy = Value(x.shape, x.dtype)
            view = self._views.get(x)
            if view and self._keeps_rows(view):
                source = self._with_aligned_rows(view.inputs[0], origin)
                self._place(replace(view, inputs=(source,), outputs=(copy,)))
            else:
                self._factors.add(copy)
                self._run(copy_node(x, copy, origin))
        return self._aligned[x]

    def _keeps_rows(self, view: Node) -> bool:
        """Whether it reads all of its input, in the same contiguous runs."""
        (x,), (y,) = view.inputs, view.outputs
        if x.size != y.size or self.places[x].root is not self.places[y].root:
            return False
        runs = [v.shape[memory_order(v.shape, self.places[v].strides)[-1]] for v in (x, y)]
        return runs[0] == runs[1]

    def _assemble(self, node: Node) -> None:
        """Move each part into its window, if all can lie there. A matmul's must be aligned."""
        whole, moves = self.places[node.outputs[0]], []
        parts = zip(node.inputs, self._assemblies[node], node.attributes["windows"], strict=True)
        for part, base, window in parts:
            own, (strides, offset) = self.places[part], sliced(whole.strides, window)
            if own.root is not base or base in self._imposed:
                return
            moved = strides_beneath(part, own.strides, base, self.places[base].strides, strides)
            is_aligned = has_aligned_rows(part, strides, offset * part.dtype.itemsize)
            is_row_by_row = strides[memory_order(part.shape, own.strides)[-1]] == 1
            if moved is None or (base in self._of_matmuls and not (is_aligned and is_row_by_row)):
                return
            moves.append((part, strides, base, Place(whole.root, moved, offset)))
        for part, strides, base, block in moves:
            self.places[part], self.places[base] = Place(base, strides), Place(base, block.strides)
            self._blocks[base] = block
        self.assembled.append(node)

    def _place_view(self, node: Node, op: View, x: Value) -> None:
        place = self.places[x]
        view = op.strides_rule(x, place.strides, **node.attributes)
        if view is None:
            order = self._wishes.beneath(node)
            layout = Layout(dense_strides(x.shape, order)) if order else None
            self._place_view(node, op, self._copy(x, node.origin, layout))
        else:
            self.places[node.outputs[0]] = Place(place.root, view[0], place.offset + view[1])

    def _place_write(self, node: Node) -> None:
        """Its result lies as its array does, so that the two can be one."""
        (result,), (array, *operands) = node.outputs, node.inputs
        place = self.places[array]
        for at, x in enumerate(operands):  # As in x[1:] = x[:-1].
            if not (isinstance(x, Scalar) or self.is_safe_to_read(x, node)):
                operands[at] = self._copy(x, node.origin)
        self._run(
            replace(node, inputs=(array, *operands)), [memory_order(result.shape, place.strides)]
        )
        if result not in self._imposed:
            self._alignments[result] = self.layout(place).alignment

    def _place_as_wanted(self, node: Node, orders: Orders) -> None:
        """A copy of an input costs nothing where it joins the kernel that computes that input."""
        wanted = {value: dense_strides(value.shape, order) for value, order in orders.items()}

        def as_wanted(x: Value) -> Value:
            if x not in wanted:
                return x
            strides, alignment = self.layout(self.places[x])
            if alignment == FULL_ALIGNMENT and same_strides(x.shape, strides, wanted[x]):
                return x
            if (key := (x, wanted[x])) not in self._reordered:
                self._reordered[key] = self._copy(x, node.origin, Layout(wanted[x]))
            return self._reordered[key]

        self._imposed.update({y: Layout(wanted[y]) for y in node.outputs if y in wanted})
        self._run(replace(node, inputs=tuple(map(as_wanted, node.inputs))))

    def _run(self, node: Node, orders: Sequence[Order | None] | None = None) -> None:
        for value, order in zip(
            node.outputs, orders or self._preferred.result_orders(node), strict=True
        ):
            layout = self._imposed.get(value) or Layout(dense_strides(value.shape, order))
            may_pad = is_elementwise(node) or node.op.contracted_axes
            if value in self._factors and value not in self._imposed and may_pad:
                block = Place.with_aligned_rows(value, order or range(value.ndim))
                if block.strides != layout.strides and self._preferred.suits_reshape(
                    value, block.strides
                ):
                    self._blocks[value], layout = block, Layout(block.strides)
            self._own(value, layout)
        self._computed.update(node.outputs)
        self.nodes.append(node)

    def _copy(self, value: Value, origin: Origin | None, layout: Layout | None = None) -> Value:
        copy = Value(value.shape, value.dtype)
        if layout:
            self._imposed[copy] = layout
        self._run(copy_node(value, copy, origin), [None])
        return copy

    def _deliver(self, value: Value, out: Layout | None) -> Value:
        if not self._can_deliver(value, out):
            value = self._copy(value, self._origins.get(value), out)
        root = self.places[value].root
        self._computed.remove(root)  # No second output may share it.
        if out:
            self._alignments[root] = out.alignment
        return value

    def _can_deliver(self, value: Value, out: Layout | None) -> bool:
        """Whether the memory that `value` is computed in can be the caller's result."""
        if isinstance(value, Scalar) or self.places[value].root not in self._computed:
            return False
        root, strides, _ = self.places[value]
        if out and (own := self._imposed.get(root)):
            if own.alignment != out.alignment or (root is not value and root in self._returned):
                return False
            if root is value:  # Then it need not be dense.
                return same_strides(value.shape, strides, out.strides)
        fills_root = value.size == root.size and is_dense(value.shape, strides)
        return fills_root and (not out or same_strides(value.shape, strides, out.strides))


def _operands_of_large_matmuls(nodes: Iterable[Node]) -> set[Value]:
    """Their factors, and their results before and after any epilogue."""
    factors, results = set[Value](), set[Value]()
    for node in nodes:
        if wants_aligned_rows(node):
            factors.update(node.inputs)
            results.update(node.outputs)
        elif node.pointwise and not results.isdisjoint(node.arrays):
            results.update(node.outputs)
    return factors | results
