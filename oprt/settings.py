"""The options in force on each thread."""

import threading
from typing import NamedTuple


class StreamHandle(int):
    """A `cudaStream_t` that keeps the object it came from alive."""

    owner: object


class Options(NamedTuple):
    device: str | None = None
    stream: StreamHandle | None = None
    allow_tf32: bool = False
    prefer: tuple[str, ...] = ()


class _Thread(threading.local):
    options = Options()


this_thread = _Thread()
