"""Reading a region as one or two matmuls, and a formula over their sums."""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from oprt.backends.contract import Region
from oprt.backends.loop_nest import LoopNest
from oprt.dtypes import DType
from oprt.errors import Unsupported
from oprt.graph.ir import Graph, Node, Value
from oprt.graph.primitives import Pointwise, copy_node
from oprt.layout import (
    FULL_ALIGNMENT,
    Axis,
    Layout,
    Shape,
    Strides,
    broadcast_strides,
    collapse,
    dense_strides,
    rounded_up,
)
from oprt.sliding import Slides

MAX_SIZE = 2**31 - 2**10  # Coordinates have 32 bits, and the last tile overhangs.
ALIGNED = FULL_ALIGNMENT // 2  # TMA's 16 bytes, in elements.
BRANCHING = 100  # In instructions. The few warps of an epilogue cannot hide a branch's latency.


class Matrix(NamedTuple):
    """An array with all its axes but the last as rows. Strides count elements."""

    value: Value
    rows: int
    columns: int
    down: int
    across: int
    alignment: int
    runs: Axis | None = None  # If only the rows within each of these are `down` apart.

    @property
    def transposed(self) -> "Matrix":
        return Matrix(self.value, self.columns, self.rows, self.across, self.down, self.alignment)

    @property
    def is_full(self) -> bool:
        return bool(self.down and self.across)

    @property
    def suits_tma(self) -> bool:
        is_aligned = self.alignment == FULL_ALIGNMENT and self.down % ALIGNED == 0
        is_plain = self.across == 1 and not self.runs
        return is_plain and self.columns <= self.down < 2**39 and is_aligned


class Factor(NamedTuple):
    stored: Matrix
    along_k: bool  # Whether the rows that it is stored in run along k.


class Im2col(NamedTuple):
    """How a convolution's left factor is gathered from its images. Each tap has a b of its own."""

    shape: Shape  # Of the images, as (N, ..., C).
    strides: Strides
    slides: Slides
    tap_stride: int  # From one b to the next.
    is_mirrored: bool  # Whether the last b goes with the first tap.


class Access(enum.Enum):
    """How the epilogue reaches an operand. Each is a struct in epilogue.cuh."""

    RowVector = enum.auto()
    TiledInput = enum.auto()
    TiledOutput = enum.auto()
    PlainInput = enum.auto()
    PlainOutput = enum.auto()
    Iota = enum.auto()

    @property
    def is_plain(self) -> bool:
        return self in (Access.PlainInput, Access.PlainOutput)


# At most this many 16 KB of shared memory. What is past the budget is accessed plainly.
SCRATCH = {Access.TiledOutput: 1, Access.TiledInput: 2, Access.RowVector: 1}
SCRATCH_BUDGET = 8


@dataclass(frozen=True)
class Problem:
    region: Region
    m: int
    n: int
    k: int
    a: Factor
    bs: list[Factor]  # Two in a gated layer.
    epilogue: LoopNest  # Its first inputs are the sums of each matmul.
    operands: list[tuple[Matrix, Access]]  # The rest of its inputs, its iotas, then its outputs.
    im2col: Im2col | None = None

    @property
    def is_convolution(self) -> bool:
        return self.region.graph.nodes[0].builtin != "MatMul"

    @property
    def taps(self) -> int:
        return math.prod(slide.kernel for slide in self.im2col.slides) if self.im2col else 1

    @property
    def instructions(self) -> int:
        """Of the formula, for each result."""
        return sum(_instructions(node) for node in self.epilogue.graph.nodes if node.pointwise)


def _instructions(node: Node) -> int:
    assert isinstance(node.op, Pointwise)
    if node.op.has_branches:
        return BRANCHING
    own = node.op.instructions
    precision = {DType.float32: 3, DType.float64: 20}.get(node.outputs[0].dtype, 1)
    return own * precision if own > 1 else own


def read_problem(region: Region) -> Problem:
    matmuls = [node for node in region.graph.nodes if node.builtin == "MatMul"]
    a, shape = matmuls[0].inputs[0], matmuls[0].outputs[0].shape
    bs = [node.inputs[1] for node in matmuls]
    if not a.dtype.is_half:
        raise Unsupported("its matmul takes float16 and bfloat16")
    if any(b.size != math.prod(b.shape[-2:]) for b in bs):
        raise Unsupported("its matmul takes no batch of right-hand matrices")
    if not region.layouts.keys() >= set(bs):
        raise Unsupported("one matmul cannot use the other's result")
    m, (k, n) = math.prod(shape[:-1]), bs[0].shape[-2:]
    if not k or max(m, n, k) > MAX_SIZE:
        raise Unsupported(f"its matmul takes sizes from 1 to {MAX_SIZE:,}")

    epilogue = epilogue_of(region, matmuls)
    left = _factor(_matrix(region, a, a.shape))
    rights = [_factor(_matrix(region, b, b.shape).transposed) for b in bs]
    if len({each.along_k for each in rights}) > 1:
        raise Unsupported("both weights of a gated layer must lie the same way")
    return Problem(region, m, n, k, left, rights, epilogue, operands_of(epilogue, len(bs)))


def epilogue_of(region: Region, matmuls: Sequence[Node]) -> LoopNest:
    """The region with each matmul replaced by an input, which stands for its sums."""
    graph, layouts = region.graph, dict(region.layouts)
    sums, nodes = [], []
    for node in graph.nodes:
        if node in matmuls:
            (result,) = node.outputs
            sums.append(Value(result.shape, result.dtype))
            layouts[sums[-1]] = Layout(dense_strides(result.shape))
            node = copy_node(sums[-1], result, node.origin)
        nodes.append(node)

    formula = Graph((*sums, *graph.inputs), tuple(nodes), graph.outputs)
    nest = LoopNest.of(replace(region, graph=formula, layouts=layouts))
    used = tuple(value for value in nest.swept_inputs if value in set(formula.inputs))
    if used[: len(sums)] != tuple(sums):
        raise Unsupported("the formula does not use the matmul")
    if nest.reductions:
        raise Unsupported("its matmul has only pointwise epilogues")
    region = replace(nest.region, graph=replace(formula, inputs=used))
    return replace(nest, region=region, graph=replace(nest.graph, inputs=used))


def operands_of(epilogue: LoopNest, sums: int, columns: int = -1) -> list[tuple[Matrix, Access]]:
    """As in `Problem`. `columns` is the axis of the result that they run along."""
    shape, layouts = epilogue.shape, epilogue.region.layouts
    matrices = [laid_out(v, layouts[v], shape, columns) for v in epilogue.operands[sums:]]
    operands, inputs = _accesses(epilogue.region, matrices), len(epilogue.graph.inputs) - sums
    for at, iota in enumerate(epilogue.iotas, inputs):
        layout = Layout(epilogue.strides(iota)[len(shape) - iota.ndim :])
        if (matrix := laid_out(iota, layout, shape, columns)).runs:
            raise Unsupported("its matmul needs positions that rise evenly from row to row")
        operands.insert(at, (matrix, Access.Iota))
    return operands


def _matrix(region: Region, value: Value, shape: Shape) -> Matrix:
    return laid_out(value, region.layouts[value], shape)


def laid_out(value: Value, layout: Layout, shape: Shape, columns: int = -1) -> Matrix:
    """`value`, broadcast to `shape`. The rows may come in runs if the columns lie among them."""
    strides, alignment = layout
    strides, rows = broadcast_strides(value.shape, strides, len(shape)), [*range(len(shape))]
    del rows[columns]
    loops = collapse(shape, [strides], rows)
    runs = loops.pop(0) if len(loops) > 1 and columns != -1 else None
    if len(loops) > 1 and value.shape == shape:
        raise Unsupported("its matmul needs evenly spaced rows", unless_dense=[value])
    if len(loops) > 1:
        raise Unsupported(f"its matmul cannot broadcast {value!r} over only some leading axes")
    # A lone row is given the stride of dense ones, so that M = 1 needs no kernel of its own.
    down = loops[0].strides[0] if loops else shape[columns] * (value.shape == shape)
    count = math.prod(shape[axis] for axis in rows)
    return Matrix(value, count, shape[columns], down, strides[columns], alignment, runs)


def factor_of(matrix: Matrix) -> Factor | None:
    """`matrix` has k as its columns."""
    if matrix.rows == 1:  # Its stride is never used.
        matrix = matrix._replace(down=rounded_up(matrix.columns, ALIGNED))
    both = Factor(matrix, True), Factor(matrix.transposed, False)
    return next((factor for factor in both if factor.stored.suits_tma), None)


def _factor(matrix: Matrix) -> Factor:
    if factor := factor_of(matrix):
        return factor
    # Such a view must be copied anyway, whichever backend runs it.
    can_copy = min(matrix.down, matrix.across) != 1
    raise Unsupported(
        "its matmul needs matrices whose rows start at multiples of 16 bytes",
        unless_dense=[matrix.value] * can_copy,
    )


def _accesses(region: Region, matrices: list[Matrix]) -> list[tuple[Matrix, Access]]:
    budget, operands = SCRATCH_BUDGET, []
    for matrix in reversed(matrices):  # Outputs first.
        is_output = matrix.value in set(region.graph.outputs)
        access = plain = Access.PlainOutput if is_output else Access.PlainInput
        # TMA writes whole 16 bytes, so a row must not end within them.
        if matrix.value.dtype.itemsize == 2 and matrix.suits_tma and matrix.columns % ALIGNED == 0:
            access = Access.TiledOutput if is_output else Access.TiledInput
        elif matrix.across and not (matrix.down or matrix.runs):
            access = Access.RowVector
        if SCRATCH.get(access, 0) > budget:
            access = plain
        budget -= SCRATCH.get(access, 0)
        operands.append((matrix, access))
    return operands[::-1]
