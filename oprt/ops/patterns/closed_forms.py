"""Work on positions that needs no launch: their totals, and gathers and outer products by them."""

import numpy as np

from oprt.affine import Affine
from oprt.dtypes import DType
from oprt.graph.ir import Node, Value
from oprt.graph.primitives import expanded, filled
from oprt.graph.registry import builtins
from oprt.layout import padded
from oprt.ops import indexing
from oprt.transforms.known_values import MAX_ELEMENTS, compact, compressed
from oprt.transforms.recognition import Facts


def _affine(facts: Facts, x: Value) -> Affine | None:
    """The function of the position that gives x's integers, if they are known to have one."""
    if (known := facts.contents(x)) is None or not 0 < compact(known).size <= MAX_ELEMENTS:
        return None
    known = compressed(known).astype(np.int64)
    start = known.item(0)
    steps = [known.take([min(n, 2) - 1], at).item(0) - start for at, n in enumerate(known.shape)]
    function = Affine(start, tuple(steps))
    if function.dtype_over(known.shape) is not DType.int32:
        return None
    offsets = sum(map(np.multiply, steps, np.indices(known.shape, sparse=True)))
    return function if (known == start + offsets).all() else None


def as_iota(node: Node, facts: Facts) -> Value | None:
    """Such as position ids from a running sum of ones."""
    (y,) = node.outputs
    if y.dtype.is_floating or (function := _affine(facts, y)) is None:
        return None
    if not any(function.steps):
        return filled(y.shape, y.dtype, function.start)
    shape = function.varying_shape(y.shape)
    iota = builtins["Iota"].emit(function=function, shape=shape, dtype=DType.int32)
    return expanded(iota.astype(y.dtype), y.shape)


def as_window(node: Node, facts: Facts) -> Value | None:
    """Such as a table of position embeddings, whose gradient then needs no sort."""
    (x, *indices), (y,), axes = node.inputs, node.outputs, node.attributes["axes"]
    if len(indices) != 1 or not facts.needs_gradient(x):
        return None
    if (function := _affine(facts, indices[0])) is None:
        return None
    start, varying = function.start, padded(function.varying_shape(indices[0].shape), y.ndim)
    moving = [at for at, size in enumerate(varying) if size > 1]
    if len(moving) != 1 or (step := sum(function.steps)) < 1:
        return None
    order = [moving[0] if axis is None else axis for axis in axes]
    taken = range(start, start + step * (y.shape[moving[0]] - 1) + 1, step)
    if order != sorted(set(order)) or start < 0 or taken.stop > x.shape[axes.index(None)]:
        return None
    ranges = [taken if axis is None else range(n) for axis, n in zip(axes, x.shape, strict=True)]
    sizes = dict(zip(order, map(len, ranges), strict=True))
    window = indexing.window.emit(x, ranges=tuple(ranges))
    return expanded(window.reshape([sizes.get(at, 1) for at in range(y.ndim)]), y.shape)


def as_pointwise(node: Node, facts: Facts) -> Value | None:
    """An outer product with a known factor, such as a rotary embedding's angles."""
    (a, b), (y,) = node.inputs, node.outputs
    if a.shape[-1] != 1 or a.dtype is not y.dtype or y.dtype.is_half:
        return None
    return a * b if any(facts.contents(x) is not None for x in (a, b)) else None
