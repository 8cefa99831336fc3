"""Every private name of torch's that oprt uses, each with a public way to do without it.

The public ways are slower, and that is all that a rename in torch may cost.
"""

import contextlib
import functools
import importlib
import operator
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.fx.operator_schemas import get_signature_for_torch_op

T = TypeVar("T")


def _private(path: str, otherwise: T | None = None) -> Any:
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        return otherwise


def _stands_in_for(path: str) -> Callable[[T], T]:
    """The function is used only if torch has nothing at `path`."""
    return functools.partial(_private, path)


# What torch.compile checks its inputs with, in C++. Without it, each call is described in Python.
TensorGuards = _private("_C._dynamo.guards.TensorGuards")
without_torch_function = _private("_C.DisableTorchFunctionSubclass", contextlib.nullcontext)
without_modes = _private("utils._python_dispatch._disable_current_modes", contextlib.nullcontext)
current_gpu = _private("_C._cuda_getDevice", torch.cuda.current_device)
is_jit_tracing = _private("_C._is_tracing", torch.jit.is_tracing)
# It is -1 outside forward-mode AD. Otherwise each tensor is asked for its tangent.
dual_level = functools.partial(getattr, torch.autograd.forward_ad, "_current_level", 0)


@_stands_in_for("_C._cuda_getCurrentRawStream")
def current_stream_handle(gpu: int) -> Any:
    return torch.cuda.current_stream(gpu).cuda_stream


@_stands_in_for("_C._dynamo.guards._empty_strided_cuda")
def empty_on_current_gpu(shape: Any, strides: Any, dtype: Any) -> Any:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cuda")


@_stands_in_for("_C._is_any_autocast_enabled")
def is_any_autocast_enabled() -> bool:
    return any(map(torch.is_autocast_enabled, ("cpu", "cuda")))


@_stands_in_for("_C._len_torch_dispatch_stack")
def may_have_dispatch_mode() -> bool:
    return True


def is_recorded() -> bool:
    """By torch.jit.trace or make_fx, which would see our allocations and none of our kernels."""
    proxies = may_have_dispatch_mode() and sys.modules.get("torch.fx.experimental.proxy_tensor")
    return bool(is_jit_tracing() or (proxies and proxies.get_proxy_mode()))


@_stands_in_for("_C._functorch.is_legacy_batchedtensor")
def is_batched_by_autograd(tensor: Any) -> bool:
    """Such a tensor is refused anyway, for having no storage."""
    return False


@_stands_in_for("_C._functorch.is_functorch_wrapped_tensor")
def is_transformed(tensor: Any) -> bool:
    """Whether it is one of `torch.func`'s wrappers."""
    return torch.func.debug_unwrap(tensor, recurse=False) is not tensor


class _RefusedByTransforms(torch.autograd.Function):  # type: ignore[misc]
    forward = staticmethod(lambda context: None)


@_stands_in_for("_C._are_functorch_transforms_active")
def are_transforms_active() -> bool:
    with contextlib.suppress(RuntimeError):
        _RefusedByTransforms.apply()
        return False
    return True


@_stands_in_for("_subclasses.fake_tensor.is_fake")
def is_fake(tensor: Any) -> bool:
    """For one that is not plain. While torch traces a graph, a new tensor is a stand-in too."""
    return type(torch.func.debug_unwrap(torch.empty(0))) is not torch.Tensor


@_stands_in_for("_C._autograd._get_current_graph_task_keep_graph")
def may_run_backward_again() -> bool:
    return True


def release_saved_tensors(context: Any) -> bool:
    """Have an autograd function's context let go of them now, unless it may need them again."""
    getattr(context, "maybe_clear_saved_tensors", bool)()
    return not may_run_backward_again()


def apply_to_plain_tensors(function: Any) -> Any:
    """An autograd function's `apply`, without the layer of Python that serves `torch.func`."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def size_hint(size: Any) -> int | None:
    """A symbolic size's present value. `int` makes the compiled graph depend on it."""
    try:
        return size.node.hint  # type: ignore[no-any-return]
    except AttributeError:
        return int(size)


@_stands_in_for("_is_zerotensor")
def is_lazily_zero(tensor: Any) -> bool:
    return False


def writes_to(tensor: Any) -> int:
    """How many autograd has counted, through any view."""
    return 0 if tensor.is_inference() else getattr(tensor, "_version", 0)


def base_of(tensor: Any) -> Any:
    """The tensor that it is a view of, or else itself. Without this, torch's checks come later."""
    base = getattr(tensor, "_base", None)
    return tensor if base is None else base


def may_have_forward_hooks(module: Any) -> bool:
    return any(getattr(module, name, True) for name in ("_forward_hooks", "_forward_pre_hooks"))


# The rest is for the backend of torch.compile. torch.fx takes these names from where they belong.
def _by_way_of_fx(path: str) -> Any:
    if found := _private(path):
        return found
    return getattr(
        importlib.import_module("torch.fx.experimental.proxy_tensor"), path.split(".")[-1]
    )


_has_kernel = _private("_C._dispatch_has_kernel_for_dispatch_key")
FakeTensor = _by_way_of_fx("_subclasses.fake_tensor.FakeTensor")
FakeTensorMode = _by_way_of_fx("_subclasses.fake_tensor.FakeTensorMode")
TorchDispatchMode = _by_way_of_fx("utils._python_dispatch.TorchDispatchMode")


@_stands_in_for("utils._python_dispatch._disable_current_modes")
def without_dispatch_modes() -> Any:
    return importlib.import_module("torch.utils._mode_utils").no_dispatch()


def parameters_of(operator: Any) -> Any:
    """An ATen operator's, from its schema."""
    schema = getattr(operator, "_schema", None)
    return (schema or get_signature_for_torch_op(operator, return_schemas=True)[1][0]).arguments


def has_autocast_rule(operator: Any, device_type: str) -> bool:
    key = getattr(torch.DispatchKey, f"Autocast{device_type.upper()}")
    if _has_kernel:
        return bool(_has_kernel(operator.name(), key))
    return bool(operator.has_kernel_for_dispatch_key(key))


def decomposed(operator: Any, args: Any, kwargs: Any) -> Any:
    """The result of the formula that autograd sees in its place, or else NotImplemented.

    The public way prefers formulas in Python, which torch.compile has for more operators.
    """
    if not (hasattr(operator, "_op_dk") and _has_kernel):
        return operator.decompose(*args, **kwargs)
    key = torch.DispatchKey.CompositeImplicitAutograd
    if not _has_kernel(operator.name(), key):
        return NotImplemented
    return operator._op_dk(key, *args, **kwargs)


# Dynamo writes calls of these into its graphs. One that is renamed is left to torch, in its place.
_STATE_CHANGES = {
    *("_set_grad_enabled", "_enter_inference_mode", "_exit_inference_mode"),
    *("_enter_autocast", "_exit_autocast", "set_autocast_enabled", "set_autocast_dtype"),
}
_BOOKKEEPING = {
    *("_log_api_usage_once", "_sdpa_kernel", "_backend_from_string", "lazy_load_decompositions"),
    *("_check", "_assert_scalar.default", "_assert_async", "_assert", "_check_is_size"),
}
# Their functions do nothing that autograd sees but call ATen's operators.
_OWN_MODULES = {
    *("torch", "torch.functional", "torch.nn.functional", "torch._tensor", "torch._ops.aten"),
    *("torch._C._nn", "torch._C._linalg", "torch._C._special", "torch._C._fft"),
    *("_operator", "math", "builtins", "einops.einops"),
}


def changes_state(function: Any) -> bool:
    """Gradients, autocast or inference mode."""
    is_torchs = str(getattr(function, "__module__", "")).startswith("torch")
    return is_torchs and function.__name__ in _STATE_CHANGES


def is_bookkeeping(function: Any) -> bool:
    """A check or a hint, which changes nothing that oprt reads."""
    is_torchs = str(getattr(function, "__module__", "")).startswith("torch")
    return is_torchs and function.__name__ in _BOOKKEEPING


def is_torchs_own(function: Any) -> bool:
    is_method = getattr(function, "__objclass__", None) is torch.Tensor.__base__
    return is_method or getattr(function, "__module__", None) in _OWN_MODULES


def enters_transform(name: str) -> bool:
    """One of `torch.func`, or forward-mode AD."""
    return name.endswith("_increment_nesting") or name == "_enter_dual_level"


def leaves_transform(name: str) -> bool:
    return name.endswith("_decrement_nesting") or name == "_exit_dual_level"
