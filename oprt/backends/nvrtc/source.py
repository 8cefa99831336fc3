"""The parts that generated kernels share: their signature, their index spaces and their launch."""

from __future__ import annotations

import functools
import math
import operator
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from oprt.backends.contract import Kernel
from oprt.backends.loop_nest import LoopNest, Site, Sweep
from oprt.backends.nvrtc.expressions import Expressions, missing
from oprt.dtypes import DType
from oprt.errors import Unsupported
from oprt.graph.indexing import Access, Outside
from oprt.graph.ir import Node, Scalar, Value
from oprt.layout import FULL_ALIGNMENT, Axis, Strides, extent, is_dense
from oprt.specs import DeviceInfo

HEADERS = Path(__file__).parent / "include"
FOLLOW = "if (is_dependent) follow_previous_kernel();"
# Programmatic dependent launch saves a microsecond or two, but then starts only a block in 1.2 ns.
FEW_BLOCKS, BUSY_BLOCK_BYTES = 2048, 8192
MAX_GRID, ARGUMENT_BYTES = (2**31 - 1, 2**16 - 1), 4096  # CUDA's limits for a launch.
STENCIL_LOADS = 3  # The fewest in a kernel that is treated as a stencil.
_INT32_REACH = 2**31 - 2**26  # Leaves room for the threads that start past the end.


def indented(lines: Iterable[str]) -> list[str]:
    return [textwrap.indent(line, "  ") for line in lines]


def braced(*items: str) -> str:
    return f"{{{', '.join(items)}}}"


def call(opening: str, arguments: Iterable[str]) -> list[str]:
    """A call statement, with each further argument on a line of its own."""
    return [f"{opening},", *indented([",\n".join(arguments) + ");"])]


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def power_of_two_from(count: int) -> int:
    return 1 << (count - 1).bit_length()


class Divisor(NamedTuple):
    """As in operands.cuh."""

    size: int
    magic: int
    shift: int


def divisor(size: int, index: DType = DType.int64) -> Divisor:
    """Granlund and Montgomery's division by an invariant integer."""
    shift, bits = (size - 1).bit_length(), 8 * index.itemsize
    magic = (2**bits * (2**shift - size)) // size + 1
    return Divisor(size, (magic + 2**63) % 2**64 - 2**63, shift)


class Entry(NamedTuple):
    name: str
    bounds: str
    body: list[str]


class Launch(NamedTuple):
    entry: str
    grid: tuple[int, int]
    block: tuple[int, int]


def should_launch_dependent(launch: Launch, moved: Iterable[Value], device: DeviceInfo) -> bool:
    blocks, size = math.prod(launch.grid), sum(v.size * v.dtype.itemsize for v in moved)
    pays = blocks <= FEW_BLOCKS or size >= blocks * BUSY_BLOCK_BYTES
    return pays and device.capability >= (9, 0)


def moved_by(nest: LoopNest) -> list[Value]:
    """What it surely reads and writes. Loads and windows may all be of one array, so one counts."""
    reached = [Value(node.attributes["shape"], v.dtype) for v, node in nest.accesses.items()]
    whole = list[Value]()
    for value in nest.operands:
        if value not in nest.indexed_arrays and value not in nest.accesses:
            is_whole = is_dense(value.shape, nest.region.layouts[value].strides)
            (whole if is_whole or nest.is_output(value) else reached).append(value)
    return whole + sorted(reached, key=lambda v: v.size * v.dtype.itemsize)[-1:]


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
        self.nest, self.operands = nest, operands or nest.operands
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

    @functools.cached_property
    def index_type(self) -> DType:
        nest, layouts = self.nest, self.nest.region.layouts
        ends = [end for v in nest.operands for end in extent(v.shape, layouts[v].strides)]
        ends += [size for v in nest.indexed_arrays for size in v.shape]
        for site in nest.place if nest.iotas or nest.accesses else ():
            reach = nest.function(site).reach(nest.shape)
            ends += [reach.start, reach.stop]
        is_small = max(math.prod(nest.shape), *map(abs, ends)) < _INT32_REACH
        return DType.int32 if is_small else DType.int64

    def space(self, name: str, loops: Sequence[Axis], index: DType) -> str:
        """Declare the `Space` that walks `loops`."""
        return f"const Space<{index}, {len(loops)}> {name}{self.space_fields(name, loops, index)};"

    def space_fields(self, name: str, loops: Sequence[Axis], index: DType) -> str:
        count = self.number(f"{name}_count", math.prod(loop.size for loop in loops))
        divisors = []
        for axis, (size, _) in enumerate(loops[1:], 1):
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
        return f"p{self.nest.place[operand]}"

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


def module_text(header: str, parameters: Sequence[str], entries: Iterable[Entry]) -> str:
    rows = [", ".join(parameters[at : at + 4]) for at in range(0, len(parameters), 4)]
    signature = "    " + ",\n    ".join(rows)
    lines = [f'#include "{header}"', "using namespace oprt;"]
    for name, bounds, body in entries:
        lines += ["", f'extern "C" __global__ void {bounds} {name}(']
        lines += [f"{signature}) {{", *indented(body), "}"]
    return "\n".join(lines) + "\n"


def pack_width(nest: LoopNest, operands: Iterable[Value], loop: Axis) -> int:
    """How many elements along the loop make a 16-byte access of the widest operand."""
    in_memory = [value for value in operands if value not in nest.iotas]
    moving = [value for value in in_memory if nest.varies_along(value, loop)]
    sizes = (value.dtype.itemsize for value in moving or in_memory or nest.operands)
    return FULL_ALIGNMENT // max(sizes)


class GeneratedKernel(Kernel):
    """Its entry points take the operands' addresses, the scalars, the workspace and `numbers`."""

    origin: Source  # If it has a `join_key`.

    def __init__(
        self,
        source: str,
        device: DeviceInfo,
        launches: Sequence[Launch],
        operands: int,
        numbers: Sequence[int],
        scalars: Sequence[Scalar] = (),
        workspace_bytes: int = 0,
        is_dependent: bool = False,
    ) -> None:
        for launch in launches:
            if any(map(operator.gt, launch.grid, MAX_GRID)):
                raise Unsupported(f"it would need {launch.grid} blocks, past CUDA's limit")
        self.is_dependent = is_dependent
        self.source: str = source
        self.scalars, self.workspace_bytes = scalars, workspace_bytes
        self.device, self.launches, self._numbers = device, launches, numbers
        self.types = [DType.int64] * operands + [scalar.dtype for scalar in scalars]
        self.types.append(DType.int64)  # The workspace.
        if 8 * (count := len(self.types) + len(numbers)) > ARGUMENT_BYTES:
            raise Unsupported(f"it would need {count} arguments, past CUDA's limit")

    def load(self, device: str) -> None:
        from oprt.cuda.compiler import load_module
        from oprt.cuda.launching import launcher

        self._module = load_module(self.source, self.device.capability, HEADERS)
        self._launchers = [
            launcher(
                self._module.get_kernel(entry),
                grid,
                block,
                self.types,
                self._numbers,
                is_dependent=self.is_dependent,
            )
            for entry, grid, block in self.launches
        ]
        if len(self._launchers) == 1:  # Saves a call on the hottest path.
            self.launch = self._launchers[0]  # type: ignore[method-assign]

    def launch(
        self,
        inputs: Sequence[int],
        outputs: Sequence[int],
        scalars: Sequence[Any],
        workspace: int,
        stream: Any,
    ) -> None:
        for launch in self._launchers:
            launch(inputs, outputs, scalars, workspace, stream)
