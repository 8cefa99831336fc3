"""Trying a library's kernel once, to see how it behaves."""

import ctypes
from collections.abc import Callable

from cuda.bindings import driver

from oprt.cuda.device import Gpu
from oprt.cuda.status import checked
from oprt.cuda.streams import Stream
from oprt.errors import Unsupported


def bytes_after_trial_on_nan(
    gpu: Gpu, size: int, launch: Callable[[int, Stream], None], wanted: range
) -> bytes:
    """The `wanted` ones of `size` bytes of NaN, once `launch(address, stream)` has run on them."""
    stream, found = gpu.side_stream, ctypes.create_string_buffer(len(wanted))
    with gpu.current():
        # From the driver's pool, which gives it back at the next wait. Ours would hold on to it.
        result = driver.cuMemAllocAsync(size, stream.handle)
        if result[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise Unsupported("there is no memory to try its kernel on NaN")
        address = int(checked(result))
        try:
            checked(driver.cuMemsetD8Async(address, 0xFF, size, stream.handle))
            launch(address, stream)
            start = address + wanted.start
            checked(
                driver.cuMemcpyAsync(ctypes.addressof(found), start, len(wanted), stream.handle)
            )
        finally:
            driver.cuMemFreeAsync(address, stream.handle)
            stream.synchronize()
    return found.raw
