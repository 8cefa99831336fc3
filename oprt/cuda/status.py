"""Turning the driver's status codes into errors."""

from typing import Any

from cuda.bindings import driver

from oprt.cuda import FORKED
from oprt.errors import DeviceError


def checked(result: tuple[Any, ...]) -> Any:
    """The value that a driver call returned beside its status, if any."""
    if result[0]:
        forked = result[0] == driver.CUresult.CUDA_ERROR_NOT_INITIALIZED
        raise DeviceError(FORKED if forked else f"CUDA reported {result[0].name}.")
    return result[-1]
