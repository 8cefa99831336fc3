"""A batch norm at inference, folded into the convolution before it."""

from typing import Any

from oprt.dtypes import DType
from oprt.graph.ir import Node, Value
from oprt.graph.tracer import wrap
from oprt.graph.tracing import current_trace
from oprt.ops.convolution import conv
from oprt.ops.pointwise import rsqrt
from oprt.ops.widening import wide
from oprt.transforms.recognition import Facts


def folded(norm: Node, facts: Facts) -> Any:
    """The filters take the norm's scale where rounding them adds no new kind of error.

    That is so if they are as wide as the sums, or if autocast rounds them anyway. Otherwise the
    scale is part of the epilogue.
    """
    y, (result, *_) = norm.inputs[0], norm.outputs
    layer = facts.node_of(y)
    if norm.attributes["training"] or any(map(facts.needs_gradient, norm.arrays)):
        return None
    if not (layer and layer.op is conv and facts.serve_only([y], result)) or layer.origin.backend:
        return None

    def convolved(w: Value) -> Any:
        with current_trace().instead_within(layer.origin):
            return conv(
                wrap(layer.inputs[0]).astype(y.dtype), w.astype(y.dtype), **layer.attributes
            )

    with current_trace().within(norm.origin):
        w, (scale, shift) = _filters(layer, facts), _scale_and_shift(layer, norm)
        if w.dtype.is_half:
            return (wide(convolved(w)) * scale + shift).astype(y.dtype)
        return convolved(w * scale[:, None]) + shift.astype(y.dtype)


def _scale_and_shift(layer: Node, norm: Node) -> tuple[Any, Any]:
    """For each channel. They stand for the norm, and for the layer's bias."""
    (y,) = layer.outputs

    def vector(node: Node, name: str) -> Any:
        if (found := node.argument(name)) is None:
            return None
        per_channel = wrap(found).reshape(y.shape[1], *[1] * (y.ndim - 2))
        return per_channel.astype(y.dtype.computed_in)

    gain, bias, mean = (vector(norm, name) for name in ("scale", "bias", "running_mean"))
    scale = rsqrt(vector(norm, "running_var") + wrap(norm.argument("epsilon")))
    scale = scale if gain is None else scale * gain
    offset = mean if (b := vector(layer, "b")) is None else mean - b
    return scale, -offset * scale if bias is None else bias - offset * scale


def _filters(layer: Node, facts: Facts) -> Any:
    """From before they were rounded, if the scaled ones will be rounded to the same dtype."""
    w = layer.inputs[1]
    cast = facts.node_of(w) if w.dtype.is_half and w.dtype is layer.outputs[0].dtype else None
    is_rounded = cast and cast.builtin == "Cast" and cast.inputs[0].dtype is DType.float32
    return wrap(cast.inputs[0] if cast and is_rounded else w)
