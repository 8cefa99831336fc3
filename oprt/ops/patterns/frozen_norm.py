"""A batch norm at inference, folded into the convolution before it."""

from typing import Any

from oprt.dtypes import DType
from oprt.graph.ir import Node, Value
from oprt.graph.tracer import wrap
from oprt.ops.convolution import conv
from oprt.ops.norms import wide
from oprt.ops.pointwise import rsqrt
from oprt.transforms.recognition import Facts


def folded(norm: Node, facts: Facts) -> Any:
    """The norm and the bias become one scale and one shift for each channel.

    The filters take the scale where rounding them adds no new kind of error: they are as wide as
    the sums, or autocast rounds them anyway. Otherwise the scale is part of the epilogue.
    """
    y, (result, *_) = norm.inputs[0], norm.outputs
    layer = facts.node_of(y)
    if norm.attributes["training"] or facts.needs_gradient(result):
        return None
    if not (layer and layer.op is conv and facts.serve_only([y], result)) or layer.origin.backend:
        return None
    x, w = wrap(layer.inputs[0]).astype(y.dtype), _before_rounding(layer.inputs[1], facts)
    shape = len(w), *[1] * (y.ndim - 2)

    def vector(node: Node, name: str) -> Any:
        found = node.argument(name)
        return found if found is None else wide(wrap(found).reshape(shape))

    gain, bias, mean = (vector(norm, name) for name in ("scale", "bias", "running_mean"))
    scale = rsqrt(vector(norm, "running_var") + wrap(norm.argument("epsilon")))
    scale = scale if gain is None else scale * gain
    offset = mean if (b := vector(layer, "b")) is None else mean - b
    shift = -offset * scale if bias is None else bias - offset * scale
    if w.dtype.is_half:
        return (wide(conv(x, w, **layer.attributes)) * scale + shift).astype(y.dtype)
    filters = (w * scale[:, None]).astype(y.dtype)
    return conv(x, filters, **layer.attributes) + shift.astype(y.dtype)


def _before_rounding(w: Value, facts: Facts) -> Any:
    cast = facts.node_of(w)
    is_rounded = cast and cast.builtin == "Cast" and cast.inputs[0].dtype is DType.float32
    return wrap(cast.inputs[0] if cast and is_rounded and w.dtype.is_half else w)
