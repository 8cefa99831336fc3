"""Matmuls and convolutions on Hopper, with any pointwise formula as their epilogue.

`problem` or `convolution` reads the region, `tilings` chooses a tile, `estimates` judges the
kernel's chances, and `kernel` writes the source around matmul.cuh. `thin` writes that of a matmul
of a few rows.
"""

from oprt.backends.contract import Kernel, Region
from oprt.backends.nvrtc.matmul.kernel import MatmulKernel, problem_of
from oprt.backends.nvrtc.matmul.thin import thin_kernel
from oprt.backends.nvrtc.matmul.tilings import tilings_for
from oprt.backends.thin_matmul import is_thin
from oprt.errors import Unsupported
from oprt.specs import DeviceInfo


def matmul_kernel(region: Region, device: DeviceInfo) -> Kernel:
    if device.capability != (9, 0):
        raise Unsupported("its matmul needs a Hopper GPU (compute capability 9.0)")
    problem = problem_of(region)
    if not problem.is_convolution and is_thin(region, device):
        return thin_kernel(problem, device)
    return MatmulKernel(problem, tilings_for(problem, device)[:2], device)
