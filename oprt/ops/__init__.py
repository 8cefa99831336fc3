"""The built-in ops as functions. They run on arrays, and record inside a formula."""

# Type checkers read __init__.pyi instead, which tools/generate_reference.py writes.

from oprt.ops import (
    activations,
    attention,
    define,
    indexing,
    layers,
    matmul,
    norms,
    pointwise,
    reductions,
    views,
)
from oprt.ops.layers import fused_linear, fused_linear_activation, fused_matmul_bias
from oprt.pickling import publish as _publish

_ops = define.functions_in(
    activations, attention, indexing, layers, matmul, norms, pointwise, reductions, views
)
for _name, _op in _ops.items():
    globals()[_name], _op.__module__, _op.__qualname__ = _op, __name__, _name
__all__ = ["fused_linear", "fused_linear_activation", "fused_matmul_bias"]  # Plain functions.
__all__ += list(_ops)
__all__.sort()
_publish(__name__)
