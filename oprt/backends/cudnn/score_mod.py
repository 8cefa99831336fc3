"""A formula over attention's scores, and its derivative, as cuDNN's pointwise nodes."""

import functools
import math
import operator
from collections.abc import Callable, Sequence

from oprt.backends.cudnn.terms import Term, compared, node, number, where
from oprt.dtypes import DType
from oprt.errors import Unsupported
from oprt.graph import tracing
from oprt.graph.ir import Graph, Node, Scalar, Value
from oprt.graph.primitives import Pointwise

MAX_PRIMITIVES = 128
# A turn, in a part whose small multiples are exact and the rest.
TURN, TURN_HEAD = 2 * math.pi, 6.28125

Form = Callable[..., Term]


def _is_nan(x: Term) -> Term:
    return compared("neq", x, x)


def _extreme(how: str, x: Term, y: Term) -> Term:
    """cuDNN's own `min` and `max` lose a NaN, and round an integer to float32."""
    return where(compared(how, x, y), x, y if x.is_integer else where(_is_nan(x), x, y))


def _within_a_turn(x: Term) -> Term:
    """The hardware's sine is only accurate there."""
    turns = node("floor", x * (1 / TURN) + 0.5)
    return x - turns * TURN_HEAD - turns * (TURN - TURN_HEAD)


def _quotient(x: Term, y: Term) -> Term:
    """cuDNN divides approximately. The half keeps a small quotient clear of whole numbers."""
    divisor = y.source
    is_positive = isinstance(divisor, Scalar) and divisor.literal and divisor.evaluate(()) > 0
    if not (is_positive and x.magnitude < 2**20):
        raise Unsupported("cuDNN divides only integers below 2**20, by a positive constant")
    rounded = node("floor", node("div", x.as_float() + 0.5, y.magnitude))
    return Term("identity", (rounded,), True, x.magnitude)


def _named(*names: str) -> dict[str, Form]:
    return {name: functools.partial(node, name.lower()) for name in names}


_COMPARISONS = {"Equal": "eq", "NotEqual": "neq", "Less": "lt", "LessOrEqual": "le"}
_COMPARISONS |= {"Greater": "gt", "GreaterOrEqual": "ge"}
_EITHER: dict[str, Form] = {
    **{name: functools.partial(compared, how) for name, how in _COMPARISONS.items()},
    **_named("Add", "Sub", "Mul"),
    **dict.fromkeys(["Identity", "StopGradient", "Cast"], lambda x: x),
    "Minimum": functools.partial(_extreme, "lt"),
    "Maximum": functools.partial(_extreme, "gt"),
    "Where": where,
    "IsNaN": _is_nan,
}
# Each primitive in cuDNN's nodes, by the type that it works in.
ON_INTEGERS: dict[str, Form] = _EITHER | {
    "Neg": lambda x: x * -1,
    "Abs": lambda x: (
        node("abs", x.as_float()) if x.magnitude < 2**24 else _extreme("gt", x, x * -1)
    ),
    "FloorDivide": _quotient,
    "Mod": lambda x, y: x - _quotient(x, y) * y,
}
ON_FLOATS: dict[str, Form] = _EITHER | {
    **_named("Neg", "Abs", "Floor", "Ceil", "Div", "Pow", "Sqrt", "Rsqrt"),
    **_named("Exp", "Log", "Erf", "Tanh"),
    "Reciprocal": lambda x: node("div", 1, x),
    "Sin": lambda x: node("sin", _within_a_turn(x)),
    "Cos": lambda x: node("cos", _within_a_turn(x)),
    "Sign": lambda x: where(_is_nan(x), x, compared("gt", x, 0) - compared("lt", x, 0)),
    "Exp2": lambda x: node("exp", x * math.log(2)),
    "Expm1": lambda x: node("exp", x) - 1,
    "Log2": lambda x: node("log", x) * (1 / math.log(2)),
    "Log10": lambda x: node("log", x) * (1 / math.log(10)),
    "Log1p": lambda x: node("log", x + 1),
    "Erfc": lambda x: node("sub", 1, node("erf", x)),
    "And": operator.mul,
    "Or": functools.partial(node, "max"),
    "Xor": functools.partial(compared, "neq"),
    "Not": lambda x: compared("eq", x, 0),
}
_EXACT = {*ON_INTEGERS, "Floor", "Ceil", "Sqrt", "Sign", "And", "Or", "Xor", "Not"}


def lowered(formula: Graph, inputs: Sequence[Term | Scalar], *, is_slope: bool = False) -> Term:
    """`formula` of these inputs, of which the first is the score. The host works out numbers."""
    if formula.primitives > MAX_PRIMITIVES:
        raise Unsupported(f"the score formula has more than {MAX_PRIMITIVES} operations")
    own = [x if isinstance(x, Scalar) else v for x, v in zip(inputs, formula.inputs, strict=True)]
    decomposed = tracing.decomposing(lambda _: False)
    graph = tracing.trace(
        lambda *values: tracing.inline(formula, values, decomposed), tuple(own), formula=True
    )
    if not is_slope:  # There a step only chooses a branch.
        _require_exact_steps(graph)
    terms = {v: x for x, v in zip(inputs, own, strict=True) if isinstance(x, Term)}

    def read(value: Value, dtype: DType) -> Term:
        if isinstance(value, Scalar):
            return number(value.astype(dtype), dtype.kind == "i")
        return terms[value].as_integer() if dtype.kind == "i" else terms[value].as_float()

    for each in graph.nodes:
        terms[each.outputs[0]] = _translated(each, read)
    return read(graph.outputs[0], DType.float32)


def _translated(each: Node, read: Callable[[Value, DType], Term]) -> Term:
    name, result = each.builtin or "", each.outputs[0].dtype
    if not isinstance(each.op, Pointwise):
        raise Unsupported(f"cuDNN has no node for the score formula's {each.op.name}")
    dtypes = each.op.operand_dtypes(each)
    operands, working = list(map(read, each.inputs, dtypes)), dtypes[-1]
    form = (ON_INTEGERS if working.kind == "i" else ON_FLOATS).get(name)
    if name == "Cast" and result is DType.bool_:
        return compared("neq", operands[0], 0)
    if form is None or (name == "Cast" and working.is_floating and not result.is_floating):
        raise Unsupported(f"cuDNN has no node for the score formula's {name} of {working}")
    term = form(*operands)
    # An int64 that is known to be small may as well be an int32.
    for dtype, x in zip([*dtypes, result], [*operands, term], strict=True):
        is_small = dtype is DType.int64 and x.magnitude < 2**31
        if not (is_small or dtype in (DType.float32, DType.int32, DType.bool_)):
            raise Unsupported(f"cuDNN works out scores in float32 and int32, not in {dtype}")
    return term


def _require_exact_steps(graph: Graph) -> None:
    """In `floor(i / 3)` an approximation would show. The score itself is inexact anyway."""
    after_score, approximate = {graph.inputs[0]}, set[Value]()
    for each in graph.nodes:
        if not after_score.isdisjoint(each.inputs):
            after_score.update(each.outputs)
        elif each.builtin not in _EXACT:
            approximate.update(each.outputs)
        elif not approximate.isdisjoint(each.inputs):
            if each.op.is_step:
                raise Unsupported(f"cuDNN would approximate what the score's {each.op.name} reads")
            approximate.update(each.outputs)
