"""The reference's arrays and primitives: float64 values, with noise at their nominal dtype.

torch's autograd joins the gradients. Each primitive wraps its own, so as to add noise there too.
"""

import functools
import math
from dataclasses import dataclass

import torch

from tests.differential.noise import Noise, rounded, wide

FLOATS = ["float16", "bfloat16", "float32", "float64"]
INTEGERS = ["int32", "int64"]


@dataclass(frozen=True, eq=False)
class Array:
    data: torch.Tensor  # float64 for any floating dtype.
    dtype: str
    noise: Noise

    @property
    def shape(self):
        return tuple(self.data.shape)

    @property
    def ndim(self):
        return self.data.ndim

    @property
    def is_floating(self):
        return self.dtype in FLOATS

    def holding(self, data, dtype=None):
        return Array(data, dtype or self.dtype, self.noise)

    def detached(self):
        return self.holding(self.data.detach())

    def __add__(self, other):
        return exact(torch.add)(self, other)

    def __sub__(self, other):
        return exact(torch.sub)(self, other)

    def __mul__(self, other):
        return exact(torch.mul)(self, other)

    def __truediv__(self, other):
        return rooted(torch.div)(self, other)


def promoted(*operands):
    """The table of docs/guide.md. No program pairs a Python float with integers alone."""
    dtypes = {x.dtype for x in operands if isinstance(x, Array)}
    if {"float16", "bfloat16"} <= dtypes:
        dtypes.add("float32")
    return max(dtypes, key=["bool", *INTEGERS, *FLOATS].index)


def floating(*operands):
    dtype = promoted(*operands)
    return dtype if dtype in FLOATS else "float32"


def first_array(operands):
    return next(x for x in operands if isinstance(x, Array))


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, value, rule, *inputs):
        context.rule = rule
        return value.clone()

    @staticmethod
    def backward(context, dy):
        wanted = enumerate(context.needs_input_grad[2:])
        return None, None, *(context.rule(at, dy) if needs else None for at, needs in wanted)


def with_gradient(value, rule, *inputs):
    """`value`, whose gradient for input number `at` is `rule(at, dy)`."""
    if any(x.requires_grad for x in inputs):
        return _WithGradient.apply(value.detach(), rule, *inputs)
    return value.detach()


def converted(x, dtype):
    """x in another dtype, to which it may or may not be rounded."""
    if x.dtype == dtype:
        return x
    if dtype not in FLOATS:
        return x.holding(x.data.to(getattr(torch, dtype)), dtype)
    value = x.data.detach().double()
    if not (x.is_floating and dtype in (wide(x.dtype), "float64")):
        value = x.noise.correctly_rounded(value, dtype)
    data = with_gradient(value, lambda _, dy: x.noise.cotangent(dy, x.dtype), x.data)
    return x.holding(data, dtype)


def cast(x, dtype):
    if dtype in INTEGERS and x.is_floating:
        limits, value = torch.iinfo(getattr(torch, dtype)), x.data.detach().nan_to_num(0)
        whole = value.clamp(limits.min, limits.max).long()
        whole = whole.masked_fill(value >= limits.max, limits.max)
        return x.holding(whole.to(getattr(torch, dtype)), dtype)
    if dtype not in FLOATS or dtype == x.dtype:
        return converted(x, dtype)
    x = converted(x, wide(dtype))  # Rounding twice is allowed, and rounding not at all is not.
    value = rounded(x.data, dtype)
    return x.holding(
        with_gradient(value, lambda _, dy: x.noise.cotangent(dy, dtype), x.data), dtype
    )


def operand_data(operands, dtype):
    def data(x):
        if isinstance(x, Array):
            return converted(x, dtype).data
        number = torch.tensor(x, dtype=getattr(torch, wide(dtype)))
        return number.double() if dtype in FLOATS else number

    return [data(x) for x in operands]


def _pointwise(function, operands, dtype, on_points, on_value, on_slope):
    """The three hooks add noise to the op's arguments, its result and its partial derivatives."""
    like, inputs = first_array(operands), operand_data(operands, dtype)
    if dtype not in FLOATS:
        return like.holding(function(*inputs), dtype)
    noise, points = like.noise, on_points([x.detach() for x in inputs])

    def rule(at, dy):
        leaves = [x.expand(dy.shape).clone() for x in points]
        slope = slope_of(lambda x: function(*leaves[:at], x, *leaves[at + 1 :]))(leaves[at])
        slope = slope.masked_fill(sum(x.isnan() for x in leaves) > 0, math.nan)
        terms = noise.cotangent(on_slope(slope, dtype) * noise.stored(dy, dtype), dtype)
        if on_value == noise.approximated:
            terms = noise.open_if_overflowing(terms, leaves[at], dy, dtype)
        return _summed_to(terms, inputs[at].shape, dtype, noise)

    return like.holding(with_gradient(on_value(function(*points), dtype), rule, *inputs), dtype)


def slope_of(function):
    def slope(x, **attributes):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(function(x, **attributes).sum(), x)[0]

    return slope


def _summed_to(terms, shape, dtype, noise):
    if terms.shape == shape:
        return terms
    count = terms.numel() / max(math.prod(shape), 1)
    return noise.cotangent(
        noise.summed(lambda x: x.sum_to_size(shape), [terms], count, dtype), dtype
    )


def exact(function):
    """A pointwise op that is correctly rounded."""

    def reference(*operands, **attributes):
        noise, bound = first_array(operands).noise, functools.partial(function, **attributes)
        hooks = list, noise.correctly_rounded, noise.stored
        return _pointwise(bound, operands, promoted(*operands), *hooks)

    return reference


def rooted(function):
    """A division or a root. It is exact, but in 16 bits only if it reaches a step function."""

    def reference(*operands):
        noise, dtype = first_array(operands).noise, floating(*operands)
        is_quick = noise.may_approximate and dtype != wide(dtype)

        def on_value(y, dtype):
            y = noise.approximated(y, "float32") if is_quick else y
            return noise.correctly_rounded(y, dtype)

        def on_points(points):
            return [noise.with_any_zero(x) for x in points]

        return _pointwise(function, operands, dtype, on_points, on_value, noise.approximated)

    return reference


def formula(function):
    """A pointwise op within the accuracy rule, which allows an error in x and one in f(x)."""

    def reference(*operands, **attributes):
        noise, dtype = first_array(operands).noise, floating(*operands)

        def on_points(points):
            return [noise.with_any_zero(noise.approximated(points[0], dtype)), *points[1:]]

        bound = functools.partial(function, **attributes)
        return _pointwise(bound, operands, dtype, on_points, noise.approximated, noise.approximated)

    return reference


def comparison(function):
    def reference(*operands):
        dtype = promoted(*operands)
        data = operand_data(operands, dtype)
        if dtype in FLOATS:  # A number is rounded to the array's dtype.
            pairs = zip(operands, data, strict=True)
            data = [each if isinstance(x, Array) else rounded(each, dtype) for x, each in pairs]
        return first_array(operands).holding(function(*data), "bool")

    return reference


def selection(function, repeats=False):
    """An op whose results are among its inputs' elements. If it repeats one, its gradient sums."""

    def reference(*arrays, **attributes):
        like, dtype = arrays[0], promoted(*arrays)
        inputs = operand_data(arrays, dtype)
        leaves = [x.detach().requires_grad_(x.requires_grad) for x in inputs]
        value, noise = function(*leaves, **attributes), like.noise

        def rule(at, dy):
            @torch.enable_grad()
            def back(dy):
                return torch.autograd.grad((value * dy).sum(), leaves[at], retain_graph=True)[0]

            dy, count = noise.stored(dy, dtype), dy.numel() / max(leaves[at].numel(), 1) + 2
            dx = noise.summed(back, [dy], count, dtype) if repeats else back(dy)
            return noise.cotangent(dx, dtype)

        return like.holding(with_gradient(value, rule, *inputs), dtype)

    return reference


def axes_of(x, axis):
    return tuple(range(x.ndim)) if axis is None else (axis,) if isinstance(axis, int) else axis


def reduce_sum(x, axis=None, keepdims=False):
    axes, noise = axes_of(x, axis), x.noise

    def add_up(terms, keepdims=keepdims):
        return terms.sum(axes, keepdims) if axes else terms + 0

    if not x.is_floating:
        return x.holding(add_up(x.data.long()), "int64")
    terms, count = x.data.detach(), math.prod(x.shape[at] for at in axes)
    total = noise.correctly_rounded(noise.summed(add_up, [terms], count, x.dtype), x.dtype)

    def rule(_, dy):
        return noise.cotangent(dy, x.dtype).reshape(add_up(terms, True).shape).expand(x.shape)

    return x.holding(with_gradient(total, rule, x.data))


def matmul(a, b, dtype=None):
    if b.ndim == 1:
        return selection(lambda y: y[..., 0])(matmul(a, selection(lambda b: b[:, None])(b), dtype))
    if a.ndim == 1:
        return selection(lambda y: y[..., 0, :])(matmul(selection(lambda a: a[None])(a), b, dtype))
    common, noise = promoted(a, b), a.noise
    inputs, dtype = operand_data([a, b], common), dtype or common
    if common not in FLOATS:
        return a.holding((inputs[0].long() @ inputs[1].long()).to(getattr(torch, dtype)), dtype)
    left, right = (noise.stored(x.detach(), common) for x in inputs)

    def product(a, b):
        return noise.summed(torch.matmul, [a, b], a.shape[-1], common)

    def rule(at, dy):
        dy = noise.correctly_rounded(dy, common)
        terms = product(left.mT, dy) if at else product(dy, right.mT)
        return _summed_to(noise.cotangent(terms, common), inputs[at].shape, common, noise)

    value = noise.correctly_rounded(product(left, right), dtype)
    return a.holding(with_gradient(value, rule, *inputs), dtype)


def doubted(x):
    """Leaves open what becomes of infinities and NaN, where a route may skip them or multiply."""
    if x.is_floating and x.noise.chance():
        return exact(lambda x: x.nan_to_num(0, 0, 0))(x)
    return x
