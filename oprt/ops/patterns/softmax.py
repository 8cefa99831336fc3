"""Following attention's weights back, through dropout and a softmax in any of its spellings."""

from typing import Any

from oprt.dtypes import DType
from oprt.graph.ir import Node, Scalar, Value
from oprt.graph.primitives import Reshaping, View
from oprt.transforms.recognition import Facts


class Path:
    """It collects the `values` that it passes. Nothing else may read them."""

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self.values: set[Value] = set()

    def _producer(self, x: Value) -> Node | None:
        self.values |= {x, self.facts.opened(x)}
        return self.facts.producer(x)

    @staticmethod
    def keeps_matrices(node: Node) -> bool:
        """Whether it changes at most the precision, or the batch's shape."""
        if isinstance(node.op, Reshaping):
            return node.inputs[0].shape[-2:] == node.outputs[0].shape[-2:]
        is_copy = node.builtin in ("Cast", "Identity")
        return is_copy and node.inputs[0].dtype.is_floating and node.outputs[0].dtype.is_floating

    def step(self, x: Value) -> Node | None:
        """The last node that did more than that."""
        while (node := self._producer(x)) and self.keeps_matrices(node):
            x = node.inputs[0]
        return node

    def scalar(self, x: Value) -> Value | None:
        """The scalar that fills x, if one does."""
        while (node := self.facts.producer(x)) and (
            isinstance(node.op, View) or node.builtin in ("Identity", "StopGradient")
        ):
            x = node.inputs[0]
        if isinstance(x := self.facts.opened(x), Scalar):
            return x
        known = self.facts.contents(x) if x.size == 1 else None
        return None if known is None else Scalar.of(known.item())

    def number(self, x: Value) -> Any:
        scalar = self.scalar(x)
        return None if scalar is None else self.facts.contents(scalar)

    def scaled(self, node: Node) -> tuple[Value, Value] | None:
        """The array and the scalar whose product it is."""
        if node.builtin in ("Mul", "Div"):
            for x, other in [node.inputs, node.inputs[::-1]][: 1 + (node.builtin == "Mul")]:
                if x.shape == node.outputs[0].shape and (factor := self.scalar(other)) is not None:
                    factor = factor.astype(DType.float64)
                    return x, factor if node.builtin == "Mul" else 1 / factor
        return None

    def before_dropout(self, x: Value) -> tuple[Value, Node | None]:
        node = self.step(x) if self.facts.may_redraw else None
        if node and node.builtin == "Dropout" and isinstance(node.argument("rate"), Scalar):
            return node.inputs[0], node
        return x, None

    def before_guard(self, x: Value) -> tuple[Value, bool]:
        """Through `where(isnan(y), 0, y)`."""
        if (node := self.step(x)) and node.builtin == "Where":
            condition, zero, y = node.inputs
            test = self._producer(condition)
            is_test = test and test.builtin == "IsNaN" and self._are_same(test.inputs[0], y)
            if is_test and self.number(zero) == 0 and y.shape == node.outputs[0].shape:
                return y, True
        return x, False

    def before_softmax(self, x: Value) -> Value | None:
        """The s for which x is exp(s - max(s)) / sum(exp(s - max(s))), along the last axis."""
        for grown, total in self._quotients(self.step(x)):
            exp = self.step(grown)
            shift = self.step(exp.inputs[0]) if exp and exp.builtin == "Exp" else None
            if shift and shift.builtin == "Sub" and self._is_total(total, "ReduceSum", grown):
                scores, peak = shift.inputs
                return scores if self._is_total(peak, "ReduceMax", scores) else None
        return None

    def _quotients(self, node: Node | None) -> list[tuple[Value, ...]]:
        if node is None or node.builtin != "Mul":
            return [node.inputs] if node and node.builtin == "Div" else []
        found: list[tuple[Value, ...]] = []
        for x, other in (node.inputs, node.inputs[::-1]):
            if other.shape == (*x.shape[:-1], 1) and (inverse := self.step(other)):
                is_division = inverse.builtin == "Div" and self.number(inverse.inputs[0]) == 1
                if is_division or inverse.builtin == "Reciprocal":
                    found.append((x, inverse.inputs[-1]))
        return found

    def _is_total(self, total: Value, reduction: str, x: Value) -> bool:
        """Whether it is that of each row of x."""
        if total.shape != (*x.shape[:-1], 1):
            return False
        while (node := self.step(total)) and (
            isinstance(node.op, Reshaping)
            or (node.builtin, reduction) == ("StopGradient", "ReduceMax")
        ):
            total = node.inputs[0]
        if node is None or node.builtin != reduction:
            return False
        (terms,) = node.inputs
        return node.attributes["axis"] == (terms.ndim - 1,) and self._are_same(terms, x)

    def _are_same(self, x: Value, y: Value) -> bool:
        node = self.step(x)
        return node is not None and node is self.step(y) and len(node.outputs) == 1
