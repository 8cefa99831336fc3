"""The families of primitives that the planner and the backends treat alike."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from oprt.dtypes import DType
from oprt.graph.bounds import Bounds
from oprt.graph.ir import Binding, Node, Origin, Scalar, Value, held_in
from oprt.graph.op import Primitive, Rule
from oprt.graph.registry import builtins
from oprt.graph.schema import Schema
from oprt.graph.tracer import unwrap
from oprt.graph.tracing import Values, current_trace
from oprt.layout import Shape, Strides, broadcast_shapes, checked_shape

LARGE_MATMUL, THIN_MATMUL = 2**32, 128  # In multiplications, and along its shortest axis.


class Typing(NamedTuple):
    """The type that a pointwise op converts each input to, and the type of its result."""

    operands: tuple[DType, ...]
    result: DType
    attributes: Mapping[str, Any] = {}
    rounds_numbers: bool = False


class Pointwise(Primitive):
    """Maps broadcast elements one by one. Its function is its typing rule.

    `traits` set the attributes below, and those that `Op` lists.
    """

    on_host: Callable[..., Any]  # In NumPy, for inputs of the types that they are computed in.
    cuda: str  # In C++, with {} for each operand. By default, a call of its name in lower case.
    quick_cuda: str | None = None  # An approximation, for results that have 16 bits.
    wraps = False  # Around, where integers overflow.
    instructions = 1  # Roughly, for a 16-bit result.
    has_branches = False  # In its machine code.
    bounds: Callable[..., Bounds] | None = None  # Of a floating result, from its operands'.
    onnx: str | Callable[..., Any]  # ONNX's op, by default of the same name, or else a formula.

    def __init__(
        self,
        name: str,
        typing: Callable[..., Any],
        on_host: Callable[..., Any],
        doc: str,
        schema: Schema | None = None,
        **traits: Any,
    ) -> None:
        super().__init__(name, typing, schema=schema, doc=doc)
        self.cuda = f"{name.lower()}({', '.join('{}' for _ in self.schema.inputs)})"
        self.on_host, self.onnx, self.may_be_approximated = on_host, name, "quick_cuda" in traits
        assert all(hasattr(self, trait) for trait in traits), traits
        vars(self).update(traits)

    def operand_dtypes(self, node: Node) -> list[DType]:
        """The type in which each of the node's inputs is read."""
        typing = self.function(*node.inputs, **node.attributes)
        if isinstance(typing, Value):  # A cast of a weak array, which a pass has made strong.
            return [value.dtype.computed_in for value in node.inputs]
        return [dtype.computed_in for dtype in typing.operands]

    def _record(self, binding: Binding) -> Values:
        typing = self._call_function(binding)
        if isinstance(typing, Value):
            return (unwrap(typing),)
        inputs, attributes = binding.operands, {**binding.attributes, **typing.attributes}
        if typing.rounds_numbers and typing.operands[0].itemsize == 2:
            inputs = tuple(x.astype(typing.operands[0]) if x.weak else x for x in inputs)
        scalars = [value for value in inputs if isinstance(value, Scalar)]
        if len(scalars) == len(inputs):
            return (self._of_scalars(scalars, typing, attributes),)
        if DType.float64 in typing.operands and "dtype" not in attributes:
            inputs = tuple(map(_in_float64, inputs))
        floats = [value for value in inputs if value.dtype.is_floating]
        weak = typing.result.is_floating and "dtype" not in attributes and bool(floats)
        weak = weak and all(value.weak for value in floats)
        shape = checked_shape(broadcast_shapes(*[value.shape for value in inputs]))
        binding = Binding(inputs, binding.names, attributes)
        output = Value(shape, typing.result, weak)
        return current_trace().record(self, binding, [output], pointwise=True)

    def _of_scalars(
        self, inputs: Sequence[Scalar], typing: Typing, attributes: Mapping[str, Any]
    ) -> Scalar:
        operands = [
            read_as(scalar, dtype.computed_in)
            for scalar, dtype in zip(inputs, typing.operands, strict=True)
        ]

        return Scalar(
            typing.result,
            lambda *numbers: np.asarray(self.on_host(*numbers, **attributes))[()],
            operands,
            weak=all(scalar.weak for scalar in inputs) and "dtype" not in attributes,
            literal=all(scalar.literal for scalar in inputs),
            key=(self.name, attributes),
        )


def _in_float64(value: Value) -> Value:
    """Work an array out again for a float64 partner, if it is float32 only by default.

    That is a weak one, or a short formula of integers and numbers, such as `counts / n`.
    """
    node = current_trace().producers.get(value)
    if not (node and value.dtype is DType.float32 and (value.weak or _is_of_integers(value))):
        return value
    if isinstance(node.op, View):
        wide = [_in_float64(node.inputs[0])]
    elif isinstance(node.op, Pointwise):
        wide = [
            x.astype(DType.float64)
            if dtype.is_floating and (isinstance(x, Scalar) or not x.dtype.is_floating)
            else _in_float64(x)
            for x, dtype in zip(node.inputs, node.op.operand_dtypes(node), strict=True)
        ]
    else:
        return value
    return node.op.reapply(node, Binding(tuple(wide), node.names, node.attributes))[0]


def _is_of_integers(value: Value, depth: int = 8) -> bool:
    if value.weak or not value.dtype.is_floating:
        return True
    node = current_trace().producers.get(value)
    if not (depth and node and isinstance(node.op, Pointwise | View)) or "dtype" in node.attributes:
        return False
    return all(_is_of_integers(x, depth - 1) for x in node.inputs)


@functools.lru_cache(maxsize=1024)
def read_as(scalar: Scalar, dtype: DType) -> Scalar:
    """`scalar` in the type that a kernel takes it in."""
    return Scalar(
        dtype,
        functools.partial(held_in, dtype),
        [scalar],
        weak=False,
        literal=scalar.literal,
        key=dtype,
    )


def copy_node(source: Value, target: Value, origin: Origin | None) -> Node:
    op = builtins["Identity"]
    return Node(op, (source,), ("x",), {}, (target,), None, True, origin or Origin(op.name))


def expanded(value: Value, shape: Shape) -> Value:
    result: Value = builtins["Expand"].emit(value, shape=shape)
    return result


def filled(shape: Shape, dtype: DType, number: float) -> Value:
    return expanded(Scalar.of(number).astype(dtype.widened), shape)


def wants_aligned_rows(node: Node) -> bool:
    """Whether it is a matmul that gains more from aligned rows than a copy and a launch cost."""
    if not (node.op.contracted_axes and node.inputs[0].dtype.is_half and node.inputs[1].ndim == 2):
        return False
    (k, n), size = node.inputs[1].shape, node.outputs[0].size
    return size * k >= LARGE_MATMUL and min(size // max(n, 1), n, k) >= THIN_MATMUL


class Reduction(Primitive):
    """Reduces the axes in its `axis` attribute with `join`, beginning at `start(dtype)`."""

    join: Pointwise
    start: Callable[[DType], Any]

    @property
    def ufunc(self) -> np.ufunc:
        return cast(np.ufunc, self.join.on_host)


class Moment(Reduction):
    """The terms' mean, or the sum of their squared deviations from it. It has no `join`.

    Kernels find both in one pass, by joining counts, means and squares as Chan et al. do.
    """

    is_mean: bool


class View(Primitive):
    """Reads its input's memory in another way, and so launches nothing."""

    strides_rule: Callable[..., tuple[Strides, int] | None]

    def define_strides(self, rule: Rule) -> Rule:
        """`rule(x, strides, **attributes)` gives the view's strides and element offset.

        It returns None where the input's layout calls for a copy first.
        """
        self.strides_rule = rule
        return rule


class Broadcast(View):
    """Repeats its input, to the shape in its `shape` attribute."""


class Reshaping(View):
    """Has its input's elements, in row-major order, in the shape in its `shape` attribute."""


def permutation_of(node: Node) -> Sequence[int] | None:
    """For a view that only reorders its input's axes, which of them each of its own is."""
    if not isinstance(node.op, View) or isinstance(node.op, Reshaping):
        return None
    x, axes = node.inputs[0], tuple(range(node.inputs[0].ndim))
    view = node.op.strides_rule(x, axes, **node.attributes)
    is_whole = view and x.size == node.outputs[0].size and tuple(sorted(view[0])) == axes
    return view[0] if view and is_whole else None


class Concatenation(Primitive):
    """Zeros, with each input in one of its `windows`. The planner turns it into copies."""
