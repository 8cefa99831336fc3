"""Which keys each of attention's queries sees, by the masks that need no array."""

import functools
import math
import operator
from typing import Any, NamedTuple

from oprt.dtypes import DType
from oprt.graph.ir import Value
from oprt.layout import broadcasts_to
from oprt.ops.pointwise import stop_gradient, where
from oprt.ops.reductions import reduce_max, reduce_sum
from oprt.ops.views import iota, size_at_launch

# From these sizes on, a mask blurs a score that float32 adds to it, and then absorbs it.
COARSE, ABSORBING = 2.0**14, 2.0**27


class Visibility(NamedTuple):
    queries: int
    keys: int
    causal: bool
    window: int | None
    lengths: Any
    starts: Any

    def _places(self) -> tuple[Any, Any]:
        """Where each query and each key stands, among all the keys of its item."""
        i, j = iota(self.queries)[None, None, :, None], iota(self.keys)[None, None, None]
        if self.causal and self.lengths is not None:
            i = i + (self.lengths - size_at_launch(self.queries))
        return i, j

    def _document_start(self, place: Value) -> Any:
        if self.starts is None:
            return None
        starts = self.starts[:, None, None, None]
        return reduce_max(where(starts <= place[..., None], starts, 0), -1)

    def positions(self) -> tuple[Any, ...]:
        """A score formula's i and j."""
        return tuple(
            x if self.starts is None else x - self._document_start(x) for x in self._places()
        )

    def visible(self, cut: Any = lambda x: x) -> Any:
        """For the scores, or for the block of them that `cut` takes. None if all are visible."""
        (i, j), conditions = self._places(), []
        if self.starts is not None:
            conditions.append(cut(self._document_start(i)) == cut(self._document_start(j)))
        if self.causal:
            conditions.append(cut(j) <= cut(i))
        elif self.lengths is not None:
            conditions.append(cut(j) < self.lengths)
        if self.window:
            conditions.append(cut(i) - cut(j) < size_at_launch(self.window))
        return functools.reduce(operator.and_, conditions) if conditions else None

    def keys_for(self, rows: range) -> range:
        """These queries see no others, whatever the arrays hold."""
        if not self.causal:
            return range(self.keys)
        if self.lengths is not None:
            return range(max(self.keys - self.queries + rows.stop, 0))
        first = max(rows.start - self.window + 1, 0) if self.window else 0
        return range(min(first, self.keys), min(rows.stop, self.keys))

    def _masked(self, bias: Value) -> Any:
        return bias if (visible := self.visible()) is None else where(visible, bias, -math.inf)

    def would_grow(self, bias: Value) -> bool:
        """To a row for each query or item, if recentred. Only the gradient is worth that."""
        visible = self.visible()
        return visible is not None and not broadcasts_to((*visible.shape[:3], 1), bias.shape)

    def recentred(self, bias: Value) -> Any:
        """Softmax ignores a row's offset, and a large one would blur the scores and `logsumexp`."""
        peak = stop_gradient(reduce_max(self._masked(bias), -1, True))
        # An offset that absorbs the scores becomes one that survives cuDNN's change of base.
        absorbed = where(_absorbs(peak), where(bias == peak, -(2.0**100), -math.inf), 0)
        return bias - if_coarse(peak) + absorbed.astype(bias.dtype)

    def surplus(self, bias: Value) -> Any:
        """What each row of weights adds up to, as cuDNN recovers them from `logsumexp`.

        That is 1, unless the row's peak absorbs the logarithm of its total, as a mask of -1e9 does.
        Each key at the peak then gets a weight of 1.
        """
        peak = reduce_max(bias := self._masked(bias), -1, True)
        return where(_absorbs(peak), reduce_sum((bias == peak).astype(DType.float32), -1, True), 1)


def if_coarse(peak: Value) -> Any:
    """A row's peak if it is worth taking off, and otherwise 0."""
    return where((abs(peak) >= COARSE) & (abs(peak) < math.inf), peak, 0)


def _absorbs(peak: Value) -> Any:
    return (abs(peak) >= ABSORBING) & (abs(peak) < math.inf)
