"""Our convolutions, pools and norms as ONNX's own, which other runtimes have kernels for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from oprt.graph.ir import Node, Scalar, Value
from oprt.onnx.operators.resizing import Axis
from oprt.onnx.tensors import Array
from oprt.ops.pooling import pool_slides, windows_of
from oprt.ops.windowed import window_sum
from oprt.sliding import Slide, Slides, per_axis, slides_for


class Standard(NamedTuple):
    """One of ONNX's nodes. Each input is a value, a constant, or None to skip it."""

    op_type: str
    inputs: Sequence[Value | Array | None]
    settings: dict[str, Any]


def standard_for(node: Node) -> Standard | None:
    """None if ONNX has no op that means the same, or onnxruntime would refuse it."""
    form, dtype = _FORMS.get(node.builtin or ""), node.outputs[0].dtype
    arrays = (x for x in node.operands if not isinstance(x, Scalar))
    is_plain = dtype.is_floating and all(x.dtype is dtype and x.size for x in arrays)
    return form(node, **node.attributes) if form and is_plain else None


def _sliding(op_type: str, node: Node, slides: Slides, **settings: Any) -> Standard:
    kernel, strides, before, after, dilations = zip(*slides, strict=True)
    geometry = {"kernel_shape": kernel, "strides": strides, "pads": before + after}
    return Standard(op_type, node.operands, geometry | {"dilations": dilations} | settings)


def _slides(node: Node, slides: Slides = (), **geometry: Any) -> Slides:
    return slides or slides_for(node.inputs[1].shape[2:], **geometry)


def _conv(node: Node, *, groups: int, **geometry: Any) -> Standard:
    return _sliding("Conv", node, _slides(node, **geometry), group=groups)


def _conv_transpose(node: Node, *, groups: int, output_padding: Any, **how: Any) -> Standard | None:
    slides = _slides(node, **how)
    extras = per_axis(output_padding, len(slides), "output_padding", least=0)
    if any(extra >= slide.stride for extra, slide in zip(extras, slides, strict=True)):
        return None
    return _sliding("ConvTranspose", node, slides, group=groups, output_padding=extras)


def _data_gradient(node: Node, *, slides: Slides, groups: int, sizes: Any) -> Standard | None:
    pairs = zip(slides, sizes, strict=True)
    extras = [(s.padded(size) - s.extent) % s.stride for s, size in pairs]
    return _conv_transpose(node, groups=groups, output_padding=extras, slides=slides)


def _without_ceil_mode(x: Value, slides: Slides, ceil_mode: bool) -> Slides:
    """Padded instead. Before opset 22, that mode keeps a window that starts in the padding."""
    return tuple(
        slide if slide.places(each.size) == each.places else slide.fitted(each.size, each.places)
        for slide, each in zip(slides, windows_of(x, slides, ceil_mode), strict=True)
    )


def _max_pool(node: Node, *, ceil_mode: bool, **geometry: Any) -> Standard | None:
    x = node.inputs[0]
    slides = _without_ceil_mode(x, pool_slides(x, **geometry), ceil_mode)
    if any(max(each.before, each.after) >= each.kernel for each in slides):
        return None
    return _sliding("MaxPool", node, slides)


def _avg_pool(node: Node, *, ceil_mode: bool, count_include_pad: bool, **how: Any) -> Any:
    x = node.inputs[0]
    own = pool_slides(x, dilation=1, **how)
    counts_pads = count_include_pad and any(each.before or each.after for each in own)
    if (slides := _without_ceil_mode(x, own, ceil_mode)) != own and counts_pads:
        return None  # The further padding would count too.
    return _sliding("AveragePool", node, slides, count_include_pad=int(counts_pads))


def _adaptive_avg_pool(node: Node, **_: Any) -> Standard | None:
    sizes, places = node.inputs[0].shape[2:], node.outputs[0].shape[2:]
    if set(places) == {1}:
        return Standard("GlobalAveragePool", node.operands, {})
    kernel, rests = zip(*map(divmod, sizes, places), strict=True)
    return None if any(rests) else _sliding("AveragePool", node, (*map(Slide, kernel, kernel),))


def _resize(node: Node, *, scale: Any, mode: str, align_corners: bool, **_: Any) -> Standard | None:
    x, y = node.inputs[0], node.outputs[0]
    axes = [Axis(old, new, new / old) for old, new in zip(x.shape[2:], y.shape[2:], strict=True)]
    if mode == "linear":
        convention, settings = "align_corners" if align_corners else "half_pixel", {"mode": mode}
        is_same = align_corners or scale is None or all(np.equal(scale, [a.scale for a in axes]))
    else:  # Each rounds a position in its own way, which can choose another neighbour.
        how = ("asymmetric", "floor") if mode == "nearest" else ("half_pixel", "round_prefer_ceil")
        convention, settings = how[0], {"nearest_mode": how[1]}
        assert node.body
        ours = [each.attributes["stencils"] for each in node.body.nodes if each.op is window_sum]
        is_same = ours == [tuple(each.nearest(*how) for each in axes)]
    settings["coordinate_transformation_mode"] = convention
    return Standard("Resize", [x, None, None, np.array(y.shape)], settings) if is_same else None


def _norm(op_type: str, node: Node, *statistics: Value) -> Standard | None:
    x, scale, bias, epsilon = map(node.argument, ("x", "scale", "bias", "epsilon"))
    if not isinstance(epsilon, Scalar):
        return None
    ones = np.ones(x.shape[1])
    vectors = ones if scale is None else scale, 0 * ones if bias is None else bias
    return Standard(op_type, [x, *vectors, *statistics], {"epsilon": float(epsilon.evaluate(()))})


def _batch_norm(node: Node, *, training: bool) -> Standard | None:
    """In training, ONNX's running variance is the biased one."""
    statistics = map(node.argument, ("running_mean", "running_var"))
    return None if training else _norm("BatchNormalization", node, *statistics)


def _group_norm(node: Node, *, groups: int) -> Standard | None:
    """ONNX's GroupNormalization takes the squared mean from the mean square, which cancels."""
    x = node.inputs[0]
    return _norm("InstanceNormalization", node) if x.ndim > 2 and groups == x.shape[1] else None


_FORMS: dict[str, Callable[..., Standard | None]] = {
    "Convolution": _conv,
    "Convolve": _conv,
    "ConvolutionTranspose": _conv_transpose,
    "ConvolveDataGradient": _data_gradient,
    "MaxPooling": _max_pool,
    "AveragePooling": _avg_pool,
    "AdaptiveAveragePooling": _adaptive_avg_pool,
    "Resize": _resize,
    "BatchNormalization": _batch_norm,
    "GroupNormalization": _group_norm,
}
