"""What is in force on each thread: its options, and the trace or profile that is recording."""

import threading
from typing import Any, NamedTuple


class StreamHandle(int):
    """A `cudaStream_t` that keeps the object it came from alive."""

    owner: object


class Options(NamedTuple):
    device: str | None = None
    stream: StreamHandle | None = None
    allow_tf32: bool = False
    prefer: tuple[str, ...] = ()
    tune: bool = False
    debug: bool = False
    is_profiled: bool = False


class _Thread(threading.local):
    options = Options()
    trace: Any = None
    profile: Any = None
    autocast: Any = None  # While tracing for torch's autocast, the dtype of products.


this_thread = _Thread()
