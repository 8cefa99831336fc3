"""Launching a kernel with as little work on the host as can be.

cuda.core's `launch` inspects and boxes every argument at every call, which is a fifth of a small
op's cost. Here the argument types are fixed beforehand, so one `struct` call packs them.
"""

import ctypes
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any

from cuda.bindings import driver

from oprt.cuda.status import checked
from oprt.dtypes import DType

MAX_ARGUMENTS = 512
# Each argument takes a slot of 8 bytes. Addresses count as int64.
_SLOTS = {
    DType.bool_: "?7x",
    DType.int32: "i4x",
    DType.int64: "q",
    DType.float32: "f4x",
    DType.float64: "d",
}


class _Arguments(threading.local):
    """One for each thread, since the driver reads it with the GIL released."""

    def __init__(self) -> None:
        slots = (ctypes.c_int64 * MAX_ARGUMENTS)()
        start = ctypes.addressof(slots)
        self.table = (ctypes.c_void_p * MAX_ARGUMENTS)(*range(start, start + 8 * MAX_ARGUMENTS, 8))
        self.area = slots, ctypes.addressof(self.table)


_arguments = _Arguments()


def launcher(
    kernel: Any,
    grid: tuple[int, int],
    block: tuple[int, int],
    types: Sequence[DType],
    fixed: Sequence[int],
) -> Callable[..., None]:
    """A function with the signature of `Kernel.launch`, for the current GPU.

    The kernel takes the inputs, the outputs, the scalars, the workspace and then `fixed`.
    """
    function = checked(driver.cuKernelGetFunction(kernel.handle))
    (columns, rows), (width, height), launch_kernel = grid, block, driver.cuLaunchKernel
    pack = struct.Struct("=" + "".join(_SLOTS[dtype] for dtype in types)).pack_into

    def launch(
        inputs: Sequence[int],
        outputs: Sequence[int],
        scalars: Sequence[Any],
        workspace: int,
        stream: Any,
    ) -> None:
        slots, table = _arguments.area
        pack(slots, 0, *inputs, *outputs, *scalars, workspace, *fixed)
        status = launch_kernel(
            function, columns, rows, 1, width, height, 1, 0, stream.driver, table, 0
        )
        if status[0]:
            checked(status)

    return launch
