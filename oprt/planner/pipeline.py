"""The planner's passes, in order. They know ops by their traits, and backends by the contract."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence

from oprt.arrays.tensor import Tensor
from oprt.graph.ir import Graph
from oprt.graph.precision import exact_values
from oprt.graph.tracing import decomposing, rewritten
from oprt.layout import Layout
from oprt.planner.claims import Claims, DeclinedError
from oprt.planner.compaction import compact_views
from oprt.planner.dataflow import Dataflow
from oprt.planner.epilogue_regions import epilogues_behind_anchors, find_anchors
from oprt.planner.epilogues import fuse_epilogues
from oprt.planner.fusion import Fuser
from oprt.planner.horizontal import bring_together, fuse_horizontally
from oprt.planner.in_place import share_memory
from oprt.planner.index_fusion import fuse_indexing
from oprt.planner.kernels import Kernels
from oprt.planner.layouts import Placement
from oprt.planner.rematerialization import rematerialize
from oprt.planner.reshapes import refine_reshapes
from oprt.planner.result_layouts import with_implied_layouts
from oprt.planner.selection import Selector
from oprt.planner.simplify import simplifying
from oprt.planner.steps import Step, Target
from oprt.transforms.recognition import recognised

# Gives a graph with less to do, and its inputs' layouts.
ConstantFolder = Callable[[Graph], tuple[Graph, Sequence[Layout]]]


def run_passes(
    graph: Graph,
    inputs: Sequence[Layout],
    outs: Sequence[Layout | None] | None,
    target: Target,
    fold_constants: ConstantFolder | None,
    in_place: Mapping[int, int],
    constants: Sequence[Tensor],
) -> tuple[Placement, list[Step]]:
    claims, outs = Claims(target), with_implied_layouts(graph, inputs, outs)
    lowering = decomposing(claims.stays_whole, then=simplifying(claims.is_claimed))
    graph = rewritten(recognised(graph, constants), lowering)
    if fold_constants:
        graph, inputs = fold_constants(graph)
    donated = [graph.inputs[at] for at in in_place.values()]
    with contextlib.closing(Kernels(target)) as kernels:
        while True:
            try:
                fused, repeated, exact = fuse_indexing(refine_reshapes(graph, lowering), donated)
                exact = exact_values(fused, [*exact, *(fused.outputs if target.is_exact else ())])
                placement = Placement(fused, inputs, outs, target.layouts_wanted, in_place)
                flow, anchors = Dataflow(placement), find_anchors(placement.nodes, target)
                if compact_views(flow, anchors):
                    flow, anchors = Dataflow(placement), find_anchors(placement.nodes, target)
                if copies := rematerialize(flow, anchors):
                    shared = [value for value in copies if len(flow.readers[value]) > 1]
                    repeated = {*repeated, *shared, *map(copies.__getitem__, shared)}
                    exact |= {copy for value, copy in copies.items() if value in exact}
                    flow, anchors = Dataflow(placement), find_anchors(placement.nodes, target)
                in_order = epilogues_behind_anchors(flow, anchors, {*copies.values()})
                if in_order != placement.nodes:
                    placement.nodes = in_order
                    flow = Dataflow(placement)
                selector = Selector(flow, kernels, exact, repeated)
                with_epilogues = fuse_epilogues(flow, anchors, selector)
                fuser = Fuser(flow, with_epilogues)
                steps = selector.steps_for(fuser.groups(), with_epilogues, fuser.recomputed())
            except DeclinedError as declined:  # By the backend that had claimed a composite.
                claims.withdraw(declined)
                graph = rewritten(graph, lowering)
                continue
            if kernels.finish_loading(steps):  # Otherwise a backend declined one late.
                claims.add_refusals_to(steps)
                placement.move_into_blocks(x for s in steps for x in (s.inputs, s.outputs))
                steps = share_memory(bring_together(steps, flow), flow, selector.copy)
                return placement, fuse_horizontally(steps, placement, kernels)
