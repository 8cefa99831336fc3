"""ONNX's operators in our ops, by family. Any other runs through its ONNX function body."""

from oprt.onnx.operators import (  # noqa: F401
    indexing,
    layers,
    pointwise,
    reductions,
    resizing,
    shapes,
    windows,
)
from oprt.onnx.operators.table import CONVERTERS, Converter

__all__ = ["CONVERTERS", "Converter"]
