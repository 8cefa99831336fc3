"""Waiting for the GPU, and oprt's own pool of its memory."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from oprt import cuda
from oprt.arrays.devices import CPU, default_device, device_name
from oprt.arrays.lookup import libraries_in_use
from oprt.errors import ArgumentValueError
from oprt.runtime import caches

if TYPE_CHECKING:
    from oprt.cuda.device import Gpu


def _gpu(device: Any) -> Gpu | None:
    name = default_device() if device is None else device_name(device)
    return None if name == CPU else cuda.gpu(name)


def synchronize() -> None:
    """Wait for the work on every GPU that oprt has used, without spoiling a CUDA graph's capture.

    Beside other threads or a capture, that is the work on the streams that oprt has met, and on
    this thread's current ones.
    """
    for gpu in list(cuda.started.values()):
        gpu.synchronize([library.current_stream(gpu.name) for library in libraries_in_use()])


def memory_stats(device: Any = None) -> dict[str, int | None]:
    """The bytes in oprt's pool: `allocated`, `peak_allocated`, `reserved` and `limit`.

    Results of torch's or CuPy's kind come from those libraries' pools, and host memory from NumPy.
    """
    if gpu := _gpu(device):
        return gpu.pool.stats()
    return {"allocated": 0, "peak_allocated": 0, "reserved": 0, "limit": None}


def set_memory_limit(limit: int | None, device: Any = None) -> None:
    """Refuse to hold more than `limit` bytes of a GPU's memory. None lifts the limit."""
    if limit is not None and not (isinstance(limit, int) and 0 <= limit < 2**63):
        raise ArgumentValueError(
            f"the limit must be a whole number of bytes or None, got {limit!r}."
        )
    if gpu := _gpu(device):
        gpu.pool.set_limit(limit)


def empty_cache() -> None:
    """Give the pools' unused memory back to the driver, and start `peak_allocated` afresh."""
    caches.arenas.clear()
    for gpu in list(cuda.started.values()):
        caches.forget_streams(gpu.finished_streams())
        gpu.pool.trim()
        gpu.pool.reset_peak()
