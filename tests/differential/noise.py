"""The errors that a correct implementation may make, drawn at random.

oprt may round a 16-bit intermediate or keep it in float32, fuse a multiply with an add, and sum in
any order. Each noisy run of the reference makes such choices, and their spread is the tolerance.
"""

import math

import numpy as np
import torch

# The accuracy rule of docs/guide.md: a formula's error in units of eps, and its absolute floor.
FORMULA_ULPS = {"float16": 1, "bfloat16": 1, "float32": 8, "float64": 8}
FLOOR = {"float16": 6e-8, "bfloat16": 1e-35, "float32": 1e-35, "float64": 1e-300}
EPS = {name: torch.finfo(getattr(torch, name)).eps for name in FLOOR}


def wide(dtype):
    """The dtype that arithmetic is done in."""
    return "float32" if dtype in ("float16", "bfloat16") else dtype


def rounded(x, dtype):
    return x if dtype == "float64" else x.to(getattr(torch, dtype)).double()


def finite_magnitude(x):
    return x.nan_to_num(0, 0, 0).abs()


def are_whole(*arrays):
    return all(not x.frac().nan_to_num(0).any() for x in arrays)


class Noise:
    """The choices of one run. Run 0 makes no error."""

    def __init__(self, run):
        self._is_on = run > 0
        self._rng = np.random.default_rng(run)
        # Runs that only round find the ties and the exact zeros that jitter would miss.
        self._jitter_rate, self._rounding_rate = (0, 1, 1, 0.6)[run % 4], (1, 0, 0.5)[run % 3]
        self.may_approximate = True  # False where the value reaches a step function.

    def chance(self, rate=0.5):
        return self._is_on and self._rng.random() < rate

    def _jittered(self, x, reach, key):
        """x, moved by up to `reach`. Errors may be alike, and then no sum averages them away."""
        multiplier, offset = self._rng.integers(2**63, size=2).tolist()
        if self.chance():
            bits = torch.from_numpy(self._rng.integers(-(2**63), 2**63, x.shape))
        else:  # A hash, so that equal keys get equal errors. Sometimes all do.
            bits = key.view(torch.int64) * (multiplier * self.chance(0.8)) + (2 * offset - 2**63)
        share = bits.double().mul_(2**-62).clamp_(-1, 1)  # Half are at the ends of the range.
        return x + (share * reach).nan_to_num_(0, 0, 0)

    def stored(self, x, dtype):
        """Rounded to its dtype, or kept in the wide one. Either can overflow or underflow."""
        if not self._is_on:
            return x
        return rounded(x, dtype if self.chance(self._rounding_rate) else wide(dtype))

    def _perturbed(self, x, dtype, ulps, spare):
        """With an error of some ulps, except at the elements that `spare` picks."""
        if self.chance(self._jitter_rate):
            reach = x.abs().mul_(ulps * EPS[dtype]).add_(FLOOR[dtype])
            x = self._jittered(x, reach.masked_fill_(spare(x), 0), x)
        return self.stored(x, dtype)

    def correctly_rounded(self, x, dtype):
        """The result of an exact op, which has no error where its dtype can hold it."""
        # Every number here is a float64, so only a shorter one is known to be exact.
        grid = "float32" if dtype == "float64" else dtype
        return self._perturbed(x, dtype, 1, spare=lambda x: rounded(x, grid) == x)

    def approximated(self, x, dtype):
        return self._perturbed(x, dtype, FORMULA_ULPS[dtype], spare=lambda x: x == 0)

    def cotangent(self, x, dtype):
        """Cotangents are added up in any order, so even an exact one may meet a rounding."""
        return self._perturbed(x, dtype, 1, spare=lambda x: x == 0)

    def displaced(self, x, reach):
        """With an absolute error. An infinite reach leaves x open."""
        if not self.chance(self._jitter_rate):
            return x
        return self._jittered(x, reach, x).masked_fill(reach.isinf(), math.nan)

    def open_if_overflowing(self, gradient, x, dy, dtype):
        """A gated activation's gradient forms dy * x, at any x where its gate still moves."""
        product = rounded(4 * finite_magnitude(dy) * finite_magnitude(x).clamp(1, 1e3), wide(dtype))
        return gradient.masked_fill(product.isinf(), math.nan) if self.chance() else gradient

    def with_any_zero(self, x):
        """No op promises the sign of a zero, and 1 / x shows it."""
        return torch.where(x == 0, -x, x) if self.chance() else x

    def summed(self, function, operands, count, dtype):
        """`function(*operands)`, whose elements are sums of `count` terms."""
        total, dtype = function(*operands), wide(dtype)
        if not self.chance(0.8):
            return total
        magnitude = function(*map(finite_magnitude, operands))
        reach = magnitude * (EPS[dtype] * (2 + math.sqrt(count)) * (count > 1))
        if are_whole(*operands):
            reach = reach.masked_fill(magnitude * EPS[dtype] < 1, 0)
        may_overflow = rounded(magnitude, dtype).isinf()
        return self._jittered(total, reach, magnitude).masked_fill(may_overflow, math.nan)
