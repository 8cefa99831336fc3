"""The C++ that holds a thread's share of an iota, a load or a write. See indexing.cuh."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from oprt.backends.loop_nest import Site
from oprt.backends.nvrtc.cpp import braced, indented
from oprt.backends.nvrtc.expressions import missing
from oprt.backends.nvrtc.source import Source
from oprt.graph.indexing import LOAD, Access
from oprt.graph.ir import Node, Scalar, Value
from oprt.layout import Axis


class Loops(NamedTuple):
    """A `Space` that the kernel has declared."""

    name: str
    axes: Sequence[Axis]


class Indexer:
    """For threads that walk `space`, each from its own point of `outer`, if there is one.

    A pack runs along the loop `inner`. If it is `aligned`, it starts at a multiple of its width.
    """

    def __init__(
        self,
        source: Source,
        space: Loops,
        outer: Loops | None = None,
        inner: Axis | None = None,
        *,
        aligned: bool = True,
    ) -> None:
        self._source, self._nest = source, source.nest
        self._space, self._outer, self._is_aligned = space, outer, aligned
        self._inner = inner or space.axes[-1]
        self._locators: dict[Value, str] = {}
        self._declarations: list[str] = []

    def take_declarations(self) -> list[str]:
        """What must come ahead of the holders since the last call."""
        lines, self._declarations = self._declarations, []
        return lines

    def holder(self, value: Value, width: int, depth: int, row: str = "0") -> tuple[str, str]:
        """Its type and its initializer. `row` is the thread's point of the outer space."""
        nest = self._nest
        width = width if nest.varies_along(value, self._inner) else 1
        if (node := nest.accesses.get(value)) is None:
            kind = f"{value.dtype}, {len(self._space.axes)}, {width}, {depth}"
            strides = self._strides(value, self._space)
            fields = self.base(value, row), strides, self._step(value)
            multiple = width if self._starts_packs(value, width) else 1
            return f"Positions<{kind}, {multiple}>", braced(*fields)
        locator = self._locator(value)
        settings = f"Lanes::{self._lanes(value, width)}, decltype({locator})"
        located = braced(self._array(value), locator, row)
        if node.op is LOAD and (repeats := self._repeats(value, width)) > 1:
            width, settings = width // repeats, f"Lanes::adjacent, decltype({locator}), {repeats}"
        if node.op is LOAD:
            kind = f"Gathered<{value.dtype}, {width}, {depth}, {settings}>"
            return kind, braced(located, missing(node))
        return f"Scattered<{value.dtype}, {width}, {settings}>", braced(located)

    def base(self, value: Value, row: str) -> str:
        """What moves its holder to another point of the outer space."""
        if value in self._nest.accesses:
            return row
        return " + ".join([self._source.start(value), *self._offset(value, self._outer, row)])

    def is_one_access(self, value: Value, width: int) -> bool:
        """Whether each pack of an operand, a load or a write is whole and aligned in memory."""
        nest, jumps = self._nest, list[int]()
        array = nest.array_of(value) if value in nest.accesses else value
        layout = nest.region.layouts[array]
        if node := nest.accesses.get(value):
            axes = zip(node.attributes["axes"], layout.strides, strict=True)
            jumps = [stride for axis, stride in axes if axis is None]
        is_aligned = layout.alignment % (width * value.dtype.itemsize) == 0
        return is_aligned and math.gcd(*jumps) % width == 0 and self._starts_packs(value, width)

    def _starts_packs(self, site: Site, width: int) -> bool:
        """Whether it counts along each pack, from a multiple of the width."""
        at, loops = self._nest.place[site], [*self._space.axes, *(self._outer or ("", ()))[1]]
        steps = [loop.strides[at] for loop in loops if loop is not self._inner]
        counts = self._is_aligned and self._inner.strides[at] == 1
        return counts and math.gcd(self._nest.function(site).start, *steps) % width == 0

    def _lanes(self, value: Value, width: int) -> str:
        """As `Lanes` in indexing.cuh."""
        nest = self._nest
        if width == 1 or self._step(value) != "1" or nest.has_index_along(value, self._inner):
            return "apart"
        moving = [guard for guard in nest.guards(value) if self._inner.strides[nest.place[guard]]]
        is_uncut = all(self._starts_packs(g, width) and g.size % width == 0 for g in moving)
        return "aligned" if is_uncut and self.is_one_access(value, width) else "adjacent"

    def _repeats(self, load: Value, width: int) -> int:
        """How many lanes share each element of a row that is read at i >> k, or else 1."""
        nest, inner = self._nest, self._inner
        node, strides = nest.accesses[load], nest.region.layouts[nest.array_of(load)].strides
        jumps = (s for axis, s in zip(node.attributes["axes"], strides, strict=True) if not axis)
        moving = [
            (index, jump)
            for index, jump in zip(Access.indices(node), jumps, strict=True)
            if any(nest.varies_along(x, inner) for x in nest.inputs_for([index]))
        ]
        sites = nest.place[load], *(nest.place[guard] for guard in nest.guards(load))
        if any(inner.strides[site] for site in sites):
            return 1
        match [(nest.nodes_for([index]), jump) for index, jump in moving]:
            case [([Node(builtin="RightShift", inputs=(at, Scalar(literal=True) as bits))], 1)]:
                if at in nest.iotas and self._starts_packs(at, width):
                    return 1 << min(max(int(bits.evaluate(())), 0), width.bit_length() - 1)
        return 1

    def _array(self, value: Value) -> str:
        return self._source.pointer(self._nest.array_of(value))

    def _step(self, site: Site) -> str:
        at = self._nest.place[site]
        step = self._inner.strides[at]
        return (
            str(step)
            if step in (0, 1)
            else self._source.number(f"p{at}_{self._space.name}_step", step)
        )

    def _strides(self, site: Site, loops: Loops) -> str:
        is_plain = loops.axes[-1].strides[self._nest.place[site]] in (0, 1)
        return self._source.strides(loops.name, loops.axes, site, fix_inner=is_plain)

    def _offset(self, site: Site, loops: Loops | None, point: str) -> list[str]:
        at = self._nest.place[site]
        if loops is None or not any(axis.strides[at] for axis in loops.axes):
            return []
        strides, index = self._strides(site, loops), self._source.index_type
        return [
            f"Strides<{len(loops.axes)}>{braced(strides)}.offset({loops.name}, {index}({point}))"
        ]

    def _position(self, site: Site) -> str:
        """Inside a locator."""
        index = self._source.index_type
        terms = [f"{index}({self._source.start(site)})"]
        terms += self._offset(site, self._outer, "row") + self._offset(site, self._space, "at")
        if (step := self._step(site)) != "0":
            terms.append(f"lane * {index}({step})")
        return " + ".join(terms)

    def _element(self, value: Value) -> str:
        """Inside a locator, which reads its indices one at a time."""
        if node := self._nest.accesses.get(value):
            spot = f"{self._locator(value)}(row, at, lane)"
            return f"fetch({self._array(value)}, {spot}, {missing(node)})"
        if value in self._nest.iotas:
            return self._position(value)
        return f"widen({self._source.pointer(value)}[{self._position(value)}])"

    def _locator(self, value: Value) -> str:
        if value in self._locators:
            return self._locators[value]
        nest, source, index = self._nest, self._source, self._source.index_type
        node, at = nest.accesses[value], nest.place[value]
        indices = list(Access.indices(node))
        names = {x: source.element(x) for x in nest.inputs_for(indices)}
        body = [f"const {x.dtype.computed_in} {names[x]} = {self._element(x)};" for x in names]
        body += source.expressions.statements(nest.nodes_for(indices), names)
        spot = [f"return Spot<{index}>{braced(self._position(value))}"]
        for guard in nest.guards(value):
            size = source.number(f"p{nest.place[guard]}_size", guard.size)
            spot.append(f".within({self._position(guard)}, {size})")
        spot += source.indexings(node, nest.array_of(value), names)
        name = self._locators[value] = f"locate{at}_in_{self._space.name}"
        head = f"const auto {name} = [&](int64 row, {index} at, int lane) INLINE_LAMBDA {{"
        self._declarations += [head, *indented([*body, "\n    ".join(spot) + ";"]), "};"]
        return name
