"""The bridge to PyTorch's autograd, vmap, autocast and compiler. This module does not load torch.

`rules` holds what they need to know of a program. `eager` hands that to torch as an autograd
function, and `compiled` as a custom op, to which `dynamo` leads torch.compile.
"""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

from oprt.dtypes import DType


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


def needs_of(operands: Sequence[Any]) -> tuple[bool, DType | None]:
    """Whether torch must take part in the call, not only lend memory, and its autocast's dtype."""
    kind = getattr(sys.modules.get("torch"), "Tensor", ())
    if not (tensors := [each for each in operands if isinstance(each, kind)]):
        return False, None
    from oprt.runtime.bridge import rules

    return rules.needs_torch(tensors), rules.autocast_dtype(tensors[0])


def without_gradients() -> contextlib.AbstractContextManager[Any]:
    torch = sys.modules.get("torch")
    return torch.no_grad() if torch else contextlib.nullcontext()
