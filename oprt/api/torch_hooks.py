"""Noticing that torch must take part in a call. This module does not load it."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

from oprt.api import trees
from oprt.runtime.program import Program


class _LoadedModules:
    """`sys.modules` as attributes. torch.compile would copy the dict, and fail at an import."""

    torch: Any = None


_loaded = _LoadedModules()
_loaded.__dict__ = sys.modules


def is_being_compiled() -> bool:
    """Whether torch.compile is reading this code, rather than Python running it."""
    compiler = getattr(_loaded.torch, "compiler", None)  # Another thread may be importing torch.
    return compiler is not None and compiler.is_dynamo_compiling()


def _holds_a_tensor(arrays: Sequence[Any]) -> bool:
    kind = getattr(_loaded.torch, "Tensor", ())
    return any(isinstance(each, kind) for each in arrays)


def intercept(program: Program, operands: Sequence[Any], device: Any) -> Any:
    """For `dispatch.run`."""
    if not _holds_a_tensor(operands):
        return program
    from oprt.torch import autograd

    return autograd.intercept(program, operands, device)


def under_torchs_checkpoint(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """A plain call, unless torch's autograd may be following it."""
    is_followed = is_being_compiled() or _holds_a_tensor(trees.flatten_quickly((args, kwargs))[0])
    if not (is_followed and _loaded.torch.is_grad_enabled()):
        return function(*args, **kwargs)
    from torch.utils.checkpoint import checkpoint

    return checkpoint(lambda *own: function(*own, **kwargs), *args, use_reentrant=False)


def without_gradients() -> contextlib.AbstractContextManager[Any]:
    return _loaded.torch.no_grad() if _loaded.torch else contextlib.nullcontext()
