"""oprt's own stream-ordered memory pool on one GPU. The GPU must be current."""

from __future__ import annotations

import bisect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from cuda import core
from cuda.bindings import driver

from oprt.cuda.status import checked
from oprt.errors import DeviceError, OutOfMemoryError

if TYPE_CHECKING:
    from oprt.cuda.device import Stream

_UNLIMITED = 2**64 - 1


# Even a pool's allocation and free cost the host a third of a small op. So each stream keeps a few
# small blocks aside, as (address, buffer) by size.
SMALL_BYTES = 256 << 10
SPARES_OF_A_SIZE = 32
Spares = dict[int, list[tuple[int, Any]]]


class Block:
    """Device memory, which is freed or reused in the order of its stream."""

    __slots__ = ("_memory", "_spares")

    def __init__(self, memory: tuple[int, Any], spares: list[tuple[int, Any]] | None) -> None:
        self._memory, self._spares = memory, spares

    def __del__(self, most: int = SPARES_OF_A_SIZE, insort: Any = bisect.insort) -> None:
        spares = self._spares
        if spares is not None and len(spares) < most:
            # In order of address, so that a loop soon repeats its addresses, and can be replayed.
            insort(spares, self._memory)


class Pool:
    def __init__(self, device: Any, streams: Mapping[int, Stream]) -> None:
        self._streams = streams
        self._name = f"cuda:{device.device_id}"
        # Passing options makes a new pool, so the process's default one keeps its settings.
        self._resource = core.DeviceMemoryResource(device, core.DeviceMemoryResourceOptions())
        self._limit: int | None = None
        self.set_limit(None)

    def set_limit(self, limit: int | None) -> None:
        self._limit = limit
        # By default a pool hands freed memory back at each synchronisation, which is slow.
        threshold = driver.cuuint64_t(_UNLIMITED if limit is None else limit)
        attribute = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        checked(driver.cuMemPoolSetAttribute(self._resource.handle, attribute, threshold))

    def spares_for(self, size: int, stream: Stream) -> tuple[int, list[tuple[int, Any]] | None]:
        """The size to ask for, and the list where blocks of that size wait, if they are small."""
        if size > SMALL_BYTES:
            return size, None
        size = max(1 << (size - 1).bit_length(), 256)
        return size, stream.spares.setdefault(size, [])

    def allocate(self, size: int, stream: Stream) -> tuple[int, Any]:
        """An address, and its buffer, which is freed in the order of `stream`."""
        for last_try in (False, True):
            if last_try:
                self.trim()
            try:
                if self._limit is None or self._fits(size):
                    buffer = self._resource.allocate(size, stream=stream.core)
                    return int(buffer.handle), buffer
            except Exception as error:
                # cuda.core has one private class for all driver errors: only the text differs.
                if "CUDA_ERROR_OUT_OF_MEMORY" not in str(error):
                    raise DeviceError(f"CUDA reported {error}") from error
        held = self._resource.attributes.used_mem_current
        room = "the device is full" if self._fits(size) else f"the limit is {self._limit:,} bytes"
        raise OutOfMemoryError(
            f"cannot allocate {size:,} bytes on {self._name}: oprt holds {held:,}, and {room}."
        )

    def _fits(self, size: int) -> bool:
        used = self._resource.attributes.used_mem_current
        return self._limit is None or bool(used + size <= self._limit)

    def trim(self) -> None:
        """Wait for queued frees, and give all unused memory back to the driver."""
        for _, spares in self._all_spares():
            spares.clear()
        checked(driver.cuCtxSynchronize())
        checked(driver.cuMemPoolTrimTo(self._resource.handle, 0))

    def _all_spares(self) -> list[tuple[int, list[tuple[int, Any]]]]:
        return [
            item for stream in list(self._streams.values()) for item in list(stream.spares.items())
        ]

    def stats(self) -> dict[str, int | None]:
        counters = self._resource.attributes
        set_aside = sum(size * len(spares) for size, spares in self._all_spares())
        return {
            "allocated": counters.used_mem_current - set_aside,
            "peak_allocated": counters.used_mem_high,
            "reserved": counters.reserved_mem_current,
            "limit": self._limit,
        }

    def reset_peak(self) -> None:
        attribute = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_USED_MEM_HIGH
        checked(
            driver.cuMemPoolSetAttribute(self._resource.handle, attribute, driver.cuuint64_t(0))
        )
