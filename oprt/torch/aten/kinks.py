"""oprt's ops with torch's gradients, where the two differ: at a kink, at a tie or at NaN.

Each function is the gradient rule of the op that it is named for. Where oprt's piecewise linear ops
give a NaN element a NaN gradient, torch's give a number, so masking the NaN later leaves no trace.
"""

from __future__ import annotations

from typing import Any

from oprt import ops
from oprt.graph.ir import Value
from oprt.ops import ufuncs
from oprt.ops.define import gradient_variant
from oprt.ops.pointwise import is_tie, pick_slope
from oprt.ops.reductions import reduced_shape
from oprt.ops.views import positions
from oprt.ops.widening import computed


def _less(x: Any, y: Any) -> Any:
    return pick_slope(x, y, by="Less")


def _at_most(x: Any, y: Any) -> Any:
    return pick_slope(x, y, by="LessOrEqual")


@gradient_variant(ops.stop_gradient)
def flat(x: Value, dy: Value) -> Any:
    """For a step function's input. Its gradient is zero, even at NaN, and not None."""
    return 0


@gradient_variant(ops.abs)
def absolute(x: Value, dy: Value) -> Any:
    return dy * ops.where(ops.isnan(x), 0, pick_slope(x, by="Sign"))


@gradient_variant(ops.maximum)
def maximum(x: Value, y: Value, dy: Value) -> Any:
    share = ops.where(is_tie(x, y), 0.5 * dy, dy)
    return ops.where(_less(x, y), 0, share), ops.where(_less(y, x), 0, share)


@gradient_variant(ops.minimum)
def minimum(x: Value, y: Value, dy: Value) -> Any:
    return maximum.gradient_rule(y, x, dy)


@gradient_variant(ops.maximum)
def clamp_min(x: Value, low: Value, dy: Value) -> Any:
    return ops.where(_at_most(low, x), dy, 0), ops.where(_less(x, low), dy, 0)


@gradient_variant(ops.minimum)
def clamp_max(x: Value, high: Value, dy: Value) -> Any:
    return ops.where(_at_most(x, high), dy, 0), ops.where(_less(high, x), dy, 0)


@gradient_variant(ufuncs.atan2)
def atan2(rise: Value, run: Value, dy: Value) -> Any:
    is_origin = is_tie(rise, 0) & is_tie(run, 0)
    return [ops.where(is_origin, 0, dx) for dx in ufuncs.atan2.gradient_rule(rise, run, dy)]


@gradient_variant(ops.relu)
def relu(x: Value, dy: Value) -> Any:
    return ops.where(_at_most(x, 0), 0, dy)


@gradient_variant(ops.leaky_relu)
def leaky_relu(x: Value, dy: Value, *, alpha: Any) -> Any:
    return ops.where(_less(0, x), dy, alpha * dy)


@gradient_variant(ops.elu)
def elu(x: Value, dy: Value, *, alpha: Any) -> Any:
    return ops.where(_at_most(x, 0), dy * (alpha * ops.exp(x)), dy)


@gradient_variant(ops.clip)
def hardtanh(x: Value, dy: Value, *, min: Any, max: Any) -> Any:
    x = computed(x)  # The limits are not rounded to 16 bits.
    return ops.where(_at_most(x, min) | _at_most(max, x), 0, dy)


@gradient_variant(ops.hard_sigmoid)
def hardsigmoid(x: Value, dy: Value, *, alpha: Any, beta: Any) -> Any:
    return ops.where(_less(abs(x), 3), alpha * dy, 0)  # A rounded 1 / 6 would move the corners.


@gradient_variant(ops.sqrt)
def norm_sqrt(x: Value, dy: Value) -> Any:
    """In a norm or a standard deviation, whose slope at 0 is 0."""
    return ops.where(is_tie(x, 0), 0, dy * (0.5 * ops.rsqrt(x)))


@gradient_variant(ops.pow)
def norm_pow(x: Value, p: Value, dy: Value) -> Any:
    return ops.where(is_tie(x, 0), 0, dy * p * x ** (p - 1)), None


def _among_ties(op: Any) -> Any:
    @gradient_variant(op)
    def extreme(x: Value, dy: Value, *, axis: Any, keepdims: bool) -> Any:
        is_chosen = is_tie(x, extreme(x, axis, True)) | ops.isnan(x)
        count = ops.reduce_sum(is_chosen, axis, True)
        return ops.where(is_chosen, dy.reshape(count.shape) / count, 0)

    return extreme


def _to_the_first(op: Any, find: Any) -> Any:
    @gradient_variant(op)
    def extreme(x: Value, dy: Value, *, axis: Any, keepdims: bool) -> Any:
        kept = reduced_shape(x, axis, True)
        first = find(x, *axis, keepdims).reshape(kept)
        return ops.where(positions(x, *axis) == first, dy.reshape(kept), 0)

    return extreme


amax, amin = _among_ties(ops.reduce_max), _among_ties(ops.reduce_min)
max_dim = _to_the_first(ops.reduce_max, ops.argmax)
min_dim = _to_the_first(ops.reduce_min, ops.argmin)
