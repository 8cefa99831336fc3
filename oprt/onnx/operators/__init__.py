"""ONNX's operators in our ops, by family. Any other runs through its ONNX function body."""

from oprt.onnx.operators import indexing, layers, pointwise, reductions, shapes  # noqa: F401
from oprt.onnx.operators.table import CONVERTERS, Converter

__all__ = ["CONVERTERS", "Converter"]
