"""Pointwise ops and reductions, a block at a time, so that temporaries stay in the cache."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from oprt.backends.loop_nest import LoopNest
from oprt.backends.numpy.indexing import Block, iota, load, write
from oprt.backends.numpy.kernels import Array, ArrayKernel
from oprt.dtypes import DType
from oprt.graph.indexing import WRITE, Access
from oprt.graph.ir import Node, Scalar, Value
from oprt.graph.primitives import Moment, Pointwise, Reduction, read_as
from oprt.layout import Shape, padded

BLOCK_ELEMENTS = 1 << 14


def _blocks(shape: Shape, order: Sequence[int]) -> Iterator[Block]:
    steps, room = [1] * len(shape), BLOCK_ELEMENTS
    for axis in reversed(order):
        steps[axis] = max(min(shape[axis], room), 1)
        room //= steps[axis]
    cuts = [
        [slice(at, at + n) for at in range(0, size, n)]
        for size, n in zip(shape, steps, strict=True)
    ]
    return itertools.product(*cuts)


def _part(array: Array, block: Block) -> Array:
    """An array's share of a block. Broadcast axes stay at size 1."""
    index = (cut if size > 1 else slice(None) for cut, size in zip(block, array.shape, strict=True))
    return array[tuple(index)] if block else array


class _Program:
    """The nodes that compute some values, with each operand's type worked out."""

    def __init__(self, nest: LoopNest, values: list[Value], scalars: dict[Any, Scalar]) -> None:
        def read(value: Value, dtype: DType) -> tuple[Any, DType]:
            if isinstance(value, Scalar):
                value = read_as(value, dtype)
                scalars.setdefault(value.key, value)
            return value.key, dtype

        self._steps = []
        for node in nest.graph.needed_for(values, [total.outputs[0] for total in nest.reductions]):
            if isinstance(node.op, Pointwise):
                operands = list(map(read, node.inputs, node.op.operand_dtypes(node)))
            else:
                operands = [read(value, value.dtype) for value in node.inputs]
            self._steps.append((node, operands))
        self._results = [read(value, value.dtype.computed_in) for value in values]

    def __call__(self, known: dict[Any, Any], block: Block) -> list[Array]:
        def read(key: Any, dtype: DType) -> Array:
            if known[key].dtype.itemsize == 2 and dtype is DType.float32:
                known[key] = known[key].astype(np.float32)  # Slow, so done once.
            return np.asarray(known[key], dtype.numpy)

        for node, operands in self._steps:
            arrays = itertools.starmap(read, operands)
            if isinstance(node.op, Pointwise):
                known[node.outputs[0].key] = node.op.on_host(*arrays, **node.attributes)
            else:
                known[node.outputs[0].key] = (load if operands else iota)(node, block, *arrays)
        return list(itertools.starmap(read, self._results))


class LoopKernel(ArrayKernel):
    def __init__(self, nest: LoopNest) -> None:
        super().__init__(nest.region)
        self._nest = nest
        scalars: dict[Any, Scalar] = {}
        self._write = next((node for node in nest.accesses.values() if node.op is WRITE), None)
        indices = Access.indices(self._write) if self._write else ()
        self._sweeps = [_Program(nest, [*sweep.values, *indices], scalars) for sweep in nest.sweeps]
        self._finals = [
            (stores, _Program(nest, [store.value for store in stores], scalars))
            for stores in (nest.final_stores, nest.crossing_stores)
            if stores
        ]
        self.scalars = list(scalars.values())
        rank, indexed = len(nest.shape), {*nest.indexed_arrays, *nest.accesses}
        self._sources = [value for value in nest.graph.inputs if value not in indexed]
        self._padded = [
            (value, padded(value.shape, rank))
            for value in nest.operands
            if value.ndim < rank and value not in indexed
        ]

    def compute(self, arrays: dict[Value, Array], scalars: Sequence[Any]) -> None:
        nest = self._nest
        whole = {scalar.key: number for scalar, number in zip(self.scalars, scalars, strict=True)}
        for value in nest.indexed_arrays:
            whole[value.key] = arrays[value]
        for value, shape in self._padded:
            arrays[value] = arrays[value].reshape(shape)
        sources = {value: arrays[value] for value in self._sources}

        def run(program: _Program, block: Block) -> list[Array]:
            parts = {value.key: _part(array, block) for value, array in sources.items()}
            return program(whole | parts, block)

        for sweep, program in zip(nest.sweeps, self._sweeps, strict=True):
            totals = [
                (_Moments if isinstance(node.op, Moment) else _Total)(node)
                for node in sweep.reductions
            ]
            for block in _blocks(nest.shape, nest.order):
                results = run(program, block)
                for total, terms in zip(totals, results, strict=False):
                    total.add(terms, block)
                if len(sweep.stores) > 1:  # In place, one store could change another's source.
                    results = [result.copy() for result in results]
                for (output, _), result in zip(sweep.stores, results[len(totals) :], strict=False):
                    if self._write and output in nest.accesses:
                        indices = results[len(sweep.values) :]
                        write(self._write, block, arrays[output], result, *indices)
                    else:
                        _part(arrays[output], block)[...] = result
            sources |= {total.node.outputs[0]: total.array for total in totals}
        for stores, program in self._finals:
            for block in _blocks(stores[0].output.shape, nest.order):
                for store, result in zip(stores, run(program, block), strict=True):
                    _part(arrays[store.output], block)[...] = result


class _Total:
    """A reduction's running result. NumPy adds along most axes in order, so floats need float64."""

    def __init__(self, node: Node) -> None:
        assert isinstance(node.op, Reduction)
        self.node, self._op, self._axes = node, node.op, node.attributes["axis"]
        result = node.outputs[0]
        dtype = DType.float64 if result.dtype.is_floating else result.dtype
        self.array = np.full(result.shape, node.op.start(dtype), dtype.numpy)

    def add(self, terms: Array, block: Block) -> None:
        cuts = zip(self.node.inputs[0].shape, block, strict=True)
        self._join(np.broadcast_to(terms, [len(range(size)[cut]) for size, cut in cuts]), block)

    def _join(self, terms: Array, block: Block) -> None:
        total, ufunc = _part(self.array, block), self._op.ufunc
        ufunc(total, ufunc.reduce(terms, self._axes, total.dtype, keepdims=True), out=total)


class _Moments(_Total):
    """Those of the terms' offsets from the first block's mean."""

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        assert isinstance(node.op, Moment)
        self._is_mean, self._so_far = node.op.is_mean, [self.array.copy() for _ in range(4)]

    def _join(self, terms: Array, block: Block) -> None:
        count, origin, mean, squares = (_part(each, block) for each in self._so_far)
        if not count.any():
            origin[...] = terms.mean(self._axes, np.float64, keepdims=True)
        offsets, more = terms - origin, terms.size // count.size
        own = offsets.mean(self._axes, keepdims=True)
        step = (own - mean) * (more / (count + more))
        if not self._is_mean:
            squares += np.square(offsets - own).sum(self._axes, keepdims=True)
            squares += count * step * (own - mean)
        mean += step
        count += more
        _part(self.array, block)[...] = origin + mean if self._is_mean else squares
