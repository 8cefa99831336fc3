"""Losses of single elements, whose gradients are not those of their formulas' pieces."""

from typing import Any

from oprt.graph.ir import Value
from oprt.graph.op import Composite, marked
from oprt.ops.define import internal
from oprt.ops.pointwise import log, log1p, maximum, minimum, where


@marked("is_continuous")
@internal(Composite, "Huber")
def huber(error: Value, *, delta: float) -> Any:
    return where(abs(error) < delta, error**2 / 2, delta * (abs(error) - delta / 2))


huber.define_gradient(lambda error, dy, *, delta: dy * minimum(maximum(error, -delta), delta))


@internal(Composite, "BinaryCrossEntropy")
def binary_cross_entropy(p: Value, target: Value) -> Any:
    """It and its slope are finite at 0 and 1, by torch's limits."""
    return (target - 1) * maximum(log1p(-p), -100) - target * maximum(log(p), -100)


@binary_cross_entropy.define_gradient
def _(p: Value, target: Value, dy: Value) -> Any:
    return dy * (p - target) / maximum((1 - p) * p, 1e-12), dy * (log1p(-p) - log(p))
