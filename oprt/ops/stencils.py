"""Which elements of an axis each position of a result reads. Pools and resizing are made of these.

A stencil has `places` results, each from up to `taps` of the axis's `size` elements. Its transpose
is a stencil too, so a gradient also gathers, and needs no scatter.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from oprt.affine import Affine
from oprt.dtypes import DType
from oprt.layout import Shape, ceil_div
from oprt.ops.pointwise import maximum, reciprocal, where
from oprt.ops.views import affine_iota, size_at_launch
from oprt.sliding import Slide

MOST_UNROLLED = 16  # Taps of one formula. More are the terms of a reduction.


class Tap(NamedTuple):
    """One tap of a stencil whose places lie along `axis` of a space, or all along `own_axis`."""

    space: Shape
    axis: int
    number: int = 0
    own_axis: int | None = None

    def affine(self, start: int, per_place: int = 0, per_tap: int = 0) -> Any:
        """`start`, plus so much for each place and for each tap."""
        moves = [(per_place, self.axis), (per_tap, self.own_axis)]
        terms = [(step, Affine.along(axis, self.space)) for step, axis in moves if axis is not None]
        function = Affine.combining(start + per_tap * self.number, terms, len(self.space))
        return affine_iota(function, self.space)

    @property
    def numbers(self) -> Any:
        return self.number if self.own_axis is None else self.affine(0, per_tap=1)

    def looked_up(self, table: Any) -> Any:
        """In a table of (taps, places)."""
        kept = (self.own_axis, self.axis)
        part = table[self.number] if self.own_axis is None else table
        return part.reshape([n if axis in kept else 1 for axis, n in enumerate(self.space)])


@dataclass(frozen=True)
class Stencil:
    size: int
    places: int

    @property
    def arrays(self) -> int:
        """How many operands of a kernel it takes, unrolled."""
        return 0

    @property
    def taps(self) -> int:
        raise NotImplementedError

    def transposed(self) -> Stencil:
        raise NotImplementedError

    def position(self, tap: Tap) -> Any:
        """It is out of range where a place has no such tap."""
        raise NotImplementedError

    def weight(self, tap: Tap, dtype: DType) -> Any:
        """None stands for 1."""
        raise NotImplementedError

    def number(self, tap: Tap) -> Any:
        """Which of a window's taps it is. A transposed stencil gives the same for the same pair."""
        return tap.numbers

    def first_inside(self, tap: Tap) -> Any:
        """The number of each place's first tap that is in range."""
        return 0

    def phases(self) -> list[Stencil]:
        """Stencils whose places, interleaved, are its own, and whose positions are affine."""
        return [self]


@dataclass(frozen=True)
class _Sliding(Stencil):
    """With `counted`, a window is divided by the number of its taps that lie in that range."""

    slide: Slide
    counted: range | None = None

    def _taps_within(self, distance: Any) -> Any:
        dilation = self.slide.dilation
        return _divided(maximum(distance, 0) + (dilation - 1), dilation)[0]

    def _share(self, window: Any, dtype: DType) -> Any:
        if self.counted is None:
            return None
        kernel, stride, before, *_ = slide = self.slide
        start = window * literal_if_small(stride)
        early = size_at_launch(self.counted.start + before) - start
        late = start - size_at_launch(self.counted.stop + before - slide.extent)
        count = literal_if_small(kernel) - self._taps_within(early) - self._taps_within(late)
        return reciprocal(maximum(count, 1).astype(dtype))


class Windows(_Sliding):
    @property
    def taps(self) -> int:
        return self.slide.kernel

    def transposed(self) -> Stencil:
        return Holders(self.places, self.size, self.slide, self.counted)

    def position(self, tap: Tap) -> Any:
        return tap.affine(-self.slide.before, self.slide.stride, self.slide.dilation)

    def weight(self, tap: Tap, dtype: DType) -> Any:
        return self._share(tap.affine(0, 1), dtype)

    def first_inside(self, tap: Tap) -> Any:
        before = self.slide.before
        return before and self._taps_within(tap.affine(before, -self.slide.stride))


class Holders(_Sliding):
    """The windows that hold each element, from the last to the first."""

    @property
    def _period(self) -> int:
        """From an element's tap in one window to its tap in the next that holds it."""
        return self.slide.stride // math.gcd(self.slide.stride, self.slide.dilation)

    @property
    def taps(self) -> int:
        return 1 if self._is_global else ceil_div(self.slide.kernel, self._period)

    @property
    def _is_global(self) -> bool:
        kernel, _, before, _, dilation = self.slide
        return self.size == dilation == 1 and kernel >= before + self.places

    def transposed(self) -> Stencil:
        return Windows(self.places, self.size, self.slide, self.counted)

    def phases(self) -> list[Stencil]:
        kernel, stride, before, _, dilation = self.slide
        if dilation > 1 or not 1 < stride <= kernel or self.places % stride or self._is_global:
            return [self]
        return [
            _Phase(self.size, self.places // stride, self.slide, self.counted, before + phase)
            for phase in range(stride)
        ]

    def _located(self, tap: Tap) -> tuple[Any, Any]:
        """The window, and the element's tap in it."""
        (kernel, stride, before, _, dilation), period = self.slide, self._period
        if self._is_global:
            return tap.affine(0), tap.affine(before, 1)
        if stride == 1:
            return tap.affine(before, 1, -dilation), tap.numbers
        common = stride // period
        units, rest = _divided(tap.affine(before, 1), common)
        last, first = _divided(units, period)
        if (apart := dilation // common) > 1:  # Solves first * apart = units, modulo the period.
            first = _divided(first * pow(apart, -1, period), period)[1]
            last = _divided(units - first * apart, period)[0]
        window, number = last, first
        if tap.number or (tap.own_axis is not None and self.taps > 1):
            window = last - tap.numbers * apart
            number = first + tap.numbers * literal_if_small(period)
        if kernel % period and (tap.own_axis is not None or tap.number == self.taps - 1):
            window = where(number < literal_if_small(kernel), window, -1)
        return where(rest == 0, window, -1) if common > 1 else window, number

    def position(self, tap: Tap) -> Any:
        return self._located(tap)[0]

    def number(self, tap: Tap) -> Any:
        return self._located(tap)[1]

    def weight(self, tap: Tap, dtype: DType) -> Any:
        return self._share(self.position(tap), dtype)


@dataclass(frozen=True)
class _Phase(_Sliding):
    """As `Holders`, for the elements a stride apart from `start` in the padded axis."""

    start: int = 0

    @property
    def taps(self) -> int:
        return len(range(self.start % self.slide.stride, self.slide.kernel, self.slide.stride))

    def position(self, tap: Tap) -> Any:
        return tap.affine(self.start // self.slide.stride, 1, -1)

    def number(self, tap: Tap) -> Any:
        return self.start % self.slide.stride + tap.numbers * self.slide.stride

    def weight(self, tap: Tap, dtype: DType) -> Any:
        return self._share(self.position(tap), dtype)


def literal_if_small(number: int) -> Any:
    """A large window is likely to follow its input's size, and each literal would compile."""
    return number if number <= MOST_UNROLLED else size_at_launch(number)


def _divided(x: Any, divisor: int) -> tuple[Any, Any]:
    if divisor == 1:
        return x, 0
    if divisor.bit_count() == 1:
        return x >> divisor.bit_length() - 1, x & divisor - 1
    quotient = x // literal_if_small(divisor)
    return quotient, x - quotient * literal_if_small(divisor)
