"""A GPU operator runtime: write an op once, as a formula, and run it on the fastest backend."""

import importlib as _importlib
import typing as _typing

from oprt import backends, nn, onnx, ops, optim, random
from oprt import old_paths as _old_paths  # noqa: F401  Released pickles need them.
from oprt.api.arrays import asarray, empty, zeros
from oprt.api.checkpoint import checkpoint
from oprt.api.explain import explain
from oprt.api.grad import GradOperation, grad, value_and_grad, vjp
from oprt.api.jit import jit
from oprt.api.memory import empty_cache, memory_stats, set_memory_limit, synchronize
from oprt.api.net import Net
from oprt.api.options import options, prefer
from oprt.api.profile import profile
from oprt.api.run_op import run_op
from oprt.api.trees import tree_map
from oprt.api.vmap import vmap
from oprt.arrays.tensor import Tensor
from oprt.backends.registry import list_backends, register_backend
from oprt.errors import OprtError, Unsupported
from oprt.graph.ir import Graph, Value
from oprt.graph.registry import _builtin as _builtin  # Pickles name it.
from oprt.graph.registry import get_op, list_ops
from oprt.ops.define import define_op
from oprt.pickling import _new as _new  # Pickles name it.
from oprt.pickling import publish as _publish
from oprt.plugins import discovery as _discovery  # noqa: F401  It hooks into look-ups.
from oprt.plugins.cuda_kernel import CudaKernel
from oprt.plugins.declared import declare_op
from oprt.plugins.functions import register_kernel

if _typing.TYPE_CHECKING:
    from oprt import testing

__version__ = "0.2.0"


def __getattr__(name: str) -> object:
    if name not in ("testing", "torch"):  # These load only when they are asked for.
        raise AttributeError(f"module 'oprt' has no attribute {name!r}")
    try:
        return _importlib.import_module(f"oprt.{name}")
    except ModuleNotFoundError as error:
        raise AttributeError("oprt.torch needs PyTorch.") from error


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
    "checkpoint",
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
    "optim",
    "options",
    "prefer",
    "profile",
    "random",
    "register_backend",
    "register_kernel",
    "run_op",
    "set_memory_limit",
    "synchronize",
    "testing",
    "tree_map",
    "value_and_grad",
    "vjp",
    "vmap",
    "zeros",
]
_publish(__name__)
