"""Capturing our own launches as a CUDA graph."""

import contextlib
import functools
import threading
from collections.abc import Callable

from cuda.bindings import driver

from oprt.cuda import capturing
from oprt.cuda.device import Gpu
from oprt.cuda.status import checked, when_collected
from oprt.cuda.streams import Stream
from oprt.errors import DeviceError

_GREEN_CONTEXTS_SINCE = 12040
_NON_BLOCKING = _DEFAULT_STREAM = 1
_one_capture = threading.RLock()  # They share their streams. CUDA refuses one inside another.


class Graph:
    def __init__(self, captured: driver.CUgraph) -> None:
        self._handle = checked(driver.cuGraphInstantiate(captured, 0))
        when_collected(self, _destroy, self._handle)

    def launch(self, stream: Stream) -> None:
        """The GPU must be current."""
        checked(driver.cuGraphLaunch(self._handle, stream.handle))


def _destroy(graph: driver.CUgraphExec) -> None:
    """It frees memory, which in any other mode would spoil a capture that is under way."""
    with contextlib.suppress(DeviceError):  # After a fault, nothing need be freed.
        mode = capturing.exchange_mode(capturing.RELAXED)
        driver.cuGraphExecDestroy(graph)
        capturing.exchange_mode(mode)


@functools.cache
def _capture_stream(gpu: Gpu, in_green_context: bool) -> Stream:
    """The legacy stream cannot be captured, and a shared one would take in other threads' work.

    A wait for the whole device fails while any stream is captured, but for a green context's.
    """
    if not in_green_context:
        return Stream(gpu, int(checked(driver.cuStreamCreate(_NON_BLOCKING))), gpu)
    kind = driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
    multiprocessors = checked(driver.cuDeviceGetDevResource(gpu.index, kind))
    resources = checked(driver.cuDevResourceGenerateDesc([multiprocessors], 1))
    context = checked(driver.cuGreenCtxCreate(resources, gpu.index, _DEFAULT_STREAM))
    return Stream(gpu, int(checked(driver.cuGreenCtxStreamCreate(context, _NON_BLOCKING, 0))), gpu)


def capture(gpu: Gpu, launch: Callable[[Stream], None]) -> Graph:
    """The graph of what `launch(stream)` queues. None of it runs until the graph is launched."""
    # A green context takes memory, so a process with one thread does without.
    has_green = checked(driver.cuDriverGetVersion()) >= _GREEN_CONTEXTS_SINCE
    with _one_capture, gpu.current():
        stream = _capture_stream(gpu, has_green and not capturing.is_only_thread())
        checked(driver.cuStreamBeginCapture(stream.handle, capturing.RELAXED))
        with contextlib.ExitStack() as cleanup:
            try:
                launch(stream)
            finally:
                status, captured = driver.cuStreamEndCapture(stream.handle)
                if not status:
                    cleanup.callback(driver.cuGraphDestroy, captured)
            return Graph(checked((status, captured)))
