"""The CPU backend: every op, through NumPy."""

from oprt.backends.contract import Backend, Kernel, Region
from oprt.backends.loop_nest import LoopNest
from oprt.backends.numpy import scatter, sorting
from oprt.backends.numpy.kernels import MatMulKernel
from oprt.backends.numpy.loops import LoopKernel
from oprt.specs import DeviceInfo


class NumpyBackend(Backend):
    name = "numpy"
    device_type = "cpu"

    def prepare(self, region: Region, device: DeviceInfo) -> Kernel:
        if kernel := (scatter.KERNELS | sorting.KERNELS).get(region.graph.nodes[0].builtin or ""):
            return kernel(region)
        if region.graph.nodes[0].builtin == "MatMul":
            return MatMulKernel(region)
        return LoopKernel(LoopNest.of(region))
