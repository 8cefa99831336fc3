"""Kernels of one source, on arrays of any sizes, in as few launches as hold their arguments."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from oprt.backends.contract import Kernel
from oprt.backends.nvrtc.cpp import HEADERS, indented
from oprt.backends.nvrtc.launches import (
    ARGUMENT_BYTES,
    MAX_GRID,
    GeneratedKernel,
    Launch,
    moved_by,
    should_launch_dependent,
)
from oprt.backends.nvrtc.source import Source
from oprt.dtypes import DType
from oprt.errors import Unsupported
from oprt.layout import WORKSPACE_ALIGNMENT, rounded_up
from oprt.picking import picker


class JoinedKernel(Kernel):
    """Each entry point's arguments are a `Members`, as in members.cuh."""

    def __init__(self, members: Sequence[GeneratedKernel]) -> None:
        self._members, source = members, members[0].origin
        self._numbers = [name for name in source.numbers if name != "is_dependent"]
        self._types = members[0].types[:-1]
        slots = len(self._types) + len(self._numbers) + 4
        self._capacity = max((ARGUMENT_BYTES // 8 - 2) // slots, 1)
        self.source: str = self._text(source)
        self.scalars = [*{each.key: each for member in members for each in member.scalars}.values()]
        sizes = [rounded_up(each.workspace_bytes, WORKSPACE_ALIGNMENT) for each in members]
        *self._offsets, self.workspace_bytes = itertools.accumulate(sizes, initial=0)

    def _text(self, source: Source) -> str:
        inputs, scalars = set(source.nest.graph.inputs), source.expressions.scalars
        readers = [
            (source.pointer(x), f"address<{'const ' * (x in inputs)}{x.dtype}>")
            for x in source.nest.operands
        ]
        readers += [(name, f"scalar<{scalar.dtype}>") for name, scalar in scalars]
        values = {name: f"{read}(member, {at})" for at, (name, read) in enumerate(readers)}
        values |= {"workspace": "workspace_of(member)", "is_dependent": "is_dependent"}
        values |= {name: f"fixed[member].numbers[{at}]" for at, name in enumerate(self._numbers)}
        opening = ["const int member = members.enter();"]
        opening += [f"const auto {name} = members.{value};" for name, value in values.items()]
        kind = f"Members<{len(readers)}, {len(self._numbers)}, {self._capacity}>"
        lines = ['#include "members.cuh"', f'#include "{source.header}"', "namespace oprt {"]
        for name, bounds, body in source.entries:
            lines += ["", f'extern "C" __global__ void {bounds} {name}(']
            lines += [f"    const __grid_constant__ {kind} members) {{"]
            lines += [*indented([*opening, *body]), "}"]
        return "\n".join([*lines, "", "}  // namespace oprt", ""])

    def _places(self) -> list[list[int]]:
        """Where each member's operands and scalars are, among all that `launch` is given."""
        members, graph = self._members, self._members[0].origin.nest.graph
        reads, writes = len(graph.inputs), len(graph.outputs)
        first_output, first_scalar = reads * len(members), (reads + writes) * len(members)
        scalars = {each.key: at for at, each in enumerate(self.scalars, first_scalar)}
        return [
            [
                *range(at * reads, (at + 1) * reads),
                *range(first_output + at * writes, first_output + (at + 1) * writes),
                *(scalars[each.key] for each in member.scalars),
            ]
            for at, member in enumerate(members)
        ]

    def load(self, device: str) -> None:
        from oprt.cuda.compiler import load_module

        first, places = self._members[0], self._places()
        self._module = load_module(self.source, first.device.capability, HEADERS)
        self._launchers = []
        for stage in range(len(first.launches)):
            for start in range(0, len(places), self._capacity):
                batch = range(start, min(start + self._capacity, len(places)))
                padded = [*batch, *[start] * (self._capacity - len(batch))]
                pick = picker([place for at in padded for place in places[at]])
                self._launchers.append((pick, self._launcher(stage, batch)))

    def _launcher(self, stage: int, batch: range) -> Callable[..., None]:
        from oprt.cuda.launching import launcher

        members, spare = [self._members[at] for at in batch], self._capacity - len(batch)
        (entry, _, block), device = members[0].launches[stage], members[0].device
        grids = [member.launches[stage].grid for member in members]
        *first_blocks, blocks = itertools.accumulate(map(math.prod, grids), initial=0)
        if blocks > MAX_GRID[0]:
            raise Unsupported(f"it would need {blocks} blocks, past CUDA's limit")
        moved = [value for member in members for value in moved_by(member.origin.nest)]
        is_dependent = should_launch_dependent(Launch(entry, (blocks, 1), block), moved, device)
        fixed = [is_dependent, *first_blocks, *[blocks] * spare]
        for at, member, grid in zip(batch, members, grids, strict=True):
            fixed += [*grid, self._offsets[at]]
            fixed += [member.origin.numbers[name] for name in self._numbers]
        kernel, types = self._module.get_kernel(entry), [*self._types * self._capacity, DType.int64]
        return launcher(kernel, (blocks, 1), block, types, fixed, is_dependent=is_dependent)

    def launch(
        self,
        inputs: Sequence[int],
        outputs: Sequence[int],
        scalars: Sequence[Any],
        workspace: int,
        stream: Any,
    ) -> None:
        given = *inputs, *outputs, *scalars
        for pick, launch in self._launchers:
            launch(pick(given), (), (), workspace, stream)
