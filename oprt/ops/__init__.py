"""The built-in ops as functions. They run on arrays, and record inside a formula."""

# Type checkers read __init__.pyi instead, which tools/generate_reference.py writes.

import importlib as _importlib
import pkgutil as _pkgutil

from oprt.ops import define, patterns
from oprt.ops.contraction import einsum
from oprt.ops.creation import full
from oprt.ops.layers import fused_linear, fused_linear_activation, fused_matmul_bias
from oprt.ops.padding import pad
from oprt.pickling import publish as _publish

_modules = [f"{__name__}.{each.name}" for each in _pkgutil.iter_modules(__path__)]
_ops = define.functions_in(*map(_importlib.import_module, _modules))
patterns.set_rules()
for _name, _op in _ops.items():
    globals()[_name], _op.__module__, _op.__qualname__ = _op, __name__, _name
# These are plain functions, as their arrays do not come first, or as they choose between ops.
__all__ = ["einsum", "full", "fused_linear", "fused_linear_activation", "fused_matmul_bias", "pad"]
__all__ += list(_ops)
__all__.sort()
_publish(__name__)
