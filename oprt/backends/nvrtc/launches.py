"""Loading and launching a generated kernel."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from oprt.backends.contract import Kernel
from oprt.backends.loop_nest import LoopNest
from oprt.backends.nvrtc.cpp import HEADERS
from oprt.dtypes import DType
from oprt.errors import Unsupported
from oprt.graph.ir import Scalar, Value
from oprt.layout import is_dense
from oprt.specs import DeviceInfo

if TYPE_CHECKING:
    from oprt.backends.nvrtc.source import Source

# Programmatic dependent launch saves a microsecond or two, but then starts only a block in 1.2 ns.
FEW_BLOCKS, BUSY_BLOCK_BYTES = 2048, 8192
MAX_GRID, ARGUMENT_BYTES = (2**31 - 1, 2**16 - 1), 4096  # CUDA's limits for a launch.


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
