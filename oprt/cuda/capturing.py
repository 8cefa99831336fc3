"""Living beside a user's capture of a CUDA graph, on this thread or another."""

import ctypes
import functools
import sys
import threading
from typing import Any

from cuda.bindings import driver

from oprt.cuda.status import checked

RELAXED = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
_NO_DESTRUCTOR_SYNC = _MOVE_REFERENCE = 1
_SEMAPHORE_BYTES = 32

# By the capture's id: a semaphore that CUDA posts when the graph is gone, and what the graph needs.
_kept: dict[int, tuple[ctypes.c_void_p, list[object]]] = {}
_releasing = threading.Lock()
_helper_threads: set[int] = set()


def exchange_mode(mode: Any) -> Any:
    """Set this thread's capture mode, and give the old one.

    Unless it is `RELAXED`, any wait, allocation or free spoils a capture in torch's global mode.
    """
    return checked(driver.cuThreadExchangeStreamCaptureMode(mode))


def become_helper() -> None:
    """For a thread of oprt's own, which neither captures nor waits for the device."""
    exchange_mode(RELAXED)
    _helper_threads.add(threading.get_ident())


def is_only_thread() -> bool:
    return len(sys._current_frames().keys() - _helper_threads) == 1


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    return libc


def keep_for_graph(stream: int, needed: object) -> None:
    """Hold on to `needed` for as long as the graph that `stream` is capturing can run."""
    status, state, number, graph, *_ = driver.cuStreamGetCaptureInfo(stream)
    if checked((status, state)) != driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE:
        return
    if int(number) not in _kept:
        release_for_finished_graphs()
        # CUDA calls back on a thread of its own, even as Python exits, so Python takes no part.
        semaphore = ctypes.c_void_p(_libc().malloc(_SEMAPHORE_BYTES))
        _libc().sem_init(semaphore, 0, 0)
        post = driver.CUhostFn(ctypes.cast(_libc().sem_post, ctypes.c_void_p).value)
        watch = checked(driver.cuUserObjectCreate(semaphore.value, post, 1, _NO_DESTRUCTOR_SYNC))
        checked(driver.cuGraphRetainUserObject(graph, watch, 1, _MOVE_REFERENCE))
        _kept[int(number)] = semaphore, []
    _kept[int(number)][1].append(needed)


def release_for_finished_graphs() -> None:
    if not (_kept and _releasing.acquire(blocking=False)):
        return
    try:
        for number, (semaphore, _) in list(_kept.items()):
            if _libc().sem_trywait(semaphore) == 0:
                del _kept[number]
                _libc().free(semaphore)
    finally:
        _releasing.release()
