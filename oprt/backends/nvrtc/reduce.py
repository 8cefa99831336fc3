"""The kernel for reductions and the pointwise ops around them."""

import math
from collections.abc import Iterable, Sequence

from oprt.backends.loop_nest import LoopNest, Store, Sweep
from oprt.backends.nvrtc.column_walks import (
    columns,
    columns_of_runs,
    has_short_runs,
    walk_over_parts,
)
from oprt.backends.nvrtc.cpp import FOLLOW, braced, call, indented, templated
from oprt.backends.nvrtc.indexing import Indexer, Loops
from oprt.backends.nvrtc.launches import GeneratedKernel, Launch
from oprt.backends.nvrtc.row_walks import held_columns, held_rows, row_shifts, streamed_rows
from oprt.backends.nvrtc.running import Running, running_results
from oprt.backends.nvrtc.source import Source
from oprt.backends.nvrtc.walks import HELD_ELEMENTS, WARP, Walk, points
from oprt.errors import Unsupported
from oprt.graph.ir import Node, Value
from oprt.graph.primitives import Moment
from oprt.layout import Axis, ceil_div
from oprt.specs import DeviceInfo


def reduction_kernel(nest: LoopNest, device: DeviceInfo) -> GeneratedKernel:
    if nest.crossing and any(isinstance(node.op, Moment) for node in nest.reductions):
        raise Unsupported("it finds moments only where all reductions have the same axes")
    walk = _choose_walk(nest, device)
    kernel = _Writer(nest, walk).kernel(device)
    if not (walk.is_full and walk.block[1] > 1):  # Spare threads would read the last row again.
        # The last sweep's thread for a point has read it, and nothing reads it later.
        read = [x for x in nest.swept_inputs if x.shape == nest.shape and x not in nest.leaves]
        written = [store.output for store in nest.sweeps[-1].stores]
        kernel.in_place = [(nest.place[x], nest.place[y]) for x in read for y in written]
    return kernel


def _choose_walk(nest: LoopNest, device: DeviceInfo) -> Walk:
    kept, reduced = nest.kept_loops, nest.loops(nest.axes)
    innermost = next(axis for axis in reversed(nest.order) if nest.shape[axis] > 1)
    is_short = points(reduced) <= HELD_ELEMENTS and kept[-1].size >= WARP
    if innermost not in nest.axes and is_short and not nest.crossing:
        return held_columns(nest, kept, reduced)
    if len(nest.sweeps) > 1 or nest.crossing:
        return held_rows(nest, kept, reduced, device)
    if innermost not in nest.axes:
        return columns(nest, kept, reduced, device)
    walk = columns_of_runs if has_short_runs(nest, kept, reduced) else streamed_rows
    return walk(nest, kept, reduced, device)


class _Writer:
    """A total that several blocks add to is left in parts, which a second launch joins.

    That holds for crossing reductions, and for all where rows are too few to fill the GPU.
    """

    def __init__(self, nest: LoopNest, walk: Walk) -> None:
        self.nest, self.walk = nest, walk
        self.source = Source(nest, "reduce.cuh")
        self.results = results = running_results(nest)
        self.totals = {n.outputs[0]: name for each in results for n, name in each.names.items()}
        self.crossing = [each for each in results if each.node in nest.crossing]
        self.direct = [each for each in results if each not in self.crossing]
        self.parted = self.crossing or (self.direct if walk.may_split else [])
        self.running_bytes = max(each.bytes for each in results)
        self.part_words = ceil_div(self.running_bytes, 8)  # Each part gets room for the widest.
        self.over = "reduced" if nest.crossing else "kept"  # The space that the parts lie over.
        self.parts = walk.grid[0] // walk.blocks if nest.crossing else walk.grid[1]
        self.packs_along = (walk.reduced if walk.kind == "Rows" else walk.kept)[-1]
        spaces = Loops("reduced", walk.reduced), Loops("kept", walk.kept)
        self.indexer = Indexer(
            self.source, *spaces, self.packs_along, aligned=walk.ragged_like is None
        )

    def kernel(self, device: DeviceInfo) -> GeneratedKernel:
        body = self._turns() if self.walk.takes_turns else self._one_turn()
        launch = self._launch("sweep", self.walk, body)
        is_plain = self.walk.kind == "Rows" and self.walk.blocks == 1 and not self.nest.crossing
        finished = self.source.joinable_kernel if is_plain else self.source.kernel
        if not self.parted:
            return finished(device, launch)
        loops = self.walk.reduced if self.nest.crossing else self.walk.kept
        totals = self.nest.kept_loops if self.walk.run > 1 else loops
        joining = walk_over_parts(totals, self.parts, self.walk.run)
        join = self._launch("join", joining, self._join(joining))
        if self.parts * self.walk.run == 1 and not self.nest.crossing:
            return finished(device, launch)
        size = 8 * self.part_words * len(self.parted) * self.parts * points(loops)
        return finished(device, launch, join, workspace_bytes=size)

    def _launch(self, name: str, walk: Walk, body: list[str]) -> Launch:
        bounds = f"__launch_bounds__({math.prod(walk.block)}, {walk.resident_blocks})"
        cluster = f" __cluster_dims__({walk.blocks})" * (walk.blocks > 1)
        return Launch(
            self.source.add_entry(name, bounds + cluster, [FOLLOW, *body]), walk.grid, walk.block
        )

    def _opening(self, walk: Walk, kept: str, reduced: str) -> list[str]:
        index = self.source.index_type
        space = templated("Space", index, len(walk.reduced))
        team = [0 if walk.sets_team_at_launch else walk.threads]
        if walk.kind == "Rows":
            team += [walk.blocks, len(self.direct), walk.is_full]
        settings = space, *team, walk.width, walk.depth, self.running_bytes
        kind, rows = walk.kind, f"{kept}.count()"
        if walk.ragged_like is not None:
            kind, rows = "RaggedRows", f"{kept}, {self._kept_strides(walk.ragged_like)}"
        return [
            self.source.space(kept, walk.kept, index),
            self.source.space(reduced, walk.reduced, index),
            f"using Walker = {templated(kind, *settings)};",
            f"const Walker walk({reduced}, {rows});",
        ]

    def _one_turn(self) -> list[str]:
        lines = self._opening(self.walk, "kept", "reduced")
        lines += [*self._holders(self.nest.swept_operands), *self._read(self.walk.held)]
        lines += ["walk.begin();", *self._sweeps(), "if (!walk.writes) return;"]
        if self.parted:
            place = "blockIdx.y * kept_count + walk.answers_for"
            parts = [f"store({self._parts(x)} + ({place}), {x.joined});" for x in self.parted]
            if self.walk.run > 1:
                return lines + parts
            lines += ["if (gridDim.y > 1) {", *indented([*parts, "return;"]), "}"]
        return lines + self._stores(self.nest.final_stores, "kept", self.walk.kept)

    def _turns(self) -> list[str]:
        """Each block takes many rows, and loads the next while it works on one."""
        nest, held = self.nest, self.walk.held
        lanes = str(self.walk.depth * self.walk.width)
        before = self._opening(self.walk, "kept", "reduced")
        inputs = nest.swept_inputs
        vectors = [value for value in inputs if value not in held]  # The same for every row.
        before += [*self._holders(held, "next"), *self._read(held, "next")]
        before += [*self._holders(vectors), *self._read(vectors), "walk.begin();"]
        turn = [
            "const Walker walk(reduced, kept.count(), turn);",
            "const Walker ahead(reduced, kept.count(), turn + 1);",
            "if (!walk.has_work) break;",
            *(f"auto {self._name(value)} = {self._name(value, 'next')};" for value in held),
            *(
                f"{self._name(value, 'next')}.base = {self._base(value, 'ahead')};"
                for value in held
            ),
            *self._read(held, "next", "ahead"),
            *self._holders([value for value in nest.swept_operands if value not in inputs]),
            *self._sweeps(),
        ]
        if stores := self._stores(nest.final_stores, "kept", self.walk.kept):
            turn += ["if (walk.writes) {", *indented(stores), "}"]
        return [
            *before,
            *(each.over_terms(lanes) for each in self.crossing),
            "for (int turn = 0;; ++turn) {",
            *indented(turn),
            "}",
            *(f"walk.park({each.name}_running, {self._parts(each)});" for each in self.crossing),
        ]

    def _sweeps(self) -> list[str]:
        walk, known = self.walk, dict(self.totals)
        saved = dict.fromkeys(walk.saved, "saved[lane]")
        lines = [f"{value.dtype.computed_in} saved[{walk.depth * walk.width}];" for value in saved]
        for number, sweep in enumerate(self.nest.sweeps):
            lines += self.source.expressions.statements(self._once_a_row(sweep, known), known)
            at_hand, to_save = (known | saved, {}) if number else (known, saved)
            results = [each for each in self.results if each.node in sweep.reductions]
            own = Sweep([each.node for each in results], sweep.stores)
            formula, operands = self.source.formula(f"sweep{number}", own, at_hand, to_save)
            direct = {each: at for at, each in enumerate(self.direct) if each in results}
            lines += [*(each.over_terms() for each in direct), *formula]
            arguments = ", ".join([f"sweep{number}", *map(self._name, operands)])
            if walk.is_one_batch:
                late = [
                    v for v in self.nest.inputs_for(sweep.values, at_hand) if v not in walk.held
                ]
                late = [v for v in late if v in self.nest.iotas or not walk.takes_turns]
                lines += [*self._read(late), f"walk.apply({arguments});"]
            else:
                is_backwards = walk.may_split and walk.ragged_like is None
                lines.append(f"walk.sweep{'_backwards' * is_backwards}({arguments});")
            lines += [line for each, at in direct.items() for line in each.posted(at)]
            lines += ["walk.meet();"] * bool(direct)
            lines += [line for each, at in direct.items() for line in each.totals(at)]
        return lines

    def _once_a_row(self, sweep: Sweep, known: dict[Value, str]) -> list[Node]:
        """The nodes of a sweep that need only totals, such as a mean or a reciprocal."""
        at_hand, nodes = set(known), []
        for node in self.nest.nodes_for(sweep.values, known):
            if at_hand.issuperset(node.arrays):
                at_hand.update(node.outputs)
                nodes.append(node)
        return nodes

    def _join(self, walk: Walk) -> list[str]:
        has_runs = self.walk.run > 1
        space = "totals" if has_runs else self.over
        lines = self._opening(walk, space, "parts")
        first = "walk.loads_at" + " * parts_size1" * has_runs
        strides = braced(f"{self.over}_count", *["1"] * has_runs)
        for each in self.parted:
            holder = f"Parts<{each.type}, {len(walk.reduced)}, {walk.depth}> {each.name}_parts"
            lines += [holder + braced(f"{self._parts(each)} + {first}", strides) + ";"]
            lines += [each.over_parts()]
        parameters = ", ".join(f"{each.type} {each.name}_part" for each in self.parted)
        adds = " ".join(f"{each.name}_running.add(lane, {each.name}_part);" for each in self.parted)
        holders = (f"{each.name}_parts" for each in self.parted)
        lines += call(f"walk.sweep([&](int lane, {parameters}) {{ {adds} }}", holders)
        lines += [line for at, each in enumerate(self.parted) for line in each.totals(at)]
        stores = self.nest.crossing_stores if self.nest.crossing else self.nest.final_stores
        return [*lines, "if (!walk.writes) return;", *self._stores(stores, space, walk.kept)]

    def _parts(self, result: Running) -> str:
        size = f"{self.source.number('splits', self.parts)} * {self.over}_count"
        start = f"workspace + {self.parted.index(result) * self.part_words} * {size}"
        return f"reinterpret_cast<{result.type}*>({start})"

    def _stores(self, stores: list[Store], space: str, loops: Sequence[Axis]) -> list[str]:
        """Write the outputs that have one element for each total."""
        if not stores:
            return []
        source = self.source
        formula, operands = source.formula("finish", Sweep([], stores), self.totals)
        indexer = Indexer(source, Loops(space, loops))
        holders = [
            "".join(indexer.holder(value, 1, 1))
            if value in self.nest.leaves
            else source.holder(value, len(loops), 1, 1)
            + braced(source.pointer(value), source.strides(space, loops, value))
            for value in operands
        ]
        finish = call(f"map_point({space}, walk.answers_for, finish", holders)
        return [*indexer.take_declarations(), *formula, *finish]

    def _holders(self, operands: Iterable[Value], prefix: str = "a") -> list[str]:
        lines = []
        for value in operands:
            holder = "".join(self._holder(value))
            holder = holder if self.walk.ragged_like is None else f"with_edge({holder})"
            lines += [
                *self.indexer.take_declarations(),
                f"auto {self._name(value, prefix)} = {holder};",
            ]
        return lines

    def _holder(self, value: Value) -> tuple[str, str]:
        source, walk, at = self.source, self.walk, self.nest.place[value]
        if value in self.nest.leaves:
            return self.indexer.holder(value, walk.width, walk.depth, "walk.loads_at")
        width = walk.width if self.packs_along.strides[at] else 1
        is_plain = walk.reduced[-1].strides[at] in (0, 1)
        strides = source.strides("reduced", walk.reduced, value, fix_inner=is_plain)
        depth = walk.depth if any(loop.strides[at] for loop in walk.reduced) else 1
        kind = source.holder(value, len(walk.reduced), width, depth)
        if walk.ragged_like is not None and width > 1:
            own, led = (
                row_shifts(self.nest, v, walk.kept, width) for v in (value, walk.ragged_like)
            )
            if own != led:
                return f"Unaligned<{kind}>", braced(braced(self._base(value), strides))
        return kind, braced(self._base(value), strides)

    def _base(self, value: Value, walker: str = "walk") -> str:
        if value in self.nest.leaves:
            return self.indexer.base(value, f"{walker}.loads_at")
        offset = f"{self._kept_strides(value)}.offset(kept, {walker}.loads_at)"
        base = f"{self.source.pointer(value)} + {offset}"
        is_one_word = self.walk.width * value.dtype.itemsize <= 4
        return f"opaque({base})" if self.walk.sets_team_at_launch and is_one_word else base

    def _kept_strides(self, value: Value) -> str:
        kept = self.walk.kept
        return f"Strides<{len(kept)}>{braced(self.source.strides('kept', kept, value))}"

    def _read(self, inputs: Sequence[Value], prefix: str = "a", walker: str = "walk") -> list[str]:
        names = ", ".join(self._name(value, prefix) for value in inputs)
        return [f"{walker}.read({names});"] if inputs else []

    def _name(self, value: Value, prefix: str = "a") -> str:
        return f"{prefix}{self.nest.place[value]}"
