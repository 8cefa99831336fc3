"""Turning the driver's status codes into errors, and releasing its objects."""

import os
import weakref
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver

from oprt.errors import FORKED, DeviceError


def checked(result: tuple[Any, ...]) -> Any:
    """The value that a driver call returned beside its status, if any."""
    if result[0]:
        forked = result[0] == driver.CUresult.CUDA_ERROR_NOT_INITIALIZED
        raise DeviceError(FORKED if forked else f"CUDA reported {result[0].name}.")
    return result[-1]


def when_collected(holder: object, destroy: Callable[..., Any], *arguments: Any) -> None:
    """Release a driver's object with its holder, but not at exit, nor in a forked child."""
    process = os.getpid()
    weakref.finalize(holder, lambda: os.getpid() == process and destroy(*arguments)).atexit = False
