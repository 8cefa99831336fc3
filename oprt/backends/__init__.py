"""The backend contract. Built-in backends use nothing that a plugin cannot."""

from oprt.backends.contract import Backend, Kernel, Region, Slack
from oprt.specs import DeviceInfo

__all__ = ["Backend", "DeviceInfo", "Kernel", "Region", "Slack"]
