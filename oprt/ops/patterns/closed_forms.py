"""Totals of known integers, such as position ids from a running sum, which then need no launch."""

import numpy as np

from oprt.affine import Affine
from oprt.dtypes import DType
from oprt.graph.ir import Node, Value
from oprt.graph.primitives import expanded, filled
from oprt.graph.registry import builtins
from oprt.ops import reductions, scans, statistics
from oprt.transforms.known_values import compact
from oprt.transforms.recognition import Facts


def _closed_form(node: Node, facts: Facts) -> Value | None:
    """The result as one number or as an iota, if it is either."""
    (result,) = node.outputs
    if result.dtype.is_floating or not result.size or (known := facts.contents(result)) is None:
        return None
    known = compact(known)
    if known.size == 1:
        return filled(result.shape, result.dtype, known.item())
    if result.dtype is DType.bool_:
        return None
    start = known.item(0)
    steps = [known.take([min(n, 2) - 1], axis).item(0) - start for axis, n in enumerate(known.shape)]
    function = Affine(start, tuple(steps))
    if function.dtype_over(known.shape) is not DType.int32:
        return None
    if (known != start + sum(map(np.multiply, steps, np.indices(known.shape, sparse=True)))).any():
        return None
    iota = builtins["Iota"].emit(function=function, shape=known.shape, dtype=DType.int32)
    return expanded(iota.astype(result.dtype), result.shape)


for _op in (scans.scan, scans.cumsum, statistics.any, statistics.all):
    _op.recognition_rule = _closed_form
for _op in (reductions.reduce_sum, reductions.reduce_max, reductions.reduce_min):
    _op.recognition_rule = _closed_form
