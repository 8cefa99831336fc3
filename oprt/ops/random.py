"""Random numbers. Each is a pure function of a key and of its position, so none need be stored."""

import enum
import functools
import math
from typing import Any, NoReturn

import numpy as np

from oprt.dtypes import DType, as_dtype
from oprt.errors import ArgumentTypeError, ArgumentValueError, Unsupported
from oprt.graph.ir import Value
from oprt.graph.op import Composite
from oprt.graph.primitives import Pointwise, Typing
from oprt.graph.tracing import as_value, require
from oprt.layout import Shape, broadcasts_to, checked_axes, checked_shape, resized
from oprt.ops.define import builtin, internal
from oprt.ops.pointwise import identity, log, log1p, round, where
from oprt.ops.searching import argmax
from oprt.ops.views import iota
from oprt.ops.widening import floating

SIGNIFICAND_BITS = {DType.bfloat16: 8, DType.float16: 11, DType.float32: 24, DType.float64: 53}
DROPOUT_BITS = 16  # So that one call of Philox serves all eight elements of a thread's pack.


class Stream(enum.IntEnum):
    """A counter's third word. It keeps a key's samples apart from the keys split from it."""

    SAMPLES = 0
    KEYS = 1


def philox(counter: list[Any], key0: Any, key1: Any) -> list[Any]:
    """Philox4x32-10, as in philox.cuh, on 32-bit words that are held in 64 bits."""
    w0, w1, w2, w3 = counter
    for _ in range(10):
        a, b = w0 * 0xD2511F53, w2 * 0xCD9E8D57
        words = b >> 32 ^ w1 ^ key0, b, a >> 32 ^ w3 ^ key1, a
        w0, w1, w2, w3 = (word & 0xFFFFFFFF for word in words)
        key0, key1 = (key0 + 0x9E3779B9) & 0xFFFFFFFF, (key1 + 0xBB67AE85) & 0xFFFFFFFF
    return [w0, w1, w2, w3]


def _bits_on_host(bits: int, stream: int, key0: Any, key1: Any, position: Any) -> Any:
    width = 16 if bits <= 16 else 32 if bits <= 32 else 64
    count, slot = np.divmod(position, 128 // width)
    keys = [word.astype(np.uint32).astype(np.uint64) for word in (key0, key1)]

    def slots(count: Any) -> Any:
        count = count.astype(np.uint64)
        words = philox([count & 0xFFFFFFFF, count >> 32, int(stream), 0], *keys)
        return np.stack(words, -1).astype("<u4").view(f"<u{width // 8}")

    first, last = count.min(), count.max()
    if key0.size == key1.size == 1 and last - first < count.size:  # Neighbours share a counter.
        drawn = slots(np.arange(first, last + 1)).ravel()[position - first * (128 // width)]
    else:
        each = slots(count)
        drawn = np.take_along_axis(each, np.broadcast_to(slot, each.shape[:-1])[..., None], -1)
        drawn = drawn[..., 0]
    return (drawn >> (width - bits)).astype(np.int64 if bits > 32 else np.int32)


@functools.cache
def _generator(bits: int, stream: Stream = Stream.SAMPLES) -> Pointwise:
    """The primitive that gives so many bits for each position, as `random_bits` in philox.cuh."""

    def typing(key0: Value, key1: Value, position: Value) -> Typing:
        dtype = DType.int64 if bits > 32 else DType.int32
        return Typing((DType.int32, DType.int32, position.dtype), dtype)

    on_host = functools.partial(_bits_on_host, bits, stream)
    cuda = f"{{dtype}}(random_bits<{bits}, {stream}>({{}}, {{}}, {{}}))"
    traits: dict[str, Any] = {"cuda": cuda, "instructions": 50, "onnx": _refuse_export}
    return Pointwise("Philox", typing, on_host, "Random bits.", **traits)


def _refuse_export(*_: Value) -> NoReturn:
    raise Unsupported("ONNX has no random numbers with a key. Draw them outside, as an input.")


def words_and_positions(key: Value, shape: Shape) -> tuple[Any, Any, Any]:
    if key.shape != (2,) or key.dtype not in (DType.int32, DType.int64):
        way_out = "Make one with oprt.random.key(seed)."
        if key.shape[-1:] == (2,) and not key.dtype.is_floating:
            way_out = "Index one of these keys, or vmap over them."
        raise ArgumentTypeError(
            f"a key is two integers, got {key.dtype}{list(key.shape)}. {way_out}"
        )
    return key[0], key[1], iota(math.prod(shape)).reshape(shape)


def _random_bits(key: Value, shape: Shape, bits: int, dtype: DType) -> Any:
    """Whole numbers from 0 to 2**bits - 1."""
    return _generator(bits)(*words_and_positions(key, shape)).astype(dtype)


def _unit_interval(key: Value, shape: Shape, dtype: DType) -> Any:
    """In [0, 1), on the finest even grid that `dtype` holds, and in the type it is computed in."""
    bits = SIGNIFICAND_BITS[dtype]
    return _random_bits(key, shape, bits, dtype.computed_in) * 2.0**-bits


def _floating(dtype: Any) -> DType:
    if not (result := as_dtype(dtype)).is_floating:
        raise ArgumentTypeError(f"dtype must be a floating one, got {result}.")
    return result


def _shape_for(shape: Any, **parameters: Shape) -> Shape:
    result = checked_shape(shape)
    for name, own in parameters.items():
        if not broadcasts_to(own, result):
            raise ArgumentValueError(f"{name} of shape {own} must broadcast to the shape {result}.")
    return result


@internal(Composite, "SeededKey")
def seeded_key(seed: Value) -> Any:
    if seed.shape or seed.dtype not in (DType.int32, DType.int64):
        raise ArgumentTypeError(f"a seed is one integer, got {seed.dtype}{list(seed.shape)}.")
    return (seed.astype(DType.int64) >> 32 * iota(2)).astype(DType.int32)


@internal(Composite, "SplitKey")
def split_key(key: Value, *, n: int) -> Any:
    return _generator(32, Stream.KEYS)(*words_and_positions(key, checked_shape((n, 2))))


@internal(Composite, "SampleUniform")
def sample_uniform(key: Value, *, shape: Any, dtype: Any, minval: float, maxval: float) -> Any:
    dtype = _floating(dtype)
    low, high = (_in_full_precision(limit) for limit in (minval, maxval))
    shape = _shape_for(shape, minval=low.shape, maxval=high.shape)
    require(low <= high, "minval must not exceed maxval, got {} and {}.", low, high)
    widest = float(np.finfo(dtype.computed_in.numpy).max)
    require(high - low <= widest, "the range from {} to {} overflows. Narrow it.", low, high)
    # The identity keeps a GPU from contracting these, which would give other bits than the CPU's.
    return (identity(_unit_interval(key, shape, dtype) * (high - low)) + low).astype(dtype)


def _in_full_precision(parameter: Any) -> Any:
    is_half = parameter.dtype.is_half
    return parameter.astype(DType.float32) if is_half else parameter


def _normal_quantile_on_host(p: Any) -> Any:
    import scipy.special  # Slow to import, so only when it is needed.

    return scipy.special.ndtri(p)


_normal_quantile = Pointwise(
    "NormalQuantile",
    lambda p: Typing((p.dtype,), p.dtype),
    _normal_quantile_on_host,
    "The inverse of the normal distribution function.",
    cuda="normcdfinv({})",
    has_branches=True,
)


@internal(Composite, "SampleNormal")
def sample_normal(key: Value, *, shape: Any, dtype: Any) -> Any:
    wide = (dtype := _floating(dtype)).computed_in
    bits = SIGNIFICAND_BITS[wide] - 1  # One is left for the half, which keeps p from 0 and from 1.
    p = (_random_bits(key, checked_shape(shape), bits, wide) + 0.5) * 2.0**-bits
    return _normal_quantile(p).astype(dtype)


@internal(Composite, "SampleBernoulli")
def sample_bernoulli(key: Value, *, p: float, shape: Any) -> Any:
    chance = _in_full_precision(p)
    require((chance >= 0) & (chance <= 1), "p must be in [0, 1], got {}.", chance)
    shape = _shape_for(chance.shape if shape is None else shape, p=chance.shape)
    return _unit_interval(key, shape, DType.float32) < chance


@internal(Composite, "SampleCategorical")
def sample_categorical(key: Value, logits: Value, *, axis: int, shape: Any) -> Any:
    """The largest of the logits, after each has had Gumbel noise added."""
    (axis,) = checked_axes(axis, logits.ndim)
    batch, classes = resized(logits.shape, axis), logits.shape[axis]
    if not classes:
        raise ArgumentValueError(f"logits of shape {logits.shape} have no classes on axis {axis}.")
    shape = _shape_for(batch if shape is None else shape, **{"the logits' batch": batch})
    axis += len(shape) - len(batch)
    noise_shape = (*shape[:axis], classes, *shape[axis:])
    # The draws that win are the least, where floats are finest. So a rare class keeps its chance.
    p = (_random_bits(key, noise_shape, 31, DType.float32) + 0.5) * (2.0**-31 * (1 - 2.0**-24))
    return argmax(logits - log(-log1p(-p)), axis)


_is_kept = Pointwise(
    "IsKept",
    lambda key0, key1, position, threshold: Typing(
        (DType.int32, DType.int32, position.dtype, DType.int32), DType.bool_
    ),
    lambda *xs: _bits_on_host(DROPOUT_BITS, Stream.SAMPLES, *xs[:3]) >= xs[3],
    "Whether a position's random bits reach the threshold.",
    cuda=f"random_bits_reach<{DROPOUT_BITS}, {Stream.SAMPLES}>({{}}, {{}}, {{}}, {{}})",
    instructions=50,
    onnx=_refuse_export,
)


@internal(Composite, "DropoutAt")
def dropout_at(x: Value, key0: Value, key1: Value, position: Value, *, rate: float) -> Any:
    """One pointwise node, so that the backward pass has no mask to share with the forward one."""
    share = _in_full_precision(rate)
    threshold = round(share * 2.0**DROPOUT_BITS).astype(DType.int32)
    is_kept = _is_kept(key0, key1, position, threshold)
    scale = 1 / where(share < 1, 1 - share, 1)
    return where(is_kept, x * scale, 0).astype(x.dtype)


@builtin(Composite, "Dropout")
def dropout(x: Value, key: Value, *, rate: float) -> Any:
    """0 with probability `rate`, rounded to a multiple of 2**-16, and otherwise x / (1 - rate)."""
    require((rate >= 0) & (rate <= 1), "rate must be in [0, 1], got {}.", rate)
    _shape_for(x.shape, rate=as_value(rate).shape)
    return dropout_at(floating(x), *words_and_positions(key, x.shape), rate=rate)


dropout.define_gradient(lambda x, key, dy, *, rate: (dropout(dy, key, rate=rate), None))
