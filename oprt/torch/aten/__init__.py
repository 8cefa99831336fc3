"""torch's operators as formulas over `oprt.ops`. An operator that is not here runs in torch."""

from oprt.torch.aten import (  # noqa: F401
    activations,
    attention,
    convolution,
    creation,
    indexing,
    logic,
    losses,
    matmul,
    norms,
    pointwise,
    pooling,
    random,
    rearranging,
    reductions,
    transformer,
    views,
)
from oprt.torch.aten.table import CONVERTERS, Call, convert, has_converter

__all__ = ["CONVERTERS", "Call", "convert", "has_converter"]
