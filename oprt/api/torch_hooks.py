"""Noticing that torch must take part in a call. This module does not load it."""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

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


def intercept(program: Program, operands: Sequence[Any], device: Any) -> Any:
    """For `dispatch.run`."""
    kind = getattr(_loaded.torch, "Tensor", ())
    if not any(isinstance(each, kind) for each in operands):
        return program
    from oprt.torch import autograd

    return autograd.intercept(program, operands, device)


def without_gradients() -> contextlib.AbstractContextManager[Any]:
    return _loaded.torch.no_grad() if _loaded.torch else contextlib.nullcontext()
