"""A GPU: its context, its streams and its memory pool."""

from __future__ import annotations

import collections
import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator

from cuda import core
from cuda.bindings import driver

from oprt.cuda import capturing
from oprt.cuda.handles import LEGACY_STREAM, PER_THREAD_STREAM, stream_key
from oprt.cuda.pool import Pool
from oprt.cuda.status import checked
from oprt.cuda.streams import Event, PerThreadStream, Stream
from oprt.specs import DeviceInfo


class Gpu:
    def __init__(self, index: int) -> None:
        self.index, self.name = index, f"cuda:{index}"
        self.core = core.Device(index)
        self._process = os.getpid()
        self.is_alone = checked(driver.cuDeviceGetCount()) == 1
        self._context = int(checked(driver.cuDevicePrimaryCtxRetain(index)))
        self.info = DeviceInfo(
            "cuda",
            self.core.name,
            tuple(self.core.compute_capability),
            self.core.properties.multiprocessor_count,
        )
        self.has_new_stream = False  # Since `finished_streams` last looked.
        self._borrowed: collections.deque[tuple[object, Event | None]] = collections.deque()
        self._streams: weakref.WeakValueDictionary[Hashable, Stream] = weakref.WeakValueDictionary()
        self._lock = threading.RLock()
        self.default_stream = self.stream(LEGACY_STREAM, self)
        with self.current():
            self.core.set_current()
            self.pool = Pool(self)
            # For planning and other work of our own, which must stay out of the caller's capture.
            self.side_stream = self.new_stream()

    def is_running(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> bool:
        """Not as Python exits, nor in a forked child. A finalizer must ask before it calls CUDA."""
        return not is_finalizing() and os.getpid() == self._process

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
        """Inside, this thread may also wait, allocate and free beside a capture."""
        previous, mode = self.activate(), capturing.exchange_mode(capturing.RELAXED)
        try:
            yield
        finally:
            capturing.exchange_mode(mode)
            if previous:
                self.restore(previous)

    def stream(self, handle: int, owner: object = None) -> Stream:
        """The one object for this stream, so that streams can be compared by identity."""
        handle = handle or LEGACY_STREAM
        with self._lock:
            if (stream := self._streams.get(key := stream_key(handle))) is None:
                is_per_thread = handle == PER_THREAD_STREAM
                stream = PerThreadStream(self) if is_per_thread else Stream(self, handle, owner)
                self._streams[key], self.has_new_stream = stream, True
            elif stream.owner is None:
                stream.belong_to(owner)
        return stream

    def end_loan(self, handle: int) -> None:
        """Mark how far a lent stream has got, as it may now be destroyed."""
        if (stream := self._streams.get(handle)) and stream.is_lent:
            self.release_unused()
            stream.keep_until_done(None)

    def new_stream(self) -> Stream:
        with self.current():
            owner = self.core.create_stream()
        stream = self.stream(int(owner.handle), owner)
        stream.is_lent = False  # Nobody else can close it.
        return stream

    def streams(self) -> list[Stream]:
        with self._lock:
            return list(self._streams.values())

    def finished_streams(self) -> set[Stream]:
        self.has_new_stream = False
        return {stream for stream in self.streams() if stream.is_finished}

    def keep_until_idle(self, borrowed: object, event: Event | None = None) -> None:
        """Hold on to `borrowed` until this event, and all given before, have passed."""
        self._borrowed.append((borrowed, event))

    def release_unused(self) -> None:
        """Let go of what no queued work and no user's graph reads any more."""
        capturing.release_for_finished_graphs()
        if not self._borrowed:
            return
        with self._lock, self.current():
            while self._borrowed and ((event := self._borrowed[0][1]) is None or event.is_done):
                self._borrowed.popleft()

    def _owned_streams(self) -> list[Stream]:
        return [stream for stream in self.streams() if not stream.is_lent]

    def drain(self, in_use: Iterable[Stream] = ()) -> None:
        """Wait for these streams and all that oprt has met, unless they are being captured."""
        with self.current():
            for stream in {*in_use, *self._owned_streams()}:
                stream.drain()
            for _, event in list(self._borrowed):  # These cover the streams that were only lent.
                if event:
                    event.synchronize()
        self.release_unused()

    def synchronize(self, in_use: Iterable[Stream | None] = ()) -> None:
        """Waiting for the whole device would spoil any capture, so that needs proof of none."""
        valid = [*filter(None, in_use), *self._owned_streams()]
        with self.current():
            if capturing.is_only_thread() and not any(stream.is_blocked() for stream in valid):
                checked(driver.cuCtxSynchronize())
        self.drain(valid)
