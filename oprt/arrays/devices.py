"""Devices by name, and their streams."""

from __future__ import annotations

import contextlib
import os
import re
from typing import TYPE_CHECKING, Any

from oprt import cuda, settings
from oprt.errors import ArgumentValueError
from oprt.specs import DeviceInfo

if TYPE_CHECKING:
    from oprt.cuda.streams import Stream

CPU = "cpu"


def device_name(device: Any) -> str:
    """The one spelling of a device: "cpu" or "cuda:N". A torch.device is read too."""
    match = re.fullmatch(r"cpu|cuda(?::([0-9]+))?", str(device))
    if not match:
        raise ArgumentValueError(f'unknown device {device!r}. Use "cpu", "cuda" or "cuda:1".')
    return CPU if match[0] == CPU else f"cuda:{int(match[1] or 0)}"


def chosen_device() -> str | None:
    """The device that `options` or OPRT_DEVICE names, if either does."""
    chosen = settings.this_thread.options.device or os.environ.get("OPRT_DEVICE")
    return device_name(chosen) if chosen else None


def default_device() -> str:
    return chosen_device() or ("cuda:0" if cuda.is_available() else CPU)


def device_info(device: str) -> DeviceInfo:
    return DeviceInfo(CPU) if device == CPU else cuda.gpu(device).info


def chosen_stream(device: str) -> Stream | None:
    """The stream that `options` names, if it does."""
    chosen = settings.this_thread.options.stream
    if chosen is None or device == CPU:
        return None
    return cuda.gpu(device).stream(chosen.handle, chosen.owner)


def current_stream(device: str) -> Stream | None:
    """oprt's own current stream. The CPU has none."""
    return None if device == CPU else chosen_stream(device) or cuda.gpu(device).default_stream


def on_device_of(stream: Stream | None) -> contextlib.AbstractContextManager[None]:
    return stream.gpu.current() if stream else contextlib.nullcontext()
