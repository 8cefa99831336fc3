"""From a file to a checked graph and its weights."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator, Mapping, MutableSequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper
from onnx.checker import ValidationError
from onnx.shape_inference import InferenceError, infer_shapes

from oprt.arrays.tensor import Tensor, from_numpy
from oprt.errors import ArgumentTypeError, ArgumentValueError, OprtError, prefix_errors
from oprt.onnx.calls import require_known_version
from oprt.onnx.constants import SMALL
from oprt.onnx.resolving import Supplied, full_name, opsets_of, require_supported, schema_of
from oprt.onnx.tensors import array_of, dtype_of

UNCHECKED_DOMAIN = "oprt.unchecked"  # The checker passes any op of a domain that it does not know.


class Source(NamedTuple):
    """A model whose weights have been taken out, and are declared among its inputs."""

    model: ModelProto
    weights: dict[str, Tensor]  # On the CPU.
    supplied: Supplied = MappingProxyType({})


def read(path_or_model: str | os.PathLike[str] | ModelProto, supplied: Supplied) -> Source:
    if not isinstance(path_or_model, str | os.PathLike | ModelProto):
        got = type(path_or_model).__name__
        raise ArgumentTypeError(f"load takes a path or an onnx.ModelProto, got {got}.")
    if not (
        isinstance(supplied, Mapping)
        and all(isinstance(name, str) and callable(op) for name, op in supplied.items())
    ):
        raise ArgumentTypeError(
            f'ops= maps names to functions, as in {{"TopK": top_k}}, got {supplied!r:.200}.'
        )
    is_model = isinstance(path_or_model, ModelProto)
    with prefix_errors(f"Cannot load {'the model' if is_model else path_or_model}"):
        model = _copied(path_or_model) if is_model else _parsed(Path(path_or_model))
        _require_text(model)
        if not is_model:
            _fetch_weights(model, Path(path_or_model).absolute().parent)
        return _checked(model, dict(supplied))


def _copied(model: ModelProto) -> ModelProto:
    copy = ModelProto()
    copy.CopyFrom(model)
    return copy


def _parsed(path: Path) -> ModelProto:
    try:
        return onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise ArgumentValueError(f"{error.strerror}.") from error
    except DecodeError:
        raise ArgumentValueError("it is not an ONNX model, or it is truncated.") from None


def _require_text(message: Any) -> None:
    """protobuf gives a string that is not UTF-8 as bytes, which nothing after this expects."""
    for field in message.DESCRIPTOR.fields:
        if field.type not in (field.TYPE_STRING, field.TYPE_MESSAGE) or field.name == "doc_string":
            continue
        value = getattr(message, field.name)
        if not isinstance(value, MutableSequence):
            value = [value] if message.HasField(field.name) else []
        for each in value:
            if isinstance(each, bytes):
                raise ArgumentValueError(f"it is damaged: {each!r:.80} is not UTF-8.")
            if field.type == field.TYPE_MESSAGE:
                _require_text(each)


def _fetch_weights(model: ModelProto, folder: Path) -> None:
    try:
        # This refuses absolute paths, "..", and links.
        onnx.load_external_data_for_model(model, str(folder))
    except (ValidationError, ValueError, OSError) as error:
        raise ArgumentValueError(
            f"its weights must be whole, plain files inside the model's folder. {error}"
        ) from None


def _checked(model: ModelProto, supplied: Supplied) -> Source:
    if not (model.graph.output and model.opset_import):
        raise ArgumentValueError("it is not an ONNX model, or it is truncated.")
    require_known_version(model)
    # Without its weights a model is quick to check, and is under protobuf's limit of 2 GB.
    stored = _take_weights(model.graph)
    try:
        require_supported(infer_shapes(model), supplied)
        onnx.checker.check_model(_for_the_checker(model, supplied))
    except OprtError:
        raise
    except (ValidationError, InferenceError, ValueError) as error:
        raise ArgumentValueError(f"it is not a valid ONNX model. {error}") from None
    return Source(model, {name: _weight(tensor) for name, tensor in stored.items()}, supplied)


def _for_the_checker(model: ModelProto, supplied: Supplied) -> ModelProto:
    """The checker wants ranks and types that no runtime needs, and only current, known ops."""
    copy = _copied(model)
    for each in copy.graph.output:
        if not each.type.WhichOneof("value"):
            each.type.tensor_type.elem_type = TensorProto.FLOAT
    for each in (*copy.graph.input, *copy.graph.output):
        if each.type.HasField("tensor_type"):
            each.type.tensor_type.shape.SetInParent()
    for owner, nodes in [(copy, copy.graph.node), *((f, f.node) for f in copy.functions)]:
        opsets = opsets_of(owner)
        owner.opset_import.add(domain=UNCHECKED_DOMAIN, version=1)
        for node in _with_nested(nodes):
            schema = schema_of(node, opsets)
            if schema.deprecated if schema else full_name(node) in supplied:
                node.domain = UNCHECKED_DOMAIN
    return copy


def _with_nested(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _with_nested(attribute.g.node)


def _take_weights(graph: GraphProto) -> dict[str, TensorProto]:
    stored = {tensor.name: tensor for tensor in graph.initializer}
    graph.ClearField("initializer")
    for at, node in reversed(list(enumerate(graph.node))):
        # Some exporters keep weights in nodes.
        is_constant = node.op_type == "Constant" and len(node.attribute) == len(node.output) == 1
        if is_constant and math.prod((tensor := node.attribute[0].t).dims) > SMALL:
            stored[node.output[0]] = tensor
            del graph.node[at]
    declared = {each.name for each in graph.input}
    graph.input.extend(
        helper.make_tensor_value_info(name, tensor.data_type, tensor.dims)
        for name, tensor in stored.items()
        if name not in declared
    )
    return stored


def _weight(tensor: TensorProto) -> Tensor:
    dtype = dtype_of(tensor.data_type)
    array = np.require(array_of(tensor), requirements=["C", "ALIGNED"])
    array.flags.writeable = False
    return from_numpy(array, dtype)
