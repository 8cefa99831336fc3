"""torch's views and copies. A view is read from its parent, and most pass a write back up to it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from oprt import ops
from oprt.layout import Shape
from oprt.ops.indexing import ranges_over, update, window
from oprt.torch.aten.table import converts


class Step(NamedTuple):
    """`write(parent, new)` gives the parent's contents once the view's are `new`."""

    read: Callable[[Any], Any]
    write: Callable[[Any, Any], Any] | None = None


# `view(the parent's shape, the results' shapes, *the other arguments)` gives each result's step.
View = Callable[..., Sequence[Step]]
VIEWS: dict[str, View] = {}


converts("clone", "_to_copy")(lambda x, dtype=None: x)  # Every result is cast.
converts("copy")(lambda x, source, non_blocking: source)


def _views(*names: str) -> Callable[[View], View]:
    def register(view: View) -> View:
        VIEWS.update(dict.fromkeys(names, view))
        return view

    return register


@_views("view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze", "alias")
def _reshaped(old: Shape, shapes: list[Shape], *_: Any) -> list[Step]:
    return [Step(lambda x: ops.reshape(x, shapes[0]), lambda _, new: ops.reshape(new, old))]


@_views("permute")
def _permuted(old: Shape, shapes: list[Shape], dims: Sequence[int]) -> list[Step]:
    axes = [dim % len(old) for dim in dims]
    back = [axes.index(axis) for axis in range(len(old))]
    return [Step(lambda x: ops.transpose(x, axes), lambda _, new: ops.transpose(new, back))]


@_views("transpose", "t")
def _transposed(old: Shape, shapes: list[Shape], first: int = 0, second: int = -1) -> Any:
    axes = list(range(len(old)))
    if axes:
        axes[first], axes[second] = axes[second], axes[first]
    return _permuted(old, shapes, axes)


@_views("expand")
def _expanded(old: Shape, shapes: list[Shape], *_: Any) -> list[Step]:
    return [Step(lambda x: ops.expand(x, shapes[0]))]


@_views("detach")
def _detached(old: Shape, shapes: list[Shape]) -> list[Step]:
    return [Step(ops.stop_gradient)]


def _part(old: Shape, shape: Shape, dim: int, taken: range) -> Step:
    ranges = ranges_over(old, {dim % len(old): taken})
    return Step(
        lambda x: ops.reshape(window(x, ranges=ranges), shape),
        lambda x, new: update(x, ops.reshape(new, tuple(map(len, ranges))), ranges=ranges),
    )


@_views("slice")
def _sliced(old: Shape, shapes: list[Shape], dim: int, *bounds: int | None) -> list[Step]:
    return [_part(old, shapes[0], dim, range(old[dim])[slice(*bounds)])]


@_views("select")
def _selected(old: Shape, shapes: list[Shape], dim: int, index: int) -> list[Step]:
    return [_part(old, shapes[0], dim, range(old[dim])[index:][:1])]


@_views("unbind")
def _unbound(old: Shape, shapes: list[Shape], dim: int) -> list[Step]:
    return [_part(old, shape, dim, range(at, at + 1)) for at, shape in enumerate(shapes)]


@_views("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes")
def _split(old: Shape, shapes: list[Shape], _: Any, dim: int) -> list[Step]:
    ends = itertools.accumulate(shape[dim] for shape in shapes)
    pairs = zip(shapes, ends, strict=True)
    return [_part(old, shape, dim, range(end - shape[dim], end)) for shape, end in pairs]
