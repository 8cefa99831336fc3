"""The kernel for reductions and the pointwise ops around them."""

import math

from oprt.backends.nest import LoopNest, Sweep
from oprt.backends.nvrtc.expressions import literal
from oprt.backends.nvrtc.source import (
    GeneratedKernel,
    Launch,
    Source,
    braced,
    call,
    ceil_div,
    indented,
)
from oprt.backends.nvrtc.walks import Walk, choose_walk, walk_over_parts
from oprt.graph.ir import Node, Value
from oprt.graph.primitives import Reduction
from oprt.specs import DeviceInfo

PART_BYTES = 8  # Each partial result gets room for the widest type.


def reduction_kernel(nest: LoopNest, device: DeviceInfo) -> GeneratedKernel:
    return _Writer(nest, choose_walk(nest, device)).kernel(device)


class _Writer:
    """Where rows are too few to fill the GPU, blocks split them, and a second launch joins them."""

    def __init__(self, nest: LoopNest, walk: Walk) -> None:
        self.nest, self.walk = nest, walk
        self.source = Source(nest, "reduce.cuh")
        self.totals = {node.outputs[0]: f"t{at}" for at, node in enumerate(nest.reductions)}
        self.kept_count = math.prod(loop.size for loop in walk.kept)

    def kernel(self, device: DeviceInfo) -> GeneratedKernel:
        source, walk = self.source, self.walk
        launches = [self._launch("sweep", walk, self._sweeps())]
        if not walk.may_split:
            return GeneratedKernel(source, device, *launches)
        joining = walk_over_parts(walk)
        join = self._launch("join", joining, self._join(joining))
        if walk.splits == 1:
            return GeneratedKernel(source, device, *launches)
        size = PART_BYTES * len(self.totals) * walk.splits * self.kept_count
        return GeneratedKernel(source, device, *launches, join, workspace_bytes=size)

    def _launch(self, name: str, walk: Walk, body: list[str]) -> Launch:
        entry = self.source.add_entry(name, str(math.prod(walk.block)), body)
        return Launch(
            entry, (ceil_div(self.kept_count, walk.kept_per_block), walk.splits), walk.block
        )

    def _opening(self, walk: Walk, name: str) -> list[str]:
        index = self.source.index_type
        shape = f"Space<{index}, {len(walk.folded)}>, {walk.threads}, {walk.width}, {walk.depth}"
        return [
            self.source.space("kept", walk.kept, index),
            self.source.space(name, walk.folded, index),
            f"const {walk.kind}<{shape}> walk({name}, kept.count());",
        ]

    def _sweeps(self) -> list[str]:
        nest, walk = self.nest, self.walk
        lines = self._opening(walk, "folded")
        lines += [self._holder(value) for value in nest.swept_operands]
        held = [v for v in nest.swept_operands if v in walk.held]
        if walk.held:
            lines.append(f"walk.batch.read({self._list(held)});")
        for number, sweep in enumerate(nest.sweeps):
            formula, operands = self.source.formula(f"sweep{number}", sweep, self.totals)
            lines += [*map(self._running, sweep.reductions), *formula]
            arguments = ", ".join([f"sweep{number}", *map(self._name, operands)])
            if walk.held:
                late = [value for value in operands if value not in walk.held]
                lines += [
                    f"walk.batch.read({self._list(late)});",
                    f"walk.batch.apply({arguments});",
                ]
            else:
                lines.append(f"walk.sweep({arguments});")
            lines += map(self._total, sweep.reductions)
        lines.append("if (!walk.writes) return;")
        if walk.may_split:
            place = "int64(blockIdx.y) * kept_count + walk.answers_for"
            parts = [
                f"({self._parts(total)})[{place}] = {name};" for total, name in self.totals.items()
            ]
            lines += ["if (gridDim.y > 1) {", *indented([*parts, "return;"]), "}"]
        return lines + self._final_stores()

    def _join(self, walk: Walk) -> list[str]:
        lines = self._opening(walk, "splits")
        for node in self.nest.reductions:
            (total,) = node.outputs
            name, dtype = self.totals[total], total.dtype.computed_in
            place = f"{self._parts(total)} + walk.loads_at, {{kept_count}}"
            add = f"[&](int lane, {dtype} part) {{ {name}_running.add(lane, part); }}"
            lines += [
                f"Input<{dtype}, 1, 1, {walk.depth}> {name}_parts{{{place}}};",
                self._running(node),
                f"walk.sweep({add}, {name}_parts);",
                self._total(node),
            ]
        return [*lines, "if (!walk.writes) return;", *self._final_stores()]

    def _parts(self, total: Value) -> str:
        splits = self.source.number("splits_count", self.walk.splits)
        start = f"workspace + {list(self.totals).index(total)} * {splits} * kept_count"
        return f"reinterpret_cast<{total.dtype.computed_in}*>({start})"

    def _final_stores(self) -> list[str]:
        if not self.nest.final_stores:
            return []
        source, kept = self.source, self.walk.kept
        formula, operands = source.formula("finish", Sweep([], self.nest.final_stores), self.totals)
        holders = [
            source.holder(value, len(kept), 1, 1)
            + braced(source.pointer(value), source.strides("kept", kept, value))
            for value in operands
        ]
        return formula + call("map_point(kept, walk.answers_for, finish", holders)

    def _holder(self, value: Value) -> str:
        source, walk, at = self.source, self.walk, self.nest.place[value]
        packs_along = walk.folded if walk.kind == "Rows" else walk.kept
        width = walk.width if packs_along[-1].strides[at] else 1
        kept = f"Strides<{len(walk.kept)}>{{{source.strides('kept', walk.kept, value)}}}"
        inner = walk.folded[-1].strides[at]
        strides = source.strides("folded", walk.folded, value, fix_inner=inner in (0, 1))
        base = f"{source.pointer(value)} + {kept}.offset(kept, walk.loads_at)"
        holder = source.holder(value, len(walk.folded), width, walk.depth)
        return f"{holder} {self._name(value)}{{{base}, {strides}}};"

    def _running(self, node: Node) -> str:
        assert isinstance(node.op, Reduction)
        (total,) = node.outputs
        dtype = total.dtype.computed_in
        start = literal(node.op.start(dtype), dtype)
        kind = f"Running<{node.op.name}, {dtype}, decltype(walk)::lanes>"
        return f"{kind} {self.totals[total]}_running({start});"

    def _total(self, node: Node) -> str:
        name = self.totals[node.outputs[0]]
        return f"const auto {name} = walk.total({name}_running);"

    def _name(self, value: Value) -> str:
        return f"a{self.nest.place[value]}"

    def _list(self, values: list[Value]) -> str:
        return ", ".join(map(self._name, values))
