"""Attention as two matmuls and a softmax, for a block of queries at a time."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from oprt.graph.ir import Scalar, Value
from oprt.graph.primitives import filled
from oprt.ops.indexing import Ranges, concat, ranges_over, update, window
from oprt.ops.matmul import matmul, swapped
from oprt.ops.pointwise import exp, log, stop_gradient, where
from oprt.ops.reductions import reduce_max, reduce_sum
from oprt.ops.score import Score
from oprt.ops.views import afresh, expand, positions
from oprt.ops.visibility import Visibility
from oprt.transforms.autodiff import pull_back

BLOCK_SCORES = 2**26
MIN_BLOCKS = 4  # Fewer would not repay the work that the backward pass then repeats.
MAX_BLOCKS = 64  # Each is planned by itself, so past this many they grow instead.
FEW_KEYS = 8  # Times the width. The scores are then no larger than q, k, v, y and their gradients.
WIDTHS = 8  # That the blocks under a causal mask have, at most.
GRANULE = 32  # Blocks start at multiples of it, so that their rows are aligned.


class Block(NamedTuple):
    """Of the scores. Its methods give an array's part of it, as ranges or as a view."""

    rows: range
    columns: range

    def of_queries(self, x: Value) -> Ranges:
        return ranges_over(x.shape, {2: self.rows})

    def of_keys(self, x: Value) -> Ranges:
        return ranges_over(x.shape, {2: self.columns})

    def of_scores(self, x: Value) -> Ranges:
        own = {x.ndim - 2: self.rows, x.ndim - 1: self.columns}
        return tuple(own[at] if at in own and n != 1 else range(n) for at, n in enumerate(x.shape))

    def cut(self, x: Value) -> Any:
        return _part(x, self.of_scores(x))


def _part(x: Value, ranges: Ranges) -> Any:
    return x if tuple(map(len, ranges)) == x.shape else window(x, ranges=ranges)


def blocks_of(q: Value, visibility: Visibility) -> list[Block]:
    """Each has only the keys that its queries may see."""
    (batch, heads, queries, width), keys = q.shape, visibility.keys
    count = math.ceil(batch * heads * queries * keys / BLOCK_SCORES)
    step = _rounded_up(queries / min(max(count, MIN_BLOCKS), MAX_BLOCKS))
    if count < 2 or step >= queries or keys <= FEW_KEYS * width:
        return [whole_block(visibility)]
    # Blocks of equal width share their kernels.
    blocks, granule = [], GRANULE if visibility.window else _rounded_up(keys / WIDTHS)
    for start in range(0, queries, step):
        seen = visibility.keys_for(rows := range(start, min(start + step, queries)))
        stop = min(_rounded_up(seen.stop, granule), keys)
        blocks.append(Block(rows, range(seen.start // GRANULE * GRANULE, stop)))
    return blocks


def _rounded_up(size: float, granule: int = GRANULE) -> int:
    return math.ceil(size / granule) * granule


def whole_block(visibility: Visibility) -> Block:
    return Block(range(visibility.queries), range(visibility.keys))


class Scoring(NamedTuple):
    """All but the arrays, which are q, k, v, the bias or None, and what `score` captures."""

    visibility: Visibility
    scale: Any
    score: Score | None
    dropout: Callable[[Value, Block], Any] | None  # Of a block's weights.

    def forward(self, arrays: Sequence[Any], blocks: Sequence[Block]) -> tuple[Any, ...]:
        """The result, and each row's logsumexp."""
        results = [self._attend(block, *_parts(block, arrays)) for block in blocks]
        return tuple(_joined(parts) for parts in zip(*results, strict=True))

    def gradients(
        self, arrays: Sequence[Any], dy: Value, wanted: Sequence[int], blocks: Sequence[Block]
    ) -> list[Any]:
        """Of the arrays at the `wanted` places."""

        def of_block(block: Block) -> Any:
            parts = dict(enumerate(_parts(block, arrays)))

            def attend(*own: Value) -> Any:
                chosen = parts | dict(zip(wanted, own, strict=True))
                return self._attend(block, *chosen.values())[0]

            inputs = tuple(parts[at] for at in wanted)
            return pull_back(attend, inputs, _part(dy, block.of_queries(dy)))

        if len(blocks) == 1:
            return list(of_block(blocks[0]))
        totals = {at: filled(arrays[at].shape, arrays[at].dtype.computed_in, 0) for at in wanted}
        for block in blocks:
            ranges = _ranges(block, arrays)
            for at, gradient in zip(wanted, of_block(block), strict=True):
                totals[at] = _added(totals[at], gradient, ranges[at])
        return [total.astype(arrays[at].dtype) for at, total in totals.items()]

    def _attend(self, block: Block, q: Any, k: Any, v: Any, bias: Any, *captured: Any) -> Any:
        (batch, heads, length, width), (_, groups, keys, _) = q.shape, k.shape
        grouped = (batch, groups, heads // max(groups, 1) * length)
        if (lengths := self.visibility.lengths) is not None:  # An unused slot may hold NaN.
            is_used = positions(k, 2) < lengths - block.columns.start
            k, v = where(is_used, k, 0), where(is_used, v, 0)
        wide = q.dtype.computed_in
        scores = matmul(q.reshape(*grouped, width), swapped(k), dtype=wide)
        scores = (scores.reshape(batch, heads, length, keys) * block.cut(self.scale)).astype(wide)
        visible = self.visibility.visible(block.cut)
        if self.score:
            scores = self._modified(block, visible, scores, *captured)
        scores = scores if bias is None else scores + bias
        scores = scores if visible is None else where(visible, scores, -math.inf)
        # Unlike Softmax, a row that is all -inf must give zeros.
        peak = stop_gradient(reduce_max(scores, -1, True))
        is_empty = peak == -math.inf
        grown = exp(scores - where(is_empty, 0, peak))
        total = where(is_empty, 1, reduce_sum(grown, -1, True))
        weights = grown * (1 / total)
        weights = (self.dropout(weights, block) if self.dropout else weights).astype(q.dtype)
        result = (weights.reshape(*grouped, keys) @ v).reshape(batch, heads, length, v.shape[-1])
        return result, peak + log(total)

    def _modified(self, block: Block, visible: Any, scores: Value, *captured: Value) -> Any:
        assert self.score
        indices = positions(scores, 0), positions(scores, 1), *self.visibility.positions()
        # Where it is masked, a formula such as s / (i - j + 1) could give its gradients NaN.
        s, *others = (
            where(visible, x, 0) if visible is not None and is_differentiable(x) else x
            for x in (scores, *captured)
        )
        return expand(self.score(s, *map(block.cut, indices), *others), scores.shape)


def is_differentiable(x: Value | None) -> bool:
    return x is not None and x.dtype.is_floating and not isinstance(x, Scalar)


def _ranges(block: Block, arrays: Sequence[Any]) -> list[Any]:
    q, k, v, *others = arrays
    rest = [None if x is None else block.of_scores(x) for x in others]
    return [block.of_queries(q), block.of_keys(k), block.of_keys(v), *rest]


def _parts(block: Block, arrays: Sequence[Any]) -> list[Any]:
    pairs = zip(arrays, _ranges(block, arrays), strict=True)
    return [None if x is None else _part(x, ranges) for x, ranges in pairs]


def _joined(parts: Sequence[Value]) -> Any:
    return parts[0] if len(parts) == 1 else concat(*parts, axis=2)


def _added(total: Value, part: Value, ranges: Ranges) -> Any:
    """At once. If the sums of all the blocks were fused, each part would be kept until the last."""
    return afresh(update(total, _part(total, ranges) + part, ranges=ranges))
