"""Pointwise primitives as C++ statements."""

import math
from collections.abc import Callable, Container, Hashable, Iterable, Mapping

from oprt.dtypes import DType
from oprt.graph.bounds import Bounds
from oprt.graph.indexing import LOAD, Outside
from oprt.graph.ir import Node, Scalar, Value
from oprt.graph.primitives import Pointwise, read_as


def literal(number: float, dtype: DType) -> str:
    if dtype is DType.bool_:
        return "true" if number else "false"
    if not dtype.is_floating:
        return f"{dtype}({int(number)}ull)" if number >= 0 else f"{dtype}(0ull - {-int(number)}ull)"
    if not math.isfinite(number):
        bits = "0x7fffffff" if math.isnan(number) else "0x7f800000" if number > 0 else "0xff800000"
        return f"{dtype}(__uint_as_float({bits}))"
    text = f"{dtype.numpy.type(number)!s}{'f' if dtype is DType.float32 else ''}"
    return f"({text})" if text.startswith("-") else text


def missing(load: Node) -> str:
    """What it gives out of range."""
    dtype = load.outputs[0].dtype
    return literal(Outside.of(load).number(dtype), dtype.computed_in)


class Expressions:
    """Writes statements, and collects the scalars that they take from the host.

    `fetch` spells a load, given the variables in scope.
    """

    def __init__(
        self,
        nodes: Iterable[Node],
        passed_literals: Container[Value],
        fetch: Callable[[Node, Mapping[Value, str]], str],
    ) -> None:
        self._passed_literals, self._fetch = passed_literals, fetch
        self._producers = {node.outputs[0]: node for node in nodes}
        self._scalars: dict[Hashable, tuple[str, Scalar]] = {}

    @property
    def scalars(self) -> list[tuple[str, Scalar]]:
        return list(self._scalars.values())

    def statements(self, nodes: Iterable[Node], names: dict[Value, str]) -> list[str]:
        """Define each node's result. `names` holds the variables in scope, and gains theirs."""
        bounds: dict[Value, Bounds] = {}
        lines: list[str] = []
        for node in nodes:
            (result,) = node.outputs
            if node.op is LOAD:
                expression = self._fetch(node, names)
            else:
                expression = self._arithmetic(node, names, bounds)
            names[result] = f"v{len(names)}"
            lines.append(f"const {result.dtype.computed_in} {names[result]} = {expression};")
        return lines

    def _arithmetic(
        self, node: Node, names: Mapping[Value, str], bounds: dict[Value, Bounds]
    ) -> str:
        assert isinstance(node.op, Pointwise)
        (result,), dtypes = node.outputs, node.op.operand_dtypes(node)
        operands = [self.read(*each, names) for each in zip(node.inputs, dtypes, strict=True)]
        limits = [bounds.setdefault(value, _own_bounds(value)) for value in node.inputs]
        if result.dtype.is_floating and node.op.bounds:
            bounds[result] = node.op.bounds(*limits)
        if self._divides_by_constant(node):
            return "divide_by_constant({}, {})".format(*operands)
        contracted = self._contracted(node, operands, names)
        return contracted or _spelling(node.op, node, limits).format(*operands)

    def _divides_by_constant(self, node: Node) -> bool:
        if node.builtin != "Div" or node.outputs[0].dtype is not DType.float32:
            return False
        divisor = _own_bounds(node.inputs[1]).low
        # The compiler itself multiplies by the reciprocal of a power of two that it can see.
        is_free = math.frexp(divisor)[0] == 0.5 and node.inputs[1] not in self._passed_literals
        return 1 <= divisor <= 2.0**100 and not is_free

    def _contracted(
        self, node: Node, operands: list[str], names: Mapping[Value, str]
    ) -> str | None:
        """A sum with a product as one instruction. The compiler is told to make none itself."""
        sign, dtype = {"Add": "", "Sub": "-"}.get(node.op.name), node.outputs[0].dtype.computed_in
        if sign is None:
            return None
        if factors := self.factors(node.inputs[0], dtype, names):
            return f"fma({factors}, {sign}{operands[1]})"
        if factors := self.factors(node.inputs[1], dtype, names):
            return f"fma({sign}{factors}, {operands[0]})"
        return None

    def factors(self, value: Value, dtype: DType, names: Mapping[Value, str]) -> str | None:
        """Two arguments, if `value` is a product that is computed in the floating `dtype`."""
        node = self._producers.get(value)
        if node is None or not dtype.is_floating or value.dtype.computed_in is not dtype:
            return None
        if node.builtin == "Cast" and value.dtype is dtype:  # From 16 bits, it does nothing.
            return self.factors(node.inputs[0], dtype, names)
        if node.builtin != "Mul" or not all(factor in names for factor in node.arrays):
            return None
        return ", ".join(self.read(factor, dtype, names) for factor in node.inputs)

    def read(self, value: Value, dtype: DType, names: Mapping[Value, str]) -> str:
        """`value` as an expression of type `dtype`."""
        if not isinstance(value, Scalar):
            return names[value] if value.dtype.computed_in is dtype else f"{dtype}({names[value]})"
        scalar = read_as(value, dtype)
        if scalar.literal and value not in self._passed_literals:
            return literal(scalar.evaluate(()), dtype)
        # Literals that happen to be equal stay apart, or the source would depend on that.
        key = (value, dtype) if scalar.literal else scalar.key
        return self._scalars.setdefault(key, (f"s{len(self._scalars)}", scalar))[0]


def _own_bounds(value: Value) -> Bounds:
    if isinstance(value, Scalar) and value.literal:
        return Bounds(*[float(value.evaluate(()))] * 2)
    return Bounds()


def _spelling(op: Pointwise, node: Node, limits: list[Bounds]) -> str:
    dtype = node.outputs[0].dtype
    if op.wraps and dtype in (DType.int32, DType.int64):
        # Only unsigned overflow is defined in C++.
        return f"{dtype}({op.cuda.replace('{}', f'u{dtype}({{}})')})"
    if op.name in ("Div", "Reciprocal") and (unscaled := _unscaled_division(node, limits)):
        return unscaled
    return op.quick_cuda if op.quick_cuda and dtype.is_half else op.cuda.replace("{dtype}", dtype)


def _unscaled_division(node: Node, limits: list[Bounds]) -> str | None:
    """A cheaper spelling, where the divisor is known to be neither tiny nor huge."""
    dtype, has_numerator = node.outputs[0].dtype, len(limits) == 2
    numerator = limits[0] if has_numerator else Bounds(1, 1)
    if dtype.is_half and _reciprocal_suffices(numerator, limits[-1]):
        return f"{'{}' if has_numerator else 1} * reciprocal_of_normal({{}})"
    is_moderate = _reciprocal_suffices(Bounds(), limits[-1])
    if dtype is DType.float32 and is_moderate and not isinstance(node.inputs[-1], Scalar):
        return "divide_by_moderate({}, {})" if has_numerator else "reciprocal_of_moderate({})"
    return None


def _reciprocal_suffices(numerator: Bounds, denominator: Bounds) -> bool:
    """Whether n * (1 / d) is right when subnormal numbers count as zero."""
    never_tiny = denominator.low >= 2.0**-100
    return never_tiny and (denominator.high <= 2.0**100 or numerator.magnitude <= 2.0**6)
