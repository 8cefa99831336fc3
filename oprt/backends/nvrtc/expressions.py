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
HAVE_QUICK_FORMS = {"Exp", "Expm1", "Log", "Log1p", "Tanh", "Erf", "Erfc", "Sqrt", "Rsqrt"}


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

    def __init__(self) -> None:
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
            names[result] = f"v{len(names)}"
            expression = _spelling(node, limits).format(*operands)
            lines.append(f"const {result.dtype.computed_in} {names[result]} = {expression};")
        return lines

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
    is_half = dtype in (DType.float16, DType.bfloat16)
    if is_half and name in HAVE_QUICK_FORMS:
        return f"quick::{name.lower()}({{}})"
    if name in ("Div", "Reciprocal") and dtype is not DType.float64:
        numerator, reach = ("{}", limits[0]) if name == "Div" else ("1", Bounds(1, 1))
        if reciprocal_suffices(reach, limits[-1]):
            if is_half or name == "Reciprocal":
                return f"{numerator} * reciprocal_of_normal({{}})"
            # x / 3 keeps NumPy's bits. A computed divisor has an error of its own anyway.
            if reciprocal_suffices(Bounds(), limits[-1]) and not isinstance(
                node.inputs[-1], Scalar
            ):
                return "divide_by_moderate({}, {})"
        if is_half:
            return f"quick::divide({numerator}, {{}})"
    return SPELLINGS.get(name) or f"{name.lower()}({', '.join(['{}'] * len(node.inputs))})"
