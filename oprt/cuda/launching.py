"""Launching a kernel with as little work on the host as can be.

cuda-python inspects and boxes every argument at every launch, a fifth of a small op's cost.
Here the types are fixed beforehand, so one `struct` call packs all that the driver reads.
"""

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from cuda.bindings import driver

from oprt.cuda.status import checked
from oprt.dtypes import DType

MAX_ARGUMENTS = 512

# A CUlaunchConfig: the grid, block and shared memory, then the stream, then the attributes.
_DIMENSIONS, _CONFIG = struct.Struct("=7I4x"), struct.Struct("=32sQ16s")


class _Buffer(threading.local):
    """A config and then the arguments. One for each thread, as the driver runs without the GIL."""

    def __init__(self) -> None:
        memory = (ctypes.c_int64 * (_CONFIG.size // 8 + MAX_ARGUMENTS))()
        first = ctypes.addressof(memory) + _CONFIG.size
        table = (ctypes.c_void_p * MAX_ARGUMENTS)(*range(first, first + 8 * MAX_ARGUMENTS, 8))
        self.parts = memory, ctypes.byref(memory), ctypes.byref(table)


_buffer = _Buffer()


def _slots(letters: Iterable[str]) -> str:
    """Each argument starts at a slot of 8 bytes."""
    return "".join(f"{letter}{-struct.calcsize(letter) % 8}x" for letter in letters)


@functools.cache
def _driver_library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _attributes(is_dependent: bool) -> bytes:
    """After a programmatic dependent launch, the kernel must itself wait for the one before.

    Older drivers cannot capture such a launch.
    """
    if not is_dependent or checked(driver.cuDriverGetVersion()) < 12030:
        return b""
    return struct.pack("=QI", _dependent_launch().getPtr(), 1)


@functools.cache
def _dependent_launch() -> Any:
    attribute = driver.CUlaunchAttribute()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return attribute


def launcher(
    kernel: Any,
    grid: tuple[int, int],
    block: tuple[int, int],
    types: Sequence[DType],
    fixed: Sequence[int],
    *,
    is_dependent: bool = False,
) -> Callable[..., None]:
    """A function with the signature of `Kernel.launch`, for the current GPU.

    The kernel takes the inputs, outputs, scalars and workspace, of these `types`, and then `fixed`.
    """
    function = ctypes.c_void_p.from_param(int(checked(driver.cuKernelGetFunction(kernel.handle))))
    launch_kernel = _driver_library().cuLaunchKernelEx
    dimensions, attributes = _DIMENSIONS.pack(*grid, 1, *block, 1, 0), _attributes(is_dependent)
    sizes = struct.pack(f"={len(fixed)}q", *fixed)
    layout = f"{_CONFIG.format}{_slots(dtype.letter for dtype in types)}{len(sizes)}s"
    pack = struct.Struct(layout).pack_into

    def launch(
        inputs: Sequence[int],
        outputs: Sequence[int],
        scalars: Sequence[Any],
        workspace: int,
        stream: Any,
    ) -> None:
        memory, config, table = _buffer.parts
        on = stream.handle
        pack(memory, 0, dimensions, on, attributes, *inputs, *outputs, *scalars, workspace, sizes)
        if status := launch_kernel(config, function, table, None):
            checked((driver.CUresult(status),))

    return launch


def binder(
    module: Any, symbol: str, letters: Sequence[str], *, is_dependent: bool = False
) -> Callable[..., Callable[[], None]]:
    """A function from (grid, block, shared bytes, stream, arguments) to a launch, packed and ready.

    `letters` are the arguments' `struct` codes. Only the last may be longer than a slot.
    """
    handle = checked(driver.cuKernelGetFunction(module.get_kernel(symbol).handle))
    most_shared = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    shared_limit = 0
    function = ctypes.c_void_p.from_param(int(handle))
    launch_kernel = _driver_library().cuLaunchKernelEx
    attributes = _attributes(is_dependent)
    # The config, the arguments, and a table of their addresses.
    layout = struct.Struct(f"{_DIMENSIONS.format}Q16s{_slots(letters)}{len(letters)}Q")
    memory_type, table_bytes = ctypes.c_int64 * (layout.size // 8), 8 * len(letters)

    def bind(
        grid: Sequence[int],
        block: Sequence[int],
        shared_bytes: int,
        stream: Any,
        arguments: Sequence[Any],
        _keep: Any = module,
    ) -> Callable[[], None]:
        nonlocal shared_limit
        if shared_bytes > shared_limit:
            checked(driver.cuFuncSetAttribute(handle, most_shared, shared_bytes))
            shared_limit = shared_bytes
        memory = memory_type()
        first = ctypes.addressof(memory) + _CONFIG.size
        layout.pack_into(
            memory, 0, *grid, *block, shared_bytes, stream.handle, attributes,
            *arguments, *range(first, first + table_bytes, 8),
        )  # fmt: skip
        config, table = ctypes.byref(memory), ctypes.byref(memory, layout.size - table_bytes)

        def launch() -> None:
            if status := launch_kernel(config, function, table, None):
                checked((driver.CUresult(status),))

        return launch

    return bind
