"""Convolutions, pools, resizing and the norms of channels: their arguments and references."""

import functools
import math

import torch
import torch.nn.functional as F  # noqa: N812

from tests.differential import formulas as f
from tests.differential.arithmetic import (
    FLOATS,
    converted,
    doubted,
    formula,
    operand_data,
    promoted,
    selection,
    with_gradient,
)
from tests.differential.noise import wide


def _images(d):
    return d.value(FLOATS, lambda x: x.ndim > 2 and all(x.shape[1:]))


def _each_axis(d, x, choices):
    return tuple(d.pick(choices) for _ in d[x].shape[2:])


def convolution(d, *, is_transposed=False):
    x = _images(d)
    channels, sizes = d[x].shape[1], d[x].shape[2:]
    groups = d.pick([1, 1, 1, channels, math.gcd(channels, 2)])
    filters = d.pick([1, 1, 2, 8]) if groups > 1 else d.size() or 1
    kernel = _each_axis(d, x, [1, 2, 3, 3] + [5] * (len(sizes) < 3))
    how = {name: _each_axis(d, x, [1, 1, 1, 2]) for name in ("stride", "dilation")}
    how["padding"] = _each_axis(d, x, [0, 1, 1, 2])
    for size, taps, stride, apart, pad in zip(sizes, kernel, *how.values(), strict=True):
        reach = (taps - 1) * apart - 2 * pad
        d.require((size - 1) * stride + reach >= 0 if is_transposed else size > reach)
    if is_transposed:
        how["output_padding"] = tuple(map(d.rng.randrange, how["stride"]))
    shape = (channels, filters) if is_transposed else (groups * filters, channels // groups)
    scale = 2.0 ** -((channels // groups * math.prod(kernel)).bit_length() // 2)
    w = d.new(shape + kernel, d[x].dtype, scale=scale if "normal" in d.fills else 1)
    return [x, w, d.optional((groups * filters,), d[x].dtype)], how | {"groups": groups}


transposed_convolution = functools.partial(convolution, is_transposed=True)


def pool(d, **choices):
    x = _images(d)
    kernel = tuple(min(d.pick([1, 2, 2, 3, 3, 5]), size) for size in d[x].shape[2:])
    how = {"kernel": kernel, "stride": d.pick([None, _each_axis(d, x, [1, 2, 3])])}
    how["padding"] = tuple(d.rng.randint(0, taps // 2) for taps in kernel)
    return [x], how | d.attributes({"ceil_mode": [False, True], **choices})


def new_size(d, **choices):
    x = _images(d)
    sizes = tuple(d.pick([1, 3, 4, size, 2 * size, -(-size // 2)]) for size in d[x].shape[2:])
    return [x], {"size": sizes} | d.attributes(choices)


def batch_statistics(d):
    x = d.value(FLOATS, lambda x: x.ndim > 1 and x.data.numel() > x.shape[1] > 0)
    channels, dtype = d[x].shape[1:2], d.float_like(x)
    vectors = [d.optional(channels, dtype) for _ in range(2)]
    if d.chance(0.5):
        return [x, *vectors], {"training": True}
    return [x, *vectors, d.shaped(channels, dtype), d.new(channels, dtype, "positive")], {}


def groups_of_channels(d):
    x = d.value(FLOATS, lambda x: x.ndim > 1 and all(x.shape))
    channels = d[x].shape[1]
    vectors = [d.optional((channels,), d.float_like(x)) for _ in range(2)]
    return [x, *vectors], {"groups": d.pick([1, channels, math.gcd(channels, 4)])}


def _multilinear(function, *operands, terms):
    """It is linear in each operand, with no negative coefficient, and sums up to `terms`."""
    dtype, noise = promoted(*operands), operands[0].noise
    inputs = operand_data([doubted(each) for each in operands], dtype)
    stored = [noise.stored(x.detach(), dtype) for x in inputs]

    # A filter's tap that meets only padding may or may not be multiplied by its zeros.
    spill = 0 * stored[1].sum() if noise.chance() else 0

    def rule(at, dy):
        def back(dy, *others):
            def linear(x):
                return function(*others[:at], x, *others[at:])

            return torch.func.vjp(linear, torch.zeros_like(stored[at]))[1](dy)[0]

        dy = doubted(operands[0].holding(noise.correctly_rounded(dy, dtype), dtype)).data
        count = terms * dy.numel() / max(stored[at].numel(), 1) + 2
        dx = noise.summed(back, [dy, *stored[:at], *stored[at + 1 :]], count, dtype)
        return noise.cotangent(dx if at else dx + spill, dtype)

    value = noise.correctly_rounded(noise.summed(function, stored, terms + 1, dtype) + spill, dtype)
    return operands[0].holding(with_gradient(value, rule, *inputs), dtype)


def _weighted(function, x, terms):
    """The second operand only tells the noise that sums of whole numbers need not be exact."""
    half = x.holding(torch.tensor(0.5, dtype=torch.float64))
    return _multilinear(lambda x, _: function(x), x, half, terms=terms)


def _in_torch(name, x, **attributes):
    return functools.partial(getattr(F, f"{name}{x.ndim - 2}d"), **attributes)


def _per_channel(vector, x):
    return f.reshape(vector, (-1, *[1] * (x.ndim - 2)))


def conv(x, w, b, name="conv", **how):
    terms = x.shape[1] // how["groups"] * math.prod(w.shape[2:])
    y = _multilinear(_in_torch(name, x, **how), x, w, terms=terms)
    return y if b is None else y + _per_channel(b, y)


conv_transpose = functools.partial(conv, name="conv_transpose")


def max_pool(x, kernel, **how):
    return selection(_in_torch("max_pool", x, kernel_size=kernel, **how), repeats=True)(x)


def avg_pool(x, kernel, **how):
    function = _in_torch("avg_pool", x, kernel_size=kernel, **how)
    return _weighted(function, x, math.prod(kernel))


def adaptive_avg_pool(x, size):
    terms = math.prod(old // new + 2 for old, new in zip(x.shape[2:], size, strict=True))
    return _weighted(_in_torch("adaptive_avg_pool", x, output_size=size), x, terms)


def resize(x, size, mode):
    if mode == "linear":
        mode = ["linear", "bilinear", "trilinear"][x.ndim - 3]
        return _weighted(lambda x: F.interpolate(x, size, mode=mode), x, 2 ** len(size))
    return selection(lambda x: F.interpolate(x, size, mode=mode), repeats=True)(x)


def _deviation_and_variance(x, axes):
    deviation = x - f.reduce_mean(x, axes, True)
    return deviation, f.reduce_mean(deviation * deviation, axes, True)


def _normalised(deviation, variance, scale, bias):
    gain = formula(torch.rsqrt)(variance + 1e-5)
    y = deviation * (gain if scale is None else gain * scale)
    return y if bias is None else y + bias


def batch_norm(x, *vectors, training=False):
    scale, bias, *running = (each and _per_channel(each, x) for each in vectors)
    y = converted(x, wide(x.dtype))
    if training:
        moments = _deviation_and_variance(y, (0, *range(2, x.ndim)))
    else:
        moments = y - running[0], converted(running[1], wide(running[1].dtype))
    return converted(_normalised(*moments, scale, bias), x.dtype)


def group_norm(x, *vectors, groups):
    parts = f.reshape(converted(x, wide(x.dtype)), (x.shape[0], groups, x.shape[1] // groups, -1))
    scale, bias = (each and f.reshape(each, (groups, -1, 1)) for each in vectors)
    y = _normalised(*_deviation_and_variance(parts, (2, 3)), scale, bias)
    return converted(f.reshape(y, x.shape), x.dtype)
