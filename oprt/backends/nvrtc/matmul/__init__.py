"""Matmuls and convolutions on Hopper, with any pointwise formula as their epilogue.

`problem` reads the region, `tilings` chooses a tile, `estimates` judges the kernel's chances, and
`kernel` writes the source around matmul.cuh. `thin` writes that of a matmul of a few rows. A
convolution is read by `convolution`, and tiled and judged by `convolution_tilings`.
"""

from oprt.backends.contract import Kernel, Region
from oprt.backends.nvrtc.matmul.convolution import read_convolution
from oprt.backends.nvrtc.matmul.convolution_tilings import convolution_tilings
from oprt.backends.nvrtc.matmul.kernel import MatmulKernel
from oprt.backends.nvrtc.matmul.problem import read_problem
from oprt.backends.nvrtc.matmul.thin import thin_kernel
from oprt.backends.nvrtc.matmul.tilings import tilings_for
from oprt.backends.thin_matmul import is_thin
from oprt.errors import Unsupported
from oprt.specs import DeviceInfo


def matmul_kernel(region: Region, device: DeviceInfo) -> Kernel:
    _require_hopper(device, "matmul")
    problem = read_problem(region)
    if is_thin(region, device):
        return thin_kernel(problem, device)
    return MatmulKernel(problem, tilings_for(problem, device)[:2], device)


def convolution_kernel(region: Region, device: DeviceInfo) -> Kernel:
    _require_hopper(device, "convolution")
    problem = read_convolution(region)
    return MatmulKernel(problem, convolution_tilings(problem, device)[:1], device)


def _require_hopper(device: DeviceInfo, work: str) -> None:
    if device.capability != (9, 0):
        raise Unsupported(f"its {work} needs a Hopper GPU (compute capability 9.0)")
