"""The only package that imports cuda-python. Importing this module loads none of it."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
import warnings
from typing import TYPE_CHECKING

from oprt.errors import FORKED, DeviceError

if TYPE_CHECKING:
    from oprt.cuda.device import Gpu

_NOT_INITIALIZED = 3  # What cuInit returns in such a child.
OLDEST_CAPABILITY = (8, 0)

started: dict[str, Gpu] = {}
_lock = threading.Lock()


@functools.cache
def _count_gpus() -> tuple[int, str]:
    """How many GPUs can be used and, if none, why."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0, "no NVIDIA driver is installed"
    count, version = ctypes.c_int(), ctypes.c_int()
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if status == _NOT_INITIALIZED:
        raise DeviceError(FORKED)
    if status or not count.value:
        return 0, f"the NVIDIA driver found no GPU (status {status})"
    driver.cuDriverGetVersion(ctypes.byref(version))
    with _lock:  # cuda.core replaces itself as it loads, so a second thread would see half of it.
        obstacle = _obstacle_in_packages(version.value // 1000)
    if obstacle:
        _warn_of_cpu(obstacle)
        return 0, obstacle
    return count.value, ""


def _warn_of_cpu(obstacle: str) -> None:
    warnings.warn(f"oprt runs on the CPU although there is a GPU: {obstacle}.", stacklevel=2)


def _obstacle_in_packages(driver_major: int) -> str:
    fix, conflict = f"Install oprt with the extra cu{13 if driver_major >= 13 else 12}", ""
    try:
        from oprt.cuda import libraries

        conflict = libraries.conflict()
        libraries.load_nvrtc()
    except (ImportError, DeviceError) as error:
        return conflict or f"its CUDA packages do not load ({error}). {fix}"
    if driver_major < libraries.CUDA_MAJOR:
        return f"the driver is too old for the CUDA {libraries.CUDA_MAJOR} packages. {fix}"
    if conflict:
        warnings.warn(f"cuDNN and cuBLASLt may fail in oprt or torch: {conflict}.", stacklevel=2)
    return ""


def obstacle_in_card(name: str, capability: tuple[int, int]) -> str:
    """Why this card cannot run generated kernels, if it cannot."""
    if capability >= OLDEST_CAPABILITY:
        return ""
    has, needs = ("{}.{}".format(*each) for each in (capability, OLDEST_CAPABILITY))
    return f"the {name} has compute capability {has}, and oprt's kernels need {needs} or later"


@functools.cache
def is_available() -> bool:
    """Whether "cuda:0" can run every op. An older card still serves the arrays that are on it."""
    if not _count_gpus()[0]:
        return False
    from cuda.core import Device

    card = Device(0)
    if obstacle := obstacle_in_card(card.name, tuple(card.compute_capability)):
        _warn_of_cpu(obstacle)
    return not obstacle


def gpu(name: str) -> Gpu:
    """The GPU `name`, such as "cuda:0". The first use starts it."""
    if name not in started:
        count, obstacle = _count_gpus()
        index = int(name.removeprefix("cuda:"))
        if index >= count:
            reason = obstacle or f"the last GPU is cuda:{count - 1}"
            raise DeviceError(f"cannot use {name}: {reason}.")
        from oprt.cuda.device import Gpu

        with _lock:
            if name not in started:
                started[name] = Gpu(index)
    return started[name]


def _forget_parent() -> None:
    _count_gpus.cache_clear()
    is_available.cache_clear()
    _inherited.extend(started.values())
    started.clear()


_inherited: list[Gpu] = []  # Kept, because releasing them would call CUDA.
os.register_at_fork(after_in_child=_forget_parent)
