"""Stream handles. Importing this module loads nothing of CUDA's."""

import threading
from collections.abc import Hashable
from typing import Any

from oprt.errors import ArgumentTypeError

LEGACY_STREAM = 1  # DLPack and the CUDA array interface forbid its other name, 0.
PER_THREAD_STREAM = 2


def stream_key(handle: int) -> Hashable:
    """Equal for one stream, which a handle is not: one names another in each thread."""
    return threading.current_thread() if handle == PER_THREAD_STREAM else handle or LEGACY_STREAM


def handle_and_owner(stream: Any) -> tuple[int, object]:
    """Of any library's stream. Holding its owner, if any, keeps it from being collected."""
    if type(stream) is int and stream >= 0:
        return stream, None
    if hasattr(stream, "cuda_stream") and hasattr(stream, "stream_id"):
        # torch's own last for ever. The id of an external one is its handle.
        return stream.cuda_stream, None if stream.stream_id == stream.cuda_stream else type(stream)
    if _is_cupys(stream):
        return stream.ptr, None if type(stream).__name__ == "ExternalStream" else stream
    if hasattr(stream, "__cuda_stream__"):
        return stream.__cuda_stream__()[1], stream
    raise ArgumentTypeError(f"stream must be a CUDA stream or its handle, got {stream!r}.")


def is_lent_by(owner: object) -> bool:
    """Whether the stream can be destroyed while we hold its owner.

    cuda.core's can be closed, and another library's may only wrap a handle.
    """
    is_known = isinstance(owner, type) or _is_cupys(owner)
    return owner is None or (hasattr(owner, "__cuda_stream__") and not is_known)


def _is_cupys(stream: object) -> bool:
    return type(stream).__module__.startswith("cupy.") and hasattr(stream, "launch_host_func")
