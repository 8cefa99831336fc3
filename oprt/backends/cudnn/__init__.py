"""cuDNN's attention, and its activations, which are slower and less exact than generated ones."""

import numpy as np

from oprt.backends.contract import Backend, Kernel, Region, Slack
from oprt.backends.cudnn.activation import MODES, ActivationKernel
from oprt.backends.cudnn.attention import OPS, AttentionKernel
from oprt.dtypes import DType
from oprt.errors import Unsupported
from oprt.graph.ir import Node
from oprt.specs import DeviceInfo


class CudnnBackend(Backend):
    name = "cudnn"
    device_type = "cuda"

    def claims(self, node: Node) -> bool:
        return node.builtin in OPS

    def prepare(self, region: Region, device: DeviceInfo) -> Kernel:
        node, *others = region.graph.nodes
        if others:
            raise Unsupported("cuDNN runs one op at a time")
        if node.builtin in OPS:
            return AttentionKernel(region, node, device)
        mode = MODES.get((node.builtin or "").removesuffix("Gradient"))
        if mode is None:
            raise Unsupported("cuDNN has no such activation")
        return ActivationKernel(region, node, mode)

    def slack(self, op: str, dtype: DType) -> Slack:
        # Its Elu is exp(x) - 1, which cancels near 0, and Swish's slope cancels far to the right.
        cancels = op in ("Elu", "SwishGradient")
        return Slack(
            absolute=2 * float(np.finfo(dtype.computed_in.numpy).eps) * cancels,
            finite_only=op in ("Swish", "SwishGradient", "ReluGradient", "ClipGradient"),
        )

    def version(self) -> str:
        from oprt.cuda.libraries import version_of

        return version_of("cudnn")
