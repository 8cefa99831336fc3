"""Timing work on a stream. The GPU must be current."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from oprt.cuda.compiler import load_module
from oprt.cuda.device import Gpu
from oprt.cuda.launching import launcher
from oprt.cuda.streams import Event, Stream
from oprt.dtypes import DType

HEAD_START_CYCLES = 200_000
_PAUSE = """
extern "C" __global__ void oprt_pause(long long cycles, void*) {
  for (const long long start = clock64(); clock64() - start < cycles;) {}
}
"""


@functools.cache
def _pause(gpu: Gpu) -> tuple[Any, Callable[..., None]]:
    module = load_module(_PAUSE, gpu.info.capability, Path(__file__).parent)
    return module, launcher(module.get_kernel("oprt_pause"), (1, 1), (1, 1), [DType.int64] * 2, ())


def timed(stream: Stream, launch: Callable[[], None], launches: int = 1) -> Callable[[], float]:
    """Queue the work, and return a function that waits for it and gives its GPU time in seconds."""
    # The GPU pauses first, so that it is not timed waiting for the host to finish queueing.
    _pause(stream.gpu)[1]((), (), [HEAD_START_CYCLES * launches], 0, stream)
    start = Event(stream, is_timed=True)
    launch()
    end = Event(stream, is_timed=True)

    def seconds() -> float:
        with stream.gpu.current():
            end.synchronize()
            return end.seconds_since(start)

    return seconds
