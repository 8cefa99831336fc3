"""A bias of slopes times positions, as a term of attention's `score`, which is never stored."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from oprt.dtypes import DType
from oprt.graph.ir import Node, Value
from oprt.graph.primitives import Broadcast, Reshaping, View, expanded
from oprt.graph.tracer import unwrap, wrap
from oprt.graph.tracing import repeat
from oprt.layout import Shape, padded
from oprt.ops.patterns.softmax import Path

MAX_DEPTH = 10
_COPIES = ("Cast", "Identity")
_ARITHMETIC = ("Add", "Sub", "Mul", "Neg", "Abs", "Minimum", "Maximum")

# Of the number of heads that the scores' batch is divided into, and b, h, i and j.
Term = Callable[..., Value]


def alibi_in(path: Path, bias: Value, batch: Shape) -> Term | None:
    """`bias` is added to scores whose batch has this shape."""
    return _term(path, bias, batch, MAX_DEPTH) if _has_slopes(path, bias) else None


def _has_slopes(path: Path, bias: Value) -> bool:
    """Unlike a mask, it then hides no key."""
    node = path.facts.producer(_source(path, bias))
    pairs = (node.inputs, node.inputs[::-1]) if node and node.builtin == "Mul" else ()
    return any(_are_slopes(path, x) and _are_positions(path, y) for x, y in pairs)


def _are_slopes(path: Path, x: Value) -> bool:
    return x.size > 1 and x.shape[-1] == 1 and _source(path, x).dtype.is_floating


def _are_positions(path: Path, x: Value, depth: int = 3) -> bool:
    """They stem from integers, or from a running count."""
    node = path.facts.producer(x := _source(path, x))
    if x.dtype.kind == "i" or (node and node.builtin == "Scan"):
        return True
    operands = node.arrays if depth and node and node.builtin in _ARITHMETIC else []
    return any(_are_positions(path, each, depth - 1) for each in operands)


def _source(path: Path, x: Value) -> Value:
    """Before views, casts, signs and scales."""
    while node := path.facts.producer(x):
        if scaled := path.scaled(node):
            x = scaled[0]
        elif isinstance(node.op, View) or node.builtin in (*_COPIES, "Neg", "Abs"):
            x = node.inputs[0]
        else:
            break
    return x


def _term(path: Path, x: Value, batch: Shape, depth: int) -> Term | None:
    """In float32, which holds the positions exactly."""
    if 1 in padded(x.shape[-2:], 2):
        return _element(path, x, batch)
    node = path.facts.producer(x) if depth and x.dtype is not DType.bool_ else None
    if node is None:
        return None
    terms: list[Any] = [_term(path, each, batch, depth - 1) for each in node.inputs]
    if not all(terms) or (node.builtin in ("Add", "Sub") and not _suits_float32(path, node)):
        return None
    if node.builtin in _ARITHMETIC:
        return lambda *at: repeat(node, tuple(term(*at) for term in terms))[0]
    is_copy = isinstance(node.op, Broadcast) or (node.builtin in _COPIES and x.dtype.is_floating)
    adds_axes = isinstance(node.op, Reshaping) and x.shape == padded(node.inputs[0].shape, x.ndim)
    return terms[0] if is_copy or adds_axes else None


def _suits_float32(path: Path, node: Node) -> bool:
    """Time stamps would be rounded before they are subtracted, and narrow integers wrap."""
    if (dtype := node.outputs[0].dtype).is_floating and dtype.itemsize <= 4:
        return True
    lines = [path.facts.contents(x) for x in node.inputs if 1 in padded(x.shape[-2:], 2)]
    return dtype.itemsize >= 4 and all(x is not None and (abs(x) < 2**24).all() for x in lines)


def _element(path: Path, x: Value, batch: Shape) -> Term:
    """Of an array that has one row or one column."""
    if (scalar := path.scalar(x)) is not None:
        return lambda *_: scalar.astype(DType.float32)
    matrix, known = padded(x.shape[-2:], 2), path.facts.contents(x)
    is_shared = x.size == math.prod(matrix)
    if is_shared and known is not None and np.array_equal(known.ravel(), np.arange(x.size)):
        return lambda heads, b, h, i, j: unwrap((j if matrix[0] == 1 else i).astype(DType.float32))

    def look_up(heads: int, *at: Value) -> Value:
        is_by_head = batch[-1:] == (heads,) and math.prod(x.shape[:-3]) == 1  # Quicker to read.
        table = x if is_shared else expanded(x, (*batch[-1 if is_by_head else 0 :], *matrix))
        table = table.astype(DType.float32).reshape(-1, 1 if is_shared else heads, *matrix)
        index = tuple(0 if size == 1 else each for size, each in zip(table.shape, at, strict=True))
        return unwrap(wrap(table)[index])

    return look_up
