"""The geometry of sliding windows, which convolutions and pools share."""

from typing import Any, NamedTuple

from oprt.errors import ArgumentValueError
from oprt.layout import Shape, as_integers


class Slide(NamedTuple):
    """How a window moves along one axis, which has `before` and `after` elements of padding."""

    kernel: int
    stride: int = 1
    before: int = 0
    after: int = 0
    dilation: int = 1

    @property
    def extent(self) -> int:
        """From a window's first element to its last."""
        return (self.kernel - 1) * self.dilation + 1

    @property
    def corners(self) -> tuple[int, int]:
        """The range in which windows start, from the axis's first element and from its last."""
        return -self.before, self.after - (self.extent - 1)

    @property
    def mirrored(self) -> "Slide":
        """At a stride of 1, the slide of the convolution that is its gradient for the data."""
        reach = self.extent - 1
        return self._replace(before=reach - self.before, after=reach - self.after)

    def padded(self, size: int) -> int:
        return self.before + size + self.after

    def places(self, size: int) -> int:
        """How many windows fit along an axis of this size."""
        return (self.padded(size) - self.extent) // self.stride + 1

    def same(self, size: int) -> "Slide":
        """Padded so that a window starts at every `stride`. An odd element goes after."""
        total = max(self.extent - 1 - (size - 1) % self.stride, 0)
        return self._replace(before=total // 2, after=total - total // 2)

    def fitted(self, size: int, places: int) -> "Slide":
        """With an `after` that gives so many windows. Libraries like it to equal `before`."""
        if (even := self._replace(after=self.before)).places(size) == places:
            return even
        needed = (places - 1) * self.stride + self.extent - self.before - size
        return self._replace(after=max(needed, 0))


Slides = tuple[Slide, ...]  # One for each axis after the batch's and the channels'.


def slides_for(kernel: Shape, stride: Any, padding: Any, dilation: Any) -> Slides:
    """From a user's arguments. Each is one integer, or one for each axis.

    `padding` may also be "valid", "same", or a pair for each axis.
    """
    rank = len(kernel)
    strides, dilations = per_axis(stride, rank, "stride"), per_axis(dilation, rank, "dilation")
    sizes = zip(kernel, strides, dilations, strict=True)
    slides = [Slide(taps, step, dilation=apart) for taps, step, apart in sizes]
    pairs = _padding(padding, slides)
    return tuple(s._replace(before=a, after=b) for s, (a, b) in zip(slides, pairs, strict=True))


def arguments_of(slides: Slides) -> dict[str, Any]:
    """The reverse of `slides_for`."""
    _, stride, before, after, dilation = zip(*slides, strict=True)
    return {"stride": stride, "padding": (*zip(before, after, strict=True),), "dilation": dilation}


def per_axis(values: Any, rank: int, name: str, *, least: int = 1) -> Shape:
    given = as_integers(values, name)
    if len(given) not in (1, rank) or min(given) < least:
        raise ArgumentValueError(
            f"{name} is one integer or {rank}, of at least {least}, got {values!r}."
        )
    return given * (rank // len(given))


def _padding(padding: Any, slides: list[Slide]) -> list[Shape]:
    if isinstance(padding, str):
        if padding == "valid":
            return [(0, 0)] * len(slides)
        if padding == "same" and all(each.stride == 1 for each in slides):
            return [(each.before, each.after) for each in (slide.same(1) for slide in slides)]
        raise ArgumentValueError(
            f'padding is integers, "valid", or with a stride of 1 "same", got {padding!r}.'
        )
    if isinstance(padding, list | tuple) and len(padding) == len(slides):
        return [per_axis(each, 2, "an axis's padding", least=0) for each in padding]
    if len(slides) == 1 and len(both := as_integers(padding, "padding")) == 2:
        raise ArgumentValueError(f"padding {both} is for two axes. For one, use [{both}].")
    return [(each, each) for each in per_axis(padding, len(slides), "padding", least=0)]


def channels_last_order(rank: int) -> Shape:
    """The axes of (N, C, ...), outermost first."""
    return 0, *range(2, rank), 1


def places_in(sizes: Shape, slides: Slides) -> Shape:
    return tuple(slide.places(size) for size, slide in zip(sizes, slides, strict=True))


def fitted(slides: Slides, sizes: Shape, places: Shape) -> Slides:
    return tuple(map(Slide.fitted, slides, sizes, places))
