"""Expressions in cuDNN's pointwise nodes, in the forms that its attention takes and gets right."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from oprt.dtypes import DType
from oprt.graph.ir import Scalar
from oprt.graph.primitives import read_as

_MAGNITUDES: dict[str, Callable[..., float]] = {
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x + y,
    "mul": lambda x, y: x * y,
    "binary_select": lambda x, y, _: max(x, y),
    "abs": lambda x: x,
}


@dataclasses.dataclass(frozen=True, eq=False)
class Term:
    """A float32 or an int32 for each score. A truth value is the float 0 or 1."""

    mode: str  # The frontend's name for the node, or "operand", "score" or "gradient".
    operands: tuple[Term, ...] = ()
    is_integer: bool = False
    magnitude: float = math.inf  # A bound on it, which is kept for integers.
    source: Scalar | str | int | None = None  # An operand's number or name, or an index's axis.

    def as_float(self) -> Term:
        return (
            Term("identity", (virtual(self),), False, self.magnitude) if self.is_integer else self
        )

    def as_integer(self) -> Term:
        """It must be a whole number."""
        return self if self.is_integer else Term("identity", (virtual(self),), True, self.magnitude)

    def __add__(self, other: Term | float) -> Term:
        return node("add", self, other)

    def __sub__(self, other: Term | float) -> Term:
        return node("sub", self, other)

    def __mul__(self, other: Term | float) -> Term:
        return node("mul", self, other)


SCORE, GRADIENT = Term("score"), Term("gradient")


def number(scalar: Scalar, is_integer: bool) -> Term:
    """It is passed by value at launch, so that another one needs no other graph."""
    magnitude = abs(float(scalar.evaluate(()))) if scalar.literal else math.inf
    held = read_as(scalar, DType.int32 if is_integer else DType.float32)
    return Term("operand", (), is_integer, magnitude, held)


def index(axis: int, size: int) -> Term:
    return Term("gen_index", (SCORE,), True, size, axis)


def node(mode: str, *given: Term | float) -> Term:
    """It works in int32 if its first operand is one."""
    is_integer = next(x.is_integer for x in given if isinstance(x, Term))
    first, *rest = (x if isinstance(x, Term) else number(Scalar.of(x), is_integer) for x in given)
    if mode in ("add", "mul") and first.mode == "operand":
        first, rest = rest[0], [first]
    magnitudes = [x.magnitude for x in (first, *rest)]
    bound = _MAGNITUDES[mode](*magnitudes) if mode in _MAGNITUDES else math.inf
    return Term(mode, (virtual(first), *rest), is_integer, bound)


def compared(how: str, x: Term, y: Term | float) -> Term:
    """The conversion also keeps cuDNN from taking a test of positions for a mask of its own."""
    return dataclasses.replace(node(f"cmp_{how}", x, y), magnitude=1).as_float()


def where(condition: Term, x: Term | float, y: Term | float) -> Term:
    return node("binary_select", x, y, virtual(condition))


def virtual(term: Term) -> Term:
    """A node's first operand must come from another node. The compiler drops this sum again."""
    if term.mode != "operand":
        return term
    zero = Term("sub", (index(3, 0),) * 2, True, 0)
    return Term("add", (zero, term), term.is_integer, term.magnitude)


class Step(NamedTuple):
    mode: str
    operands: tuple[int, ...]  # Earlier steps.
    is_integer: bool
    source: str | int | None


class Program(NamedTuple):
    """Terms as plain data, without their numbers. A graph is built once for each."""

    steps: tuple[Step, ...]
    results: tuple[int, ...]

    @classmethod
    def of(cls, results: Sequence[Term]) -> tuple[Program, dict[str, Scalar]]:
        """With the numbers, by their operands' names. Equal terms become one step."""
        steps: dict[Step, int] = {}
        numbers: dict[Any, tuple[str, Scalar]] = {}

        @functools.cache
        def place(term: Term) -> int:
            source = term.source
            if isinstance(source, Scalar):
                source, _ = numbers.setdefault(source.key, (f"number {len(numbers)}", source))
            step = Step(term.mode, tuple(map(place, term.operands)), term.is_integer, source)
            return steps.setdefault(step, len(steps))

        places = tuple(place(virtual(each)) for each in results)
        return cls(tuple(steps), places), dict(numbers.values())
