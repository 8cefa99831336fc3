"""The matmul."""

import math
from typing import Any

from oprt.dtypes import DType, as_dtype
from oprt.errors import ArgumentTypeError, ArgumentValueError
from oprt.graph.indexing import Gather
from oprt.graph.ir import Node, Value, common_dtype
from oprt.graph.op import Inferred, Primitive, marked
from oprt.graph.primitives import View, expanded, filled
from oprt.graph.tracer import unwrap
from oprt.graph.tracing import current_trace, repeat
from oprt.layout import Shape, broadcast_shapes
from oprt.ops.define import builtin
from oprt.ops.reductions import reduce_sum
from oprt.transforms.batching import aligned

MAX_EXPANDED = 2**26  # Elements of a broadcast factor, which a backend may then have copied.


@marked("takes_epilogue")
@marked("is_worth_saving")
@marked("is_matmul")
@builtin(Primitive, "MatMul")
def matmul(a: Value, b: Value, *, dtype: Any = None) -> Inferred | Any:
    """The matmul a @ b, with NumPy's rules for vectors and batches.

    `dtype="float32"` keeps the float32 sums of 16-bit inputs instead of rounding them.
    """
    if not a.ndim or not b.ndim:
        raise ArgumentValueError(f"needs vectors or matrices, got {a.shape} and {b.shape}.")
    require_inner_sizes("a", a, a.shape[-1], "b", b, b.shape[max(b.ndim - 2, 0)])
    if b.ndim == 1:
        column = matmul(a, b.reshape(len(b), 1), dtype=dtype)
        return column.reshape(column.shape[:-1])
    if a.ndim == 1:
        row = matmul(a.reshape(1, len(a)), b, dtype=dtype)
        return row.reshape(row.shape[:-2] + row.shape[-1:])
    shape = (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    common = common_dtype(a, b)
    result = common if dtype is None else as_dtype(dtype)
    if result not in (common, common.computed_in):
        raise ArgumentTypeError(f"cannot give {result} from {common} inputs. Cast them first.")
    if not common.is_floating:  # No library multiplies integers.
        terms = a.reshape(*a.shape, 1) * b.reshape(*b.shape[:-2], 1, *b.shape[-2:])
        return reduce_sum(terms, -2).astype(result)
    if a.dtype is not b.dtype:
        return matmul(a.astype(common), b.astype(common), dtype=dtype)
    return Inferred(shape, result, {"dtype": None if result is common else result})


def _simplified(node: Node, a: Value, b: Value) -> Any:
    if not a.shape[-1]:
        return _with_a_term(node, a, b)
    is_dot = a.shape[:-1] == (*b.shape[:-2], 1) and b.shape[-1] == 1 < a.shape[-1]
    is_filter = b.shape[-1] == 1 < a.shape[-1] and _repeats_elements(a)
    if (is_dot or is_filter) and a.size and not node.origin.backend:
        return _dot(a, b, node.outputs[0].dtype)
    factors = tuple(_over_the_batch(x, node.outputs[0].shape[:-2]) for x in (a, b))
    return None if factors == (a, b) else repeat(node, factors)[0]


def _with_a_term(node: Node, a: Value, b: Value) -> Value:
    """A sum of no terms, as a sum of one zero, which every backend and epilogue can take."""
    column = filled((*a.shape[:-1], 1), a.dtype, 0)
    return repeat(node, (column, filled((*b.shape[:-2], 1, b.shape[-1]), b.dtype, 0)))[0]


def _dot(rows: Value, columns: Value, dtype: DType) -> Any:
    """As a reduction, which reads at full speed and fuses. A matmul's tiles would be empty."""
    wide = dtype.computed_in
    terms = rows.astype(wide) * columns.reshape(*columns.shape[:-2], 1, rows.shape[-1]).astype(wide)
    return terms.sum((terms.ndim - 1,), keepdims=True).astype(dtype)


def _repeats_elements(x: Value) -> bool:
    """Whether it comes from a smaller array, as sliding windows do. A matmul would store it."""
    producers = current_trace().producers
    size = x.size
    while (node := producers.get(x)) and isinstance(node.op, View | Gather):
        x = node.inputs[0]
        if isinstance(node.op, Gather) and x.size < size:
            return True
    return False


def _over_the_batch(x: Value, batch: Shape) -> Value:
    """A factor that has only some batch axes, with all, so that a dense copy has one stride."""
    shape = (*batch, *x.shape[-2:])
    has_some = 1 < math.prod(x.shape[:-2]) < math.prod(batch)
    return expanded(x, shape) if has_some and math.prod(shape) <= MAX_EXPANDED else x


matmul.contracted_axes, matmul.simplification_rule = (-1, -2), _simplified


@matmul.define_gradient
def _(a: Value, b: Value, dy: Value, *, dtype: Any) -> tuple[Value, Value]:
    dy = dy.astype(a.dtype)
    da = _matmul_like(a, dy, swapped(b))
    if b.ndim == 2:  # One long matmul, not a batch of them and then a sum.
        a, dy = as_matrix(a, -1), as_matrix(dy, -1)
    return da, _matmul_like(b, swapped(a), dy)


@matmul.define_batching
def _(batched: Any, a: Value, b: Value, *, dtype: Any) -> Any:
    if not batched[0] and a.ndim == 2 and b.shape[2:] == (1,):  # One matmul, not many of vectors.
        return matmul(b.reshape(b.shape[:2]), a.T, dtype=dtype).reshape(len(b), len(a), 1)
    rank = max(x.ndim - flag for x, flag in zip((a, b), batched, strict=True))
    return matmul(*aligned((a, b), batched, rank), dtype=dtype)


def _matmul_like(operand: Value, a: Value, b: Value) -> Any:
    """a @ b, stored transposed if `operand` is, so that a weight and its gradient lie alike."""
    producer = current_trace().producers.get(unwrap(operand))
    if producer is None or producer.builtin != "Transpose":
        return a @ b
    is_column_major = producer.attributes["axes"][-1] == operand.ndim - 2
    return swapped(swapped(b) @ swapped(a)) if is_column_major else a @ b


def swapped(x: Value) -> Any:
    return x.transpose(*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)


def as_matrix(x: Value, axis: int) -> Any:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def require_inner_sizes(
    left: str, a: Value, columns: int, right: str, b: Value, rows: int, way_out: str = ""
) -> None:
    if columns != rows:
        raise ArgumentValueError(
            f"cannot multiply {left} {a.shape} by {right} {b.shape}: "
            f"inner sizes {columns} and {rows} differ. {way_out}".rstrip()
        )
