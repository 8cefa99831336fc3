"""The backend contract. Built-in backends use nothing that a plugin cannot."""

from oprt.backends.contract import Backend, Kernel, Region, Slack
from oprt.graph.ir import Node, Scalar
from oprt.specs import DeviceInfo

__all__ = ["Backend", "DeviceInfo", "Kernel", "Node", "Region", "Scalar", "Slack"]
