"""A backend for Sigmoid, by the full contract. Triton is imported only when a kernel is loaded."""

import oprt
from oprt.backends import Backend, Kernel

OPRT_API = 1
BLOCK = 2048


class SigmoidKernel(Kernel):
    source = "oprt_triton.kernels.sigmoid"

    def __init__(self, value):
        self.count, self.dtype = value.size, str(value.dtype)

    def load(self, device):
        try:
            from oprt_triton import kernels
        except ImportError as error:
            raise oprt.Unsupported(f"Triton does not load: {error}") from None
        self.compiled = kernels.compile_sigmoid(self.dtype, self.count, BLOCK)

    def launch(self, inputs, outputs, scalars, workspace, stream):
        self.compiled(inputs[0], outputs[0], self.count, BLOCK, stream=stream.handle)


class TritonBackend(Backend):
    name, device_type = "triton", "cuda"

    def prepare(self, region, device):
        nodes = region.graph.nodes
        if [node.builtin for node in nodes] != ["Sigmoid"]:
            raise oprt.Unsupported("it has only Sigmoid")
        if nodes[0].inputs[0].dtype not in ("float16", "bfloat16", "float32"):
            raise oprt.Unsupported("it takes 16-bit and 32-bit floats")
        if awkward := region.not_contiguous():
            raise oprt.Unsupported("it needs contiguous arrays", unless_dense=awkward)
        return SigmoidKernel(nodes[0].outputs[0])


def register():
    oprt.register_backend(TritonBackend())
