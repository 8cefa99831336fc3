"""A GPU operator runtime: write an op once, as a formula, and run it on the fastest backend."""

from oprt import backends, nn, onnx, ops, testing
from oprt.arrays.tensor import Tensor
from oprt.backends.registry import list_backends, register_backend
from oprt.errors import OprtError, Unsupported
from oprt.graph.ir import Graph, Value
from oprt.graph.registry import get_op, list_ops
from oprt.ops.define import define_op
from oprt.plugins import discovery as _discovery  # noqa: F401  It hooks into look-ups.
from oprt.plugins.cuda_kernel import CudaKernel
from oprt.plugins.declared import declare_op
from oprt.plugins.functions import register_kernel
from oprt.runtime.context import options, prefer
from oprt.runtime.creation import asarray, empty, zeros
from oprt.runtime.eager import run_op
from oprt.runtime.explain import explain
from oprt.runtime.jit import jit
from oprt.runtime.memory import empty_cache, memory_stats, set_memory_limit, synchronize
from oprt.runtime.net import Net
from oprt.runtime.profiling import profile
from oprt.runtime.transforms import GradOperation, grad, value_and_grad, vjp, vmap

__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    if name != "torch":  # It loads PyTorch, so only when it is asked for.
        raise AttributeError(f"module 'oprt' has no attribute {name!r}")
    try:
        import oprt.torch
    except ModuleNotFoundError as error:
        raise AttributeError("oprt.torch needs PyTorch.") from error
    return oprt.torch


__all__ = [
    "CudaKernel",
    "GradOperation",
    "Graph",
    "Net",
    "OprtError",
    "Tensor",
    "Unsupported",
    "Value",
    "asarray",
    "backends",
    "declare_op",
    "define_op",
    "empty",
    "empty_cache",
    "explain",
    "get_op",
    "grad",
    "jit",
    "list_backends",
    "list_ops",
    "memory_stats",
    "nn",
    "onnx",
    "ops",
    "options",
    "prefer",
    "profile",
    "register_backend",
    "register_kernel",
    "run_op",
    "set_memory_limit",
    "synchronize",
    "testing",
    "value_and_grad",
    "vjp",
    "vmap",
    "zeros",
]
