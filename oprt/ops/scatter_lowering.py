"""What a scatter becomes in a plan, by its sizes and by what is known of its indices.

Each route's work is linear in the indices, however often they repeat, and none needs atomics.
"""

from collections.abc import Callable
from typing import Any

from oprt.dtypes import DType
from oprt.graph.ir import Scalar, Value
from oprt.graph.op import Inferred, Primitive
from oprt.graph.positions import number_in
from oprt.graph.primitives import filled
from oprt.graph.tracer import unwrap, wrap
from oprt.ops.define import internal
from oprt.ops.indexing import store, take
from oprt.ops.keyed import Keyed
from oprt.ops.pointwise import where
from oprt.ops.reductions import reduce_max, reduce_min
from oprt.ops.sorting import sort_with_positions
from oprt.ops.views import expand, iota, size_at_launch

# Keys are few if this many bytes hold a total for each, in up to this many columns.
TABLE_BYTES, TABLE_COLUMNS = 2**15, 16
# Fewer updates than one in SPARSE rows are worth more launches to spare a pass over a LARGE target.
SPARSE, LARGE = 4, 2**20
# Up to so many keys in a list, or pairs of them in all, comparing each pair beats sorting.
SHORT_LIST, FEW_PAIRS = 32, 2**18


@internal(Primitive, "ReduceByKey")
def _reduce_by_key(
    values: Value, keys: Value, *, size: int, dtype: Any, reduction: str
) -> Inferred:
    """result[b, k, c] reduces the values[b, i, c] with keys[b, i] == k. The keys are few.

    One row of keys may serve every b. They count as indices do.
    """
    return Inferred((len(values), size, values.shape[2]), dtype)


@internal(Primitive, "ReduceRuns")
def _reduce_runs(
    values: Value,
    keys: Value,
    order: Value,
    *,
    size: int,
    dtype: Any,
    reduction: str,
    compact: bool,
) -> Inferred:
    """The same, for any number of keys, which come sorted. `order` has their former positions.

    No key is negative, and the key `size` is dropped. A `compact` result has the shape of the
    values, and a key's total in the row where that key first came.
    """
    return Inferred(values.shape if compact else (len(values), size, values.shape[2]), dtype)


def _sorted(keyed: Keyed) -> Any:
    keys = keyed.key_rows(keyed.keys())
    return sort_with_positions(keys, axis=1, key_bits=keyed.size.bit_length())


def is_at_end(keyed: Keyed, *, last: bool) -> Any:
    """Whether an update is the last of those with its key, or the first."""
    count = keyed.count
    if keyed.has_distinct_keys():
        return filled((), DType.bool_, True)
    keys, at = keyed.key_rows(keyed.keys()), iota(count)
    if count <= SHORT_LIST or keys.size * count <= FEW_PAIRS:
        own, others = keys.reshape(-1, count, 1), keys.reshape(-1, 1, count)
        peers = where(own == others, at, -1 if last else size_at_launch(count))
        end = (reduce_max if last else reduce_min)(peers, 2, keepdims=True)
        return keyed.as_keys(end == at.reshape(count, 1))
    keys, order = _sorted(keyed)
    beside = (at + 1 if last else at - 1).reshape(1, count)
    differs = take(keys, beside, axes=(0, None)) != keys
    is_end = differs | (at == size_at_launch(count - 1 if last else 0))
    unsorted = store(filled(keys.shape, DType.bool_, False), is_end, order, axes=(0, None))
    return keyed.as_keys(unsorted)


def lowered_put(keyed: Keyed, x: Value, values: Value) -> Any:
    indices = keyed.indices
    if not (keyed.has_distinct_keys() or keyed.are_alike(values)):
        indices = keyed.indices_where(is_at_end(keyed, last=True))
    return store(x, values, *indices, axes=keyed.axes)


def lowered_reduction(
    keyed: Keyed, x: Value, values: Value, *, reduction: Any, combine: Callable[..., Any]
) -> Any:
    """`combine` is the pointwise op that `reduction` repeats."""
    number, axes, wide = wrap(number_in(unwrap(x))), keyed.axes, x.dtype.computed_in
    is_filled = isinstance(number, Scalar)
    if is_filled and keyed.count == 1:  # Pointwise, and so part of its readers' kernels.
        updated = combine(number, keyed.along_target(values))
        return expand(where(keyed.is_reached(x), updated, number), x.shape)
    if keyed.has_distinct_keys():
        old = number if is_filled else take(x, *keyed.indices, axes=axes)
        return store(x, combine(old, values), *keyed.indices, axes=axes)

    rows, attributes = keyed.update_rows(values), {"size": keyed.size, "reduction": reduction.name}
    if is_filled and number.literal and number.evaluate(()) == reduction.start(x.dtype):
        return keyed.as_target(_totals(keyed, rows, dtype=x.dtype, **attributes))
    if keyed.count * SPARSE <= keyed.size and x.size >= LARGE:
        totals = _reduce_runs(rows, *_sorted(keyed), dtype=wide, compact=True, **attributes)
        new = combine(take(x, *keyed.indices, axes=axes), keyed.as_updates(totals))
        firsts = keyed.indices_where(is_at_end(keyed, last=False))
        return store(x, new.astype(x.dtype), *firsts, axes=axes)
    totals = keyed.as_target(_totals(keyed, rows, dtype=wide, **attributes))
    # Adding a zero would turn an untouched -0.0 into 0.0.
    new = where(totals == reduction.start(wide), number, combine(number, totals))
    return new.astype(x.dtype)


def _totals(keyed: Keyed, rows: Value, **attributes: Any) -> Any:
    columns = min(keyed.width, TABLE_COLUMNS)
    if keyed.size * columns * rows.dtype.computed_in.itemsize > TABLE_BYTES:
        return _reduce_runs(rows, *_sorted(keyed), compact=False, **attributes)
    keys = keyed.indices[0] if len(keyed.indices) == 1 else keyed.keys()
    return _reduce_by_key(rows, keyed.key_rows(keys), **attributes)
