"""A GPU: its context, its streams and its memory pool."""

from __future__ import annotations

import collections
import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from cuda import core
from cuda.bindings import driver

from oprt.cuda.pool import Pool, Spares
from oprt.cuda.status import checked
from oprt.specs import DeviceInfo

LEGACY_STREAM = 1  # DLPack and the CUDA array interface forbid its other name, 0.


class _Foreign:
    """Lends a stream handle to cuda.core, which then keeps the stream's owner alive."""

    def __init__(self, handle: int, owner: object) -> None:
        self.handle, self.owner = handle, owner

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


class Stream:
    """A CUDA stream. `handle` is its `cudaStream_t`."""

    __slots__ = ("__weakref__", "core", "foreign", "gpu", "handle", "spares")

    def __init__(self, gpu: Gpu, handle: int, owner: object) -> None:
        self.gpu, self.handle, self.foreign = gpu, handle, _Foreign(handle, owner)
        self.spares: Spares = {}
        with gpu.current():
            is_legacy = handle == LEGACY_STREAM
            self.core = (
                core.LEGACY_DEFAULT_STREAM if is_legacy else gpu.core.create_stream(self.foreign)
            )

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle

    def wait(self, other: Stream) -> None:
        """Run later work on this stream after all that `other` has been given so far."""
        if other is not self:
            with self.gpu.current():
                self.core.wait(other.core)

    def is_capturing(self) -> bool:
        return self.handle != LEGACY_STREAM and bool(
            checked(driver.cuStreamIsCapturing(self.handle))
        )

    def synchronize(self) -> None:
        with self.gpu.current():
            checked(driver.cuStreamSynchronize(self.handle))

    def keep_until_done(self, borrowed: object) -> None:
        """Hold on to `borrowed` until the work given so far has ended."""
        with self.gpu.current():
            self.gpu.borrowed.append((self.core.record(), borrowed))


class Gpu:
    def __init__(self, index: int) -> None:
        self.index, self.name = index, f"cuda:{index}"
        self.core = core.Device(index)
        self.is_alone = checked(driver.cuDeviceGetCount()) == 1
        self._context = int(checked(driver.cuDevicePrimaryCtxRetain(index)))
        self.info = DeviceInfo(
            "cuda",
            self.core.name,
            tuple(self.core.compute_capability),
            self.core.properties.multiprocessor_count,
        )
        self.borrowed: collections.deque[tuple[Any, object]] = collections.deque()
        self._streams: weakref.WeakValueDictionary[int, Stream] = weakref.WeakValueDictionary()
        self._lock = threading.RLock()
        with self.current():
            self.core.set_current()
            self.pool = Pool(self.core, self._streams)
        self.default_stream = self.stream(LEGACY_STREAM)

    def activate(self) -> int:
        """Make this GPU current, and return the context to `restore`, or 0 if there is none."""
        previous = int(checked(driver.cuCtxGetCurrent()))
        if previous == self._context:
            return 0
        checked(driver.cuCtxSetCurrent(self._context))
        return previous

    @staticmethod
    def restore(context: int) -> None:
        checked(driver.cuCtxSetCurrent(context))

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        previous = self.activate()
        try:
            yield
        finally:
            if previous:
                self.restore(previous)

    def stream(self, handle: int, owner: object = None) -> Stream:
        """The one object for this handle, so that streams can be compared by identity."""
        handle = handle or LEGACY_STREAM
        with self._lock:
            if (stream := self._streams.get(handle)) is None:
                stream = self._streams[handle] = Stream(self, handle, owner)
            elif owner is not None:
                stream.foreign.owner = owner
        return stream

    def release_borrowed(self) -> None:
        """Let go of other libraries' arrays that no queued work reads any more."""
        with self._lock:
            while self.borrowed and self.borrowed[0][0].is_done:
                self.borrowed.popleft()

    def synchronize(self) -> None:
        with self.current():
            checked(driver.cuCtxSynchronize())
        self.release_borrowed()
