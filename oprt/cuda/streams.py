"""Streams and events, used so as to spoil no capture that is under way."""

from __future__ import annotations

import sys
import threading
import types
import weakref
from typing import TYPE_CHECKING

from cuda.bindings import driver

from oprt.cuda import capturing
from oprt.cuda.handles import LEGACY_STREAM, PER_THREAD_STREAM, is_lent_by
from oprt.cuda.status import checked, when_collected
from oprt.errors import DeviceError

if TYPE_CHECKING:
    from oprt.cuda.device import Gpu
    from oprt.cuda.pool import Spares

_NOT_RECORDED = driver.CUresult.CUDA_ERROR_CAPTURED_EVENT, driver.CUresult.CUDA_ERROR_INVALID_VALUE


class Event:
    """The point that a stream has been given work up to. The GPU must be current."""

    def __init__(self, stream: Stream, *, is_timed: bool = False) -> None:
        flags = 0 if is_timed else driver.CUevent_flags.CU_EVENT_DISABLE_TIMING
        self.handle = checked(driver.cuEventCreate(flags))
        when_collected(self, driver.cuEventDestroy, self.handle)
        checked(driver.cuEventRecord(self.handle, stream.handle))

    @property
    def is_done(self) -> bool:
        return _is_done(driver.cuEventQuery(self.handle))

    @property
    def was_captured(self) -> bool:
        """Then it marks nothing. The capture must have ended."""
        (status,) = driver.cuEventQuery(self.handle)
        return status in _NOT_RECORDED

    def synchronize(self) -> None:
        checked(driver.cuEventSynchronize(self.handle))

    def seconds_since(self, start: Event) -> float:
        return float(checked(driver.cuEventElapsedTime(start.handle, self.handle))) / 1e3


def _is_done(result: tuple[driver.CUresult]) -> bool:
    return bool(result[0] != driver.CUresult.CUDA_ERROR_NOT_READY)


# The collector finalizes garbage in any order. Held from here too, a stream's owner is never part
# of it, and so outlasts all that is freed on the stream.
_owners: dict[int, object] = {}


def _references_to_owner(holder: Stream | types.SimpleNamespace) -> int:
    return sys.getrefcount(holder.owner)


class Stream:
    """A CUDA stream, whose `handle` is its `cudaStream_t`.

    One that `is_lent` may have been destroyed by the time that a call has returned.
    """

    __slots__ = ("__weakref__", "gpu", "handle", "is_lent", "owner", "spares")

    def __init__(self, gpu: Gpu, handle: int, owner: object) -> None:
        self.gpu, self.handle = gpu, handle
        self.spares: Spares = {}
        self.belong_to(owner)

    def belong_to(self, owner: object) -> None:
        self.owner = _owners[id(self)] = owner
        self.is_lent = is_lent_by(owner)

    def __del__(self) -> None:
        if self.gpu.is_running():
            self.gpu.pool.free_spares(self)
            self.spares.clear()  # Any block that is still to come is then freed.
            _owners.pop(id(self), None)

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle

    @property
    def is_finished(self) -> bool:
        """Whether its user has let go of it. A weak reference would tell too late to free on it."""
        alone = types.SimpleNamespace(owner=object())
        alone.also = alone.owner  # As `_owners` has it.
        return _references_to_owner(self) == _references_to_owner(alone)

    def is_capturing(self) -> bool:
        """The GPU must be current."""
        return self.handle != LEGACY_STREAM and bool(
            checked(driver.cuStreamIsCapturing(self.handle))
        )

    def is_blocked(self) -> bool:
        """Whether a capture keeps other work out. One of a blocking stream blocks the legacy one.

        The GPU must be current.
        """
        status, state = driver.cuStreamIsCapturing(self.handle)
        return bool(status == driver.CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT or state)

    def require_unblocked(self) -> None:
        """The GPU must be current."""
        if self.is_blocked():
            raise DeviceError(
                "cannot wait for the GPU, or copy to or from it, while a CUDA graph is being "
                "captured. Put the arrays on the device, and make the call once, beforehand."
            )

    def wait(self, other: Stream) -> None:
        """Run later work on this stream after all that `other` has been given so far."""
        if other is self:
            return
        with self.gpu.current():
            if self.is_capturing() and not other.is_capturing():
                other.drain()  # A graph cannot wait for what is outside it.
            elif self.handle == LEGACY_STREAM and other.is_capturing():
                raise DeviceError(
                    "work on the default stream cannot join a CUDA graph. Pass the capturing "
                    "stream in oprt.options(stream=...)."
                )
            else:
                self.follow(Event(other))

    def follow(self, point: Event) -> None:
        """The GPU must be current."""
        checked(driver.cuStreamWaitEvent(self.handle, point.handle, 0))

    def synchronize(self) -> None:
        with self.gpu.current():
            self.require_unblocked()
            checked(driver.cuStreamSynchronize(self.handle))

    def mark(self) -> Event | None:
        """How far its work goes, or None while it is blocked. The GPU must be current.

        Another thread can begin a capture at any moment. A wait would spoil that; an event cannot.
        """
        while not self.is_blocked():
            point = Event(self)
            if not (self.is_blocked() or point.was_captured):
                return point
        return None

    def drain(self) -> None:
        """Wait for its work, unless it is blocked."""
        with self.gpu.current():
            if point := self.mark():
                point.synchronize()

    def keep_until_done(self, borrowed: object) -> None:
        """Hold on to `borrowed` until the work given so far, or captured so far, has ended."""
        with self.gpu.current():
            if self.is_capturing():
                capturing.keep_for_graph(self.handle, borrowed)
            elif self.is_blocked():
                self.gpu.keep_until_idle(borrowed)
            elif not _is_done(driver.cuStreamQuery(self.handle)):
                self.gpu.keep_until_idle(borrowed, Event(self))


class PerThreadStream(Stream):
    """One thread's default stream, which no other can name.

    To them it is the legacy stream, which keeps in order with every such stream.
    """

    __slots__ = ("_thread",)

    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self.owner, self.is_lent, self.spares = gpu, gpu, False, {}
        self._thread = weakref.ref(threading.current_thread())

    @property
    def handle(self) -> int:  # type: ignore[override]
        return PER_THREAD_STREAM if self._thread() is threading.current_thread() else LEGACY_STREAM

    @property
    def is_finished(self) -> bool:
        thread = self._thread()
        return not (thread and thread.is_alive())
