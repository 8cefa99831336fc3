"""The interval that a value lies in, NaN apart. A known one lets a division skip its scaling."""

import math
from typing import NamedTuple


class Bounds(NamedTuple):
    low: float = -math.inf
    high: float = math.inf

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)


def bounds_of(op: str, *inputs: Bounds) -> Bounds:
    x, y = inputs[0], inputs[-1]
    match op:
        case "Barrier":
            return x
        case "Neg":
            return Bounds(-x.high, -x.low)
        case "Abs":
            return Bounds(0, x.magnitude)
        case "Exp":
            return Bounds(0, math.exp(x.high) if x.high < 88 else math.inf)
        case "Add":
            return Bounds(x.low + y.low, x.high + y.high)
        case "Mul" if x.low >= 0 and y.low >= 0:
            return Bounds(x.low * y.low, x.high * y.high)
        case "Mul" if x is y:
            return Bounds(0, x.magnitude * x.magnitude)
        case "Minimum":
            return Bounds(min(x.low, y.low), min(x.high, y.high))
        case "Maximum":
            return Bounds(max(x.low, y.low), max(x.high, y.high))
    return Bounds()


def reciprocal_suffices(numerator: Bounds, denominator: Bounds) -> bool:
    """Whether n * (1 / d) is right when subnormal numbers count as zero."""
    never_tiny = denominator.low >= 2.0**-100
    return never_tiny and (denominator.high <= 2.0**100 or numerator.magnitude <= 2.0**6)
