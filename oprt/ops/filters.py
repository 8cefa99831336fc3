"""Stencils that resample an axis through a filter, which is a NumPy function of the distance."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from oprt.ops.stencil_tables import tabulated
from oprt.ops.stencils import Stencil

RADIUS = 2  # From which on every filter is 0.


def triangle(distance: Any) -> Any:
    return np.maximum(1 - distance, 0)


def cubic(distance: Any, a: float) -> Any:
    """Keys's, whose slope at a distance of 1 is `a`."""
    near = (distance - 1) * ((a + 2) * distance**2 - distance - 1)
    return np.where(distance < 1, near, a * (distance - 1) * np.minimum(distance - 2, 0) ** 2)


def filtered(
    size: int, sources: Any, weigh: Callable[[Any], Any], scale: float, excludes_outside: bool
) -> Stencil:
    """A `scale` under 1 widens the filter, against aliasing. Past an end, that element repeats."""
    reach = math.ceil(RADIUS / scale)
    positions = np.floor(sources).astype(np.int64)[:, None] + np.arange(1 - reach, 1 + reach)
    weights, inside = weigh(abs(positions - sources[:, None]) * scale), positions.clip(0, size - 1)
    if excludes_outside:
        weights = weights * (positions == inside)
    totals = weights.sum(1, keepdims=True)
    return tabulated(size, inside, weights / np.where(totals, totals, 1))
