"""Noticing that torch must take part in a call. This module does not load it."""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

from oprt.runtime.program import Program


def _is_dynamo_loaded() -> bool:
    return "torch._dynamo" in sys.modules


# As `assume_constant_result` marks it. torch.compile would copy sys.modules, and fail at an import.
vars(_is_dynamo_loaded)["_dynamo_marked_constant"] = True


def is_being_compiled() -> bool:
    """Whether torch.compile is reading this code, rather than Python running it."""
    if not _is_dynamo_loaded():
        return False
    import torch

    return bool(torch.compiler.is_dynamo_compiling())


def intercept(program: Program, operands: Sequence[Any], device: Any) -> Any:
    """For `dispatch.run`."""
    kind = getattr(sys.modules.get("torch"), "Tensor", ())
    if not any(isinstance(each, kind) for each in operands):
        return None
    from oprt.torch import autograd

    return autograd.intercept(program, operands, device)


def without_gradients() -> contextlib.AbstractContextManager[Any]:
    torch = sys.modules.get("torch")
    return torch.no_grad() if torch else contextlib.nullcontext()
