"""The rules for the arrays that a function writes through `mutates`."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from oprt.arrays.devices import CPU
from oprt.arrays.lookup import library_of
from oprt.arrays.tensor import Tensor
from oprt.dtypes import DType
from oprt.errors import ArgumentValueError
from oprt.layout import extent, may_overlap_itself
from oprt.runtime.overlap import share_memory
from oprt.specs import ArraySpec

Targets = Mapping[int, str]  # The name of each, by its position from the end of a call's arrays.


def memory_of(array: Any, view: Tensor) -> tuple[int, ArraySpec]:
    """Its own bytes, even where the view is of a converted copy."""
    if not isinstance(array, np.ndarray):
        return view._address, view._spec
    shape, strides = (*array.shape, array.itemsize), (*array.strides, 1)
    return array.ctypes.data, ArraySpec(shape, DType.uint8, strides, CPU, 1, view._spec.writable)


class ClosedOver(NamedTuple):
    """The memory of an array that was copied while tracing, for as long as `owner` lives."""

    owner: weakref.ref[Any]
    address: int
    spec: ArraySpec


def watched(arrays: Iterable[Any]) -> Iterator[ClosedOver]:
    for array in arrays:
        library = library_of(array)
        for owner in (library.owner_of(array), array):
            with contextlib.suppress(TypeError):  # A list cannot be watched, and shares nothing.
                yield ClosedOver(weakref.ref(owner), *memory_of(array, library.view(array)))
                break


def require_writable(specs: Sequence[ArraySpec], targets: Targets) -> None:
    for at, name in targets.items():
        if not specs[at].writable:
            raise ArgumentValueError(
                f"cannot write to {name}, which is read-only, as every JAX array is. Pass a "
                "writable array, or return the new one."
            )
        if may_overlap_itself(specs[at].shape, specs[at].strides):
            raise ArgumentValueError(
                f"cannot write to {name}, a view whose elements share memory. Pass a copy."
            )


class TargetCheck:
    """That no target shares memory with another array. It sorts, since a model has hundreds."""

    def __init__(
        self, specs: Sequence[ArraySpec], targets: Targets, closed_over: Sequence[ClosedOver]
    ) -> None:
        # So that the call's arrays keep their positions from the end, these come first.
        self._closed_over = closed_over
        self._specs = [*(each.spec for each in closed_over), *specs]
        self._names = {at % len(self._specs): name for at, name in targets.items()}
        self._spans = [
            (at, *(end * spec.dtype.itemsize for end in extent(spec.shape, spec.strides)))
            for at, spec in enumerate(self._specs)
            if 0 not in spec.shape
        ]
        self._passed: Sequence[int] = ()

    def __call__(self, addresses: Sequence[int]) -> None:
        if addresses == self._passed:
            return
        every = [*(each.address for each in self._closed_over), *addresses]
        spans = sorted([(every[at] + low, every[at] + high, at) for at, low, high in self._spans])
        unfinished: list[tuple[int, int]] = []
        for low, high, at in spans:
            unfinished = [each for each in unfinished if each[0] > low]
            for _, other in unfinished:
                self._examine(at, other, every)
                self._examine(other, at, every)
            unfinished.append((high, at))
        self._passed = list(addresses)

    def _examine(self, target: int, other: int, addresses: Sequence[int]) -> None:
        is_closed_over = other < len(self._closed_over)
        if target not in self._names or (
            is_closed_over and self._closed_over[other].owner() is None
        ):
            return
        if share_memory(*((addresses[at], self._specs[at]) for at in (target, other))):
            what = (
                "an array that the function closes over" if is_closed_over else "another argument"
            )
            raise ArgumentValueError(
                f"cannot write to {self._names[target]}, which shares memory with "
                f"{self._names.get(other, what)}. Pass a copy of one of them."
            )
