"""A generated kernel's source: its signature, its index spaces and its formulas."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from oprt.backends.loop_nest import LoopNest, Site, Sweep
from oprt.backends.nvrtc.cpp import Entry, braced, indented, module_text
from oprt.backends.nvrtc.expressions import Expressions, missing
from oprt.backends.nvrtc.integers import divisor
from oprt.backends.nvrtc.launches import GeneratedKernel, Launch, moved_by, should_launch_dependent
from oprt.dtypes import DType
from oprt.graph.indexing import Access, Outside
from oprt.graph.ir import Node, Scalar, Value
from oprt.layout import INT32_REACH, Axis, Strides, extent
from oprt.specs import DeviceInfo

STENCIL_LOADS = 3  # The fewest in a kernel that is treated as a stencil.


def _passed_literals(nest: LoopNest) -> set[Value]:
    """Beside a reduction, any number may come from a size, as in `x.sum() / len(x)`."""
    if not nest.axes:
        return set()
    region = nest.region
    # A 16-bit quotient can differ with its divisor passed, and all that recompute one must agree.
    recomputes = any(v in region.recomputed for node in region.graph.nodes for v in node.outputs)
    return {
        value
        for node in nest.graph.nodes
        if node.builtin != "Pow" and not (recomputes and node.outputs[0].dtype.is_half)
        for value in node.inputs
        if isinstance(value, Scalar) and value.literal
        if abs(float(value.evaluate(()))) not in (0, 1, math.inf)
    }


class Source:
    """A module under construction. All its entry points take the same arguments."""

    def __init__(self, nest: LoopNest, header: str, operands: Sequence[Value] = ()) -> None:
        """`operands` are the kernel's, where the nest is only its epilogue."""
        self.nest, self.operands = nest, operands or nest.operands
        self._place: Callable[[Value], int] = operands.index if operands else nest.place.__getitem__
        self.expressions = Expressions(nest.graph.nodes, _passed_literals(nest), self._fetch)
        self.numbers: dict[str, int] = {}  # Sizes and strides: arguments, so that they may change.
        self._by_strides: dict[Strides, int] = {}
        self.header = header
        self.entries: list[Entry] = []
        # Only letters, digits and underscores from an op's name reach the source.
        names = [
            re.sub(r"\W", "", node.op.name, flags=re.ASCII) for node in nest.region.graph.nodes
        ]
        self._stem = "_".join(["oprt", *list(dict.fromkeys(names))[:4]])[:80]

    def number(self, name: str, value: int) -> str:
        self.numbers[name] = value
        return name

    def integer(self, name: str, value: int) -> str:
        """A `number` that is read in 32 bits."""
        return f"int({self.number(name, value)})"

    @functools.cached_property
    def index_type(self) -> DType:
        nest, layouts = self.nest, self.nest.region.layouts
        ends = [end for v in nest.operands for end in extent(v.shape, layouts[v].strides)]
        ends += [size for v in nest.indexed_arrays for size in v.shape]
        for site in nest.place if nest.iotas or nest.accesses else ():
            reach = nest.function(site).reach(nest.shape)
            ends += [reach.start, reach.stop]
        is_small = max(math.prod(nest.shape), *map(abs, ends)) < INT32_REACH
        return DType.int32 if is_small else DType.int64

    def space(self, name: str, loops: Sequence[Axis], index: DType) -> str:
        """Declare the `Space` that walks `loops`."""
        return self.space_of(name, [loop.size for loop in loops], index)

    def space_of(self, name: str, sizes: Sequence[int], index: DType = DType.int32) -> str:
        return f"const Space<{index}, {len(sizes)}> {name}{self.space_fields(name, sizes, index)};"

    def space_fields(self, name: str, sizes: Sequence[int], index: DType = DType.int32) -> str:
        count = self.number(f"{name}_count", math.prod(sizes))
        divisors = []
        for axis, size in enumerate(sizes[1:], 1):
            parts = divisor(size, index)._asdict()
            names = [self.number(f"{name}_{part}{axis}", value) for part, value in parts.items()]
            divisors.append(braced(*names))
        return braced(count, braced(*divisors))

    def strides(
        self, name: str, loops: Sequence[Axis], operand: Site, *, fix_inner: bool = False
    ) -> str:
        """An operand's strides along `loops`. A fixed inner stride is written as a constant."""
        at = self._first_alike(operand)
        free = loops[:-1] if fix_inner else loops
        # Elsewhere zeros stay arguments, so that one row gets the kernel that many do.
        fixes_zeros = bool(self.nest.accesses) and not self.nest.axes
        names = [
            self.number(f"p{at}_{name}{axis}", loop.strides[at])
            if loop.strides[at] or not fixes_zeros
            else "0"
            for axis, loop in enumerate(free)
        ]
        return braced(*names, *[str(loops[-1].strides[at])] * fix_inner)

    def _first_alike(self, site: Site) -> int:
        """A stencil's taps share their strides' names, and so the work of finding an offset."""
        nest = self.nest
        if len(nest.accesses) < STENCIL_LOADS:
            return nest.place[site]
        return self._by_strides.setdefault(nest.strides(site), nest.place[site])

    def start(self, site: Site) -> str:
        """Its value, or its offset, at the first point."""
        at, nest = self.nest.place[site], self.nest
        is_plain = at < len(nest.operands) and site not in nest.accesses
        return "0" if is_plain else self.number(f"p{at}_start", nest.function(site).start)

    def indexings(self, access: Node, array: Value, names: Mapping[Value, str]) -> list[str]:
        """The calls that move a `Spot` along each axis of `array` that has an index."""
        pointer, strides = self.pointer(array), self.nest.region.layouts[array].strides
        axes = [at for at, axis in enumerate(access.attributes["axes"]) if axis is None]
        method = "indexed" if Outside.of(access) is Outside.nan else "moved"
        return [
            f".{method}({self.expressions.read(index, index.dtype, names)}, "
            f"{self.number(f'{pointer}_size{axis}', array.shape[axis])}, "
            f"{self.number(f'{pointer}_jump{axis}', strides[axis])})"
            for axis, index in zip(axes, Access.indices(access), strict=True)
        ]

    def _fetch(self, load: Node, names: Mapping[Value, str]) -> str:
        array = load.inputs[0]
        spot = "".join([f"Spot<{self.index_type}>{{0}}", *self.indexings(load, array, names)])
        return f"fetch({self.pointer(array)}, {spot}, {missing(load)})"

    def formula(
        self, name: str, sweep: Sweep, known: dict[Value, str], saved: Mapping[Value, str] = {}
    ) -> tuple[list[str], list[Value]]:
        """Declare a lambda over one element of each operand, and list those operands.

        `known` names the totals so far. The running result of a reduction is `<total>_running`.
        Each `saved` value is also assigned to the variable that it has there.
        """
        inputs = self.nest.inputs_for(sweep.values, known)
        outputs = [store.output for store in sweep.stores]
        names = known | {value: self.element(value) for value in inputs}
        nodes = self.nest.nodes_for(sweep.values, known)
        body = self.expressions.statements(nodes, names)
        body += [f"{variable} = {names[value]};" for value, variable in saved.items()]
        for node in sweep.reductions:
            (x,), (total,) = node.inputs, node.outputs
            dtype = total.dtype.computed_in
            factors = node.builtin == "ReduceSum" and self.expressions.factors(x, dtype, names)
            term = factors or self.expressions.read(x, dtype, names)
            body.append(f"{known[total]}_running.add(lane, {term});")
        rounded = {  # A store rounds float32 anyway, and in pairs, so such a cast need not.
            node.outputs[0]: node.inputs[0]
            for node in nodes
            if node.builtin == "Cast" and node.inputs[0].dtype is node.outputs[0].dtype.computed_in
        }
        for output, value in sweep.stores:
            result = self.expressions.read(
                rounded.get(value, value), output.dtype.computed_in, names
            )
            body.append(f"{self.element(output)} = {result};")
        parameters = ["int lane", *(f"{v.dtype.computed_in} {self.element(v)}" for v in inputs)]
        parameters += [f"{v.dtype.computed_in}& {self.element(v)}" for v in outputs]
        head = f"const auto {name} = [&]({', '.join(parameters)}) INLINE_LAMBDA {{"
        return [head, *indented(body), "};"], inputs + outputs

    def holder(self, operand: Value, rank: int, width: int, depth: int) -> str:
        """The type that holds a thread's share of an operand."""
        if self.nest.is_output(operand):
            return f"Output<{operand.dtype}, {rank}, {width}>"
        return f"Input<{operand.dtype}, {rank}, {width}, {depth}>"

    def element(self, operand: Value) -> str:
        return f"{'y' if self.nest.is_output(operand) else 'x'}{self.nest.place[operand]}"

    def pointer(self, operand: Value) -> str:
        return f"p{self._place(operand)}"

    def add_entry(self, suffix: str, bounds: str, body: list[str]) -> str:
        name = f"{self._stem}_{suffix}"
        self.entries.append(Entry(name, bounds, body))
        return name

    def kernel(
        self,
        device: DeviceInfo,
        *launches: Launch,
        workspace_bytes: int = 0,
        is_dependent: bool = False,
    ) -> GeneratedKernel:
        is_dependent = is_dependent or should_launch_dependent(
            launches[0], moved_by(self.nest), device
        )
        self.number("is_dependent", is_dependent)
        scalars = [scalar for _, scalar in self.expressions.scalars]
        numbers, operands = tuple(self.numbers.values()), len(self.operands)
        return GeneratedKernel(
            self.text(self.operands),
            device,
            launches,
            operands,
            numbers,
            scalars,
            workspace_bytes,
            is_dependent,
        )

    def joinable_kernel(
        self, device: DeviceInfo, *launches: Launch, workspace_bytes: int = 0
    ) -> GeneratedKernel:
        """For members.py. It may use no cluster, and must leave some shared memory to spare."""
        kernel = self.kernel(device, *launches, workspace_bytes=workspace_bytes)
        kernel.join_key = kernel.source, *((each.entry, each.block) for each in launches)
        kernel.origin = self
        return kernel

    def text(self, operands: Iterable[Value], *more_parameters: str) -> str:
        inputs = set(self.nest.graph.inputs)
        pointers = [f"{'const ' * (v in inputs)}{v.dtype}* {self.pointer(v)}" for v in operands]
        parameters = [
            *pointers,
            *(f"{scalar.dtype} {name}" for name, scalar in self.expressions.scalars),
            "int64* workspace",
            *(f"int64 {name}" for name in self.numbers),
            *more_parameters,
        ]
        return module_text(self.header, parameters, self.entries)
