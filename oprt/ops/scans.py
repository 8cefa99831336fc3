"""Running sums, products and extremes along an axis."""

from typing import Any

from oprt.dtypes import DType
from oprt.errors import ArgumentTypeError
from oprt.graph.ir import Value
from oprt.graph.op import Composite, Inferred, Primitive
from oprt.graph.primitives import filled
from oprt.layout import checked_axes, resized
from oprt.ops import indexing
from oprt.ops.define import builtin, internal
from oprt.ops.pointwise import is_tie, isnan, where
from oprt.ops.widening import computed


def along_one_axis(x: Value, axis: Any) -> tuple[Value, int]:
    """NumPy's `axis` for a scan or a sort. With None, or with no axes, x is flattened."""
    if axis is None or not x.ndim:
        x = x.reshape(x.size)
    axes = checked_axes(0 if axis is None else axis, x.ndim)
    if len(axes) != 1:
        raise ArgumentTypeError(f"axis must be one integer or None, got {axis!r}.")
    return x, axes[0]


@internal(Primitive, "Scan")
def scan(x: Value, *, axis: int, by: str = "add", reverse: bool = False) -> Inferred:
    """`accumulate` of NumPy's add, multiply, maximum or minimum. Only a sum may run in reverse.

    Sums and products of integers and bool give int64.
    """
    widens = by in ("add", "multiply") and not x.dtype.is_floating
    return Inferred(x.shape, DType.int64 if widens else x.dtype, {"axis": axis % x.ndim})


scan.layout_rule = lambda order: [order]


@scan.define_batching
def _(batched: Any, x: Value, *, axis: int, by: str, reverse: bool) -> Any:
    return scan(x, axis=axis + 1, by=by, reverse=reverse)


@scan.define_gradient
def _(x: Value, dy: Value, *, axis: int, by: str, reverse: bool) -> Any:
    if by == "add" or not x.size:
        return scan(dy, axis=axis, reverse=not reverse)
    x, dy = computed(x), dy.astype(x.dtype.computed_in)
    y = scan(x, axis=axis, by=by)
    if by == "multiply":  # With no division by x, which may hold zeros.
        return _shifted(y, axis, 1, fill=1) * _carried_back(dy, x, axis)
    is_chosen = is_tie(x, y) | isnan(x)  # Of equal elements, the latest.
    return where(is_chosen, _carried_back(dy, (~is_chosen).astype(x.dtype), axis), 0)


def _shifted(x: Value, axis: int, by: int, fill: int = 0) -> Any:
    """result[i] = x[i - by], or `fill` where there is none."""
    padding = filled(resized(x.shape, axis, abs(by)), x.dtype, fill)
    before = (slice(None),) * axis
    parts = [padding, x[*before, :-by]] if by > 0 else [x[*before, -by:], padding]
    return indexing.concat(parts, axis)


def _carried_back(terms: Value, factors: Value, axis: int) -> Any:
    """result[i] = terms[i] + factors[i + 1] * result[i + 1], by doubling the distance covered."""
    factors = _shifted(factors, axis, -1)
    for level in range((terms.shape[axis] - 1).bit_length()):
        terms = terms + factors * _shifted(terms, axis, -(2**level))
        factors = factors * _shifted(factors, axis, -(2**level))
    return terms


def accumulate(x: Value, by: str, axis: Any = None, dtype: Any = None) -> Any:
    """`scan` with the arguments of `numpy.cumsum`."""
    x, axis = along_one_axis(x, axis)
    if dtype is None:
        return scan(x, axis=axis, by=by)
    return scan(x.astype(dtype), axis=axis, by=by).astype(dtype)


@builtin(Composite, "CumSum", by_position=True)
def cumsum(x: Value, *, axis: Any = None, dtype: Any = None) -> Any:
    """The running sum. With no axis, x is flattened. Integers and bool give int64."""
    return accumulate(x, "add", axis, dtype)
