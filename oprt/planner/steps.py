"""What a plan is for, and what it is made of."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from oprt.backends.contract import Kernel, Region
from oprt.backends.registry import BUILT_IN, get_backend, preferred
from oprt.graph.ir import Node
from oprt.layout import Shape
from oprt.planner.placement import Place
from oprt.specs import DeviceInfo

Offer = tuple[int, str]  # A region's turn in the planning, and a backend's name.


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
    is_exact: bool = False  # Whether its results may meet a step function in a later plan.

    def claims(self, node: Node) -> bool:
        """Whether the named backend, or else a preferred or built-in one, wants it whole."""
        named = node.origin.backend
        if node.pointwise and not named:  # It stays whole anyway, and may join a chain.
            return False
        backends = map(get_backend, [named] if named else [*preferred(self.prefer), *BUILT_IN])
        return any(each.device_type == self.info.type and each.claims(node) for each in backends)


@dataclass(eq=False)
class Step:
    """One kernel, and where its operands lie."""

    offer: Offer
    nodes: Sequence[Node]
    kernel: Kernel
    inputs: list[Place]
    outputs: list[Place]
    declined: dict[str, str]
    shapes: list[Shape]  # Of the inputs, and then the outputs.
    region: Region
    timings: dict[str, float] = field(default_factory=dict)  # Of the candidates, if it was tuned.

    @property
    def backend(self) -> str:
        return self.offer[1]

    @property
    def bytes(self) -> int:
        """The size of its operands. A broadcast one counts once."""
        pairs = zip(self.shapes, self.inputs + self.outputs, strict=True)
        return sum(min(math.prod(shape), p.root.size) * p.root.dtype.itemsize for shape, p in pairs)

    @property
    def ops(self) -> tuple[str, ...]:
        """The calls that the kernel does all or part of."""
        return tuple(origin.name for origin in dict.fromkeys(node.origin for node in self.nodes))
