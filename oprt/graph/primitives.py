"""The families of primitives that the planner and the backends treat alike."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from oprt.dtypes import DType
from oprt.graph.ir import Binding, Node, Parameters, Scalar, Value, held_in
from oprt.graph.op import Primitive, Rule
from oprt.graph.tracing import Values, current_trace, frozen
from oprt.layout import Strides, broadcast_shapes, checked_shape


class Typing(NamedTuple):
    """The type that a pointwise op converts each input to, and the type of its result."""

    operands: tuple[DType, ...]
    result: DType
    attributes: Mapping[str, Any] = {}


class Pointwise(Primitive):
    """Maps broadcast elements one by one. Its function is its typing rule.

    `on_host` is the op in NumPy, for inputs of the types that they are computed in.
    """

    on_host: Callable[..., Any]

    def operand_dtypes(self, node: Node) -> list[DType]:
        """The type in which each of the node's inputs is read."""
        typing = self.function(*node.inputs, **node.attributes)
        return [dtype.computed_in for dtype in typing.operands]

    def _record(self, binding: Binding) -> Values:
        typing = self._call_function(binding)
        if isinstance(typing, Value):
            return (typing,)
        inputs, attributes = binding.operands, binding.attributes | dict(typing.attributes)
        scalars = [value for value in inputs if isinstance(value, Scalar)]
        if len(scalars) == len(inputs):
            return (self._of_scalars(scalars, typing, attributes),)
        output = Value(checked_shape(broadcast_shapes(*(v.shape for v in inputs))), typing.result)
        binding = binding._replace(attributes=attributes)
        return current_trace().record(self, binding, [output], pointwise=True)

    def _of_scalars(
        self, inputs: Sequence[Scalar], typing: Typing, attributes: Mapping[str, Any]
    ) -> Scalar:
        operands = [
            read_as(scalar, dtype.computed_in)
            for scalar, dtype in zip(inputs, typing.operands, strict=True)
        ]

        def evaluate(parameters: Parameters) -> Any:
            numbers = [operand.evaluate(parameters) for operand in operands]
            return np.asarray(self.on_host(*numbers, **attributes))[()]

        return Scalar(
            typing.result,
            evaluate,
            weak=all(scalar.weak for scalar in inputs) and "dtype" not in attributes,
            literal=all(scalar.literal for scalar in inputs),
            key=(self.name, frozen(attributes), *(scalar.key for scalar in inputs)),
        )


def read_as(scalar: Scalar, dtype: DType) -> Scalar:
    """`scalar` in the type that a kernel takes it in."""
    return Scalar(
        dtype,
        lambda parameters: held_in(dtype, scalar.evaluate(parameters)),
        weak=False,
        literal=scalar.literal,
        key=(dtype, scalar.key),
    )


class Reduction(Primitive):
    """Folds the axes in its `axis` attribute with `ufunc`, beginning at `start(dtype)`."""

    ufunc: np.ufunc
    start: Callable[[DType], Any]


class View(Primitive):
    """Reads its input's memory in another way, and so launches nothing."""

    strides_rule: Callable[..., tuple[Strides, int] | None]

    def define_strides(self, rule: Rule) -> Rule:
        """`rule(x, strides, **attributes)` gives the view's strides and element offset.

        It returns None where the input's layout calls for a copy first.
        """
        self.strides_rule = rule
        return rule
