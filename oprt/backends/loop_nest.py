"""A region of pointwise ops and reductions, seen as sweeps over one index space."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from oprt.affine import Affine, offset_of
from oprt.backends.contract import Region
from oprt.errors import Unsupported
from oprt.graph.indexing import LOAD, WRITE, Access, Iota, is_elementwise
from oprt.graph.ir import Graph, Node, Value
from oprt.graph.precision import in_primitives
from oprt.graph.primitives import Reduction
from oprt.graph.registry import builtins
from oprt.layout import Axis, Shape, Strides, collapse, memory_order

MAX_LEAF_DEPTH = 2  # Of loads, each at an index that the one before gave.


class Store(NamedTuple):
    """`value`, of the graph in primitives, is written to the region's `output`."""

    output: Value
    value: Value


class Guard(NamedTuple):
    """A position that an access needs to lie on an axis of this size."""

    position: Affine
    size: int


Site = Value | Guard  # Whatever has a stride along each loop.


@dataclass
class Sweep:
    """One pass over the index space. It may use the totals of earlier sweeps."""

    reductions: list[Node] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)

    @property
    def values(self) -> list[Value]:
        return [node.inputs[0] for node in self.reductions] + [s.value for s in self.stores]


@dataclass(frozen=True)
class LoopNest:
    """Reductions reduce `axes`, and keep them with size 1.

    The `crossing` ones reduce all the other axes instead, as a norm's weight gradient does. No
    sweep uses their totals.

    A sweep's formula starts from the region's inputs, and from the results of iotas and loads.
    Only a load that is deep in a chain of them, as in a binary search, is a step of the formula.
    """

    region: Region
    graph: Graph  # In primitives, with the region's inputs.
    shape: Shape
    axes: tuple[int, ...]
    sweeps: list[Sweep]
    final_stores: list[Store]  # Outputs with the shape of the totals.
    crossing_stores: list[Store]
    iotas: dict[Value, Node]
    accesses: dict[Value, Node]  # By a load's result, or by the output that a write goes to.

    @classmethod
    def of(cls, region: Region) -> LoopNest:
        reductions = [node for node in region.graph.nodes if isinstance(node.op, Reduction)]
        for node in region.graph.nodes:
            if not (is_elementwise(node) or node.op is WRITE or node in reductions):
                raise Unsupported(f"it has no kernel for {node.op.name}")
        shape = (reductions[0].inputs if reductions else region.graph.outputs)[0].shape
        if (last := region.graph.nodes[-1]).op is WRITE:
            shape = last.attributes["shape"]
        axes = max((node.attributes["axis"] for node in reductions), default=())

        graph, chained = _with_chains(in_primitives(region.graph, region.recomputed, region.exact))
        used = {node.attributes["axis"] for node in graph.nodes if isinstance(node.op, Reduction)}
        if any(node.attributes["axis"] not in used for node in reductions):
            raise Unsupported("a formula never reads the total that it is given")
        ready_after: dict[Value, int] = defaultdict(int)  # How many sweeps a value waits for.
        sweeps: dict[int, Sweep] = defaultdict(Sweep)
        for node in graph.nodes:
            stage = max((ready_after[value] for value in node.inputs), default=0)
            if isinstance(node.op, Reduction):
                sweeps[stage].reductions.append(node)
                stage += 1
            ready_after[node.outputs[0]] = stage
        final_stores: list[Store] = []
        crossing_stores: list[Store] = []
        iotas = {node.outputs[0]: node for node in graph.nodes if isinstance(node.op, Iota)}
        accesses = {n.outputs[0]: n for n in graph.nodes if n.op is LOAD and n not in chained}
        for store in map(Store, region.graph.outputs, graph.outputs):
            if last.op is WRITE and store.output is last.outputs[0]:
                write = accesses[store.output] = next(n for n in graph.nodes if n.op is WRITE)
                sweeps[0].stores.append(Store(store.output, write.inputs[1]))
            elif store.output.shape == shape:
                sweeps[ready_after[store.value]].stores.append(store)
            else:
                is_crossing = any(store.output.shape[axis] > 1 for axis in axes)
                (crossing_stores if is_crossing else final_stores).append(store)
        in_order = [sweeps[stage] for stage in sorted(sweeps)]
        stores = final_stores, crossing_stores
        return cls(region, graph, shape, axes, in_order, *stores, iotas, accesses)

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.region.graph.inputs + self.region.graph.outputs

    @functools.cached_property
    def leaves(self) -> list[Value]:
        """The results of the iotas and the loads that formulas start from."""
        return [*self.iotas, *(value for value, node in self.accesses.items() if node.op is LOAD)]

    @functools.cached_property
    def indexed_arrays(self) -> set[Value]:
        """The inputs that do not lie over the index space."""
        return {node.inputs[0] for node in self.graph.nodes if isinstance(node.op, Access)}

    @functools.cached_property
    def place(self) -> dict[Site, int]:
        """Each site's position, also that of its stride in an `Axis`. Operands come first."""
        guards = dict.fromkeys(guard for value in self.accesses for guard in self.guards(value))
        sites: list[Site] = [*self.operands, *self.leaves, *guards]
        return {site: at for at, site in enumerate(sites)}

    def is_output(self, value: Value) -> bool:
        return len(self.graph.inputs) <= self.place[value] < len(self.operands)

    def loops(self, axes: Collection[int], rank: int = 1) -> list[Axis]:
        """The fewest loops over `axes`, but at least `rank`, outermost first."""
        strides = list(map(self.strides, self.place))
        loops = collapse(self.shape, strides, [axis for axis in self.order if axis in axes])
        return [Axis(1, (0,) * len(strides))] * (rank - len(loops)) + loops

    @property
    def kept_loops(self) -> list[Axis]:
        return self.loops([axis for axis in range(len(self.shape)) if axis not in self.axes])

    @property
    def reductions(self) -> list[Node]:
        return [node for sweep in self.sweeps for node in sweep.reductions]

    @property
    def crossing(self) -> list[Node]:
        return [node for node in self.reductions if node.attributes["axis"] != self.axes]

    def function(self, site: Site) -> Affine:
        """Over the index space: an iota's value, a guard's position, or an element's offset."""
        rank = len(self.shape)
        if isinstance(site, Guard):
            return site.position
        if node := self.iotas.get(site):
            iota: Affine = node.attributes["function"]
            return iota.broadcast(site.shape, rank)
        if node := self.accesses.get(site):
            axes, shape = node.attributes["axes"], node.attributes["shape"]
            strides = self.region.layouts[self.array_of(site)].strides
            return offset_of(axes, strides, len(shape)).broadcast(shape, rank)
        if site in self.indexed_arrays:
            return Affine.constant(0, rank)
        return Affine(0, self.region.layouts[site].strides).broadcast(site.shape, rank)

    def strides(self, site: Site) -> Strides:
        """Along each axis of the index space."""
        return self.function(site).steps

    def array_of(self, accessed: Value) -> Value:
        """The operand that an access reaches into."""
        node = self.accesses[accessed]
        return node.inputs[0] if node.op is LOAD else accessed

    def guards(self, accessed: Value) -> list[Guard]:
        """For the axes along which an access is affine, and can leave its array."""
        node, rank = self.accesses[accessed], len(self.shape)
        shape, axes = node.attributes["shape"], node.attributes["axes"]
        return [
            Guard(axis.broadcast(shape, rank), size)
            for axis, size in zip(axes, node.inputs[0].shape, strict=True)
            if axis and not axis.stays_below(size, shape)
        ]

    def varies_along(self, value: Value, loop: Axis) -> bool:
        sites = [value, *(self.guards(value) if value in self.accesses else ())]
        is_moving = any(loop.strides[self.place[site]] for site in sites)
        return is_moving or self.has_index_along(value, loop)

    def has_index_along(self, value: Value, loop: Axis) -> bool:
        """Whether it is reached through an index that varies along the loop."""
        node = self.accesses.get(value)
        sources = self.inputs_for(list(Access.indices(node))) if node else ()
        return any(self.varies_along(source, loop) for source in sources)

    def nodes_for(self, values: list[Value], known: Iterable[Value] = ()) -> list[Node]:
        """The nodes that lead to `values` from the inputs, leaves, totals and `known` ones."""
        totals = (node.outputs[0] for node in self.reductions)
        return self.graph.needed_for(values, [*known, *totals, *self.leaves])

    def inputs_for(self, values: list[Value], known: Iterable[Value] = ()) -> list[Value]:
        used = {*values, *(x for node in self.nodes_for(values, known) for x in node.inputs)}
        used -= self.indexed_arrays
        return [value for value in (*self.graph.inputs, *self.leaves) if value in used]

    @functools.cached_property
    def swept_operands(self) -> list[Value]:
        """The operands that some sweep reads or writes."""
        inputs = self.inputs_for([value for sweep in self.sweeps for value in sweep.values])
        return inputs + [store.output for sweep in self.sweeps for store in sweep.stores]

    @property
    def swept_inputs(self) -> list[Value]:
        """What some sweep reads from memory."""
        return [v for v in self.swept_operands if not (self.is_output(v) or v in self.iotas)]

    @functools.cached_property
    def order(self) -> list[int]:
        """The axes, outermost first, as they lie in the memory of the largest operand."""
        candidates = (*self.operands, *self.accesses) if self.axes else self.region.graph.outputs
        largest = max(map(self.strides, candidates), key=lambda strides: sum(map(bool, strides)))
        return memory_order(self.shape, largest)


def _with_chains(graph: Graph) -> tuple[Graph, set[Node]]:
    """The graph, and its loads that are too deep to be leaves. These get an index for every axis.

    Each leaf works out its own indices, which along a chain would take exponential time.
    """
    depths: dict[Value, int] = defaultdict(int)
    nodes, chained = list[Node](), set[Node]()
    for node in graph.nodes:
        depth = max((depths[x] for x in node.arrays), default=0) + (node.op is LOAD)
        depths[node.outputs[0]] = depth
        if node.op is LOAD and depth > MAX_LEAF_DEPTH:
            *iotas, node = _fully_indexed(node)
            nodes += iotas
            chained.add(node)
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes)) if chained else graph, chained


def _fully_indexed(load: Node) -> list[Node]:
    """An iota for each of its affine axes, and then the load."""
    (array, *indices), space, iotas = load.inputs, load.attributes["shape"], []
    for at, axis in enumerate(load.attributes["axes"]):
        if axis:
            index = Value(axis.varying_shape(space), axis.dtype_over(space))
            attributes = {"function": axis, "shape": index.shape, "dtype": index.dtype}
            iotas.append(Node(builtins["Iota"], (), (), attributes, (index,)))
            indices.insert(at, index)
    attributes = {**load.attributes, "axes": (None,) * array.ndim}
    return [*iotas, replace(load, inputs=(array, *indices), attributes=attributes)]
