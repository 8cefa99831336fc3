"""Kernels generated from a region's formula, and compiled with NVRTC."""

from collections.abc import Mapping, Sequence

from oprt.backends.contract import Backend, Kernel, Region
from oprt.backends.loop_nest import LoopNest
from oprt.backends.nvrtc import concat, histogram, runs, scan, sorting
from oprt.backends.nvrtc.matmul import matmul_kernel
from oprt.backends.nvrtc.pointwise import pointwise_kernel
from oprt.backends.nvrtc.reduce import reduction_kernel
from oprt.cuda import obstacle_in_card
from oprt.errors import Unsupported
from oprt.graph.ir import Node, Value
from oprt.specs import DeviceInfo


class NvrtcBackend(Backend):
    name = "nvrtc"
    device_type = "cuda"

    def prepare(self, region: Region, device: DeviceInfo) -> Kernel:
        if obstacle := obstacle_in_card(device.name, device.capability):
            raise Unsupported(f"{obstacle}, so move the arrays to the CPU or to a newer card")
        kernels = concat.KERNELS | scan.KERNELS | histogram.KERNELS | runs.KERNELS | sorting.KERNELS
        if kernel := kernels.get(region.graph.nodes[0].builtin or ""):
            return kernel(region, device)
        if region.graph.nodes[0].builtin == "MatMul":
            return matmul_kernel(region, device)
        nest = LoopNest.of(region)
        return (reduction_kernel if nest.axes else pointwise_kernel)(nest, device)

    def layouts(self, node: Node) -> Mapping[Value, Sequence[int]]:
        return sorting.layouts_wanted(node)

    def version(self) -> str:
        from oprt.cuda.libraries import version_of

        return version_of("nvrtc")
