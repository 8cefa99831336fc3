"""What the ops mean that move, scatter, sort, scan and summarise whole arrays."""

import math

import numpy as np
import torch

from tests.differential import formulas as f
from tests.differential.arithmetic import (
    axes_of,
    converted,
    exact,
    floating,
    formula,
    matmul,
    reduce_sum,
    rooted,
    selection,
    with_gradient,
)
from tests.differential.noise import wide


def _numbered(x, start=1):
    return np.arange(start, start + x.data.numel()).reshape(x.shape)


def _picked(numbers, *arrays, missing=0):
    """The arrays' elements by number, counting from 1. Number 0 is `missing`."""

    def pick(*parts):
        elements = [parts[0].new_full((1,), missing), *(part.flatten() for part in parts)]
        return torch.cat(elements).take(torch.from_numpy(np.array(numbers, order="C")))

    return selection(pick, repeats=True)(*arrays)


def moved_by(function):
    """NumPy moves the elements' numbers, and torch follows."""
    return lambda x, **attributes: _picked(function(_numbered(x), **attributes), x)


def _wrapped(indices, size):
    """Those out of range become `size`."""
    at = indices.data.numpy()
    return np.where((at >= -size) & (at < size), at % size, size)


def _with_spare_slice(numbers, axis):
    return np.insert(numbers, numbers.shape[axis], 0, axis)


def take_along_axis(x, indices, axis):
    numbers, at = _with_spare_slice(_numbered(x), axis), _wrapped(indices, x.shape[axis])
    missing = math.nan if x.is_floating else 0
    return _picked(np.take_along_axis(numbers, at, axis), x, missing=missing)


def _destinations(x, indices, axis):
    """The number of the element of x that each value goes to, or 0."""
    take = np.take_along_axis if indices.ndim == x.ndim else np.take
    return take(_with_spare_slice(_numbered(x), axis), _wrapped(indices, x.shape[axis]), axis)


def _written(x, values, destinations):
    numbers = np.arange(x.data.numel() + 1)
    sources = np.broadcast_to(_numbered(values, len(numbers)), destinations.shape)
    numbers[destinations.ravel()] = sources.ravel()  # The last wins.
    return _picked(numbers[1:].reshape(x.shape), x, values)


def _sums_by(function, x, count):
    """A linear function, each of whose results and slopes is a sum of up to `count` terms."""
    if not x.is_floating:
        return x.holding(function(x.data.long()), "int64")
    terms, noise = x.data.detach(), x.noise

    @torch.enable_grad()
    def transposed(dy):
        leaf = torch.zeros_like(terms, requires_grad=True)
        return torch.autograd.grad(function(leaf), leaf, dy)[0]

    def rule(_, dy):
        dx = noise.summed(transposed, [noise.cotangent(dy, x.dtype)], count, x.dtype)
        return noise.cotangent(dx, x.dtype)

    total = noise.correctly_rounded(noise.summed(function, [terms], count, x.dtype), x.dtype)
    return x.holding(with_gradient(total, rule, x.data))


def scatter(x, indices, values, axis):
    return _written(x, values, _destinations(x, indices, axis))


def scatter_add(x, indices, values, axis):
    to = _destinations(x, indices, axis)
    sources = np.broadcast_to(_numbered(values, x.data.numel() + 1), to.shape)
    terms = _picked(np.append(_numbered(x), sources), x, values)
    to = torch.from_numpy(np.append(_numbered(x), to))

    def add_up(terms):
        return terms.new_zeros(x.data.numel() + 1).index_add(0, to, terms)[1:].reshape(x.shape)

    return converted(_sums_by(add_up, terms, int(to.bincount().max())), x.dtype)


def assign(x, y, index):
    return _written(x, y, _numbered(x)[index])


def add_through_view(x, y, index):
    return assign(x, _picked(_numbered(x)[index], x) + y, index)


def cumsum(x, axis):
    return _sums_by(lambda terms: terms.cumsum(axis), x, x.shape[axis])


def argsort(x, axis, descending=False):
    return x.holding(x.data.detach().argsort(dim=axis, descending=descending, stable=True), "int64")


def sort(x, axis):
    return take_along_axis(x, argsort(x, axis), axis)


def topk(x, k, axis, largest):
    order = f.slice_(argsort(x, axis, largest), [0], [k], [axis], [1])
    return take_along_axis(x, order, axis), order


def argmin(x, axis, keepdims):
    data = x.data.long() if x.dtype == "bool" else x.data.detach()
    return x.holding(data.argmin(axis, keepdims), "int64")


def logical(function):
    def reference(x, axis, keepdims):
        return x.holding(function(x.data != 0, axes_of(x, axis), keepdims), "bool")

    return reference


def prod(x, axis):
    factors = converted(x, wide(x.dtype) if x.is_floating else "int64")
    parts = [_picked(each, factors) for each in np.moveaxis(_numbered(x), axis, 0)]
    if x.noise.chance():  # The order decides what overflows.
        parts.reverse()
    product = math.prod(parts[1:], start=parts[0])
    return converted(product, x.dtype) if x.is_floating else product


def _wide_var(x, axis, ddof, keepdims):
    x = converted(x, wide(x.dtype) if x.is_floating else "float64")
    deviation = x - f.reduce_mean(x, axis, True)
    count = math.prod(x.shape[at] for at in axes_of(x, axis))
    variance = reduce_sum(deviation * deviation, axis, keepdims) / max(count - ddof, 0)
    return formula(torch.clone)(variance)


def var(x, **attributes):
    return converted(_wide_var(x, **attributes), floating(x))


def std(x, **attributes):
    return converted(rooted(torch.sqrt)(_wide_var(x, **attributes)), floating(x))


def logsumexp(x, axis):
    values = converted(x, wide(floating(x)))
    peak = values.holding(values.data.detach().amax(axis, True).nan_to_num(0, 0, 0))
    total = reduce_sum(formula(torch.exp)(values - peak), axis, True)
    result = selection(torch.squeeze)(formula(torch.log)(total) + peak, dim=axis)
    return converted(result, floating(x))


EINSUMS = {
    "ij,jk->ik": matmul,
    "ij,kj->ki": lambda x, y: matmul(y, f.swapped(x)),
    "ij,ik->jk": lambda x, y: matmul(f.swapped(x), y),
    "bij,bjk->kbi": lambda x, y: f.transpose(matmul(x, y), (2, 0, 1)),
    "bij,jk->bik": matmul,
    "ij,ij->i": lambda x, y: reduce_sum(x * y, 1),
    "i,j->ji": lambda x, y: f.reshape(y, (-1, 1)) * x,
}


def einsum(subscripts, x, y):
    return EINSUMS[subscripts](x, y)


def filled_like(number):
    return lambda x: x.holding(torch.full_like(x.data.detach(), number))


def arange(x, axis, step):
    return x.holding(3 + step * torch.arange(x.shape[axis]), "int64")


def _on_integers(function):
    @np.errstate(all="ignore")
    def evaluate(x, y):
        return torch.from_numpy(np.array(function(x.numpy(), y.numpy())))

    return evaluate


left_shift, right_shift = map(exact, map(_on_integers, [np.left_shift, np.right_shift]))


def _floored_quotient(x, y):
    quotient = _on_integers(np.floor_divide)(x.detach(), y.detach())
    return with_gradient(quotient, lambda _, dy: 0 * dy, *torch.broadcast_tensors(x, y))


def _remainder(x, y):
    quotient = _floored_quotient(x, y).detach()
    remainder = _on_integers(np.mod)(x.detach(), y.detach())
    operands = torch.broadcast_tensors(x, y)
    return with_gradient(remainder, lambda at, dy: -dy * quotient if at else dy, *operands)


floor_divide, mod = exact(_floored_quotient), exact(_remainder)
