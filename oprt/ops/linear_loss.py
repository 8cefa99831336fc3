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
from typing import Any, cast

from oprt.dtypes import DType
from oprt.errors import ArgumentValueError
from oprt.graph.formula import BoundFormula, Formula
from oprt.graph.ir import Node, Scalar, Value
from oprt.graph.op import Composite
from oprt.graph.tracing import Values
from oprt.ops.cross_entropy import as_classes, class_losses, is_counted
from oprt.ops.define import builtin, internal
from oprt.ops.indexing import concat
from oprt.ops.layers import linear
from oprt.ops.matmul import as_matrix, matmul
from oprt.ops.pointwise import is_one, maximum, where
from oprt.ops.views import afresh, expand
from oprt.ops.widening import floating_dtype, wide
from oprt.transforms.autodiff import Cotangents, Pullback, pull_back

CHUNK_BYTES = 2**30  # The most.
# Each further chunk reads and writes all of the weight's gradient, in float32. With so many rows,
# that costs little time, and with so many for each feature, little memory beside the logits.
ENOUGH_ROWS, ROWS_PER_FEATURE = 8192, 8
TILE_ROWS = 128
MOST_CLASSES_IN_PLACE = 2**18  # A longer row takes several kernels.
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
    formula, captured = cast(BoundFormula, logits or (None, ()))
    head = Head(x.astype(dtype), w.astype(dtype), formula=formula, captured=captured)
    mean = summed_loss(head, labels, ignore_index, weight=1 / maximum(count, 1))
    return mean + where(count > 0, 0, math.nan)  # As in torch, where its gradients are zeros.


@dataclass
class Head:
    """The logits formula(x @ w.T + b, *captured). x and w have one dtype."""

    x: Value
    w: Value
    b: Value | None = None
    formula: Callable[..., Any] | None = None
    captured: Sequence[Value] = ()  # Each is the same for all rows.
    is_transposed: bool = False  # Whether w is [K, N].
    stored: Value | None = None  # x @ w.T + b, if all of that is needed anyway.

    @property
    def learned(self) -> dict[int, Value]:
        """The captured values that may need a gradient, by their places."""
        arrays = ((at, x) for at, x in enumerate(self.captured) if not isinstance(x, Scalar))
        return {at: x for at, x in arrays if x.dtype.is_floating and not x.weak}

    def logits(self, z: Value, *learned: Value) -> Any:
        captured = dict(enumerate(self.captured)) | dict(zip(self.learned, learned, strict=True))
        return expand(self.formula(z, *captured.values()), z.shape) if self.formula else z


def summed_loss(
    head: Head, labels: Value, ignore_index: int | None, smoothing: Any = None, weight: Any = 1
) -> Any:
    """The sum of the rows' losses, times a `weight` that has no gradient."""
    x, w, labels = as_matrix(head.x, -1), head.w, labels.reshape(-1, 1)
    w, learned = w.T if head.is_transposed else w, list(head.learned.values())
    biases = [] if head.b is None else [head.b]
    copies = 2 if learned or len(w) > MOST_CLASSES_IN_PLACE else 1  # Logits and their gradient.
    chunks = _chunks(len(x), x.shape[1], copies * len(w) * x.dtype.itemsize)
    if x.dtype is DType.float16:
        seed, factor, dx_dtype = FLOAT16_GAIN, weight / FLOAT16_GAIN, DType.float32
    else:  # It has the range for the true gradients, which then need no pass to scale them.
        seed, factor, dx_dtype = weight, 1, x.dtype
    dw_dtype = dx_dtype if len(chunks) == 1 else x.dtype.computed_in
    # For one kernel to give a chunk's losses and its gradient, what it reads is stored first, and
    # it shares no work with the kernels around it.
    seed, labels = afresh(seed), afresh(labels)
    same_labels = afresh(labels)
    stored = None if head.stored is None else as_matrix(afresh(head.stored), -1)

    def losses_of(label: Value, *inputs: Value) -> Any:
        return class_losses(head.logits(*inputs), label, ignore_index, smoothing, gathers=False)

    losses, dx, sums = [], [], list[Value]()
    for rows in chunks:
        z = linear(x[rows], w, head.b) if stored is None else stored[rows]
        inputs = (z, *map(wide, learned))
        losses.append(afresh(losses_of(labels[rows], *inputs)))
        dz, *others = pull_back(functools.partial(losses_of, same_labels[rows]), inputs, seed)
        dx.append(matmul(dz, w, dtype=dx_dtype))
        dw = matmul(*(x[rows].T, dz) if head.is_transposed else (dz.T, x[rows]), dtype=dw_dtype)
        terms = [dw, *others, *(wide(afresh(dz)).sum(0) for _ in biases)]
        sums = list(map(operator.add, sums, terms)) or terms
    arrays = [head.x, head.w, *learned, *biases]
    gradients = [concat(dx).reshape(head.x.shape), *sums]
    return _with_gradients(concat(losses).sum() * weight, factor, *arrays, *gradients)


def _chunks(rows: int, features: int, row_bytes: int) -> list[slice]:
    """Of nearly equal size. They are smaller than they must be where that saves much for little."""
    room = max(CHUNK_BYTES // (row_bytes + 16), 1)  # Rows may be padded.
    most = min(room, max(ENOUGH_ROWS, ROWS_PER_FEATURE * features, room // 4))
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
