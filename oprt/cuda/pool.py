"""oprt's own stream-ordered memory pool on one GPU."""

from __future__ import annotations

import bisect
import collections
import contextlib
from typing import TYPE_CHECKING, Any

from cuda import core
from cuda.bindings import driver

from oprt.cuda.status import checked
from oprt.errors import DeviceError, OutOfMemoryError
from oprt.layout import FULL_ALIGNMENT, rounded_up

if TYPE_CHECKING:
    from oprt.cuda.device import Gpu
    from oprt.cuda.streams import Stream

_UNLIMITED = 2**64 - 1


# Even a pool's allocation and free cost the host a third of a small op. So each stream keeps a few
# small blocks aside, as addresses by size.
SMALL_BYTES = 256 << 10
SPARES_OF_A_SIZE = 32
Spares = dict[int, list[int]]


class Block:
    """Device memory, which is freed or reused in the order of its stream."""

    __slots__ = ("__weakref__", "_address", "_spares", "_stream")

    def __init__(self, address: int, spares: list[int] | None, stream: Stream) -> None:
        self._address, self._spares, self._stream = address, spares, stream

    def __del__(self, most: int = SPARES_OF_A_SIZE, insort: Any = bisect.insort) -> None:
        spares, stream = self._spares, self._stream
        if spares is not None and len(spares) < most and stream.spares:
            # In order of address, so that a loop soon repeats its addresses, and can be replayed.
            insort(spares, self._address)
        else:
            stream.gpu.pool.free(self._address, stream)


class Pool:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        # Passing options makes a new pool, so the process's default one keeps its settings.
        self._resource = core.DeviceMemoryResource(gpu.core, core.DeviceMemoryResourceOptions())
        self._handle = self._resource.handle
        self._unfreed: collections.deque[tuple[int, Stream]] = collections.deque()
        self._limit: int | None = None
        self.set_limit(None)

    def set_limit(self, limit: int | None) -> None:
        self._limit = limit
        # By default a pool hands freed memory back at each synchronisation, which is slow.
        threshold = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        self._set(threshold, _UNLIMITED if limit is None else limit)

    def spares_for(self, size: int, stream: Stream) -> tuple[int, list[int] | None]:
        """The size to ask for, and the list where blocks of that size wait, if they are small."""
        if size > SMALL_BYTES:
            # A kernel may read all of the aligned pack that holds an array's last element.
            return rounded_up(size, FULL_ALIGNMENT), None
        size = max(1 << (size - 1).bit_length(), 256)
        return size, stream.spares.setdefault(size, [])

    def allocate(self, size: int, stream: Stream) -> int:
        """An address, for a `Block` to own."""
        with self._gpu.current():
            self._catch_up()
            # In a capture, the memory would be the graph's, and exist only while that runs.
            on = self._gpu.side_stream if stream.is_blocked() else stream
            if not (address := self._try(size, on)):
                self.trim()
            if address := address or self._try(size, on):
                if on is not stream:
                    on.drain()
                return address
            held = self._resource.attributes.used_mem_current
            fits = self._fits(size)
        room = "the device is full" if fits else f"the limit is {self._limit:,} bytes"
        raise OutOfMemoryError(
            f"cannot allocate {size:,} bytes on {self._gpu.name}: oprt holds {held:,}, and {room}."
        )

    def _try(self, size: int, stream: Stream) -> int:
        if self._limit is not None and not self._fits(size):
            return 0
        result = driver.cuMemAllocFromPoolAsync(size, self._handle, stream.handle)
        return 0 if result[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY else int(checked(result))

    def free(self, address: int, stream: Stream) -> None:
        """It waits for the end of a capture. After a fault nothing can be freed, nor need be."""
        if not self._gpu.is_running():
            return
        with self._gpu.current():
            if stream.is_blocked():
                self._unfreed.append((address, stream))
            else:
                driver.cuMemFreeAsync(address, stream.handle)

    def free_spares(self, stream: Stream) -> None:
        for spares in list(stream.spares.values()):
            with contextlib.suppress(IndexError):  # Another thread took the last one.
                while spares:
                    self._free_aside(spares.pop(), stream)

    def _catch_up(self) -> None:
        self._gpu.release_unused()
        with contextlib.suppress(IndexError):  # Another thread took the last one.
            for _ in range(len(self._unfreed)):
                self._free_aside(*self._unfreed.popleft())

    def _free_aside(self, address: int, stream: Stream) -> None:
        """The stream may be another thread's, which can begin to capture it at any moment."""
        with self._gpu.current(), contextlib.suppress(DeviceError):  # As in `free`.
            if point := stream.mark():
                self._gpu.side_stream.follow(point)
                self.free(address, self._gpu.side_stream)
            else:
                self._unfreed.append((address, stream))

    def _fits(self, size: int) -> bool:
        used = self._resource.attributes.used_mem_current
        return self._limit is None or bool(used + size <= self._limit)

    def trim(self) -> None:
        """Wait for queued frees, and give all unused memory back to the driver."""
        self._gpu.drain()  # What queued work kept alive is then unused.
        self._catch_up()
        for stream in self._gpu.streams():
            self.free_spares(stream)
        self._gpu.drain()
        with self._gpu.current():
            checked(driver.cuMemPoolTrimTo(self._handle, 0))

    def stats(self) -> dict[str, int | None]:
        self._catch_up()
        spares = [item for stream in self._gpu.streams() for item in list(stream.spares.items())]
        with self._gpu.current():
            counters = self._resource.attributes
            return {
                "allocated": counters.used_mem_current - sum(n * len(each) for n, each in spares),
                "peak_allocated": counters.used_mem_high,
                "reserved": counters.reserved_mem_current,
                "limit": self._limit,
            }

    def reset_peak(self) -> None:
        self._set(driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_USED_MEM_HIGH, 0)

    def _set(self, attribute: Any, number: int) -> None:
        with self._gpu.current():
            checked(
                driver.cuMemPoolSetAttribute(self._handle, attribute, driver.cuuint64_t(number))
            )
