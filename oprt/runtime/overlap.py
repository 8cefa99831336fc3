"""The rules for `out=`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from oprt.errors import ArgumentTypeError, ArgumentValueError
from oprt.graph.ir import Graph
from oprt.layout import extent, may_overlap_itself, same_strides
from oprt.specs import ArraySpec, numpy_view

_SEARCH_EFFORT: Any = 10_000  # Past it, interleaved arrays count as overlapping.


def require_fit(outs: Sequence[ArraySpec], graph: Graph) -> None:
    if len(outs) != len(graph.outputs):
        raise ArgumentTypeError(f"gives {len(graph.outputs)} results, but out has {len(outs)}.")
    for out, result in zip(outs, graph.outputs, strict=True):
        if out.dtype is not result.dtype:
            raise ArgumentTypeError(
                f"out has dtype {out.dtype}, but the result has {result.dtype}."
            )
        if out.shape != result.shape:
            raise ArgumentValueError(
                f"out has shape {out.shape}, but the result has {result.shape}."
            )
        if not out.writable:
            raise ArgumentValueError("out is read-only. Pass a writable array, or leave out= off.")
        if may_overlap_itself(out.shape, out.strides):
            raise ArgumentValueError("out is a view whose elements share memory.")


def share_memory(first: tuple[int, ArraySpec], second: tuple[int, ArraySpec]) -> bool:
    if first[1].device != second[1].device:
        return False
    try:  # NumPy only does arithmetic on these addresses, so they may be a GPU's.
        return np.shares_memory(numpy_view(*first), numpy_view(*second), max_work=_SEARCH_EFFORT)
    except np.exceptions.TooHardError:
        return True


class OverlapCheck:
    """For arrays of which the last `outs` are written."""

    def __init__(self, specs: Sequence[ArraySpec], outs: int, graph: Graph) -> None:
        self._specs = specs
        self._spans = [
            [end * spec.dtype.itemsize for end in extent(spec.shape, spec.strides)]
            for spec in specs
        ]
        self._inputs = len(specs) - outs
        self._pointwise = all(node.pointwise for node in graph.nodes)
        self._pairs = [
            (out, other)
            for out in range(self._inputs, len(specs))
            for other in range(out)
            if specs[out].device == specs[other].device
        ]

    def __call__(self, addresses: Sequence[int]) -> None:
        for out, other in self._pairs:
            (low, high), (other_low, other_high) = self._spans[out], self._spans[other]
            distance = addresses[other] - addresses[out]
            if low < distance + other_high and distance + other_low < high:
                self._examine(out, other, addresses)

    def _examine(self, out: int, other: int, addresses: Sequence[int]) -> None:
        first, second = self._specs[out], self._specs[other]
        in_place = (
            addresses[out] == addresses[other]
            and (first.shape, first.dtype) == (second.shape, second.dtype)
            and same_strides(first.shape, first.strides, second.strides)
        )
        if in_place and self._pointwise and other < self._inputs:
            return
        shared = share_memory((addresses[out], first), (addresses[other], second))
        if shared and other >= self._inputs:
            raise ArgumentValueError("two arrays in out overlap.")
        if shared:
            raise ArgumentValueError(
                "out overlaps an input. Only a pointwise op can run in place, and out must then be "
                "exactly that input."
            )
