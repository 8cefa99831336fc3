"""Finding what implements a node: a user's op, a local function, a converter, or ONNX's body."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    TypeProto,
    defs,
    helper,
)

from oprt.errors import ArgumentTypeError, Unsupported
from oprt.onnx.calls import Call
from oprt.onnx.operators import CONVERTERS, Converter
from oprt.onnx.tensors import DTYPES, type_name

OLDEST_OPSET = 11

Opsets = Mapping[str, int]
Functions = Mapping[tuple[str, str, str], FunctionProto]
Supplied = Mapping[str, Callable[..., Any]]  # A user's ops, by their full names.


def opsets_of(owner: ModelProto | FunctionProto) -> Opsets:
    return {_domain(each.domain): each.version for each in owner.opset_import}


def functions_of(model: ModelProto) -> Functions:
    return {(each.domain, each.name, each.overload): each for each in model.functions}


def local_function(node: NodeProto, functions: Functions) -> FunctionProto | None:
    return functions.get((node.domain, node.op_type, node.overload))


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def full_name(node: NodeProto) -> str:
    return f"{node.domain}.{node.op_type}" if _domain(node.domain) else str(node.op_type)


def schema_of(node: NodeProto, opsets: Opsets) -> defs.OpSchema | None:
    domain = _domain(node.domain)
    if not defs.has(node.op_type, opsets.get(domain, 0), domain):
        return None
    return defs.get_schema(node.op_type, opsets[domain], domain)


def standard_body(
    node: NodeProto, schema: defs.OpSchema, opsets: Opsets, types: Sequence[TypeProto]
) -> FunctionProto | None:
    """ONNX's definition of the node in other ops, which may depend on its inputs' types."""

    def nearest(versions: Sequence[int]) -> int:
        return max((v for v in versions if v <= opsets[schema.domain]), default=min(versions))

    serialised = b""
    if schema.has_context_dependent_function:
        with contextlib.suppress(ValueError, RuntimeError):  # It has none for these types.
            serialised = schema.get_context_dependent_function_with_opset_version(
                nearest(schema.context_dependent_function_opset_versions),
                node.SerializeToString(),
                [each.SerializeToString() for each in types],
            )
    elif schema.has_function:
        serialised = schema.get_function_with_opset_version(nearest(schema.function_opset_versions))
    return FunctionProto.FromString(serialised) if serialised else None


def way_out(name: str) -> str:
    return f'To supply an op, load the model with ops={{"{name}": function}}.'


def require_supported(model: ModelProto, supplied: Supplied) -> None:
    """Name all that is missing at once. `model` has had its types inferred."""
    opsets = opsets_of(model)
    if (version := opsets.get("", 0)) > defs.onnx_opset_version():
        raise Unsupported(
            f"it uses opset {version}, and the installed onnx knows up to "
            f"{defs.onnx_opset_version()}. Upgrade onnx."
        )
    survey = _Survey(model, supplied)
    if missing := sorted(set(survey.of_graph(model.graph, opsets))):
        advice = [way_out(min(survey.lacking_ops))] if survey.lacking_ops else []
        raise Unsupported(" ".join([f"oprt does not support {', '.join(missing)}.", *advice]))


class _Survey:
    """Each method yields the names of the ops, attributes and types that we lack."""

    def __init__(self, model: ModelProto, supplied: Supplied) -> None:
        self._functions, self._seen = functions_of(model), set[int]()
        self._supplied, self.lacking_ops = supplied, set[str]()

    def of_graph(self, graph: GraphProto, opsets: Opsets) -> Iterator[str]:
        types = {each.name: each.type for each in (*graph.input, *graph.value_info, *graph.output)}
        for declared in types.values():
            if (kind := declared.WhichOneof("value")) not in (None, "tensor_type"):
                yield f"{kind.removesuffix('_type')} values"
            elif declared.tensor_type.elem_type not in (*DTYPES, TensorProto.UNDEFINED):
                yield type_name(declared.tensor_type.elem_type)
        if graph.sparse_initializer:
            yield "sparse initializers"
        yield from self._of_nodes(graph.node, opsets, types)

    def _of_nodes(
        self, nodes: Iterable[NodeProto], opsets: Opsets, types: Mapping[str, TypeProto]
    ) -> Iterator[str]:
        for node in nodes:
            name = full_name(node)
            if name in self._supplied:
                _require_attributes_taken(node, Converter.of(self._supplied[name]))
            elif function := local_function(node, self._functions):
                yield from self._of_function(function, opsets)
            else:
                schema = schema_of(node, opsets)
                for lack in self._of_standard(node, schema, opsets, types) if schema else [name]:
                    self.lacking_ops.add(name)
                    yield lack
            for attribute in node.attribute:
                if attribute.type == AttributeProto.GRAPH:
                    yield from self.of_graph(attribute.g, opsets)

    def _of_function(self, function: FunctionProto, opsets: Opsets) -> Iterator[str]:
        call = Call.of_function(function)
        if id(function) not in self._seen and not (call and call.is_at_hand):
            self._seen.add(id(function))
            yield from self._of_nodes(function.node, {**opsets, **opsets_of(function)}, {})

    def _of_standard(
        self, node: NodeProto, schema: defs.OpSchema, opsets: Opsets, types: Mapping[str, TypeProto]
    ) -> Iterator[str]:
        name = full_name(node)
        if name in CONVERTERS or name == "If":
            # An older opset will do where the op has not changed since.
            current = defs.get_schema(name, max(opsets[""], OLDEST_OPSET))
            if schema.since_version != current.since_version:
                yield f"{name} before opset {current.since_version}"
            elif name in CONVERTERS:
                unknown = (a.name for a in node.attribute if not CONVERTERS[name].takes(a.name))
                yield from (f"{name} with {attribute}" for attribute in unknown)
        elif schema.has_function or schema.has_context_dependent_function:
            # A body that needs more than is known here is looked at when it is traced.
            guess = helper.make_tensor_type_proto(TensorProto.FLOAT, None)
            known = [types.get(each, guess) if each else TypeProto() for each in node.input]
            if body := standard_body(node, schema, opsets, known):
                lacking = set(self._of_nodes(body.node, {**opsets, **opsets_of(body)}, {}))
                if lacking:
                    yield f"{name} (which needs {' and '.join(sorted(lacking))})"
        else:
            yield name


def _require_attributes_taken(node: NodeProto, supplied: Converter) -> None:
    if dropped := [each.name for each in node.attribute if not supplied.takes(each.name)]:
        raise ArgumentTypeError(
            f"it sets {', '.join(dropped)} on {full_name(node)}, which the function in ops= does "
            "not take. Give it a keyword-only parameter for each, or **attributes."
        )
