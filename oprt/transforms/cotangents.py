"""Adding up the contributions to each value's gradient."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Sequence

from oprt.affine import Affine
from oprt.graph.ir import Node, Value
from oprt.graph.primitives import Concatenation
from oprt.graph.tracing import current_trace
from oprt.layout import Shape, dense_strides, sliced

Part = tuple[Value, tuple[range, ...]]


class Totals:
    """The gradient of a slice is a padding. Those of many slices are joined, and not added."""

    def __init__(self) -> None:
        self._sums: dict[Value, Value] = {}
        self._paddings: dict[Value, list[Node]] = defaultdict(list)

    def __contains__(self, value: Value) -> bool:
        return value in self._sums or value in self._paddings

    def add(self, value: Value, contribution: Value) -> None:
        producer = current_trace().producers.get(contribution)
        if producer and isinstance(producer.op, Concatenation):
            self._paddings[value].append(producer)
        else:
            self._add(value, contribution)

    def get(self, value: Value) -> Value | None:
        if paddings := self._paddings.pop(value, None):
            first, shape = paddings[0], paddings[0].outputs[0].shape
            parts = [
                part
                for node in paddings
                for part in zip(node.inputs, node.attributes["windows"], strict=True)
            ]
            with current_trace().within(first.origin):
                for layer in _layers(parts, shape):
                    arrays, windows = zip(*layer, strict=True)
                    self._add(value, first.op.emit(*arrays, shape=shape, windows=windows))
        return self._sums.get(value)

    def _add(self, value: Value, term: Value) -> None:
        self._sums[value] = self._sums[value] + term if value in self._sums else term


def _layers(parts: Sequence[Part], shape: Shape) -> list[list[Part]]:
    """Few sets of parts that do not overlap, by their spans with one axis or another outermost."""
    axes = range(len(shape))
    orders = ([first, *(axis for axis in axes if axis != first)] for first in axes)
    candidates = (_partitioned(parts, shape, order) for order in orders)
    return min(candidates, key=len, default=[[part] for part in parts])


def _partitioned(parts: Sequence[Part], shape: Shape, order: Sequence[int]) -> list[list[Part]]:
    strides = dense_strides(shape, order)

    def span(part: Part) -> range:
        steps, start = sliced(strides, part[1])
        return Affine(start, steps).reach(part[0].shape)

    layers: list[list[Part]] = []
    ends: list[tuple[int, int]] = []  # A heap, of each layer's end and number.
    for reach, part in sorted(zip(map(span, parts), parts, strict=True), key=lambda p: p[0].start):
        if ends and ends[0][0] <= reach.start:
            _, number = heapq.heappop(ends)
        else:
            number = len(layers)
            layers.append([])
        layers[number].append(part)
        heapq.heappush(ends, (reach.stop, number))
    return layers
