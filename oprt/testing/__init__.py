"""Whether a backend's kernel for an op is right, and how fast it is."""

from oprt.pickling import publish as _publish
from oprt.testing.checking import check
from oprt.testing.racing import bench

__all__ = ["bench", "check"]
_publish(__name__)
