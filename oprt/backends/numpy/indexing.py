"""Iotas, loads and writes, for one block of an index space."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from oprt.affine import Affine
from oprt.backends.numpy.kernels import Array
from oprt.graph.indexing import Outside
from oprt.graph.ir import Node
from oprt.layout import Shape

Block = tuple[slice, ...]


def _evaluated(function: Affine, shape: Shape, block: Block) -> Array:
    """It has size 1 along the axes that do not matter."""
    total = np.array(function.start)
    cuts = zip(function.steps, shape, block[len(block) - len(shape) :], strict=True)
    for axis, (step, size, cut) in enumerate(cuts):
        if step:
            positions = np.arange(*cut.indices(size)).reshape(-1, *[1] * (len(shape) - 1 - axis))
            total = total + step * positions
    return total


def iota(node: Node, block: Block) -> Array:
    (result,) = node.outputs
    return _evaluated(node.attributes["function"], result.shape, block).astype(result.dtype.numpy)


def _located(node: Node, block: Block, indices: Sequence[Array]) -> tuple[list[Array], Any]:
    """The position along each axis of the node's array, and whether all are in range."""
    remaining, positions, tests = iter(indices), [], []
    wraps = Outside.of(node) is Outside.nan
    for axis, size in zip(node.attributes["axes"], node.inputs[0].shape, strict=True):
        at = _evaluated(axis, node.attributes["shape"], block) if axis else next(remaining)
        is_inside = (at >= (-size if wraps and not axis else 0)) & (at < size)
        if not is_inside.all():
            at = np.where(is_inside, at, 0)
            tests.append(is_inside)
        positions.append(at)
    return positions, functools.reduce(np.logical_and, tests) if tests else None


def load(node: Node, block: Block, array: Array, *indices: Array) -> Array:
    positions, is_inside = _located(node, block, indices)
    elements = np.asarray(array[tuple(positions)])
    missing = array.dtype.type(Outside.of(node).number(node.inputs[0].dtype))
    return elements if is_inside is None else np.where(is_inside, elements, missing)


def write(node: Node, block: Block, array: Array, values: Array, *indices: Array) -> None:
    positions, is_inside = _located(node, block, indices)
    values, *positions = np.broadcast_arrays(values, *positions)
    if is_inside is not None:
        kept = np.broadcast_to(is_inside, values.shape)
        values, positions = values[kept], [each[kept] for each in positions]
    array[tuple(positions)] = values
