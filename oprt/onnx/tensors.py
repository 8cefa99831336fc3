"""ONNX's element types and attributes, in our terms."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import AttributeProto, TensorProto, helper, numpy_helper

from oprt.dtypes import DType
from oprt.errors import ArgumentValueError, Unsupported

Array = np.ndarray[Any, Any]

ELEMENT_TYPES: dict[DType, int] = {d: getattr(TensorProto, d.onnx) for d in DType if d.onnx}
DTYPES = {element_type: dtype for dtype, element_type in ELEMENT_TYPES.items()}


def type_name(element_type: int) -> str:
    names = {number: name for name, number in TensorProto.DataType.items()}
    return f"dtype {str(names.get(element_type, element_type)).lower()}"


def dtype_of(element_type: int) -> DType:
    if element_type not in DTYPES:
        raise Unsupported(f"oprt does not support {type_name(element_type)}.")
    return DTYPES[element_type]


def array_of(tensor: TensorProto) -> Array:
    dtype_of(tensor.data_type)
    if tensor.data_location == TensorProto.EXTERNAL:  # onnx would look in the working directory.
        raise ArgumentValueError(f"{tensor.name!r} is in another file. Pass the model's path.")
    try:
        array: Array = numpy_helper.to_array(tensor)
    except ValueError as error:
        raise ArgumentValueError(f"the tensor {tensor.name!r} is damaged: {error}.") from None
    return array


def attribute_value(attribute: AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if attribute.type == AttributeProto.TENSOR:
        return array_of(value)
    if attribute.type == AttributeProto.STRINGS:
        return [each.decode(errors="replace") for each in value]
    return value.decode(errors="replace") if attribute.type == AttributeProto.STRING else value
