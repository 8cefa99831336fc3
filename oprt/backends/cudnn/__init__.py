"""cuDNN's attention and convolutions, and its activations, which lose to generated ones."""

from collections.abc import Mapping, Sequence

import numpy as np

from oprt.backends.contract import Backend, Kernel, Region, Slack
from oprt.backends.cudnn.activation import MODES, ActivationKernel
from oprt.backends.cudnn.attention import OPS, AttentionKernel, is_ragged
from oprt.backends.cudnn.conv import (
    ConvolutionKernel,
    is_convolution,
    loses_to_a_matmul,
    wanted_layouts,
)
from oprt.dtypes import DType
from oprt.errors import Unsupported
from oprt.graph.ir import Node, Value
from oprt.layout import HEADS_INSIDE
from oprt.specs import DeviceInfo


class CudnnBackend(Backend):
    name = "cudnn"
    device_type = "cuda"

    def claims(self, node: Node) -> bool:
        return node.builtin in OPS or (is_convolution(node) and not loses_to_a_matmul(node))

    def layouts(self, node: Node) -> Mapping[Value, Sequence[int]]:
        if is_convolution(node):
            return wanted_layouts(node)
        # cuDNN's ragged gradient wants the heads inside the rows, and dq to lie as q does.
        if not (node.builtin in OPS and is_ragged(node) and node.inputs[0].dtype.is_half):
            return {}
        if node.builtin == "SDPA":
            return {node.outputs[1]: HEADS_INSIDE}
        arrays = node.argument("logsumexp"), node.argument("q"), node.outputs[0]
        return dict.fromkeys(arrays, HEADS_INSIDE)

    def prepare(self, region: Region, device: DeviceInfo) -> Kernel:
        node, *others = region.graph.nodes
        if is_convolution(node):
            return ConvolutionKernel(region)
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
