"""Following attention's scores back, through masks, formulas and scales, to q and k."""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from oprt.dtypes import DType
from oprt.graph.ir import Node, Scalar, Value
from oprt.graph.primitives import expanded
from oprt.graph.tracer import unwrap
from oprt.graph.tracing import repeat
from oprt.layout import Shape
from oprt.ops.matmul import matmul, swapped
from oprt.ops.patterns.alibi import Term, alibi_in
from oprt.ops.patterns.masks import HIDING
from oprt.ops.patterns.softmax import Path
from oprt.ops.pointwise import where

MAX_MASKS, MAX_DEPTH = 4, 6
# Attention's kernels can work these out, and they hide no key.
_SMOOTH = ("Add", "Sub", "Mul", "Neg", "Abs", "Minimum", "Maximum", "Tanh", "Sigmoid", "Erf")


@dataclass
class Scores:
    """`formula(scale * product)` plus terms and biases, with a fill where a condition is false."""

    product: Node
    scale: Value
    formula: Callable[[Value], Value] | None = None
    terms: list[Term] = field(default_factory=list)
    biases: list[Value] = field(default_factory=list)
    conditions: list[tuple[Value, float]] = field(default_factory=list)
    batches: set[Shape] = field(default_factory=set)  # Those that the masks are broadcast to.

    @property
    def is_filled(self) -> bool:
        """With a finite number, so that a query with no key attends to all alike."""
        return any(fill != -math.inf for _, fill in self.conditions)

    def score(self, heads: int) -> Callable[..., Value] | None:
        """The formula and the terms, for `attention`."""

        def score(s: Value, *at: Value) -> Any:
            first = self.formula(unwrap(s)) if self.formula else unwrap(s)
            return sum((term(heads, *at) for term in self.terms), first)

        return score if self.formula or self.terms else None

    def mask(self) -> Value | None:
        """All the masks as one, for `attention`. It has the queries' axis and the keys'."""
        mask = functools.reduce(operator.add, self.biases) if self.biases else None
        for condition, fill in self.conditions:
            if fill == -math.inf and (mask is None or mask.dtype is DType.bool_):
                mask = condition if mask is None else mask & condition
            else:
                mask = where.emit(condition, 0.0 if mask is None else mask, fill)
        return None if mask is None else expanded(mask, (1, self.product.outputs[0].shape[-1]))


def scores_in(path: Path, x: Value) -> Scores | None:
    found = _masked(path, x, MAX_MASKS)
    if found is None or len(found.batches) > 1:
        return None
    return None if found.is_filled and len(found.biases) + len(found.conditions) > 1 else found


def _scaled(path: Path, x: Value) -> Scores | None:
    scale: Value = Scalar.of(1.0)
    while (node := path.step(x)) and (scaled := path.scaled(node)):
        x, scale = scaled[0], scale * scaled[1]
    return Scores(node, scale) if node and node.op is matmul else None


def _modified(path: Path, x: Value) -> Scores | None:
    """By a formula of the scores and of numbers, such as soft-capping."""
    leaves: list[Scores] = []

    def formula_of(x: Value, depth: int) -> Any:
        if (scalar := path.scalar(x)) is not None:
            return lambda s: scalar.astype(DType.float32)
        if leaf := _scaled(path, x):
            leaves.append(leaf)
            return lambda s: s if is_one_scale else s * leaf.scale.astype(DType.float32)
        if not (
            depth and (node := path.step(x)) and (node.builtin in _SMOOTH or path.scaled(node))
        ):
            return None
        parts = [formula_of(each, depth - 1) for each in node.inputs]
        return (lambda s: repeat(node, tuple(f(s) for f in parts))[0]) if all(parts) else None

    formula = formula_of(x, MAX_DEPTH)
    if formula is None or len(products := {leaf.product for leaf in leaves}) != 1:
        return None
    (product,), is_one_scale = products, len({leaf.scale.key for leaf in leaves}) == 1
    scale = leaves[0].scale if is_one_scale else Scalar.of(1.0)
    return Scores(product, scale, formula) if product.outputs[0].size == x.size else None


def _masked(path: Path, x: Value, masks: int) -> Scores | None:
    if found := _scaled(path, x):
        return found
    node = path.step(x)
    if not (node and masks and node.builtin in ("Add", "Sub", "Where")):
        return _modified(path, x)
    (result,), operands = node.outputs, node.inputs[-2:]
    for at in range(1 if node.builtin == "Sub" else 2):
        own, other, branch = operands[at], operands[1 - at], Path(path.facts)
        if own.shape != result.shape or not (found := _masked(branch, own, masks - 1)):
            continue
        if path.facts.needs_gradient(other):  # For that, the scores would be worked out again.
            return None if node.builtin == "Where" else _modified(path, x)
        path.values |= branch.values
        if node.builtin != "Where":
            mask = (-other if node.builtin == "Sub" else other).astype(result.dtype)
            if not found.is_filled and (term := alibi_in(path, mask, result.shape[:-2])):
                found.terms.append(term)
                return found
            found.biases.append(mask)
        elif (fill := path.number(other.astype(result.dtype))) is not None and fill <= HIDING:
            mask = ~node.inputs[0] if at else node.inputs[0]
            found.conditions.append((mask, float(fill)))
        else:
            return None
        if math.prod(mask.shape[:-2]) > 1:
            found.batches.add(result.shape[:-2])
        return found
    return _modified(path, x)


def factor_in(path: Path, x: Value, is_swapped: bool) -> tuple[Value, Value]:
    """q or k, in the shape and dtype that it had at first, and its scale."""
    scale: Value = Scalar.of(1.0)
    while node := path.facts.producer(x):
        if scaled := path.scaled(node):
            x, scale = scaled[0], scale * scaled[1]
        elif node.builtin == "Transpose" and node.attributes["axes"] == _last_two_swapped(x.ndim):
            x, is_swapped = node.inputs[0], not is_swapped
        elif path.keeps_matrices(node) and (node.inputs[0].dtype is x.dtype or not x.dtype.is_half):
            x = node.inputs[0]
        else:
            break
    return swapped(x) if is_swapped else x, scale


def _last_two_swapped(rank: int) -> tuple[int, ...]:
    return (*range(rank - 2), rank - 1, rank - 2)
