"""Walking an ONNX graph under a trace, so that its nodes are recorded as our ops."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TypeProto,
    defs,
    helper,
)

from oprt.errors import ArgumentValueError, OprtError, Unsupported, prefix_errors
from oprt.graph.ir import Value
from oprt.graph.op import Composite
from oprt.onnx import resolving
from oprt.onnx.calls import Call
from oprt.onnx.constants import Folder, constant
from oprt.onnx.operators import CONVERTERS, Converter
from oprt.onnx.tensors import ELEMENT_TYPES, array_of, attribute_value

Attributes = Mapping[str, AttributeProto]
Operands = Sequence[Any]  # Values, with None for an optional one that was left out.


class _Scope(NamedTuple):
    values: ChainMap[str, Any]
    opsets: resolving.Opsets
    attributes: Attributes  # Those of the function that the nodes are in.


def record(
    model: ModelProto, inputs: Mapping[str, Value], supplied: resolving.Supplied
) -> list[Value]:
    """The model's outputs."""
    walk = _Walk(resolving.functions_of(model), supplied)
    outputs = walk.graph(model.graph, _Scope(ChainMap({**inputs}), resolving.opsets_of(model), {}))
    return list(map(walk.folder.folded, outputs))


class _Walk:
    def __init__(self, functions: resolving.Functions, supplied: resolving.Supplied) -> None:
        self._functions, self.folder = functions, Folder()
        self._supplied = {name: Converter.of(function) for name, function in supplied.items()}

    def graph(self, graph: GraphProto, outer: _Scope) -> list[Any]:
        own = {tensor.name: constant(array_of(tensor)) for tensor in graph.initializer}
        scope = outer._replace(values=outer.values.new_child(own))
        return self._nodes(graph.node, scope, [each.name for each in graph.output])

    def _nodes(self, nodes: Iterable[NodeProto], scope: _Scope, wanted: Iterable[str]) -> list[Any]:
        for node in nodes:
            with prefix_errors(f"{resolving.full_name(node)} {node.name}".rstrip()):
                results = self._node(node, scope)
                if any(node.output[len(results) :]):
                    raise Unsupported(f"oprt gives only its first {len(results)} outputs.")
            for name, value in zip(node.output, results, strict=False):
                if name and value is not None:
                    scope.values[name] = value
                    self.folder.is_constant(value)
        return [scope.values.get(name) for name in wanted]

    def _node(self, node: NodeProto, scope: _Scope) -> Operands:
        inputs: Operands = [scope.values.get(name) for name in node.input]
        attributes = {}
        for each in node.attribute:
            if given := scope.attributes.get(each.ref_attr_name) if each.ref_attr_name else each:
                attributes[each.name] = given
        name, schema = resolving.full_name(node), resolving.schema_of(node, scope.opsets)
        if name in self._supplied:
            results = self._convert(
                self._supplied[name], schema, inputs, attributes, len(node.output)
            )
            return _as_outputs_of(node, results)
        if function := resolving.local_function(node, self._functions):
            return self._local(function, inputs, attributes, scope.opsets)
        if name == "If":
            branch = "then_branch" if self.folder.contents(inputs[0]).all() else "else_branch"
            return self.graph(attributes[branch].g, scope)
        if schema and name in CONVERTERS:
            results = self._convert(CONVERTERS[name], schema, inputs, attributes, len(node.output))
            if results:
                return results
        if schema:
            bound = _bound(node, inputs, attributes)
            if body := resolving.standard_body(bound, schema, scope.opsets, [*map(_type, inputs)]):
                return self._body(body, inputs, _defaults(schema) | attributes, scope.opsets)
        raise Unsupported(f"oprt does not support {name} on {inputs}. {resolving.way_out(name)}")

    def _convert(
        self,
        converter: Converter,
        schema: defs.OpSchema | None,
        inputs: Operands,
        attributes: Attributes,
        output_count: int,
    ) -> Operands:
        attributes = {**(_defaults(schema) if schema else {}), **attributes}
        keywords = {
            name: attribute_value(attribute)
            for name, attribute in attributes.items()
            if name in converter.keywords or converter.takes_any
        }
        context = {"opset": schema and schema.since_version, "output_count": output_count}
        keywords |= {name: value for name, value in context.items() if name in converter.keywords}
        positional = []
        for at, value in enumerate(inputs):
            name = schema.inputs[min(at, len(schema.inputs) - 1)].name if schema else ""
            if name not in converter.keywords:
                positional.append(value)
            elif value is not None:
                keywords[name] = converter.as_keyword(name, self.folder.contents(value))
        try:
            results = converter.function(*self._folded(positional), **keywords)
        except OprtError:
            raise
        # ONNX's checker looks at no ranks or values.
        except (TypeError, ValueError, IndexError, ArithmeticError) as error:
            raise ArgumentValueError(
                f"cannot take {positional} with {keywords!r:.200}: {error}"
            ) from error
        return results if isinstance(results, tuple | list) else [results]

    def _folded(self, inputs: Operands) -> Operands:
        """Constants are worked out where they meet the data."""
        if all(self.folder.is_constant(value) for value in inputs if value is not None):
            return inputs
        return [None if value is None else self.folder.folded(value) for value in inputs]

    def _local(
        self,
        function: FunctionProto,
        inputs: Operands,
        attributes: Attributes,
        opsets: resolving.Opsets,
    ) -> Operands:
        attributes = {**{each.name: each for each in function.attribute_proto}, **attributes}

        def formula(*inputs: Value) -> Operands:
            return self._body(function, inputs, attributes, opsets)

        if (call := Call.of_function(function)) is None:
            return formula(*inputs)
        if len(inputs) != len(function.input):
            raise ArgumentValueError(f"takes {len(function.input)} inputs, got {len(inputs)}.")
        if call.is_at_hand:
            return call.record(inputs)
        results = Composite(call.name, formula, builtin=False)(*inputs)
        return results if isinstance(results, tuple) else [results]

    def _body(
        self,
        function: FunctionProto,
        inputs: Operands,
        attributes: Attributes,
        opsets: resolving.Opsets,
    ) -> Operands:
        values = ChainMap(dict(zip(function.input, inputs, strict=False)))
        scope = _Scope(values, {**opsets, **resolving.opsets_of(function)}, attributes)
        return self._nodes(function.node, scope, function.output)


def _as_outputs_of(node: NodeProto, results: Operands) -> Operands:
    """What a user's function has returned. It may have worked one out in NumPy, from shapes."""
    count = len(node.output)
    if any(
        name and y is None
        for name, y in zip(node.output, [*results, *[None] * count], strict=False)
    ):
        raise ArgumentValueError(
            f"the model needs {count} output{'s' * (count != 1)} from the function in ops=, "
            f"got {results}."
        )
    return [y if y is None or isinstance(y, Value) else constant(y) for y in results]


def _defaults(schema: defs.OpSchema) -> dict[str, AttributeProto]:
    return {
        n: each.default_value for n, each in schema.attributes.items() if each.default_value.type
    }


def _type(value: Value | None) -> TypeProto:
    if value is None:
        return TypeProto()
    return helper.make_tensor_type_proto(ELEMENT_TYPES[value.dtype], value.shape)


def _bound(node: NodeProto, inputs: Operands, attributes: Attributes) -> NodeProto:
    """`node`, with no reference left to the function that it is in."""
    names = ["" if v is None else name for name, v in zip(node.input, inputs, strict=True)]
    bound = helper.make_node(node.op_type, names, node.output, domain=node.domain)
    for name, attribute in attributes.items():
        bound.attribute.append(attribute)
        bound.attribute[-1].name = name
    return bound
