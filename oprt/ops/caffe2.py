"""Caffe2's ops for images, with its attributes and defaults. They are found by name alone."""

import functools
import inspect
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, Literal

from oprt.errors import ArgumentTypeError, ArgumentValueError
from oprt.graph.ir import Value
from oprt.graph.op import Composite
from oprt.layout import Shape, checked_axes
from oprt.ops.channel_norms import all_but_channels, batch_norm, norm_with_moments
from oprt.ops.convolution import conv
from oprt.ops.cross_entropy import softmax_cross_entropy
from oprt.ops.define import builtin
from oprt.ops.matmul import as_matrix
from oprt.ops.norms import softmax
from oprt.ops.pointwise import rsqrt, stop_gradient, where
from oprt.ops.pooling import avg_pool, max_pool, spatial_sizes
from oprt.ops.views import channels_first, channels_last
from oprt.ops.widening import floating, floating_dtype, wide
from oprt.sliding import Slide, per_axis

Order = Literal["NCHW", "NHWC"]
Window = Mapping[str, Any]

# Each is given as `stride`, as `strides`, or as `stride_h` and `stride_w`.
SIDES = {"kernel": "hw", "stride": "hw", "dilation": "hw", "pad": "tlbr"}
NOT_SET, VALID, SAME, AS_CAFFE = range(4)  # The values of `legacy_pad`.


def _with_a_window(function: Callable[..., Any]) -> Callable[..., Any]:
    """Spell out the attributes that it takes as `**window`."""
    *own, _ = inspect.signature(function).parameters.values()
    names = [
        name + ending
        for name, sides in SIDES.items()
        for ending in ("", "s", *(f"_{side}" for side in sides))
    ]
    kind = inspect.Parameter.KEYWORD_ONLY
    more = [inspect.Parameter(name, kind, default=None) for name in names]
    more.append(inspect.Parameter("legacy_pad", kind, default=NOT_SET))
    function.__signature__ = inspect.Signature(own + more)  # type: ignore[attr-defined]
    return function


def _read(window: Window, name: str, count: int, default: Any) -> Any:
    """One of the SIDES, in whichever way it is given."""
    apart = {f"{name}_{side}": window[f"{name}_{side}"] for side in SIDES[name]}
    ways = {name: window[name], f"{name}s": window[f"{name}s"]}
    if any(each is not None for each in apart.values()):
        if None in apart.values():
            raise ArgumentTypeError(f"give all of {', '.join(apart)}, or none.")
        ways[", ".join(apart)] = tuple(apart.values())
    given = {way: each for way, each in ways.items() if each is not None}
    if len(given) > 1:
        raise ArgumentTypeError(f"got both {' and '.join(given)}.")
    way, values = given.popitem() if given else (name, default)
    return values if values is None else per_axis(values, count, way, least=int(name != "pad"))


def _geometry(window: Window, sizes: Shape, kernel: Shape) -> dict[str, Any]:
    """`stride`, `dilation` and `padding`, as oprt's own ops take them."""
    rank, legacy = len(sizes), window["legacy_pad"]
    stride, dilation = (_read(window, name, rank, 1) for name in ("stride", "dilation"))
    pads = _read(window, "pad", 2 * rank, 0)
    if legacy not in (NOT_SET, VALID, SAME, AS_CAFFE) or (legacy in (VALID, SAME) and any(pads)):
        raise ArgumentValueError(
            f"legacy_pad is 0 to 3, and VALID and SAME take no pads, got {legacy} and {pads}."
        )
    slides = map(Slide, kernel, stride, pads[:rank], pads[rank:], dilation)
    padding = [_padding(slide, size, legacy) for slide, size in zip(slides, sizes, strict=True)]
    return {"stride": stride, "dilation": dilation, "padding": padding}


def _padding(slide: Slide, size: int, legacy: int) -> tuple[int, int]:
    if legacy == SAME:
        slide = slide.same(size)
    return slide.before, slide.before if legacy == AS_CAFFE else slide.after


def _channels_first(x: Value, order: str) -> Any:
    return channels_first(x) if order == "NHWC" and x.ndim > 2 else x


def _in_order(y: Value, order: str) -> Any:
    return channels_last(y) if order == "NHWC" else y


@builtin(Composite, "Conv")
@_with_a_window
def _conv(
    x: Value,
    w: Value,
    b: Value | None = None,
    *,
    group: int = 1,
    order: Order = "NCHW",
    **window: Any,
) -> Any:
    """`conv`, with Caffe2's attributes. Under NHWC, the filters have their channels last too."""
    if w.ndim != x.ndim:
        raise ArgumentValueError(f"x {x.shape} and w {w.shape} must have the same rank.")
    x, w = _channels_first(x, order), _channels_first(w, order)
    sizes, kernel = spatial_sizes(x), w.shape[2:]
    if (named := _read(window, "kernel", len(sizes), kernel)) != kernel:
        raise ArgumentValueError(f"the filters' kernel {kernel} must match `kernel`, got {named}.")
    if window["legacy_pad"] == AS_CAFFE:
        raise ArgumentValueError("legacy_pad=3 is only for pools.")
    return _in_order(conv(x, w, b, groups=group, **_geometry(window, sizes, kernel)), order)


def _pooled(pool: Any, x: Value, is_global: int, order: str, window: Window) -> Any:
    x = _channels_first(x, order)
    sizes = spatial_sizes(x)
    kernel = sizes if is_global else _read(window, "kernel", len(sizes), None)
    if kernel is None:
        raise ArgumentTypeError("needs kernel, or global_pooling=1.")
    how = _geometry(window, sizes, kernel)
    if set(how.pop("dilation")) != {1}:
        raise ArgumentValueError("Caffe2's pools take no dilation.")
    if is_global and (set(how["stride"]) != {1} or any(map(any, how["padding"]))):
        raise ArgumentValueError("global_pooling takes no stride and no padding.")
    return _in_order(pool(x, kernel, ceil_mode=window["legacy_pad"] == AS_CAFFE, **how), order)


@builtin(Composite, "MaxPool")
@_with_a_window
def _max_pool(x: Value, *, global_pooling: int = 0, order: Order = "NCHW", **window: Any) -> Any:
    """`max_pool`, with Caffe2's attributes. The stride defaults to 1."""
    return _pooled(max_pool, x, global_pooling, order, window)


@builtin(Composite, "AveragePool")
@_with_a_window
def _average_pool(
    x: Value,
    *,
    count_include_pad: int = 0,
    global_pooling: int = 0,
    order: Order = "NCHW",
    **window: Any,
) -> Any:
    """`avg_pool`, with Caffe2's attributes. The stride defaults to 1, and pads do not count."""
    pool = functools.partial(avg_pool, count_include_pad=bool(count_include_pad))
    return _pooled(pool, x, global_pooling, order, window)


@builtin(Composite, "SpatialBN")
def _spatial_bn(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    var: Value,
    *,
    is_test: int = 0,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    order: Order = "NCHW",
) -> Any:
    """`batch_norm`, whose `momentum` is the share that the running mean and var keep.

    Unless `is_test`, y is followed by those two, the batch's mean, and its 1 / sqrt(var + epsilon).
    """
    x = _channels_first(x, order)
    norm = functools.partial(batch_norm, x, scale, bias, mean, var, epsilon=epsilon)
    if is_test:
        return _in_order(norm(), order)
    y, *running = norm(training=True, momentum=1 - momentum)
    _, centre, variance = norm_with_moments(x, None, None, epsilon, all_but_channels(x))
    saved = (
        stop_gradient(each).reshape(mean.shape) for each in (centre, rsqrt(variance + epsilon))
    )
    return _in_order(y, order), *running, *saved


@builtin(Composite, "Flatten")
def _flatten(x: Value, *, axis: int = 1) -> Any:
    """A matrix, whose rows have the axes from `axis` on."""
    return as_matrix(x, axis if axis == x.ndim else checked_axes(axis, x.ndim)[0])


@builtin(Composite, "SoftmaxWithLoss")
def _softmax_with_loss(
    logits: Value,
    labels: Value,
    weights: Value | None = None,
    *,
    axis: int = 1,
    scale: float = 1.0,
    label_prob: int = 0,
) -> Any:
    """The softmax over all the axes from `axis` on, and `scale` times the mean cross-entropy.

    `labels` has a class for each row, or with `label_prob` probabilities. Rows may have `weights`.
    Only the logits get a gradient.
    """
    rows = as_matrix(logits, checked_axes(axis, logits.ndim)[0])
    wanted = rows.shape if label_prob else rows.shape[:1]
    for name, given, shape in ("labels", labels, wanted), ("weights", weights, rows.shape[:1]):
        if given is not None and given.size != math.prod(shape):
            raise ArgumentValueError(
                f"logits {logits.shape} need {name} {shape}, got {given.shape}."
            )
    labels = stop_gradient(floating(labels)) if label_prob else labels
    losses = softmax_cross_entropy(wide(rows), labels.reshape(wanted))
    if weights is None:
        loss = losses.mean() if len(rows) else losses.sum()
    else:
        weights = stop_gradient(wide(weights)).reshape(len(rows))
        total = weights.sum()
        loss = (losses * weights).sum() * where(total == 0, 0, 1 / total)
    return softmax(rows).reshape(logits.shape), (loss * scale).astype(floating_dtype(logits))


@builtin(Composite, "Sum")
def _sum(*terms: Value) -> Any:
    """The sum of its inputs."""
    return functools.reduce(operator.add, terms)


@builtin(Composite, "WeightedSum")
def _weighted_sum(*terms_and_weights: Value) -> Any:
    """x0 * w0 + x1 * w1 + ..., for inputs in that order. Each weight has one element."""
    terms, weights = terms_and_weights[::2], terms_and_weights[1::2]
    if len(terms) != len(weights) or any(w.size != 1 for w in weights):
        shapes = ", ".join(str(each.shape) for each in terms_and_weights)
        raise ArgumentValueError(f"needs a weight of one element after each array, got {shapes}.")
    products = (wide(x) * w.reshape(()) for x, w in zip(terms, weights, strict=True))
    return functools.reduce(operator.add, products).astype(floating_dtype(terms[0]))
