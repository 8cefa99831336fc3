"""Stencils that no simple arithmetic gives, as for a resize or for windows of unequal lengths."""

from __future__ import annotations

import functools
import hashlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from oprt.dtypes import DType, index_dtype
from oprt.graph.tracer import wrap
from oprt.graph.tracing import current_trace
from oprt.ops.stencils import Holders, Stencil, Tap, Windows
from oprt.sliding import Slide


@dataclass(frozen=True)
class _Table(Stencil):
    """A sparse matrix that the host has worked out. Kernels read it as constants."""

    digest: bytes
    rows: Any = field(compare=False, repr=False)
    columns: Any = field(compare=False, repr=False)
    weights: Any = field(compare=False, repr=False)
    is_transposed: bool = False

    @functools.cached_property
    def _ranks(self) -> Any:
        return _ranks_among_equals(self.rows)

    @functools.cached_property
    def taps(self) -> int:
        return int(self._ranks.max(initial=0)) + 1

    @property
    def arrays(self) -> int:
        return self.taps * (1 if self.weights is None else 2)

    def transposed(self) -> Stencil:
        entries = self.columns, self.rows, self.weights
        return _Table(self.places, self.size, self.digest, *entries, not self.is_transposed)

    def _read(self, tap: Tap, name: str, entries: Any, dtype: DType, padding: int) -> Any:
        key, known = (self, name, dtype), current_trace().closure.traced
        if key not in known:
            table = np.full((self.taps, self.places), padding, dtype.numpy)
            table[self._ranks, self.rows] = entries
            known[key] = current_trace().capture(table, key)
        return tap.looked_up(wrap(known[key]))

    def position(self, tap: Tap) -> Any:
        return self._read(tap, "positions", self.columns, index_dtype(self.size), -1)

    def weight(self, tap: Tap, dtype: DType) -> Any:
        return None if self.weights is None else self._read(tap, "weights", self.weights, dtype, 0)

    def number(self, tap: Tap) -> Any:
        if not self.is_transposed:
            return tap.numbers
        return self._read(tap, "numbers", _ranks_among_equals(self.columns), DType.int32, 0)


def tabulated(size: int, positions: Any, weights: Any = 1.0) -> Stencil:
    """From NumPy arrays of (places, taps). A tap that has no weight is left out."""
    places, weights = len(positions), np.broadcast_to(weights, positions.shape)
    entries = (np.arange(places)[:, None] * size + positions)[weights != 0]
    entries, merged = np.unique(entries, return_inverse=True)
    (rows, columns), weights = np.divmod(entries, size), np.bincount(merged, weights[weights != 0])
    if are_ones := (weights == 1).all():
        if places >= size and np.array_equal(columns, np.arange(places) // (places // size)):
            return Holders(size, places, Slide(places // size, places // size))
        if places < size and np.array_equal(entries, np.arange(places) * (size + size // places)):
            return Windows(size, places, Slide(1, size // places))
    digest = hashlib.sha256(entries.tobytes() + weights.tobytes()).digest()
    return _Table(size, places, digest, rows, columns, None if are_ones else weights)


def _ranks_among_equals(keys: Any) -> Any:
    """How many equal keys come before each."""
    order, ranks = np.argsort(keys, kind="stable"), np.empty_like(keys)
    ranks[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return ranks
