"""Our graphs as ONNX nodes. An op that ONNX lacks becomes a local function of standard ones."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from onnx import FunctionProto, NodeProto, helper, numpy_helper

from oprt.dtypes import DType
from oprt.errors import Unsupported
from oprt.graph import tracing
from oprt.graph.ir import Graph, Node, Scalar, Value
from oprt.graph.op import as_outputs
from oprt.graph.operators import Operators
from oprt.graph.primitives import Pointwise
from oprt.onnx import calls
from oprt.onnx.formulas import FORMULAS, VERBATIM
from oprt.onnx.standard import Standard, standard_for
from oprt.onnx.tensors import ELEMENT_TYPES, Array

OPSETS = (helper.make_opsetid("", 21), helper.make_opsetid(calls.DOMAIN, calls.VERSION))


class Functions:
    """A file's local functions. Uses of an op share one if their bodies are the same."""

    def __init__(self) -> None:
        self._by_contents: dict[bytes, FunctionProto] = {}
        self._uses = collections.Counter[str]()

    def all(self) -> list[FunctionProto]:
        return list(self._by_contents.values())

    def name_of(self, function: FunctionProto) -> str:
        contents = function.SerializeToString()
        if contents not in self._by_contents:
            self._uses[function.name] += 1
            # onnxruntime takes any "Gather" for its own op, and aborts if it finds no indices.
            is_misread = function.name == "Gather" and len(function.input) < 2
            if (count := self._uses[function.name]) > 1 or is_misread:
                function.name += f".{count}"  # No op has a dot in its name.
            self._by_contents[contents] = function
        return str(self._by_contents[contents].name)


class Writer:
    """Writes the nodes of one graph or function. The names that it makes begin with a %."""

    def __init__(self, functions: Functions, names: dict[Value, str]) -> None:
        self._functions, self._names = functions, names
        self.nodes: list[NodeProto] = []

    def emit(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = f"%{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [name], **attributes))
        return name

    def constant(self, contents: Any, dtype: DType = DType.int64) -> str:
        with np.errstate(over="ignore"):
            array = np.asarray(contents).astype(dtype.numpy)
        return self.emit("Constant", value=numpy_helper.from_array(array))

    def cast(self, name: str, source: DType, target: DType) -> str:
        return name if source is target else self.emit("Cast", name, to=ELEMENT_TYPES[target])

    def read(self, value: Value, dtype: DType | None = None) -> str:
        dtype = dtype or value.dtype.widened
        if isinstance(value, Scalar):
            return self.constant(_number(value), dtype)
        return self.cast(self._names[value], value.dtype.widened, dtype)

    def name_outputs(self, results: Iterable[str], names: Iterable[str]) -> None:
        """By copies, as a result may be an input, or be returned twice."""
        for result, name in zip(results, names, strict=True):
            self.nodes.append(helper.make_node("Identity", [result], [name]))

    def graph(self, graph: Graph, inputs: Sequence[Value]) -> list[str]:
        """Write `graph` on `inputs`, which have names already, and give its results' names."""
        for own, given in zip(graph.inputs, inputs, strict=True):
            if not isinstance(given, Scalar):
                self._names[own] = self._names[given]
        for node in graph.nodes:
            self._names.update(zip(node.outputs, self._node(node), strict=True))
        return list(map(self.read, graph.outputs))

    def _node(self, node: Node) -> Sequence[str]:
        name = node.builtin or ""
        if node.op is VERBATIM:
            return self._verbatim(node, **node.attributes)
        if name in _STANDARD and _means_the_same(node):
            return [_STANDARD[name](self, node)]
        if standard := standard_for(node):
            if (dtype := node.outputs[0].dtype) is not DType.bfloat16:  # Opset 21 lacks it here.
                return [self._standard(standard, dtype)]
            return self._call(node, lambda inner: [inner._standard(standard, dtype)])
        if body := _formula(node) or node.body:
            if not node.arrays:
                return self.graph(body, node.inputs)
            return self._call(node, lambda inner: inner.graph(body, node.inputs))
        if name in _OUR_OWN:
            return self._call(node, lambda inner: [_OUR_OWN[name](inner, node)])
        if isinstance(node.op, Pointwise):
            return [_pointwise(self, node, str(node.op.onnx))]
        raise Unsupported(f"{node.op.name} has no formula, so ONNX cannot express it.")

    def _standard(self, standard: Standard, result: DType) -> str:
        dtype = DType.float32 if result is DType.bfloat16 else result

        def name_of(x: Value | Array | None) -> str:
            if isinstance(x, np.ndarray):
                return self.constant(x, dtype if x.dtype.kind == "f" else DType.int64)
            return "" if x is None else self.read(x, dtype)

        made = self.emit(standard.op_type, *map(name_of, standard.inputs), **standard.settings)
        return self.cast(made, dtype, result)

    def _verbatim(self, node: Node, op_type: str, types: Any, settings: Any) -> list[str]:
        inputs = list(map(self.read, node.inputs))
        results = [f"%{len(self.nodes)}.{at}" for at in range(len(types))]
        self.nodes.append(helper.make_node(op_type, inputs, results, **settings))
        return results

    def _call(self, node: Node, write_body: Callable[[Writer], list[str]]) -> list[str]:
        inputs = [f"x{at}" for at in range(len(node.arrays))]
        outputs = [f"y{at}" for at in range(len(node.outputs))]
        inner = Writer(self._functions, dict(zip(node.arrays, inputs, strict=True)))
        inner.name_outputs(write_body(inner), outputs)
        function = helper.make_function(
            calls.DOMAIN, node.op.name, inputs, outputs, inner.nodes, OPSETS
        )
        function.metadata_props.add(key=calls.CALL_KEY, value=calls.Call.of_node(node).to_json())
        arguments = list(map(self.read, node.arrays))
        results = [f"%{len(self.nodes)}.{at}" for at in range(len(outputs))]
        op_type = self._functions.name_of(function)
        self.nodes.append(helper.make_node(op_type, arguments, results, domain=calls.DOMAIN))
        return results


def _means_the_same(node: Node) -> bool:
    """Whether other runtimes give our result for the standard op of this name."""
    x, result = node.inputs[0], node.outputs[0]
    match node.builtin:
        case "MatMul":  # They round the sums of 16-bit inputs.
            return not node.attributes["dtype"]
        case "ReduceSum" | "ReduceProd":  # onnxruntime works out integers in float64.
            return result.dtype.is_floating or x.dtype is DType.bool_ or not x.size
        case "Cast":  # A float that an integer cannot hold is undefined there.
            return not x.dtype.is_floating or result.dtype not in (DType.int32, DType.int64)
    return True


def _number(scalar: Scalar) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(scalar.evaluate(()))


def _formula(node: Node) -> Graph | None:
    """The node in ops that ONNX has, if a formula says how."""
    op, formula = node.op, FORMULAS.get(node.builtin or "")
    dtypes = [x.dtype.widened for x in node.inputs]
    if isinstance(op, Pointwise):
        formula, dtypes = op.onnx if callable(op.onnx) else formula, op.operand_dtypes(node)
    if formula is None:
        return None

    def typed(*inputs: Value) -> list[Value]:
        results = as_outputs(formula(*map(Operators.astype, inputs, dtypes), **node.attributes))
        return [y.astype(own.dtype.widened) for y, own in zip(results, node.outputs, strict=True)]

    return tracing.trace_formula(typed, node.inputs)


_TAKE_BOOL = ("And", "Or", "Xor", "Not", "Identity")


def _pointwise(writer: Writer, node: Node, name: str) -> str:
    """ONNX does not promote, so the operands are cast to the type that we compute in."""
    typing, (result,) = node.op.function(*node.inputs), node.outputs
    dtype, operands = typing.operands[-1], node.inputs[name == "Where" :]
    if name == "IsNaN" and not dtype.is_floating:
        dtype = DType.float32
    elif dtype is DType.bool_ and name not in _TAKE_BOOL:
        dtype = DType.int32
    elif dtype is DType.bfloat16 or not all(_fits(value, dtype) for value in operands):
        dtype = dtype.computed_in
    condition = [writer.read(node.inputs[0])] if name == "Where" else []
    made = writer.emit(name, *condition, *(writer.read(value, dtype) for value in operands))
    is_comparison = typing.rounds_numbers
    return made if is_comparison else writer.cast(made, dtype, result.dtype)


def _fits(value: Value, dtype: DType) -> bool:
    if not isinstance(value, Scalar):
        return value.dtype is dtype
    with np.errstate(over="ignore"):
        return bool(_number(value).astype(dtype.numpy).item() == _number(value).item())


def _reduction(writer: Writer, node: Node) -> str:
    result = node.outputs[0].dtype
    dtype = DType.int32 if result is DType.bool_ else result.computed_in
    x, axes = writer.read(node.inputs[0], dtype), writer.constant(node.attributes["axis"])
    keepdims = int(node.attributes["keepdims"])
    total = writer.emit(node.op.name, x, axes, keepdims=keepdims, noop_with_empty_axes=1)
    return writer.cast(total, dtype, result)


def _saturating_cast(writer: Writer, node: Node) -> str:
    source, target = node.inputs[0].dtype.computed_in, node.outputs[0].dtype
    x, limits = writer.read(node.inputs[0], source), np.iinfo(target.numpy)
    bound = -float(limits.min)  # A power of two, which every float holds.
    result = writer.cast(x, source, target)
    for condition, number in (
        (writer.emit("GreaterOrEqual", x, writer.constant(bound, source)), limits.max),
        (writer.emit("Less", x, writer.constant(-bound, source)), limits.min),
        (writer.emit("IsNaN", x), 0),
    ):
        result = writer.emit("Where", condition, writer.constant(number, target), result)
    return result


def _matmul(writer: Writer, node: Node) -> str:
    return writer.emit("MatMul", *(writer.read(x, node.outputs[0].dtype) for x in node.inputs))


def _reshape(writer: Writer, x: str, shape: Sequence[int]) -> str:
    return writer.emit("Reshape", x, writer.constant(shape), allowzero=1)


def _window(writer: Writer, node: Node) -> str:
    ranges = [each or range(0) for each in node.attributes["ranges"]]
    # To ONNX an end of -1 is the last element, not the place before the first.
    ends = [each.stop if each.stop >= 0 else np.iinfo(np.int64).min for each in ranges]
    bounds = [each.start for each in ranges], ends, range(len(ranges)), [r.step for r in ranges]
    return writer.emit("Slice", writer.read(node.inputs[0]), *map(writer.constant, bounds))


def _concat_pad(writer: Writer, node: Node) -> str:
    (result,), windows = node.outputs, node.attributes["windows"]
    for axis, size in enumerate(result.shape):
        others = [(at, range(n)) for at, n in enumerate(result.shape) if at != axis]
        spans_the_rest = all(window[at] == whole for window in windows for at, whole in others)
        if spans_the_rest and [at for window in windows for at in window[axis]] == [*range(size)]:
            return writer.emit("Concat", *map(writer.read, node.inputs), axis=axis)
    dtype = DType.int32 if result.dtype is DType.bool_ else result.dtype.computed_in
    total = None
    for part, window in zip(node.inputs, windows, strict=True):
        spread = _spread(writer, writer.read(part, dtype), window, result.shape)
        total = spread if total is None else writer.emit("Add", total, spread)
    assert total
    return writer.cast(total, dtype, result.dtype)


def _spread(writer: Writer, part: str, window: Sequence[range], shape: Sequence[int]) -> str:
    """`part` in its window, among zeros. Pad alone could not leave gaps between its elements."""
    for axis, (taken, size) in enumerate(zip(window, shape, strict=True)):
        if taken == range(size):
            continue
        if taken and taken.step == 1:
            pads = writer.constant([taken.start, size - taken.stop])
            part = writer.emit("Pad", part, pads, "", writer.constant([axis]))
        else:
            sources = np.full(size, len(taken))
            sources[taken] = range(len(taken))
            padded = writer.emit("Pad", part, writer.constant([0, 1]), "", writer.constant([axis]))
            part = writer.emit("Gather", padded, writer.constant(sources), axis=axis)
    return part


Spelling = Callable[[Writer, Node], str]

_STANDARD: dict[str, Spelling] = {
    "Cast": lambda w, node: w.read(node.inputs[0], node.outputs[0].dtype),
    **dict.fromkeys(["Alias", "Afresh"], lambda w, node: w.read(node.inputs[0])),
    "Reshape": lambda w, node: _reshape(w, w.read(node.inputs[0]), node.outputs[0].shape),
    "Transpose": lambda w, node: w.emit(
        "Transpose", w.read(node.inputs[0]), perm=node.attributes["axes"]
    ),
    "Expand": lambda w, node: w.emit(
        "Expand", w.read(node.inputs[0]), w.constant(node.outputs[0].shape)
    ),
    "Window": _window,
    "MatMul": _matmul,
    **dict.fromkeys(["ReduceSum", "ReduceProd", "ReduceMax", "ReduceMin"], _reduction),
}
# These are written as functions, so that they come back as one primitive.
_OUR_OWN: dict[str, Spelling] = {
    "ConcatPad": _concat_pad,
    "MatMul": _matmul,
    "Cast": _saturating_cast,
}
