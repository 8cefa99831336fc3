"""NumPy's functions on traced values, and its ufuncs on tensors: a table of converters onto ops."""

from oprt.numpy_dispatch import (  # noqa: F401  Each adds its converters to the table.
    calculus,
    creation,
    indexing,
    linalg,
    pointwise,
    reductions,
    shapes,
    sorting,
    ufuncs,
    views,
    writes,
)
from oprt.numpy_dispatch.protocols import array_function, array_ufunc, call

__all__ = ["array_function", "array_ufunc", "call"]
