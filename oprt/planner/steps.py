"""What a plan is for, and what it is made of."""

from __future__ import annotations

import functools
import math
from collections.abc import Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from oprt.backends.contract import Backend, Kernel, Region
from oprt.backends.registry import BUILT_IN, get_backend, preferred, ranked
from oprt.dtypes import DType
from oprt.errors import ArgumentValueError
from oprt.graph.indexing import LOAD, WRITE
from oprt.graph.ir import Node, Value
from oprt.layout import Shape
from oprt.planner.places import Place
from oprt.settings import Leeway
from oprt.specs import DeviceInfo


class Offer(NamedTuple):
    backend: str
    structure: Hashable  # Of the region.


@dataclass(frozen=True)
class Target:
    """What a plan is for. With no `device` name, kernels are prepared but not loaded."""

    info: DeviceInfo
    device: str | None = None
    prefer: tuple[str, ...] = ()
    allow_tf32: bool = False
    vetoes: Mapping[Offer, str] = field(default_factory=dict)  # Offers refused for a float's value.
    tune: bool = False
    deterministic: bool = True
    convolutions: Leeway | None = None
    is_exact: bool = False  # Whether its results may meet a step function in a later plan.

    @functools.cached_property
    def is_tuning(self) -> bool:
        return self.tune and (self.device or "").startswith("cuda")

    @functools.cached_property
    def preferred(self) -> list[str]:
        return preferred(self.prefer)

    @functools.cached_property
    def backends(self) -> list[Backend]:
        return ranked(self.info.type, self.prefer)

    def leeway_of(self, node: Node) -> Leeway:
        own = self.convolutions if node.op.is_convolution else None
        return own or Leeway(self.allow_tf32, self.deterministic)

    def consulted_on(self, node: Node) -> list[Backend]:
        """Those whose wishes count. A plugin changes no default, but a declared op has none."""
        if named := node.origin.backend:
            return [each for each in [get_backend(named)] if each.device_type == self.info.type]
        if node.pointwise:  # It may join a chain.
            return []
        if not (node.op.builtin or node.body):
            return self.backends
        return [b for b in self.backends if b.name in BUILT_IN or b.name in self.preferred]

    def layouts_wanted(
        self, node: Node, row_major: Container[Value] = ()
    ) -> Mapping[Value, Sequence[int]]:
        """`row_major` has the caller's arrays that lie so, which no kernel reorders for free."""
        if node.op.is_convolution:  # Tensor cores read another order than other kernels do.
            allow_tf32, _ = self.leeway_of(node)
            is_given = all(x in row_major for x in node.inputs if math.prod(x.shape[2:]) > 1)
            known = {"allow_tf32": allow_tf32, "given_row_major": is_given}
            node = replace(node, attributes={**node.attributes, **known})
        for backend in self.consulted_on(node):
            if orders := backend.layouts(node):
                for value, order in orders.items():
                    is_operand = value in (*node.arrays, *node.outputs)
                    if not (is_operand and sorted(order) == list(range(value.ndim))):
                        raise ArgumentValueError(
                            f"{node.op.name}: the layouts of {backend.name!r} must give arrays of "
                            f"the node an order of all their axes, got {order} for {value!r}."
                        )
                return orders
        return {}


@dataclass(eq=False)
class Step:
    """One kernel, and where its operands lie."""

    offer: Offer
    region: Region
    kernel: Kernel
    inputs: list[Place]
    outputs: list[Place]
    declined: dict[str, str] = field(default_factory=dict)
    timings: dict[str, float] = field(default_factory=dict)  # Of the candidates, if it was tuned.
    members: Sequence[Step] = ()  # Those that horizontal fusion has made it of.

    @property
    def backend(self) -> str:
        return self.offer.backend

    @property
    def nodes(self) -> Sequence[Node]:
        return self.region.graph.nodes

    @functools.cached_property
    def workspace(self) -> Value:
        return Value((self.kernel.workspace_bytes,), DType.uint8)

    @property
    def buffers(self) -> list[Value]:
        """Each block of memory that it uses."""
        roots = [*dict.fromkeys([place.root for place in self.inputs + self.outputs])]
        return [*roots, self.workspace] if self.kernel.workspace_bytes else roots

    @property
    def operands(self) -> list[tuple[Shape, Place]]:
        """The inputs, and then the outputs."""
        shapes = (value.shape for value in self.region.layouts)
        return list(zip(shapes, self.inputs + self.outputs, strict=True))

    @property
    def bytes(self) -> int:
        """The size of its operands. A broadcast one counts once, and an indexed one in part."""
        sizes = {value: value.size for value in self.region.layouts}
        for node in self.nodes:
            if node.op is WRITE:
                sizes[node.inputs[0]] = 0
                sizes[node.outputs[0]] = math.prod(node.attributes["shape"])
            elif node.op is LOAD:
                sizes[node.inputs[0]] = node.outputs[0].size
        pairs = zip(sizes.values(), self.inputs + self.outputs, strict=True)
        return sum(min(size, root.size) * root.dtype.itemsize for size, (root, *_) in pairs)

    @property
    def ops(self) -> tuple[str, ...]:
        """The calls that the kernel does all or part of."""
        return tuple(origin.name for origin in dict.fromkeys(node.origin for node in self.nodes))
