"""The interval that a value lies in, NaN apart. A known one lets a division skip its scaling."""

from __future__ import annotations

import math
from typing import NamedTuple


class Bounds(NamedTuple):
    low: float = -math.inf
    high: float = math.inf

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    def times(self, other: Bounds) -> Bounds:
        """A value has one such object, so `other is self` in a square."""
        if self.low >= 0 and other.low >= 0:
            return Bounds(self.low * other.low, self.high * other.high)
        return Bounds(0, self.magnitude * self.magnitude) if other is self else Bounds()
