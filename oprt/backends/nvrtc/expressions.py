"""Pointwise primitives as C++ statements."""

import math
from collections.abc import Hashable, Iterable, Mapping

from oprt.backends.nvrtc.bounds import Bounds, bounds_of, reciprocal_suffices
from oprt.dtypes import DType
from oprt.graph.ir import Node, Scalar, Value
from oprt.graph.primitives import Pointwise, read_as

# Any other primitive is the function with its name in lower case.
SPELLINGS = {
    "Add": "{} + {}",
    "Sub": "{} - {}",
    "Mul": "{} * {}",
    "Div": "{} / {}",
    "Pow": "power({}, {})",
    "Neg": "-{}",
    "Identity": "{}",
    "StopGradient": "{}",
    "Barrier": "{}",
    "Reciprocal": "1 / {}",
    "Erfc": "complementary_erf({})",
    "Round": "rint({})",
    "Equal": "{} == {}",
    "NotEqual": "{} != {}",
    "Less": "{} < {}",
    "LessOrEqual": "{} <= {}",
    "Greater": "{} > {}",
    "GreaterOrEqual": "{} >= {}",
    "IsNaN": "{0} != {0}",
    "And": "{} && {}",
    "Or": "{} || {}",
    "Xor": "{} != {}",
    "Not": "!{}",
    "Where": "{} ? {} : {}",
}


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


class Expressions:
    """Writes statements, and collects the scalars that they take from the host."""

    def __init__(self, nodes: Iterable[Node]) -> None:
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
            assert isinstance(node.op, Pointwise)
            (result,), dtypes = node.outputs, node.op.operand_dtypes(node)
            operands = [
                self.read(v, dtype, names) for v, dtype in zip(node.inputs, dtypes, strict=True)
            ]
            limits = [bounds.setdefault(value, _own_bounds(value)) for value in node.inputs]
            if result.dtype.is_floating:
                bounds[result] = bounds_of(node.op.name, *limits)
            expression = self._contracted(node, operands, names)
            expression = expression or _spelling(node, limits).format(*operands)
            names[result] = f"v{len(names)}"
            lines.append(f"const {result.dtype.computed_in} {names[result]} = {expression};")
        return lines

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
        if node.builtin != "Mul":
            return None
        return ", ".join(self.read(factor, dtype, names) for factor in node.inputs)

    def read(self, value: Value, dtype: DType, names: Mapping[Value, str]) -> str:
        """`value` as an expression of type `dtype`."""
        if not isinstance(value, Scalar):
            return names[value] if value.dtype.computed_in is dtype else f"{dtype}({names[value]})"
        scalar = read_as(value, dtype)
        if scalar.literal:
            return literal(scalar.evaluate(()), dtype)
        return self._scalars.setdefault(scalar.key, (f"s{len(self._scalars)}", scalar))[0]


def _own_bounds(value: Value) -> Bounds:
    if isinstance(value, Scalar) and value.literal:
        return Bounds(*[float(value.evaluate(()))] * 2)
    return Bounds()


def _spelling(node: Node, limits: list[Bounds]) -> str:
    name, dtype = node.op.name, node.outputs[0].dtype
    if name == "Cast":
        return f"cast<{dtype}>({{}})"
    if name in ("Add", "Sub", "Mul", "Neg") and dtype in (DType.int32, DType.int64):
        # Unsigned, so that overflow wraps as it does on the CPU.
        return f"{dtype}({SPELLINGS[name].replace('{}', f'u{dtype}({{}})')})"
    is_half, holes = dtype.is_half, ", ".join(["{}"] * len(node.inputs))
    if name in ("Div", "Reciprocal") and dtype is not DType.float64:
        numerator, reach = ("{}", limits[0]) if name == "Div" else ("1", Bounds(1, 1))
        if is_half and reciprocal_suffices(reach, limits[-1]):
            return f"{numerator} * reciprocal_of_normal({{}})"
        if is_half:
            return f"quick::divide({numerator}, {{}})"
        if reciprocal_suffices(Bounds(), limits[-1]) and not isinstance(node.inputs[-1], Scalar):
            return f"{'divide_by' if name == 'Div' else 'reciprocal_of'}_moderate({holes})"
    elif is_half and node.op.may_be_approximated:
        return f"quick::{name.lower()}({holes})"
    return SPELLINGS.get(name) or f"{name.lower()}({holes})"
