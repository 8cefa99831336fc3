"""Kernels generated from a region's formula, and compiled with NVRTC."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from oprt.backends.contract import Backend, Kernel, Region
from oprt.backends.loop_nest import LoopNest
from oprt.backends.nvrtc import array_ops
from oprt.backends.nvrtc.array_ops.sorting import layouts_wanted
from oprt.backends.nvrtc.cpp import HEADERS
from oprt.backends.nvrtc.depthwise import depthwise_kernel, depthwise_layouts, is_depthwise
from oprt.backends.nvrtc.matmul import convolution_kernel, matmul_kernel
from oprt.backends.nvrtc.matmul.convolution import CONVOLUTIONS, channels_last, is_implicit_matmul
from oprt.backends.nvrtc.members import JoinedKernel
from oprt.backends.nvrtc.pointwise import pointwise_kernel
from oprt.backends.nvrtc.reduce import reduction_kernel
from oprt.backends.nvrtc.single_query import is_single_query, single_query_kernel
from oprt.caching import BoundedCache
from oprt.cuda import obstacle_in_card
from oprt.errors import Unsupported
from oprt.graph.ir import Node, Value
from oprt.specs import DeviceInfo

_BY_FIRST_OP = {
    **array_ops.KERNELS,
    **dict.fromkeys(CONVOLUTIONS, convolution_kernel),
    "MatMul": matmul_kernel,
    "SDPA": single_query_kernel,
}


class NvrtcBackend(Backend):
    name = "nvrtc"
    device_type = "cuda"

    def __init__(self) -> None:
        self._begun: BoundedCache[object, bool] = BoundedCache(2048)

    def prepare(self, region: Region, device: DeviceInfo) -> Kernel:
        if obstacle := obstacle_in_card(device.name, device.capability):
            raise Unsupported(f"{obstacle}, so move the arrays to the CPU or to a newer card")
        if is_depthwise(region.graph.nodes[0]):
            return depthwise_kernel(region, device)
        if kernel := _BY_FIRST_OP.get(region.graph.nodes[0].builtin or ""):
            return kernel(region, device)
        nest = LoopNest.of(region)
        return (reduction_kernel if nest.axes else pointwise_kernel)(nest, device)

    def compile_task(self, kernel: Kernel, device: DeviceInfo) -> Callable[[], object] | None:
        from oprt.cuda.compiler import load_module

        if (module := (kernel.source, device.capability)) in self._begun:
            return None
        self._begun.add(module, True)
        return functools.partial(load_module, *module, HEADERS)

    def join(self, kernels: Sequence[Any]) -> Kernel:
        return JoinedKernel(kernels)

    def claims(self, node: Node) -> bool:
        return is_single_query(node) or is_implicit_matmul(node) or is_depthwise(node)

    def layouts(self, node: Node) -> Mapping[Value, Sequence[int]]:
        if is_depthwise(node):
            return depthwise_layouts(node)
        if node.origin.backend == self.name and is_implicit_matmul(node):
            return channels_last(node)  # Unless it is named, it takes the library's choice.
        return layouts_wanted(node)

    def version(self) -> str:
        from oprt.cuda.libraries import version_of

        return version_of("nvrtc")
