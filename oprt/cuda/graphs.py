"""Capturing launches as a CUDA graph. The GPU must be current."""

from collections.abc import Callable
from typing import Any

from oprt.cuda.device import Gpu, Stream


def capture(gpu: Gpu, launch: Callable[[Stream], None]) -> Any:
    """The graph of what `launch(stream)` queues. Nothing runs until its `.launch(stream.core)`."""
    # On a stream of its own: the legacy stream cannot be captured, and a shared one would take in
    # other threads' work. Relaxed, so that memory may be freed meanwhile.
    builder = gpu.core.create_graph_builder()
    stream = Stream(gpu, int(builder.stream.handle), builder)
    builder.begin_building(mode="relaxed")
    try:
        launch(stream)
    finally:
        builder.end_building()
    return builder.complete()
