"""A linear layer and its cross-entropy, with only one chunk of the logits alive.

The loss is one number, so its gradients are known but for a factor. They are made beside it, while
each chunk's logits are at hand, and the backward pass only scales them. With no backward pass,
nothing reads them, and the planner drops them.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from oprt.dtypes import DType
from oprt.errors import ArgumentValueError
from oprt.graph.formula import Formula
from oprt.graph.ir import Node, Scalar, Value
from oprt.graph.op import Composite
from oprt.graph.tracer import wrap
from oprt.graph.tracing import Values
from oprt.ops.cross_entropy import as_classes, class_losses, is_counted
from oprt.ops.define import builtin, internal
from oprt.ops.indexing import concat
from oprt.ops.layers import linear
from oprt.ops.matmul import as_matrix, matmul
from oprt.ops.norms import wide
from oprt.ops.pointwise import floating_dtype, is_one, maximum, where
from oprt.ops.views import afresh
from oprt.transforms.autodiff import Cotangents, Pullback, pull_back

CHUNK_BYTES = 2**30  # Each further chunk reads and writes all of the weight's gradient.
TILE_ROWS = 128
# The logits' gradient is scaled by this in float16. Then a probability of 1e-6 is still a normal
# number, and a formula's slope may reach 500.
FLOAT16_GAIN = 2.0**7


@builtin(Composite, "LinearCrossEntropy")
def linear_cross_entropy(
    x: Value, w: Value, labels: Value, *, ignore_index: int = -100, logits: Formula | None = None
) -> Any:
    """The mean cross-entropy of linear(x, w), in at least float32, with 1 GiB of logits alive.

    Rows whose label is `ignore_index` do not count. `logits` is a formula over each logit.
    """
    dtype = floating_dtype(linear(x, w))
    if labels.shape != x.shape[:-1]:
        raise ArgumentValueError(f"x {x.shape} needs labels {x.shape[:-1]}, got {labels.shape}.")
    count = is_counted(as_classes(labels), ignore_index).sum().astype(dtype.computed_in)
    bound: Any = logits  # With what it closes over.
    head = Head(x, w, dtype, None, *(bound or ()))
    mean = summed_loss(head, labels, ignore_index, weight=1 / maximum(count, 1))
    return mean + where(count > 0, 0, math.nan)  # As in torch, where its gradients are zeros.


@dataclass
class Head:
    """The logits formula(x @ w.T + b, *captured), for a matmul in `dtype`."""

    x: Value
    w: Value
    dtype: DType
    b: Value | None = None
    formula: Callable[..., Any] | None = None
    captured: Sequence[Value] = ()  # Each is the same for all rows.
    is_transposed: bool = False  # Whether w is [K, N].
    stored: Value | None = None  # x @ w.T + b, if all of that is needed anyway.


def summed_loss(
    head: Head, labels: Value, ignore_index: int | None, smoothing: Any = None, weight: Any = 1
) -> Any:
    """The sum of the rows' losses, times a `weight` that has no gradient."""
    dtype, sums = head.dtype, head.dtype.computed_in
    x, w, labels = as_matrix(head.x.astype(dtype), -1), head.w.astype(dtype), labels.reshape(-1, 1)
    w = w.T if head.is_transposed else w
    chunks = _chunks(len(x), len(w) * dtype.itemsize)
    # Other dtypes have the range for the true gradients, which then need no pass to scale them.
    seed, kept = (
        (wrap(Scalar.of(FLOAT16_GAIN)), sums) if dtype is DType.float16 else (weight, dtype)
    )
    # Stored first, and shared with no later kernel, so that one pass gives a loss and its gradient.
    seed, labels_again = afresh(seed), afresh(labels)
    stored = None if head.stored is None else as_matrix(afresh(head.stored), -1)
    learned = [at for at, each in enumerate(head.captured) if _may_be_learned(each)]

    def losses_of(label: Value, z: Value, *own: Value) -> Any:
        given = dict(zip(learned, own, strict=True))
        captured = [given.get(at, each) for at, each in enumerate(head.captured)]
        z = head.formula(z, *captured) if head.formula else z
        return class_losses(z, label, ignore_index, smoothing, gathers=False)

    losses, dx, totals = [], [], None
    for rows in chunks:
        z = linear(x[rows], w, head.b) if stored is None else stored[rows]
        inputs = (z, *(head.captured[at] for at in learned))
        losses.append(losses_of(labels[rows], *inputs))
        dz, *others = pull_back(functools.partial(losses_of, labels_again[rows]), inputs, seed)
        dx.append(matmul(dz, w, dtype=kept))
        factors = (x[rows].T, dz) if head.is_transposed else (dz.T, x[rows])
        terms = [matmul(*factors, dtype=kept if len(chunks) == 1 else sums), *map(wide, others)]
        terms += [] if head.b is None else [wide(afresh(dz)).sum(0)]
        totals = terms if totals is None else list(map(operator.add, totals, terms))
    arrays = [head.x, head.w, *(head.captured[at] for at in learned)]
    arrays += [] if head.b is None else [head.b]
    gradients = [concat(dx).reshape(head.x.shape), *totals]
    factor = weight / FLOAT16_GAIN if dtype is DType.float16 else 1
    return _with_gradients(concat(losses).sum() * weight, factor, *arrays, *gradients)


def _may_be_learned(x: Value) -> bool:
    return x.dtype.is_floating and not x.weak and not isinstance(x, Scalar)


def _chunks(rows: int, row_bytes: int) -> list[slice]:
    """The fewest, of nearly equal size."""
    most = max(CHUNK_BYTES // (row_bytes + 16), 1)  # Rows may be padded.
    step = TILE_ROWS if most >= TILE_ROWS else 1
    count = max(math.ceil(rows / (most - most % step)), 1)
    size = max(math.ceil(rows / count / step) * step, 1)
    return [slice(start, start + size) for start in range(0, max(rows, 1), size)]


@internal(Composite, "WithGradients")
def _with_gradients(loss: Value, factor: Value, *arrays_and_gradients: Value) -> Any:
    """The loss. Its gradient for each array is the one that is given, times `factor`."""
    return loss


def _scaled(node: Node, inputs: Values, cotangents: Cotangents, needed: list[bool]) -> Cotangents:
    (_, factor, *others), (dy,) = inputs, cotangents
    gradients = others[len(others) // 2 :]
    scaled = gradients if is_one(scale := dy * factor) else [each * scale for each in gradients]
    return None, None, *scaled, *[None] * len(gradients)


_with_gradients.gradient_rule = Pullback(_scaled)
