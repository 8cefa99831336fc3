"""A region of pointwise ops and reductions, seen as sweeps over one index space."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from oprt.backends.contract import Region
from oprt.errors import Unsupported
from oprt.graph.ir import Graph, Node, Value
from oprt.graph.precision import in_primitives
from oprt.graph.primitives import Reduction
from oprt.layout import Axis, Shape, Strides, broadcast_strides, collapse, memory_order


class Store(NamedTuple):
    """`value`, of the graph in primitives, is written to the region's `output`."""

    output: Value
    value: Value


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
    """

    region: Region
    graph: Graph  # In primitives, with the region's inputs.
    shape: Shape
    axes: tuple[int, ...]
    sweeps: list[Sweep]
    final_stores: list[Store]  # Outputs with the shape of the totals.
    crossing_stores: list[Store]

    @classmethod
    def of(cls, region: Region) -> LoopNest:
        reductions = [node for node in region.graph.nodes if isinstance(node.op, Reduction)]
        for node in region.graph.nodes:
            if not node.pointwise and node not in reductions:
                raise Unsupported(f"it has no kernel for {node.op.name}")
        shape = (reductions[0].inputs if reductions else region.graph.outputs)[0].shape
        axes = max((node.attributes["axis"] for node in reductions), default=())

        graph = in_primitives(region.graph, region.recomputed, region.exact)
        ready_after: dict[Value, int] = defaultdict(int)  # How many sweeps a value waits for.
        sweeps: dict[int, Sweep] = defaultdict(Sweep)
        for node in graph.nodes:
            stage = max(ready_after[value] for value in node.inputs)
            if isinstance(node.op, Reduction):
                sweeps[stage].reductions.append(node)
                stage += 1
            ready_after[node.outputs[0]] = stage
        final_stores: list[Store] = []
        crossing_stores: list[Store] = []
        for store in map(Store, region.graph.outputs, graph.outputs):
            if store.output.shape == shape:
                sweeps[ready_after[store.value]].stores.append(store)
            else:
                is_crossing = any(store.output.shape[axis] > 1 for axis in axes)
                (crossing_stores if is_crossing else final_stores).append(store)
        in_order = [sweeps[stage] for stage in sorted(sweeps)]
        return cls(region, graph, shape, axes, in_order, final_stores, crossing_stores)

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.region.graph.inputs + self.region.graph.outputs

    @functools.cached_property
    def place(self) -> dict[Value, int]:
        """Each operand's position, which is also that of its stride in an `Axis`."""
        return {value: at for at, value in enumerate(self.operands)}

    def loops(self, axes: Collection[int], rank: int = 1) -> list[Axis]:
        """The fewest loops over `axes`, but at least `rank`, outermost first."""
        strides = [self.strides(value) for value in self.operands]
        loops = collapse(self.shape, strides, [axis for axis in self.order if axis in axes])
        return [Axis(1, (0,) * len(strides))] * (rank - len(loops)) + loops

    @property
    def reductions(self) -> list[Node]:
        return [node for sweep in self.sweeps for node in sweep.reductions]

    @property
    def crossing(self) -> list[Node]:
        return [node for node in self.reductions if node.attributes["axis"] != self.axes]

    def strides(self, operand: Value) -> Strides:
        """An operand's stride along each axis of the index space."""
        own = self.region.layouts[operand].strides
        return broadcast_strides(operand.shape, own, len(self.shape))

    def nodes_for(self, values: list[Value], known: Iterable[Value] = ()) -> list[Node]:
        """The pointwise nodes that lead to `values` from the operands, totals and `known` ones."""
        return self.graph.needed_for(values, [*known, *(n.outputs[0] for n in self.reductions)])

    def inputs_for(self, values: list[Value]) -> list[Value]:
        used = {*values, *(value for node in self.nodes_for(values) for value in node.inputs)}
        return [value for value in self.graph.inputs if value in used]

    @functools.cached_property
    def swept_operands(self) -> list[Value]:
        """The operands that some sweep reads or writes."""
        inputs = self.inputs_for([value for sweep in self.sweeps for value in sweep.values])
        return inputs + [store.output for sweep in self.sweeps for store in sweep.stores]

    @functools.cached_property
    def order(self) -> list[int]:
        """The axes, outermost first, as they lie in the memory of the largest operand."""
        candidates = self.operands if self.axes else self.region.graph.outputs
        largest = max(map(self.strides, candidates), key=lambda strides: sum(map(bool, strides)))
        return memory_order(self.shape, largest)
