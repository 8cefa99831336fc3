"""Copies between host memory and a GPU. Both return once the bytes have arrived.

The driver moves pageable memory through one staging buffer on one thread. Large copies go faster
in chunks over several lanes, each with a thread, a stream and a pinned buffer: while one lane
copies on the host, others use the bus.
"""

import ctypes
import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

from cuda import core
from cuda.bindings import driver

from oprt.cuda import capturing
from oprt.cuda.device import Gpu
from oprt.cuda.status import checked
from oprt.cuda.streams import Stream

CHUNK_BYTES = 4 << 20
LANES = min(8, os.cpu_count() or 1)


class _Lane:
    def __init__(self, gpu: Gpu) -> None:
        self._stream = gpu.core.create_stream()
        self._buffer = core.LegacyPinnedMemoryResource().allocate(CHUNK_BYTES)
        self._pinned = int(self._buffer.handle)

    def upload(self, target: int, source: int, size: int) -> None:
        ctypes.memmove(self._pinned, source, size)
        _copy(target, self._pinned, size, int(self._stream.handle))

    def download(self, target: int, source: int, size: int) -> None:
        _copy(self._pinned, source, size, int(self._stream.handle))
        ctypes.memmove(target, self._pinned, size)


_worker = threading.local()


@functools.cache
def _workers(gpu: Gpu) -> ThreadPoolExecutor:
    def start() -> None:
        capturing.become_helper()
        gpu.core.set_current()

    return ThreadPoolExecutor(LANES, f"oprt-copy-{gpu.index}", initializer=start)


def queue_copy(target: int, source: int, size: int, stream: int) -> None:
    checked(driver.cuMemcpyAsync(target, source, size, stream))


def _copy(target: int, source: int, size: int, stream: int) -> None:
    queue_copy(target, source, size, stream)
    checked(driver.cuStreamSynchronize(stream))


def _transfer(
    move: Callable[[_Lane, int, int, int], None],
    target: int,
    source: int,
    size: int,
    stream: Stream,
) -> None:
    def move_chunk(start: int) -> None:
        if not hasattr(_worker, "lane"):
            _worker.lane = _Lane(stream.gpu)
        move(_worker.lane, target + start, source + start, min(CHUNK_BYTES, size - start))

    # Python stops its thread pools when the main thread returns, though other threads may go on.
    if size > 2 * CHUNK_BYTES and threading.main_thread().is_alive():
        stream.synchronize()
        workers = _workers(stream.gpu)
        chunks = [workers.submit(move_chunk, start) for start in range(0, size, CHUNK_BYTES)]
        try:
            for chunk in chunks:
                chunk.result()
        finally:  # After an error or Ctrl-C, no lane may touch memory that is about to be freed.
            wait([chunk for chunk in chunks if not chunk.cancel()])
    elif size:
        with stream.gpu.current():
            stream.require_unblocked()
            _copy(target, source, size, stream.handle)


upload = functools.partial(_transfer, _Lane.upload)
download = functools.partial(_transfer, _Lane.download)
