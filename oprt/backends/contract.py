"""What the planner offers a backend, and what it gets back."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Collection, Container, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from oprt.backends.operands import OperandViews
from oprt.dtypes import DType
from oprt.errors import Unsupported
from oprt.graph.ir import Graph, Node, Scalar, Value
from oprt.layout import FULL_ALIGNMENT, Layout, dense_strides, same_strides
from oprt.pickling import portable
from oprt.specs import DeviceInfo


@dataclass(frozen=True)
class Region:
    """Work for one kernel: a graph, and the layout of each of its inputs and outputs.

    Some output has elements. An output of a pointwise region may be exactly one of its inputs.
    """

    graph: Graph
    layouts: Mapping[Value, Layout]
    allow_tf32: bool = False
    deterministic: bool = True  # Whether every launch must give the same bits.
    recomputed: Container[Value] = ()  # Other kernels work these out too: round them as if stored.
    exact: Container[Value] = ()  # These lead to a step function: approximate nothing for them.

    def not_contiguous(self) -> list[Value]:
        """The operands that are not row-major and aligned to 16 bytes, for `unless_dense`."""
        return [
            value
            for value, (strides, alignment) in self.layouts.items()
            if alignment < FULL_ALIGNMENT
            or not same_strides(value.shape, strides, dense_strides(value.shape))
        ]

    def arrays(
        self, inputs: Sequence[int], outputs: Sequence[int], stream: Any
    ) -> Mapping[Value, Any]:
        """What `launch` is given, as tensors or on the CPU as NumPy arrays, for that call alone."""
        return self._views.at((*inputs, *outputs), stream)

    @functools.cached_property
    def _views(self) -> OperandViews:
        return OperandViews(self.graph, self.layouts)


class Kernel(abc.ABC):
    """A region, ready to run. Several threads may launch one kernel at once."""

    scalars: Sequence[Scalar] = ()  # The host numbers that `check` and `launch` are given.
    workspace_bytes: int = 0  # Read after `load`.
    workspace_advice: str | None = None  # How to need less. An out-of-memory error quotes it.
    source: str | None = None  # Shown by `explain`.
    # Why it is likely to be slower than other routes. It then runs only if its backend is named or
    # preferred, or if it wins in tuning.
    drawback: str | None = None
    # Each input and output, by place among the operands, that may be one array if they lie alike.
    in_place: Collection[tuple[int, int]] = ()
    join_key: Hashable = None  # Its backend can `join` kernels for which this is equal.

    def load(self, device: str) -> None:  # noqa: B027
        """Do the set-up that needs the device, which is current. May raise `Unsupported`."""

    def check(self, scalars: Sequence[Any]) -> None:  # noqa: B027
        """Raise `Unsupported` if the kernel cannot run with these values of its scalars."""

    def alternatives(self) -> Sequence[Kernel]:
        """Other loaded kernels for the same region, which tuning races against this one."""
        return ()

    @abc.abstractmethod
    def launch(
        self,
        inputs: Sequence[int],
        outputs: Sequence[int],
        scalars: Sequence[Any],
        workspace: int,
        stream: Any,
    ) -> None:
        """Run on these addresses. On a GPU, queue on `stream`, and never allocate or wait."""


@portable
class Slack(NamedTuple):
    """How far a vendor library falls short of oprt's accuracy rule for one op."""

    absolute: float = 0.0  # An error to allow besides the rule's, at |x| <= 1; it grows with |x|.
    finite_only: bool = False  # Whether NaN and infinite inputs may give anything.


class Backend(abc.ABC):
    name: str
    device_type: str  # "cuda" or "cpu".

    @abc.abstractmethod
    def prepare(self, region: Region, device: DeviceInfo) -> Kernel:
        """A kernel for the whole region, or raise `Unsupported(reason)`. Needs no device."""

    def compile_task(self, kernel: Kernel, device: DeviceInfo) -> Callable[[], object] | None:
        """Any slow part of the kernel's `load` that another thread can do first, with no device."""
        return None

    def join(self, kernels: Sequence[Kernel]) -> Kernel:
        """One kernel for independent ones. It takes all their inputs, and all their outputs."""
        raise Unsupported("it joins no kernels")

    def claims(self, node: Node) -> bool:
        """Whether it wants this composite whole, not its formula. A plugin must be asked for."""
        return False

    def takes_epilogue(self, node: Node) -> bool:
        """Whether to offer it this op with the pointwise ops that follow, as a MatMul always is."""
        return False

    def layouts(self, node: Node) -> Mapping[Value, Sequence[int]]:
        """For any of the op's arrays that it wants dense and aligned, the axes, outermost first."""
        return {}

    def version(self) -> str:
        """A tuning record made under another is not used. With none, no record is kept."""
        return ""

    def slack(self, op: str, dtype: DType) -> Slack:
        return Slack()
