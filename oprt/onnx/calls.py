"""What a saved file holds beside standard ONNX: its version, and the op behind each function."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from onnx import FunctionProto, ModelProto

from oprt.dtypes import DType, as_dtype
from oprt.errors import ArgumentValueError, Unsupported
from oprt.graph.formula import Formula
from oprt.graph.ir import Binding, Node, Scalar, Value
from oprt.graph.op import Composite, Op, as_outputs
from oprt.graph.primitives import Pointwise
from oprt.graph.registry import builtins
from oprt.graph.tracing import Values
from oprt.layout import Shape
from oprt.ops.convolution import conv
from oprt.ops.stencils import Stencil
from oprt.sliding import Slide, arguments_of

DOMAIN = "oprt"
VERSION = 2  # 1 is that of 0.1.0, whose ops have fewer attributes.
VERSION_KEY = "oprt.format_version"
CALL_KEY = "oprt.call"
RENAMED = {"Assemble": "ConcatPad"}  # Released files have the first name.
# Where x, w and y are among the operands and the result.
_ROLES = {
    "Convolve": (0, 1, 2),
    "ConvolveDataGradient": (2, 1, 0),
    "ConvolveFilterGradient": (0, 2, 1),
}


def require_known_version(model: ModelProto) -> None:
    for entry in model.metadata_props:
        if entry.key == VERSION_KEY and entry.value not in map(str, range(1, VERSION + 1)):
            raise Unsupported(
                f"it has oprt's format version {entry.value}, and this release reads up to "
                f"{VERSION}. Upgrade oprt."
            )


class Call(NamedTuple):
    """One use of an op, which a function's metadata holds as JSON.

    Each operand is [parameter] for the function's next input, or [parameter, number, dtype] for a
    number, where a Python number has no dtype.
    """

    name: str
    builtin: bool  # Whether the built-in op of this name can stand in for the function's body.
    operands: Sequence[Sequence[Any]]
    attributes: dict[str, Any]

    @classmethod
    def of_node(cls, node: Node) -> Call:
        operands = [
            [name, _number(value), None if value.weak else value.dtype]
            if isinstance(value, Scalar)
            else [name]
            for name, value in zip(node.names, node.inputs, strict=True)
        ]
        # A file cannot say that an array is weak, so the op might promote it differently.
        inputs = {each.name for each in node.op.schema.inputs}
        has_weak_array = any(
            name in inputs and value.weak and not isinstance(value, Scalar)
            for name, value in zip(node.names, node.inputs, strict=True)
        )
        builtin = builtins.get(node.op.name) is node.op and node.is_all_builtin
        builtin &= not any(map(_is_opaque, node.attributes.values()))
        attributes = dict(node.attributes)
        if builtin and attributes.get("dtype") is not None:  # It may be a class, or torch's.
            attributes["dtype"] = as_dtype(attributes["dtype"])
        return cls(node.op.name, builtin and not has_weak_array, operands, attributes)

    @classmethod
    def of_function(cls, function: FunctionProto) -> Call | None:
        texts = [entry.value for entry in function.metadata_props if entry.key == CALL_KEY]
        if function.domain != DOMAIN or not texts:
            return None
        try:
            call = cls(**json.loads(texts[0]))
            if sum(len(operand) == 1 for operand in call.operands) != len(function.input):
                raise ValueError("its operands are not the function's inputs")
            attributes = {name: _decoded(value) for name, value in call.attributes.items()}
            if call.builtin and attributes.get("dtype") in tuple(DType):
                attributes["dtype"] = DType(attributes["dtype"])
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise ArgumentValueError(f"{CALL_KEY} of {function.name} is damaged: {error}") from None
        name = str(call.name)
        current = RENAMED.get(name, name) if call.builtin else name
        return call._replace(name=current, attributes=attributes)

    def to_json(self) -> str:
        return json.dumps(self._asdict(), default=_encoded)

    @property
    def is_at_hand(self) -> bool:
        """Whether we have the op that was saved, and can take a file's word for its arguments.

        If not, the function's body is read, which is checked like any other ONNX.
        """
        op = builtins.get(self.name) if self.builtin else None
        if self.name == "ScatterAdd" and "size" in self.attributes:
            return False  # In released files, another op had this name.
        is_checked = self.name in ("MatMul", "ReduceSum", "ConcatPad")
        return op is not None and (is_checked or isinstance(op, Composite | Pointwise))

    def record(self, inputs: Sequence[Value]) -> Values:
        op, arrays = builtins[self.name], iter(inputs)
        names = tuple(name for name, *_ in self.operands)
        operands = tuple(_scalar(*rest) if rest else next(arrays) for _, *rest in self.operands)
        if self.name == "ConcatPad" and not _stays_in_bounds(operands, self.attributes):
            raise ArgumentValueError(f"{CALL_KEY} is damaged: it does not fit {operands}.")
        positional, keywords = op.schema.arguments(Binding(operands, names, self.attributes))
        if op.is_convolution:
            return (_checked_convolution(op, positional, **keywords),)
        return as_outputs(op(*positional, **keywords))


def _is_opaque(attribute: Any) -> bool:
    """Whether JSON cannot hold it."""
    if isinstance(attribute, tuple):
        return any(map(_is_opaque, attribute))
    return isinstance(attribute, Formula | Stencil)


def _checked_convolution(op: Op, operands: Sequence[Value], **attributes: Any) -> Any:
    """These ops trust their callers too. Images, filters and result must suit the public op."""
    with contextlib.suppress(TypeError, ValueError, KeyError, IndexError, ArithmeticError):
        slides = attributes["slides"] = tuple(Slide(*each) for each in attributes["slides"])
        arrays = [*operands, result := op(*operands, **attributes)]
        x, w, y = (arrays[at] for at in _ROLES[op.name])
        expected = conv(x, w, groups=attributes["groups"], **arguments_of(slides))
        fits = w.shape[2:] == tuple(each.kernel for each in slides) and y.shape == expected.shape
        if fits and x.dtype is w.dtype is y.dtype is expected.dtype:
            return result
    raise ArgumentValueError(f"{CALL_KEY} is damaged: it does not fit {operands}.")


def _stays_in_bounds(parts: Values, attributes: dict[str, Any]) -> bool:
    """ConcatPad trusts its callers, so what a file asks of it is checked here."""
    match attributes:
        case {"shape": tuple(shape), "windows": tuple(windows)} if len(parts) == len(windows):
            return all(
                part.dtype is parts[0].dtype and _is_window(window, shape, part.shape)
                for part, window in zip(parts, windows, strict=True)
            )
    return False


def _is_window(window: Any, whole: Shape, part: Shape) -> bool:
    return len(window) == len(whole) == len(part) and all(
        isinstance(taken, range)
        and len(taken) == count
        and (not taken or (taken[0] in range(size) and taken[-1] in range(size)))
        for taken, size, count in zip(window, whole, part, strict=True)
    )


def _number(scalar: Scalar) -> bool | int | float:
    number = scalar.evaluate(())
    if scalar.dtype is DType.bool_:
        return bool(number)
    return float(number) if scalar.dtype.is_floating else int(number)


def _scalar(number: bool | int | float, dtype: str | None) -> Any:
    return Scalar.of(number) if dtype is None else Scalar.of(number).astype(dtype)


def _encoded(attribute: Any) -> Any:
    if isinstance(attribute, range):
        return {"range": [attribute.start, attribute.stop, attribute.step]}
    return attribute.item() if hasattr(attribute, "item") else str(attribute)


def _decoded(attribute: Any) -> Any:
    if isinstance(attribute, dict) and "range" in attribute:
        return range(*attribute["range"])
    return tuple(map(_decoded, attribute)) if isinstance(attribute, list) else attribute
