"""The backend contract. Built-in backends use nothing that a plugin cannot."""

from oprt.backends.contract import Backend, Kernel, Region
from oprt.specs import DeviceInfo

__all__ = ["Backend", "DeviceInfo", "Kernel", "Region"]
