"""Matmuls with cuBLASLt's epilogues."""

from oprt.backends.contract import Backend, Kernel, Region, Slack
from oprt.backends.cublaslt.epilogue import drawback_of, read_matmul
from oprt.backends.cublaslt.geometry import read_geometry
from oprt.backends.cublaslt.kernel import MatmulKernel
from oprt.backends.cublaslt.pieces import in_pieces
from oprt.backends.thin_matmul import is_thin
from oprt.dtypes import DType
from oprt.specs import DeviceInfo


class CublasLtBackend(Backend):
    name = "cublaslt"
    device_type = "cuda"

    def prepare(self, region: Region, device: DeviceInfo) -> Kernel:
        matmul = read_matmul(region)
        geometry = read_geometry(region, matmul)
        kernel = in_pieces(region, matmul, geometry) or MatmulKernel(region, matmul, geometry)
        kernel.drawback = drawback_of(matmul)
        if is_thin(region, device):
            kernel.drawback = "with so few rows, it is slower than a generated kernel"
        return kernel

    def slack(self, op: str, dtype: DType) -> Slack:
        # Its GELU goes through the hardware's tanh, and 1 + tanh cancels in the negative tail.
        return Slack(absolute=2e-5, finite_only=True) if op in ("Gelu", "GeluGradient") else Slack()

    def version(self) -> str:
        from oprt.cuda.libraries import version_of

        return version_of("cublasLt")
